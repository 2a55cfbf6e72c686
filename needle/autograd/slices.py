"""Slices, and their gradients.

A slice's gradient is zero outside the slice. Writing those zeros out for each of T slices would
cost T times the whole tensor, so the backward pass collects the pieces, and fills one buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from needle.autograd.op import Gradients, KernelOp
from needle.autograd.postponed import Postponed
from needle.autograd.tensor import Tensor
from needle.backend import Array, Arrays, Device, Shape

Key = tuple[Any, ...]  # of integers, slices, None and an Ellipsis


class Slice(KernelOp):
    needs_only_shapes = True

    def __init__(self, key: Key) -> None:
        self.key = key

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return a[self.key]

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Pieces(node.inputs[0].shape, self.key, grad).assemble()

    def gradient_parts(self, grad: Tensor, node: Tensor) -> tuple[Pieces]:
        return (Pieces(node.inputs[0].shape, self.key, grad),)


def _are_a_split(keys: Sequence[Key], shape: Shape) -> bool:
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
        if others and _are_a_split(self.keys, self.shape):
            out = device.empty(self.shape, first.dtype)
            for key, piece in zip(self.keys, arrays, strict=True):
                device.map("copy", out[key], piece)
            return out
        out = device.full(self.shape, 0, first.dtype)
        device.map("copy", out[self.keys[0]], first)
        for key, piece in zip(self.keys[1:], others, strict=True):
            device.map("add", out[key], out[key], piece)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return [Slice(key)(grad) for key in self.keys]


class Pieces(Postponed):
    """The gradients of slices. Once they are larger than the tensor, they repay a buffer."""

    def __init__(self, shape: Shape, key: Key, grad: Tensor) -> None:
        super().__init__((key, grad), grad.dtype, grad.numel(), math.prod(shape))
        self.shape = shape

    def compute(self, *columns: Any) -> Tensor:
        keys, grads = columns
        return Unslice(self.shape, keys)(*grads)
