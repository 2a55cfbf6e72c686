"""One recording of a jitted function, with the state in which it holds."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from needle.autograd import Tensor, TensorOp, grad_state
from needle.autograd.grad_state import GradState
from needle.autograd.modes import mode
from needle.backend import Array, Device
from needle.backend.steps import Call, Ref
from needle.backend_cpu import native
from needle.fusion.ir import written
from needle.tracing.differentiable import Replayed
from needle.tracing.guards import trust
from needle.tracing.guards.builder import ATTRIBUTES, CLASS, TENSOR_FIELDS, Guards
from needle.tracing.record import QUIETLY, MadeGrad, Recording, grad_status, tensor_of
from needle.tracing.replay import DECLINED, Replay
from needle.tracing.signature import Arguments
from needle.utils import trees


class Terms(NamedTuple):
    """What `native.admit` asks of a call, for it to be replayed with no look-up and no `fits`.

    A small step could not afford those. The arguments' layouts are left for the program to check.
    """

    are_arrays: tuple[bool, ...]  # for each argument; none may be given twice
    kind: type[Tensor]  # of those that are not
    fields: dict[str, Any]  # all that those may have, with their values, or ... for any value
    known: set[Tensor]  # which they must not be
    snapshots: tuple[Any, ...]


ShortCut = tuple[Terms, Callable[..., Any]]  # the second takes the arguments, and their arrays


def _is_programs_own(value: Any) -> bool:
    """A function, or an object such as a model. A replay needs tensors, and so must hold them."""
    kind = type(value)
    if kind is FunctionType:
        return True
    is_instance = not (trust.is_immutable(kind) or issubclass(kind, Tensor | type))
    return is_instance and bool(kind.__weakrefoffset__)


class Variant:
    def __init__(
        self,
        recording: Recording,
        node: Replayed | None,
        guards: Guards,
        call: Arguments,
        device: Device,
    ) -> None:
        self.recording, self.node = recording, node
        self.device = device  # where array arguments go
        self.replay: Replay | None = None
        self.known = set(guards.tensors.values())
        self._known_ids = {id(x) for tensor in self.known for x in (tensor, tensor._array)}
        self._shared = self._shared_among(call.tensors)

        snapshots = [*guards.snapshots.values(), *recording.borrowed.snapshots()]
        self._names = [*guards.names.values()]
        # The signature has only their ids, which another object may come to have.
        unguarded = (x for x in call.others if (id(x), CLASS) not in guards.snapshots)
        snapshots += [native.snapshot(x, CLASS) for x in unguarded]
        for tensor in self.known:
            # Moving a module to another device replaces its arrays too.
            by_array = recording.refusal is None and not recording.replaces_array_of(tensor)
            snapshots.append(native.snapshot(tensor, "_array" if by_array else "device"))
        self.snapshots = tuple(snapshots)
        self._terms: Terms | None = None
        changes = {x.owner: x.value for x in recording.effects if x.field == "_grad_state"}
        self._with_grads = {*recording.grads, *changes}
        self._accumulates = MadeGrad in map(type, changes.values())

    def hold_weakly(self, on_death: Callable[[Any], None]) -> None:
        """Let the program free the models and other objects that are guarded."""
        found = {id(x): x for snapshot in self.snapshots for x in snapshot if _is_programs_own(x)}
        weak = {key: weakref.ref(x, on_death) for key, x in found.items()}
        self.snapshots = tuple(tuple(weak.get(id(x), x) for x in row) for row in self.snapshots)

    def changed(self) -> str | None:
        """The spelling of a place that no longer holds what it did."""
        pairs = zip(self._names, self.snapshots, strict=False)
        return next((name for name, snapshot in pairs if not native.unchanged((snapshot,))), None)

    def _shared_among(self, tensors: Sequence[Any]) -> list[int]:
        """The arguments that the function also reads from elsewhere, and so cannot tell apart."""
        arrays = (x._array if isinstance(x, Tensor) else None for x in tensors)
        return [id(x) if id(a) in self._known_ids or id(x) in self._known_ids else 0
                for x, a in zip(tensors, arrays, strict=True)]  # fmt: skip

    def fits(self, tensors: Sequence[Any]) -> bool:
        if not native.unchanged(self.snapshots):
            return False
        if self.recording.refusal is not None:
            return True
        return self._shared_among(tensors) == self._shared and self._gradients_fit(tensors)

    def _gradients_fit(self, tensors: Sequence[Any]) -> bool:
        last_step = grad_state.history.last_step
        for owner, (pending_only, status) in self.recording.grads.items():
            x = tensor_of(owner, tensors)
            state = x._grad_state if isinstance(x, Tensor) else grad_state.EMPTY
            if grad_status(state, pending_only, last_step) != status:
                return False
        return True

    def has_moved(self) -> bool:
        """After a call that it fitted: whether Python code that is not followed changed state."""
        return not native.unchanged(self.snapshots)

    def run(self, tensors: Sequence[Any], batches: tuple[Array, ...] | None = None) -> Any:
        """`batches` are the arrays of the tensors, if the call has met the terms."""
        if self.replay is None:
            return DECLINED
        if self._accumulates:
            with grad_state.lock:  # another thread may have added to a gradient since `fits`
                result = self.replay.run(tensors) if self._gradients_fit(tensors) else DECLINED
        else:
            result = self.replay.run(tensors, batches)
        if self.recording.borrowed.ops and self.has_moved():
            self.replay, self.recording.refusal = None, QUIETLY
            raise RuntimeError(
                "jit: in a replay, an op's `compute` stored something that the rest of the call "
                "did not see; have its gradient use `node`"
            )
        if self.node is None or result is DECLINED:
            return result
        return self.node.attach(result[0], result[1], tensors)

    def short_cut(self, call: Arguments) -> ShortCut | None:
        """After a replay: the way for the next call, should it look like this one."""
        is_flat = not (call.kwargs or call.containers) and len(call.args) == len(call.tensors)
        if not is_flat or call.repeats_an_array or any(self._shared) or self.replay is None:
            return None
        if not all(x is given for x, given in zip(call.tensors, call.args, strict=True)):
            return None  # a proxy, or an array that had to be converted
        is_current = self._terms is not None and native.unchanged(self._terms.snapshots)
        if not is_current and self._is_ready_again(call.tensors):
            self._terms = self._make_terms(self.replay, call.tensors)
        if self._terms is None or native.admit(call.args, self._terms) is None:
            return None
        needs_only_replay = self.node is None and not self.recording.borrowed.ops
        return self._terms, self.replay.run if needs_only_replay else self.run

    def _is_ready_again(self, tensors: Sequence[Any]) -> bool:
        """Whether the replay has left no gradient, and all is as the next one needs to find it."""
        return all(
            isinstance(x, Tensor) and x._grad_state.grad is None for x in self._with_grads
        ) and self._gradients_fit(tensors)

    def _make_terms(self, replay: Replay, tensors: Sequence[Any]) -> Terms:
        device = self.recording.device
        are_arrays = tuple(not isinstance(x, Tensor) for x in tensors)
        fields: dict[str, Any] = dict.fromkeys(TENSOR_FIELDS, ...)
        fields |= {"requires_grad": False, "_accumulates": True, "device": device}
        snapshots = self._steady_snapshots(replay)
        return Terms(are_arrays, Tensor, fields, self.known, snapshots)

    def _steady_snapshots(self, replay: Replay) -> tuple[Any, ...]:
        """Tensors that only this step should touch are compared whole, which is the quickest."""
        fixed = self.recording.fixed
        written = {id(fixed[buffer]) for buffer in replay.written & fixed.keys()}
        whole = {x for x in self.known if id(x._array) in written}
        covered = {(id(x), name) for x in whole for name in ("requires_grad", "_array")}
        places: list[tuple[Any, Any]] = [(mode, "grad"), (mode, "every_op")]
        places += [(x, ATTRIBUTES) for x in whole]
        places += [(x, "_grad_state") for x in self._with_grads - whole]
        others = [x for x in self.snapshots if (id(x[0]), x[1]) not in covered]
        return (*others, *starmap(native.snapshot, places))


RECORDINGS_IF_RECURRING = 4  # a first step, which may make state, a steady one, and their audits
CALLS_TO_COUNT_AS_RECURRING = 32  # in a row. One return after other calls counts as well.


@dataclass
class Sighting:
    """The history of one signature."""

    last_call: int
    calls: int = 1
    recurs: bool = False
    credit: int = RECORDINGS_IF_RECURRING
    unsettled: int = 0  # recordings in a row that changed Python's state

    def has_credit(self) -> bool:
        return self.recurs and self.credit > 0


class Misses:
    """Tells a fixed set of models or shapes, which repay their recordings, from ever new ones."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.changed: dict[int | str, bool] = {}  # the arguments that last changed; True for floats
        self._last: dict[int | str, Any] = {}
        self._sightings: dict[int, Sighting] = {}
        self._stranger = Sighting(0)  # stands for all signatures, once there are too many

    def note(self, call: Arguments, number: int) -> Sighting:
        """`number` counts all the function's calls."""
        now, given = call.descriptions(), dict(enumerate(call.args)) | call.kwargs
        if now != self._last:
            differing = (key for key in now if now[key] != self._last.get(key, now[key]))
            self.changed = {key: isinstance(given[key], float | np.floating) for key in differing}
            self._last = now
        if len(self._sightings) > self.capacity:
            return self._stranger
        seen = self._sightings.setdefault(hash(call.signature), Sighting(number))
        if seen.last_call != number:
            seen.calls += 1
            seen.recurs |= number > seen.last_call + 1 or seen.calls >= CALLS_TO_COUNT_AS_RECURRING
            seen.last_call = number
        return seen

    def may_yet_recur(self, seen: Sighting) -> bool:
        only_floats = bool(self.changed) and all(self.changed.values())
        return not (seen is self._stranger or seen.recurs or only_floats)

    def explain(self, function: Callable[..., Any], call: Arguments) -> str | None:
        """Which argument stood in the way of a replay, and what to do about it."""
        if not self.changed:
            return None
        key = max(self.changed, key=self.changed.__getitem__)
        name = _parameter(function, key)
        leaves = trees.leaves(call.args[key] if isinstance(key, int) else call.kwargs[key])
        if any(isinstance(x, int | float | np.number) for x in leaves):
            return f"its argument {name} keeps changing; pass a number that changes as a tensor"
        if any(isinstance(x, Tensor | np.ndarray) for x in leaves):
            return f"the shapes of its argument {name} keep changing; pad it to a few shapes"
        return f"its argument {name} keeps changing; pass the same object, or only its tensors"


