"""Kernel calls, written down on numbered buffers."""

import weakref
from collections.abc import Iterable
from typing import Any

from needle.autograd.listener import Listener
from needle.backend import Array, Device
from needle.backend.protocol import Storage
from needle.backend.steps import Call, Ref, ref_to

Group = list[Call]  # calls that run as one: a chain of maps, perhaps after a matmul


def touched(calls: Iterable[Call]) -> set[int]:
    return {ref.buffer for call in calls for ref in call.refs}


def written(calls: Iterable[Call]) -> set[int]:
    return {ref.buffer for call in calls for ref in call.outputs}


class Trace(Listener):
    """Buffers are numbered as they are first met. Each is one of three kinds:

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
        self._roots[id(root)] = weakref.ref(root), len(self.layouts)
        self.layouts.append(ref_to(root, len(self.layouts)))
        return len(self.layouts) - 1

    def add_call(self, kernel: str, args: Iterable[Any]) -> None:
        self.calls.append(Call(kernel, tuple(map(self.operand, args))))

    def operand(self, value: Any) -> Any:
        return value if isinstance(value, str | int | float) else self.ref(value)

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
        storage = self.device.storage_of(array)
        root, buffer = self.find(array, storage)
        if buffer is None:
            self.fixed[buffer := self.add_buffer(root)] = root
        if array is root:
            return self.layouts[buffer]
        offset = storage.address(array) - storage.address(root) if array.size else 0
        return ref_to(array, buffer, offset)
