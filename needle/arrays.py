"""The rules for dtypes and shapes. Nothing here reads or writes a value that a tensor holds."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from needle.backend import Array, DType, Shape

float32, float64 = np.dtype(np.float32), np.dtype(np.float64)
int64, bool_ = np.dtype(np.int64), np.dtype(np.bool_)

SCALARS = (int, float, np.number, np.bool_)
# For hot paths: a failing isinstance costs as much as a small kernel.
SCALAR_TYPES = frozenset({int, float, bool, float32.type, float64.type, int64.type})


def as_dtype(dtype: Any) -> DType:
    result: DType = np.dtype(dtype).newbyteorder("=")
    if result.kind not in "biu" and result not in (float32, float64):
        raise TypeError(f"a tensor holds float32, float64, integers or bools, not {result}")
    return np.dtype(result.name)


def as_array(data: Any) -> Array:
    """Return `data` as an array that kernels can read, sharing its memory if they can."""
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a tensor has no mask: fill the masked array first")
    array = np.asarray(data)
    if array.dtype in (float32, float64, int64) and array.flags.aligned:
        return array
    return np.require(array, as_dtype(array.dtype), "A")


@functools.cache
def promote(*dtypes: DType) -> DType:
    """The widest float if there is one, whatever the integers beside it."""
    return np.result_type(*[d for d in dtypes if d.kind == "f"] or dtypes)


def promote_scalar(dtype: DType, scalar: float) -> DType:
    """The dtype of a tensor combined with a Python number, which never widens it."""
    if dtype.kind == "f" or isinstance(scalar, bool):
        return dtype
    if isinstance(scalar, float):
        return float32
    if not -(2**63) <= scalar < 2**63:
        raise OverflowError(f"{scalar} does not fit in int64")
    fits = dtype != bool_ and np.iinfo(dtype).min <= scalar <= np.iinfo(dtype).max
    return dtype if fits else int64


def floating(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else float32


def as_shape(*sizes: Any) -> Shape:
    """Read sizes given one by one, or as one list."""
    if len(sizes) == 1 and isinstance(sizes[0], Sequence | np.ndarray):
        sizes = tuple(sizes[0])
    return tuple(map(operator.index, sizes))


def as_axis(op: str, axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise ValueError(f"{op}: axis {axis} is out of range for a tensor with {ndim} axes")
    return operator.index(axis) % ndim


def as_axes(op: str, axes: int | Sequence[int] | None, ndim: int) -> Shape:
    if axes is None:
        return tuple(range(ndim))
    result = tuple(as_axis(op, axis, ndim) for axis in as_shape(axes))
    if len(set(result)) < len(result):
        raise ValueError(f"{op}: an axis is repeated in {axes}")
    return result


@functools.lru_cache(maxsize=1024)
def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"{op}: the shapes {listed} do not broadcast together") from None


@functools.lru_cache(maxsize=1024)
def _broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    if broadcast_shapes("broadcast_to", shape, target) != target:
        raise ValueError(f"broadcast_to: cannot broadcast {shape} to {target}")
    kept = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return (0,) * (len(target) - len(shape)) + kept


def broadcast(a: Array, shape: Shape) -> Array:
    """np.broadcast_to, which alone would cost as much as two small ops."""
    strides = _broadcast_strides(a.shape, a.strides, shape)
    if not a.flags.c_contiguous or a.size == 0:
        return np.broadcast_to(a, shape)
    view: Array = np.ndarray(shape, a.dtype, a, 0, strides)
    view.setflags(write=False)
    return view


def read_only(a: Array) -> Array:
    view = a.view()
    view.setflags(write=False)
    return view


def parent(a: Array) -> Array | None:
    """The array that `a` is a view of."""
    base = a.base
    if base is not None and not isinstance(base, np.ndarray):
        base = getattr(base, "base", None)  # as_strided puts a wrapper in between
    return base if isinstance(base, np.ndarray) and base.dtype == a.dtype else None


def owner(a: Array) -> Array:
    """The array that stands for `a`'s memory: the same for all views of it."""
    while (base := parent(a)) is not None:
        a = base
    return a
