"""`jit`: decides, for each call, whether to record, audit, replay or run eagerly."""

import functools
import gc
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from itertools import takewhile
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from needle.autograd import Tensor
from needle.autograd.grad_state import GradState
from needle.autograd.interop import unwrapped
from needle.autograd.modes import mode
from needle.autograd.precision import precision
from needle.backend import Device, devices
from needle.backend_cpu import native
from needle.fusion.ir import size
from needle.numpy_adapter.results import returned
from needle.tracing import cache
from needle.tracing.cache import CacheEntry, FastPath, MissHistory, SignatureStats
from needle.tracing.differentiable import Replayed, is_differentiable
from needle.tracing.guards import trust
from needle.tracing.guards.builder import GuardBuilder
from needle.tracing.guards.tracer import LineTracer, why_tracing_is_unavailable
from needle.tracing.record import SILENT, Recording
from needle.tracing.replay import BAILOUT, Replay, without_graph
from needle.tracing.signature import Arguments, Signature, added_attributes, infer_device
from needle.utils import trees

MAX_RECORDINGS = 128
MAX_PER_SIGNATURE = 8  # each call may check them all

# A recording can cost 60 eager calls, so a function has a budget of them. It starts with a few, and
# gains a little for each call: enough to try again now and then, at a cost of a few percent. A
# replay adds much more, since it saves time. A signature that recurs has a budget of its own, as
# long as all the signatures so far would fit in the cache.
INITIAL_BUDGET, BUDGET_PER_CALL, BUDGET_PER_REPLAY = 20, 1 / 2000, 1 / 64
MISSES_TO_WARN, MAX_MISSES = 8, 32  # cache misses in a row, after which it warns, and backs off
MIN_BACKOFF, MAX_BACKOFF = 200, 4000  # calls
MAX_MUTATING_RECORDINGS = 3  # in a row that change Python's state, after which it backs off too

# Checking this many guarded values costs about as much as an eager call spends on one kernel.
VALUES_PER_KERNEL, VALUES_PER_CALL = 200, 2000

_IN_A_TRANSFORM = "a transform must see each op; put jit outside it, as in jit(grad(f))"
_PASS_THROUGH_TYPES = {Tensor, int, float, bool, str, type(None)}

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)


