"""Reductions, and cumulative sums and products.

They take `axes` and `keepdims`, numpy's `axis`, or PyTorch's `dim` and `keepdim`.
"""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, overload

import numpy as np

from needle.autograd import KernelOp, Operand, Tensor, as_tensor
from needle.autograd.modes import mode
from needle.autograd.primitives import Depends
from needle.autograd.vjp import vjp
from needle.backend import Array, Arrays, Device, HostArray, Shape
from needle.backend.device import Pure
from needle.backend.dtypes import check_fit_in_int64, float64, floating, int64
from needle.backend.shapes import Axes, as_axes, as_axis, one_axis
from needle.fusion import Composite, planned, planned_gradient
from needle.ops.binary import clip, maximum, minimum
from needle.ops.comparisons import where
from needle.ops.factories import ones
from needle.ops.indexing import GatherAlong
from needle.ops.shapes import BroadcastTo, Reshape, along, cat, reduce_to, reshape
from needle.ops.unary import log, sqrt


def with_axes(op: str, a: Operand, axes: Axes, axis: Axes, dim: Axes) -> tuple[Tensor, Shape]:
    """The operand as a tensor, and the axes, under whichever name they were given."""
    if not isinstance(a, Tensor):
        a = as_tensor(a)
    if axis is not None or dim is not None:
        axes = one_axis(op, axes, axis, dim)
        if isinstance(dim, (tuple, list)) and not dim:
            raise ValueError(f"{op}: dim={dim} is ambiguous; omit it for all axes, or use axes=()")
    if type(axes) is bool:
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


class CompositeReduction(Composite):
    def __init__(self, axes: Shape, keepdims: bool) -> None:
        self.axes, self.keepdims = axes, keepdims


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
    @planned
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        may_overflow = a.dtype.kind != "f" and a.dtype.itemsize == 8
        total = super().compute_on(device, [device.cast(a, float64)] if may_overflow else arrays)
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


