"""The ops as Tensor's methods. Each calls the function of that name in ops/."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# The one import that points up. Ops are built on Tensor, and its methods are spelled in ops, so
# the methods look them up when they are called.
import needle as ndl
from needle.autograd.operators import Operators
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.backend.shapes import Axes, Sizes, as_shape

if TYPE_CHECKING:
    from needle.autograd.operands import Operand
    from needle.autograd.tensor import Tensor
    from needle.ops.reductions import Extremes


class Methods(Operators):
    add = Operators.__add__
    subtract = Operators.__sub__
    multiply = Operators.__mul__
    divide = Operators.__truediv__
    power = pow = Operators.__pow__
    matmul = Operators.__matmul__
    eq = Operators.__eq__
    negate = Operators.__neg__
    abs = Operators.__abs__

    def exp(self) -> Tensor:
        """e ** self, elementwise."""
        return ndl.ops.exp(self)

    def log(self) -> Tensor:
        """The natural logarithm, elementwise."""
        return ndl.ops.log(self)

    def sqrt(self) -> Tensor:
        """The square root, elementwise."""
        return ndl.ops.sqrt(self)

    def sin(self) -> Tensor:
        """The sine of radians, elementwise."""
        return ndl.ops.sin(self)

    def cos(self) -> Tensor:
        """The cosine of radians, elementwise."""
        return ndl.ops.cos(self)

    def tanh(self) -> Tensor:
        """The hyperbolic tangent, elementwise."""
        return ndl.ops.tanh(self)

    def sigmoid(self) -> Tensor:
        """1 / (1 + exp(-self)), without overflow."""
        return ndl.ops.sigmoid(self)

    def relu(self) -> Tensor:
        """max(self, 0), with slope 0 at 0. NaN stays NaN."""
        return ndl.ops.relu(self)

    def maximum(self, b: Operand) -> Tensor:
        """The larger of each pair. A tie splits the gradient evenly."""
        return ndl.ops.maximum(self, b)

    def minimum(self, b: Operand) -> Tensor:
        """The smaller of each pair. A tie splits the gradient evenly."""
        return ndl.ops.minimum(self, b)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Limit to [min, max]. The slope is 1 inside and on the limits."""
        return ndl.ops.clip(self, min, max)

    clamp = clip

    def sum(
        self,
        axes: Axes = None,
        keepdims: bool = False,
        *,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
    ) -> Tensor:
        """The sum over `axes`, by default all. `keepdims` leaves them there, with length 1.

        `axis` is numpy's name for `axes`, and `dim` and `keepdim` are PyTorch's names.

        >>> ndl.tensor([[1, 2], [3, 4]]).sum(axes=0).tolist()
        [4, 6]
        """
        return ndl.ops.summation(self, axes, keepdims, axis=axis, dim=dim, keepdim=keepdim)

    summation = sum

    def mean(
        self,
        axes: Axes = None,
        keepdims: bool = False,
        *,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
    ) -> Tensor:
        """The mean over `axes`, by default all."""
        return ndl.ops.mean(self, axes, keepdims, axis=axis, dim=dim, keepdim=keepdim)

    def argmax(
        self,
        axes: Axes = None,
        keepdims: bool = False,
        *,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
    ) -> Tensor:
        """The position of the first largest value, counted in row-major order over `axes`."""
        return ndl.ops.argmax(self, axes, keepdims, axis=axis, dim=dim, keepdim=keepdim)

    def logsumexp(
        self,
        axes: Axes = None,
        keepdims: bool = False,
        *,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
    ) -> Tensor:
        """log(sum(exp(self))) over `axes`, without overflow."""
        return ndl.ops.logsumexp(self, axes, keepdims, axis=axis, dim=dim, keepdim=keepdim)

    def var(
        self,
        axes: Axes = None,
        *flags: bool,
        keepdims: bool = False,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
        correction: builtins.float = 1,
        unbiased: bool = True,
    ) -> Tensor:
        """sum((self - mean)^2) / (n - correction) over `axes`: unbiased by default."""
        return ndl.ops.var(
            self, axes, *flags, keepdims=keepdims, axis=axis, dim=dim, keepdim=keepdim,
            correction=correction, unbiased=unbiased,
        )  # fmt: skip

    def std(
        self,
        axes: Axes = None,
        *flags: bool,
        keepdims: bool = False,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
        correction: builtins.float = 1,
        unbiased: bool = True,
    ) -> Tensor:
        """The square root of `var`."""
        return ndl.ops.std(
            self, axes, *flags, keepdims=keepdims, axis=axis, dim=dim, keepdim=keepdim,
            correction=correction, unbiased=unbiased,
        )  # fmt: skip

    def any(
        self,
        axes: Axes = None,
        keepdims: bool = False,
        *,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
    ) -> Tensor:
        """Whether any value along `axes` is not zero."""
        return (self != 0).sum(axes, keepdims, axis=axis, dim=dim, keepdim=keepdim) > 0

    def all(
        self,
        axes: Axes = None,
        keepdims: bool = False,
        *,
        axis: Axes = None,
        dim: Axes = None,
        keepdim: bool = False,
    ) -> Tensor:
        """Whether no value along `axes` is zero."""
        return ~(self == 0).any(axes, keepdims, axis=axis, dim=dim, keepdim=keepdim)

    @overload
    def max(self, *, dim: int, keepdim: bool = ..., keepdims: bool = ...) -> Extremes: ...
    @overload
    def max(
        self, *, axes: Axes = ..., keepdims: bool = ..., axis: Axes = ..., keepdim: bool = ...
    ) -> Tensor: ...
    def max(self, *positional: Any, **options: Any) -> Tensor | Extremes:
        """The largest values over `axes=`, or with `dim=` PyTorch's pair (values, indices).

        `axes` is by default all. `keepdims=True` leaves the reduced axes there, with length 1.
        """
        return ndl.ops.max(self, *positional, **options)

    @overload
    def min(self, *, dim: int, keepdim: bool = ..., keepdims: bool = ...) -> Extremes: ...
    @overload
    def min(
        self, *, axes: Axes = ..., keepdims: bool = ..., axis: Axes = ..., keepdim: bool = ...
    ) -> Tensor: ...
    def min(self, *positional: Any, **options: Any) -> Tensor | Extremes:
        """The smallest values over `axes=`, or with `dim=` PyTorch's pair (values, indices).

        `axes` is by default all. `keepdims=True` leaves the reduced axes there, with length 1.
        """
        return ndl.ops.min(self, *positional, **options)

    def softmax(self, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
        """exp(self) / sum(exp(self)), by default along the last axis."""
        return ndl.ops.softmax(self, axes, axis=axis, dim=dim)

    def logsoftmax(self, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
        """log(softmax(self)), without overflow or underflow."""
        return ndl.ops.logsoftmax(self, axes, axis=axis, dim=dim)

    log_softmax = logsoftmax

    def reshape(self, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
        """The same values in another shape, as a view if there is one. One size may be -1."""
        return ndl.ops.reshape(self, as_shape(*sizes) if shape is None else shape)

    view = reshape

    def broadcast_to(self, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
        """A read-only view that repeats this tensor, by numpy's rules."""
        return ndl.ops.broadcast_to(self, as_shape(*sizes) if shape is None else shape)

    def permute(self, *order: Sizes, axes: Axes = None) -> Tensor:
        """Axis i of the result is axis `order[i]` of this tensor."""
        return ndl.ops.permute(self, as_shape(*order) if axes is None else axes)

    @property
    def T(self) -> Tensor:
        """All axes reversed."""
        return ndl.ops.shapes.Permute(tuple(range(self._array.ndim))[::-1])(self)

    def transpose(self, *pair: Axes, axes: Sequence[int] | None = None) -> Tensor:
        """Swap two axes, by default the last two: `transpose(i, j)` or `axes=(i, j)`."""
        return ndl.ops.transpose(self, *pair, axes=axes)

    def squeeze(self, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
        """Drop the axes of length 1, among those named or among all."""
        return ndl.ops.squeeze(self, axes, axis=axis, dim=dim)

    def unsqueeze(self, axis: int | None = None, *, dim: int | None = None) -> Tensor:
        """Insert an axis of length 1."""
        return ndl.ops.unsqueeze(self, axis, dim=dim)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merge the axes from `start_dim` to `end_dim`, both included."""
        return ndl.ops.flatten(self, start_dim, end_dim)

    def split(
        self, sizes: int | Sequence[int], axis: int | None = None, *, dim: int | None = None
    ) -> tuple[Tensor, ...]:
        """Cut into pieces of the given sizes, or of one size with a shorter last piece."""
        return ndl.ops.split(self, sizes, axis, dim=dim)

    def flip(self, axes: Axes = None, *, axis: Axes = None, dims: Axes = None) -> Tensor:
        """Reverse along these axes, by default all."""
        return ndl.ops.flip(self, axes, axis=axis, dims=dims)

    def pad(self, widths: ArrayLike) -> Tensor:
        """Surround with zeros. `widths` has a (before, after) pair for each axis, as in numpy."""
        return ndl.ops.pad(self, widths)

    def add_(self, b: Operand) -> Tensor:
        """self += b, in place."""
        return ndl.ops.mutation.update(ndl.ops.add, self._tensor, b)

    def sub_(self, b: Operand) -> Tensor:
        """self -= b, in place."""
        return ndl.ops.mutation.update(ndl.ops.subtract, self._tensor, b)

    def mul_(self, b: Operand) -> Tensor:
        """self *= b, in place."""
        return ndl.ops.mutation.update(ndl.ops.multiply, self._tensor, b)

    def div_(self, b: Operand) -> Tensor:
        """self /= b, in place."""
        return ndl.ops.mutation.update(ndl.ops.divide, self._tensor, b)

    def copy_(self, value: Operand) -> Tensor:
        """self[...] = value, in place."""
        return ndl.ops.mutation.assign(self._tensor, ..., value)

    fill_ = copy_

    def zero_(self) -> Tensor:
        """Fill with zeros, in place."""
        return self.copy_(0)

    def to(
        self,
        *targets: DeviceLike | DTypeLike,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """This tensor on a device, in a dtype, or both. It is returned as it is if it fits."""
        return ndl.ops.conversion.to(self._tensor, targets, device, dtype)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """`to(dtype)`, by numpy's name."""
        return self.to(dtype=dtype)

    def clone(self) -> Tensor:
        """A copy that stays in the graph."""
        return ndl.ops.conversion.clone(self._tensor)

    def cpu(self) -> Tensor:
        """This tensor in the host's memory: as it is, on either CPU backend."""
        return self._tensor if self.device.on_host else self.to("cpu")

    def cuda(self) -> Tensor:
        """`to("cuda")`"""
        return self.to("cuda")

    def float(self) -> Tensor:
        """This tensor as float32."""
        return self.to(dtype=np.float32)

    def double(self) -> Tensor:
        """This tensor as float64."""
        return self.to(dtype=np.float64)

    def long(self) -> Tensor:
        """This tensor as int64."""
        return self.to(dtype=np.int64)

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        """The shape, or the length of one axis."""
        return self._array.shape if dim is None else self._array.shape[dim]

    def numel(self) -> int:
        """The number of elements."""
        return self._array.size

    def dim(self) -> int:
        """The number of axes."""
        return self._array.ndim
