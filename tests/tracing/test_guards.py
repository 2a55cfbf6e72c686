"""Whatever Python state a jitted function reads or writes, each call gives the eager result."""

import collections
import dataclasses
import functools
import itertools
import math
import os
import random
import time
import types
import typing
import warnings

import numpy as np
import pytest

import needle as ndl
from needle import nn, optim
from needle.tracing import jitted
from needle.tracing.guards import trust
from tests.helpers import identical, leaf

pytestmark = pytest.mark.usefixtures("native")

SCALE = 1.0
X = [1.0, 2.0, 3.0]


def run(make, wrap, calls=6):
    """`make` gives a function, and a change to make to its world after it has settled."""
    random.seed(0), np.random.seed(0), ndl.manual_seed(0)
    function, change = make()
    f, results = wrap(function), []
    for call in range(2 * calls):
        if call == calls and change:
            change()
        results.append(f(ndl.tensor(X)).numpy())
    return results, f


def agrees(make):
    expected, _ = run(make, lambda f: f)
    results, f = run(make, ndl.jit)
    identical(np.array(results), np.array(expected))
    assert len(np.unique(expected, axis=0)) > 1
    return f.counts


def cases(table):
    def add(make):
        table[make.__name__] = make

    return add


REPLAYS, DECLINES = {}, {}
replays, declines = cases(REPLAYS), cases(DECLINES)


@replays
def an_arrays_item():
    a = np.ones(3)
    return lambda x: x * float(a[1]), lambda: a.fill(2)


@replays
def a_mask():
    mask = np.array([True, False, True])
    return lambda x: x[mask].sum(), lambda: mask.fill(True)


@replays
def numpys_arithmetic_and_math():
    a = np.ones(3)
    return lambda x: x * np.sqrt(a * 2).sum() / math.log(3), lambda: a.fill(2)


@replays
def a_set():
    names = {"a"}
    return lambda x: x * 2 if "b" in names else x, lambda: names.add("b")


@replays
def a_deque():
    queue = collections.deque([1.0])
    return lambda x: x * queue[0], lambda: queue.appendleft(2.0)


@replays
def an_ordered_dicts_order():
    table = collections.OrderedDict(a=1.0, b=2.0)
    return lambda x: x * next(iter(table.values())), lambda: table.move_to_end("a")


@replays
def a_missing_key():
    table = {}
    return lambda x: x * table.get("k", 1), lambda: table.update(k=2)


@replays
def a_length():
    items = [0]
    return lambda x: x * len(items), lambda: items.append(0)


@replays
def a_method_of_the_class():
    class Net(nn.Module):
        def forward(self, x):
            return x * 2

    return Net(), lambda: setattr(Net, "forward", lambda self, x: x * 3)


@replays
def a_method_of_the_instance():
    net = nn.ReLU()
    return lambda x: net(x), lambda: setattr(net, "forward", lambda x: -x)


@replays
def a_method_that_a_subclass_gains():
    class Net(nn.ReLU):
        pass

    net = Net()
    return lambda x: net(x), lambda: setattr(Net, "forward", lambda self, x: -x)


@replays
def an_operator():
    class Scale:
        def __mul__(self, x):
            return x * 2

    scale = Scale()
    return lambda x: scale * x, lambda: setattr(Scale, "__mul__", lambda self, x: x)


@replays
def an_objects_class():
    class Double:
        def __call__(self, x):
            return x * 2

    class Triple:
        def __call__(self, x):
            return x * 3

    f = Double()
    return lambda x: f(x), lambda: setattr(f, "__class__", Triple)


@replays
def a_functions_attribute():
    def f(x):
        return x * f.k

    f.k = 1
    return f, lambda: setattr(f, "k", 2)


@replays
def a_functions_code():
    def f(x):
        return x * 2

    return lambda x: f(x), lambda: setattr(f, "__code__", (lambda x: x * 3).__code__)


