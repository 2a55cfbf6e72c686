"""The graph, the two spellings of a leaf, and changes in place."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def slope(function, values):
    x = leaf(values)
    function(x).backward()
    return x.grad


def test_a_node_used_twice_gets_both_gradients():
    close(slope(lambda x: (h := 2 * x) * h + h, 3), 26)


@pytest.mark.parametrize(("make", "second"), [(leaf, 48), (ndl.Tensor, 24)])
def test_a_second_backward_adds_or_replaces_by_the_spelling(make, second):
    x = make(3.0)
    y = (h := 2 * x) * h
    for expected in 24, second:
        y.backward(retain_graph=make is leaf)
        close(x.grad, expected)
    with pytest.warns(UserWarning, match="retain_grad"):
        assert h.grad is None


def test_a_deep_graph_needs_no_recursion():
    x = y = leaf(0)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    del y
    close(x.grad, 1)


CHANGES = {
    "assignment": lambda c: c.__setitem__(0, 9),
    "view": lambda c: c.reshape(1, 1).T.__setitem__(..., 9),
    "fancy": lambda c: c.__setitem__([0], 9),
    "detach": lambda c: c.detach().__iadd__(4),
    "data in place": lambda c: c.data.mul_(9 / 5),
    "data assigned": lambda c: setattr(c, "data", ndl.tensor([9.0])),
    "from_numpy": lambda c: ndl.from_numpy(c.cached_data[:] if c.device.on_host else c).fill_(9),
    "zero_": lambda c: c.zero_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_place_after_the_forward_pass_is_refused(change):
    w, c = leaf([2]), ndl.tensor([5.0])
    y = w * c
    change(c)
    with pytest.raises(RuntimeError, match="Multiply was changed in place"):
        y.backward()
    assert w.grad is None
    (w * c).backward()
    close(w.grad, c)


def test_arrays_are_copied_on_the_way_in_and_out():
    array, index = np.float32([5]), np.array([0])
    w, c = leaf([2, 3]), ndl.tensor(array)
    y = w[index] * c * array
    array[0], index[0], c.numpy()[0] = 9, 1, 9
    y.backward()
    close(w.grad, [25, 0])


def test_a_changed_result_and_a_step_are_noticed():
    w = leaf([2])
    y, z = w.exp(), w * w
    y.data.zero_()
    with pytest.raises(RuntimeError, match="result"):
        y.backward()
    z.backward(retain_graph=True)
    ndl.optim.SGD([w], 0.1).step()
    with pytest.raises(RuntimeError, match="changed in place"):
        z.backward()


def test_a_broadcast_input_gets_the_sum_of_its_copies():
    a, b = leaf([[1], [2]]), leaf([10, 20, 30])
    (a * b).backward()
    close(a.grad, [[60], [60]])
    close(b.grad, [3, 3, 3])


def test_repeated_indices_add_their_gradients():
    close(slope(lambda x: x[[2, 0, 2, -1]], [0, 0, 0]), [1, 0, 3])


def test_ties_share_the_gradient():
    close(slope(ndl.max, [4, 4, 1]), [0.5, 0.5, 0])
    close(slope(lambda x: ndl.maximum(x, x), 2), 1)


def test_powers_have_slopes_at_zero_and_at_negative_bases():
    for exponent, expected in (0, 0), (1, 1), (2, 0):
        close(slope(lambda x, n=exponent: x**n, 0), expected)
        close(slope(lambda x, n=exponent: x ** ndl.tensor(float(n)), 0), expected)
    close(leaf(-2) ** 3, -8)
    close(slope(lambda x: x**3, -2), 12)
    close(slope(lambda p: 0**p, 2), 0)
    close(ndl.grad(ndl.grad(ndl.power), 1)(4.0, 0.0), 1 / 4)


def test_where_keeps_a_nan_out_of_the_value():
    close(slope(lambda x: ndl.where(x > 0, x, np.nan), [-1, 4]), [0, 1])
    x = leaf([-1, 4])
    close(ndl.where(x > 0, x.sqrt(), 0), [0, 2])
    close(slope(lambda x: ndl.where(x > 0, x.sqrt(), 0), [-1, 4]), [np.nan, 0.25])
    close(slope(lambda x: ndl.where(x > 0, ndl.where(x > 0, x, 1).sqrt(), 0), [-1, 4]), [0, 0.25])


def test_tensors_may_have_no_axes_or_no_elements():
    close(slope(lambda x: x * x, 3), 6)
    assert type((leaf(3) * 2).cached_data) is type(leaf([3]).cached_data)
    close(ndl.zeros(0, 3).sum(0), [0, 0, 0])
    close(ndl.zeros(2, 0) @ ndl.zeros(0, 2), np.zeros((2, 2)))
    with pytest.raises(ValueError, match=r"\(0,\) is empty"):
        ndl.zeros(0).max()


def test_numpy_on_the_left_of_an_operator_stays_in_the_graph():
    for function, expected in (
        (lambda x: np.float64(2) * x, 2),
        (lambda x: np.float32([3, 4]) - x, -1),
    ):
        y = function(leaf([1, 1]))
        assert isinstance(y, ndl.Tensor) and y.dtype == np.float32
        identical(slope(function, [1, 1]), np.float32([expected] * 2))


@pytest.mark.parametrize("make", [ndl.tensor, ndl.Tensor])
def test_graphs_die_without_the_garbage_collector(make):
    first, second = nn.Linear(3, 4), nn.Linear(4, 2)
    optimizer = ndl.optim.SGD(first.parameters() + second.parameters(), 0.1)
    alive = []
    gc.disable()
    try:
        for _ in range(100):
            batch = make(np.ones((5, 3), np.float32))
            hidden = first(batch).relu()
            loss = nn.SoftmaxLoss()(second(hidden), make(np.zeros(5, np.uint8)))
            loss.backward()
            optimizer.step()
            alive += [weakref.ref(x) for x in (batch, hidden, hidden.cached_data)]
            del batch, hidden, loss
        assert not any(ref() is not None for ref in alive)
    finally:
        gc.enable()


def test_no_old_gradient_is_left_standing():
    x, w = ndl.Tensor(2.0), ndl.Tensor(5.0)
    (x * w).backward()
    x.grad.backward()
    close(x.grad, 0)
    close(w.grad, 1)


def test_the_course_spelling_differentiates_again_and_again():
    x = ndl.Tensor(2.0)
    y = x**4
    for expected in 32, 48, 48, 24, 0, 0:
        y.backward()
        y = x.grad
        identical(y, np.float64(expected))


def test_mixed_spellings_keep_no_graph_of_the_gradients():
    x, w = ndl.Tensor([3.0]), leaf([2])
    (x * x * w).backward()
    identical(x.grad, np.float64([12]))
    identical(w.grad, np.float32([9]))
    assert not w.grad.requires_grad
    with pytest.raises(RuntimeError, match=r"ndl\.grad"):
        (x.grad * w).backward()


def test_an_integer_leaf_gets_a_floating_gradient():
    x = ndl.Tensor([1, 2])
    (x * x / 4).backward()
    assert x.grad.dtype.kind == "f"
    close(x.grad, [0.5, 1])


@pytest.mark.parametrize("make", [leaf, ndl.Tensor])
def test_each_gradient_owns_its_memory(make):
    a, b, seed = make([1.0, 2.0]), make([3.0, 4.0]), make([1.0, 1.0]).detach()
    ((a + b) * 2 + a + b).backward(seed)
    (a + b).backward(seed)
    expected = b.grad.numpy()
    with ndl.no_grad():
        a.grad.zero_()
    identical(b.grad, expected)
    close(seed, [1, 1])


def test_no_gradient_is_computed_for_an_input_that_needs_none(capsys):
    x, w = ndl.ones(3, 4), leaf(np.ones((4, 5)))
    y = x @ w
    with ndl.profile() as backward:
        y.backward()
    with ndl.profile() as transform:
        ndl.grad(lambda x: (x @ (w * 2)).sum())(x)
    assert (backward.calls["matmul"], transform.calls["matmul"]) == (1, 2)
    assert "matmul" in capsys.readouterr().out


def test_updates_in_place():
    w = leaf([1, 2, 3])
    view = w.detach()
    with pytest.raises(RuntimeError, match="no_grad"):
        w -= 1
    with ndl.no_grad():
        w -= 1
        w[1:] = w[:-1]
    w.data *= 2
    close(view, [0, 0, 2])
    total = ndl.zeros(())
    total += w.sum()
    total *= 3
    total.backward()
    close(w.grad, [3, 3, 3])
    with pytest.raises(TypeError, match="int64"):
        ndl.arange(3).mul_(0.5)
    with pytest.raises(ValueError, match="broadcast"):
        view.broadcast_to(2, 3).zero_()


def test_assigning_data_leaves_old_views_alone():
    w = leaf([1])
    before = w.data
    w.data = w.data + 1
    close(before, [1])
    assert w.requires_grad and w.op is None and w.item() == 2


def test_backward_checks_its_arguments():
    with pytest.raises(RuntimeError, match="requires_grad"):
        ndl.ones(2).backward()
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        leaf([1, 2]).exp().backward(np.ones(3))


def test_devices():
    a, b = leaf([1], device="cpu"), leaf([2], device=ndl.cpu_numpy())
    with pytest.raises(ValueError, match="cpu and cpu_numpy"):
        a * b
    (a.to("cpu_numpy") * b).backward()
    assert a.grad.device is ndl.cpu() and a.grad.item() == 2
    assert ndl.cpu().enabled() and not ndl.cuda().enabled() and not ndl.cuda.is_available()


@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit], ids=["eager", "jit"])
def test_python_threads_do_not_disturb_each_other(wrap):
    X = ndl.randn(64, 300)
    starts = [ndl.randn(300, 200) / 20 for _ in range(4)]

    def work(i, results):
        w = nn.Parameter(starts[i])
        optimizer = ndl.optim.SGD([w], 0.1)

        @wrap
        def step(x):
            loss = ((x @ w).tanh() ** 2).mean()
            if i:
                loss.backward()
                optimizer.step()
            return loss

        with ndl.enable_grad() if i else ndl.no_grad():
            losses = [step(X) for _ in range(30)]
        results[i] = losses[-1].item(), losses[-1].requires_grad

    alone, together = [None] * 4, [None] * 4
    for i in range(4):
        work(i, alone)
    workers = [threading.Thread(target=work, args=(i, together)) for i in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert together == alone
    assert [tracked for _, tracked in together] == [False, True, True, True]


def test_factories():
    assert ndl.Tensor([1.0]).dtype == np.float64 and ndl.Tensor([1.0]).requires_grad
    for x in (
        ndl.tensor([1.0]),
        ndl.FloatTensor([1]),
        ndl.rand(1),
        ndl.randn([1]),
        ndl.linspace(0, 1, 2),
    ):
        assert x.dtype == ndl.float and not x.requires_grad
    identical(ndl.one_hot(3, np.uint8([2, 0])), np.eye(3, dtype="f")[[2, 0]])
    identical(ndl.arange(1, 4), np.arange(1, 4))
    identical(ndl.ones_like(ndl.eye(2, dtype="float64")), np.ones((2, 2)))
    assert set(ndl.randint(2, 4, (50,)).tolist()) == {2, 3}
    assert set(ndl.randint(2, size=(50,)).tolist()) == {0, 1}
    with pytest.raises(IndexError, match=r"-1 .* 3 classes"):
        ndl.one_hot(3, [-1])


def test_requires_grad_counts_when_the_op_runs():
    w, a = leaf(2).requires_grad_(False), leaf(3)
    loss = w * w + a * w
    w.requires_grad_()
    loss.backward()
    assert w.grad is None and a.grad.item() == 2
    loss = a * w
    w.requires_grad_(False)
    loss.backward()
    assert w.grad is None and a.grad.item() == 4


def test_an_op_that_stores_its_slope_can_be_used_twice():
    class Sin(ndl.TensorOp):
        def compute(self, x):
            self.slope = np.cos(x)
            return np.sin(x)

        def gradient(self, out_grad, node):
            return out_grad * self.slope

    op, a, b = Sin(), leaf(0), leaf(3)
    (op(a) + op(b)).backward()
    close([a.grad.item(), b.grad.item()], np.cos([0, 3]))
    close(op.slope, np.cos(3))


def test_a_built_in_op_computes_on_numpy_arrays_too():
    x = leaf([[1, 2], [3, 4]])
    for y in x @ x, x.sum(0), x[1], x[[1, 0]], x.softmax():
        close(y.op.compute(*(a.numpy() for a in y.inputs)), y)
        assert y.op.gradient_as_tuple(ndl.ones_like(y), y)[0].shape == x.shape


class Written(Listener):
    """Counts the elements that maps write."""

    elements = 0

    def wrap_kernel(self, device, name, kernel):
        def count(op, out, *inputs):
            self.elements += out.size
            kernel(op, out, *inputs)

        return count if name == "map" else kernel


@pytest.mark.parametrize(
    "cut", [list, lambda x: x.split(1), lambda x: [x[t, :] for t in range(len(x))]]
)
def test_backward_through_slices_costs_their_size_and_no_more(cut):
    x = leaf(np.random.randn(200, 4))
    loss = x.sum() + sum((piece * piece).sum() for piece in cut(x)) + x.sum()
    with listening(written := Written()):
        loss.backward()
    close(x.grad, 2 * x.numpy() + 2)
    assert written.elements < 10 * x.numel()


def test_slices_that_overlap_add_up_to_any_order():
    def f(x):
        return sum((x[i:] ** 3).sum() for i in range(4)) + (x * x).sum() + x[0] * x[1]

    assert ndl.gradcheck(f, np.random.randn(4))
    x = ndl.Tensor([1, 2])
    (x[0] * 0.5 + x[0] * np.array(0.25) + x[1]).backward()
    close(x.grad, [0.75, 1])


def test_the_courses_gradients_die_without_the_garbage_collector():
    w, alive = ndl.Tensor(np.ones((3, 2))), []
    gc.disable()
    try:
        for _ in range(5):
            batch = ndl.Tensor(np.ones((5, 3)))
            hidden = (batch @ w).exp()
            hidden.retain_grad()
            hidden.sum().backward()
            w.grad.sum().backward()
            alive += [weakref.ref(x) for x in (w, batch, hidden.cached_data, w.grad.cached_data)]
            w = ndl.Tensor(w.numpy() - 1e-3 * w.grad.numpy())
            del batch, hidden
        assert not any(ref() is not None for ref in alive)
    finally:
        gc.enable()


def test_a_gradient_and_its_leaf_can_meet_in_one_graph():
    x, w = ndl.Tensor(2.0), ndl.Tensor(5.0)
    (x**3 * w).backward()
    slope = x.grad
    (slope * x).backward()
    close([x.grad.item(), w.grad.item()], [180, 24])
    del x
    slope.backward()
    close(w.grad, 12)


@pytest.mark.parametrize(("make", "second"), [(leaf, 24), (ndl.Tensor, 12)])
def test_retain_grad(make, second):
    x = make(3.0)
    h = x * 2
    h.retain_grad()
    for expected in 12, second:
        (h * h).backward()
        close(h.grad, expected)
    with pytest.raises(RuntimeError, match="does not require"):
        x.detach().retain_grad()


def test_a_retained_gradient_owns_its_memory():
    x = leaf([1, 2])
    h = x + 0
    h.retain_grad()
    (h * 3).backward()
    x.grad.zero_()
    close(h.grad, [3, 3])


def test_numbers_keep_their_sign_and_their_type_from_call_to_call():
    x = ndl.ones(1)
    assert [(x / ndl.where(x < 0, x, zero)).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
    assert [ndl.maximum(x.long(), two).dtype for two in (2, 2.0)] == [ndl.int64, ndl.float32]


class Exp(ndl.TensorOp):
    """Stores its slope wherever `keep` puts it."""

    __slots__ = ("in_slot",)

    def __init__(self, keep, recall):
        self.keep, self.recall, self.cache, self.rules_run = keep, recall, {}, 0

    def compute(self, x):
        self.keep(self, np.exp(x))
        time.sleep(0.001)
        return np.exp(x)

    def gradient(self, out_grad, node):
        self.rules_run += 1
        return out_grad * self.recall(self)


@pytest.mark.parametrize(
    ("keep", "recall"),
    [
        (lambda op, y: setattr(op, "in_slot", y), lambda op: op.in_slot),
        (lambda op, y: op.cache.update(y=y), lambda op: op.cache["y"]),
    ],
)
def test_threads_can_share_an_op_wherever_it_stores_its_slope(keep, recall):
    op, xs = Exp(keep, recall), [leaf(i) for i in range(3)]
    with ThreadPoolExecutor(3) as pool:
        sum(pool.map(op, xs)).backward()
    close([x.grad.item() for x in xs], np.exp([0, 1, 2]))
    assert op.rules_run == 3


def test_a_setting_counts_from_its_own_call_unless_it_was_changed_after_the_last():
    class Scale(ndl.TensorOp):
        def compute(self, x):
            return x * self.forward

        def gradient(self, out_grad, node):
            return out_grad * self.forward * self.sign

    op, x, total = Scale(), leaf(1), 0
    op.sign = 1
    for op.forward in 2, 3:
        total = total + op(x)
    op.sign = -1
    total.backward()
    close(x.grad, -5)


def test_assigning_data_outdates_the_graph_of_a_gradient():
    x = ndl.Tensor(2.0)
    (x**3).backward()
    x.data = 10.0
    with pytest.raises(RuntimeError, match="changed in place"):
        x.grad.backward()
    (x**3).backward()
    x.grad.backward()
    close(x.grad, 60)


def test_a_retained_gradient_of_the_courses_can_be_differentiated():
    x = ndl.Tensor(3.0)
    h = x * 2
    h.retain_grad()
    (h**3).backward()
    h.grad.backward()
    close(x.grad, 72)


def test_a_gradient_without_a_graph_is_never_taken_for_a_constant_that_it_is_not():
    def f(v):
        x = ndl.Tensor(2.0)
        (x**3 * v).backward()
        return x.grad

    with pytest.raises(RuntimeError, match="has no graph"):
        ndl.grad(f)(1.0)
    constant = f(leaf(1))
    close(ndl.grad(lambda v: v * constant)(1.0), 12)


def test_an_op_may_keep_its_slope_in_a_buffer_that_it_reuses():
    class Sin(ndl.TensorOp):
        def __init__(self):
            self.slope = np.zeros(1, "f")

        def compute(self, x):
            np.cos(x, out=self.slope)
            return np.sin(x)

        def gradient(self, grad, node):
            return grad * self.slope

    op, a, b = Sin(), leaf([0]), leaf([3])
    (op(a) + op(b)).backward()
    close([a.grad.item(), b.grad.item()], np.cos([0, 3]))


def test_a_users_rule_may_change_its_incoming_gradient():
    class Double(ndl.TensorOp):
        def compute(self, x):
            return 2 * x

        def gradient(self, out_grad, node):
            out_grad *= 2
            return out_grad

    x, y = leaf([1]), leaf([1])
    ((Double()(x) + y) * 3).backward()
    assert (x.grad.item(), y.grad.item()) == (6, 3)


def test_a_second_change_in_place_does_not_hide_the_first():
    x = leaf([1, 2])
    y = x * 1
    square = y * y
    with ndl.no_grad():
        y += 1
    y *= x
    with pytest.raises(RuntimeError, match="changed in place"):
        square.sum().backward()
