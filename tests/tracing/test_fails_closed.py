"""jit fails closed: what it cannot follow, or does not recognise, never gives a stale result."""

import collections
import dataclasses
import dis
import importlib
import inspect
import io
import pdb
import sys
import threading
import types
import warnings

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.tracing.guards import bytecode

pytestmark = pytest.mark.usefixtures("native")


@dataclasses.dataclass
class Setting:
    k: int


def follows(function, change, replays=True):
    """The jitted function agrees with the plain one, before a change and after it."""
    f, x, seen = ndl.jit(function), ndl.tensor([1.0, 2.0, 3.0]), []
    with warnings.catch_warnings(action="error" if replays else "ignore"):
        for call in range(8):
            if call == 4:
                change()
            seen.append(f(x).tolist())
            assert seen[-1] == function(x).tolist()
    assert seen[0] != seen[-1]
    assert f.counts["replayed"] >= 4 * replays


def runs_eagerly(function, reason):
    f = ndl.jit(function)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert [f(ndl.tensor(i)).item() for i in range(5)] == [0, 2, 4, 6, 8]
    assert f.counts["replayed"] == 0
    assert [warning.filename for warning in caught] == [__file__]


def test_a_call_at_a_debuggers_prompt_is_not_recorded():
    model, x = nn.Dropout(0.5), ndl.ones(100)
    fast = ndl.jit(model)
    fast(x)
    debugger = pdb.Pdb(stdin=io.StringIO("p fast(x)\nc\n"), stdout=io.StringIO(), nosigint=True)
    with pytest.warns(UserWarning, match="suspended tracing"):
        debugger.run("pass", {"fast": fast, "x": x})
    model.eval()
    assert [fast(x).sum().item() for _ in range(4)] == [100] * 4
    assert fast.counts["replayed"] == 2


@pytest.mark.filterwarnings("ignore:jit")
def test_a_hook_that_is_removed_unseen_spoils_the_recording():
    class Untrace(ndl.TensorOp):
        def compute(self, x):
            sys.settrace(None)
            return x.copy()

    def f(x):
        y = Untrace()(x)
        return y * state.k

    state = types.SimpleNamespace(k=1)
    follows(f, lambda: setattr(state, "k", 2), replays=False)


def test_a_tracer_is_put_back_and_one_that_the_function_starts_stays():
    def tracer(frame, event, argument):
        return None

    previous = sys.gettrace()
    try:
        with pytest.warns(UserWarning, match="settrace"):
            ndl.jit(lambda: sys.settrace(tracer))()
        assert sys.gettrace() is tracer
        state = types.SimpleNamespace(k=1)
        follows(lambda x: x * state.k, lambda: setattr(state, "k", 2))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(previous)


def test_what_another_thread_reads_is_never_stale():
    state = types.SimpleNamespace(k=1)

    def f(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(state.k))
        thread.start(), thread.join()
        return x * found[0]

    follows(f, lambda: setattr(state, "k", 2), replays=False)


SOURCE = """
K = 1
class Scale:
    k = 1
    def __init__(self):
        self.own = 1
    def __call__(self, x):
        return x * self.k * self.own * K
"""
NAMES = [None, "builtins", "abc", "types", "numpy", "numpy_x", "needle.ops.mine", "needle.nn.mine",
         "namedtuple_Scale", "weakref", "importlib._bootstrap"]  # fmt: skip


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("place", ["instance", "class", "global", "method"])
def test_code_is_followed_whatever_module_it_claims(name, place):
    exec(SOURCE, scope := {"__name__": name} if name else {})
    layer = scope["Scale"]()
    change = {
        "instance": lambda: setattr(layer, "own", 5),
        "class": lambda: setattr(type(layer), "k", 5),
        "global": lambda: scope.update(K=5),
        "method": lambda: setattr(type(layer), "__call__", lambda self, x: -x),
    }
    follows(lambda x: layer(x), change[place])


