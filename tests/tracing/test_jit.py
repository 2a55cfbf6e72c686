import argparse
import gc
import itertools
import weakref

import numpy as np
import pytest

import needle as ndl
from needle import nn, optim
from needle.tracing import jitted
from tests.helpers import REPLAYING, close, identical, leaf, share_memory

pytestmark = pytest.mark.usefixtures("replaying")

SCALE = 1.0


def settle(function, *args):
    """Call until the next call would be a replay."""
    for _ in range(2):
        function(*args)
    return function


def test_a_number_argument_is_followed(backend):
    f = ndl.jit(lambda x, k: x * k)
    assert [f(ndl.tensor(2.0), k).item() for k in [1, 2, 3, 4] * 3] == [2, 4, 6, 8] * 3
    assert [f(ndl.tensor(2), k=k).dtype for k in [1, 1, 1, 1.0]] == ["i8", "i8", "i8", "f4"]


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda x: x.item() > 0, r"item\(\)"),
        (lambda x: 1 if x > 0 else 0, "branch"),
        (float, r"float\(\)"),
        (lambda x: x.numpy(), r"numpy\(\)"),
        (lambda x: x.tolist(), "tolist"),
        (np.asarray, "asarray"),
        (np.spacing, "spacing"),
        (print, "print"),
        (lambda x: x.cached_data.shape, "cached_data"),
        (lambda x: x[x > 0], "mask"),
    ],
)
def test_a_function_that_reads_a_value_runs_eagerly(read, name):
    f = ndl.jit(read)
    with pytest.warns(UserWarning, match=f"jit: .*{name}"):
        for value in 1.0, 2.0, -1.0, 3.0:
            assert repr(f(ndl.tensor([value]))) == repr(read(ndl.tensor([value])))
    assert f.counts["replayed"] == 0


def test_on_the_numpy_backend_it_simply_runs():
    w, runs = leaf([2], device="cpu_numpy"), []
    f = ndl.jit(lambda x: runs.append(1) or w * x.item())
    assert [f(np.float32([i])).item() for i in range(4)] == [0, 2, 4, 6] and len(runs) == 4


def test_python_state_is_followed(monkeypatch):
    class Scaled(nn.Module):
        shift = 0.0

        def forward(self, x):
            return x * self.gain * SCALE + self.shift

    model, cell, options, table = Scaled(), 1.0, argparse.Namespace(k=1.0), {"k": [1.0]}
    model.gain = 1.0

    def function(x):
        return model(x) * cell * options.k * table["k"][0]

    def rebind():
        nonlocal cell
        cell = 5.0

    f, x = ndl.jit(function), ndl.ones(1)
    for change in [
        rebind,
        lambda: setattr(model, "gain", 2.0),
        lambda: setattr(Scaled, "shift", 1.0),
        lambda: setattr(options, "k", 3.0),
        lambda: table["k"].insert(0, 7.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 11.0),
    ]:
        before = settle(f, x)(x)
        change()
        identical(f(x), function(x))
        assert f(x) != before
    assert f.counts["replayed"] >= 6


def stepper(w, optimizer):
    @ndl.jit
    def step():
        (w * 1).backward()
        optimizer.step()

    return step


def test_a_schedule_needs_no_new_recording(backend):
    for make in optim.SGD, optim.Adam:
        w = leaf(1)
        step = stepper(w, optimizer := make([w]))
        for optimizer.lr in 0.1, 0.1, 0.1, 0.05, 0.01:
            step()
        close(w, 0.64)
        recordings = 2 if make is optim.Adam else 1  # its first step makes its state
        assert step.counts["recorded"] == recordings * (backend in REPLAYING)
    assert optimizer.state[w]["step"].item() == 5


def test_a_rate_that_the_step_reads_is_followed():
    optimizer = optim.SGD([leaf(1)], lr=1)
    f = settle(ndl.jit(lambda x: x * optimizer.lr), ndl.ones(1))
    optimizer.lr = 3
    assert f(ndl.ones(1)).item() == 3


def test_each_replay_draws_afresh(backend):
    def noisy(x):
        return nn.Dropout(0.5)(x) + ndl.randn(64) * ndl.randint(2, (64,))

    runs = []
    for f in noisy, *[ndl.jit(noisy)] * 2:
        ndl.manual_seed(1)
        runs.append(np.array([f(ndl.ones(64)).numpy() for _ in range(5)]))
    identical(runs[0], runs[1])
    identical(runs[0], runs[2])
    assert len(np.unique(runs[0] == 0, axis=0)) == 5


