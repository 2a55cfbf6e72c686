"""Ops that rearrange values: reshaping, broadcasting, slicing, joining and splitting."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.lazy import LazyGradient
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import float32, float64, int64, promote
from needle.backend.shapes import (
    Axes,
    Sizes,
    as_axes,
    as_axis,
    as_shape,
    broadcast_shapes,
    inverse,
    one_axis,
)
from needle.fusion import Composite, ElementwiseComposite, plans

MAX_INPUTS_TO_PLAN = 8  # of a concatenation; planning more would take too long to repay
MIN_SUM_IN_BLOCKS, MAX_BLOCKS = 1 << 16, 1 << 10
BLOCK_VALUES = 32  # that go into each sum of a block, at least


class Reshape(KernelOp):
    needs_only_shapes = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        try:
            return device.reshape(a, self.shape)
        except ValueError:
            raise ValueError(f"reshape: cannot reshape {a.shape} to {self.shape}") from None

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Reshape(node.inputs[0].shape)(grad)


def reshape(a: Operand, shape: Sizes) -> Tensor:
    """Give the values another shape, as a view if possible. One size may be -1, to be inferred."""
    return Reshape(as_shape(shape))(a)


class BroadcastTo(KernelOp):
    needs_only_shapes = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        if broadcast_shapes("broadcast_to", a.shape, self.shape) != self.shape:
            raise ValueError(f"broadcast_to: cannot broadcast {a.shape} to {self.shape}")
        return device.storage.broadcast(a, self.shape)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return sum_to(grad, node.inputs[0].shape)


def broadcast_to(a: Operand, shape: Sizes) -> Tensor:
    """Broadcast `a` to `shape` by numpy's rules. The result is a read-only view."""
    return BroadcastTo(as_shape(shape))(a)


def reduce_to(device: Device, op: str, a: Array, kept: Shape, shape: Shape) -> Array:
    """Reduce `a` over the axes where `kept` is 1, and give the result this shape."""
    out = device.empty(shape, a.dtype if a.dtype.kind == "f" and op != "argmax" else int64)
    if a.size >= MIN_SUM_IN_BLOCKS:
        a = in_blocks(device, op, a, kept)
    device.reduce(op, out.reshape(kept), a)
    return out


