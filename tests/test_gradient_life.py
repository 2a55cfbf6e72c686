"""What `step()`, `zero_grad()` and clipping do with a gradient."""

import weakref

import pytest
from helpers import close, leaf

import needle as ndl
from needle import optim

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


def test_a_gradient_that_is_written_after_a_step_is_new():
    b = leaf(0)
    optimizer = optim.SGD([b], 1)
    (b * 1).backward()
    optimizer.step()
    b.grad.copy_(5)
    optimizer.step()
    close(b, -6)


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
def test_a_large_spent_gradient_is_readable_until_its_successor_comes(wrap):
    w = ndl.nn.Parameter(ndl.ones(1 << 19))
    optimizer = optim.SGD([w], 0.25)

    @wrap
    def differentiate():
        (w * w).sum().backward()

    for i in range(4):
        differentiate()
        optimizer.step()
        close(w.grad[:2], [2 * 0.5**i] * 2)
        held = weakref.ref(w.grad)
        (w * 3).sum().backward()
        assert held() is None
        close(w.grad[:2], [3, 3])
        optimizer.zero_grad()
