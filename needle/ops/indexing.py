"""Indexing by numpy's rules, and the ops that are indexing by another name."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.leaves import copy_of
from needle.autograd.operands import Proxy
from needle.autograd.postponed import Postponed
from needle.autograd.readers import values_for
from needle.autograd.slices import Key, Slice, Unslice
from needle.backend import Array, Arrays, Device, HostArray, Shape
from needle.backend.dtypes import as_host_array, int64, promote
from needle.backend.shapes import Axes, as_axes, as_axis, broadcast_shapes, one_axis
from needle.ops.shapes import BroadcastTo, Permute, Reshape, consecutive, one_below_another


class Gather(KernelOp):
    """a[indices], for one int64 vector of indices to each leading axis."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, *indices = arrays
        out = device.empty((len(indices[0]), *a.shape[len(indices) :]), a.dtype)
        device.gather(out, a, *indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, *indices = node.inputs
        return ScatterAdd(a.shape)(grad, *indices), *(None for _ in indices)

    def gradient_parts(self, grad: Tensor, node: Tensor) -> Sequence[Postponed | None]:
        a, *indices = node.inputs
        return Rows(a.shape, indices, grad), *(None for _ in indices)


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


class Rows(Postponed):
    """The gradients of gathers. However many there were, one scatter serves."""

    def __init__(self, shape: Shape, indices: Sequence[Tensor], grad: Tensor) -> None:
        kind = grad.dtype, *(x.dtype for x in indices)
        super().__init__((grad, *indices), kind, grad.numel(), math.prod(shape))
        self.shape = shape

    def compute(self, *columns: Sequence[Tensor]) -> Tensor:
        return ScatterAdd(self.shape)(*map(one_below_another, columns))

    def added_to(self, rest: Tensor, *columns: Sequence[Tensor]) -> Tensor:
        return ScatterOnto()(rest, *map(one_below_another, columns))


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


def split(
    a: Operand, sizes: int | Sequence[int], axis: int | None = None, *, dim: int | None = None
) -> tuple[Tensor, ...]:
    """Cut into pieces of the given sizes, or of one size with a shorter last piece."""
    a = as_tensor(a)
    at = as_axis("split", one_axis("split", 0, axis=axis, dim=dim), a.ndim)
    n = a.shape[at]
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, n - i) for i in range(0, n or 1, sizes)] if sizes > 0 else [sizes]
    if sum(sizes) != n or min(sizes, default=0) < 0:
        raise ValueError(f"split: cannot cut an axis of length {n} into {list(sizes)}")
    return tuple(Slice(key)(a) for key in consecutive(at, sizes))


def flip(a: Operand, axes: Axes = None, *, axis: Axes = None, dims: Axes = None) -> Tensor:
    """A copy that is reversed along these axes, by default all."""
    a = as_tensor(a)
    chosen = as_axes("flip", one_axis("flip", None, axes=axes, axis=axis, dims=dims), a.ndim)
    steps = (slice(None, None, -1 if i in chosen else 1) for i in range(a.ndim))
    return Slice((*steps, ...))(a).clone()


def pad(a: Operand, widths: ArrayLike) -> Tensor:
    """Surround with zeros. `widths` has a (before, after) pair for each axis, as in numpy."""
    a = as_tensor(a)
    given = np.asarray(widths)
    fits = given.ndim <= 2 and math.prod(given.shape[:-1]) in (1, a.ndim)
    if not fits or given.shape[-1:] not in ((), (1,), (2,)) or (given < 0).any():
        raise ValueError(f"pad: {widths!r} is not a pair of widths for each axis of {a.shape}")
    sides = list(zip(np.broadcast_to(given, (a.ndim, 2)).tolist(), a.shape, strict=True))
    key = (*(slice(before, before + n) for (before, _), n in sides), ...)
    return Unslice(tuple(before + n + after for (before, after), n in sides), [key])(a)
