"""Logarithms, and the trigonometric, hyperbolic and gamma functions, at the ends of their range."""

import math

import numpy as np
import pytest
import scipy.special

import needle as ndl
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")

INF, NAN = np.inf, np.nan
UNARY = "tan asin acos atan sinh cosh asinh acosh atanh log2 log10 lgamma"


def derivative(function, order=1):
    return derivative(ndl.grad(lambda x: function(x).sum()), order - 1) if order else function


@pytest.mark.parametrize(("dtype", "count"), [("float32", 38), ("float64", 300)])
def test_the_logarithm_of_a_power_of_its_base_is_exact(dtype, count):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    identical(ndl.log2(np.ldexp(1.0, exponents).astype(dtype)), exponents.astype(dtype))
    exponents = np.arange(1 - count, count + 1)
    identical(ndl.log10(np.array([f"1e{k}" for k in exponents], dtype)), exponents.astype(dtype))


@pytest.mark.parametrize("name", UNARY.split())
def test_values_and_gradients_are_pytorchs(name, torch):
    values = [0.0, -0.0, 1e-30, 1e-4, 0.9375, 1, 1.0625, 7.5, 80, 1e10, -0.3, -2.5, INF, -INF, NAN]
    ours, theirs = leaf(values), torch.tensor(values, requires_grad=True)
    results = [getattr(x, name)() for x in (ours, theirs)]
    for y in results:
        y.sum().backward()
    np.testing.assert_allclose(results[0].numpy(), results[1].detach(), 1e-6)
    finite = np.isfinite(values) & np.isfinite(results[0].numpy())
    np.testing.assert_allclose(ours.grad.numpy()[finite], theirs.grad[finite], 2e-6)
    assert getattr(ndl, name)([1, 2]).dtype == "float32"


def test_gradients_survive_where_a_square_would_not():
    x = ndl.tensor([1e30, 3e20])
    for function in ndl.asinh, ndl.acosh:
        close(derivative(function)(x) * x, [1, 1])
    x = ndl.tensor([1e30, 1e-30])
    close(derivative(lambda y: ndl.atan2(y, x))(x) * x, [0.5, 0.5])
    close(derivative(ndl.atanh)(ndl.tensor(1 - 2**-24)), 2**23)


def test_atan2_on_the_axes_and_at_infinity():
    values = np.float32([0.0, -0.0, 1, -1, INF, -INF, NAN])
    y, x = map(leaf, np.meshgrid(values, values))
    angles = ndl.atan2(y, x)
    expected = np.arctan2(y.numpy(), x.numpy())
    close(angles, expected)
    identical(np.signbit(angles.numpy()[:-1, :-1]), np.signbit(expected[:-1, :-1]))
    angles.backward()
    close(y.grad[0], [0, 0, 0, 0, 0, 0, NAN])
    close(x.grad[0], [0, 0, -1, 1, 0, 0, NAN])
    close(y.grad[4], [0, 0, 0, 0, 0, 0, NAN])


def test_logaddexp_of_ties_and_infinities():
    a, b = leaf([1e4, -INF, -INF, INF, INF, NAN]), leaf([1e4, -INF, 2, INF, 2, 0])
    total = ndl.logaddexp(a, b)
    total.backward()
    close(total, [1e4 + math.log(2), -INF, 2, INF, INF, NAN])
    close(a.grad, [0.5, 0.5, 0, 0.5, 1, NAN])
    close(b.grad, [0.5, 0.5, 1, 0.5, 0, NAN])
    close(derivative(lambda x: ndl.logaddexp(x, 0), 2)(ndl.tensor(0.0)), 0.25)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_derivatives_of_lgamma_are_the_polygamma_functions(order):
    x = np.array([1e-8, 0.5, 1, 2, 9.5, 1e3, 1e30, -0.25, -3.5, -7.9])
    result = derivative(ndl.lgamma, order)(ndl.tensor(x))
    np.testing.assert_allclose(result.numpy(), scipy.special.polygamma(order - 1, x), 1e-11)
