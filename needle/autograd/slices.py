"""Slices, and their gradients.

A slice's gradient is zero outside the slice. Writing those zeros out for each of T slices would
cost T times the whole tensor, so the backward pass collects the pieces, and fills one buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from needle.autograd.op import Gradients, KernelOp
from needle.autograd.tensor import Tensor
from needle.backend import Array, Arrays, Device, Shape

Key = tuple[Any, ...]  # of integers, slices, None and an Ellipsis


class Slice(KernelOp):
    def __init__(self, key: Key) -> None:
        self.key = key

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return a[self.key]

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Pieces(node.inputs[0].shape, self.key, grad).assemble()

    def gradient_parts(self, grad: Tensor, node: Tensor) -> tuple[Pieces]:
        return (Pieces(node.inputs[0].shape, self.key, grad),)


class Unslice(KernelOp):
    """Zeros of this shape, with each input added at its key."""

    def __init__(self, shape: Shape, keys: Sequence[Key]) -> None:
        self.shape, self.keys = shape, keys

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        first, *others = arrays
        out = device.full(self.shape, 0, first.dtype)
        device.map("copy", out[self.keys[0]], first)
        for key, piece in zip(self.keys[1:], others, strict=True):
            device.map("add", out[key], out[key], piece)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return [Slice(key)(grad) for key in self.keys]


class Pieces:
    """A sum of gradients, in which those of slices have not yet been written out."""

    def __init__(self, shape: Shape, key: Key, grad: Tensor) -> None:
        self.shape, self.keys, self.grads = shape, [key], [grad]
        self.size = grad.numel()
        self.rest: Tensor | None = None  # the sum of the gradients that came whole

    def __add__(self, part: Tensor | Pieces) -> Tensor | Pieces:
        """`part` is one rule's result, and so at most one piece."""
        if isinstance(part, Tensor):
            self.rest = part if self.rest is None else self.rest + part
            return self
        if part.grads[0].dtype != self.grads[0].dtype:  # as an integer tensor's may
            return self.assemble() + part
        self.keys += part.keys
        self.grads += part.grads
        self.size += part.size
        # Slices that overlap must not pile up. By now they have paid for a whole buffer.
        return self.assemble() if self.size > math.prod(self.shape) else self

    __radd__ = __add__

    def assemble(self) -> Tensor:
        total = Unslice(self.shape, self.keys)(*self.grads)
        return total if self.rest is None else self.rest + total