def test_results_are_not_overwritten(backend):
    f = ndl.jit(
        lambda x: {"all": (y := x + 1), "views": [y[1:], y.broadcast_to(2, 2), x], "name": "f"}
    )
    results = [f(ndl.full(2, float(i))) for i in range(1, 5)]
    for i, result in enumerate(results, 1):
        assert [x.tolist() for x in result["views"]] == [[i + 1], [[i + 1] * 2] * 2, [i, i]]
        assert share_memory(result["all"], result["views"][0])


def test_train_and_eval_are_followed(backend):
    layer, x = nn.Dropout(1), ndl.tensor([1.0, 2.0])
    f = ndl.jit(layer)
    for training in [True] * 3 + [False] * 3 + [True, False]:
        layer.train(training)
        close(f(x), [0, 0] if training else [1, 2])


def test_new_shapes_and_assigned_weights_are_followed(backend):
    mean = ndl.jit(ndl.mean)
    assert [mean(np.full((n, 2), 2.0)).item() for n in (4, 4, 4, 1)] == [2] * 4
    total = ndl.jit(lambda xs: xs[0] + xs[1]["b"])
    assert [total([ndl.tensor(i), {"b": np.array(i)}]).item() for i in range(4)] == [0, 2, 4, 6]
    layer, x = nn.Linear(1, 1, bias=False), ndl.ones(1, 1)
    f = settle(ndl.jit(ndl.no_grad()(lambda x: layer(x))), x)
    for i, change in enumerate(
        [
            lambda w: layer.load_state_dict({"weight": w}),
            lambda w: setattr(layer.weight, "data", w),
            lambda w: setattr(layer, "weight", nn.Parameter(w)),
        ]
    ):
        change(np.float32([[i]]))
        assert [f(x).item() for _ in range(3)] == [i] * 3


@pytest.mark.parametrize("label", [3, -1])
def test_labels_are_checked_in_a_replay(label):
    layer = nn.Linear(2, 3)
    optimizer = optim.SGD(layer.parameters(), 0.1)

    @ndl.jit
    def step(y):
        nn.SoftmaxLoss()(layer(ndl.ones(1, 2)), y).backward()
        optimizer.step()

    settle(step, np.array([0]))
    before = layer.weight.numpy()
    with pytest.raises(IndexError, match=f"label {label} .* 3 classes"):
        step(np.array([label]))
    identical(layer.weight, before)
    step(np.array([1]))
    assert step.counts["replayed"] == 1


def test_a_used_gradient_raises_unless_it_is_returned():
    w = leaf([1])
    optimizer = optim.SGD([w], 0.5)

    @ndl.jit
    def step():
        (w * w).backward()
        optimizer.step()
        return w.grad

    for _ in range(4):
        expected = 2 * w.item()
        assert step().item() == expected
        with pytest.raises(RuntimeError, match="return it from the step"):
            _ = w.grad
    optimizer.zero_grad()
    assert w.grad is None


def test_a_replay_counts_as_a_change_in_place():
    w, x = leaf(1), ndl.ones(1)
    step, bump = settle(stepper(w, optim.SGD([w], 0.1))), settle(ndl.jit(lambda x: x.add_(1)), x)
    for change in step, lambda: bump(x):
        y = w * x
        change()
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()
    y = w * x
    step()
    del step
    gc.collect()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


def test_a_result_can_be_differentiated_from_outside():
    w = leaf(3)
    f = ndl.jit(lambda x: x * x * w)
    for i in range(4):
        x, w.grad = leaf(i), None
        f(x if i % 2 else x * 1).backward()
        close([x.grad.item(), w.grad.item()], [6 * i, i * i])


def test_a_loss_from_a_training_step_refuses_another_backward():
    w = leaf(3)
    step = ndl.jit(lambda: ((loss := w * w).backward(), loss)[1])
    for i in range(1, 6):
        with pytest.raises(RuntimeError, match="graph was not kept"):
            (step() + w).backward()
        close(w.grad, 6 * i)


def run_both(make, calls=8):
    """`make` gives a fresh step and the tensors to compare. Return how many calls were replays."""
    outcomes = []
    for wrap in (lambda f: f), ndl.jit:
        ndl.manual_seed(0)
        function, observe = make()
        step = wrap(function)
        outcomes.append([[x.numpy() for x in observe(step, ndl.randn(3))] for _ in range(calls)])
    for eager, replayed in zip(*outcomes, strict=True):
        for a, b in zip(eager, replayed, strict=True):
            identical(b, a)
    return step.counts["replayed"]


