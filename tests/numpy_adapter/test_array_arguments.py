"""A numpy array keeps numpy's meaning inside `jit` and the transforms.

RANDOM_PROGRAMS sets how many random programs to try.
"""

import copy
import math
import os
from contextlib import nullcontext

import numpy as np
import pytest

import needle as ndl
from tests.helpers import close, host_only, identical, leaf
from tests.numpy_adapter import numpy_programs

pytestmark = pytest.mark.usefixtures("backend")
SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", 150)))


def differences(f, x, step=1e-6):
    shifts = np.eye(x.size).reshape(x.size, *x.shape) * step
    return np.reshape([(f(x + h) - f(x - h)) / (2 * step) for h in shifts], x.shape)


def test_a_transform_differentiates_the_function_that_numpy_computes():
    compared = 0
    for seed in SEEDS:
        text, g = numpy_programs.source(seed), numpy_programs.function(seed)
        x, other, weights = np.random.default_rng(seed).uniform(0.5, 3.5, (3, 3, 3))

        def f(x, g=g, other=other, weights=weights):
            p, q = g(x, x * other)
            return (p * weights).sum() + (q * weights.T).sum()

        try:
            value, gradient = ndl.value_and_grad(f)(x)
        except RuntimeError as error:
            assert "changed in place" in str(error), text
            continue
        close(value, f(x), 1e-4, text)
        if "f4" not in text:  # whose rounding would swamp the differences
            noise = 1e-6 * (1 + abs(f(x)))
            np.testing.assert_allclose(gradient, differences(f, x), 1e-4, noise, err_msg=text)
            compared += 1
    assert compared > len(SEEDS) / 2


def test_scipy_finds_the_minimum_of_a_function_with_a_variance():
    minimize = pytest.importorskip("scipy.optimize").minimize

    def f(x):
        return ((x - [0, 1, 5]) ** 2).sum() + 3 * x.var()

    close(minimize(f, np.zeros(3), jac=ndl.grad(f)).x, [1, 1.5, 3.5], 1e-5)


def test_what_is_computed_from_a_number_and_arrays_is_an_array():
    a = np.array([1.0, 2.0, 4.0])
    close(ndl.grad(lambda k: (k * a).var())(2.0), 4 * a.var())
    close(ndl.hessian(lambda x: x.var())(a), 2 / 3 * (np.eye(3) - 1 / 3))


def test_a_tensor_or_an_op_gives_a_tensor_with_its_own_meanings():
    a, w = np.array([1.0, 2.0, 4.0]), ndl.ones(3)
    for f in [
        lambda x: (x * w).var(),
        lambda x: (w * x).var(),
        lambda x: ndl.relu(x).var(),
        lambda x: ndl.var(x),
        lambda x: (w / x.sum()).sum(),
        lambda x: ndl.nn.LayerNorm(3, dtype="float64")(x)[0],
        lambda x: w.masked_fill(x > 3, x[0]).clip(max=x[1] / 4).sum(),
    ]:
        identical(ndl.value_and_grad(f)(a)[0], f(a))


def test_methods_and_forms_that_only_tensors_have_keep_working():
    a = np.array([[1.0, 2.0], [4.0, 8.0]])
    for f, expected in [
        (lambda x: x.log().var(), np.log(a).var()),
        (lambda x: x.softmax(1).sum(dim=1).numel() * x[0, 0], 2),
        (lambda x: x[None].flatten(1).view(2, -1).unsqueeze(0).double().sum(), 15),
        (lambda x: x.matmul(leaf([1, 0]).double()).var(), 4.5),
    ]:
        close(ndl.value_and_grad(f)(a)[0], expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.flat[0],
        lambda x: np.unwrap(x).sum(),
        lambda x: x.sum(where=x > 1),
        lambda x: x.astype("f2").sum(),
        lambda x: np.asarray(x).sum() + x.sum(),
        lambda x: math.sin(x[0, 0]) + x.sum(),
        lambda x: ndl.Tensor(x).sum(),
        lambda x: x.dot(leaf([1, 2])).sum(),
        lambda x: np.eye(2).dot(x).sum(),
        lambda x: np.eye(2).__iadd__(x).sum(),
        lambda x: ndl.tensor(x).sum() + x.sum(),
        lambda x: np.array([x[0, 0], x[1, 1]]).sum() + x.sum(),
    ],
)
def test_what_cannot_stay_in_the_graph_raises(f):
    with pytest.raises((TypeError, RuntimeError), match=r"drop (its|this tensor's) gradient"):
        ndl.grad(f)(np.eye(2))


def test_a_copy_stays_in_the_graph():
    close(ndl.grad(lambda x: (copy.deepcopy([x])[0] * copy.copy(x)).sum())(np.ones(2)), [2, 2])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_an_array_with_meanings_of_its_own_is_refused():
    with pytest.raises(TypeError, match="plain array, not a matrix"):
        ndl.grad(lambda x: (x * x).sum())(np.matrix(np.eye(2)))


def settled(f, *arguments):
    """The result of a replay, on a backend that has them."""
    jitted = ndl.jit(f)
    for _ in range(5):
        result = jitted(*arguments)
    assert jitted.counts["replayed"] == (3 if ndl.device().plan else 0)
    return result


