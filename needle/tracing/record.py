"""Runs a function eagerly, and records its kernel calls, its side effects and its result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from needle.autograd import Tensor, TensorOp, inplace
from needle.autograd.grad_state import EMPTY, GradState, history
from needle.autograd.interop import Proxy
from needle.autograd.listener import Field, Rule
from needle.autograd.mirrors import linked
from needle.autograd.modes import listening, mode
from needle.autograd.precision import precision
from needle.autograd.tuples import as_tuple
from needle.backend import Array, Arrays, Device, HostArray, devices
from needle.backend.device import Pure
from needle.backend.dtypes import as_host_array
from needle.backend.protocol import Kernel, Storage
from needle.backend.steps import Call, Ref, ref_to
from needle.backend_cpu import native
from needle.fusion.ir import Trace, written
from needle.tracing.constants import CapturedConstants
from needle.tracing.guards import trust
from needle.tracing.guards.builder import GuardBuilder
from needle.utils import trees

Owner = int | Tensor  # a position among the tensor arguments, or an external tensor


def tensor_of(owner: Owner, arguments: Sequence[Any]) -> Any:
    return arguments[owner] if isinstance(owner, int) else owner


class NewTensor(NamedTuple):
    """A tensor that a replay must make."""

    ref: Ref
    requires_grad: bool = False
    accumulates: bool = True
    had_graph: bool = False
    grad_state: "GradState | NewGrad" = EMPTY
    kind: type[Tensor] = Tensor
    layout: Any = None


class NewArray(NamedTuple):
    """A numpy array or scalar that a replay must return."""

    ref: Ref
    is_scalar: bool


class ExternalTensor(NamedTuple):
    """A tensor that existed before the call."""

    owner: Owner


class NewGrad(NamedTuple):
    """A GradState that a replay must make, since it holds a gradient."""

    grad: NewTensor | ExternalTensor
    consumers: frozenset[object]
    mixed: bool
    modified: bool
    interrupted: bool


class Input(NamedTuple):
    """An array that differs from call to call: that of a tensor, or of the tensor's gradient."""

    owner: Owner
    of_grad: bool
    layout: Ref


class SideEffect(NamedTuple):
    owner: Owner
    field: str
    value: Any


def grad_status(state: GradState, pending_only: bool, last_step: int) -> tuple[Any, ...] | None:
    """All that can decide what a call does with a gradient, but its values."""
    if state is EMPTY or (pending_only and state.consumers):
        return None
    grad = state.grad
    layout = None if grad is None else (ref_to(grad._array, 0), grad.requires_grad)
    flags = state.mixed, state.is_modified(), state.is_interrupted(last_step)
    return layout, state.consumers, flags


def descriptions(tree: Any) -> list[Any]:
    """The leaves of a described result. They are tuples, which `trees` would take apart."""
    found: list[Any] = []
    rebuild(found.append, tree)
    return found


def rebuild(function: Callable[[Any], Any], tree: Any) -> Any:
    return trees.map_leaves(function, tree, leaf_types=(NewTensor, NewArray, ExternalTensor))


_UNSTORED = (
    ".grad was used up by step() inside a jitted function, which does not store it; "
    "to see a gradient, return it from the step"
)
_EXTERNAL_GRAPH = "it differentiates a graph that was built outside it; build that inside"
_SHARED_GRADIENT = "another thread changes the same gradients; return them from ndl.grad instead"
_MIRROR = "it returns or changes a view that had to copy its base; use a clone()"
_FLAGS = "requires_grad", "retains_grad"  # which a call may set on its arguments
SILENT = ""  # a fallback reason that is not the function's fault, and gets no warning


def _replay_callback(device: Device, function: Kernel, count: int, *arrays: Array) -> None:
    """What `device.call` does, into the first `count` arrays, which a replay has set aside."""
    outputs, inputs = arrays[:count], arrays[count:]
    result = function(*map(device.download, inputs))
    results = [as_host_array(x) for x in (result if isinstance(result, tuple) else [result])]
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in outputs]:
        name = type(getattr(function, "__self__", function)).__name__
        before, now = (", ".join(f"{x.dtype} {x.shape}" for x in xs) for xs in (outputs, results))
        raise RuntimeError(f"jit: {name} gave {before} when it was recorded, and now gives {now}")
    for out, values in zip(outputs, results, strict=True):
        device.storage.upload(out, values)


