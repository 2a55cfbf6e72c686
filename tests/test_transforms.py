from contextlib import nullcontext

import numpy as np
import pytest

import needle as ndl
from tests.helpers import REPLAYING, close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def test_arguments_of_every_kind():
    def f(params, scale, shift=0):
        return (params["w"] * params["b"][0]).sum() * scale + shift

    params = {"w": np.array([1.0, 2.0]), "b": [3.0, ndl.ones(2)]}
    value, (grads, by_scale) = ndl.value_and_grad(f, (0, 1))(params, 2, shift=1)
    close(value, 19)
    close(grads["w"], [6, 6])
    close(grads["b"][0], 6)
    identical(grads["b"][1], np.zeros(2, "f"))
    close(by_scale, 9)
    assert not value.requires_grad and not by_scale.requires_grad


def test_no_grad_attribute_is_touched_and_results_stay_differentiable():
    x, w = leaf(3), leaf(2)
    slope = ndl.grad(lambda x: w * x * x)(x)
    assert x.grad is None and w.grad is None
    slope.backward()
    close([x.grad.item(), w.grad.item()], [4, 6])
    with ndl.no_grad():
        slope = ndl.grad(ndl.grad(lambda x: w * x * x))(x)
    assert slope.item() == 4 and not slope.requires_grad


def test_nesting_does_not_confuse_variables():
    close(ndl.grad(lambda x: x * ndl.grad(lambda y: x + y)(x))(5.0), 1)
    close(ndl.grad(lambda x: x * ndl.grad(lambda y: x * y)(x))(5.0), 10)
    close(ndl.jvp(lambda x: x * ndl.jvp(lambda y: x * y, [x], [x])[1], [2.0], [1.0])[1], 12)
    x = leaf(2)
    close(ndl.grad(lambda a, b: a * b * x)(x, x), 4)
    f = ndl.sin
    for order in range(1, 7):
        f = ndl.grad(f) if order % 2 else lambda x, f=f: ndl.jvp(f, (x,), (1.0,))[1]
        close(f(0.3), np.sin(0.3 + order * np.pi / 2), 1e-12)


def test_vjp_jvp_jacobian_and_hessian_agree():
    A, x, v, u = np.random.randn(3, 4), np.random.randn(4), np.random.randn(4), np.random.randn(3)

    def f(x):
        return (A @ x).tanh()

    J = (1 - np.tanh(A @ x) ** 2)[:, None] * A
    close(ndl.jacobian(f)(x), J, 1e-12)
    close(ndl.jvp(f, (x,), (v,))[1], J @ v, 1e-12)
    y, pull_back = ndl.vjp(f, x)
    close(y, np.tanh(A @ x), 1e-12)
    for _ in range(2):
        close(pull_back(u)[0], u @ J, 1e-12)
    close(ndl.hessian(lambda x: ((A @ x) ** 2).sum())(x), 2 * A.T @ A, 1e-12)
    blocks = ndl.hessian(lambda p: (p["a"] * p["b"]).sum())({"a": np.ones(2), "b": 1.0})
    close(blocks["a"]["b"], [1, 1])
    close(blocks["a"]["a"], np.zeros((2, 2)))
    assert ndl.jacobian(lambda x: [x[:0], x])(x)[0].shape == (0, 4)


def test_transforms_replay_under_jit(backend):
    def everything(x):
        return ndl.hessian(lambda x: (x**3).sum())(x), ndl.jvp(ndl.exp, (x,), (x,))[1]

    jitted = ndl.jit(everything)
    for _ in range(4):
        x = ndl.randn(3)
        for ours, eager in zip(jitted(x), everything(x), strict=True):
            identical(ours, eager)
    replays = backend in REPLAYING
    assert jitted.counts["replayed"] == 2 * replays
    cube = ndl.jit(lambda x: x**3)
    with pytest.warns(UserWarning, match="put jit outside") if replays else nullcontext():
        close([ndl.grad(ndl.grad(cube))(float(i)).item() for i in range(4)], [0, 6, 12, 18])


def test_mistakes_are_errors():
    for call, message in [
        (lambda: ndl.grad(ndl.exp)(np.ones(2)), r"scalar.*\(2,\)"),
        (lambda: ndl.grad(lambda x: x.item() ** 2)(1.0), "float, which has no graph"),
        (lambda: ndl.grad(ndl.exp, 1)(1.0), "argnums"),
        (lambda: ndl.jvp(ndl.exp, [np.ones(2)], [np.ones(3)]), r"\(2,\).*\(3,\)"),
        (lambda: ndl.jvp(ndl.add, [1.0, 1.0], [1.0]), "nested like"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
