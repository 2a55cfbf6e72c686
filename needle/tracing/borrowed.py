"""What a replay borrows from its recording as that left it: numpy arrays, and users' ops.

That is only right if each was the same whenever the call used it.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from needle.autograd import KernelOp, TensorOp
from needle.backend import Array
from needle.tracing.guards import Guards


def _checksum(array: Array) -> bytes:
    return hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()


class Borrowed:
    def __init__(self) -> None:
        self.ops: list[tuple[TensorOp, Guards]] = []
        self._of_tensors: dict[int, Array] = {}  # the memory of tensors from outside, by its id
        self._just_used: list[tuple[Array, Array]] = []
        self._arrays: list[tuple[Array, bytes]] = []

    def using_op(self, op: Any) -> None:
        if isinstance(op, TensorOp) and not isinstance(op, KernelOp):
            object.__getstate__(op)  # as `compute` will; the first time, it adds to the class
            guards = Guards()
            guards.reflect(guards.found(op))
            guards.watch(type(op), "compute")  # a replay calls the one that it was recorded with
            self.ops.append((op, guards))

    def using_array(self, root: Array, array: Array) -> None:
        if isinstance(array, np.ndarray):
            self._just_used.append((root, array))

    def op_ended(self, of_tensors: Iterable[Array]) -> None:
        self._of_tensors.update({id(root): root for root in of_tensors})
        plain = (array for root, array in self._just_used if id(root) not in self._of_tensors)
        self._arrays += [(array, _checksum(array)) for array in plain]
        self._just_used.clear()

    def conclude(self) -> str | None:
        """At the end of the call, say why they cannot be used again, if so."""
        arrays, self._arrays, self._of_tensors = self._arrays, [], {}
        for op, guards in self.ops:
            if guards.changed():
                return f"something is stored on {type(op).__name__}; use `node` in its gradient"
        if any(_checksum(array) != before for array, before in arrays):
            return "it changes an array after computing with it; make a new one"
        return None

    def snapshots(self) -> list[tuple[Any, ...]]:
        return [x for _, guards in self.ops for x in guards.snapshots.values()]
