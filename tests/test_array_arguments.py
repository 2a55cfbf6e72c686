"""A numpy array keeps numpy's meaning inside `jit` and the transforms.

RANDOM_PROGRAMS sets how many random programs to try.
"""

import copy
import math
import os

import numpy as np
import numpy_programs
import pytest
from helpers import close, identical, leaf

import needle as ndl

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
            np.testing.assert_allclose(gradient, differences(f, x), 1e-4, 1e-6 * abs(f(x)), text)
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
        lambda x: x.trace(),
        lambda x: x.real.sum(),
        lambda x: x.sum(where=x > 1),
        lambda x: x.astype("f2").sum(),
        lambda x: np.asarray(x).sum() + x.sum(),
        lambda x: math.sin(x[0, 0]) + x.sum(),
        lambda x: ndl.Tensor(x).sum(),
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
