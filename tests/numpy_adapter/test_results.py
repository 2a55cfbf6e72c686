"""A loop that feeds results back in keeps numpy's meaning from one step to the next."""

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
        np.testing.assert_allclose(x.numpy(), expected)
    assert ndl.value_and_grad(lambda y: y.var())(x)[0].item() == pytest.approx(expected.var())


def test_beside_a_tensor_it_is_a_tensor():
    gradient = ndl.grad(lambda x: (x**2).sum())(np.array([1.0, 3.0]))
    assert isinstance(gradient, ndl.Tensor) and (gradient * 2).numpy().tolist() == [4, 12]
    assert type(ndl.ones(2) - gradient) is type(gradient - ndl.ones(2)) is ndl.Tensor
    assert type(ndl.grad(ndl.sum)(ndl.ones(2))) is ndl.Tensor
