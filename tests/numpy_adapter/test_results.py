"""Where a function has an array, jit and the transforms return one."""

import numpy as np
import pytest

import needle as ndl

START = np.array([[1.0, 3.0], [0.5, -2.0]])


def variance_gradient(x):
    return 2 * (x - x.mean()) / x.size


UPDATES = [
    lambda x, g: x - 0.5 * g,
    lambda x, g: -g / 2 + x,
    lambda x, g: x - np.float64(0.5) * g.T.reshape(-1)[::-1].reshape(2, 2),
    lambda x, g: x - g / np.sqrt(g**2 + 1),
    lambda x, g: x - g @ x * g[0, 0],
]


@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit])
@pytest.mark.parametrize("update", UPDATES)
def test_gradient_descent_on_an_array_gives_arrays(update, wrap, backend):
    gradient, x, expected = wrap(ndl.grad(lambda x: x.var())), START, START
    for _ in range(5):
        x, expected = update(x, gradient(x)), update(expected, variance_gradient(expected))
        assert type(x) is np.ndarray
    np.testing.assert_allclose(x, expected)


def test_a_result_that_is_passed_back_in_is_an_array(backend):
    def step(x, gradient=None):
        return x / x.std() - 0.1 * (gradient or ndl.grad(lambda y: y.var()))(x)

    jitted, x, expected = ndl.jit(step), START, START
    for _ in range(8):
        x, expected = jitted(x), step(expected, variance_gradient)
        x[0, 0], x[0, 1], expected[0] = x[0, 1], x[0, 0], expected[0, ::-1]
        np.testing.assert_allclose([x.std(), *x.max(0)], [expected.std(), *expected.max(0)])
    assert ndl.value_and_grad(lambda y: y.var())(x)[0].item() == pytest.approx(expected.var())


@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit])
def test_a_scalar_result_cannot_change_in_place(wrap, backend):
    evaluate, total, totals = wrap(ndl.value_and_grad(np.sum)), 0.0, []
    for _ in range(4):
        total += evaluate(START)[0]
        totals.append(total)
    assert totals == [2.5, 5, 7.5, 10]


def test_newtons_method_on_a_float():
    x, old = 1.0, 0.0
    while abs(x - old) > 1e-12:
        old = x
        x -= (x * x - 2) / ndl.grad(lambda x: x * x - 2)(x)
    assert x == pytest.approx(2**0.5, abs=1e-12)


@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit])
def test_a_result_has_a_tensors_own_methods_too(wrap, backend):
    evaluate = wrap(ndl.value_and_grad(lambda x: (x**2).sum()))
    for _ in range(4):
        value, gradient = evaluate(np.array([1.0, -3.0]))
        assert isinstance(value, np.float64) and value.numpy() == value.item() == 10
        assert gradient.numpy().tolist() == [2, -6] and gradient.relu().tolist() == [2, 0]
        assert type(gradient * 2) is np.ndarray and type(gradient.sum()) is np.float64
    assert type(evaluate(ndl.ones(2))[1]) is ndl.Tensor


def test_a_result_that_stays_in_the_graph_is_a_tensor():
    weight = ndl.tensor(3.0, requires_grad=True)
    ndl.grad(lambda x: (weight * x**2).sum())(np.array([1.0, 2.0])).sum().backward()
    assert weight.grad.item() == 6


def test_changing_a_value_leaves_its_vjp_right():
    value, pull_back = ndl.vjp(np.exp, np.zeros(2))
    value += 1
    assert pull_back(np.ones(2))[0].tolist() == [1, 1]