@pytest.mark.parametrize("name", ["abc", "bisect", "numpy.mine", "needle.ops.mine"])
def test_a_users_file_is_followed_under_a_librarys_name(name, tmp_path, monkeypatch):
    (path := tmp_path / "mine.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, name, module)
    follows(lambda x: module.Scale()(x), lambda: setattr(module.Scale, "k", 5))


def test_a_made_dataclass_is_followed():
    kind = dataclasses.make_dataclass("Config", [("k", float, 1.0)], namespace={"gain": 1})
    follows(lambda x: x * kind.gain, lambda: setattr(kind, "gain", 2))
    follows(lambda x: x * kind().k, lambda: setattr(kind.__init__, "__defaults__", (2.0,)))


def test_a_slot_is_followed_however_it_is_reached():
    kind = dataclasses.make_dataclass("Config", [("k", float, 1.0)], slots=True)
    config = kind()
    for read in lambda: kind().k + config.k, lambda: kind.k.__get__(config):
        follows(lambda x, read=read: x * read(), lambda: setattr(config, "k", config.k + 1))


def test_builtins_are_those_of_the_function():
    scope = {"__builtins__": {"abs": lambda x: x}}
    exec("def f(x): return abs(-x)", scope)
    follows(scope["f"], lambda: scope["__builtins__"].update(abs=abs))


def test_a_relative_import_is_followed(monkeypatch):
    package, settings = types.ModuleType("mine"), types.ModuleType("mine.settings")
    package.__path__, settings.K = [], 1
    for module in package, settings:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("def f(x):\n from .settings import K\n return x * K", scope := {"__package__": "mine"})
    follows(scope["f"], lambda: setattr(settings, "K", 2))


def test_an_unknown_instruction_runs_eagerly(monkeypatch):
    def renamed(code, real=dis.get_instructions):
        return [x._replace(opname=x.opname.replace("LOAD_DEREF", "LOAD_NEW")) for x in real(code)]

    k = 2
    monkeypatch.setattr(dis, "get_instructions", renamed)
    runs_eagerly(lambda x: x * k, "instruction LOAD_NEW")


def test_an_untested_python_runs_eagerly(monkeypatch):
    monkeypatch.setattr(bytecode, "TESTED_VERSIONS", ())
    runs_eagerly(lambda x: x * 2, "not been tested on Python 3")


@pytest.mark.parametrize("on_base", [False, True])
@pytest.mark.parametrize(
    ("use", "name", "method"),
    [
        (lambda o: 1 if o else 2, "__bool__", lambda self: False),
        (lambda o: 1 if o else 2, "__len__", lambda self: 0),
        (lambda o: o == 1, "__eq__", lambda self, other: True),
        (lambda o: len(str(o)), "__str__", lambda self: ""),
        (lambda o: o.k, "__getattribute__", lambda self, name: 2),
        (lambda o: type(o)().k, "__init__", lambda self: setattr(self, "k", 2)),
        (lambda o: getattr(o, "new", 1), "__getattr__", lambda self, name: 2),
    ],
)
def test_a_special_method_that_is_added_later_is_followed(use, name, method, on_base):
    base = type("Base", (), {"k": 1})
    thing = type("Thing", (base,), {})()
    follows(
        lambda x: x * use(thing), lambda: setattr(base if on_base else type(thing), name, method)
    )


def test_a_member_that_needles_own_class_gains_is_followed(monkeypatch):
    layer = nn.ReLU()
    for use, name, value in [
        (lambda: getattr(layer, "gain", 1), "gain", 2),
        (lambda: 1 if layer else 2, "__len__", lambda self: 0),
    ]:
        follows(
            lambda x, use=use: x * use(),
            lambda name=name, value=value: monkeypatch.setattr(nn.Module, name, value, False),
        )


@pytest.mark.parametrize("has_fallback", [False, True])
def test_an_attribute_that_is_added_later_is_followed(has_fallback):
    things = [type("Thing", (), {"__getattr__": lambda self, name: 1} if has_fallback else {})()]

    def f(x):
        try:
            return x * next(iter(things)).k
        except AttributeError:
            return x

    follows(f, lambda: setattr(things[0], "k", 2))


def test_a_function_that_is_found_by_name_may_be_replaced():
    kind = type("Net", (), {"act": staticmethod(ndl.tanh)})
    net, name = kind(), "act"
    follows(lambda x: getattr(net, name)(x), lambda: setattr(kind, "act", staticmethod(ndl.exp)))


def test_a_class_attribute_that_is_not_read_may_change():
    class Net(nn.ReLU):
        calls = 0

    f = ndl.jit(Net())
    for Net.calls in range(1200):  # from 3.13, a class runs out of version tags after 1,000
        f(ndl.ones(1))
    assert f.counts["replayed"] == 1198


def test_a_nonlocal_that_its_own_line_rebinds_is_followed():
    items = [1]

    def f(x):
        nonlocal items
        items, total = items, sum(items)
        return x * total

    follows(f, lambda: items.append(1))


def test_a_nonlocal_that_a_call_on_its_line_rebinds_is_followed():
    first, second = Setting(1), Setting(1)

    def f(x):
        current = first

        def advance():
            nonlocal current
            current = second
            return x

        return advance() * current.k

    follows(f, lambda: setattr(second, "k", 2))


def test_a_path_that_its_own_line_redirects_is_followed():
    first, second = Setting(1), Setting(1)

    def popped(x):
        stack = [second, first]
        return stack.pop() and x * stack[-1].k

    def assigned(x):
        box = types.SimpleNamespace(item=first)
        box.item = second; return x * box.item.k  # noqa: E702  # fmt: skip

    for f in popped, assigned:
        follows(f, lambda: setattr(second, "k", second.k + 1))


def test_a_comprehension_that_shadows_a_closures_variable_is_never_stale():
    item, items = Setting(1), [Setting(2)]

    def f(x):
        scales = [
            item.k  # on a line of its own
            for item in items
        ]
        return x * scales[0] * item.k

    for owner in item, items[0]:
        follows(f, lambda o=owner: setattr(o, "k", o.k + 1), replays=sys.version_info < (3, 12))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [lambda a: a.resize((3, 1)), lambda a: a.resize((2, 3), refcheck=False)],
    ids=["reshaped", "grown"],
)
def test_an_array_that_is_resized_in_place_is_followed(change):
    a = np.float32([1, 2, 3])
    follows(lambda x: x * a, lambda: change(a))


