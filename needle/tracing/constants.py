"""What a replay reuses from its recording, and the checks that it may."""

import gc
import hashlib
import operator
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from needle.autograd import KernelOp, Tensor, TensorOp
from needle.backend import Array
from needle.tracing.guards import trust
from needle.tracing.guards.builder import GuardBuilder

_LOCAL = "a local variable"


def _checksum(array: Array) -> bytes:
    return hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()


def _contents(x: Any) -> list[Any]:
    """The objects that `x` holds. A function's globals are external, and so are left out."""
    if isinstance(x, FunctionType):
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)]
    if isinstance(x, type):
        is_trusted = trust.is_immutable(x) or trust.origin_of_class(x) in trust.TRUSTED
        return [] if is_trusted else [*vars(x).values(), *x.__bases__]
    if isinstance(x, Tensor | ModuleType):
        return []
    getattr(x, "__dict__", None)  # which Python makes on first use, and lists from then on
    return gc.get_referents(x)


def _has_changed(x: Any, before: list[Any]) -> bool:
    now = _contents(x)
    hides_state = isinstance(x, Iterator | Tensor)  # a replay makes other tensors
    return hides_state or len(now) != len(before) or not all(map(operator.is_, now, before))


class CapturedConstants:
    """The numpy arrays and user-defined ops that a replay reuses as the recording left them.

    That is only right if each was the same whenever the call used it. A replay runs an op's
    `compute` but not the function around it, so the same goes for all that `compute` can read.
    """

    def __init__(self, external: GuardBuilder) -> None:
        self.ops: list[tuple[TensorOp, GuardBuilder]] = []
        self._external: GuardBuilder | None = external  # the call's own guards
        self._changed: str | None = None  # what an op found changed
        self._local: dict[int, tuple[Any, list[Any]]] = {}  # what the call made, and ops can reach
        self._of_tensors: dict[int, Array] = {}  # the memory of external tensors, by its id
        self.just_used: list[tuple[Array, Array]] = []
        self._arrays: list[tuple[Array, bytes]] = []

    def capture_op(self, op: Any) -> None:
        if isinstance(op, TensorOp) and not isinstance(op, KernelOp) and self._external:
            object.__getstate__(op)  # as `compute` will; the first time, it adds to the class
            builder = GuardBuilder()
            builder.reflect(builder.track(op))
            builder.guard(type(op), "compute")  # a replay calls the one that it was recorded with
            self.ops.append((op, builder))
            if source := self._external.failed_guard():
                self._changed = f"`{source}`"
            self._capture_local_state(op, self._external)

    def _capture_local_state(self, op: TensorOp, guards: GuardBuilder) -> None:
        unvisited, seen = [op], set()
        while unvisited:
            x = unvisited.pop()
            if id(x) in seen or id(x) in guards.external:
                continue
            seen.add(id(x))
            if isinstance(x, np.ndarray):
                self._arrays.append((x, _checksum(x)))
            elif _has_changed(*self._local.setdefault(id(x), (x, contents := _contents(x)))):
                self._changed = self._changed or _LOCAL
            else:
                unvisited += contents

    def capture_array(self, root: Array, array: Array) -> None:
        if isinstance(array, np.ndarray):
            self.just_used.append((root, array))

    def note_tensor(self, root: Array) -> None:
        """This memory is an external tensor's, whose changes a replay follows."""
        self._of_tensors[id(root)] = root

    def after_op(self) -> None:
        plain = (array for root, array in self.just_used if id(root) not in self._of_tensors)
        self._arrays += [(array, _checksum(array)) for array in plain]
        self.just_used.clear()

    def validate(self) -> str | None:
        """At the end of the call, say why they cannot be used again, if so."""
        for op, builder in self.ops:
            if builder.failed_guard():
                return f"something is stored on {type(op).__name__}; use `node` in its gradient"
        if any(_checksum(array) != before for array, before in self._arrays):
            return "it changes an array after computing with it; make a new one"
        if self._changed or any(_has_changed(*pair) for pair in self._local.values()):
            changed = self._changed or _LOCAL
            return f"it changes {changed}, which an op's `compute` may read; pass it to the op"
        return None

    def release(self) -> None:
        """Drop what only the checks needed."""
        self._external, self._local, self._of_tensors, self._arrays = None, {}, {}, []

    def guards(self) -> list[tuple[Any, ...]]:
        return [x for _, builder in self.ops for x in builder.guards.values()]
