"""Compiles a recording, and runs it."""

from collections.abc import Collection, Sequence
from typing import Any

from needle.autograd import Tensor, inplace
from needle.autograd.grad_state import GradState, history
from needle.autograd.modes import mode
from needle.autograd.primitives import error_node
from needle.autograd.tensor import wrap
from needle.backend import Array
from needle.backend.device import Pure
from needle.backend.steps import Ref
from needle.fusion.compiler import Compiled
from needle.fusion.ir import written
from needle.fusion.simplify import find_barriers
from needle.numpy_adapter.results import from_values
from needle.tracing.record import (
    ExternalTensor,
    Input,
    NewArray,
    NewGrad,
    NewTensor,
    Recording,
    SideEffect,
    descriptions,
    rebuild,
    tensor_of,
)

BAILOUT: Any = object()  # from a replay that has done nothing, so that the call can run eagerly


def without_graph(x: Tensor) -> Tensor:
    reason = (
        "this tensor comes from a jitted function that called backward(), and its graph was not "
        "kept; differentiate it inside that function"
    )
    result = error_node(x, reason)
    result._grad_state, result._layout = x._grad_state, x._layout
    return result


def _refs(value: Any) -> list[Ref]:
    if isinstance(value, NewTensor):
        return [value.ref, *_refs(value.grad_state)]
    if isinstance(value, NewArray):
        return [value.ref]
    if isinstance(value, NewGrad):
        return _refs(value.grad)
    return [value] if isinstance(value, Ref) else []


def _arrays(inputs: Sequence[Input], arguments: Sequence[Any]) -> tuple[Array, ...]:
    arrays = []
    for owner, of_grad, _ in inputs:
        source = tensor_of(owner, arguments)
        if of_grad:
            source = source._grad_state.grad
        arrays.append(source._array if isinstance(source, Tensor) else source)
    return tuple(arrays)


def _is_constant(effect: SideEffect) -> bool:
    return isinstance(effect.owner, Tensor) and type(effect.value) not in (NewGrad, Ref)


def _can_bail_out(recording: Recording) -> bool:
    """Whether a replay that raises has had no side effect, in Python or in external memory."""
    calls, barriers = recording.calls, find_barriers(recording.calls)
    risky = calls[: max((i + 1 for i, call in enumerate(calls) if id(call) in barriers), default=0)]
    is_pure = all(type(call.args[0]) is Pure for call in risky if call.kernel == "call")
    return is_pure and written(risky).isdisjoint(recording.external_buffers())