class Variance(CompositeReduction):
    def __init__(self, axes: Shape, keepdims: bool, correction: float) -> None:
        super().__init__(axes, keepdims)
        self.correction = correction

    def formula(self, a: Tensor) -> Tensor:
        count = reduced_sizes(a.shape, self.axes).values
        degrees = builtins.max(count - self.correction, 0)
        # A power of two divides exactly. Above sqrt(count), it keeps the sum below the variance.
        shrink = 2.0 ** (count.bit_length() // 2 + 1)
        # Measured from one of their own, equal values are exactly 0, however their mean rounds.
        first = a.detach()[tuple(slice(1 if i in self.axes else None) for i in range(a.ndim))]
        a = a * (1 / shrink) - first * (1 / shrink)
        squares = (a - Mean(self.axes, keepdims=True)(a)) ** 2
        return Summation(self.axes, self.keepdims)(squares) / (degrees / shrink**2)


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
    """The variance over `axes`, by default all: sum((a - mean)^2) / (n - correction).

    The default is the unbiased estimate, as in PyTorch. `correction=0` or `unbiased=False` gives
    numpy's default. All arguments after `axes` must be passed by name.
    """
    _refuse_flags("var", axes, *flags)
    a, axes = with_axes("var", a, axes, axis, dim)
    return Variance(axes, keepdims or keepdim, correction if unbiased else 0)(a)


def _magnitude(a: Tensor, axes: Shape) -> Tensor:
    """A constant power of two, such that the squares of a / magnitude are well within range."""
    largest = (Max if a.numel() else Summation)(axes, keepdims=True)(abs(a.detach()))
    limit = 2.0 ** (np.finfo(a.dtype).maxexp * 2 // 3)  # leaves room for the gradient
    return 2.0 ** (log(clip(largest, 1 / limit, limit)) / math.log(2)).long().to(a.dtype)


class StandardDeviation(Variance):
    def formula(self, a: Tensor) -> Tensor:
        scale = _magnitude(a.to(floating(a.dtype)), self.axes)
        variance = super().formula(a * (1 / scale))
        flat = variance == 0
        return where(flat, 0, sqrt(where(flat, 1, variance))) * reshape(scale, variance.shape)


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
    """The standard deviation: the square root of `var`, computed without overflow.

    It takes the arguments of `var`. Where the result is 0, its derivative is 0.
    """
    _refuse_flags("std", axes, *flags)
    a, axes = with_axes("std", a, axes, axis, dim)
    return StandardDeviation(axes, keepdims or keepdim, correction if unbiased else 0)(a)


class Max(Reduction):
    kernel = "max"

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.cast(super().compute_on(device, arrays), arrays[0].dtype)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        is_extreme = a == self.restore_axes(node, a)
        return self.restore_axes(grad, a) / summation(is_extreme, self.axes, True) * is_extreme


class Min(Max):
    kernel = "min"


class AnyNonzero(CompositeReduction):
    differentiable = False

    def formula(self, a: Tensor) -> Tensor:
        return summation(a if a.dtype.kind == "b" else a != 0, self.axes, self.keepdims) > 0


class AllNonzero(AnyNonzero):
    def formula(self, a: Tensor) -> Tensor:
        count = summation(a if a.dtype.kind == "b" else a != 0, self.axes, self.keepdims)
        return count == reduced_sizes(a.shape, self.axes).values


def any(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """Whether any value over `axes`, by default all, is True or nonzero."""
    a, axes = with_axes("any", a, axes, axis, dim)
    return AnyNonzero(axes, keepdims or keepdim)(a)


def all(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """Whether every value over `axes`, by default all, is True or nonzero."""
    a, axes = with_axes("all", a, axes, axis, dim)
    return AllNonzero(axes, keepdims or keepdim)(a)


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """As an operand it would be stacked, and `x - x.max(1)` might even broadcast."""
        raise TypeError("this is a pair of values and indices, not a tensor; take its .values")


class Argmax(Reduction):
    kernel = "argmax"
    differentiable = False


def argmax(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """The index of the first largest value over `axes`, by default all.

    Several axes count as one, flattened in row-major order.
    """
    a, axes = with_axes("argmax", a, axes, axis, dim)
    return Argmax(axes, keepdims or keepdim)(a)


class Argmin(CompositeReduction):
    differentiable = False

    def formula(self, a: Tensor) -> Tensor:
        if not reduced_sizes(a.shape, self.axes).values:
            raise ValueError(f"argmin: the input of shape {a.shape} is empty")
        is_float = a.dtype.kind == "f"  # an integer's negative may not fit
        return Argmax(self.axes, self.keepdims)(-a if is_float else a == Min(self.axes, True)(a))


def argmin(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """The index of the first smallest value over `axes`, counted as in `argmax`."""
    a, axes = with_axes("argmin", a, axes, axis, dim)
    return Argmin(axes, keepdims or keepdim)(a)


class Pick(CompositeReduction):
    """The values at the positions that argmax or argmin has found, along one axis."""

    def formula(self, a: Tensor, indices: Tensor) -> Tensor:
        kept = reduced_sizes(a.shape, self.axes).kept
        return GatherAlong(*self.axes)(a, indices.reshape(kept)).reshape(indices.shape)


def _extreme(
    op: type[Max],
    a: Operand,
    dim: Any = None,
    keepdim: bool = False,
    *,
    axes: Axes = None,
    keepdims: bool = False,
    axis: Axes = None,
) -> Tensor | ValuesAndIndices:
    keepdims = keepdims or keepdim
    if isinstance(dim, (Tensor, np.ndarray)):
        if keepdims or axes is not None or axis is not None:
            raise TypeError(f"{op.kernel}: two tensors are compared elementwise, with no options")
        return minimum(a, dim) if op is Min else maximum(a, dim)
    if not (dim is None or type(dim) is int or np.issubdtype(type(dim), np.integer)):
        raise TypeError(
            f"{op.kernel}: {dim!r} is not one axis or a tensor; for several axes write axes=, "
            f"and to compare with a number use {op.kernel}imum"
        )
    a, axes = with_axes(op.kernel, a, axes, axis, dim)
    if dim is None:
        return op(axes, keepdims)(a)
    indices = (Argmin if op is Min else Argmax)(axes, keepdims)(a)
    values = Pick(axes, keepdims)(a, indices) if axes else a.clone()
    return ValuesAndIndices(values, indices.clone() if values.requires_grad else indices)


@overload
def max(a: Operand, dim: int, keepdim: bool = ..., *, keepdims: bool = ...) -> ValuesAndIndices: ...
@overload
def max(a: Operand, b: Tensor | HostArray, /) -> Tensor: ...
@overload
def max(
    a: Operand, *, axes: Axes = ..., keepdims: bool = ..., axis: Axes = ..., keepdim: bool = ...
) -> Tensor: ...
def max(a: Operand, *positional: Any, **options: Any) -> Tensor | ValuesAndIndices:
    """The maximum. The result depends on how it is called:

        max(a), max(a, axes=...)    the largest values; ties share the gradient
        max(a, dim, keepdim)        the pair (values, indices); the first of a tie gets the gradient
        max(a, b)                   `maximum(a, b)`, for a tensor or an array b

    The pair is not a tensor, so `x - x.max(1)` raises. Write `x - x.max(axes=1, keepdims=True)`.
    """
    return _extreme(Max, a, *positional, **options)


@overload
def min(a: Operand, dim: int, keepdim: bool = ..., *, keepdims: bool = ...) -> ValuesAndIndices: ...
@overload
def min(a: Operand, b: Tensor | HostArray, /) -> Tensor: ...
@overload
def min(
    a: Operand, *, axes: Axes = ..., keepdims: bool = ..., axis: Axes = ..., keepdim: bool = ...
) -> Tensor: ...
def min(a: Operand, *positional: Any, **options: Any) -> Tensor | ValuesAndIndices:
    """The minimum. It has the same three forms as `max`."""
    return _extreme(Min, a, *positional, **options)


class EuclideanNorm(Reduction):
    """Of floats. Their squares may be out of range."""

    kernel = "norm"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        length = self.restore_axes(where(node == 0, math.inf, node), a)
        return a / length * self.restore_axes(grad, a)


def _power(a: Tensor, p: float) -> Tensor:
    """a ** p for a >= 0, with derivative 0 at 0, where the true one may be infinite."""
    zero = a == 0
    base = where(zero, 1, a)
    return where(zero, 0 if p > 0 else math.inf, base**p)


class Norm(CompositeReduction):
    def __init__(self, axes: Shape, keepdims: bool, p: float) -> None:
        super().__init__(axes, keepdims)
        self.p = p

    def formula(self, a: Tensor) -> Tensor:
        axes, p, total = self.axes, self.p, Summation(self.axes, self.keepdims)
        sizes, extreme = abs(a), Max if p > 0 else Min
        if p == 0:
            return total(a != 0).to(a.dtype)
        if p == 1:
            return total(sizes)
        if math.isinf(p):
            return extreme(axes, self.keepdims)(sizes)
        if 0 < p < 1:  # values that are tiny beside the largest still count, and must not underflow
            sizes = sizes.double()
        # In units of the value that dominates, no power overflows and the sum is at least 1.
        unit = (extreme if a.numel() else Summation)(axes, keepdims=True)(sizes.detach())
        unit = where((unit > 0) & (unit < math.inf), unit, 1)
        length = _power(total(_power(sizes / unit, p)), 1 / p)
        return (length * unit.reshape(length.shape)).to(a.dtype)


def norm(a: Operand, p: float | str | None = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The p-norm over `dim`, by default all axes: sum(|a| ** p) ** (1 / p).

    `p` may also be inf or -inf for the largest or smallest |a|, 0 to count the nonzero values, or
    "fro", which means 2. Where the norm is 0, its derivative is 0.

    >>> norm([3.0, -4.0]).item()
    5.0
    """
    a, axes = with_axes("norm", a, None, None, dim)
    a = a.to(floating(a.dtype))
    if p is None or p in (2, "fro"):
        return EuclideanNorm(axes, keepdim)(a)
    if isinstance(p, str):
        raise ValueError(f"norm: p must be a number or 'fro', not {p!r}")
    return Norm(axes, keepdim, p)(a)


def _running_sums(axis: int, a: HostArray) -> HostArray:
    check_fit_in_int64(a)
    return np.cumsum(a, axis, int64)


class Cumsum(KernelOp):
    kernel = "cumsum"

    def __init__(self, axis: int, reverse: bool = False) -> None:
        self.axis, self.reverse = axis, reverse

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        if a.dtype.kind != "f":
            return device.call(Pure(_running_sums, self.axis), a)
        out, step = device.empty(a.shape, a.dtype), -1 if self.reverse else 1
        device.reduce(self.kernel, *(x.swapaxes(self.axis, -1)[..., ::step] for x in (out, a)))
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        # A value counts in every sum from its own to the last.
        return Cumsum(self.axis, not self.reverse)(grad.to(floating(grad.dtype)))


def cumsum(a: Operand, dim: int) -> Tensor:
    """The cumulative sum along an axis. Integers and bools give int64.

    >>> cumsum([1, 2, 3], 0).tolist()
    [1, 3, 6]
    """
    a = as_tensor(a)
    return Cumsum(as_axis("cumsum", dim, a.ndim))(a)


class CumulativeProduct(Cumsum):
    kernel = "cumprod"

    def gradient(self, grad: Tensor, node: Tensor) -> Any:
        (x,) = node.inputs
        if mode.grad:
            return vjp([products_by_doubling(y := Depends()(x), self.axis)], [grad], [y])[y]
        return CumulativeProductGradient(self.axis)(x, grad)


class CumulativeProductGradient(Composite):
    """Dividing a product by a factor gives the others' product. After a zero, that is zero too."""

    differentiable = False

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def formula(self, x: Tensor, grad: Tensor) -> Tensor:
        is_zero, x = x == 0, x.double()
        zeros = Cumsum(self.axis)(is_zero.float())
        factors = where(is_zero & (zeros == 1), 1, x)
        terms = CumulativeProduct(self.axis)(factors) * grad
        later = Cumsum(self.axis, reverse=True)
        before_zero = later(where(zeros == 0, terms, 0)) / factors
        at_zero = where(is_zero & (zeros == 1), later(terms), 0)
        return where(zeros == 0, before_zero, at_zero).to(grad.dtype)


def associative_scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """The Hillis-Steele inclusive scan: log2(n) calls of `combine(earlier, later)`."""
    step = 1
    while step < x.shape[axis]:
        combined = combine(x[along(axis, slice(-step))], x[along(axis, slice(step, None))])
        x, step = cat([x[along(axis, slice(step))], combined], axis), step * 2
    return x


def products_by_doubling(x: Tensor, axis: int) -> Tensor:
    """A parallel scan, for integers and for higher derivatives. Each round doubles the factors."""
    dtype = x.dtype
    x = (x.double() if dtype.kind == "f" else x.long()).clone()
    x = associative_scan(lambda earlier, later: later * earlier, x, axis)
    return x.to(dtype) if dtype.kind == "f" else x


class Product(CompositeReduction):
    """It multiplies half by half, so that its gradient needs no division and is right at zeros."""

    def formula(self, a: Tensor) -> Tensor:
        kept, dropped, count = reduced_sizes(a.shape, self.axes)
        others = [i for i in range(a.ndim) if i not in self.axes]
        factors = a.permute(*others, *self.axes).reshape(*dropped, count)
        factors = factors if a.dtype.kind == "f" else factors.long()
        product = ones(*dropped, 1, dtype=factors.dtype, device=a.device)
        while half := factors.shape[-1] // 2:
            if factors.shape[-1] % 2:
                product = product * factors[..., -1:]
            factors = factors[..., :half] * factors[..., half : 2 * half]
        product = product * factors if count else product + factors.sum(-1, keepdims=True)
        return product.reshape(kept if self.keepdims else dropped)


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
    return Product(axes, keepdims or keepdim)(a)
