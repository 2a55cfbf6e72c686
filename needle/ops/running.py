"""Running sums, and products."""

from functools import partial

import numpy as np

from needle.autograd import KernelOp, Operand, Tensor, as_tensor
from needle.backend import Array, Arrays, Device, HostArray
from needle.backend.dtypes import check_fit_in_int64, float64, int64
from needle.backend.shapes import Axes, as_axis
from needle.ops.factories import ones
from needle.ops.reductions import reduced_sizes, with_axes
from needle.ops.shapes import cat


def _running_sums(axis: int, a: HostArray) -> HostArray:
    if a.dtype.kind != "f":
        check_fit_in_int64(a)
        return np.cumsum(a, axis, int64)
    with np.errstate(all="ignore"):
        return np.cumsum(a, axis, float64).astype(a.dtype, copy=False)


class Cumsum(KernelOp):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.call(partial(_running_sums, self.axis), *arrays)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        # A value counts in every sum from its own to the last.
        return self(grad.flip(self.axis)).flip(self.axis)


def cumsum(a: Operand, dim: int) -> Tensor:
    """The sum of the values up to each, along an axis. Integers and bools give int64.

    >>> cumsum([1, 2, 3], 0).tolist()
    [1, 3, 6]
    """
    a = as_tensor(a)
    return Cumsum(as_axis("cumsum", dim, a.ndim))(a)


def prod(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """The product over `axes`, by default all. Integers and bools give int64."""
    a, axes = with_axes("prod", a, axes, axis, dim)
    kept, dropped, count = reduced_sizes(a.shape, axes)
    others = [i for i in range(a.ndim) if i not in axes]
    factors = a.permute(*axes, *others).reshape(count, *dropped)
    factors = factors if a.dtype.kind == "f" else factors.long()
    one = ones(1, *dropped, dtype=factors.dtype, device=a.device)
    if count < 2:
        factors = cat([factors, one, one])
    # Multiply half by half. The gradient then needs no division, and so is right at zeros too.
    while len(factors) > 1:
        if len(factors) % 2:
            factors = cat([factors, one])
        half = len(factors) // 2
        factors = factors[:half] * factors[half:]
    return factors.reshape(kept if keepdims or keepdim else dropped)