def in_blocks(device: Device, op: str, a: Array, kept: Shape) -> Array:
    """`a`, or the reductions of its blocks of rows, which can join a loop over those rows."""
    if op not in ("sum", "norm") or a.dtype != float32 or kept[0] > 1:
        return a
    in_a_row = a.size // len(a) // math.prod(kept)  # values for each result
    rows = 1 if in_a_row >= BLOCK_VALUES else BLOCK_VALUES
    if len(a) % rows or not 1 < len(a) // rows <= MAX_BLOCKS or a.strides[0] < max(a.strides):
        return a
    blocks = device.empty((len(a) // rows, *kept), float64)
    device.reduce(op, blocks, a.reshape(len(blocks), rows, *a.shape[1:]))
    return blocks[:, 0]


class SumTo(KernelOp):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        kept = (1,) * (a.ndim - len(self.shape)) + self.shape
        return reduce_to(device, "sum", a, kept, self.shape)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return BroadcastTo(node.inputs[0].shape)(grad)


def sum_to(grad: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting: sum over the axes that `shape` was stretched along."""
    return grad if grad.shape == shape else SumTo(shape)(grad)


class Permute(KernelOp):
    needs_only_shapes = True

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return a.transpose(self.axes)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Permute(inverse(self.axes))(grad)


def permute(a: Operand, axes: Axes) -> Tensor:
    """Reorder the axes: axis i of the result is axis `axes[i]` of `a`."""
    a = as_tensor(a)
    if len(order := as_axes("permute", axes, a.ndim)) != a.ndim:
        raise ValueError(f"permute: {axes} does not list every axis of the shape {a.shape}")
    return Permute(order)(a)


class Transpose(KernelOp):
    needs_only_shapes = True

    def __init__(self, axes: Shape = (-2, -1)) -> None:
        self.axes = axes

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        try:
            return a.swapaxes(*self.axes)
        except IndexError:
            raise ValueError(f"transpose: the shape {a.shape} has no axes {self.axes}") from None

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Transpose(self.axes)(grad)


def transpose(a: Operand, *pair: Axes, axes: Sequence[int] | None = None) -> Tensor:
    """Swap two axes, by default the last two: `transpose(a, i, j)` or `axes=(i, j)`."""
    if axes is None:
        axes = as_shape(*pair) if pair and pair[0] is not None else (-2, -1)
    if len(axes) != 2:
        raise ValueError(f"transpose swaps two axes, not {axes}; to reorder more, use permute")
    return Transpose(tuple(axes))(a)


def squeeze(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """Remove the axes of length 1, or only those of them that are among `axes`."""
    a = as_tensor(a)
    chosen = as_axes("squeeze", one_axis("squeeze", axes, axis, dim), a.ndim)
    return Reshape(tuple([n for i, n in enumerate(a.shape) if n != 1 or i not in chosen]))(a)


def unsqueeze(a: Operand, axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Insert an axis of length 1."""
    a = as_tensor(a)
    shape = list(a.shape)
    at = as_axis("unsqueeze", one_axis("unsqueeze", None, axis, dim), len(shape) + 1)
    shape.insert(at, 1)
    return Reshape(tuple(shape))(a)


def flatten(a: Operand, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`, both included."""
    a = as_tensor(a)
    shape = tuple(a.shape) or (1,)
    first, last = as_axis("flatten", start_dim, len(shape)), as_axis("flatten", end_dim, len(shape))
    if first > last:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return Reshape((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))(a)


def along(axis: int, part: Any) -> Key:
    """The key that takes `part` of one axis."""
    return (slice(None),) * axis + (part,)


@functools.lru_cache(maxsize=256)
def consecutive(axis: int, *sizes: int) -> list[Key]:
    ends = accumulate(sizes)
    return [along(axis, slice(end - n, end)) for n, end in zip(sizes, ends, strict=True)]


class Cat(KernelOp):
    needs_only_shapes = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        if len(arrays) > MAX_INPUTS_TO_PLAN:
            return self.join(device, arrays)
        return plans.run(self.join, device, arrays, type(self), self.axis)

    def join(self, device: Device, arrays: Arrays) -> Array:
        shapes, axis = [a.shape for a in arrays], self.axis
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in set(shapes)}) > 1:
            raise ValueError(f"cat: the shapes {_listed(shapes)} differ outside axis {axis}")
        sizes = [shape[axis] for shape in shapes]
        shape = (*shapes[0][:axis], sum(sizes), *shapes[0][axis + 1 :])
        out = device.empty_like(arrays[0], promote(*{a.dtype for a in arrays}), shape)
        for key, a in zip(consecutive(axis, *sizes), arrays, strict=True):
            device.map("copy", out[key], a)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        keys = consecutive(self.axis, *[x.size(self.axis) for x in node.inputs])
        return [
            Slice(key)(grad) if want else None for key, want in zip(keys, needed(node), strict=True)
        ]


class Stack(Cat):
    def join(self, device: Device, arrays: Arrays) -> Array:
        shapes, axis = [a.shape for a in arrays], self.axis
        if len(set(shapes)) > 1:
            raise ValueError(f"stack: the shapes {_listed(shapes)} differ")
        shape = *shapes[0][:axis], len(arrays), *shapes[0][axis:]
        first = arrays[0][(*along(axis, None), ...)]
        out = device.empty_like(first, promote(*{a.dtype for a in arrays}), shape)
        parts = out.transpose(axis, *range(axis), *range(axis + 1, out.ndim))
        for i, a in enumerate(arrays):
            device.map("copy", parts[i, ...], a)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return [
            Slice((*along(self.axis, i), ...))(grad) if want else None
            for i, want in enumerate(needed(node))
        ]


def _listed(shapes: Sequence[Shape]) -> str:
    return " and ".join(map(str, dict.fromkeys(shapes)))


def cat_rows(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else Cat(0)(*tensors)


def cat(tensors: Sequence[Operand], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Concatenate tensors along an existing axis, by default the first. `tensor([])` is skipped."""
    if not (parts := as_tensors(*tensors)):
        raise ValueError("cat: needs at least one tensor")
    if not (sized := [x for x in parts if x.ndim != 1 or len(x)]):
        return Cat(0)(*parts)
    at = as_axis("cat", one_axis("cat", None, axis, dim, 0), sized[0].ndim)
    if len(sized) == len(parts):
        return Cat(at)(*parts)
    nothing = Reshape((*sized[0].shape[:at], 0, *sized[0].shape[at + 1 :]))
    return Cat(at)(*(nothing(x) if x.shape == (0,) else x for x in parts))


def stack(tensors: Sequence[Operand], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Join tensors of one shape along a new axis, by default the first."""
    if not (parts := as_tensors(*tensors)):
        raise ValueError("stack: needs at least one tensor")
    at = as_axis("stack", one_axis("stack", None, axis, dim, 0), parts[0].ndim + 1)
    return Stack(at)(*parts)


Key = tuple[Any, ...]  # of integers, slices, None and an Ellipsis


class Slice(KernelOp):
    needs_only_shapes = True

    def __init__(self, key: Key) -> None:
        self.key = key

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return a[self.key]

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor | LazyGradient:
        return SliceGradients(node.inputs[0].shape, self.key, grad).deferred()


def _are_a_partition(keys: Sequence[Key], shape: Shape) -> bool:
    """Whether the keys take each element once, by cutting one axis."""
    parts, whole = [], slice(None)
    for key in keys:
        axis = len(key) - 1 - (key[-1:] == (...,))
        if axis < 0 or key[axis] is None or key[:axis] != (whole,) * axis:
            return False
        taken: Any = range(shape[axis])[key[axis]]
        parts.append(
            (taken, taken + 1, axis, 1)
            if type(taken) is int
            else (taken.start, taken.stop, axis, taken.step)
        )
    starts, stops, axes, steps = zip(*sorted(parts), strict=True)
    return len(set(axes)) == 1 and set(steps) == {1} and (*starts, shape[axes[0]]) == (0, *stops)


class Unslice(KernelOp):
    """Zeros of this shape, with each input added at its key."""

    needs_only_shapes = True

    def __init__(self, shape: Shape, keys: Sequence[Key]) -> None:
        self.shape, self.keys = shape, keys

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        first, *others = arrays
        out = device.empty_like(first, first.dtype, self.shape)
        if others and _are_a_partition(self.keys, self.shape):
            for key, piece in zip(self.keys, arrays, strict=True):
                device.map("copy", out[key], piece)
            return out
        device.map("copy", out, 0)
        device.map("copy", out[self.keys[0]], first)
        for key, piece in zip(self.keys[1:], others, strict=True):
            device.map("add", out[key], out[key], piece)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return [Slice(key)(grad) for key in self.keys]


class SliceGradients(LazyGradient):
    """The gradients of slices. Once they are larger than the tensor, a buffer is cheaper."""

    def __init__(self, shape: Shape, key: Key, grad: Tensor) -> None:
        super().__init__((key, grad), grad.dtype, grad.numel(), math.prod(shape))
        self.shape = shape

    def compute(self, *columns: Any) -> Tensor:
        keys, grads = columns
        return Unslice(self.shape, keys)(*grads)


class Windows(KernelOp):
    """A view of the windows along an axis. A new last axis runs within each."""

    needs_only_shapes = True

    def __init__(self, axis: int, size: int, step: int) -> None:
        self.axis, self.size, self.step = axis, size, step

    def windows(self, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
        axis, count = self.axis, (shape[self.axis] - self.size) // self.step + 1
        return (
            (*shape[:axis], count, *shape[axis + 1 :], self.size),
            (*strides[:axis], strides[axis] * self.step, *strides[axis + 1 :], strides[axis]),
        )

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return device.storage.view(a, *self.windows(a.shape, a.strides))

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        """Add up a slice for each window, or for each place within one, if those are fewer."""
        axis, size, step, count = self.axis, self.size, self.step, grad.size(self.axis)
        if count < size or not size:
            parts = [slice(i * step, i * step + size) for i in range(count)]
            grads = grad.transpose(axis, -1).unbind(-1)
        else:
            parts = [slice(i, i + count * step, step) for i in range(size)]
            grads = grad.unbind(-1)
        shape = node.inputs[0]._array.shape  # noqa: SLF001
        return Unslice(shape, [along(axis, part) for part in parts])(*grads)


def split(
    a: Operand, sizes: int | Sequence[int], axis: int | None = None, *, dim: int | None = None
) -> tuple[Tensor, ...]:
    """Split along an axis, by default the first, into pieces that keep the axis.

    `sizes` lists the pieces' lengths, or is one length for all, and then the last may be shorter.
    """
    a = as_tensor(a)
    at = as_axis("split", one_axis("split", None, axis, dim, 0), a.ndim)
    n = a.size(at)
    if type(sizes) is int or not isinstance(sizes, Sequence):
        sizes = [min(sizes, n - i) for i in range(0, n or 1, sizes)] if sizes > 0 else [sizes]
    sizes = as_shape(sizes)
    if sum(sizes) != n or min(sizes, default=0) < 0:
        raise ValueError(f"split: cannot cut an axis of length {n} into {list(sizes)}")
    return tuple([Slice(key)(a) for key in consecutive(at, *sizes)])


class Flip(ElementwiseComposite):
    needs_only_shapes = True

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def formula(self, a: Tensor) -> Tensor:
        steps = (slice(None, None, -1 if i in self.axes else 1) for i in range(a.ndim))
        return Slice((*steps, ...))(a).clone()

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return self(grad)


def flip(a: Operand, axes: Axes = None, *, axis: Axes = None, dims: Axes = None) -> Tensor:
    """Return a copy with the order of values reversed along `axes`, by default all."""
    a = as_tensor(a)
    return Flip(as_axes("flip", one_axis("flip", axes, axis, dims), a.ndim))(a)


def pad(a: Operand, widths: ArrayLike) -> Tensor:
    """Surround with zeros. `widths` has a (before, after) pair for each axis, as in numpy."""
    a = as_tensor(a)
    given = np.asarray(widths)
    fits = given.ndim <= 2 and math.prod(given.shape[:-1]) in (1, a.ndim)
    if not fits or given.shape[-1:] not in ((), (1,), (2,)) or (given < 0).any():
        raise ValueError(f"pad: {widths!r} is not a pair of widths for each axis of {a.shape}")
    sides = list(zip(np.full((a.ndim, 2), given).tolist(), a.shape, strict=True))
    key = (*[slice(before, before + n) for (before, _), n in sides], ...)
    return Unslice(tuple([before + n + after for (before, after), n in sides]), [key])(a)


def chunk(a: Operand, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Split along an axis into at most `chunks` views of equal length. The last may be shorter."""
    a = as_tensor(a)
    if chunks < 1:
        raise ValueError(f"chunk: cannot cut into {chunks} chunks")
    n = a.size(as_axis("chunk", dim, a.ndim))
    return split(a, math.ceil(n / chunks) if n else [0] * chunks, dim)


def unbind(a: Operand, dim: int = 0) -> tuple[Tensor, ...]:
    """Split into one view for each index of an axis, without that axis. This undoes `stack`."""
    a = as_tensor(a)
    whole = (slice(None),) * as_axis("unbind", dim, a.ndim)
    return tuple([Slice((*whole, i, ...))(a) for i in range(a.size(dim))])


class Repeat(Composite):
    needs_only_shapes = True

    def __init__(self, counts: Shape) -> None:
        self.counts = counts

    def formula(self, a: Tensor) -> Tensor:
        counts = self.counts
        if len(counts) < a.ndim or min(counts, default=0) < 0:
            raise ValueError(f"repeat: {counts} is not a count for each axis of {a.shape}")
        sizes = (1,) * (len(counts) - a.ndim) + a.shape
        # Each axis gets a new one before it, to broadcast along. Those of length 1 need no place.
        spaced, copied = [], []
        for count, n in zip(counts, sizes, strict=True):
            if count != 1:
                spaced.append(1)
                copied.append(count)
            if n != 1:
                spaced.append(n)
                copied.append(n)
        copies = a.reshape(spaced).broadcast_to(copied).clone()
        return copies.reshape([count * n for count, n in zip(counts, sizes, strict=True)])


def repeat(a: Tensor, *repeats: Sizes) -> Tensor:
    """Tile the tensor the given number of times along each axis, as `np.tile` does."""
    return Repeat(as_shape(*repeats))(a)


class Roll(Cat):
    """The end of an axis, followed by its start."""

    def __init__(self, axis: int, shift: int) -> None:
        self.axis, self.shift = axis, shift

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,), axis = arrays, self.axis
        cut = -self.shift % max(a.shape[axis], 1)
        parts = a[along(axis, slice(cut, None))], a[along(axis, slice(cut))]
        return super().compute_on(device, parts)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return [Roll(self.axis, -self.shift)(grad)]


def roll(a: Operand, shifts: int | Sequence[int], dims: Axes = None) -> Tensor:
    """Shift along each of `dims`, or along the flattened tensor. Values wrap around."""
    a = as_tensor(a)
    if dims is None:
        return roll(a.flatten(), shifts, 0).reshape(a.shape)
    shifts, dims = as_shape(shifts), as_shape(dims)
    if not shifts or len(shifts) != len(dims):
        raise ValueError(f"roll: needs one shift for each axis, not {shifts} for {dims}")
    for shift, dim in zip(shifts, dims, strict=True):
        a = Roll(as_axis("roll", dim, a.ndim), shift)(a)
    return a
