"""Ops that rearrange values. All but `cat` and `stack` return views where they can."""

import math
from collections.abc import Sequence
from itertools import accumulate

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.slices import Key, Slice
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
    """The same values in another shape. One size may be -1."""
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
    """A read-only view that repeats `a`, by numpy's rules."""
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
    """Axis i of the result is axis `axes[i]` of `a`."""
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
    """Drop the axes of length 1, among those named or among all."""
    a = as_tensor(a)
    chosen = as_axes("squeeze", one_axis("squeeze", None, axes=axes, axis=axis, dim=dim), a.ndim)
    return Reshape(tuple(n for i, n in enumerate(a.shape) if n != 1 or i not in chosen))(a)


def unsqueeze(a: Operand, axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Insert an axis of length 1."""
    a = as_tensor(a)
    at = as_axis("unsqueeze", one_axis("unsqueeze", None, axis=axis, dim=dim), a.ndim + 1)
    return Reshape((*a.shape[:at], 1, *a.shape[at:]))(a)


def flatten(a: Operand, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`, both included."""
    a = as_tensor(a)
    first, last = (as_axis("flatten", axis, max(a.ndim, 1)) for axis in (start_dim, end_dim))
    if first > last:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    merged = math.prod(a.shape[first : last + 1])
    return Reshape((*a.shape[:first], merged, *a.shape[last + 1 :]))(a)


def along(axis: int, part: slice | int | None) -> Key:
    """The key that takes `part` of one axis."""
    return (slice(None),) * axis + (part,)


def consecutive(axis: int, sizes: Sequence[int]) -> list[Key]:
    ends = accumulate(sizes)
    return [along(axis, slice(end - n, end)) for n, end in zip(sizes, ends, strict=True)]


class Cat(KernelOp):
    needs_only_shapes = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        shapes, axis = [a.shape for a in arrays], self.axis
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            listed = " and ".join(map(str, dict.fromkeys(shapes)))
            raise ValueError(f"cat: the shapes {listed} differ outside axis {axis}")
        sizes = [shape[axis] for shape in shapes]
        shape = (*shapes[0][:axis], sum(sizes), *shapes[0][axis + 1 :])
        out = device.empty(shape, promote(*{a.dtype for a in arrays}))
        for key, a in zip(consecutive(axis, sizes), arrays, strict=True):
            device.map("copy", out[key], a)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        keys = consecutive(self.axis, [x.shape[self.axis] for x in node.inputs])
        return [
            Slice(key)(grad) if want else None for key, want in zip(keys, needed(node), strict=True)
        ]


class Stack(Cat):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return super().compute_on(device, [a[*along(self.axis, None), ...] for a in arrays])

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return [
            Slice((*along(self.axis, i), ...))(grad) if want else None
            for i, want in enumerate(needed(node))
        ]


def one_below_another(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else Cat(0)(*tensors)


def _some_tensors(op: str, tensors: Sequence[Operand]) -> list[Tensor]:
    if not (result := as_tensors(*tensors)):
        raise ValueError(f"{op}: needs at least one tensor")
    return result


def cat(tensors: Sequence[Operand], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Join tensors along an axis that they have, by default the first. `tensor([])` fits any."""
    parts = _some_tensors("cat", tensors)
    if not (shapes := [x.shape for x in parts if x.shape != (0,)]):
        return Cat(0)(*parts)
    at = as_axis("cat", one_axis("cat", 0, axis=axis, dim=dim), len(shapes[0]))
    nothing = Reshape((*shapes[0][:at], 0, *shapes[0][at + 1 :]))
    return Cat(at)(*(nothing(x) if x.shape == (0,) else x for x in parts))


def stack(tensors: Sequence[Operand], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Join tensors of one shape along a new axis, by default the first."""
    parts = _some_tensors("stack", tensors)
    if len(shapes := dict.fromkeys(x.shape for x in parts)) > 1:
        raise ValueError(f"stack: the shapes {' and '.join(map(str, shapes))} differ")
    at = as_axis("stack", one_axis("stack", 0, axis=axis, dim=dim), parts[0].ndim + 1)
    return Stack(at)(*parts)
