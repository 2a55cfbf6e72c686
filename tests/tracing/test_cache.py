"""Which calls get a recording, how long it is kept, and what an error in a replay leaves."""

import _thread
import gc
import random
import signal
import types
import warnings
import weakref

import numpy as np
import pytest

import needle as ndl
from needle import nn, optim
from needle.tracing import jitted, replay
from tests.helpers import identical

pytestmark = pytest.mark.usefixtures("native")


def train(model, optimizer, x):
    loss = (model(x) ** 2).sum()
    loss.backward()
    optimizer.step()
    return loss


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
        self.optimizer = optim.Adam(self.model.parameters())

    @ndl.jit
    def step(self, x):
        return train(self.model, self.optimizer, x)


def as_arguments(world):
    step = ndl.jit(train)
    return step, lambda x: step(world["trainer"].model, world["trainer"].optimizer, x)


def as_self(world):
    return Trainer.step, lambda x: world["trainer"].step(x)


def as_a_global(world):
    exec("def step(x): return train(trainer.model, trainer.optimizer, x)", world)
    return (ndl.jit(world["step"]),) * 2


def in_a_closure_that_is_passed(world):
    step, closures = ndl.jit(lambda f, x: f(x)), weakref.WeakKeyDictionary()

    def call(x):
        model, optimizer = (trainer := world["trainer"]).model, trainer.optimizer
        return step(closures.setdefault(trainer, lambda x: train(model, optimizer, x)), x)

    return step, call


@pytest.mark.parametrize("way", [as_arguments, as_self, as_a_global, in_a_closure_that_is_passed])
def test_a_model_that_is_dropped_is_freed(way):
    step, call = way(world := {"train": train})
    for _ in range(3):
        world["trainer"], replayed = Trainer(), step.counts["replayed"]
        weight = weakref.ref(world["trainer"].model[0].weight.cached_data)
        for _ in range(6):
            call(ndl.ones(2, 3))
        assert step.counts["replayed"] > replayed
        del world["trainer"]
        gc.collect()
        assert weight() is None


def test_an_object_at_a_dropped_ones_address_is_not_taken_for_it():
    class Scale:
        def __init__(self, k):
            self.k = k

    f = ndl.jit(lambda scale, x: x * scale.k)
    for k in range(8):
        scale = Scale(k)
        assert [f(scale, ndl.ones(1)).item() for _ in range(3)] == [k] * 3
        del scale


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("in_a_row", [1, 10])
def test_a_fixed_set_of_models_replays(in_a_row):
    step, trainers, x = ndl.jit(train), [Trainer() for _ in range(32)], ndl.ones(2, 3)
    for _ in range(100 // in_a_row):
        for trainer in trainers:
            for _ in range(in_a_row):
                step(trainer.model, trainer.optimizer, x)
    assert step.counts["replayed"] >= 3200 - 32 * (4 + in_a_row)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shuffled", [False, True])
def test_shapes_that_recur_replay(shuffled):
    f, lengths = ndl.jit(lambda x: x * 2), [*range(1, 65)] * 40
    if shuffled:
        random.Random(0).shuffle(lengths)
    for n in lengths:
        f(ndl.ones(n))
    assert f.counts["replayed"] >= 64 * 35


def test_a_cache_that_keeps_growing_is_soon_not_recorded():
    extend, cache = ndl.jit(lambda cache: ndl.cat([cache, cache[-1:] + 1])), ndl.zeros(1)
    for _ in range(50):
        cache = extend(cache)
    assert cache.tolist() == [*range(51)] and extend.counts["eager"] == 48


@pytest.mark.parametrize(
    "lengths", [sorted([*range(1, 700)] * 3), random.Random(0).choices(range(1, 1000), k=2000)]
)
def test_shapes_that_seldom_recur_cost_few_recordings(lengths):
    f = ndl.jit(lambda x: x * 2)
    with pytest.warns(UserWarning, match="shapes of its argument `x` keep changing; pad"):
        for n in lengths:
            f(ndl.ones(n))
    assert f.counts["recorded"] + f.counts["audited"] < 2 * jitted.INITIAL_BUDGET


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda f, k: f(ndl.ones(1), k), "argument `weight` keeps changing; pass .* as a tensor"),
        (lambda f, k: f(ndl.ones(1), weight=np.float32(k)), "argument `weight` .* as a tensor"),
        (lambda f, k: f(ndl.ones(1), 1, k), "argument at position 2 .* as a tensor"),
    ],
)
def test_the_warning_names_a_float_that_keeps_changing(call, words):
    f = ndl.jit(lambda x, weight, *rest: x * weight)
    with pytest.warns(UserWarning, match=words) as caught:
        for i in range(60):
            call(f, i / 60)
    assert [warning.filename for warning in caught] == [__file__]


