"""A jitted function's cache entries, their audit, and the history of its cache misses."""

import inspect
import math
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
from needle.autograd.precision import precision
from needle.backend import Array, Device
from needle.backend.steps import Call, Ref
from needle.backend_cpu import native
from needle.fusion.ir import written
from needle.tracing.differentiable import Replayed
from needle.tracing.guards import trust
from needle.tracing.guards.builder import ALL, ATTRIBUTES, CLASS, TENSOR_FIELDS, GuardBuilder
from needle.tracing.record import SILENT, NewGrad, Recording, grad_status, tensor_of
from needle.tracing.replay import BAILOUT, Replay
from needle.tracing.signature import Arguments
from needle.utils import trees


class Preconditions(NamedTuple):
    """What a call must satisfy to take the fast path, which skips the signature and the lookup.

    `native.check_preconditions` checks these, and the program checks the arguments' layouts.
    """

    are_arrays: tuple[bool, ...]  # for each argument; none may be given twice
    kind: type[Tensor]  # of those that are not
    fields: dict[str, Any]  # all that those may have, with their values, or ... for any value
    captured: set[Tensor]  # which they must not be
    guards: tuple[Any, ...]


FastPath = tuple[Preconditions, Callable[..., Any]]  # which takes the arguments and their arrays


def _is_user_object(value: Any) -> bool:
    """A function, or an object such as a model. A replay needs tensors, and so must hold them."""
    kind = type(value)
    if kind is FunctionType:
        return True
    is_instance = not (trust.is_immutable(kind) or issubclass(kind, Tensor | type))
    return is_instance and bool(kind.__weakrefoffset__)


