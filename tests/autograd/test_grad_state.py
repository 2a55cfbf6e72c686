"""What `step()`, `zero_grad()` and clipping do with a gradient."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import needle as ndl
from needle import optim
from tests.helpers import close, leaf

pytestmark = pytest.mark.usefixtures("backend")
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit], ids=["eager", "jit"])


@eager_and_jit
@pytest.mark.parametrize("zeroed", [False, True])
def test_a_generators_loss_never_leaks_into_its_critic_unseen(wrap, zeroed):
    g, d = leaf(1), leaf(1)
    for_g, for_d = optim.SGD([g], 0.5), optim.SGD([d], 0.5)

    @wrap
    def train_critic():
        if zeroed:
            for_d.zero_grad()
        (d * g.detach()).backward()
        for_d.step()

    @wrap
    def train_generator():
        (-d * g).backward()
        for_g.step()

    expected_g = expected_d = 1
    for i in range(5):
        if i and not zeroed:
            with pytest.raises(RuntimeError, match=r"leaks.*zero_grad"):
                train_critic()
        else:
            train_critic()
            expected_d -= 0.5 * expected_g
        if zeroed or i == 0:
            train_generator()
            expected_g += 0.5 * expected_d
        close([g.item(), d.item()], [expected_g, expected_d])


@eager_and_jit
def test_each_optimizer_uses_a_gradient_once(wrap):
    w = leaf(0)
    first, second = optim.SGD([w], 1), optim.SGD([w], 1)

    @wrap
    def step():
        (w * 1).backward()
        first.step()
        second.step()

    for i in range(1, 6):
        step()
        close(w, -2 * i)
    with pytest.raises(RuntimeError, match="no parameter has a gradient"):
        second.step()


def scale_an_alias(w):
    g = w.grad
    g *= 1


def scale_the_attribute(w):
    w.grad *= 1


@pytest.mark.parametrize(
    "touch", [scale_an_alias, scale_the_attribute, lambda w: w.grad[0].add_(1)]
)
def test_a_pass_starts_afresh_whatever_was_done_to_the_consumed_gradient(touch):
    w = leaf([0])
    optimizer = optim.SGD([w], 1)
    for _ in range(4):
        (w * 1).backward()
        optimizer.step()
        touch(w)
    close(w, [-4])


def test_a_consumed_gradient_is_replaced_by_assignment_and_not_in_place():
    a, b = leaf(0), leaf(0)
    optimizer = optim.SGD([a, b], 1)
    (a + b).backward()
    optimizer.step()
    (a * 1).backward()
    b.grad.copy_(5)
    with pytest.raises(RuntimeError, match="Call zero_grad"):
        optimizer.step()
    b.grad = None
    b.grad = 5
    optimizer.step()
    close([a.item(), b.item()], [-2, -6])


class ByHand(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params)
        self.lr = lr

    def step(self):
        for p in self.params:
            if p.grad is not None:
                p.data = p.data - self.lr * p.grad.data


class StepsByHand:
    step = vars(ByHand)["step"].__wrapped__


class Mixed(StepsByHand, optim.SGD):
    pass


class Delegating(optim.SGD):
    def step(self):
        super().step()


own_steps = pytest.mark.parametrize("kind", [ByHand, Mixed, Delegating])


@eager_and_jit
@own_steps
def test_a_subclass_with_its_own_step_consumes_the_gradients(wrap, kind, backend):
    w, rare = leaf(1), leaf(1)
    optimizer = kind([w, rare], 0.1)
    (rare * 1).backward()
    step = wrap(lambda: ((w * w).backward(), optimizer.step()))
    for i in range(1, 9):
        step()
        close([w.item(), rare.item()], [0.8**i, 0.9])
    assert wrap is not ndl.jit or backend == "cpu_numpy" or step.counts["replayed"] >= 4


@own_steps
def test_a_subclass_with_its_own_step_refuses_a_leak_too(kind):
    g, d = leaf(1), leaf(1)
    (g * d).backward()
    kind([g], 0.1).step()
    (d * 1).backward()
    with pytest.raises(RuntimeError, match="leaks"):
        kind([d], 0.1).step()


def test_a_step_that_reads_no_gradient_lets_them_accumulate():
    class EveryThird(optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls % 3 == 0:
                super().step()

    w = leaf(0)
    optimizer = EveryThird([w], 1)
    for _ in range(6):
        (w * 1).backward()
        optimizer.step()
    close(w, -6)


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("style", ["eager", "jit", "settled jit", "torch"])
def test_threads_that_share_a_weight_lose_no_gradient(style):
    import needle.torch

    w = (needle.torch if style == "torch" else ndl).zeros(1 << 15, requires_grad=True)

    def differentiate():
        (w * 1).sum().backward()

    run = ndl.jit(differentiate) if "jit" in style else differentiate
    before = 6 * (style == "settled jit")
    for _ in range(before):
        run()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: run(), range(400)))
    finally:
        sys.setswitchinterval(interval)
    assert set(w.grad.tolist()) == {400 + before}


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop, optim.Adadelta])
def test_a_weight_has_no_state_until_it_is_updated(kind):
    frozen, unused, w = leaf([1]), leaf([1]), leaf([1])
    optimizer = kind([frozen, unused, w])
    frozen.requires_grad = False
    (frozen * w).backward()
    optimizer.step()
    resumed = kind([frozen, unused, w])
    resumed.load_state_dict(optimizer.state_dict())
    for each in optimizer, resumed:
        assert [bool(state) for state in each.state.values()] == [False, False, True]


@eager_and_jit
def test_momentum_coasts_on_gradients_that_are_zeroed_and_kept(wrap):
    w = leaf(0)
    optimizer = optim.SGD([w], 1, momentum=0.5)
    (w * 1).backward()
    optimizer.step()

    @wrap
    def coast():
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()

    for i in range(1, 6):
        coast()
        close(w, 0.5**i - 2)


def test_a_program_that_zeroes_may_step_twice_as_in_pytorch():
    w = leaf(0)
    optimizer = optim.SGD([w], 1)
    optimizer.zero_grad()
    (w * 1).backward()
    optimizer.step(), optimizer.step()
    close(w, -2)


def test_clipping_counts_this_passs_gradients_and_no_older_ones():
    a, b = leaf(0), leaf(0)
    (3 * a + 4 * b).backward()
    optim.SGD([a], 1).step()
    close(optim.clip_grad_norm([a, b], 10), 5)
    optim.SGD([b], 1).step()
    (2 * b).backward()
    close(optim.clip_grad_norm([a, b], 10), 2)


def test_clipping_refuses_a_generator_that_is_used_up():
    params = iter([leaf(1)])
    optim.SGD(params)
    with pytest.raises(ValueError, match="generator"):
        optim.clip_grad_norm(params, 1)


@eager_and_jit
def test_a_consumed_gradient_is_readable_until_its_successor_comes(wrap):
    w = ndl.nn.Parameter(ndl.ones(2))
    optimizer = optim.SGD([w], 0.25)

    @wrap
    def differentiate():
        (w * w).sum().backward()

    for i in range(4):
        differentiate()
        optimizer.step()
        close(w.grad, [2 * 0.5**i] * 2)
        held = weakref.ref(w.grad)
        (w * 3).sum().backward()
        assert held() is None
        close(w.grad, [3, 3])
        optimizer.zero_grad()


def test_a_replay_remembers_that_a_step_left_a_gradient_pending(native):
    generator, critic = leaf([1]), leaf([1])
    for_generator, for_critic = (ndl.optim.SGD([w], 0.1) for w in (generator, critic))

    @ndl.jit
    def train_generator():
        (generator * critic).backward()
        for_generator.step()

    for _ in range(5):
        critic.grad = None
        train_generator()
    assert train_generator.counts["replayed"]
    (critic * 2).backward()
    with pytest.raises(RuntimeError, match="before and after"):
        for_critic.step()


@eager_and_jit
def test_clipping_by_assignment_cannot_revive_a_consumed_gradient(wrap):
    a, b = leaf([1]), leaf([1])
    optimizer, backward = optim.SGD([a, b], 0.5), wrap(lambda: (b * 2).backward())
    for _ in range(4):
        backward()
        (a * 2).backward()
        optimizer.step()
    a.grad = a.grad / 2  # with no pass since the step, this is deliberate
    optimizer.step()
    backward()
    with pytest.raises(RuntimeError, match=r"did not reach.*zero_grad"):
        a.grad = a.grad.clip(-1, 1)
    a.grad = ndl.zeros_like(a.grad)
    optimizer.step()
    close([a.item(), b.item()], [-3.5, -4])