def test_updates_written_by_hand():
    def course():
        w = ndl.Tensor(np.ones(3, "f"))

        def step(x):
            ((w * ndl.Tensor(x)) ** 2).sum().backward()
            old, w.data = w.data, w.data - 0.1 * w.grad.data
            return old

        return step, lambda step, x: [step(x), w, w.grad]

    def pytorch():
        w = leaf([1, 1, 1])

        def step(x):
            ((w * x) ** 2).sum().backward()
            with ndl.no_grad():
                w.sub_(0.1 * w.grad)
            w.grad.zero_()

        return step, lambda step, x: step(x) or [w, w.grad]

    def as_arguments():
        w = leaf([1, 1, 1])

        def step(a, b, x):
            (a * b * x).sum().backward()
            a.data, a.grad = a.data - 0.1 * a.grad, None

        return step, lambda step, x: step(w, w, x) or [w]

    for make in course, pytorch, as_arguments:
        assert run_both(make) >= 4


def test_arguments_that_share_memory_with_what_the_step_writes():
    def make():
        state = ndl.ones(4)

        def step(x):
            before = x * 2
            state[1:] += 1
            return before + x

        calls = itertools.count()
        return step, lambda step, x: [step([x, x, x, state[1:], state[:3]][next(calls) % 5]), state]

    assert run_both(make, 15) > 0


def test_state_kept_in_python_objects_is_never_stale():
    def make(always):
        memory = {}

        def step(x):
            if always or not memory:
                memory["h"] = memory.get("h", 0) + x
            return memory["h"] * x

        return step, lambda step, x: [step(x), memory["h"]]

    assert run_both(lambda: make(always=False)) > 0
    with pytest.warns(UserWarning, match="changes `memory`"):
        assert run_both(lambda: make(always=True)) == 0
    update, params = ndl.jit(lambda p: p.update(w=p["w"] + 1)), {"w": ndl.zeros(1)}
    with pytest.warns(UserWarning, match="changes `an argument`"):
        assert [update(params) or params["w"].item() for _ in range(5)] == [1, 2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="changed a list or dict of arrays"):
        update({"w": np.ones(1)})


def test_a_users_op_is_replayed_as_a_call():
    class Cumsum(ndl.TensorOp):
        def compute(self, x):
            return np.cumsum(x) + np.random.rand()

        def gradient(self, out_grad, node):
            return Cumsum()(out_grad.flip()).flip()

    class Stateful(ndl.TensorOp):
        def compute(self, x):
            self.slope = np.cos(x)
            return np.sin(x)

        def gradient(self, out_grad, node):
            return out_grad * self.slope

    def make(op):
        return ndl.grad(lambda x: (op()(x * 2) ** 2).sum()), lambda step, x: [step(x)]

    assert run_both(lambda: make(Cumsum)) > 0
    with pytest.warns(UserWarning, match="stored on Stateful"):
        assert run_both(lambda: make(Stateful)) == 0


def test_a_batch_that_is_unlike_the_last_is_noticed():
    w = ndl.ones(2)
    f = ndl.jit(lambda x, k=1: x * w * k)
    for call, expected in [
        (lambda: f(ndl.ones(2), k=2).tolist(), [2, 2]),
        (lambda: f(ndl.ones(2), ndl.full(2, 3.0)).tolist(), [3, 3]),
        (lambda: f(ndl.ones(1, 2)).shape, (1, 2)),
        (lambda: f(ndl.ones(2).double()).dtype, ndl.float64),
        (lambda: f(leaf([1, 1])).requires_grad, True),
    ]:
        for _ in range(4):
            f(ndl.ones(2))
        assert call() == expected
    with pytest.raises(ValueError, match="different devices"):
        f(ndl.ones(2, device="cpu_numpy"))


def test_which_tensors_a_batch_is_made_of_is_noticed():
    w = ndl.ones(2)
    f = ndl.jit(lambda x, y: x + y + 10 * (x is y) + 100 * (x is w))
    a = ndl.full(2, 2.0)
    for args, expected in [((a, a), 14), ((w, a), 103), ((a, a.detach()), 4), ((a, w), 3)]:
        for _ in range(4):
            assert f(ndl.ones(2), ndl.zeros(2)).tolist() == [1, 1]
        assert f(*args).tolist() == [expected] * 2


