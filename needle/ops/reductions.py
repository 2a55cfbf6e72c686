"""Reductions. They take `axes` and `keepdims`, numpy's `axis`, or PyTorch's `dim` and `keepdim`."""

import functools
import math
from typing import NamedTuple

import numpy as np

from needle.autograd import KernelOp, Operand, Tensor, as_tensor
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import float64, floating
from needle.backend.shapes import Axes, as_axes, one_axis
from needle.ops.choices import clip, where
from needle.ops.functions import log, sqrt
from needle.ops.shapes import BroadcastTo, Reshape, reduce_to, reshape


def with_axes(op: str, a: Operand, axes: Axes, axis: Axes, dim: Axes) -> tuple[Tensor, Shape]:
    """The operand as a tensor, and the axes, under whichever name they were given."""
    if not isinstance(a, Tensor):
        a = as_tensor(a)
    if axis is not None or dim is not None:
        axes = one_axis(op, None, axes=axes, axis=axis, dim=dim)
        if isinstance(dim, (tuple, list)) and not dim:
            raise ValueError(f"{op}: dim={dim} is ambiguous; omit it for all axes, or use axes=()")
    if isinstance(axes, bool):
        raise TypeError(f"{op}: {axes} is not an axis; name the argument, as in keepdim={axes}")
    return a, as_axes(op, axes, a.ndim)


class ReducedSizes(NamedTuple):
    kept: Shape  # the result's shape, with the reduced axes left in
    dropped: Shape  # and without them
    values: int  # that go into each element of the result


@functools.lru_cache(maxsize=1024)
def reduced_sizes(shape: Shape, axes: Shape) -> ReducedSizes:
    kept = tuple(1 if i in axes else n for i, n in enumerate(shape))
    dropped = tuple(n for i, n in enumerate(shape) if i not in axes)
    return ReducedSizes(kept, dropped, math.prod(shape[i] for i in axes))


class Reduction(KernelOp):
    kernel: str

    def __init__(self, axes: Shape, keepdims: bool = False) -> None:
        self.axes, self.keepdims = axes, keepdims

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        kept, dropped, values = reduced_sizes(a.shape, self.axes)
        if values == 0 and self.kernel not in ("sum", "norm"):
            raise ValueError(f"{self.kernel}: the input of shape {a.shape} is empty")
        return reduce_to(device, self.kernel, a, kept, kept if self.keepdims else dropped)

    def restore_axes(self, reduced: Tensor, a: Tensor) -> Tensor:
        """Shape a result, or its gradient, so that it broadcasts against the input `a`."""
        if self.keepdims or reduced.ndim == 0:
            return reduced
        return Reshape(reduced_sizes(a.shape, self.axes).kept)(reduced)


class Summation(Reduction):
    kernel = "sum"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        return BroadcastTo(a.shape)(self.restore_axes(grad, a))


def summation(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """The sum over `axes`, by default all. Integers and bools give int64.

    >>> summation([[1, 2], [3, 4]], axes=0).tolist()
    [4, 6]
    """
    a, axes = with_axes("sum", a, axes, axis, dim)
    return Summation(axes, keepdims or keepdim)(a)


class Mean(Summation):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        may_wrap_round = a.dtype.kind != "f" and a.dtype.itemsize == 8
        total = super().compute_on(device, [device.cast(a, float64)] if may_wrap_round else arrays)
        out = device.empty(total.shape, floating(a.dtype))
        device.map("divide", out, total, reduced_sizes(a.shape, self.axes).values)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        count = reduced_sizes(node.inputs[0].shape, self.axes).values
        return super().gradient(grad / count, node)


def mean(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """The mean over `axes`, by default all."""
    a, axes = with_axes("mean", a, axes, axis, dim)
    return Mean(axes, keepdims or keepdim)(a)


def _refuse_flags(op: str, *positional: object) -> None:
    """By position, PyTorch's first flag is `unbiased`, where the other reductions have keepdims."""
    if isinstance(positional[0], bool) or positional[1:]:
        raise TypeError(f"{op}: give unbiased= and keepdim= by name")


def var(
    a: Operand,
    axes: Axes = None,
    *flags: bool,
    keepdims: bool = False,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
    correction: float = 1,
    unbiased: bool = True,
) -> Tensor:
    """sum((a - mean)^2) / (n - correction). The default is unbiased, as in PyTorch."""
    _refuse_flags("var", axes, *flags)
    a, axes = with_axes("var", a, axes, axis, dim)
    count = reduced_sizes(a.shape, axes).values
    freedom = max(count - (correction if unbiased else 0), 0)
    # A power of two divides exactly. Above sqrt(count), it keeps the sum below the variance.
    shrink = 2.0 ** (count.bit_length() // 2 + 1)
    a = a / shrink
    # Measured from one of their own, equal values are exactly 0, however their mean would round.
    a = a - a.detach()[tuple(slice(1 if i in axes else None) for i in range(a.ndim))]
    squares = (a - Mean(axes, keepdims=True)(a)) ** 2
    return Summation(axes, keepdims or keepdim)(squares) / (freedom / shrink**2)


def _magnitude(a: Tensor, axes: Shape) -> Tensor:
    """A constant power of two, such that the squares of a / magnitude are well within range."""
    largest = (Max if a.numel() else Summation)(axes, keepdims=True)(abs(a.detach()))
    limit = 2.0 ** (np.finfo(a.dtype).maxexp * 2 // 3)  # leaves room for the gradient
    return 2.0 ** (log(clip(largest, 1 / limit, limit)) / math.log(2)).long().to(a.dtype)


def std(
    a: Operand,
    axes: Axes = None,
    *flags: bool,
    keepdims: bool = False,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
    correction: float = 1,
    unbiased: bool = True,
) -> Tensor:
    """The square root of `var`, also where that overflows. Its slope is 0 where it is 0."""
    _refuse_flags("std", axes, *flags)
    a, axes = with_axes("std", a, axes, axis, dim)
    scale = _magnitude(a.to(floating(a.dtype)), axes)
    variance = var(
        a / scale, axes, keepdims=keepdims or keepdim, correction=correction, unbiased=unbiased
    )
    flat = variance == 0
    return where(flat, 0, sqrt(where(flat, 1, variance))) * reshape(scale, variance.shape)


class Max(Reduction):
    kernel = "max"

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.cast(super().compute_on(device, arrays), arrays[0].dtype)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        winners = a == self.restore_axes(node, a)
        return self.restore_axes(grad, a) / summation(winners, self.axes, True) * winners


class Min(Max):
    kernel = "min"


def any(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """Whether any value along `axes` is not zero."""
    a, axes = with_axes("any", a, axes, axis, dim)
    return summation(a != 0, axes, keepdims or keepdim) > 0


def all(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """Whether no value along `axes` is zero."""
    a, axes = with_axes("all", a, axes, axis, dim)
    return summation(a == 0, axes, keepdims or keepdim) == 0
