"""The rules for shapes, axes and strides."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from needle.backend.protocol import Shape

Sizes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Axes: TypeAlias = int | Sequence[int] | None


def as_shape(*sizes: Any) -> Shape:
    """Read sizes given one by one, or as one list."""
    if len(sizes) == 1 and type(sizes[0]) is not int and isinstance(sizes[0], _LISTS):
        sizes = tuple(sizes[0])
    for n in sizes:
        if type(n) is not int:
            return tuple(map(operator.index, sizes))
    return sizes


_LISTS = (tuple, list, np.ndarray, Sequence)  # the abstract class is slow to test, and so last


def as_axis(op: str, axis: int, ndim: int) -> int:
    if not -ndim <= (number := operator.index(axis)) < ndim:
        raise ValueError(f"{op}: axis {axis} is out of range for a tensor with {ndim} axes")
    return number % ndim


def as_axes(op: str, axes: Axes, ndim: int) -> Shape:
    """Axes counted from 0. None stands for all of them."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int and -ndim <= axes < ndim:
        return (axes % ndim,)
    return _counted_from_zero(op, as_shape(axes), ndim)


@functools.lru_cache(maxsize=1024)
def _counted_from_zero(op: str, axes: Shape, ndim: int) -> Shape:
    if ndim == 0 and axes in ((0,), (-1,)):  # as PyTorch allows, and numpy in a sum
        return ()
    result = tuple(as_axis(op, axis, ndim) for axis in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"{op}: an axis is repeated in {axes}")
    return result


def one_axis(op: str, axes: Any, axis: Any, dim: Any, default: Any = None) -> Any:
    """The value that is given under the course's name, numpy's or PyTorch's."""
    if axes is None and axis is None:
        return default if dim is None else dim
    if dim is None and (axes is None or axis is None):
        return axis if axes is None else axes
    raise TypeError(f"{op}: axes, axis and dim mean the same; give one")


def inverse(order: Sequence[int]) -> Shape:
    """The order of axes that undoes this one."""
    return tuple(map(order.index, range(len(order))))


@functools.lru_cache(maxsize=1024)
def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"{op}: the shapes {listed} do not broadcast together") from None


@functools.lru_cache(maxsize=1024)
def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """An array repeats along an axis whose stride is 0."""
    kept = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return (0,) * (len(target) - len(shape)) + kept


def repeats(shape: Shape, strides: Shape) -> bool:
    """Whether an array of this layout is a broadcast."""
    return 0 not in shape and any(n > 1 and s == 0 for n, s in zip(shape, strides, strict=True))
