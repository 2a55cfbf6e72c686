"""`jit`: decides, for each call, whether to record, audit, replay or simply run."""

import functools
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from needle.autograd import Tensor, writes
from needle.autograd.modes import mode
from needle.backend import Device, devices
from needle.backend.dtypes import as_host_array
from needle.backend.steps import ref_to
from needle.backend_cpu import native
from needle.ops.factories import from_numpy
from needle.tracing import audit
from needle.tracing.guards import Reach
from needle.tracing.recording import Recording
from needle.tracing.replay import DECLINED, Replay, tensor_of, without_graph
from needle.utils import trees

MAX_RECORDINGS = 32
MAX_AUDIT_GAP = 4096
MAX_UNSETTLED = 3

Signature = tuple[Any, ...]
P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)


def _describe(value: Any, arguments: list[Any], others: list[Any]) -> Any:
    """What must be the same for a recording to fit. Collects tensors and arrays in `arguments`,
    and in `others` the objects that only their identity describes.
    """
    if isinstance(value, Tensor):
        array = value._array
        arguments.append(value)
        if not value.requires_grad:
            return array.shape, array.strides, array.dtype, value.device, value._accumulates
        # The same leaf twice gets the sum of two gradients.
        first = [x is value for x in arguments].index(True)
        flags = value._accumulates, value.op is None, first
        return array.shape, array.strides, array.dtype, value.device, *flags
    if isinstance(value, np.ndarray):
        arguments.append(array := as_host_array(value))
        return array.shape, array.strides, array.dtype
    if isinstance(value, list | tuple):
        return type(value), *[_describe(item, arguments, others) for item in value]
    if isinstance(value, dict):
        return dict, *[(key, _describe(item, arguments, others)) for key, item in value.items()]
    if value is None or isinstance(value, int | float | str | slice | range | np.generic):
        return repr(value)  # which tells 1 from 1.0 and True, and 0.0 from -0.0
    others.append(value)
    return id(value)


def _home(device: Device) -> Device:
    """Where an array argument is wrapped, on its way to `device`."""
    return device if device.on_host else devices.cpu()


class Variant:
    """One recording, with the state in which it holds."""

    def __init__(
        self,
        recording: Recording,
        device: Device,
        reach: Reach,
        arguments: list[Any],
        others: list[Any],
    ) -> None:
        self.recording, self.others = recording, others  # holding `others` keeps their ids taken
        self.device = device  # where array arguments go
        self.replay: Replay | None = None
        self.replays_left, self.gap = 0, 1
        self.grad_mode, self.arity = mode.grad, len(arguments)
        self.reach, self.known = reach, reach.tensors
        self.shared = self._shared(arguments)
        places = [*reach.places, *recording.watched]
        for tensor in self.known.values():
            places.append((tensor, "requires_grad"))
            # Moving a module to another device replaces its arrays too.
            by_array = recording.replayable and not recording.replaces_array_of(tensor)
            places.append((tensor, "_array" if by_array else "device"))
        snapshots = [native.snapshot(*place) for place in places]
        self.inputs = []
        for owner, field, layout in recording.inputs if recording.replayable else ():
            if layout is None and isinstance(owner, Tensor):
                snapshots.append((owner, field, None))
            elif field == "_grad" or isinstance(owner, Tensor):
                self.inputs.append((owner, field, layout))
        self.snapshots = tuple(snapshots)

    def confirm(self, earlier: "Variant") -> None:
        """Start or go on replaying, if this recording is the same as the earlier one."""
        if difference := audit.difference(self.recording, earlier.recording):
            raise RuntimeError(
                f"jit: the function ran again on the same state, and {difference}. It depends on "
                "Python state that a replay cannot follow, such as a counter, numpy randomness or "
                "next(); pass that in as a tensor or an array"
            )
        self.replay = earlier.replay or Replay(self.recording)
        self.gap = min(4 * earlier.gap, MAX_AUDIT_GAP)
        # If np.random moved, it may have been another thread that drew from it: audit again.
        self.replays_left = 0 if self.recording.used_numpy_randomness else self.gap

    def _shared(self, arguments: list[Any]) -> list[int]:
        """The arguments that the function can also reach in another way."""
        return [id(x) if id(x) in self.known else 0 for x in arguments]

    def fits(self, arguments: list[Any]) -> bool:
        if self._shared(arguments) != self.shared:
            return False
        for owner, field, layout in self.inputs:
            value = getattr(tensor_of(owner, arguments), field, None)
            if value is None or layout is None:
                if value is not layout:
                    return False
            elif ref_to(getattr(value, "_array", value), layout.buffer) != layout:
                return False
        return bool(native.unchanged(self.snapshots))

    def are_batches(self, args: tuple[Any, ...]) -> bool:
        """Whether these are tensors that only their layouts describe, which a replay checks."""
        for x in args:
            if type(x) is not Tensor or x.requires_grad or not x._accumulates:
                return False
            if x.device is not self.recording.device or id(x) in self.known:
                return False
        return len(args) == self.arity

    def replay_on_batches(self, args: tuple[Any, ...]) -> Any:
        if (
            self.replay
            and self.replays_left > 0
            and mode.grad is self.grad_mode
            and not mode.every_op
            and self.are_batches(args)
            and native.unchanged(self.snapshots)
        ):
            self.replays_left -= 1
            return self.replay(args)
        return DECLINED


