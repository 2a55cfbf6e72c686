"""The largest and the smallest values, and where they are."""

from typing import Any, NamedTuple, NoReturn, overload

import numpy as np

from needle.autograd import Operand, Tensor
from needle.backend import HostArray, Shape
from needle.backend.shapes import Axes, as_axis
from needle.ops.choices import maximum, minimum, where
from needle.ops.reductions import Max, Min, Reduction, summation, with_axes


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
    """The position of the first largest value, counted in row-major order over `axes`."""
    a, axes = with_axes("argmax", a, axes, axis, dim)
    return Argmax(axes, keepdims or keepdim)(a)


def _first_extreme(op: type[Max], a: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    best = op(axes, keepdims=True)(a.detach())
    return Argmax(axes, keepdims)((a == best) | (a != a))


def argmin(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """The position of the first smallest value, counted in row-major order over `axes`."""
    a, axes = with_axes("argmin", a, axes, axis, dim)
    return _first_extreme(Min, a, axes, keepdims or keepdim)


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
    if isinstance(dim, Tensor | np.ndarray):
        if keepdims or axes is not None or axis is not None:
            raise TypeError(f"{op.kernel}: two tensors are compared elementwise, with no options")
        return minimum(a, dim) if op is Min else maximum(a, dim)
    if not (dim is None or np.issubdtype(type(dim), np.integer)):
        raise TypeError(
            f"{op.kernel}: {dim!r} is not one axis or a tensor; for several axes write axes=, "
            f"and to compare with a number use {op.kernel}imum"
        )
    a, axes = with_axes(op.kernel, a, axes, axis, dim)
    if dim is None:
        return op(axes, keepdims)(a)
    axis = as_axis(op.kernel, dim, a.ndim)
    indices = _first_extreme(op, a, axes, keepdims=True)
    positions = np.arange(a.shape[axis]).reshape(-1, *[1] * (a.ndim - axis - 1))
    values = summation(where(indices == positions, a, 0), axis, keepdims).to(a.dtype)
    return ValuesAndIndices(values, indices.reshape(values.shape))


@overload
def max(a: Operand, dim: int, keepdim: bool = ..., *, keepdims: bool = ...) -> ValuesAndIndices: ...
@overload
def max(a: Operand, b: Tensor | HostArray, /) -> Tensor: ...
@overload
def max(
    a: Operand, *, axes: Axes = ..., keepdims: bool = ..., axis: Axes = ..., keepdim: bool = ...
) -> Tensor: ...
def max(a: Operand, *positional: Any, **options: Any) -> Tensor | ValuesAndIndices:
    """The largest values over `axes=`, by default all. Ties share the gradient.

    As in PyTorch, `max(a, dim, keepdim)` is the pair (values, indices), in which the first of a tie
    gets the gradient, and `max(a, b)` is `maximum`.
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
    """The smallest values, in the manner of `max`."""
    return _extreme(Min, a, *positional, **options)
