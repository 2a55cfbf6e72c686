"""Runs a function eagerly, and notes every kernel call and every change to a tensor."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from needle.autograd import Tensor, TensorOp, writes
from needle.autograd.listener import Field, Listener, Rule
from needle.autograd.modes import listening
from needle.autograd.primitives import Tie
from needle.autograd.spent import Lost
from needle.autograd.tensor import wrap
from needle.autograd.twins import hand_over_twin
from needle.backend import Array, Device, devices
from needle.backend.dtypes import as_host_array
from needle.backend.protocol import Kernel, Storage
from needle.backend.steps import Call, Ref, ref_to
from needle.tracing.guards import Place
from needle.tracing.outcomes import Effect, Given, Input, Made, Owner, descriptions
from needle.utils import trees

UNSTORED = Lost(
    ".grad was used up by step() inside a jitted function, which does not store it; "
    "to see a gradient, return it from the step"
)


def _call_again(device: Device, function: Kernel, out: Array, *arrays: Array) -> None:
    """What `device.call` does, into the array that a replay has set aside."""
    values = as_host_array(function(*map(device.download, arrays)))
    if (values.shape, values.dtype) != (out.shape, out.dtype):
        name = type(getattr(function, "__self__", function)).__name__
        raise RuntimeError(
            f"jit: {name} gave {out.dtype} {out.shape} when it was recorded, and now gives "
            f"{values.dtype} {values.shape}"
        )
    device.storage.upload(out, values)


def _random_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state(legacy=False)
    return tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in trees.leaves(state))


class Recording(Listener):
    """Buffers are numbered as they are first met. Each is one of three kinds:

    - allocated during the call;
    - an input, such as an argument, which is a different array each time;
    - fixed: any other array, such as a weight or a constant, which replays use as it is.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.start = writes.tick()
        self.replayable = True
        self.ran_backward = self.used_numpy_randomness = False
        self._random_state = _random_state()
        self.calls: list[Call] = []
        self.layouts: list[Ref] = []
        self.fixed: dict[int, Array] = {}
        self.inputs: list[Input] = []
        self.effects: list[Effect] = []
        self.result: Any = None
        self.watched: list[Place] = []
        self._roots: dict[int, tuple[weakref.ref[Array], int]] = {}  # and numbers, by arrays' ids
        self._positions: dict[int, int] = {}  # of arguments, by the ids of their stand-ins
        self._before: dict[tuple[int, str], tuple[Tensor, Any]] = {}
        self._in_callback = self._ran_kernels = False
        self._left_to_callback: set[int] = set()  # tensors whose gradients it touched last

    def leaving_ops(self, what: str) -> None:
        if self.replayable and not self._in_callback:
            raise RuntimeError(
                f"jit: {what} inside a jitted function would not run again in a replay; "
                "do it outside, on what the function returns"
            )

    def reading_setting(self, owner: object, name: str) -> None:
        if not self._in_callback:
            self.watched.append((owner, name))

    def backward_began(self) -> None:
        self.ran_backward |= not self._in_callback

    def op_changed(self, op: TensorOp) -> None:
        self.replayable = False  # Python may go on to read what it stored

    def touching(self, tensor: Tensor, field: Field) -> None:
        if self._in_callback:
            self._left_to_callback.add(id(tensor))
            return
        self._left_to_callback.discard(id(tensor))
        if self._is_from_outside(tensor) and (id(tensor), field) not in self._before:
            self._before[id(tensor), field] = tensor, getattr(tensor, field)
            if field == "_grad":
                tensor._spent_grad = None

    def _is_from_outside(self, tensor: Tensor) -> bool:
        return tensor.born < self.start or id(tensor) in self._positions

    def wrap_rule(self, rule: Rule) -> Rule:
        def heard(grad: Tensor, node: Tensor) -> Sequence[Any]:
            if node.born < self.start:
                self.replayable = False  # a replay would not check it for changes in place
            return rule(grad, node)

        return heard

    def wrap_kernel(self, device: Device, name: str, kernel: Kernel) -> Kernel:
        def heard(*args: Any) -> Any:
            if self._in_callback:
                return kernel(*args)
            if device.name != self.device.name:
                self._change_device(devices.device(device.name))
            self._ran_kernels = True
            if not self.replayable:
                return kernel(*args)
            if name == "empty":
                self._add_buffer(array := kernel(*args))
                return array
            if name == "call":
                return self._hear_callback(kernel, *args)
            self.calls.append(Call(name, tuple(map(self._operand, args))))
            return kernel(*args)

        return heard

    def _change_device(self, device: Device) -> None:
        """The first kernel decides, so a step may begin by moving its batch to another device."""
        if self._ran_kernels or device.plan is None:
            self.replayable = False
        else:
            self.device = device

    def computed(self, op: TensorOp, inputs: Sequence[Tensor], node: Tensor) -> None:
        source = inputs[0].device if inputs else node.device
        if source is not node.device and not source.on_host and not self._in_callback:
            self.replayable = False  # a download is no kernel

    def _hear_callback(self, call: Kernel, function: Kernel, *arrays: Array) -> Array:
        """This is Python that a replay will run too, and that may therefore do anything."""
        self._check_randomness()
        self._in_callback = True
        try:
            out: Array = call(function, *arrays)
        finally:
            self._in_callback = False
        self._random_state = _random_state()
        self._add_buffer(out)
        again = partial(_call_again, self.device, function)
        self.calls.append(Call("call", (again, *map(self.ref, (out, *arrays)))))
        return out

    def _check_randomness(self) -> None:
        self.used_numpy_randomness |= _random_state() != self._random_state

    def _operand(self, value: Any) -> Any:
        return value if isinstance(value, str | int | float) else self.ref(value)

    def _add_buffer(self, root: Array) -> int:
        self._roots[id(root)] = weakref.ref(root), len(self.layouts)
        self.layouts.append(ref_to(root, len(self.layouts)))
        return len(self.layouts) - 1

    def _find(self, array: Array, storage: Storage) -> tuple[Array, int | None]:
        """Climb to the first known array that this one is a view of, or else to its owner."""
        while True:
            known = self._roots.get(id(array))
            if known and known[0]() is array:
                return array, known[1]
            if (parent := storage.parent(array)) is None:
                return array, None
            array = parent

    def ref(self, array: Array) -> Ref:
        storage = self.device.storage_of(array)
        root, buffer = self._find(array, storage)
        if buffer is None:
            self.fixed[buffer := self._add_buffer(root)] = root
        if array is root:
            return self.layouts[buffer]
        address = storage.address
        return ref_to(array, buffer, address(array) - address(root) if array.size else 0)

    @contextmanager
    def standing_in(
        self, arguments: list[Any], reachable: Container[int], home: Device
    ) -> Iterator[list[Tensor]]:
        """Yield stand-ins for the arguments, whose views can be told from other views of the same
        memory. Arrays become tensors on `home`. An argument that the function can also reach in
        another way stays itself.
        """
        tensors: list[Tensor] = []
        pairs: dict[int, tuple[Tensor, Tensor]] = {}
        for position, given in enumerate(arguments):
            x = given if isinstance(given, Tensor) else wrap(given, home)
            if id(x) in reachable or (x.requires_grad and id(x) in pairs):
                tensors.append(pairs[id(x)][1] if id(x) in pairs else x)
                continue
            stand_in = wrap(x.device.storage.view(x._array, x.shape, x._array.strides), x.device)
            stand_in.requires_grad, stand_in._accumulates = x.requires_grad, x._accumulates
            stand_in._grad = x._grad
            self._positions[id(stand_in)] = position
            layout = self.layouts[self._add_buffer(stand_in._array)]
            self.inputs.append(Input(position, "_array", layout))
            pairs[id(x)] = x, stand_in
            tensors.append(stand_in)
        try:
            yield tensors
        finally:
            for x, stand_in in pairs.values():
                self._hand_back(stand_in, x)

    def run(self, function: Callable[[], Any]) -> Any:
        try:
            result = listening(self, every_op=True).call(function)
        finally:
            self.taps.clear()  # they refer back to this recording
        self._check_randomness()
        return result

    def _hand_back(self, stand_in: Tensor, argument: Tensor) -> None:
        """Give an argument what happened to its stand-in, and join the two in the graph."""
        if (id(stand_in), "_array") in self._before:
            argument._array = stand_in._array
        if (id(stand_in), "_grad") in self._before:
            argument._grad, argument._spent_grad = stand_in._grad, stand_in._spent_grad
        if stand_in.requires_grad and argument.requires_grad:
            stand_in.op, stand_in.inputs, stand_in.tracked = Tie(), (argument,), (True,)
        hand_over_twin(stand_in, argument)

    def _owner(self, tensor: Tensor) -> Owner:
        return self._positions.get(id(tensor), tensor)

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            if value is None or isinstance(value, int | float | str | np.generic):
                return value
            raise TypeError(f"jit: the function must return tensors, not a {type(value).__name__}")
        if self._is_from_outside(value):
            return Given(self._owner(value))
        if value.device is not self.device:
            self.replayable = False
            return None
        flags = value.requires_grad, value._accumulates, value.op is not None
        return Made(self.ref(value._array), *flags, self._describe(value._grad))

    def _take_anew(self, owner: Owner, field: str, array: Array) -> bool:
        """Turn a fixed buffer into an input. This fails if `array` is only a view of it."""
        buffer = self.ref(array).buffer
        self.inputs.append(Input(owner, field, self.layouts[buffer]))
        return self.fixed.pop(buffer, None) is array

    def finish(self, result: Any, reachable: Iterable[Tensor]) -> bool:
        """Note the result and the effects. Return whether the next call could do just the same.

        It could not if this one left a new tensor in Python state, as lazy initialisation does.
        """
        self.result = trees.map_leaves(self._describe, result)
        if not self.ran_backward and any(
            isinstance(x, Made) and x.had_graph and x.requires_grad
            for x in descriptions(self.result)
        ):
            self.replayable = False  # the caller may want to differentiate it
        # A replay can only hand over arrays and gradients that are on its own device.
        self.replayable &= all(x.device is self.device for x, _ in self._before.values())
        if not self.replayable:
            return all(tensor.born < self.start for tensor in reachable)
        settled = True
        for (_, field), (tensor, before) in self._before.items():
            owner, after = self._owner(tensor), getattr(tensor, field)
            if field == "_array":
                settled &= isinstance(owner, int) or self._take_anew(owner, field, before)
                self.effects.append(Effect(owner, field, self.ref(after)))
                continue
            if before is None:
                self.inputs.append(Input(owner, field, None))
            else:
                settled &= self._take_anew(owner, field, before._array)
            if id(tensor) in self._left_to_callback:
                continue
            if after is not before:
                self.effects.append(Effect(owner, field, self._describe(after)))
            if tensor._spent_grad is not None:
                tensor._spent_grad = UNSTORED
            self.effects.append(Effect(owner, "_spent_grad", tensor._spent_grad))
        for tensor in reachable:
            if not self.replaces_array_of(tensor):
                buffer = self._find(tensor._array, tensor.device.storage)[1]
                settled &= tensor.born < self.start and (buffer is None or buffer in self.fixed)
        return settled

    def replaces_array_of(self, tensor: Tensor) -> bool:
        return (id(tensor), "_array") in self._before
