"""One recording of a jitted function, with the state in which it holds."""

import weakref
from collections.abc import Callable, Sequence
from itertools import starmap
from types import FunctionType
from typing import Any, NamedTuple

from needle.autograd import Tensor, grad_state
from needle.autograd.modes import mode
from needle.backend import Array, Device
from needle.backend_cpu import native
from needle.tracing import origins
from needle.tracing.calls import Arguments
from needle.tracing.differentiable import Replayed
from needle.tracing.guards import ATTRIBUTES, CLASS, TENSOR_FIELDS, Guards
from needle.tracing.outcomes import MadeGrad, grad_status, tensor_of
from needle.tracing.recording import QUIETLY, Recording
from needle.tracing.replay import DECLINED, Replay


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
    is_instance = not (origins.is_immutable(kind) or issubclass(kind, Tensor | type))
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