@replays
def a_default():
    def f(x, k=[1]):  # noqa: B006
        return x * k[0]

    return f, lambda: f.__defaults__[0].insert(0, 2)


@replays
def a_keyword_only_default():
    def f(x, *, k=1):
        return x * k

    return f, lambda: f.__kwdefaults__.update(k=2)


@replays
def a_config():
    @dataclasses.dataclass(slots=True)
    class Config:
        rate: float = 1

        @property
        def twice(self):
            return 2 * self.rate

    config = Config()
    return lambda x: x * config.twice, lambda: setattr(config, "rate", 2)


@replays
def an_attribute_by_name():
    options = types.SimpleNamespace(a=1)
    return lambda x: x * getattr(options, "b", 1), lambda: setattr(options, "b", 2)


@replays
def an_attribute_of_a_result():
    options = types.SimpleNamespace(k=1)
    return lambda x: x * (lambda: options)().k, lambda: setattr(options, "k", 2)


@replays
def an_attribute_in_a_comprehension():
    items = [types.SimpleNamespace(k=1), types.SimpleNamespace(k=1)]
    return lambda x: x * sum([item.k for item in items]), lambda: setattr(items[1], "k", 2)


@replays
def a_partial():
    scales = [1]
    return functools.partial(lambda k, x: x * k[0], scales), lambda: scales.insert(0, 2)


@replays
def a_list_of_layers():
    model = nn.Sequential(nn.ReLU())
    return lambda x: model(x), lambda: model.append(nn.Tanh())


@replays
def a_flag_that_is_used_once():
    state = types.SimpleNamespace(reset=True, h=ndl.zeros(3))

    def f(x):
        if state.reset:
            state.h.zero_()
            state.reset = False
        return state.h.add_(x) * 1

    return f, lambda: setattr(state, "reset", True)


@replays
def a_state_that_is_loaded_inside():
    layer, source = nn.Linear(3, 1), nn.Linear(3, 1)

    @ndl.no_grad()
    def f(x):
        layer.load_state_dict(source.state_dict())
        return layer(x)

    return f, lambda: source.weight.data.mul_(2)


@replays
def a_seed_that_is_set_outside():
    return lambda x: x * ndl.rand(3), lambda: ndl.manual_seed(5)


@replays
def a_dict_with_dots():
    config = type("Dots", (dict,), {"__getattr__": dict.get})(k=1)
    return lambda x: x * config.k, lambda: config.update(k=2)


@replays
def a_dict_that_is_read_through_super():
    class Config(dict):
        def __getattr__(self, name):
            return super().__getitem__(name)

    config = Config(k=1)
    return lambda x: x * config.k, lambda: config.update(k=2)


@replays
def an_attribute_that_a_class_gains():
    config = type("Config", (), {})
    return lambda x: x * getattr(config, "k", 1), lambda: setattr(config, "k", 2)


@replays
def a_namespace_that_is_compared():
    a, b = types.SimpleNamespace(k=1), types.SimpleNamespace(k=1)
    return lambda x: x * (a == b), lambda: setattr(a, "k", 2)


@replays
def a_polynomial():
    p = np.poly1d([1.0, 1.0])
    return lambda x: x * float(p(2)), lambda: p.coeffs.fill(2)


@replays
def a_mode_that_the_step_sets():
    model = nn.Sequential(nn.Dropout(0.5))
    return lambda x: model.train()(x) + model.eval()(x), model.train


@declines
def a_record():
    row = np.zeros(1, [("k", "f")])[0]
    return lambda x: x * float(row["k"]), lambda: row.__setitem__("k", 2)


@declines
def an_array_that_is_used_and_then_changed():
    def f(x):
        mask = np.ones(3)
        y = x * mask
        mask *= 2
        return y + x * mask + ndl.rand(1)

    return f, None