class Jitted(Generic[P, R]):
    """A function under `jit`. `counts` says how many calls were recorded, replayed and so on."""

    _jitted = True
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[P, R]) -> None:
        self.counts = dict.fromkeys(("recorded", "audited", "replayed", "eager"), 0)
        self._cache: dict[Signature, list[CacheEntry]] = {}
        self._fast_path: FastPath | None = None
        self._history = MissHistory(MAX_RECORDINGS)
        self._misses = self._backoff_until = self._spent = 0
        self._warned: set[str | None] = set()
        functools.update_wrapper(self, function, updated=())

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Jitted[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if (
            name not in own
            and "__wrapped__" in own
            and name[0] != "_"
            and hasattr(self.__wrapped__, name)
        ):
            raise AttributeError(f"jit: set {name} on the model or function itself, not on its jit")
        own[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.__wrapped__,)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {how}" for how, count in self.counts.items())
        return f"<jit of {self._name()}: {counts}>"

    def _name(self) -> str:
        name: str = getattr(self, "__qualname__", type(self.__wrapped__).__name__)
        return name.rpartition("<locals>.")[2]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # A training loop passes batches like the last, and a small step cannot afford a lookup.
        if (fast_path := self._fast_path) is not None and not kwargs:
            preconditions, replay = fast_path
            arrays = native.check_preconditions(args, preconditions)
            if arrays is not None and (result := replay(args, arrays)) is not BAILOUT:
                self.counts["replayed"] += 1
                return result
        if self.counts["eager"] < self._backoff_until or mode.every_op:
            if mode.variables is not None and _IN_A_TRANSFORM not in self._warned:
                self._warn_of_transform(Arguments(args, kwargs))
            if not kwargs and _PASS_THROUGH_TYPES.issuperset(map(type, args)):
                self.counts["eager"] += 1
                return self.__wrapped__(*args)
            return self._run_eagerly(Arguments(args, kwargs))
        return self._dispatch(Arguments(args, kwargs))

    def _dispatch(self, call: Arguments) -> Any:
        signature = mode.grad, precision.bfloat16, call.signature
        entry = next((x for x in self._cache.get(signature, ()) if x.matches(call.tensors)), None)
        if entry and entry.replay and (result := entry.run(call.tensors)) is not BAILOUT:
            self.counts["replayed"] += 1
            self._misses, self._fast_path = 0, entry.fast_path(call)
            return result
        stats = self._history.add(call, sum(self.counts.values()))
        is_final = entry and (entry.replay or entry.recording.fallback_reason is not None)
        if not is_final and self._can_afford_to_record(stats):
            return returned(_without_gc(self._record, call, signature, entry, stats))
        self._fast_path = None
        self._misses += bool(is_final) or not self._history.may_yet_recur(stats)
        if entry is None and self._misses in (MISSES_TO_WARN, MAX_MISSES):
            self._warn(self._what_keeps_changing(call, signature))
        if self._misses >= MAX_MISSES:
            self._back_off()
        return self._run_eagerly(call, entry.device if entry else None)

    def _what_keeps_changing(self, call: Arguments, signature: Signature) -> str:
        for entry in self._cache.get(signature, ()):
            if name := entry.failed_guard():
                return f"`{name}` keeps changing; keep what changes in a tensor, and write to that"
        return self._history.explain(self.__wrapped__, call) or "its arguments keep changing"

    def _back_off(self) -> None:
        """Skip the cache for a while: the more calls have run eagerly, the longer."""
        eager = self.counts["eager"]
        self._misses, self._backoff_until = 0, eager + min(MIN_BACKOFF + eager // 2, MAX_BACKOFF)

    def _can_afford_to_record(self, stats: SignatureStats) -> bool:
        counts = self.counts
        earned = counts["eager"] * BUDGET_PER_CALL + counts["replayed"] * BUDGET_PER_REPLAY
        is_affordable = self._spent < INITIAL_BUDGET + earned and not self._history.is_growing()
        return is_affordable or stats.has_budget()

    def _device_for(self, call: Arguments) -> Device:
        """Where array arguments go: beside the tensor arguments, or else the nearest tensor."""
        for x in call.tensors:
            if isinstance(x, Tensor):
                return x.device
        return infer_device([self.__wrapped__, *call.others]) or devices.device()

    def _run_eagerly(self, call: Arguments, device: Device | None = None) -> Any:
        self.counts["eager"] += 1
        if all(isinstance(x, Tensor) for x in call.tensors):
            return returned(self.__wrapped__(*call.args, **call.kwargs))
        device = device or self._device_for(call)
        return call.run(self.__wrapped__, call.as_tensors(device), device)

    def _record(
        self,
        call: Arguments,
        signature: Signature,
        earlier: CacheEntry | None,
        stats: SignatureStats,
    ) -> Any:
        device = earlier.device if earlier else self._device_for(call)
        if device.plan is None:
            return self._run_eagerly(call, device)
        if reason := why_tracing_is_unavailable():
            self._warn(reason, is_lasting=False)
            return self._run_eagerly(call, device)
        tensors = call.guard_containers().as_tensors(device)
        tracer = LineTracer(lambda: recording.in_callback)
        recording: Recording = Recording(device, tensors, tracer.builder)
        for kind in {Tensor, *map(type, tensors)}:
            tracer.builder.guard_tensor_class(kind)
        function = functools.partial(call.run, self.__wrapped__, tensors, device)
        result = recording.run(lambda: tracer.run(function, [self.__wrapped__, *call.others]))

        changed = tracer.builder.failed_guard() or (
            "an argument" if call.containers_changed() else None
        )
        node = None if changed else _finish_recording(recording, tracer.builder, call, result)
        if earlier and not changed and recording.constants.ops and earlier.is_invalidated():
            recording.fall_back("an op's `compute` changes state that the function reads")
        is_usable = not changed and recording.fallback_reason is None
        if earlier and is_usable and (difference := cache.audit(recording, earlier.recording)):
            recording.fall_back(f"it ran again on the same state, and {difference}")
        entry = CacheEntry(recording, node, tracer.builder, call, device)
        recording.release()
        self.counts["audited" if earlier else "recorded"] += 1
        if stats.has_budget():
            stats.budget -= 1
        else:
            self._spent += 1

        stats.mutating = stats.mutating + 1 if changed else 0
        if stats.mutating >= MAX_MUTATING_RECORDINGS:
            self._back_off()
            self._warn(
                recording.fallback_reason
                or f"it changes `{changed}` on every call; do that outside it"
            )
        if changed:
            return result
        if recording.fallback_reason is None and earlier:
            entry.replay = Replay(recording, entry.captured)
        self._insert(signature, entry, earlier)
        if recording.fallback_reason is not None:
            self._warn(recording.fallback_reason)
            return result
        return _as_replayed(recording, result)

    def _warn(self, reason: str, is_lasting: bool = True) -> None:
        """Warn once of the function's own faults, and once of each circumstance of a call."""
        topic = None if is_lasting else reason
        if reason is not SILENT and topic not in self._warned:
            self._warned.add(topic)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            ours = list(
                takewhile(lambda x: trust.origin_of_code(x.f_code) in trust.FIRST_PARTY, frames)
            )
            message = f"jit: {self._name()} runs eagerly, since {reason}"
            warnings.warn(message, stacklevel=len(ours) + 1)

    def _warn_of_transform(self, call: Arguments) -> None:
        if not mode.recorded and self._device_for(call).plan is not None:
            self._warn(_IN_A_TRANSFORM, is_lasting=False)

    def _insert(self, signature: Signature, entry: CacheEntry, replaced: CacheEntry | None) -> None:
        """The signatures are in order of their last recording, and the oldest go first."""
        entry.weaken_references(functools.partial(_evict, weakref.ref(self), signature, id(entry)))
        entries = self._cache.copy()
        others = [x for x in entries.pop(signature, ()) if x is not replaced]
        entries[signature] = [entry, *others][:MAX_PER_SIGNATURE]
        while sum(map(len, entries.values())) > MAX_RECORDINGS:
            del entries[next(iter(entries))]
        self._cache = entries


def _evict(owner: "weakref.ref[Jitted[..., Any]]", signature: Signature, key: int, _: Any) -> None:
    """Drop an entry that can never match again, and with it the weights that it holds."""
    if (jitted := owner()) is not None:
        entries = jitted._cache.copy()
        entries[signature] = [x for x in entries.get(signature, ()) if id(x) != key]
        jitted._cache = {signature: kept for signature, kept in entries.items() if kept}
        jitted._fast_path = None


def _without_gc(function: Callable[..., Any], *args: Any) -> Any:
    """A collection would run others' code under the tracer, and scan a long trace over and over."""
    collects = gc.isenabled()
    try:
        gc.disable()
        return function(*args)
    finally:
        if collects:
            gc.enable()


def _finish_recording(
    recording: Recording, builder: GuardBuilder, call: Arguments, result: Any
) -> Replayed | None:
    """Record the result and side effects, or fall back. Return the result's node, if it has one."""
    if builder.fallback_reason:
        recording.fall_back(
            f"{builder.fallback_reason}; use it outside, and pass in what the function needs"
        )
    for x in call.tensors:
        if isinstance(x, Tensor) and any(map(builder.may_have_read, added_attributes(x))):
            recording.fall_back(
                "it may read an attribute that was set on an argument; pass that in"
            )
    if reason := recording.constants.validate():
        recording.fall_back(reason)
    if any(map(recording.writes_to, builder.arrays)):
        recording.fall_back("it reads an array that it also changes as a tensor; read the tensor")
    recording.check_mirrors(trees.leaves(result))
    excess = builder.size - VALUES_PER_CALL - VALUES_PER_KERNEL * len(recording.calls)
    if excess > 0 and excess > sum(size(ref) for x in recording.calls for ref in x.refs) / 16:
        recording.fall_back(
            f"it may read all of `{builder.largest[1]}`; pass that as an argument if it is an "
            "array, or else pass in the part that it needs"
        )
    for x in trees.branches(result):
        is_plain = type(x) in (list, tuple, dict) or hasattr(x, "_make")
        if not is_plain or id(x) in builder.external or id(x) in call.containers:
            recording.fall_back(
                "it returns a container that a replay cannot make; return a new list"
            )
    if recording.fallback_reason is not None:
        return None

    leaves, node = unwrapped(trees.leaves(result)), None
    recording.result = trees.map_leaves(recording.describe, result)
    if not recording.ran_backward and any(is_differentiable(recording, x) for x in leaves):
        node = Replayed(recording, leaves)
        recording.result = recording.result, node.kept
    recording.record_side_effects()
    return node


def _as_replayed(recording: Recording, result: Any) -> Any:
    """Drop what a replay would not have kept, so that every call behaves alike."""
    for owner, _, value in recording.side_effects:
        if isinstance(value, GradState) and isinstance(owner, Tensor):
            owner._grad_state = value
    if not recording.ran_backward:
        return result

    def without_own_graph(x: Any) -> Any:
        return without_graph(x) if is_differentiable(recording, x) and x.op else x

    return trees.map_leaves(without_own_graph, result)


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """Speed up a function by recording its kernel calls and replaying them, with identical results.

    The function may run a forward pass, `backward()` and `optimizer.step()`, and its result can be
    differentiated. numpy arrays behave as usual inside it. A recording is replayed only while
    everything that the function read is unchanged. Where that cannot be checked, the function runs
    eagerly, as ordinary Python, and warns once. See docs/jit.md.

    >>> double = jit(lambda x: x * 2)
    >>> [double(Tensor(i, requires_grad=False)).item() for i in range(4)]
    [0, 2, 4, 6]
    >>> double.counts["replayed"]
    2
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not a {type(function).__name__}")
    return Jitted(function)
