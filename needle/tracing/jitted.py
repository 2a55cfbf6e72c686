"""`jit`: decides, for each call, whether to record, audit, replay or simply run."""

import functools
import math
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
from needle.backend import Device, devices
from needle.backend_cpu import native
from needle.tracing import cache
from needle.tracing.cache import Misses, ShortCut, Sighting, Variant
from needle.tracing.differentiable import Replayed, is_differentiable
from needle.tracing.guards import trust
from needle.tracing.guards.builder import Guards
from needle.tracing.guards.tracer import Reads, obstacle
from needle.tracing.record import QUIETLY, Recording
from needle.tracing.replay import DECLINED, Replay, without_graph
from needle.tracing.signature import Arguments, Signature, added_attributes, device_near
from needle.utils import trees

MAX_RECORDINGS = 128
MAX_FOR_ONE_SIGNATURE = 8  # each call may check them all

# A recording can cost 60 eager calls, so a function has to earn them. It starts with credit for
# a few, and gets a little more for each call: enough to try again now and then, at a cost of a few
# percent. A replay earns much more, since it saves time. A signature that recurs has credit of its
# own, as long as all the signatures so far would fit among the recordings.
FIRST_CREDIT, CREDIT_FOR_A_CALL, CREDIT_FOR_A_REPLAY = 20, 1 / 2000, 1 / 64
MAX_MISSES = 32  # after this many calls in a row with no replay, it stops looking for a while
MIN_REST, MAX_REST = 200, 4000  # calls
MAX_UNSETTLED = 3  # recordings in a row that changed Python's state, before that counts as a habit

# Checking this many guarded values costs about as much as an eager call spends on one kernel.
VALUES_FOR_A_KERNEL, VALUES_FOR_A_CALL = 200, 2000

_IN_A_TRANSFORM = "a transform must see each op; put jit outside it, as in jit(grad(f))"
_NEED_NO_CONVERTING = {Tensor, int, float, bool, str, type(None)}

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)