@declines
def an_array_that_a_tensor_writes_to():
    a, gain = np.zeros(3, "f"), ndl.ones(1)
    t = ndl.from_numpy(a)

    def f(x):
        t.copy_(x * gain)
        return x * float(a.sum())

    return f, lambda: gain.add_(1)


@declines
def an_op_that_is_changed_between_uses():
    class Scale(ndl.TensorOp):
        def compute(self, x):
            return x * self.k

    op = Scale()

    def f(x):
        op.k = 2
        y = op(x)
        op.k = 3
        return y + op(x) + ndl.rand(1)

    return f, None


@declines
def an_op_that_keeps_a_list():
    class Relu(ndl.TensorOp):
        def __init__(self):
            self.masks = []

        def compute(self, x):
            self.masks.append(x > 0)
            return x * (x > 0)

        def gradient(self, grad, node):
            return grad * self.masks[-1]

    shift = ndl.zeros(1)
    return ndl.grad(lambda x: Relu()(x - shift).sum()), lambda: shift.add_(2)


@declines
def a_counter():
    state = types.SimpleNamespace(n=0)

    def f(x):
        state.n += 1
        return x * (state.n % 8 == 0)

    return f, None


@declines
def a_counter_in_a_cell():
    n = 0

    def f(x):
        nonlocal n
        n += 1
        return x * (n > 8)

    return f, None


@declines
def a_counter_in_an_array():
    n = np.zeros(1)

    def f(x):
        n[0] += 1
        return x * bool(n[0] > 8)

    return f, None


@declines
def a_log():
    log = []
    return lambda x: log.append(0) or x * (len(log) > 8), None


@declines
def an_iterator():
    numbers = itertools.count()
    return lambda x: x * (next(numbers) > 8), None


@declines
def a_generator():
    numbers = (n > 8 for n in range(99))
    return lambda x: x * next(numbers), None


@declines
def pythons_randomness():
    return lambda x: x * (random.random() < 0.3), None


@declines
def numpys_randomness():
    return lambda x: x * (np.random.rand() > 0.9), None


@declines
def a_numpy_generator():
    rng = np.random.default_rng(0)
    return lambda x: x * (rng.random() > 0.9), None


@declines
def a_clock():
    start = [math.inf]
    return lambda x: x * (time.time() > start[0]), lambda: start.insert(0, 0)


@declines
def a_cached_function():
    cached = functools.cache(lambda: options.k)
    options = types.SimpleNamespace(k=1)
    return lambda x: x * cached(), lambda: (setattr(options, "k", 2), cached.cache_clear())


@declines
def a_tensors_value():
    w = ndl.ones(1)
    return lambda x: x if w > 1 else -x, lambda: w.add_(1)


@declines
def a_tensor_that_is_kept():
    state = {"h": 0}
    return lambda x: state.update(h=state["h"] + x) or state["h"], None


@pytest.mark.parametrize("name", REPLAYS)
def test_a_change_is_followed_and_replays_go_on(name):
    assert agrees(REPLAYS[name])["replayed"] >= 6


@pytest.mark.parametrize("name", DECLINES)
def test_what_no_guard_can_follow_runs_eagerly_with_one_warning(name):
    with pytest.warns(UserWarning, match="jit: .* runs eagerly, since") as caught:
        assert agrees(DECLINES[name])["replayed"] == 0
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("ignore:jit")
def test_the_environment_and_a_series_are_never_stale(monkeypatch):
    def environment():
        monkeypatch.setenv("GAIN", "1")
        return lambda x: x * int(os.environ["GAIN"]), lambda: monkeypatch.setenv("GAIN", "2")

    def series():
        column = pytest.importorskip("pandas").Series([1.0])
        return lambda x: x * float(column[0]), lambda: column.__setitem__(0, 2.0)

    agrees(environment), agrees(series)