def test_jit_gives_numpys_values_and_dtypes_and_replays():
    for seed in SEEDS:
        text, f = numpy_programs.source(seed), numpy_programs.function(seed)
        rng, jitted = np.random.default_rng(seed), ndl.jit(f)
        dtypes = rng.choice(numpy_programs.DTYPES, 2)
        for _ in range(4):
            p, q = (rng.uniform(1, 4, (3, 3)).astype(dtype) for dtype in dtypes)
            before = p.copy(), q.copy()
            for ours, theirs in zip(jitted(p, q.T), f(p, q.T), strict=True):
                assert ours.dtype == theirs.dtype, text
                close(ours, theirs, 2e-5, text)
            identical([p, q], before)
        assert jitted.counts["replayed"] == (2 if ndl.device().plan else 0), text


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool", "float32"])
@pytest.mark.parametrize(
    "expression",
    [
        "x / 255", "x * 0.5", "x + x", "x + 1", "x.sum()", "x.mean()", "x.var()", "x.cumsum()",
        "x * np.float64(2)", "x * np.ones(3, 'f4')", "x > 0.5", "x.max()", "x @ x", "x // 2",
    ],
)  # fmt: skip
def test_dtypes_are_promoted_by_numpys_rules(expression, dtype):
    f, x = eval(f"lambda x: {expression}"), np.array([0, 100, 127]).astype(dtype)
    result = settled(f, x)
    assert result.dtype == f(x).dtype
    close(result, f(x))


def test_an_array_and_a_tensor_of_one_layout_have_recordings_of_their_own():
    f, a = ndl.jit(lambda x: x.var()), np.array([1.0, 3.0])
    for x in [a] * 5 + [ndl.tensor(a)] * 5 + [a] * 2:
        assert f(x).item() == x.var().item()


@pytest.mark.parametrize(
    "copied", [lambda x: x.astype("f4"), lambda x: x.flatten(), ndl.flatten, ndl.nn.Dropout(0)]
)
def test_a_change_to_a_copy_leaves_the_callers_array_alone(copied):
    def f(x):
        y = copied(x)
        y /= 255
        return y

    close(settled(f, a := np.full(2, 255, "f4")), [1, 1])
    close(a, [255, 255])


@host_only
def test_a_change_to_the_array_reaches_the_caller_and_no_earlier_copy():
    def f(x):
        y = ndl.flatten(x)
        x[1:] *= 2
        return y * 1

    close(settled(f, a := np.ones(2)), [1, 16])
    close(a, [1, 32])
    with pytest.raises(TypeError, match="Cannot cast"):
        ndl.jit(lambda x: x.__itruediv__(2))(np.ones(2, int))
    with pytest.raises(ValueError, match="read-only"):
        ndl.jit(f)(np.ones(2, ">f4"))


def test_what_only_numpy_has_runs_eagerly_with_numpys_result():
    def f(x):
        return x - np.median(x) + x[x > 1].sum() + x[None].trace() + x[x.argmax()]

    jitted = ndl.jit(f)
    with pytest.warns(UserWarning, match="runs eagerly") if ndl.device().plan else nullcontext():
        for a in np.random.uniform(0, 3, (4, 5)):
            close(jitted(a), f(a))


def test_layers_and_losses_replay_on_arrays_with_no_copy(native):
    nn = ndl.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3))
    table = nn.Embedding(3, 3)

    def f(images, labels, mask):
        logits = ndl.where(mask, model(images.reshape(-1, 1, 4, 4)), table(labels))
        return nn.SoftmaxLoss()(logits, labels) + logits[np.arange(5), labels].sum()

    batch = np.random.rand(16, 5).astype("f4").T, np.arange(5) % 3, np.eye(5, 3, dtype=bool)
    identical(settled(f, *batch), f(*batch))
    x = np.ones((5, 8), "f4")
    product = ndl.jit(ndl.no_grad()(model[2]))
    product(x), product(x)
    with ndl.profile() as profile:
        product(x)
    assert list(profile.seconds) == ["matmul+add"]


@pytest.mark.filterwarnings("ignore:jit")
def test_jit_and_the_transforms_nest():
    def f(x):
        return x.var()

    a, inner = np.array([1.0, 3.0]), ndl.jit(f)
    close(settled(ndl.grad(f), a), [-1, 1])
    close(ndl.grad(inner)(a), [-1, 1])
    close(settled(lambda x: inner(x * 2), a), 4)
    eager = ndl.jit(lambda x: inner(x * x.sum().item()))
    close([eager(a).item() for _ in range(6)], [16] * 6)


@pytest.mark.parametrize("reshape", [lambda s: s.reshape(1), lambda s: s[None], lambda s: s[...]])
def test_an_array_that_is_made_from_a_scalar_is_a_copy(reshape):
    def f(x):
        total = (x * x).sum()
        array = reshape(total)
        array *= 3
        return total

    value, gradient = ndl.value_and_grad(f)(np.array([1.0, 2.0]))
    assert (value.item(), gradient.tolist()) == (f(np.array([1.0, 2.0])), [2, 4])
