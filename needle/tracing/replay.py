"""Compiles a recording, and runs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from needle.autograd import Tensor, spent, writes
from needle.autograd.modes import mode
from needle.autograd.primitives import dead_end
from needle.autograd.tensor import wrap
from needle.backend import Array
from needle.backend.steps import Ref
from needle.fusion.compiled import Compiled
from needle.tracing.outcomes import Effect, Given, Made, descriptions, rebuild, tensor_of
from needle.tracing.recording import Recording

DECLINED: Any = object()


def without_graph(x: Tensor) -> Tensor:
    reason = (
        "this tensor comes from a jitted function that called backward(), and its graph was not "
        "kept; differentiate it inside that function"
    )
    result = dead_end(x, reason)
    result._grad = x._grad
    return result


def _refs(value: Any) -> list[Ref]:
    if isinstance(value, Made):
        return [value.ref, *_refs(value.grad)]
    return [value] if isinstance(value, Ref) else []


def _is_constant(effect: Effect) -> bool:
    return isinstance(effect.owner, Tensor) and type(effect.value) not in (Made, Given, Ref)


class Replay(Compiled):
    """A recording's program, and what the call does besides: its effects and its result."""

    def __init__(self, recording: Recording) -> None:
        self.result = recording.result
        # The commonest effect, using up a parameter's gradient, needs nothing from the run.
        self.constant_effects = [x for x in recording.effects if _is_constant(x)]
        self.effects = [x for x in recording.effects if not _is_constant(x)]
        self.inputs = [(owner, of_grad) for owner, of_grad, _ in recording.inputs]
        self.stepped = recording.stepped
        inputs = [x.layout.buffer for x in recording.inputs]
        visible = [*descriptions(self.result), *(effect.value for effect in self.effects)]
        super().__init__(recording, inputs, [ref for value in visible for ref in _refs(value)])

        self.stamp = writes.Stamp()
        for buffer in self.written & recording.fixed.keys():
            writes.share_stamp(recording.fixed[buffer], self.device, self.stamp, self)
        self.written_inputs = [self.slots[b] for b in inputs if b in self.written]

    def run(self, arguments: Sequence[Any], is_steady: bool = False) -> Any:
        """Return DECLINED, having done nothing, if a layout differs or written memory overlaps.

        In a steady state, the constant effects of the last run still stand.
        """
        arrays = self.fixed.copy()
        for owner, of_grad in self.inputs:
            source: Any = arguments[owner] if type(owner) is int else owner
            if of_grad:
                source = source._grad
            arrays.append(source if type(source) is np.ndarray else source._array)
        for shape, dtype in self.allocations:
            arrays.append(self.device.empty(shape, dtype))

        seconds: list[float] | None = [] if mode.listeners else None
        ran = True  # if it raises, it may have run in part
        try:
            ran = self.program(tuple(arrays), seconds)
        finally:
            if ran:
                self.stamp.renew()
                for slot in self.written_inputs:
                    writes.note_write(arrays[slot], self.device)
        if not ran:
            return DECLINED
        if seconds:
            for listener in mode.listeners:
                listener.timed(zip(self.names, seconds, strict=True))

        if self.stepped:
            spent.steps.latest = self.stamp.time
        for owner, field, value in () if is_steady else self.constant_effects:
            setattr(owner, field, value)
        for owner, field, value in self.effects:
            if type(value) in (Made, Given, Ref):
                value = self._make(value, arrays, arguments)
                if field == "_array":
                    writes.note_write(value, self.device)
            if isinstance(target := tensor_of(owner, arguments), Tensor):  # and not an array
                setattr(target, field, value)
        return None if self.result is None else self._make(self.result, arrays, arguments)

    def _make(self, value: Any, arrays: list[Array], arguments: Sequence[Any]) -> Any:
        if type(value) is Made:
            made = wrap(self.view(value.ref, arrays), self.device, value.kind)
            if value.requires_grad or not value.accumulates:
                made.requires_grad, made._accumulates = value.requires_grad, value.accumulates
                made._grad = self._make(value.grad, arrays, arguments)
            if value.mixed or value.interrupted:
                made._mixed = value.mixed
                made.born = 0 if value.interrupted else made.born  # so, before the last step
            return without_graph(made) if value.had_graph and value.requires_grad else made
        if type(value) is Given:
            source = tensor_of(value.owner, arguments)
            return source if isinstance(source, Tensor) else wrap(source, self.device)
        if type(value) is Ref:
            return self.view(value, arrays)
        if type(value) in (list, tuple):
            return type(value)([self._make(x, arrays, arguments) for x in value])
        if isinstance(value, dict | tuple):
            return rebuild(lambda x: self._make(x, arrays, arguments), value)
        return value
