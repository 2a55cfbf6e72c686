"""One recording of a jitted function, with the state in which it holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from needle.autograd import Tensor, spent, writes
from needle.autograd.modes import mode
from needle.backend import Device
from needle.backend_cpu import native
from needle.tracing.calls import Arguments
from needle.tracing.differentiable import Replayed
from needle.tracing.guards import Guards
from needle.tracing.outcomes import grad_status, tensor_of
from needle.tracing.recording import QUIETLY, Recording
from needle.tracing.replay import DECLINED, Replay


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
        self.others = call.others  # holding them keeps their ids taken
        self.replay: Replay | None = None
        self.grad_mode, self.arity = mode.grad, len(call.tensors)
        self.known = list(guards.tensors.values())
        self._known_ids = {id(x) for tensor in self.known for x in (tensor, tensor._array)}
        self._shared = self._shared_among(call.tensors)

        snapshots = [*guards.snapshots.values(), *recording.borrowed.snapshots()]
        for tensor in self.known:
            # Moving a module to another device replaces its arrays too.
            by_array = recording.refusal is None and not recording.replaces_array_of(tensor)
            snapshots.append(native.snapshot(tensor, "_array" if by_array else "device"))
        self.snapshots = tuple(snapshots)
        self._steady_snapshots: tuple[Any, ...] | None = None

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
        recording = self.recording
        for owner, status in recording.grads.items():
            x = tensor_of(owner, tensors)
            if (grad_status(x) if isinstance(x, Tensor) else None) != status:
                return False
        return all(
            set(spent.spenders(x) if isinstance(x := tensor_of(owner, tensors), Tensor) else ())
            == users
            for owner, users in recording.spenders.items()
        )

    def has_moved(self) -> bool:
        """After a call that it fitted: whether Python code that is not followed changed state."""
        return not native.unchanged(self.snapshots)

    def run(self, tensors: Sequence[Any], is_steady: bool = False) -> Any:
        assert self.replay is not None
        if writes.followed:
            writes.check_current(
                "jit", [x for x in (*tensors, *self.known) if isinstance(x, Tensor)]
            )
        result = self.replay.run(tensors, is_steady)
        if self.recording.borrowed.ops and self.has_moved():
            self.replay, self.recording.refusal = None, QUIETLY
            raise RuntimeError(
                "jit: in a replay, an op's `compute` stored something that the rest of the call "
                "did not see; have its gradient use `node`"
            )
        if self.node is None or result is DECLINED:
            return result
        return self.node.attach(result[0], result[1], tensors)

    def is_steady(self, call: Arguments) -> bool:
        """After a replay: whether the next call can do without `fits`, if it looks like this one.

        It can if the replay has left no gradient, and the gradients are as it needs to find them.
        """
        if call.kwargs or not self._are_batches(call.args):
            return False
        if self._steady_snapshots is None:
            owners: list[Any] = list(self.recording.grads)
            if any(type(x) is int or x._grad is not None for x in owners):
                return False
            if any(isinstance(x._spent_grad, Tensor) for x in owners):
                return False
            if not self._gradients_fit(call.tensors):
                return False
            lives = [
                native.snapshot(x, field) for x in owners for field in ("_grad", "_spent_grad")
            ]
            self._steady_snapshots = (*self.snapshots, *lives)
        return True

    def _are_batches(self, args: tuple[Any, ...]) -> bool:
        """Whether these are data that only their layouts describe, which a replay checks."""
        known, device, previous = self._known_ids, self.recording.device, []
        for x in args:
            if type(x) is Tensor and not x.requires_grad and x._accumulates and x.device is device:
                if (key := id(x._array)) in known or key in previous or id(x) in known:
                    return False
                previous.append(key)
            elif (
                type(x) is not np.ndarray
                or self.node
                or self.device is not device
                or not device.on_host
            ):
                return False
        return len(args) == self.arity

    def run_if_steady(self, args: tuple[Any, ...]) -> Any:
        if (
            mode.grad is self.grad_mode
            and self.replay
            and not mode.every_op
            and self._are_batches(args)
            and native.unchanged(self._steady_snapshots)
        ):
            return self.run(args, is_steady=True)
        return DECLINED
