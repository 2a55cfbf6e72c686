"""One time step of a recurrent network, and a whole sequence as one op.

A step adds h @ weight.T to the first of its `sums`, splits each sum into gates, and hands those and
the state to its cell's `update`. The sums come from the input, which one large product has
projected for all time steps at once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from needle.autograd import Gradients, KernelOp, Tensor
from needle.autograd.backward import needed
from needle.autograd.modes import enable_grad, mode
from needle.autograd.precision import precision
from needle.autograd.primitives import zero_gradient
from needle.autograd.tuples import GradientTuple, TensorTuple, as_tuple
from needle.autograd.vjp import vjp
from needle.backend import Array, Arrays, Device
from needle.fusion import Composite, plans
from needle.fusion.composite import on_arrays
from needle.ops.linalg import linear
from needle.ops.shapes import stack

State = tuple[Tensor, ...]  # (h,), or an LSTM's (h, c)

CACHE_LINE = 64  # bytes
MIN_BATCH_TO_PACK = 5  # a smaller batch is multiplied fastest by the weight as it lies
STEPS_IN_A_PLAN = 8  # enough to hide Python, and few enough that all lengths share a few plans


class CellType(NamedTuple):
    update: Callable[..., State]  # from the gates and the state, to the next state
    gates: int  # in each sum
    sums: int = 1
    states: int = 1
    # Completes `update`, if one part of the state comes from another, as an LSTM's h does from c.
    # The graph must show that to a program that differentiates by c.
    finish: Callable[..., State] = lambda *state: state

    def advance(self, *gates_and_state: Tensor) -> State:
        return self.finish(*self.update(*gates_and_state))

    def split(self, inputs: Sequence[Any]) -> list[Any]:
        """The arguments of `update`, from the sums and the state, as tensors or as arrays."""
        width = inputs[0].shape[-1] // self.gates
        starts = range(0, self.gates * width, width)
        gates = [x[..., i : i + width] for x in inputs[: self.sums] for i in starts]
        return [*gates, *inputs[self.sums :]]


class CellUpdate(Composite):
    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def formula(self, *sums_and_state: Tensor) -> State:
        return self.cell.update(*self.cell.split(sums_and_state))


def step(
    cell: CellType,
    weight: Tensor,
    sums: Sequence[Any],
    state: State,
    projection: Tensor | None = None,
) -> State:
    total = linear(state[0], weight, sums[0], transposed=True)
    h, *others = cell.finish(*as_tuple(CellUpdate(cell)(total, *sums[1:], *state)))
    return h if projection is None else linear(h, projection, None, transposed=True), *others


def _step_by_step(
    cell: CellType, weight: Tensor, sums: Sequence[Tensor], state: State, projection: Tensor | None
) -> State:
    states = [state]
    for t in range(len(sums[0])):
        states.append(step(cell, weight, [x[t] for x in sums], states[-1], projection))
    return tuple(stack(history) for history in zip(*states, strict=True))


def unroll(
    cell: CellType, weight: Tensor, sums: Sequence[Tensor], state: State, projection: Tensor | None
) -> State:
    """The history of each part of the state, from the given one on: (length + 1, n, width).

    Each sum is (length, n, gates * width).
    """
    if projection is not None or any(x.dtype != weight.dtype for x in (*sums, *state)):
        return _step_by_step(cell, weight, sums, state, projection)
    *histories, _ = Unrolled(cell)(weight, *sums, *state)
    return tuple(histories)


def _packed(device: Device, weight: Array, length: int, batch: int) -> Array:
    """If that repays, a copy whose rows are an odd number of cache lines apart, to spread them."""
    if length == 1 or batch < MIN_BATCH_TO_PACK:
        return weight
    (rows, columns), line = weight.shape, CACHE_LINE // weight.dtype.itemsize
    packed = device.empty((rows, (math.ceil(columns / line) | 1) * line), weight.dtype)[:, :columns]
    device.map("copy", packed, weight)
    return packed


class Unrolled(Composite):
    """Its outputs are the history of h, and of any c, from the first state: (length + 1, n, width).

    `formula` says what they are, and gives the higher derivatives. But the values and the gradient
    come from a plan for a few time steps, each run of which fills in its own part of large arrays.
    A last output, which only that gradient reads, is the first sum with its products added.
    """

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def formula(self, weight: Tensor, *inputs: Tensor) -> State:
        sums, state = inputs[: self.cell.sums], inputs[self.cell.sums :]
        return _step_by_step(self.cell, weight, sums, state, None)

    def compute_on(self, device: Device, arrays: Arrays) -> Arrays:
        weight, *inputs = arrays
        sums, state = inputs[: self.cell.sums], inputs[self.cell.sums :]
        length, batch, _ = sums[0].shape
        histories = [device.empty((length + 1, *x.shape), weight.dtype) for x in state]
        totals = device.empty(sums[0].shape, weight.dtype)
        weight = _packed(device, weight.swapaxes(0, 1), length, batch)
        for history, initial in zip(histories, state, strict=True):
            device.map("copy", history[0], initial)
        for first in range(0, length, STEPS_IN_A_PLAN):
            last = first + STEPS_IN_A_PLAN
            chunks = [x[first:last] for x in (totals, *sums)]
            chunks += [history[first : last + 1] for history in histories]
            plans.run(self._steps, device, [weight, *chunks], Unrolled, self.cell)
        return *histories, totals

    def _steps(self, device: Device, arrays: Arrays) -> Arrays:
        weight, totals, addends, *others = arrays
        histories = others[self.cell.sums - 1 :]
        for t, total in enumerate(totals):
            device.matmul(total, histories[0][t], weight, precision.bfloat16)
            device.map("add", total, total, addends[t])
            inputs = self.cell.split([total, *(x[t] for x in others)])
            state = on_arrays(self.cell.advance, device, inputs)
            for history, new in zip(histories, state, strict=True):
                device.map("copy", history[t + 1], new)
        return ()

    def gradient(self, grads: GradientTuple, node: TensorTuple) -> Tensor | Gradients:
        if mode.grad:
            return super().gradient(grads[:-1], node)
        weight, _, *other_sums = node.inputs[: 1 + self.cell.sums]
        *histories, totals = node.outputs
        pairs = zip(grads[:-1], histories, strict=True)
        dhistories = [zero_gradient(y) if grad is None else grad for grad, y in pairs]
        op = BackpropagationThroughTime(self.cell)
        dinputs = op(weight, totals, *other_sums, *histories, *dhistories)
        if not needed(node)[0]:
            return None, *dinputs
        return dinputs[0].flatten(0, 1).T @ histories[0][:-1].flatten(0, 1), *dinputs


class BackpropagationThroughTime(KernelOp):
    """The gradients of Unrolled's sums and of its first state.

    Its inputs are the weight, the sums, the histories, and the histories' gradients.
    """

    differentiable = False

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def compute_on(self, device: Device, arrays: Arrays) -> Arrays:
        weight, *sequences = arrays
        totals = sequences[0]
        weight = _packed(device, weight, *totals.shape[:2])
        dsums = [device.empty(totals.shape, totals.dtype) for _ in range(self.cell.sums)]
        dstate: Sequence[Any] = [x[-1] for x in sequences[-self.cell.states :]]
        for first in reversed(range(0, len(totals), STEPS_IN_A_PLAN)):
            steps = slice(first, min(first + STEPS_IN_A_PLAN, len(totals)))
            chunks = [x[steps] for x in (*dsums, *sequences)]
            arrays = weight, *chunks, *dstate
            dstate = plans.run(self._steps, device, arrays, type(self), self.cell)
        return *dsums, *dstate

    def _steps(self, device: Device, arrays: Arrays) -> Arrays:
        """Fill in the sums' gradients, and take the state's from after these steps to before."""
        cell, (weight, *rest) = self.cell, arrays
        dsums, rest = rest[: cell.sums], rest[cell.sums :]
        inputs, rest = rest[: cell.sums + cell.states], rest[cell.sums + cell.states :]
        dhistories, dstate = rest[: cell.states], rest[cell.states :]
        for t in reversed(range(len(dsums[0]))):
            arguments = cell.split([x[t] for x in inputs])
            grads = on_arrays(self._update_gradient, device, [*dstate, *arguments])
            dgates, through_update = grads[: -cell.states], grads[-cell.states :]
            for target, dgate in zip(cell.split([x[t] for x in dsums]), dgates, strict=True):
                device.map("copy", target, dgate)
            dh = device.empty(dstate[0].shape, weight.dtype)
            device.matmul(dh, dsums[0][t], weight, precision.bfloat16)
            device.map("add", dh, dh, dhistories[0][t])
            dstate = [dh, *(x[t] for x in dhistories[1:])]
            for i, partial in enumerate(through_update):
                if partial is not None:
                    dstate[i] = device.apply("add", dstate[i], partial)
        return dstate

    def _update_gradient(self, *tensors: Tensor) -> Gradients:
        """From the next state's gradients and the arguments of `update`, to their gradients."""
        dstate, arguments = tensors[: self.cell.states], tensors[self.cell.states :]
        state = enable_grad().call(self.cell.advance, *(x.requires_grad_() for x in arguments))
        grads = vjp(state, dstate, arguments)
        return [grads.get(x) for x in arguments]
