"""Indexing by numpy's rules, and the ops that are indexing by another name."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from needle.arrays import as_array, as_axes, as_axis, broadcast_shapes, int64
from needle.autograd import KernelOp, Operand, Tensor, as_tensors, wrap
from needle.backend import Array, Shape
from needle.ops.shapes import Permute, Reshape, consecutive, one_axis

Key = tuple[Any, ...]


class Slice(KernelOp):
    def __init__(self, key: Key) -> None:
        self.key = key

    def compute(self, a: Array) -> Array:
        view: Array = a[self.key]
        return view

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Unslice(self.key, node.inputs[0].shape)(grad)


class Unslice(KernelOp):
    """Zeros of this shape, but for the input at `key`."""

    def __init__(self, key: Key, shape: Shape) -> None:
        self.key, self.shape = key, shape

    def compute(self, a: Array) -> Array:
        out = self.device.full(self.shape, 0, a.dtype)
        self.device.map("copy", out[self.key], a)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Slice(self.key)(grad)


class Gather(KernelOp):
    def __init__(self, indices: Sequence[Array]) -> None:
        self.indices = indices

    def compute(self, a: Array) -> Array:
        out = self.device.empty((len(self.indices[0]), *a.shape[len(self.indices) :]), a.dtype)
        self.device.gather(out, a, *self.indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return ScatterAdd(self.indices, node.inputs[0].shape)(grad)


class ScatterAdd(KernelOp):
    def __init__(self, indices: Sequence[Array], shape: Shape) -> None:
        self.indices, self.shape = indices, shape

    def compute(self, a: Array) -> Array:
        out = self.device.full(self.shape, 0, a.dtype)
        self.device.scatter("add", out, a, *self.indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Gather(self.indices)(grad)


class Selection(NamedTuple):
    """A key, taken apart: slice, bring the indexed axes to the front, gather, and put them back."""

    slices: Key
    indices: Sequence[Array] = ()
    to_front: Shape = ()
    gathered: Shape = ()
    put_back: Shape = ()


def _key_part(part: Any) -> Any:
    """None, an Ellipsis, an int, a slice of ints, an array of integers or a mask."""
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        bounds = part.start, part.stop, part.step
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    if isinstance(part, Tensor):
        array = part._read("indexing by a mask") if part.dtype == bool else part._array
    else:
        array = as_array(part)
    if array.dtype.kind == "f" and (array.size or hasattr(part, "dtype")):
        raise IndexError(f"an index must hold integers or bools, not {array.dtype}")
    return array


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def select(a: Tensor, key: Any) -> Selection:
    parts = [_key_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    if not any(part is ... for part in parts):
        parts.append(...)  # which also keeps a 0-d result an array
    if not any(isinstance(part, np.ndarray) for part in parts):
        return Selection(tuple(parts))

    advanced = [i for i, part in enumerate(parts) if isinstance(part, np.ndarray | int)]
    taken = sum(p.ndim if _is_mask(p) else p is not None and p is not ... for p in parts)
    slices: list[Any] = []
    lists: dict[int, Array] = {}  # by axis of the sliced view
    masks: dict[int, Shape] = {}
    axis = 0
    for part in parts:
        if _is_mask(part):
            slices += [slice(None)] * part.ndim or [None]
            masks[axis] = np.atleast_1d(part).shape
            lists |= enumerate(np.atleast_1d(part).nonzero(), axis)
            axis += max(part.ndim, 1)
        elif isinstance(part, np.ndarray | int):
            slices.append(slice(None))
            lists[axis] = np.asarray(part)
            axis += 1
        else:
            slices.append(part)
            axis += a.ndim - taken if part is ... else 1

    sliced = a._array[tuple(slices)].shape
    for axis, shape in masks.items():
        if (covered := sliced[axis : axis + len(shape)]) != shape:
            raise IndexError(f"a mask of shape {shape} cannot index axes of sizes {covered}")
    shape = broadcast_shapes("index", *(values.shape for values in lists.values()))
    indices = [a.device.full(shape, values, int64).reshape(-1) for values in lists.values()]
    others = [axis for axis in range(len(sliced)) if axis not in lists]
    # The chosen elements stay where their axes were if those were adjacent, and else go first.
    before = min(lists) if advanced[-1] - advanced[0] < len(advanced) else 0
    order = list(range(len(shape), len(shape) + len(others)))
    order[before:before] = range(len(shape))
    gathered = (*shape, *(sliced[axis] for axis in others))
    return Selection(tuple(slices), indices, (*lists, *others), gathered, tuple(order))


def index(a: Tensor, key: Any) -> Tensor:
    if type(key) is slice and not a.requires_grad:  # a batch: the commonest key by far
        return wrap(a._array[key], a.device)
    chosen = select(a, key)
    if not chosen.indices:
        return Slice(chosen.slices)(a)
    if any(part is not ... and part != slice(None) for part in chosen.slices):
        a = Slice(chosen.slices)(a)
    a = Gather(chosen.indices)(_permuted(a, chosen.to_front))
    return _permuted(
        a if a.shape == chosen.gathered else Reshape(chosen.gathered)(a), chosen.put_back
    )


def _permuted(a: Tensor, axes: Shape) -> Tensor:
    return a if axes == tuple(range(a.ndim)) else Permute(axes)(a)


def split(
    a: Operand, sizes: int | Sequence[int], axis: int | None = None, *, dim: int | None = None
) -> tuple[Tensor, ...]:
    """Cut into pieces of the given sizes, or of one size with a shorter last piece."""
    (a,) = as_tensors(a)
    at = as_axis("split", one_axis("split", 0, axis=axis, dim=dim), a.ndim)
    n = a.shape[at]
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, n - i) for i in range(0, n or 1, sizes)] if sizes > 0 else [sizes]
    if sum(sizes) != n or min(sizes, default=0) < 0:
        raise ValueError(f"split: cannot cut an axis of length {n} into {list(sizes)}")
    return tuple(Slice(key)(a) for key in consecutive(at, sizes))


def flip(a: Operand, axes: Any = None, *, axis: Any = None, dims: Any = None) -> Tensor:
    """Reverse along these axes, by default all."""
    (a,) = as_tensors(a)
    chosen = as_axes("flip", one_axis("flip", None, axes=axes, axis=axis, dims=dims), a.ndim)
    return Slice((*(slice(None, None, -1 if i in chosen else 1) for i in range(a.ndim)), ...))(a)


def pad(a: Operand, widths: Any) -> Tensor:
    """Surround with zeros. `widths` has a (before, after) pair for each axis, as in numpy."""
    (a,) = as_tensors(a)
    given = np.asarray(widths)
    fits = given.ndim <= 2 and math.prod(given.shape[:-1]) in (1, a.ndim)
    if not fits or given.shape[-1:] not in ((), (1,), (2,)) or (given < 0).any():
        raise ValueError(f"pad: {widths} is not a pair of widths for each axis of {a.shape}")
    sides = list(zip(np.broadcast_to(given, (a.ndim, 2)).tolist(), a.shape, strict=True))
    key = (*(slice(before, before + n) for (before, _), n in sides), ...)
    return Unslice(key, tuple(before + n + after for (before, after), n in sides))(a)
