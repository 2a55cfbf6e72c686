"""The intermediate representation: a trace of kernel calls on views of numbered buffers."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from needle.autograd.listener import Listener
from needle.backend import Array, Device, Shape
from needle.backend.protocol import Storage
from needle.backend.shapes import broadcast_strides, inverse
from needle.backend.steps import Call, Ref, ref_to

Group = list[Call]  # calls that are fused: elementwise maps, perhaps after a matmul


def touched(calls: Iterable[Call]) -> set[int]:
    return {ref.buffer for call in calls for ref in call.refs}


def written(calls: Iterable[Call]) -> set[int]:
    return {ref.buffer for call in calls for ref in call.outputs}


class Trace(Listener):
    """Buffers are numbered in order of first use. Each is one of three kinds:

    - allocated by the calls;
    - an input, which is a different array on each run;
    - fixed: any other array, such as a weight or a constant, which every run uses as it is.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.calls: list[Call] = []
        self.layouts: list[Ref] = []
        self.fixed: dict[int, Array] = {}
        self._roots: dict[int, tuple[weakref.ref[Array], int]] = {}  # and numbers, by arrays' ids

    def add_buffer(self, root: Array) -> int:
        buffer = len(self.layouts)
        self._roots[id(root)] = weakref.ref(root), buffer
        self.layouts.append(ref_to(root, buffer))
        return buffer

    def add_call(self, kernel: str, args: Iterable[Any]) -> None:
        self.calls.append(Call(kernel, tuple(map(self.operand, args))))

    def operand(self, value: Any) -> Any:
        return value if isinstance(value, (str, int, float)) else self.ref(value)

    def find(self, array: Array, storage: Storage) -> tuple[Array, int | None]:
        """Climb to the first known array that this one is a view of, or else to its owner."""
        while True:
            known = self._roots.get(id(array))
            if known and known[0]() is array:
                return array, known[1]
            if (parent := storage.parent(array)) is None:
                return array, None
            array = parent

    def ref(self, array: Array) -> Ref:
        known = self._roots.get(id(array))
        if known and known[0]() is array:
            return self.layouts[known[1]]
        storage = self.device.storage_of(array)
        root, buffer = self.find(array, storage)
        if buffer is None:
            self.fixed[buffer := self.add_buffer(root)] = root
        if array is root:
            return self.layouts[buffer]
        offset = storage.address(array) - storage.address(root) if array.size else 0
        return ref_to(array, buffer, offset)


def size(ref: Ref) -> int:
    return math.prod(ref.shape)


def span(ref: Ref) -> tuple[int, int]:
    """The offsets of its first byte, and of the one after its last."""
    reaches = [(n - 1) * stride for n, stride in zip(ref.shape, ref.strides, strict=True)]
    below, above = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return ref.offset + below, ref.offset + above + ref.dtype.itemsize


def are_disjoint(a: Ref, b: Ref) -> bool:
    """Whether they are known to share no byte, as two blocks of rows or of columns do."""
    if a.buffer != b.buffer:
        return True
    (a_low, a_high), (b_low, b_high) = span(a), span(b)
    if a_high <= b_low or b_high <= a_low:
        return True
    if len(a.shape) != 2 or a[2:] != b[2:] or a.strides[0] <= 0:
        return False
    low, high = span(a._replace(shape=(1, a.shape[1])))
    return high - low <= (b.offset - a.offset) % a.strides[0] <= a.strides[0] - (high - low)


def memory_order(ref: Ref) -> Shape:
    """The axes, outermost first."""
    return tuple(sorted(range(len(ref.shape)), key=lambda axis: -ref.strides[axis]))


def broadcast(ref: Ref, shape: Shape) -> Ref:
    strides = broadcast_strides(ref.shape, ref.strides, shape)
    return Ref(ref.buffer, ref.offset, shape, strides, ref.dtype)


def permuted(ref: Ref, order: Shape) -> Ref:
    shape, strides = (tuple(values[axis] for axis in order) for values in (ref.shape, ref.strides))
    return Ref(ref.buffer, ref.offset, shape, strides, ref.dtype)


def reshaped(ref: Ref, shape: Shape) -> Ref:
    """Raises ValueError if that would take a copy."""
    return Ref(ref.buffer, ref.offset, shape, _strides_as(ref.shape, ref.strides, shape), ref.dtype)


@functools.lru_cache(maxsize=1024)
def _strides_as(shape: Shape, strides: Shape, target: Shape) -> Shape:
    never_read = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    return ref_to(never_read.reshape(target, copy=False), 0).strides


@functools.lru_cache(maxsize=1024)
def reshape_and_transpose(ref: Ref, target: Ref) -> tuple[Shape, Shape] | None:
    """The shape, and then the order of axes, that turn `ref` into `target`, if any do."""
    order = memory_order(target)
    in_order = permuted(target, order)
    with contextlib.suppress(ValueError):
        if reshaped(ref, in_order.shape) == in_order:
            return in_order.shape, inverse(order)
    return None
