"""Reductions, scans and sorting: the functions that work along an axis."""

# needle's ops are annotated with its base class, though they return the class of their inputs.
# mypy: disable-error-code="return-value"
from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

import needle as ndl
from needle import ops
from needle.backend.shapes import Axes, as_axis
from needle.ops.reductions import CumulativeProduct, products_by_doubling
from needle.torch import layouts, return_types
from needle.torch.functions.promotion import narrowed
from needle.torch.functions.shapes import on_vectors
from needle.torch.wrappers import retyped

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor


# These are the same in needle and in PyTorch.
argmax = retyped(ops.argmax)
argmin = retyped(ops.argmin)
logsumexp = retyped(ops.logsumexp)
norm = retyped(ops.norm)


class _Aliases(TypedDict, total=False):
    """needle's other names for `dim` and `keepdim`."""

    axis: Axes
    keepdims: bool


def _ambiguous(dim: Axes) -> ValueError:
    """An empty `dim` means no axis to needle's own code, and all axes to PyTorch."""
    return ValueError(f"dim={dim} is ambiguous; omit it for all axes")


def sum(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    dim = aliases.pop("axis", None) if dim is None else dim
    if isinstance(dim, tuple | list) and not dim:
        raise _ambiguous(dim)
    if dtype is None:
        return ops.sum(input, dim, keepdim=keepdim, **aliases)
    return sum(input.to(dtype), dim, keepdim, **aliases).to(dtype)


def mean(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    dim = aliases.pop("axis", None) if dim is None else dim
    if isinstance(dim, tuple | list) and not dim:
        raise _ambiguous(dim)
    if dtype is None:
        return ops.mean(input, dim, keepdim=keepdim, **aliases)
    return mean(input.to(dtype), dim, keepdim, **aliases).to(dtype)


def prod(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    if isinstance(dim, tuple | list) and not dim:
        raise _ambiguous(dim)
    if dtype is None:
        return layouts.set_layout(ops.prod(input, dim, keepdim=keepdim, **aliases))
    return prod(input.to(dtype), dim, keepdim, **aliases).to(dtype)


def max(input: Tensor, dim: Any = None, keepdim: bool = False, **aliases: Unpack[_Aliases]) -> Any:
    """With a `dim` or an `axis`, the pair (values, indices). With a second tensor, `maximum`."""
    if isinstance(dim, ndl.Tensor):
        input, dim = narrowed(input, dim)
    elif dim is None:
        dim = aliases.pop("axis", None)
    result = ops.max(input, dim, keepdim, **aliases)  # type: ignore[call-overload]
    return return_types.max._make(result) if isinstance(result, tuple) else result


def min(input: Tensor, dim: Any = None, keepdim: bool = False, **aliases: Unpack[_Aliases]) -> Any:
    """With a `dim` or an `axis`, the pair (values, indices). With a second tensor, `minimum`."""
    if isinstance(dim, ndl.Tensor):
        input, dim = narrowed(input, dim)
    elif dim is None:
        dim = aliases.pop("axis", None)
    result = ops.min(input, dim, keepdim, **aliases)  # type: ignore[call-overload]
    return return_types.min._make(result) if isinstance(result, tuple) else result


def amax(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.max(input, axes=None if dim in ((), []) else dim, keepdim=keepdim)


def amin(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.min(input, axes=None if dim in ((), []) else dim, keepdim=keepdim)


def all(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    axes: Axes = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    result = ops.all(input, dim if axes is None else axes, keepdim=keepdim, **aliases)
    return result.to(np.uint8) if input.dtype == np.uint8 else result


def any(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    axes: Axes = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    result = ops.any(input, dim if axes is None else axes, keepdim=keepdim, **aliases)
    return result.to(np.uint8) if input.dtype == np.uint8 else result


def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = 1 if correction is None else correction
    return ops.var(
        input, dim=dim, unbiased=unbiased, keepdim=keepdim, correction=correction, **aliases
    )


def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = 1 if correction is None else correction
    return ops.std(
        input, dim=dim, unbiased=unbiased, keepdim=keepdim, correction=correction, **aliases
    )


def softmax(
    input: Tensor, dim: int | None = None, dtype: DTypeLike | None = None, *, axis: Axes = None
) -> Tensor:
    return ops.softmax(input if dtype is None else input.to(dtype), dim, axis=axis)


def log_softmax(
    input: Tensor, dim: int | None = None, dtype: DTypeLike | None = None, *, axis: Axes = None
) -> Tensor:
    return ops.log_softmax(input if dtype is None else input.to(dtype), dim, axis=axis)


def cumsum(
    input: Tensor, dim: Any = None, *, dtype: DTypeLike | None = None, axis: int | None = None
) -> Tensor:
    dim = axis if dim is None else dim
    if not input._array.ndim:
        return on_vectors(cumsum, input, dim, dtype=dtype)
    return ops.cumsum(input, dim) if dtype is None else ops.cumsum(input.to(dtype), dim).to(dtype)


def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    if not input._array.ndim:
        return on_vectors(cumprod, input, dim, dtype=dtype)
    axis = as_axis("cumprod", dim, input.ndim)
    if dtype is not None:
        return cumprod(input.to(dtype), axis).to(dtype)
    if input.dtype.kind == "f":
        return CumulativeProduct(axis)(input)
    return layouts.set_layout(products_by_doubling(input, axis))


def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    """The pair (values, indices)."""
    if not input._array.ndim:
        return on_vectors(sort, input, dim)
    result = ops.sort(input, dim, descending, stable=stable)
    for x in result:
        layouts.in_order_of(input, x)
    return return_types.sort._make(result)


def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> Tensor:
    if not input._array.ndim:
        return on_vectors(argsort, input, dim)
    return layouts.in_order_of(input, ops.argsort(input, dim, descending, stable=stable))


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The pair (values, indices)."""
    if not input._array.ndim:
        return on_vectors(topk, input, k, dim)
    return return_types.topk._make(ops.topk(input, k, dim, largest))


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The integral by the trapezoidal rule, over the points `x` or in steps of `dx`."""
    heights = y.movedim(dim, -1)
    widths: Any = dx
    if x is not None:
        points = x if x.ndim == 1 else x[(None,) * (y.ndim - x.ndim)].movedim(dim, -1)
        if points.shape[-1] != heights.shape[-1]:
            raise ValueError(f"trapezoid: the points {x.shape} do not fit the values {y.shape}")
        widths = points[..., 1:] - points[..., :-1]
    return ((heights[..., 1:] + heights[..., :-1]) * widths).sum(-1) / 2


trapz = trapezoid