class Replay(Compiled):
    """A recording's program, and what the call does besides: its side effects and result."""

    def __init__(self, recording: Recording, captured: Collection[Tensor] = ()) -> None:
        self.result, self.captured = recording.result, captured
        # The most common side effect, consuming a parameter's gradient, needs nothing from the run.
        self.constant_side_effects = [x for x in recording.side_effects if _is_constant(x)]
        self.side_effects = [x for x in recording.side_effects if not _is_constant(x)]
        count = sum(type(x.owner) is int and not x.of_grad for x in recording.inputs)
        self.argument_inputs, self.captured_inputs = (
            recording.inputs[:count],
            recording.inputs[count:],
        )
        self.stepped, self.can_bail_out = recording.stepped, _can_bail_out(recording)
        inputs = [x.layout.buffer for x in recording.inputs]
        visible = [*descriptions(self.result), *(effect.value for effect in self.side_effects)]
        refs = [ref for value in visible for ref in _refs(value)]
        super().__init__(recording, inputs, refs)
        self.getters = {ref: self.getter(ref) for ref in refs}

        self.counter = inplace.VersionCounter()
        for buffer in self.written & recording.fixed.keys():
            inplace.share_counter(recording.fixed[buffer], self.device, self.counter, self)
        self.written_inputs = [self.slots[b] for b in inputs if b in self.written]

    def run(
        self, arguments: Sequence[Any], argument_arrays: tuple[Array, ...] | None = None
    ) -> Any:
        """Return BAILOUT, having done nothing, if a layout differs or written memory overlaps.
        It also does so at an error such as a bad index, if it can: the function may catch that.

        The fast path passes `argument_arrays`. There the last run's constant side effects stand.
        """
        if inplace.stale_views:
            tensors = [x for x in (*arguments, *self.captured) if isinstance(x, Tensor)]
            inplace.check_current("jit", tensors)
        arrays = self.fixed + (
            _arrays(self.argument_inputs, arguments) if argument_arrays is None else argument_arrays
        )
        if self.captured_inputs:
            arrays += _arrays(self.captured_inputs, arguments)

        seconds: list[float] | None = [] if mode.listeners else None
        after = None  # the arrays, with the results
        try:
            # After a plain call, a waiting Ctrl-C would be raised before `after` is assigned.
            (after,) = map(self.program, (arrays,), (seconds,))
            if after is None:
                return BAILOUT
            self._apply_side_effects(after, arguments, argument_arrays is not None)
        except BaseException as error:
            if after is not None:  # the weights have moved, so the rest must follow
                self._apply_side_effects(after, arguments, argument_arrays is not None)
            elif self.can_bail_out and isinstance(error, Exception):
                return BAILOUT
            else:
                self._bump_versions(arrays)
            raise
        if seconds:
            for listener in mode.listeners:
                listener.timed(zip(self.names, seconds, strict=True))
        return None if self.result is None else self._make(self.result, after, arguments)

    def _bump_versions(self, arrays: Sequence[Array]) -> None:
        self.counter.bump()
        for slot in self.written_inputs:
            inplace.note_write(arrays[slot], self.device)

    def _apply_side_effects(
        self, arrays: Sequence[Array], arguments: Sequence[Any], on_fast_path: bool
    ) -> None:
        """Doing this twice is the same as doing it once."""
        self._bump_versions(arrays)
        if self.stepped:
            history.last_step = self.counter.version
        for owner, field, value in () if on_fast_path else self.constant_side_effects:
            setattr(owner, field, value)
        for owner, field, value in self.side_effects:
            value = self._make(value, arrays, arguments)
            if field == "_array":
                inplace.note_write(value, self.device)
            if isinstance(target := tensor_of(owner, arguments), Tensor):  # and not an array
                setattr(target, field, value)

    def _make(self, value: Any, arrays: Sequence[Array], arguments: Sequence[Any]) -> Any:
        if type(value) is NewTensor:
            tensor = wrap(self.getters[value.ref](arrays), self.device, value.kind)
            if value.layout:
                tensor._layout = value.layout
            if value.requires_grad or not value.accumulates:
                tensor.requires_grad, tensor._accumulates = value.requires_grad, value.accumulates
                tensor._grad_state = self._make(value.grad_state, arrays, arguments)
            return without_graph(tensor) if value.had_graph and value.requires_grad else tensor
        if type(value) is NewArray:
            array = self.getters[value.ref](arrays)
            values = array if self.device.on_host else self.device.download(array).copy()
            return from_values(values, value.is_scalar)
        if type(value) is GradState:
            return value
        if type(value) is NewGrad:
            grad = self._make(value.grad, arrays, arguments)
            if not value.consumers:
                history.last_pass = inplace.next_sequence_number()
            # An interrupted gradient dates from before the last step.
            time = 0 if value.interrupted else inplace.next_sequence_number()
            if value.modified:
                inplace.note_write(grad._array, grad.device)
            return GradState(grad, time, value.consumers, value.mixed)
        if type(value) is ExternalTensor:
            source = tensor_of(value.owner, arguments)
            return source if isinstance(source, Tensor) else wrap(source, self.device)
        if type(value) is Ref:
            return self.getters[value](arrays)
        if type(value) in (list, tuple):
            return type(value)([self._make(x, arrays, arguments) for x in value])
        if isinstance(value, dict | tuple):
            return rebuild(lambda x: self._make(x, arrays, arguments), value)
        return value
