"""One step of a recurrent network, and all the steps of a sequence as one op.

A step adds h @ weight.T to the first of its `sums`, cuts each sum into gates, and hands those and
the state to its kind's `update`. The sums come from the input, which one large product has
projected for all times at once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from needle.autograd import Gradients, KernelOp, Tensor
from needle.autograd.backward import needed
from needle.autograd.modes import enable_grad, mode
from needle.autograd.partials import partials
from needle.backend import Array, Arrays, Device
from needle.fusion import Composite, plans
from needle.fusion.composite import on_arrays
from needle.ops.linalg import linear
from needle.ops.shapes import stack

State = tuple[Tensor, ...]  # (h,), or an LSTM's (h, c)

MIN_BATCH_TO_PACK = 5  # a smaller batch is multiplied fastest by the weight as it lies
TIMES_IN_A_PLAN = 8  # enough to hide Python, and few enough that all lengths share a few plans


class Kind(NamedTuple):
    update: Callable[..., State]  # from the gates and the state, to the next state
    gates: int  # in each sum
    sums: int = 1
    parts: int = 1  # of the state

    def cut(self, inputs: Sequence[Any]) -> list[Any]:
        """The arguments of `update`, from the sums and the state, as tensors or as arrays."""
        width = inputs[0].shape[-1] // self.gates
        starts = range(0, self.gates * width, width)
        gates = [x[..., i : i + width] for x in inputs[: self.sums] for i in starts]
        return [*gates, *inputs[self.sums :]]


class Update(Composite):
    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def formula(self, *sums_and_state: Tensor) -> Tensor:
        state = self.kind.update(*self.kind.cut(sums_and_state))
        return stack(state) if len(state) > 1 else state[0]


def step(
    kind: Kind, weight: Tensor, sums: Sequence[Any], state: State, projection: Tensor | None = None
) -> State:
    new = Update(kind)(linear(state[0], weight, sums[0], transposed=True), *sums[1:], *state)
    h, *others = (new[0], new[1]) if len(state) > 1 else (new,)
    return h if projection is None else linear(h, projection, None, transposed=True), *others


def _step_by_step(
    kind: Kind, weight: Tensor, sums: Sequence[Tensor], state: State, projection: Tensor | None
) -> list[State]:
    states = [state]
    for t in range(len(sums[0])):
        states.append(step(kind, weight, [x[t] for x in sums], states[-1], projection))
    return states


def unroll(
    kind: Kind, weight: Tensor, sums: Sequence[Tensor], state: State, projection: Tensor | None
) -> tuple[Tensor, State]:
    """h after each time, and the last state. Each sum is (length, n, gates * width)."""
    if projection is not None or any(x.dtype != weight.dtype for x in (*sums, *state)):
        states = _step_by_step(kind, weight, sums, state, projection)
        return stack([x[0] for x in states[1:]]), states[-1]
    history = Unrolled(kind)(weight, *sums, *state)
    return history[0, 1:].clone(), tuple(history[i, -1] for i in range(len(state)))


class Unrolled(Composite):
    """Each part of the state, before the first time and after each: (parts, length + 1, n, width).

    `formula` says what it is, and gives the higher derivatives. But the values and the gradient
    come from a plan for a few times, each run of which fills in its own part of large arrays.
    The node saves the first sum, with its products added.
    """

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def formula(self, weight: Tensor, *inputs: Tensor) -> Tensor:
        sums, state = inputs[: self.kind.sums], inputs[self.kind.sums :]
        states = _step_by_step(self.kind, weight, sums, state, None)
        return stack([stack(parts) for parts in zip(*states, strict=True)])

    def compute_on(self, device: Device, arrays: Arrays) -> tuple[Array, Array]:
        weight, *inputs = arrays
        sums, state = inputs[: self.kind.sums], inputs[self.kind.sums :]
        length, batch, _ = sums[0].shape
        history = device.empty((len(state), length + 1, *state[0].shape), weight.dtype)
        totals, weight = device.empty(sums[0].shape, weight.dtype), weight.swapaxes(0, 1)
        if length > 1 and batch >= MIN_BATCH_TO_PACK:
            weight = device.copy(weight)
        for i, part in enumerate(state):
            device.map("copy", history[i, 0], part)
        for first in range(0, length, TIMES_IN_A_PLAN):
            last = first + TIMES_IN_A_PLAN
            stretch = [x[first:last] for x in (totals, *sums)]
            arrays = weight, *stretch, *history[:, first : last + 1]
            plans.run(self._steps, device, arrays, Unrolled, self.kind)
        return history, totals

    def _steps(self, device: Device, arrays: Arrays) -> Arrays:
        weight, totals, addends, *others = arrays
        history = others[self.kind.sums - 1 :]
        for t, total in enumerate(totals):
            device.matmul(total, history[0][t], weight)
            device.map("add", total, total, addends[t])
            inputs = self.kind.cut([total, *(x[t] for x in others)])
            for part, new in zip(history, on_arrays(self.kind.update, device, inputs), strict=True):
                device.map("copy", part[t + 1], new)
        return ()

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        if mode.grad:
            return self.pull_back(grad, node, node.inputs, needed(node))
        weight, *inputs = node.inputs
        flat = ThroughTime(self.kind, node.saved)(grad, node, weight, *inputs[1 : self.kind.sums])
        pieces = flat.split([x.numel() for x in inputs])
        grads = [piece.reshape(x.shape) for piece, x in zip(pieces, inputs, strict=True)]
        if not needed(node)[0]:
            return None, *grads
        return grads[0].flatten(0, 1).T @ node[0, :-1].flatten(0, 1), *grads


class ThroughTime(KernelOp):
    """The gradients of Unrolled's sums and of its first state, one after another in a vector."""

    differentiable = False

    def __init__(self, kind: Kind, totals: Array) -> None:
        self.kind, self.totals = kind, totals

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        grad, history, weight, *others = arrays
        sums = [self.totals, *others]
        for_state: Sequence[Any] = list(grad[:, -1])
        shape = len(sums), *self.totals.shape
        flat = device.empty((math.prod(shape) + grad[:, 0].size,), grad.dtype)
        for_sums = flat[: math.prod(shape)].reshape(shape)
        for first in reversed(range(0, len(self.totals), TIMES_IN_A_PLAN)):
            times = slice(first, min(first + TIMES_IN_A_PLAN, len(self.totals)))
            stretch = [x[times] for x in (*for_sums, *sums, *history, *grad)]
            arrays = weight, *stretch, *for_state
            for_state = plans.run(self._steps, device, arrays, ThroughTime, self.kind)
        targets = flat[for_sums.size :].reshape(grad[:, 0].shape)
        for target, part in zip(targets, for_state, strict=True):
            device.map("copy", target, part)
        return flat

    def _steps(self, device: Device, arrays: Arrays) -> Arrays:
        """Fill in the sums' gradients, and take the state's from after these times to before."""
        kind, (weight, *rest) = self.kind, arrays
        for_sums, rest = rest[: kind.sums], rest[kind.sums :]
        inputs, rest = rest[: kind.sums + kind.parts], rest[kind.sums + kind.parts :]
        from_outside, for_state = rest[: kind.parts], rest[kind.parts :]
        for t in reversed(range(len(for_sums[0]))):
            arguments = kind.cut([x[t] for x in inputs])
            grads = on_arrays(self._pull_back, device, [*for_state, *arguments])
            for_gates, through_update = grads[: -kind.parts], grads[-kind.parts :]
            for target, part in zip(kind.cut([x[t] for x in for_sums]), for_gates, strict=True):
                device.map("copy", target, part)
            for_h = device.empty(for_state[0].shape, weight.dtype)
            device.matmul(for_h, for_sums[0][t], weight)
            device.map("add", for_h, for_h, from_outside[0][t])
            for_state = [for_h, *(x[t] for x in from_outside[1:])]
            for i, part in enumerate(through_update):
                if part is not None:
                    for_state[i] = device.apply("add", for_state[i], part)
        return for_state

    def _pull_back(self, *tensors: Tensor) -> Gradients:
        """From the next state's gradients and the arguments of `update`, to their gradients."""
        seeds, arguments = tensors[: self.kind.parts], tensors[self.kind.parts :]
        state = enable_grad().call(self.kind.update, *(x.requires_grad_() for x in arguments))
        found = partials(state, seeds, arguments)
        return [found.get(x) for x in arguments]