class Recording(Trace):
    """The trace of one call. Its inputs are the arguments, and gradients that it found there."""

    def __init__(
        self, device: Device, arguments: Sequence[Tensor], guards: GuardBuilder | None = None
    ) -> None:
        super().__init__(device)
        self.start, self._last_step = inplace.next_sequence_number(), history.last_step
        self.fallback_reason: str | None = None  # why it cannot be replayed
        self.ran_backward = self.ran_rules = self.stepped = self.rebased = self.in_callback = False
        self.inputs: list[Input] = []
        self.constants = CapturedConstants(guards or GuardBuilder())
        self.side_effects: list[SideEffect] = []
        self.result: Any = None
        # For each gradient that the call found: whether it read only a pending one, and its status.
        self.grads: dict[Owner, tuple[bool, Any]] = {}

        self._ran_kernels = False
        self._old_arrays: dict[Tensor, Array] = {}  # which the call has replaced
        self._found: dict[Tensor, tuple[GradState, Any]] = {}  # with the status of all of it
        self._written: dict[Tensor, GradState] = {}
        self._left_to_callback: set[Tensor] = set()  # whose gradients it wrote last
        self._positions: dict[Tensor, int] = {}
        self._flags = [[getattr(x, flag) for flag in _FLAGS] for x in arguments]
        # Ops get a view of an argument's array, whose own views can be told from all others.
        self._aliases: dict[int, Array] = {}
        for position, x in enumerate(arguments):
            self._positions.setdefault(x, position)
            if id(x._array) not in self._aliases:
                alias = x.device.storage.view(x._array, x.shape, x._array.strides)
                self._aliases[id(x._array)] = alias
                self.inputs.append(Input(position, False, self.layouts[self.add_buffer(alias)]))

    def fall_back(self, reason: str) -> None:
        if self.fallback_reason is None:
            self.fallback_reason = reason

    def run(self, function: Callable[[], Any]) -> Any:
        grad_at_end, bfloat16_at_start = mode.grad, precision.bfloat16

        def run() -> Any:
            nonlocal grad_at_end
            try:
                return function()
            finally:
                grad_at_end = mode.grad

        try:
            return listening(self, every_op=True, recorded=True).call(run)
        finally:
            if grad_at_end != mode.grad:  # which `call` has restored
                mode.grad = grad_at_end
                self.fall_back("it leaves the gradient mode changed; use a `with` block")
            if precision.bfloat16 != bfloat16_at_start:
                self.fall_back("it leaves the precision changed; use a `with` block")
            self.taps.clear()  # they refer back to this recording

    def release(self) -> None:
        """Drop the references to the call's arguments and tensors."""
        self.constants.release()
        self._aliases, self._positions, self._old_arrays = {}, {}, {}
        self._found, self._written, self._left_to_callback = {}, {}, set()
        self._roots = {}  # numpy will not resize an array that has a weak reference

    # The Listener's methods

    def substitute(self, arrays: Arrays) -> Arrays:
        return list(map(self._aliases.get, map(id, arrays), arrays))

    def leaving_ops(self, what: str) -> None:
        if not self.in_callback:
            self.fall_back(f"{what} takes a tensor's values into Python; return the tensor instead")

    def backward_began(self) -> None:
        self.ran_backward |= not self.in_callback

    def searching(self, nodes: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """On another call, an external graph may lead to an input, though this one does not."""
        meets_graph = any(x.op is not None and self.is_external(x) for x in nodes)
        if meets_graph and any(map(self.is_external, inputs)):
            self.fall_back(_EXTERNAL_GRAPH)

    def computed(self, op: TensorOp, inputs: Sequence[Tensor], result: Any) -> None:
        if self.fallback_reason is not None or self.in_callback:
            return
        for x in inputs:
            if x.sequence_number < self.start:
                self.constants.note_tensor(self.find(x._array, x.device.storage)[0])
        if self.constants.just_used:
            self.constants.after_op()
        source = inputs[0].device if inputs else None
        if source and not source.on_host and source is not as_tuple(result)[0].device:
            self.fall_back(f"it copies a tensor from {source}; do that to what it returns")

    def touching(self, tensor: Tensor, field: Field) -> None:
        if self.in_callback:
            return
        if field == "op":
            self.rebased = True
            if not (self._is_allocated(tensor) or tensor._detached_at > self.start):
                self.fall_back(
                    "it makes a tensor from outside part of its graph, by a change in place"
                )
        elif self.is_external(tensor):
            self._old_arrays.setdefault(tensor, tensor._array)

    def repeating_write(self, owners: Arrays) -> None:
        if not {None, *self.external_buffers()}.isdisjoint(map(self._buffer_of, owners)):
            self.fall_back(_MIRROR)

    def reading_grad(self, tensor: Tensor, state: GradState, pending_only: bool) -> None:
        if self.in_callback or not self.is_external(tensor):
            return
        owner = self.owner(tensor)
        if (expected := self._written.get(tensor)) is None:
            if tensor not in self._found:
                self._found[tensor] = state, grad_status(state, False, self._last_step)
                self.grads[owner] = True, grad_status(state, True, self._last_step)
            expected, status = self._found[tensor]
            if not pending_only:
                self.grads[owner] = False, status
        if state is not expected:
            self.fall_back(_SHARED_GRADIENT)

    def wrote_grad(self, tensor: Tensor, state: GradState) -> None:
        if self.is_external(tensor):
            self._written[tensor] = state
            self._left_to_callback.discard(tensor)
            if self.in_callback:
                self._left_to_callback.add(tensor)

    def wrap_pass(self, nodes: Sequence[Tensor], run: Callable[..., Any]) -> Callable[..., Any]:
        """A backward pass that can reach only the core's code has nothing to guard."""
        kinds = {type(x) for node in nodes for x in (node, node.op, *node.inputs)}
        if any(x._hooks for x in nodes) or not all(map(trust.has_only_trusted_code, kinds)):
            return run
        return partial(native.call_untraced, run)

    def wrap_rule(self, rule: Rule) -> Rule:
        def wrapper(grad: Any, node: Tensor) -> Any:
            self.ran_rules = True
            if self.is_external(node):
                self.fall_back(_EXTERNAL_GRAPH)
            return rule(grad, node)

        return wrapper

    def tap(self, device: Device) -> Device:
        if device not in self.taps:
            tapped = super().tap(device)
            if device.plan is not None:  # so its own `apply` is quicker than `empty` and `map`
                tapped.apply = self.wrap_kernel(device, "apply", device.apply)  # type: ignore[method-assign]
        return self.taps[device]

    def wrap_kernel(self, device: Device, name: str, kernel: Kernel) -> Kernel:
        return partial(native.call_untraced, self._run_kernel, device, name, kernel)

    def _run_kernel(self, device: Device, name: str, kernel: Kernel, *args: Any) -> Any:
        if self.in_callback:
            return kernel(*args)
        if device.name != self.device.name:
            self._change_device(devices.device(device.name))
        self._ran_kernels = True
        if self.fallback_reason is not None:
            return kernel(*args)
        try:
            return self._record_kernel(name, kernel, args)
        except Exception as error:  # this only matters if the function goes on
            self.fall_back(
                f"it catches an error that depends on a tensor's values ({error!r}); "
                "use `where`, or check outside"
            )
            raise

    def _record_kernel(self, name: str, kernel: Kernel, args: tuple[Any, ...]) -> Any:
        if name == "call":
            return self._record_callback(kernel, *args)
        result = kernel(*args)
        if name == "apply":
            self.add_buffer(self.device.owner(result))
            self.add_call("map", (args[0], result, *args[1:]))
        elif name == "empty":
            self.add_buffer(result)
        else:
            self.add_call(name, args)
        return result

    def _change_device(self, device: Device) -> None:
        """The first kernel decides, so a step may begin by moving its batch to another device."""
        if device.plan is None:
            self.fall_back(SILENT)
        elif self._ran_kernels:
            self.fall_back(f"it computes on both {self.device} and {device}; keep to one")
        else:
            self.device = device

    def _record_callback(self, call: Kernel, function: Kernel, *arrays: Array) -> Any:
        """This is Python that a replay will run too, and that may therefore do anything."""
        self.constants.capture_op(getattr(function, "__self__", None))
        self.in_callback = True
        try:
            result = call(function, *arrays)
        finally:
            self.in_callback = False
        for out in (outputs := as_tuple(result)):
            self.add_buffer(out)
        kind = Pure if type(function) is Pure else partial
        callback = kind(_replay_callback, self.device, function, len(outputs))
        operands = map(self.operand, (*outputs, *arrays))
        self.calls.append(Call("call", (callback, len(outputs), *operands)))
        return result

    # Buffers

    def operand(self, value: Any) -> Any:
        if isinstance(value, (str, int, float)):
            return value
        if (ref := self.ref(value)).buffer in self.fixed:
            self.constants.capture_array(self.fixed[ref.buffer], value)
        return ref

    def find(self, array: Array, storage: Storage) -> tuple[Array, int | None]:
        return super().find(self._aliases.get(id(array), array), storage)

    def _buffer_of(self, array: Array) -> int | None:
        return self.find(array, self.device.storage_of(array))[1]

    def external_buffers(self) -> list[int]:
        """Those that a replay does not allocate: the fixed ones, and then the inputs."""
        return [*self.fixed, *(x.layout.buffer for x in self.inputs)]

    def _is_allocated(self, tensor: Tensor) -> bool:
        """Whether a tensor's memory comes from this call."""
        buffer = self.find(tensor._array, tensor.device.storage)[1]
        return buffer is not None and buffer not in self.external_buffers()

    # The result and the side effects

    def is_external(self, tensor: Tensor) -> bool:
        return tensor.sequence_number < self.start

    def owner(self, tensor: Tensor) -> Owner:
        return self._positions.get(tensor, tensor)

    def writes_to(self, array: HostArray) -> bool:
        shared = {
            i
            for i, x in self.fixed.items()
            if type(x) is np.ndarray and np.may_share_memory(x, array)
        }
        return bool(shared) and not shared.isdisjoint(written(self.calls))

    def check_mirrors(self, results: Sequence[Any]) -> None:
        """A replay makes no Mirror, so the caller must not be left with both sides of one."""
        owners = [x.device.owner(x._array) for x in results if isinstance(x, Tensor)]
        visible = {None, *self.external_buffers(), *map(self._buffer_of, owners)}
        if any(self._buffer_of(far) in visible for x in owners for far in linked(x)[1:]):
            self.fall_back(_MIRROR)

    def replaces_array_of(self, tensor: Tensor) -> bool:
        return tensor in self._old_arrays

    def describe(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            if value.tensor.device is not self.device:
                self.fall_back(SILENT)
                return None
            return NewArray(self.ref(value.tensor._array), isinstance(value, np.generic))
        if not isinstance(value, Tensor):
            if not isinstance(value, trust.CONSTANTS):
                self.fall_back(
                    f"it returns a {type(value).__name__}; return tensors, lists and dicts"
                )
            return value
        if self.is_external(value):
            return self._describe_external(value)
        if value.device is not self.device:
            self.fall_back(SILENT)
            return None
        flags = value.requires_grad, value._accumulates, value.op is not None
        if value._grad_state.consumers:
            self.fall_back("it returns a tensor that it has made and optimized; make that outside")
        kind, grad = value.result_class or Tensor, self._describe_grad(value._grad_state)
        return NewTensor(self.ref(value._array), *flags, grad, kind, value._layout)

    def _describe_grad(self, state: GradState) -> GradState | NewGrad:
        if state.grad is None:
            return state
        if state.consumers and not self.is_external(state.grad):  # so it need not be stored
            return GradState(None, 0, state.consumers, lost=_UNSTORED)
        flags = state.mixed, state.is_modified(), state.is_interrupted(history.last_step)
        return NewGrad(self.describe(state.grad), state.consumers, *flags)

    def _describe_external(self, value: Tensor) -> ExternalTensor | NewTensor:
        """A gradient that came with a tensor is another object on each call."""
        if any(state.grad is value for state, _ in self._found.values()):
            return NewTensor(self.ref(value._array))
        return ExternalTensor(self.owner(value))

    def _promote_to_input(self, tensor: Tensor, of_grad: bool, array: Array) -> None:
        """Turn a fixed buffer into an input, which fails if `array` is only a view of it."""
        buffer = self.ref(array).buffer
        if of_grad or self.owner(tensor) is tensor:
            self.inputs.append(Input(self.owner(tensor), of_grad, self.layouts[buffer]))
            if self.fixed.pop(buffer, None) is not array:
                self.fall_back(SILENT)

    def record_side_effects(self) -> None:
        """Record what the call has done to external tensors."""
        self.stepped = history.last_step > self.start
        with_grads = [x for x, state in self._written.items() if state is not EMPTY]
        if any(x.device is not self.device for x in (*self._old_arrays, *self._found, *with_grads)):
            self.fall_back(SILENT)  # a replay can only assign what is on its own device
        if self.fallback_reason is not None:
            return
        for x, position in self._positions.items():
            for flag, was in zip(_FLAGS, self._flags[position], strict=True):
                if getattr(x, flag) != was:
                    self.side_effects.append(SideEffect(position, flag, not was))
        for x in self._old_arrays:
            self.side_effects.append(SideEffect(self.owner(x), "_array", self.ref(x._array)))
        for x, state in self._written.items():
            if x not in self._left_to_callback:
                self.side_effects.append(
                    SideEffect(self.owner(x), "_grad_state", self._describe_grad(state))
                )
        for x, array in self._old_arrays.items():
            self._promote_to_input(x, False, array)
        for x, (state, _) in self._found.items():
            _, status = self.grads[self.owner(x)]
            if status is not None and state.grad is not None:
                self._promote_to_input(x, True, state.grad._array)
