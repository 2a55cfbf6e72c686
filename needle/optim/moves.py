"""The lines that update rules are made of. Most are one kernel, and so one pass over memory.

A name that ends in an underscore changes its first argument in place.
"""

import math
from functools import lru_cache

import numpy as np

from needle.autograd import KernelOp, Tensor, as_tensor
from needle.backend import Array, Arrays, Device, DType
from needle.ops.inplace import Write

_COUNT, _DESCEND, _ADAM = Write("add", 1), Write("descend"), Write("adam")
_DECAY = Write("decay")
_write = lru_cache(maxsize=64)(Write)  # ops have no state, so one serves every step


class Minus(KernelOp):
    differentiable = False

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b, factor = arrays
        out = device.empty(b.shape, b.dtype)
        device.map("descend", out, a, b, factor)
        return out


def plus(a: Tensor, factor: Tensor | float, b: Tensor) -> Tensor:
    """a + factor * b"""
    return Minus()(a, b, as_tensor(-factor, beside=b))


class Unbias(KernelOp):
    differentiable = False

    def __init__(self, beta2: float) -> None:
        self.beta2 = beta2

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        x, t, beta1 = arrays
        return device.apply("unbias", x, t, beta1, self.beta2)


def unbias(x: Tensor, t: Tensor, beta1: Tensor, beta2: float) -> Tensor:
    """x * sqrt(1 - beta2^t) / (1 - beta1^t)"""
    return Unbias(beta2)(x, t, beta1)


def count_(t: Tensor) -> None:
    """t += 1"""
    _COUNT(t, t)


def descend_(p: Tensor, rate: Tensor, slope: Tensor) -> None:
    """p -= rate * slope"""
    _DESCEND(p, p, slope, rate)


def scale_and_add_(v: Tensor, momentum: Tensor, g: Tensor) -> None:
    """v = momentum * v + g"""
    _write("decay", 1.0)(v, v, g, momentum)


def blend_(m: Tensor, keep: Tensor, take: Tensor, g: Tensor) -> None:
    """m = keep * m + take * g"""
    _DECAY(m, m, g, keep, take)


def average_square_(v: Tensor, beta: float, g: Tensor) -> None:
    """v = beta * v + (1 - beta) * g^2, or 0 where that is subnormal, and so slow to compute on."""
    _write("decay_square", beta, 1 - beta)(v, v, g)


@lru_cache(maxsize=64)
def _hides_subnormals(eps: float, dtype: DType) -> bool:
    """Whether sqrt(v) + eps rounds to eps for every subnormal v."""
    return eps * float(np.finfo(dtype).eps) > math.sqrt(np.finfo(dtype).tiny)


def average_square_beside_eps_(v: Tensor, beta: float, g: Tensor, eps: float) -> None:
    """`average_square_`, for a step that divides by sqrt(v) + eps.

    If eps is too small to hide it, v stays above 0 wherever g is not 0: a step must not be m / eps.
    """
    if _hides_subnormals(eps, v.dtype):
        return average_square_(v, beta, g)
    least = abs(g).minimum(float(np.finfo(v.dtype).smallest_subnormal))
    Write("maximum")(v, plus(v * beta, 1 - beta, g * g), least)


def adam_step_(p: Tensor, rate: Tensor, m: Tensor, v: Tensor, eps: Tensor) -> None:
    """p -= rate * m / (sqrt(v) + eps)"""
    _ADAM(p, p, m, v, rate, eps)