@pytest.mark.filterwarnings("ignore:jit")
def test_an_op_that_first_stores_something_in_a_replay_raises_there():
    class Shrink(ndl.TensorOp):
        scale = 1.0

        def compute(self, x):
            if x.max() > 1:
                self.scale = float(x.max())
            return x / self.scale

        def gradient(self, grad, node):
            return grad / self.scale

    f = ndl.jit(ndl.grad(lambda x: Shrink()(x).sum()))
    assert [f(ndl.tensor([0.5])).item() for _ in range(4)] == [1] * 4
    with pytest.raises(RuntimeError, match="stored something"):
        f(ndl.tensor([4.0]))
    assert f(ndl.tensor([4.0])).item() == 0.25


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("key", [id, lambda x: x], ids=["id", "itself"])
def test_an_argument_may_be_a_key(key):
    a, b = ndl.ones(1), ndl.ones(1)
    gains = {key(a): 2, key(b): 3}
    f = ndl.jit((lambda x: x * gains[id(x)]) if key is id else (lambda x: x * gains[x]))
    assert [f(x).item() for x in (a, a, a, a, b)] == [2, 2, 2, 2, 3]


def test_a_cast_to_a_type_variable_replays():
    T, P = typing.TypeVar("T"), typing.ParamSpec("P")  # which are written in C from Python 3.12 on
    f = ndl.jit(lambda x: typing.cast(T, typing.cast(P, x) * 2))
    assert [f(ndl.tensor(i)).item() for i in range(4)] == [0, 2, 4, 6] and f.counts["replayed"]


def test_a_global_is_followed(monkeypatch):
    def make():
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        return lambda x: x * SCALE, lambda: monkeypatch.setitem(globals(), "SCALE", 2.0)

    assert agrees(make)["replayed"] >= 6


def test_a_side_effect_happens_on_every_call(capsys):
    f = ndl.jit(lambda x: print("step") or x)
    with pytest.warns(UserWarning, match="`print`"):
        for _ in range(5):
            f(ndl.ones(1))
    assert capsys.readouterr().out == "step\n" * 5


class Trainer:
    def __init__(self):
        self.files = [(f"{i}.png", i % 10) for i in range(40_000)]
        self.vocabulary = {f"word{i}": i for i in range(50_000)}
        self.losses, self.steps = [], 0
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        self.optimizer = optim.Adam(self.model.parameters(), 0.1)

    def step(self, x):
        loss = (self.model(x) ** 2).sum() / len(self.files) * self.vocabulary["word7"]
        loss.backward()
        self.optimizer.step()
        return loss


@pytest.mark.parametrize(
    "change", [lambda model: model.eval(), lambda model: model[0].weight.requires_grad_(False)]
)
def test_a_trainer_with_data_and_a_log_replays_and_guards_only_what_it_reads(change):
    def train(wrap):
        ndl.manual_seed(0)
        trainer = Trainer()
        step = wrap(trainer.step)
        for trainer.steps in range(16):
            if trainer.steps == 8:
                change(trainer.model)
            trainer.losses.append(step(ndl.ones(2, 3)).item())
        return trainer.losses, step

    (expected, _), (losses, step) = train(lambda f: f), train(ndl.jit)
    assert losses == expected and step.counts["replayed"] >= 11
    for entries in step._cache.values():
        assert all(sum(map(len, entry.guards)) < 1000 for entry in entries)


def test_freezing_and_thawing_cost_no_eager_call():
    trainer = Trainer()
    step = ndl.jit(lambda x: trainer.optimizer.zero_grad() or trainer.step(x))
    for i in range(20):
        trainer.model[0].requires_grad_(not 5 <= i < 10)
        step(ndl.ones(2, 3))
    assert step.counts["eager"] == 0


def test_a_step_that_would_compare_a_whole_table_runs_eagerly():
    table = dict.fromkeys(range(50_000), 1)
    f = ndl.jit(lambda x: x * sum(table.values()))
    with pytest.warns(UserWarning, match="all of `table"):
        assert [f(ndl.ones(1)).item() for _ in range(4)] == [50_000] * 4