class Jitted(Generic[P, R]):
    """A function under `jit`. `counts` says how many calls were recorded, replayed and so on."""

    _jitted = True
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[P, R]) -> None:
        self.counts = dict.fromkeys(("recorded", "audited", "replayed", "eager"), 0)
        self._variants: dict[Signature, list[Variant]] = {}
        self._short_cut: ShortCut | None = None
        self._history = Misses(MAX_RECORDINGS)
        self._misses = self._rest_until = self._spent = 0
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
        # A training loop passes batches like the last, and a small step cannot afford a look-up.
        if (short_cut := self._short_cut) is not None and not kwargs:
            terms, replay = short_cut
            batches = native.admit(args, terms)
            if batches is not None and (result := replay(args, batches)) is not DECLINED:
                self.counts["replayed"] += 1
                return result
        if self.counts["eager"] < self._rest_until or mode.every_op:
            if mode.variables is not None and _IN_A_TRANSFORM not in self._warned:
                self._warn_of_transform(Arguments(args, kwargs))
            if not kwargs and _NEED_NO_CONVERTING.issuperset(map(type, args)):
                self.counts["eager"] += 1
                return self.__wrapped__(*args)
            return self._run_eagerly(Arguments(args, kwargs))
        return self._dispatch(Arguments(args, kwargs))

    def _dispatch(self, call: Arguments) -> Any:
        signature = mode.grad, call.signature
        variant = next((x for x in self._variants.get(signature, ()) if x.fits(call.tensors)), None)
        if variant and variant.replay and (result := variant.run(call.tensors)) is not DECLINED:
            self.counts["replayed"] += 1
            self._misses, self._short_cut = 0, variant.short_cut(call)
            return result
        seen = self._history.note(call, sum(self.counts.values()))
        is_settled = variant and (variant.replay or variant.recording.refusal is not None)
        if not is_settled and self._can_afford_to_record(seen):
            return self._record(call, signature, variant, seen)
        self._short_cut = None
        self._misses += bool(is_settled) or not self._history.may_yet_recur(seen)
        if self._misses >= MAX_MISSES:
            self._rest()
            if variant is None:
                self._warn(self._what_keeps_changing(call, signature))
        return self._run_eagerly(call, variant.device if variant else None)

    def _what_keeps_changing(self, call: Arguments, signature: Signature) -> str:
        for variant in self._variants.get(signature, ()):
            if name := variant.changed():
                return f"`{name}` keeps changing; keep what changes in a tensor, and write to that"
        return self._history.explain(self.__wrapped__, call) or "its arguments keep changing"

    def _rest(self) -> None:
        """Stop looking for a replay, and for longer the more often that has been in vain."""
        eager = self.counts["eager"]
        self._misses, self._rest_until = 0, eager + min(MIN_REST + eager // 2, MAX_REST)

    def _can_afford_to_record(self, seen: Sighting) -> bool:
        counts = self.counts
        earned = counts["eager"] * CREDIT_FOR_A_CALL + counts["replayed"] * CREDIT_FOR_A_REPLAY
        return seen.has_credit() or self._spent < FIRST_CREDIT + earned

    def _device_for(self, call: Arguments) -> Device:
        """Where array arguments go: beside the tensor arguments, or else the nearest tensor."""
        for x in call.tensors:
            if isinstance(x, Tensor):
                return x.device
        return device_near([self.__wrapped__, *call.others]) or devices.device()

    def _run_eagerly(self, call: Arguments, device: Device | None = None) -> Any:
        self.counts["eager"] += 1
        if all(isinstance(x, Tensor) for x in call.tensors):
            return unwrapped(self.__wrapped__(*call.args, **call.kwargs))
        device = device or self._device_for(call)
        return call.run(self.__wrapped__, call.as_tensors(device), device)

    def _record(
        self, call: Arguments, signature: Signature, earlier: Variant | None, seen: Sighting
    ) -> Any:
        device = earlier.device if earlier else self._device_for(call)
        if device.plan is None:
            return self._run_eagerly(call, device)
        if reason := obstacle():
            self._warn(reason, is_lasting=False)
            return self._run_eagerly(call, device)
        tensors = call.watch().as_tensors(device)
        recording = Recording(device, tensors)
        reads = Reads(lambda: recording.in_callback)
        for kind in {Tensor, *map(type, tensors)}:
            reads.guards.watch_methods(kind)
        function = functools.partial(call.run, self.__wrapped__, tensors, device)
        result = recording.run(lambda: reads.follow(function, [self.__wrapped__, *call.others]))

        changed = reads.guards.changed() or ("an argument" if call.have_changed() else None)
        node = None if changed else _conclude(recording, reads.guards, call, result)
        if earlier and not changed and recording.borrowed.ops and earlier.has_moved():
            recording.refuse("an op's `compute` changes state that the function reads")
        is_usable = not changed and recording.refusal is None
        if earlier and is_usable and (difference := cache.difference(recording, earlier.recording)):
            recording.refuse(f"it ran again on the same state, and {difference}")
        variant = Variant(recording, node, reads.guards, call, device)
        recording.release()
        self.counts["audited" if earlier else "recorded"] += 1
        if seen.has_credit():
            seen.credit -= 1
        else:
            self._spent += 1

        seen.unsettled = seen.unsettled + 1 if changed else 0
        if seen.unsettled >= MAX_UNSETTLED:
            self._rest()
            self._warn(
                recording.refusal or f"it changes `{changed}` on every call; do that outside it"
            )
        if changed:
            return result
        if recording.refusal is None and earlier:
            variant.replay = Replay(recording, variant.known)
        self._remember(signature, variant, earlier)
        if recording.refusal is not None:
            self._warn(recording.refusal)
            return result
        return _as_replayed(recording, result)

    def _warn(self, reason: str, is_lasting: bool = True) -> None:
        """Warn once of the function's own faults, and once of each circumstance of a call."""
        topic = None if is_lasting else reason
        if reason is not QUIETLY and topic not in self._warned:
            self._warned.add(topic)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            ours = list(takewhile(lambda x: trust.of_code(x.f_code) in trust.OURS, frames))
            message = f"jit: {self._name()} runs eagerly, since {reason}"
            warnings.warn(message, stacklevel=len(ours) + 1)

    def _warn_of_transform(self, call: Arguments) -> None:
        if not _is_recording() and self._device_for(call).plan is not None:
            self._warn(_IN_A_TRANSFORM, is_lasting=False)

    def _remember(self, signature: Signature, variant: Variant, replaced: Variant | None) -> None:
        """The signatures are in order of their last recording, and the oldest go first."""
        variant.hold_weakly(functools.partial(_forget, weakref.ref(self), signature, id(variant)))
        variants = self._variants.copy()
        others = [x for x in variants.pop(signature, ()) if x is not replaced]
        variants[signature] = [variant, *others][:MAX_FOR_ONE_SIGNATURE]
        while sum(map(len, variants.values())) > MAX_RECORDINGS:
            del variants[next(iter(variants))]
        self._variants = variants


def _forget(owner: "weakref.ref[Jitted[..., Any]]", signature: Signature, key: int, _: Any) -> None:
    """Drop a variant that can never fit again, and with it the weights that it holds."""
    if (jitted := owner()) is not None:
        variants = jitted._variants.copy()
        variants[signature] = [x for x in variants.get(signature, ()) if id(x) != key]
        jitted._variants = {signature: kept for signature, kept in variants.items() if kept}
        jitted._short_cut = None


def _is_recording() -> bool:
    return any(isinstance(x, Recording) for x in mode.listeners)


def _conclude(
    recording: Recording, guards: Guards, call: Arguments, result: Any
) -> Replayed | None:
    """Describe the call's outcome, or refuse it. Return its node, if it is to be differentiated."""
    if guards.culprit:
        recording.refuse(f"{guards.culprit}; use it outside, and pass in what the function needs")
    for x in call.tensors:
        if isinstance(x, Tensor) and any(map(guards.may_have_read, added_attributes(x))):
            recording.refuse("it may read an attribute that was set on an argument; pass that in")
    if reason := recording.borrowed.conclude():
        recording.refuse(reason)
    if any(map(recording.writes_to, guards.arrays)):
        recording.refuse("it reads an array that it also changes as a tensor; read the tensor")
    recording.check_mirrors(trees.leaves(result))
    work = sum(math.prod(ref.shape) for x in recording.calls for ref in x.refs)
    if guards.size > VALUES_FOR_A_CALL + VALUES_FOR_A_KERNEL * len(recording.calls) + work / 16:
        recording.refuse(
            f"it may read all of `{guards.largest[1]}`; pass in the part that it needs"
        )
    for x in trees.branches(result):
        is_plain = type(x) in (list, tuple, dict) or hasattr(x, "_make")
        if not is_plain or id(x) in guards.outside or id(x) in call.containers:
            recording.refuse("it returns a container that a replay cannot make; return a new list")
    if recording.refusal is not None:
        return None

    leaves, node = trees.leaves(result), None
    recording.result = trees.map_leaves(recording.describe, result)
    if not recording.ran_backward and any(is_differentiable(recording, x) for x in leaves):
        node = Replayed(recording, leaves)
        recording.result = recording.result, node.kept
    recording.note_effects()
    return node


def _as_replayed(recording: Recording, result: Any) -> Any:
    """Drop what a replay would not have kept, so that every call behaves alike."""
    for owner, _, value in recording.effects:
        if isinstance(value, GradState) and isinstance(owner, Tensor):
            owner._grad_state = value
    if not recording.ran_backward:
        return result

    def without_own_graph(x: Any) -> Any:
        return without_graph(x) if is_differentiable(recording, x) and x.op else x

    return trees.map_leaves(without_own_graph, result)


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """Record a function's kernel calls, and replay them with the same results, bit for bit.

    The function may run a forward pass, `backward()` and `optimizer.step()`, and its result can be
    differentiated. Arrays keep numpy's meaning in it. It is replayed only while all that it read
    is unchanged; where that cannot be known, it runs eagerly, and warns once. See docs/jit.md.

    >>> double = jit(lambda x: x * 2)
    >>> [double(Tensor(i, requires_grad=False)).item() for i in range(4)]
    [0, 2, 4, 6]
    >>> double.counts["replayed"]
    2
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not a {type(function).__name__}")
    return Jitted(function)