def test_a_default_of_needles_own_is_followed(monkeypatch):
    def change(function, *defaults):
        return lambda: monkeypatch.setattr(inspect.unwrap(function), "__defaults__", defaults)

    follows(lambda x: nn.LeakyReLU()(-x), change(nn.LeakyReLU.__init__, 0.5, False))
    follows(lambda x: nn.functional.leaky_relu(-x), change(nn.functional.leaky_relu, 0.5, False))
    follows(lambda x: ndl.softmax(x * ndl.ones(2, 3)), change(ndl.softmax, 0))
    follows(lambda x: (x * ndl.ones(2, 3)).sum(), change(ndl.Tensor.sum, 0, False))


def test_a_named_tuple_that_is_made_inside_replays():
    pair, state = collections.namedtuple("Pair", "a b"), types.SimpleNamespace(k=1)
    follows(lambda x: pair(x, state.k).a * pair(x, state).b.k, lambda: setattr(state, "k", 2))


@pytest.mark.parametrize(("a", "b"), [((64, 3, 0), (64, 0, 1024)), ((64, 3, 0), (0, 1024))])
def test_a_product_over_no_columns_replays(a, b):
    f = ndl.jit(lambda a, b: ndl.softmax(a @ b + 1, -1))
    for _ in range(4):
        assert (f(ndl.ones(*a), ndl.ones(*b)).numpy() == 1 / 1024).all()
    assert f.counts["replayed"] == 2


class Apply(ndl.TensorOp):
    def __init__(self, function):
        self.function = function

    def compute(self, x):
        return self.function(x)


def a_loop_variable(x, layer):
    return [Apply(lambda a: a * k)(x) for k in (1, 2)]  # noqa: B023


def a_mode_that_is_restored(x, layer):
    scale = Apply(lambda a: a * (1 + layer.training))
    layer.eval()
    first = scale(x)
    layer.train()
    return [first, scale(x)]


def a_local_dict(x, layer):
    settings = {"k": 1}
    scale = Apply(lambda a: a * settings["k"])
    first, settings["k"] = scale(x), 2
    second, settings["k"] = scale(x), 1
    return [first, second]


def a_local_iterator(x, layer):
    factors = iter([1, 2])
    return [Apply(lambda a: a * next(factors))(x) for _ in range(2)]


def a_local_tensor(x, layer):
    doubled = x * 2
    return [x, Apply(lambda a: doubled.numpy())(x)]


@pytest.mark.parametrize(
    "function",
    [a_loop_variable, a_mode_that_is_restored, a_local_dict, a_local_iterator, a_local_tensor],
)
def test_an_op_sees_state_as_it_is_when_the_op_runs(function, native):
    jitted, layer = ndl.jit(function), ndl.nn.Identity().train()
    values = 1, 1, 1, 1, 2, 3  # the audit sees no difference
    with pytest.warns(UserWarning, match="runs eagerly"):
        results = [[y.item() for y in jitted(ndl.full((), i), layer)] for i in values]
    assert results == [[i, 2 * i] for i in values]


@pytest.mark.parametrize("through", ["an op", "a patched rule", "a patched method"])
def test_a_backward_pass_is_traced_if_it_can_reach_a_programs_code(through, monkeypatch):
    setting = Setting(2)

    class Square(ndl.TensorOp):
        def compute(self, x):
            return x * x

        def gradient(self, grad, node):
            return grad * setting.k

    if through == "a patched rule":
        monkeypatch.setattr(ndl.ops.unary.Exp, "gradient", Square.gradient)
    if through == "a patched method":
        monkeypatch.setattr(ndl.Tensor, "__mul__", lambda a, b: a + setting.k)
    op = Square() if through == "an op" else ndl.exp
    gradient = ndl.grad(lambda x: op(x).sum())
    follows(gradient, lambda: setattr(setting, "k", 3), replays=through == "an op")