def test_gradients_accumulate_under_a_counter():
    def train(wrap):
        w, state = leaf([1, 1, 1]), types.SimpleNamespace(n=0)
        optimizer = optim.SGD([w], 0.01)

        @wrap
        def step(x):
            (w * w * x).sum().backward()
            state.n += 1
            if state.n % 16 == 0:
                optimizer.step()

        for _ in range(500):
            step(ndl.tensor(X))
        return w

    with pytest.warns(UserWarning, match="changes `state.n`"):
        identical(train(ndl.jit), train(lambda f: f))


def test_ever_changing_shapes_stop_being_recorded():
    f = ndl.jit(lambda x: x * 2)
    with pytest.warns(UserWarning, match="keep changing"):
        for n in range(1, 2000):
            assert f(ndl.ones(n)).shape == (n,)
    assert f.counts["recorded"] <= jitted.INITIAL_BUDGET + 5
    for _ in range(2 * jitted.MAX_BACKOFF):
        f(ndl.ones(3))
    assert f.counts["replayed"] > 0


def test_a_dict_subclass_is_an_argument_like_any_dict():
    f = ndl.jit(lambda batch: batch["x"] * 2)
    for kind in collections.OrderedDict, type("Batch", (dict,), {}), collections.UserDict:
        with warnings.catch_warnings(action="ignore"):
            assert [f(kind(x=ndl.tensor(i))).item() for i in range(5)] == [0, 2, 4, 6, 8]


def test_one_tensor_passed_twice_stays_one_tensor():
    def function(a, b):
        a.data = a.data + 1
        return b * 1

    f, x, y = ndl.jit(function), ndl.zeros(1), ndl.zeros(1)
    assert [f(x, x).item() for _ in range(4)] == [1, 2, 3, 4]
    assert [f(x, y).item() for _ in range(4)] == [0] * 4 and x.item() == 8


def test_a_gradient_from_outside_can_be_returned():
    w = leaf(1)
    f = ndl.jit(lambda: w.grad)
    for i in range(5):
        w.grad = None
        (w * i).backward()
        assert f().item() == i


def test_a_named_tuples_default_is_guarded(replaying):
    class Settings(typing.NamedTuple):
        scales: list = [1.0]  # noqa: RUF012

    scale, x = ndl.jit(lambda x: x * Settings().scales[0]), ndl.ones(1)
    assert [scale(x).item() for _ in range(3)] == [1] * 3 and scale.counts["replayed"]
    Settings().scales[0] = 3.0
    assert [scale(x).item() for _ in range(3)] == [3] * 3
    Settings.__new__.__defaults__ = ([4.0],)
    assert scale(x).item() == 4


def test_an_op_that_is_first_used_under_jit_is_recorded_once(replaying):
    class Arctan(ndl.TensorOp):
        def compute(self, x):
            return np.arctan(x)

    arctan = ndl.jit(lambda x: Arctan()(x))
    for _ in range(3):
        arctan(ndl.ones(1))
    assert arctan.counts == {"recorded": 1, "audited": 1, "replayed": 1, "eager": 0}


@pytest.mark.parametrize("at_first", [None, 2.0])
def test_an_attribute_that_was_set_on_an_argument_is_read_anew(at_first):
    def tagged(scale):
        x = ndl.ones(1)
        if scale is not None:
            x.scale = scale
        return x

    f, g = ndl.jit(lambda x: x * getattr(x, "scale", 1.0)), ndl.jit(lambda x: x * 2)
    scales = [at_first] * 5 + [3.0, 4.0, 5.0, None]
    with pytest.warns(UserWarning, match="attribute that was set on an argument"):
        assert [f(tagged(k)).item() for k in scales] == [k or 1 for k in scales]
    assert [g(tagged(k)).item() for k in range(4)] == [2] * 4 and g.counts["replayed"] == 2


