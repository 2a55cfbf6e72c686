"""Indexing by numpy's rules, gather and scatter, and masks."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.autograd.creation import copy_of
from needle.autograd.interop import Proxy, values_for
from needle.autograd.lazy import LazyGradient
from needle.autograd.primitives import OnHost
from needle.backend import Array, Arrays, Device, HostArray, Shape
from needle.backend.dtypes import SCALARS, as_host_array, bool_, int64, promote
from needle.backend.shapes import as_axis, broadcast_shapes
from needle.ops.comparisons import where
from needle.ops.factories import arange, zeros_like
from needle.ops.shapes import (
    BroadcastTo,
    Key,
    Permute,
    Reshape,
    Slice,
    Unslice,
    cat_rows,
)


class Gather(KernelOp):
    """a[indices], for one int64 vector of indices to each leading axis."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, *indices = arrays
        out = device.empty((len(indices[0]), *a.shape[len(indices) :]), a.dtype)
        device.gather(out, a, *indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, *indices = node.inputs
        return GatherGradients(a.shape, indices, grad).deferred(), *(None for _ in indices)


class ScatterAdd(KernelOp):
    """Zeros of this shape, with each row of `a` added at its indices."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, *indices = arrays
        out = device.full(self.shape, 0, a.dtype)
        device.scatter("add", out, a, *indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        _, *indices = node.inputs
        return Gather()(grad, *indices), *(None for _ in indices)


class ScatterOnto(KernelOp):
    """base + ScatterAdd(base.shape)(a, *indices), without the zeros."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        base, a, *indices = arrays
        out = device.copy(base, promote(base.dtype, a.dtype))
        device.scatter("add", out, device.cast(a, out.dtype), *indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        _, _, *indices = node.inputs
        return grad, Gather()(grad, *indices), *(None for _ in indices)


class GatherGradients(LazyGradient):
    """The gradients of gathers. However many there were, one scatter serves."""

    def __init__(self, shape: Shape, indices: Sequence[Tensor], grad: Tensor) -> None:
        kind = grad.dtype, *(x.dtype for x in indices)
        super().__init__((grad, *indices), kind, grad.numel(), math.prod(shape))
        self.shape = shape

    def compute(self, *columns: Sequence[Tensor]) -> Tensor:
        return ScatterAdd(self.shape)(*map(cat_rows, columns))

    def added_to(self, rest: Tensor, *columns: Sequence[Tensor]) -> Tensor:
        return ScatterOnto()(rest, *map(cat_rows, columns))


class Selection(NamedTuple):
    """A key, taken apart: slice, bring the indexed axes to the front, gather, and put them back."""

    slices: Key
    indices: Sequence[Tensor] = ()
    to_front: Shape = ()
    gathered: Shape = ()
    put_back: Shape = ()


def _bound(value: Any) -> int | None:
    value = value.item() if isinstance(value, Tensor) else value
    return None if value is None else operator.index(value)


def _key_part(part: Any) -> Any:
    """None, an Ellipsis, an int, a slice of ints, integers in an array or a tensor, or a mask."""
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        return slice(_bound(part.start), _bound(part.stop), _bound(part.step))
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    if isinstance(part, Proxy):
        part = part.tensor
    if isinstance(part, Tensor) and part.dtype == bool:
        return values_for("indexing by a mask", part)
    listed = part if isinstance(part, Tensor) else as_host_array(part)
    if listed.dtype.kind == "f" and (0 not in listed.shape or hasattr(part, "dtype")):
        raise IndexError(f"an index must hold integers or bools, not {listed.dtype}")
    return listed


def _index_vector(values: Tensor | HostArray, shape: Shape, device: Device) -> Tensor:
    """A copy, so that the caller is free to change the indices before the backward pass."""
    indices = copy_of(values, device, int64)
    if indices.shape != shape:
        indices = BroadcastTo(shape)(indices)
    return indices if indices.ndim == 1 else Reshape((-1,))(indices)


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def select(a: Tensor, key: Any) -> Selection:
    parts = [_key_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    if not any(part is ... for part in parts):
        parts.append(...)  # which also keeps a 0-d result an array
    if not any(isinstance(part, np.ndarray | Tensor) for part in parts):
        return Selection(tuple(parts))

    advanced = [i for i, part in enumerate(parts) if isinstance(part, np.ndarray | Tensor | int)]
    taken = sum(p.ndim if _is_mask(p) else p is not None and p is not ... for p in parts)
    slices: list[Any] = []
    lists: dict[int, Tensor | HostArray] = {}  # by axis of the sliced view
    masks: dict[int, Shape] = {}
    axis = 0
    for part in parts:
        if _is_mask(part):
            slices += [slice(None)] * part.ndim or [None]
            masks[axis] = np.atleast_1d(part).shape
            lists |= enumerate(np.atleast_1d(part).nonzero(), axis)
            axis += max(part.ndim, 1)
        elif isinstance(part, np.ndarray | Tensor | int):
            slices.append(slice(None))
            lists[axis] = np.asarray(part) if isinstance(part, int) else part
            axis += 1
        else:
            slices.append(part)
            axis += a.ndim - taken if part is ... else 1

    sliced = Slice(tuple(slices))(a).shape
    for axis, shape in masks.items():
        if (covered := sliced[axis : axis + len(shape)]) != shape:
            raise IndexError(f"a mask of shape {shape} cannot index axes of sizes {covered}")
    shape = broadcast_shapes("index", *(values.shape for values in lists.values()))
    indices = [_index_vector(values, shape, a.device) for values in lists.values()]
    others = [axis for axis in range(len(sliced)) if axis not in lists]
    # The chosen elements stay where their axes were if those were adjacent, and else go first.
    before = min(lists) if advanced[-1] - advanced[0] < len(advanced) else 0
    order = list(range(len(shape), len(shape) + len(others)))
    order[before:before] = range(len(shape))
    gathered = (*shape, *(sliced[axis] for axis in others))
    return Selection(tuple(slices), indices, (*lists, *others), gathered, tuple(order))


def index(a: Tensor, key: Any) -> Tensor:
    if type(key) is int:
        return Slice((key, ...))(a)
    if type(key) is slice:
        return Slice((_key_part(key),))(a)
    return take(a, select(a, key))


def take(a: Tensor, chosen: Selection) -> Tensor:
    if not chosen.indices:
        return Slice(chosen.slices)(a)
    if any(part is not ... and part != slice(None) for part in chosen.slices):
        a = Slice(chosen.slices)(a)
    rows = Gather()(_permuted(a, chosen.to_front), *chosen.indices)
    if rows.shape != chosen.gathered:
        rows = Reshape(chosen.gathered)(rows)
    return _permuted(rows, chosen.put_back)


def _permuted(a: Tensor, axes: Shape) -> Tensor:
    return a if axes == tuple(range(a.ndim)) else Permute(axes)(a)


def as_fill_value(op: str, values: Operand, a: Tensor) -> Tensor:
    """Values to put into `a`, in its dtype. As in PyTorch, only a number may lose its fraction."""
    if issubclass(type(values), SCALARS):  # and no proxy for one
        try:
            values = a.dtype.type(values)
        except (OverflowError, ValueError):
            raise ValueError(f"{op}: a tensor of {a.dtype} cannot hold {values!s}") from None
    filling = as_tensor(values, beside=a)
    if not np.can_cast(filling.dtype, a.dtype, "same_kind"):
        raise TypeError(f"{op}: a tensor of {a.dtype} cannot hold values of {filling.dtype}")
    return filling.to(a.dtype)


def masked_fill(a: Operand, mask: Operand, value: Operand) -> Tensor:
    """`a`, with `value` wherever the mask is True. The shapes broadcast."""
    a = as_tensor(a)
    mask = as_tensor(mask, beside=a)
    if mask.dtype != bool_:
        raise TypeError(f"masked_fill: the mask must hold bools, not {mask.dtype}")
    return where(mask, as_fill_value("masked_fill", value, a), a)


def _diagonals(op: str, a: Tensor) -> Tensor:
    """For each element of a matrix, which diagonal it is on: its column less its row."""
    if a.ndim < 2:
        raise ValueError(f"{op}: needs a matrix or a batch of them, not the shape {a.shape}")
    rows, columns = (as_tensor(np.arange(n, dtype=np.int32), beside=a) for n in a.shape[-2:])
    return columns - rows[:, None]


def tril(a: Operand, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros above a diagonal. 0 is the main one, and 1 the next above it."""
    a = as_tensor(a)
    return masked_fill(a, _diagonals("tril", a) > diagonal, 0)


def triu(a: Operand, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros below a diagonal. 0 is the main one, and 1 the next above it."""
    a = as_tensor(a)
    return masked_fill(a, _diagonals("triu", a) < diagonal, 0)


def _flat_diagonal(rows: int, columns: int, diagonal: int) -> slice:
    """Where a diagonal lies in a flattened matrix."""
    row, column = max(-diagonal, 0), max(diagonal, 0)
    start, length = row * columns + column, max(min(rows - row, columns - column), 0)
    return slice(start, start + length * (columns + 1), columns + 1)


def diag(a: Operand, diagonal: int = 0) -> Tensor:
    """A matrix's diagonal as a vector, or a vector as the diagonal of a square of zeros."""
    a = as_tensor(a)
    if a.ndim == 2:
        return a.flatten()[_flat_diagonal(len(a), a.shape[1], diagonal)].clone()
    if a.ndim != 1:
        raise ValueError(f"diag: needs a vector or a matrix, not the shape {a.shape}")
    n = len(a) + abs(diagonal)
    return Unslice((n * n,), [(_flat_diagonal(n, n, diagonal),)])(a).reshape(n, n)


def _flat_positions(op: str, shape: Shape, axis: int, index: HostArray) -> HostArray:
    if (bad := index[(index < 0) | (index >= shape[axis])]).size:
        raise IndexError(f"{op}: index {bad[0]} is out of range for an axis of size {shape[axis]}")
    coordinates: list[HostArray] = list(np.indices(index.shape, sparse=True))
    coordinates[axis] = index.astype(int64, copy=False)
    return np.ravel_multi_index(coordinates, shape).ravel()


def _positions(op: str, a: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where each element of `index` points to, in the flattened `a`."""
    axis = as_axis(op, dim, a.ndim)
    if index.dtype.kind not in "iu":
        raise TypeError(f"{op}: the index must hold integers, not {index.dtype}")
    if index.ndim != a.ndim or any(index.shape[i] > n for i, n in enumerate(a.shape) if i != axis):
        raise ValueError(
            f"{op}: an index of shape {index.shape} does not fit the shape {a.shape}: it needs as "
            f"many axes, and only axis {axis} may be longer"
        )
    return OnHost(_flat_positions, op, a.shape, axis)(index)


def gather(a: Operand, dim: int, index: Operand) -> Tensor:
    """Pick along one axis: for dim=1, out[i, j] = a[i, index[i, j]]. No index may be negative.

    >>> gather([[1, 2], [3, 4]], 1, [[1], [0]]).tolist()
    [[2], [3]]
    """
    a = as_tensor(a)
    index = as_tensor(index, beside=a)
    return Gather()(a.flatten(), _positions("gather", a, dim, index)).reshape(index.shape)


class Scatter(KernelOp):
    """A copy of a vector, with values written at positions, one after another."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, values, positions = arrays
        out = device.copy(a)
        device.scatter("copy", out, values, positions)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, values, positions), (needs_a, needs_values, _) = node.inputs, needed(node)
        da = dvalues = None
        if needs_a:
            da = self(grad, zeros_like(values), positions)
        if needs_values:
            order = arange(len(positions), device=a.device)
            last_writes = self(zeros_like(a, dtype=int64), order, positions)
            is_last = Gather()(last_writes, positions) == order
            dvalues = where(is_last, Gather()(grad, positions), 0)
        return da, dvalues, None


def values_and_positions(
    op: str, a: Tensor, dim: int, index: Operand, src: Operand
) -> tuple[Tensor, Tensor]:
    index, src = as_tensor(index, beside=a), as_fill_value(op, src, a)
    positions = _positions(op, a, dim, index)
    if src.ndim == 0:
        return src.broadcast_to(positions.shape), positions
    if src.ndim != index.ndim or any(n < m for n, m in zip(src.shape, index.shape, strict=True)):
        raise ValueError(f"{op}: the values, {src.shape}, do not cover the index, {index.shape}")
    return src[tuple(map(slice, index.shape))].flatten(), positions


def scatter(
    a: Operand,
    dim: int,
    index: Operand,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
) -> Tensor:
    """A copy of `a` in which, for dim=1, out[i, index[i, j]] = src[i, j], or one `value` for all.

    If an index is repeated, the last value stays, and it alone gets a gradient.
    """
    a, source = as_tensor(a), src if value is None else value
    if source is None or not (src is None or value is None):
        raise TypeError("scatter: give either src or value")
    values, positions = values_and_positions("scatter", a, dim, index, source)
    return Scatter()(a.flatten(), values, positions).reshape(a.shape)


def scatter_add(a: Operand, dim: int, index: Operand, src: Operand) -> Tensor:
    """A copy of `a` in which, for dim=1, each src[i, j] is added to out[i, index[i, j]]."""
    a = as_tensor(a)
    values, positions = values_and_positions("scatter_add", a, dim, index, src)
    return a + ScatterAdd((a.numel(),))(values, positions).reshape(a.shape)