class CacheEntry:
    """A recording and its guards. It gets a `replay` once a second recording has confirmed it."""

    def __init__(
        self,
        recording: Recording,
        node: Replayed | None,
        builder: GuardBuilder,
        call: Arguments,
        device: Device,
    ) -> None:
        self.recording, self.node = recording, node
        self.device = device  # where array arguments go
        self.replay: Replay | None = None
        self.captured = set(builder.tensors.values())
        self._captured_ids = {id(x) for tensor in self.captured for x in (tensor, tensor._array)}
        self._aliases = self._aliases_among(call.tensors)

        guards = [*builder.guards.values(), *recording.constants.guards()]
        self._sources = [*builder.sources.values()]
        # The signature has only their ids, which another object may come to have.
        unguarded = (x for x in call.others if (id(x), CLASS) not in builder.guards)
        guards += [native.make_guard(x, CLASS) for x in unguarded]
        for tensor in self.captured:
            # Moving a module to another device replaces its arrays too.
            by_array = recording.fallback_reason is None and not recording.replaces_array_of(tensor)
            guards.append(native.make_guard(tensor, "_array" if by_array else "device"))
            if tensor.requires_grad and recording.ran_rules:
                guards.append(native.make_guard(tensor, "_hooks"))
        self.guards = tuple(guards)
        self._preconditions: Preconditions | None = None
        changes = {x.owner: x.value for x in recording.side_effects if x.field == "_grad_state"}
        self._with_grads = {*recording.grads, *changes}
        self._accumulates = NewGrad in map(type, changes.values())

    def weaken_references(self, on_death: Callable[[Any], None]) -> None:
        """Let the program free the models and other objects that are guarded."""
        found = {id(x): x for guard in self.guards for x in guard if _is_user_object(x)}
        weak = {key: weakref.ref(x, on_death) for key, x in found.items()}
        self.guards = tuple(tuple(weak.get(id(x), x) for x in row) for row in self.guards)

    def failed_guard(self) -> str | None:
        """The source of a guard that fails, if any does."""
        pairs = zip(self._sources, self.guards, strict=False)
        return next((name for name, guard in pairs if not native.check_guards((guard,))), None)

    def _aliases_among(self, tensors: Sequence[Any]) -> list[int]:
        """The arguments that the function also reads from elsewhere, and so cannot tell apart."""
        arrays = (x._array if isinstance(x, Tensor) else None for x in tensors)
        return [id(x) if id(a) in self._captured_ids or id(x) in self._captured_ids else 0
                for x, a in zip(tensors, arrays, strict=True)]  # fmt: skip

    def matches(self, tensors: Sequence[Any]) -> bool:
        if not native.check_guards(self.guards):
            return False
        if self.recording.fallback_reason is not None:
            return True
        return self._aliases_among(tensors) == self._aliases and self._gradients_match(tensors)

    def _gradients_match(self, tensors: Sequence[Any]) -> bool:
        last_step = grad_state.history.last_step
        for owner, (pending_only, status) in self.recording.grads.items():
            x = tensor_of(owner, tensors)
            state = x._grad_state if isinstance(x, Tensor) else grad_state.EMPTY
            if grad_status(state, pending_only, last_step) != status:
                return False
        return True

    def is_invalidated(self) -> bool:
        """After a call that it matched: whether untraced Python code has changed guarded state."""
        return not native.check_guards(self.guards)

    def run(self, tensors: Sequence[Any], arrays: tuple[Array, ...] | None = None) -> Any:
        """The fast path passes the tensors' `arrays`."""
        if self.replay is None:
            return BAILOUT
        if self._accumulates:
            with grad_state.lock:  # another thread may have added to a gradient since `matches`
                result = self.replay.run(tensors) if self._gradients_match(tensors) else BAILOUT
        else:
            result = self.replay.run(tensors, arrays)
        if self.recording.constants.ops and self.is_invalidated():
            self.replay, self.recording.fallback_reason = None, SILENT
            raise RuntimeError(
                "jit: in a replay, an op's `compute` stored something that the rest of the call "
                "did not see; have its gradient use `node`"
            )
        if self.node is None or result is BAILOUT:
            return result
        return self.node.attach(result[0], result[1], tensors)

    def fast_path(self, call: Arguments) -> FastPath | None:
        """After a replay: the fast path for later calls that are like this one, if there is one."""
        is_flat = not (call.kwargs or call.containers) and len(call.args) == len(call.tensors)
        if not is_flat or call.repeats_an_array or any(self._aliases) or self.replay is None:
            return None
        if not all(x is given for x, given in zip(call.tensors, call.args, strict=True)):
            return None  # a proxy, or an array that had to be converted
        conditions = self._preconditions
        is_current = conditions is not None and native.check_guards(conditions.guards)
        if not is_current and self._is_steady_state(call.tensors):
            conditions = self._preconditions = self._make_preconditions(self.replay, call.tensors)
        if conditions is None or native.check_preconditions(call.args, conditions) is None:
            return None
        needs_only_replay = self.node is None and not self.recording.constants.ops
        return conditions, self.replay.run if needs_only_replay else self.run

    def _is_steady_state(self, tensors: Sequence[Any]) -> bool:
        """Whether the replay has left no gradient, and all is as the next one needs to find it."""
        return all(
            isinstance(x, Tensor) and x._grad_state.grad is None for x in self._with_grads
        ) and self._gradients_match(tensors)

    def _make_preconditions(self, replay: Replay, tensors: Sequence[Any]) -> Preconditions:
        device = self.recording.device
        are_arrays = tuple(not isinstance(x, Tensor) for x in tensors)
        fields: dict[str, Any] = dict.fromkeys(TENSOR_FIELDS, ...)
        fields |= {"requires_grad": False, "_accumulates": True, "device": device}
        guards = self._fast_path_guards(replay)
        return Preconditions(are_arrays, Tensor, fields, self.captured, guards)

    def _fast_path_guards(self, replay: Replay) -> tuple[Any, ...]:
        """Tensors that only this step should touch are compared whole, which is the quickest.

        What is compared whole needs no guards for its parts.
        """
        fixed = self.recording.fixed
        written = {id(fixed[buffer]) for buffer in replay.written & fixed.keys()}
        whole = {x for x in self.captured if id(x._array) in written}
        covered = {(id(x), name) for x in whole for name in ("requires_grad", "_array", "_hooks")}
        places: list[tuple[Any, Any]] = [(mode, "grad"), (mode, "every_op")]
        places += [(precision, "bfloat16")]
        places += [(x, ATTRIBUTES) for x in whole]
        places += [(x, "_grad_state") for x in self._with_grads - whole]
        dicts = {id(x[0]) for x in self.guards if type(x[0]) is dict and x[1] is ALL}
        others = [
            x
            for x in self.guards
            if (id(x[0]), x[1]) not in covered and (x[1] is ALL or id(x[0]) not in dicts)
        ]
        return (*others, *starmap(native.make_guard, places))


