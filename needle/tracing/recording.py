"""Runs a function eagerly, and notes every kernel call and every change to a tensor."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from needle import devices, trees, writes
from needle.arrays import parent
from needle.autograd import UNSTORED, Tensor, Tie, wrap
from needle.backend import Array
from needle.backend.steps import Call, Ref
from needle.backend_cpu import native
from needle.devices import Kernel
from needle.modes import Using, mode
from needle.tracing.guards import Place
from needle.tracing.outcomes import Effect, Given, Input, Made, Owner, descriptions
from needle.tracing.trace import ref_to


def _random_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state(legacy=False)
    return tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in trees.leaves(state))


class Recording:
    """Buffers are numbered as they are first met. Each is one of three kinds:

    - allocated during the call;
    - an input, such as an argument, which is a different array each time;
    - fixed: any other array, such as a weight or a constant, which replays use as it is.
    """

    def __init__(self, device: devices.Device) -> None:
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
        # Each buffer's array, number and address, by the array's id.
        self._roots: dict[int, tuple[weakref.ref[Array], int, int]] = {}
        self._positions: dict[int, int] = {}  # of arguments, by the ids of their stand-ins
        self._before: dict[tuple[int, str], tuple[Tensor, Any]] = {}

    def refuse(self, call: str) -> None:
        if self.replayable:
            raise RuntimeError(
                f"jit: {call} inside a jitted function would not run again in a replay; "
                "do it outside, on what the function returns"
            )

    def watch(self, owner: Any, name: str) -> None:
        self.watched.append((owner, name))

    def touch(self, tensor: Tensor, field: str) -> None:
        """Called before a tensor's array is replaced, or its gradient is read or written."""
        from_outside = tensor._born < self.start or id(tensor) in self._positions
        if from_outside and (id(tensor), field) not in self._before:
            self._before[id(tensor), field] = tensor, getattr(tensor, field)
            if field == "_grad":
                tensor._spent_grad = None

    def unrecorded(self, function: Callable[[], Any]) -> Any:
        """Run Python that a replay will run too, and that may therefore use np.random."""
        self._check_randomness()
        result = Using(recording=None).call(function)
        self._random_state = _random_state()
        return result

    def _check_randomness(self) -> None:
        self.used_numpy_randomness |= _random_state() != self._random_state

    def _add_buffer(self, root: Array) -> int:
        self._roots[id(root)] = weakref.ref(root), len(self.layouts), native.address(root)
        self.layouts.append(ref_to(root, len(self.layouts)))
        return len(self.layouts) - 1

    def _find(self, array: Array) -> tuple[Array, int | None, int]:
        """Climb to the first known array that this one is a view of, or else to its owner."""
        while True:
            known = self._roots.get(id(array))
            if known and known[0]() is array:
                return array, *known[1:]
            if (base := parent(array)) is None:
                return array, None, native.address(array)
            array = base

    def ref(self, array: Array) -> Ref:
        root, buffer, address = self._find(array)
        if buffer is None:
            self.fixed[buffer := self._add_buffer(root)] = root
        return ref_to(array, buffer, native.address(array) - address if array.size else 0)

    def _listen(self, device: devices.Device, name: str, kernel: Kernel) -> Kernel:
        def listener(*args: Any) -> Any:
            if mode.recording is not self:
                return kernel(*args)
            if device is not devices.cpu():
                self.replayable = False
            if name == "empty":
                self._add_buffer(array := kernel(*args))
                return array
            operands = (self.ref(x) if isinstance(x, np.ndarray) else x for x in args)
            self.calls.append(Call(name, tuple(operands)))
            return self.unrecorded(partial(kernel, *args)) if name == "call" else kernel(*args)

        return listener

    @contextmanager
    def standing_in(
        self, arguments: list[Any], reachable: Container[int]
    ) -> Iterator[list[Tensor]]:
        """Yield stand-ins for the arguments, whose views can be told from other views of the same
        memory. An argument that the function can also reach in another way stays itself.
        """
        tensors: list[Tensor] = []
        pairs: dict[int, tuple[Tensor, Tensor]] = {}
        for position, given in enumerate(arguments):
            x = given if isinstance(given, Tensor) else wrap(given, self.device)
            if id(x) in reachable or (x.requires_grad and id(x) in pairs):
                tensors.append(pairs[id(x)][1] if id(x) in pairs else x)
                continue
            stand_in = wrap(as_strided(x._array), x.device)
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
        writes.latest.renew()  # makes the backward pass look at each node older than this moment
        with ExitStack() as stack:
            for device in devices.DEVICES.values():
                stack.enter_context(device.tapped(partial(self._listen, device)))
            result = Using(recording=self, eager=True).call(function)
        self._check_randomness()
        return result

    def _hand_back(self, stand_in: Tensor, argument: Tensor) -> None:
        """Give an argument what happened to its stand-in, and join the two in the graph."""
        if (id(stand_in), "_array") in self._before:
            argument._array = stand_in._array
        if (id(stand_in), "_grad") in self._before:
            argument._grad, argument._spent_grad = stand_in._grad, stand_in._spent_grad
        if stand_in.requires_grad and argument.requires_grad:
            stand_in.op, stand_in.inputs = Tie(), (argument,)

    def _owner(self, tensor: Tensor) -> Owner:
        return self._positions.get(id(tensor), tensor)

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            if value is None or isinstance(value, int | float | str | np.generic):
                return value
            raise TypeError(f"jit: the function must return tensors, not a {type(value).__name__}")
        if value._born < self.start or id(value) in self._positions:
            return Given(self._owner(value))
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
            if after is not before:
                self.effects.append(Effect(owner, field, self._describe(after)))
            if tensor._spent_grad is not None and self.replayable:
                tensor._spent_grad = UNSTORED
            self.effects.append(Effect(owner, "_spent_grad", tensor._spent_grad))
        for tensor in reachable:
            if not self.replaces_array_of(tensor):
                buffer = self._find(tensor._array)[1]
                settled &= tensor._born < self.start and (buffer is None or buffer in self.fixed)
        return settled

    def replaces_array_of(self, tensor: Tensor) -> bool:
        return (id(tensor), "_array") in self._before