class Jitted(Generic[P, R]):
    """A function under `jit`. `counts` says how many calls were recorded, replayed and so on."""

    _jitted = True
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.counts = dict.fromkeys(("recorded", "audited", "replayed", "eager"), 0)
        self._variants: dict[Signature, list[Variant]] = {}
        self._last: Variant | None = None
        self._unsettled = 0

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Jitted[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.__wrapped__,)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {how}" for how, count in self.counts.items())
        name = getattr(self, "__qualname__", type(self.__wrapped__).__name__)
        return f"<jit of {name}: {counts}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # A training loop passes batches like the last, and a small step cannot afford a look-up.
        last = self._last
        if last and not kwargs and (result := last.replay_on_batches(args)) is not DECLINED:
            self.counts["replayed"] += 1
            return result
        return self._dispatch(args, kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments: list[Any] = []
        others: list[Any] = []
        signature = (mode.grad, *[_describe(x, arguments, others) for x in args])
        if kwargs:
            signature += (_describe(kwargs, arguments, others), "by name")
        if mode.every_op or self._unsettled >= MAX_UNSETTLED:
            return self._run_eagerly((args, kwargs), arguments, others)
        for variant in self._variants.get(signature, ()):
            if variant.fits(arguments):
                break
        else:
            return self._record((args, kwargs), arguments, others, signature, None)
        if variant.replay and variant.replays_left > 0:
            if (result := variant.replay(arguments)) is not DECLINED:
                variant.replays_left -= 1
                self.counts["replayed"] += 1
                plain = not (kwargs or variant.inputs) and variant.are_batches(args)
                self._last = variant if plain else None
                return result
        elif variant.recording.replayable:
            return self._record((args, kwargs), arguments, others, signature, variant)
        return self._run_eagerly((args, kwargs), arguments, others, variant.device)

    def _device(self, reach: Reach, arguments: list[Any]) -> Device:
        """Where array arguments go: to the device of the nearest tensor."""
        tensors = [x for x in arguments if isinstance(x, Tensor)] or reach.tensors.values()
        return next((x.device for x in tensors), devices.device())

    def _run_on(self, call: Any, tensors: list[Tensor], device: Device) -> Any:
        """Call the function with `tensors` in place of the call's tensors and arrays."""
        remaining, copies = iter(tensors), []

        def substitute(x: Any) -> Any:
            if isinstance(x, np.ndarray) and not device.on_host:
                copies.append(next(remaining).to(device))
                return copies[-1]
            return next(remaining) if isinstance(x, Tensor | np.ndarray) else x

        args, kwargs = copy = trees.map_leaves(substitute, call)
        before = trees.leaves(copy)
        result = self.__wrapped__(*args, **kwargs)
        if list(map(id, trees.leaves(copy))) != list(map(id, before)):
            raise RuntimeError(
                "jit: the function changed a list or dict that it was passed, which the caller "
                "would not see; return the new value"
            )
        if any(writes.written_since(x, x.born) for x in copies):
            raise RuntimeError(
                f"jit: the function changed an array that it was passed, but had a copy on "
                f"{device}; pass a tensor that is there"
            )
        return result

    def _run_eagerly(
        self,
        call: Any,
        arguments: list[Any],
        others: list[Any],
        device: Device | None = None,
    ) -> Any:
        self.counts["eager"] += 1
        if all(isinstance(x, Tensor) for x in arguments):
            return self.__wrapped__(*call[0], **call[1])
        on = device or self._device(Reach([self.__wrapped__, *others]), arguments)
        tensors = [x if isinstance(x, Tensor) else from_numpy(x, _home(on)) for x in arguments]
        return self._run_on(call, tensors, on)

    def _record(
        self,
        call: Any,
        arguments: list[Any],
        others: list[Any],
        signature: Signature,
        audited: Variant | None,
    ) -> Any:
        roots = [self.__wrapped__, *others]
        reach = audited.reach if audited else Reach(roots)
        device = self._device(reach, arguments)
        recording = Recording(device)
        if recording.device.plan is None or any(
            isinstance(x, Tensor) and x.requires_grad and x.op is not None for x in arguments
        ):
            recording.replayable = False
            self._remember(signature, Variant(recording, device, reach, arguments, others))
            return self._run_eagerly(call, arguments, others, device)

        self.counts["audited" if audited else "recorded"] += 1
        with recording.standing_in(arguments, reach.tensors, _home(device)) as tensors:
            result = recording.run(lambda: self._run_on(call, tensors, device))
            if not (audited and native.unchanged(audited.snapshots)):
                reach = Reach(roots)
            settled = recording.finish(result, reach.tensors.values())
        if audited:
            self._variants[signature] = [
                v for v in self._variants.get(signature, ()) if v is not audited
            ]
        if settled:
            self._unsettled = 0
            variant = Variant(recording, device, reach, arguments, others)
            if audited and recording.replayable:
                variant.confirm(audited)
            self._remember(signature, variant)
        else:
            self._count_unsettled()
        originals = {
            id(x): given
            for x, given in zip(tensors, arguments, strict=True)
            if isinstance(given, Tensor)
        }

        def as_replayed(x: Any) -> Any:
            if id(x) in originals:
                return originals[id(x)]
            if recording.replayable and isinstance(x, Tensor) and x.op and x.born > recording.start:
                return without_graph(x)
            return x

        return trees.map_leaves(as_replayed, result)

    def _count_unsettled(self) -> None:
        self._unsettled += 1
        if self._unsettled == MAX_UNSETTLED:
            warnings.warn(
                "jit: this function stores a new tensor in a Python object on every call, which a "
                "replay cannot do, so it will run eagerly. Return it, or update one in place",
                stacklevel=5,
            )

    def _remember(self, signature: Signature, variant: Variant) -> None:
        """The signatures are in order of their last recording, and the oldest go first."""
        variants = self._variants.copy()
        variants[signature] = [*variants.pop(signature, ()), variant][-MAX_RECORDINGS:]
        while max(len(variants), sum(map(len, variants.values()))) > MAX_RECORDINGS:
            del variants[next(iter(variants))]
        self._variants = variants


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """Record a function's kernel calls, and replay them with the same results, bit for bit.

    The function may run a forward pass, `backward()` and `optimizer.step()`. It receives arrays
    as tensors. Its Python runs on the first two calls and on later audits only: see docs/jit.md.

    >>> double = jit(lambda x: x * 2)
    >>> [double(np.array(i)).item() for i in range(4)]
    [0, 2, 4, 6]
    >>> double.counts["replayed"]
    2
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not a {type(function).__name__}")
    return Jitted(function)
