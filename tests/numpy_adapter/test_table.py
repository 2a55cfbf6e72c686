"""Each entry of the adapter agrees with numpy and with finite differences, and replays."""

import re
from operator import attrgetter

import numpy as np
import pytest

import needle as ndl
from needle.autograd.interop import Proxy
from needle.numpy_adapter import dispatch, methods, reductions, ufuncs
from needle.numpy_adapter.proxy import ArrayProxy, as_proxy, is_contiguous
from needle.utils import trees
from tests.helpers import as_numpy, close
from tests.numpy_adapter.table import ROWS, SHAPES, WRITES

SHIFT = np.diag([9, 14, 20]).astype("i1")  # it makes a matrix well conditioned
PROGRAMS = [f"return {row}" for row in ROWS] + [f"y = m.copy()\n{x}\nreturn y" for x in WRITES]
each_program = pytest.mark.parametrize("source", PROGRAMS, ids=[*ROWS, *WRITES])


def compiled(source):
    names = [name for name in SHAPES if re.search(rf"(?<![\w.]){name}\b", source)]
    scope = {"np": np, "SHIFT": SHIFT, "__name__": "program"}
    exec(f"def f({', '.join(names)}):\n " + source.replace("\n", "\n "), scope)
    return scope["f"], names


def arguments(names, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    return [rng.uniform(1.1, 4, SHAPES[name]).astype(dtype)[()] for name in names]


def proxies(values):
    return [as_proxy(ndl.tensor(np.asarray(x)), np.isscalar(x)) for x in values]


def same(ours, theirs):
    for x, y in zip(trees.leaves(ours), trees.leaves(theirs), strict=True):
        x, y = as_numpy(x.tensor if isinstance(x, Proxy) else x), np.asarray(y)
        assert x.dtype == y.dtype
        close(x, y, 3e-5 if y.dtype == "float32" else 1e-12)


def test_every_entry_has_a_row():
    text = "\n".join(PROGRAMS)
    used = {attrgetter(name)(np) for name in re.findall(r"np\.([\w.]+)\(", text)}
    assert {*dispatch.FUNCTIONS, *ufuncs.UFUNCS} <= used
    assert {x.reduce for x in reductions.REDUCE} <= used
    assert {x.accumulate for x in reductions.ACCUMULATE} <= used
    members = set(re.findall(r"(?<!np)\.(\w+)", text)) | {"argmax", "argsort"}
    assert {*methods.METHODS, *methods.ATTRIBUTES} <= members


@each_program
def test_values_dtypes_and_shapes_are_numpys(source, backend):
    f, names = compiled(source)
    for dtype in ["float64", "float32"] + ["int64"] * source.startswith("return"):
        values = arguments(names, dtype)
        if dtype == "int64" and re.search(r"pinv|round|partition", source):
            continue  # ties and ranks are arbitrary there, and numpy itself rounds integers
        ours, theirs = f(*proxies(values)), f(*values)
        if dtype == "float32" and "linalg" not in source:
            assert list(map(np.isscalar, trees.leaves(ours))) == [
                np.isscalar(y) for y in trees.leaves(theirs)
            ]
        same(ours, theirs)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_result_follows_a_write_only_if_numpys_is_a_view(row, is_shared):
    f, names = compiled(f"return {row}")
    values = arguments(names)
    given = [ArrayProxy(x.tensor, is_shared) if x.ndim else x for x in proxies(values)]
    ours, theirs = f(*given), f(*values)
    for x in (*given, *values):
        if x.ndim:
            x[...] = 7
    same(ours, theirs)


@pytest.mark.parametrize(
    "row", [*ROWS, "c[:, [0, 0]], c[[0, 0]], c[0, :, [0, 0]], a[a.argsort(0) % 2]"]
)
@pytest.mark.parametrize("order", "CF")
def test_an_order_that_is_known_is_numpys(row, order):
    f, names = compiled(f"return {row}")
    values = [x.copy(order) for x in arguments(names)]
    given = [ArrayProxy(ndl.from_numpy(x), True) if x.ndim else proxies([x])[0] for x in values]
    for i, (x, y) in enumerate(zip(trees.leaves(f(*given)), trees.leaves(f(*values)), strict=True)):
        if type(x) is ArrayProxy and x.ndim > 1 and x.has_numpys_order():
            assert is_contiguous(x) == y.flags.c_contiguous, i


@each_program
def test_gradients_match_finite_differences(source):
    f, names = compiled(source)

    def floats(*tensors):
        results = trees.leaves(f(*(as_proxy(x, x.ndim == 0) for x in tensors)))
        rng = np.random.default_rng(0)
        terms = [(y * rng.normal(size=y.shape)).sum() for y in results if isinstance(y, Proxy)]
        return sum(terms, as_proxy(tensors[0].sum(), True)).tensor

    assert ndl.gradcheck(floats, *map(np.asarray, arguments(names)))


@each_program
def test_a_replay_on_new_values_gives_the_same_results_and_gradients(source, native):
    f, names = compiled(source)

    def with_gradients(*arrays):
        def total(*arrays):
            results = trees.leaves(f(*(x[()] if x.ndim == 0 else x for x in arrays)))
            kept.extend(results)
            return sum(np.sum(np.sin(y * 1.0)) for y in (*results, *arrays))

        kept = []
        gradients = ndl.grad(total, range(len(arrays)))(*arrays)
        return [y.detach() if isinstance(y, Proxy) else y for y in kept], gradients

    jitted = ndl.jit(with_gradients)
    for seed in range(3):
        values = arguments(names, seed=seed)
        results, gradients = jitted(*map(np.array, values))
    assert jitted.counts["replayed"] == 1
    same(results, f(*values))
    for ours, eager in zip(gradients, with_gradients(*map(np.array, values))[1], strict=True):
        close(ours, eager, 1e-9)


@pytest.mark.parametrize("name", ufuncs.SCIPY_SPECIAL)
def test_scipys_ufuncs(name):
    f, x = getattr(pytest.importorskip("scipy.special"), name), np.array([0.1, 0.5, 0.9])
    same(f(*proxies([x])), f(x))
    assert ndl.gradcheck(f, x)