RECORDINGS_IF_RECURRING = 4  # a first step, which may make state, a steady one, and their audits
RECURRING_STREAK = 32  # a signature recurs after this many calls in a row, or if it comes back
GROWING_STREAK = 2  # calls in a row with new and larger arguments, as a key-value cache gives


@dataclass
class SignatureStats:
    """The history of one signature."""

    last_call: int
    calls: int = 1
    recurs: bool = False
    budget: int = RECORDINGS_IF_RECURRING
    mutating: int = 0  # recordings in a row that changed Python's state

    def has_budget(self) -> bool:
        return self.recurs and self.budget > 0


class MissHistory:
    """Tells a fixed set of models or shapes, which is worth recording, from an endless stream."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.changed: dict[int | str, bool] = {}  # the arguments that last changed; True for floats
        self._last: dict[int | str, Any] = {}
        self._stats: dict[int, SignatureStats] = {}
        self._size, self._growth = math.inf, 0
        self._overflow = SignatureStats(0)  # stands for all signatures, once there are too many

    def add(self, call: Arguments, number: int) -> SignatureStats:
        """`number` counts all the function's calls."""
        now, given = call.descriptions(), dict(enumerate(call.args)) | call.kwargs
        if now != self._last:
            differing = (key for key in now if now[key] != self._last.get(key, now[key]))
            self.changed = {key: isinstance(given[key], float | np.floating) for key in differing}
            self._last = now
        size, key = sum(math.prod(x.shape) for x in call.tensors), hash(call.signature)
        self._growth = self._growth + 1 if size > self._size and key not in self._stats else 0
        self._size = size
        if len(self._stats) > self.capacity:
            return self._overflow
        stats = self._stats.setdefault(key, SignatureStats(number))
        if stats.last_call != number:
            stats.calls += 1
            stats.recurs |= number > stats.last_call + 1 or stats.calls >= RECURRING_STREAK
            stats.last_call = number
        return stats

    def is_growing(self) -> bool:
        """If so, the last call's signature is not worth recording unless it comes back."""
        return self._growth >= GROWING_STREAK

    def may_yet_recur(self, stats: SignatureStats) -> bool:
        only_floats = bool(self.changed) and all(self.changed.values())
        return not (stats is self._overflow or stats.recurs or only_floats)

    def explain(self, function: Callable[..., Any], call: Arguments) -> str | None:
        """Which argument prevented a replay, and what to do about it."""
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


def audit(new: Recording, old: Recording) -> str | None:
    """Say where two recordings differ, if they do, in case the guards have missed something."""
    for i, (ours, theirs) in enumerate(zip(new.calls, old.calls, strict=False)):
        if ours.kernel != theirs.kernel or not _same(ours.args, theirs.args):
            return f"kernel call {i} changed from {_summary(theirs)} to {_summary(ours)}"
    if len(new.calls) != len(old.calls):
        return f"it made {len(new.calls)} kernel calls, not {len(old.calls)}"
    for part in ("layouts", "inputs", "side_effects", "result"):
        if not _same(getattr(new, part), getattr(old, part)):
            return f"its {part.replace('_', ' ')} changed"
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
    if type(a) is not type(b):
        return False
    if type(a) is Ref:
        return bool(a == b)
    if isinstance(a, GradState):  # an optimizer that the call itself makes is another each time
        return len(a.consumers) == len(b.consumers)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, Tensor):
        return False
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
