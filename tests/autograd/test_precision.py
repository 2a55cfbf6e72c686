"""`autocast`. The numpy backend rounds every product, so it shows where the setting holds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import needle as ndl
import needle.torch
from needle import nn
from needle.backend.reference import rounded_to_bfloat16
from tests.helpers import close, has_fast_bfloat16, identical, leaf

on_numpy = pytest.mark.parametrize("backend", ["cpu_numpy"], indirect=True)

LAYERS = {
    "linear": (lambda: nn.Linear(64, 48), (40, 64)),
    "convolution": (lambda: nn.Conv2d(16, 32, 3, stride=2), (4, 16, 17, 17)),
    "attention": (lambda: nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0), (40, 2, 64)),
    "lstm": (lambda: nn.LSTM(32, 48), (10, 24, 32)),
}


def is_rounding():
    x = ndl.tensor([[1.001]], device="cpu_numpy")
    return (x @ x).item() == 1


def loss_of(layer, x):
    y = layer(x)
    return (y[0] if isinstance(y, tuple) else y).sin().sum()


def gradients(layer, x):
    return ndl.autograd.grad(loss_of(layer, x), [x, *layer.parameters()])


def relative_error(actual, expected):
    actual, expected = (
        np.concatenate([x.numpy().ravel() for x in xs]) for xs in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@on_numpy
@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_a_gradient_has_the_precision_of_its_forward_pass(forward, backward, backend):
    a, b, g = np.random.randn(3, 6, 6).astype("f")
    x, w = leaf(a), leaf(b)
    with ndl.autocast(forward):
        y = (x @ w).add_(1)
    with ndl.autocast(backward):
        y.backward(ndl.tensor(g))
    a, b, g = map(rounded_to_bfloat16, (a, b, g)) if forward else (a, b, g)
    close(y, a @ b + 1)
    close(x.grad, g @ b.T)
    close(w.grad, a.T @ g)


@on_numpy
def test_a_weight_may_be_used_in_both_precisions(backend):
    a, b = np.random.randn(2, 2, 5).astype("f")
    w = leaf(np.eye(5))
    y = ndl.tensor(a) @ w + ndl.autocast()(ndl.matmul)(ndl.tensor(b), w)
    y.sum().backward()
    close(w.grad, (a + rounded_to_bfloat16(b)).T @ np.ones((2, 5)))


@on_numpy
def test_only_float32_products_change(backend):
    x = ndl.tensor([[1.001]])
    with ndl.autocast():
        results = [x * x, (x @ x), x.double() @ x.double()]
    assert [y.item() > 1 for y in results] == [True, False, True]
    assert results[1].dtype == ndl.float32


@pytest.mark.parametrize("backend", ["cpu_numpy", "cpu"], indirect=True)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_rounded_inside_and_exact_again_after(name, backend):
    build, shape = LAYERS[name]
    layer, x = build(), ndl.randn(*shape, requires_grad=True)
    exact = gradients(layer, x)
    error = relative_error(ndl.autocast()(gradients)(layer, x), exact)
    assert 1e-4 < error < 0.05 if backend == "cpu_numpy" or has_fast_bfloat16() else error == 0
    assert relative_error(gradients(layer, x), exact) == 0


@pytest.mark.parametrize("name", LAYERS)
def test_replays_follow_the_setting_with_the_bits_of_eager(name, native):
    build, shape = LAYERS[name]
    layer = build()
    whole, forward = ndl.jit(gradients), ndl.jit(loss_of)
    for enabled in [True, False] * 3:
        x = ndl.randn(*shape, requires_grad=True)
        with ndl.autocast(enabled):
            expected, replayed, loss = gradients(layer, x), whole(layer, x), forward(layer, x)
        assert relative_error(replayed, expected) == 0
        assert relative_error(ndl.autograd.grad(loss, [x, *layer.parameters()]), expected) < 1e-6
    assert whole.counts["replayed"] >= 2 and forward.counts["replayed"] >= 2


def test_a_jitted_function_may_turn_it_on_for_a_part(native):
    def f(x):
        with ndl.autocast():
            y = x @ x
        return y @ x

    jitted = ndl.jit(f)
    for x in ndl.randn(4, 64, 64):
        identical(jitted(x), f(x))
    assert jitted.counts["replayed"] == 2


def test_it_holds_in_one_thread_and_while_a_generator_runs():
    @ndl.autocast()
    def steps():
        while True:
            yield is_rounding()

    inside = steps()
    assert [next(inside), is_rounding(), next(inside)] == [True, False, True]
    with ndl.autocast(), ThreadPoolExecutor(1) as pool:
        assert is_rounding() and not pool.submit(is_rounding).result()
        assert not ndl.autocast(False)(is_rounding)()


def test_a_decorator_without_brackets_is_refused():
    with pytest.raises(TypeError, match=r"@autocast\(\)"):
        ndl.autocast(is_rounding)


def test_pytorchs_autocast():
    torch = needle.torch
    assert torch.autocast("cpu")(is_rounding)()
    with torch.amp.autocast(device_type="cpu", dtype=torch.bfloat16):
        assert is_rounding() and torch.autocast("cuda", enabled=False)(is_rounding)()
        assert not torch.autocast("cpu", enabled=False)(is_rounding)()
    assert not torch.autocast("cuda", torch.bfloat16)(is_rounding)()
    assert not torch.autocast("cpu", torch.float32)(is_rounding)()


def test_pytorchs_matmul_precision():
    set_precision = needle.torch.set_float32_matmul_precision
    x, square = ndl.randn(64, 64, device="cpu"), ndl.jit(lambda x: x @ x)
    with ThreadPoolExecutor(1) as pool:
        for name in "high", "medium", "highest":
            with ndl.autocast():
                set_precision(name)
                assert is_rounding()
            assert is_rounding() == pool.submit(is_rounding).result() == (name == "medium")
            for _ in range(5):
                identical(square(x), x @ x)
    with pytest.raises(ValueError, match="not 'low'"):
        needle.torch.set_float32_matmul_precision("low")