def _parameter(function: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, str):
        return f"`{key}`"
    try:
        parameter = list(inspect.signature(function).parameters.values())[key]
    except (IndexError, ValueError):  # it is among *args, or the function is written in C
        return f"at position {key}"
    is_named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return f"`{parameter.name}`" if is_named else f"at position {key}"


def difference(new: Recording, old: Recording) -> str | None:
    """Say where two recordings of one function part ways, if they do."""
    for i, (ours, theirs) in enumerate(zip(new.calls, old.calls, strict=False)):
        if not _same(ours, theirs):
            return f"kernel call {i} changed from {_summary(theirs)} to {_summary(ours)}"
    if len(new.calls) != len(old.calls):
        return f"it made {len(new.calls)} kernel calls, not {len(old.calls)}"
    for part in ("layouts", "inputs", "effects", "result"):
        if not _same(getattr(new, part), getattr(old, part)):
            return f"its {part} changed"
    changed = written(new.calls)
    for buffer, array in new.fixed.items():
        before = old.fixed.get(buffer)
        if array is before:
            continue
        if (
            before is None
            or buffer in changed
            or not _same(*map(new.device.download, (array, before)))
        ):
            return f"it used another array of shape {array.shape}"
    return None


def _summary(call: Call) -> str:
    shown = (
        x.shape if isinstance(x, Ref) else x for x in call.args if isinstance(x, Ref | float | int)
    )
    return f"{call.name}({', '.join(map(str, shown))})"


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, Tensor):
        return False
    if isinstance(a, GradState):  # an optimizer that the call itself makes is another each time
        return len(a.consumers) == len(b.consumers)
    if type(a) is Ref:
        return bool(a == b)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict):
        return _same(list(a.items()), list(b.items()))
    if isinstance(a, float):
        return a.hex() == b.hex()
    if isinstance(a, np.ndarray | np.generic):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    if isinstance(a, partial):
        return _same((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    if isinstance(a, MethodType):
        return _same((a.__func__, a.__self__), (b.__func__, b.__self__))
    if isinstance(a, TensorOp):
        return _same(vars(a), vars(b))
    if isinstance(a, FunctionType):
        cells = ([cell.cell_contents for cell in f.__closure__ or ()] for f in (a, b))
        return a.__code__ is b.__code__ and _same(*cells)
    return bool(a == b)