def test_a_recording_with_one_array_in_two_places_takes_no_fast_path():
    w, a = ndl.ones(2), ndl.full(2, 2.0)
    f = ndl.jit(lambda x, y: x - y + w)
    for first, second in (a, a.detach()), (w.detach(), a):
        for _ in range(4):
            f(first, second)
        assert f(ndl.full(2, 7.0), ndl.full(2, 3.0)).tolist() == [5, 5]


def test_a_mode_that_changes_between_like_batches_is_noticed():
    w = leaf([1, 1])
    f = ndl.jit(lambda x: (x * w).sqrt())
    with ndl.no_grad():
        for _ in range(4):
            f(ndl.ones(2))
    assert f(ndl.ones(2)).requires_grad
    for _ in range(4):
        f(ndl.ones(2))
    with ndl.detect_anomaly(), pytest.raises(FloatingPointError):
        f(-ndl.ones(2))


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_gradient_from_between_like_batches_is_used(zeroes):
    w = nn.Parameter(ndl.zeros(2))
    optimizer = optim.SGD([w], lr=1)

    @ndl.jit
    def step(x):
        (x * w).sum().backward()
        optimizer.step()
        if zeroes:
            optimizer.zero_grad()

    for _ in range(6):
        step(ndl.ones(2))
    (10 * w).sum().backward()
    step(ndl.ones(2))
    assert w.tolist() == [-17, -17] and step.counts["replayed"] > 1


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.requires_grad_(False),
        lambda w: setattr(w, "data", ndl.ones(2)),
        lambda w: setattr(w, "grad", ndl.ones(2)),
        lambda w: setattr(w, "note", "harmless"),
        lambda w: setattr(w, "__dict__", vars(nn.Parameter(ndl.ones(2))).copy()),
    ],
)
def test_a_weight_that_changes_between_like_batches_is_noticed(change):
    def train(wrap):
        w, bias = nn.Parameter(ndl.zeros(2)), nn.Parameter(ndl.zeros(2))
        optimizer = optim.SGD([w, bias], lr=1, momentum=0.5)
        step = wrap(lambda x: (x * w + bias).sum().backward() or optimizer.step())
        for i in range(12):
            if i == 6:
                change(w)
            step(ndl.ones(2))
        return w.tolist(), bias.tolist()

    assert train(ndl.jit) == train(lambda f: f)


def test_methods_and_nested_functions():
    class Model(nn.Module):
        def __init__(self, k):
            self.k = k

        @ndl.jit
        def forward(self, x):
            return x * self.k

    a, b = Model(2), Model(3)
    both = ndl.jit(lambda x: a(b(x)))
    for a.k in 2, 2, 2, 2, 5:
        assert [f(np.ones(1)).item() for f in (a, b, both)] == [a.k, 3, 3 * a.k]


def test_the_cache_is_bounded_and_holds_no_arguments(monkeypatch):
    monkeypatch.setattr(jitted, "INITIAL_BUDGET", 1000)
    monkeypatch.setattr(jitted, "MAX_MISSES", 1000)
    f = ndl.jit(lambda x, k: x * k)
    for k in range(jitted.MAX_RECORDINGS + 10):
        array = np.ones(3)
        settle(f, array, k)
    assert sum(map(len, f._cache.values())) == jitted.MAX_RECORDINGS
    reference = weakref.ref(array)
    del array
    gc.collect()
    assert reference() is None


def test_the_gradient_of_an_argument_is_differentiated_rightly_or_not_at_all():
    f = ndl.jit(lambda x: (x**3).backward())
    for call in range(4):
        x = ndl.Tensor(2.0)
        f(x)
        close(x.grad, 12)
        if call < 2:
            (x.grad * 2).backward()
            close(x.grad, 24)
        else:
            with pytest.raises(RuntimeError, match="graph was not kept"):
                x.grad.backward()


def test_a_returned_tensor_keeps_the_gradient_that_it_retained():
    w = leaf(3)

    @ndl.jit
    def step(x):
        h = w * x
        h.retain_grad()
        (h * h).backward()
        return h

    assert [step(ndl.tensor(float(i))).grad.item() for i in range(6)] == [0, 6, 12, 18, 24, 30]
    assert step.counts["replayed"] > 0
