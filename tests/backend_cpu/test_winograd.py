"""Convolutions that are large enough for Winograd's method, against float64."""

import numpy as np
import pytest

import needle as ndl
from needle import backend_cpu
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from tests.helpers import identical, leaf

pytestmark = pytest.mark.usefixtures("native")


class Methods(Listener):
    def __init__(self):
        super().__init__()
        self.used = []

    def wrap_kernel(self, device, name, kernel):
        def matmul(*arguments):
            self.used.append(backend_cpu.native.matmul_method(*arguments)[0])
            kernel(*arguments)

        return matmul if name == "matmul" else kernel


def results(x, w, b, padding, groups):
    y = ndl.conv2d(x, w, b, padding=padding, groups=groups)
    return [y.relu(), *ndl.autograd.grad((y * y).sum(), [x, w, b])]


@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "groups"),
    [
        ((10, 16, 8, 8), 16, 1, 1),
        ((11, 17, 9, 11), 35, 0, 1),
        ((2, 40, 45, 14), 23, 1, 1),
        ((45, 64, 2, 7), 48, 1, 1),
        ((9, 48, 13, 6), 96, 1, 3),
        ((18, 130, 7, 7), 150, (0, 1), 1),
    ],
)
def test_results_and_gradients(shape, outputs, padding, groups, threads):
    shapes = shape, (outputs, shape[1] // groups, 3, 3), (outputs,)
    arrays = [np.random.randn(*x).astype("f") for x in shapes]
    arrays[0] = arrays[0].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)  # channels last
    inputs = [ndl.from_numpy(x).requires_grad_() for x in arrays]
    methods, jitted = Methods(), ndl.jit(results)
    with listening(methods):
        eager = results(*inputs, padding, groups)
    assert methods.used == ["by_winograd"] * 3

    exact = results(*(leaf(x, dtype="float64") for x in arrays), padding, groups)
    for x, y in zip(eager, exact, strict=True):
        assert np.linalg.norm((x - y).numpy()) < 1e-6 * np.linalg.norm(y.numpy())
    for count in 1, 2, 5:
        threads(count)
        for x, y in zip(jitted(*inputs, padding, groups), eager, strict=True):
            identical(x, y)
    assert jitted.counts["replayed"]


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x = np.ones((5, 16, 12, 12), "f")
    x[1, 3, 4, 7] = np.nan
    expected = np.zeros((5, 16, 12, 12), bool)
    expected[1, :, 3:6, 6:9] = True
    identical(ndl.conv2d(ndl.tensor(x), ndl.randn(16, 16, 3, 3), padding=1).isnan(), expected)