def test_the_warning_names_an_attribute_that_keeps_changing():
    state = types.SimpleNamespace()
    f = ndl.jit(lambda x: x * state.beta)
    with pytest.warns(UserWarning, match="`state.beta` keeps changing"):
        for state.beta in np.linspace(0, 1, 100).tolist():
            f(ndl.ones(1))


def test_inside_a_transform_it_says_why_it_does_not_replay():
    square = ndl.jit(lambda x: x * x)
    with warnings.catch_warnings(action="error"):
        outside = ndl.jit(ndl.grad(square))
        assert [outside(ndl.tensor(3.0)).item() for _ in range(3)] == [6] * 3
    with pytest.warns(UserWarning, match=r"jit\(grad\(f\)\)") as caught:
        assert [ndl.grad(square)(3.0).item() for _ in range(3)] == [6] * 3
    assert [warning.filename for warning in caught] == [__file__]


class Positive(ndl.TensorOp):
    def compute(self, x):
        if x.max() > 2:
            raise ValueError("too large")
        return x.copy()


@pytest.mark.parametrize(
    "attempt",
    [lambda t, i: t[i], lambda t, i: nn.SoftmaxLoss()(t[None], i), lambda t, i: Positive()(i)],
)
def test_a_handler_that_was_recorded_is_not_replayed(attempt):
    def f(i):
        try:
            return attempt(table, i)
        except (IndexError, ValueError):
            return -table

    table, fast = ndl.tensor([1.0, 2.0, 3.0]), ndl.jit(f)
    with pytest.warns(UserWarning, match="catches an error that depends on a tensor's values"):
        for i in 7, 7, 7, 1, 7, 2:
            identical(fast(ndl.tensor([i])), f(ndl.tensor([i])))


def test_a_handler_that_was_not_recorded_still_runs():
    def f(i):
        try:
            return table[i]
        except IndexError:
            return table[:1] * 0

    table, fast = ndl.tensor([1.0, 2.0, 3.0]), ndl.jit(f)
    assert [fast(ndl.tensor([i])).item() for i in (0, 1, 2, 2, 7, 1)] == [1, 2, 3, 3, 0, 2]
    assert fast.counts["replayed"] == 3


def test_a_replay_that_has_written_is_not_run_again_after_an_error():
    total, table = ndl.zeros(1), ndl.ones(3)
    f = ndl.jit(lambda i: total.add_(1) * table[i])
    for _ in range(3):
        f(ndl.tensor([0]))
    with pytest.raises(IndexError):
        f(ndl.tensor([7]))
    assert total.item() == 4


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("size", "writes_first"), [(1, False), (2**27, False), (2**27, True)])
def test_ctrl_c_in_a_replay_moves_all_the_weights_or_none(size, writes_first, ctrl_c, monkeypatch):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(2)))
    optimizer, x = optim.SGD(model.parameters(), 0.1), ndl.ones(2, 4)
    steps, count = ndl.zeros(1), ndl.zeros(1)

    @ndl.jit
    def step(x):
        if writes_first:
            count.add_(1)
        model(x * x[0, 0].broadcast_to((size,)).max()).mean().backward()
        optimizer.step()
        steps.data = steps + 1

    for _ in range(4):
        step(x)
    before = [p.numpy() for p in model.parameters()]

    # Building the program's arguments sends the signal. No Python runs from then until the program
    # does, so nothing else can notice it.
    def interrupting(program, arrays, seconds):
        signals = map(_thread.interrupt_main, [signal.SIGINT])
        return map(program, arrays, signals)

    monkeypatch.setattr(replay, "map", interrupting, raising=False)
    with pytest.raises(KeyboardInterrupt):
        step(x)
    moved = {(p.numpy() != old).any() for p, old in zip(model.parameters(), before, strict=True)}
    completes = writes_first or size == 1
    assert moved == {completes} and steps.item() == 4 + completes


@pytest.mark.filterwarnings("error")
def test_calls_on_the_numpy_backend_use_no_budget():
    f = ndl.jit(lambda x: x * 2)
    for _ in range(100):
        f(ndl.ones(1, device="cpu_numpy"))
    for _ in range(3):
        f(ndl.ones(1))
    assert f.counts["replayed"] == 1