@pytest.mark.parametrize(("kind", "name"), [(ndl.Tensor, "__mul__"), (nn.Parameter, "__add__")])
def test_a_replaced_method_of_tensors_is_noticed(kind, name, monkeypatch):
    w = nn.Parameter(ndl.ones(1))
    f = ndl.jit(ndl.no_grad()(lambda x: (w + x) * 3))
    assert [f(ndl.ones(1)).item() for _ in range(5)] == [6] * 5 and f.counts["replayed"] == 3
    monkeypatch.setattr(kind, name, lambda a, b: a - b)
    assert f(ndl.ones(1)).item() == (-1 if name == "__mul__" else 0)


def test_an_ops_replaced_compute_is_noticed():
    class Scale(ndl.TensorOp):
        def compute(self, x):
            return x * 2

    f = ndl.jit(lambda x: Scale()(x))
    assert [f(ndl.ones(1)).item() for _ in range(5)] == [2] * 5 and f.counts["replayed"] == 3
    Scale.compute = lambda self, x: x * 3
    assert f(ndl.ones(1)).item() == 3


def test_an_op_may_keep_its_inputs():
    seen = []

    class Tap(ndl.TensorOp):
        def compute(self, x):
            seen.append(x)
            return x.copy()

    f = ndl.jit(lambda x: ((Tap()(x + 1) * 2).sum(0) * x).sum())
    for i in range(6):
        f(ndl.full((2, 2), float(i)))
    assert [x[0, 0] for x in seen] == [1, 2, 3, 4, 5, 6] and f.counts["replayed"] == 4


def test_one_array_passed_twice_is_one_tensor():
    f, a, b = ndl.jit(lambda x, y: x + 1 if x is y else x - y), np.ones(1), np.ones(1)
    calls = [(a, a)] * 4 + [(a, b)] * 4 + [(b, b)]
    assert [f(*args).item() for args in calls] == [2] * 4 + [0] * 4 + [2]


def test_an_array_that_needs_converting_may_come_at_any_call():
    records = np.zeros(3, [("label", "u1"), ("x", "f4")])
    records["x"] = X
    f, plain = ndl.jit(lambda x: x * 2), np.float32(X)
    for other in records["x"], plain.astype(">f4"):
        for x in [plain] * 4 + [other] * 4:
            assert f(x).tolist() == [2, 4, 6]


@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit])
@pytest.mark.parametrize("freezes", [False, True])
def test_a_later_phase_of_training_does_not_use_the_last_ones_gradient(wrap, freezes):
    old, new = nn.Parameter(ndl.zeros(1)), nn.Parameter(ndl.zeros(1))
    first, second = optim.SGD([old, new], lr=1), optim.SGD([old, new], lr=1)

    @wrap
    def step(optimizer, uses_old):
        (old + new if uses_old else new).sum().backward()
        optimizer.step()

    for _ in range(4):
        step(first, True)
    if freezes:
        old.requires_grad_(False)
    else:
        second = optim.SGD([old, new], lr=1)
    for _ in range(4):
        step(second, freezes)
    assert (old.item(), new.item()) == (-4, -8)


@pytest.mark.parametrize(
    ("file", "origin"),
    [
        (random.__file__, "STANDARD"),
        (os.path.join.__code__.co_filename, "STANDARD"),
        (typing.__file__, "TYPING"),
        (os.path.join(os.path.dirname(typing.__file__), "site-packages", "typing.py"), "OTHER"),
        (pytest.__file__, "OTHER"),
        (np.__file__, "NUMPY"),
        (np.random.__file__, "OTHER"),
        (nn.__file__, "LAYERS"),
    ],
    ids=range(8),
)
def test_code_is_known_by_its_file_on_every_system(file, origin):
    for name in file, os.path.normcase(file):
        assert trust.origin_of_file(name) is trust.Origin[origin]
