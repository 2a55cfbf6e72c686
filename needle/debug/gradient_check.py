"""Checks gradients against finite differences."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import KernelOp, Tensor
from needle.autograd.backward import youngest_first
from needle.autograd.creation import tensor
from needle.autograd.modes import Using
from needle.autograd.primitives import ErrorNode
from needle.autograd.tuples import producer
from needle.backend import HostArray
from needle.backend.dtypes import float64
from needle.ops.random import generators
from needle.transforms import jacobian, vjp
from needle.utils import trees

Function = Callable[..., Any]

STEP, RELATIVE_TOLERANCE = 1e-6, 1e-5


def _flat(result: Any) -> Tensor:
    return ops.cat([ops.flatten(y) for y in trees.leaves(result)])


def _central_differences(f: Function, inputs: Sequence[Tensor], i: int, step: float) -> HostArray:
    x, columns = Tensor.numpy(inputs[i]), []
    for position in np.ndindex(x.shape):
        sides = x.copy(), x.copy()
        h = step * max(1.0, abs(x[position].item()))
        sides[0][position] += h
        sides[1][position] -= h
        above, below = (
            Tensor.numpy(f(*inputs[:i], tensor(side, device=inputs[i].device), *inputs[i + 1 :]))
            for side in sides
        )
        columns.append((above - below) / (2 * h))
    return np.stack(columns, axis=1)


def _worst_error(
    f: Function, inputs: Sequence[Tensor], names: Sequence[str], of: str
) -> str | None:
    size = abs(Tensor.numpy(f(*inputs)))[:, None]
    for i, (x, name) in enumerate(zip(inputs, names, strict=True)):
        if x.numel() == 0 or size.size == 0:
            continue
        exact = Tensor.numpy(jacobian(f, i)(*inputs)).reshape(len(size), -1)
        coarse, fine = (_central_differences(f, inputs, i, h) for h in (2 * STEP, STEP))
        # Allow for the differences' own errors: rounding, and some of what halving the step shows.
        curvature = np.minimum(abs(coarse - fine), 1e-2 * abs(fine))
        allowed = RELATIVE_TOLERANCE * abs(fine) + curvature + 1e-8 + 2e-9 * size
        error = np.nan_to_num(abs(exact - fine), nan=np.inf)
        if not (error <= allowed).all():
            worst = np.where(error <= allowed, -1, error).argmax()
            row, column = map(int, np.unravel_index(worst, exact.shape))
            element = list(map(int, np.unravel_index(column, x.shape)))
            return (
                f"for {name}, element {element}, and element {row} of the flattened {of}: the "
                f"rules give {exact[row, column]:.9g}, but finite differences give "
                f"{fine[row, column]:.9g}"
            )
    return None


def _save_random_state() -> Callable[[], None]:
    """A function that returns every random stream to the state that it has now."""
    states = [(stream, stream.get_state()) for stream in generators]

    def restore_random_state() -> None:
        for stream, state in states:
            stream.set_state(state)

    return restore_random_state


def _restricted(f: Function, arguments: Sequence[Any], varied: Sequence[int]) -> Function:
    """f of the varied arguments alone, flattened, and with the same random numbers each time."""
    restore_random_state = _save_random_state()

    def restricted(*values: Tensor) -> Tensor:
        restore_random_state()
        given = dict(zip(varied, values, strict=True))
        return _flat(f(*(given.get(i, x) for i, x in enumerate(arguments))))

    return restricted


def _check(
    f: Function, arguments: Sequence[Any], varied: Sequence[int], names: Sequence[str]
) -> str | None:
    g, inputs = _restricted(f, arguments, varied), [arguments[i].detach().double() for i in varied]
    if problem := _worst_error(g, inputs, names, "result"):
        return f"the first derivative is wrong {problem}"

    def gradient(*values: Tensor) -> Tensor:
        return _flat(vjp(g, *values[:-1])[1](values[-1]))

    weights = np.random.default_rng(0).uniform(0.5, 1.5, g(*inputs).shape)
    inputs.append(tensor(weights, device=inputs[0].device))
    if problem := _worst_error(gradient, inputs, [*names, "the incoming gradient"], "gradient"):
        return f"the second derivative is wrong {problem}"
    return None


def _find_faulty_op(result: Tensor) -> str:
    """Check each op alone, on the values that it had. Users' ops are the likelier, and go first."""
    oldest_first = dict.fromkeys(map(producer, reversed(youngest_first(result))))
    nodes = [(node.op, node) for node in oldest_first if node.op]
    for op, node in sorted(nodes, key=lambda pair: isinstance(pair[0], KernelOp)):
        varied = [i for i, x in enumerate(node.inputs) if x.requires_grad and x.dtype.kind == "f"]
        if isinstance(op, ErrorNode) or not varied:
            continue
        inputs = [x.detach() for x in node.inputs]
        if _check(lambda *xs, op=op: copy.copy(op)(*xs), inputs, varied, [""] * len(varied)):
            name = type(op).__name__
            return f"The gradient rule of {name} is wrong, or the op is not differentiable here."
    return "Each op's rule is right: look for detach(), .data or numpy() between them."


def gradcheck(f: Function, *inputs: Any) -> bool:
    """Compare the first and second derivatives of `f` at `inputs` with finite differences.

    It computes in float64, and returns True or raises AssertionError. The error names the input,
    the worst element with both values, and the op at fault. Inputs may be nested in lists and
    dicts, and all the floating-point ones are checked.

    >>> gradcheck(lambda x, w: (x @ w).tanh(), np.ones((2, 3)), np.full((3, 4), 0.1))
    True
    """
    if not callable(f):
        raise TypeError(
            f"gradcheck takes a function and then its inputs, not {type(f).__name__}; "
            "write gradcheck(lambda x: ..., x)"
        )
    flat: list[Any] = []
    names, varied = [], []
    for i, given in enumerate(inputs):
        for j, x in enumerate(parts := trees.leaves(given)):
            if isinstance(x, float | np.floating | np.ndarray):
                x = tensor(np.asarray(x))
            if isinstance(x, Tensor) and x.dtype.kind == "f":
                x = tensor(x, float64, requires_grad=True)
                varied.append(len(flat))
                names.append(f"input {i}" + (f", entry {j}" if len(parts) > 1 else ""))
            flat.append(x)
    if not varied:
        raise TypeError("gradcheck: no input is floating point, so there is nothing to check")

    def unflattened(*values: Any) -> Any:
        return f(*trees.with_leaves(inputs, values))

    restore_random_state = _save_random_state()
    with Using(grad=True, every_op=True), np.errstate(all="ignore"):
        # A function that bypasses its arguments would pass with zeros; a transform refuses it.
        pairs = zip(trees.leaves(inputs), flat, strict=True)
        passed = [given if isinstance(given, Tensor) else x for given, x in pairs]
        vjp(_restricted(unflattened, flat, varied), *(passed[i] for i in varied))
        restore_random_state()
        if problem := _check(unflattened, flat, varied, names):
            raise AssertionError(
                f"gradcheck: {problem}. {_find_faulty_op(_flat(unflattened(*flat)))}"
            )
    restore_random_state()
    return True
