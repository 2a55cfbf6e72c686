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


class Kind(NamedTuple):
    update: Callable[..., State]  # from the gates and the state, to the next state
    gates: int  # in each sum
    sums: int = 1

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
    come from a plan that runs once for each time, and fills in its own part of large arrays.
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
        for t in range(length):
            arrays = weight, totals[t], *[x[t] for x in sums], *history[:, t], *history[:, t + 1]
            plans.run(self._step, device, arrays, Unrolled, self.kind)
        return history, totals

    def _step(self, device: Device, arrays: Arrays) -> Arrays:
        weight, total, addend, *others = arrays
        parts = (len(others) - self.kind.sums + 1) // 2
        inputs, targets = others[:-parts], others[-parts:]
        device.matmul(total, inputs[-parts], weight)
        device.map("add", total, total, addend)
        state = on_arrays(self.kind.update, device, self.kind.cut([total, *inputs]))
        for target, part in zip(targets, state, strict=True):
            device.map("copy", target, part)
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
        sums, first = [self.totals, *others], grad[:, 0]
        shape = len(sums), *self.totals.shape
        flat = device.empty((math.prod(shape) + first.size,), grad.dtype)
        for_sums = flat[: math.prod(shape)].reshape(shape)
        carried: Sequence[Any] = list(grad[:, -1])
        for t in reversed(range(len(self.totals))):
            inputs = *[x[t] for x in sums], *history[:, t]
            arrays = weight, *for_sums[:, t], *inputs, *carried, *grad[:, t]
            carried = plans.run(self._step_back, device, arrays, ThroughTime, self.kind)
        for target, part in zip(flat[for_sums.size :].reshape(first.shape), carried, strict=True):
            device.map("copy", target, part)
        return flat

    def _step_back(self, device: Device, arrays: Arrays) -> Arrays:
        """Fill in one time's gradients of the sums, and return those of the state before it."""
        count, (weight, *rest) = self.kind.sums, arrays
        parts = (len(rest) - 2 * count) // 3
        targets, inputs = rest[:count], rest[count : 2 * count + parts]
        carried, direct = rest[-2 * parts : -parts], rest[-parts:]

        def pull_back(*tensors: Tensor) -> Gradients:
            variables = [x.requires_grad_() for x in tensors[parts:]]
            state = enable_grad().call(self.kind.update, *variables)
            return [*map(partials(state, tensors[:parts], variables).get, variables)]

        grads = on_arrays(pull_back, device, [*carried, *self.kind.cut(inputs)])
        for target, part in zip(self.kind.cut(targets), grads[:-parts], strict=True):
            device.map("copy", target, part)
        recalled = device.empty(direct[0].shape, weight.dtype)
        device.matmul(recalled, targets[0], weight)
        totals = [device.apply("add", recalled, direct[0]), *direct[1:]]
        pairs = zip(totals, grads[-parts:], strict=True)
        return [x if more is None else device.apply("add", x, more) for x, more in pairs]
