"""Users' own ops: running their numpy code, and checking what their gradient rules return.

Floats that reach a rule from outside the graph, stored by `compute` or taken through numpy, count
as constants though they depend on the inputs. Such a rule is right at the first order only, so its
second derivative raises.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from needle.autograd.backward import needed
from needle.autograd.inplace import check_current
from needle.autograd.listener import Listener
from needle.autograd.modes import Using, listening, mode
from needle.autograd.op import Gradients, TensorOp
from needle.autograd.primitives import Depends, Upload
from needle.autograd.tensor import Tensor
from needle.autograd.tuples import as_tuple, with_zeros
from needle.backend import Arrays, Device
from needle.utils import trees

State = dict[str, Any]


class Calls:
    """What all the nodes of one op share.

    `compute` may store what its gradient needs on the op, where the next call overwrites it. So
    each node saves the op's state, and its rule runs with whatever later calls changed put back.
    """

    def __init__(self, op: TensorOp) -> None:
        self.op, self.lock = op, threading.RLock()
        self.latest: State = {}


_calls: weakref.WeakValueDictionary[int, Calls] = weakref.WeakValueDictionary()
# For each class of op, the attributes that its `compute` has been seen to change.
_stored: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


def _state(op: TensorOp, copies: State) -> State:
    """The attributes, slots included, with copies of those that can change in place.

    One of the earlier `copies` serves again if it is still right, as a constant array's is.
    """
    parts = object.__getstate__(op)
    attributes, slots = parts if isinstance(parts, tuple) else (parts, None)
    state = {**(attributes or {}), **(slots or {})}
    for name, x in state.items():
        if type(x) in (dict, list, np.ndarray):
            state[name] = x.copy() if _differs(x, copies.get(name)) else copies[name]
    return state


def _differs(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is not b
    if type(a) is np.ndarray:
        return (a.shape, a.dtype, a.tobytes()) != (b.shape, b.dtype, b.tobytes())
    if type(a) is dict:
        return a.keys() != b.keys() or any(a[key] is not b[key] for key in a)
    return type(a) is not list or list(map(id, a)) != list(map(id, b))


def _changes(state: State, other: State) -> State:
    return {name: x for name, x in state.items() if name not in other or _differs(x, other[name])}


def compute(op: TensorOp, device: Device, arrays: Arrays) -> tuple[Any, tuple[Calls, State]]:
    """The result, and the `_op_state` for its node."""
    calls = _calls.setdefault(id(op), Calls(op))
    with calls.lock:
        before = _state(op, calls.latest)
        result = device.call(op.compute, *arrays)
        calls.latest = after = _state(op, before)
    if changed := {name for name, x in after.items() if x is not before.get(name)}:
        _stored.setdefault(type(op), set()).update(changed)
    return result, (calls, after)


def _gradient_as_it_ran(op: TensorOp, grad: Any, node: Tensor) -> Sequence[Any]:
    calls, state = node._op_state
    with calls.lock:
        earlier = _changes(state, calls.latest)
        present = {name: getattr(op, name) for name in earlier if hasattr(op, name)}
        try:
            for name, value in earlier.items():
                setattr(op, name, value)
            return op.gradient_as_tuple(grad, node)
        finally:
            for name, value in present.items():
                setattr(op, name, value)


def _gradient_with_graph(op: TensorOp, grad: Any, node: Tensor) -> Sequence[Any]:
    """The results of the rule, which raise when they are differentiated if that could be wrong."""
    parts = listening(use := _NumpyUse()).call(_gradient_as_it_ran, op, grad, node)
    (_, state), names = node._op_state, _stored.get(type(op), ())
    if use.read_by and not (use.arrays and _are_discrete(use.arrays)):
        cause = f"its gradient takes values out by {use.read_by}"
        hidden = *as_tuple(grad), *node.inputs
    elif floats := [name for name in state if name in names and not _are_discrete(state[name])]:
        cause, hidden = f"its compute stores self.{floats[0]}", node.inputs
    else:
        return parts
    guard = OnceDifferentiable(
        f"{type(op).__name__} has only a first derivative, since {cause}. Write the gradient "
        "in tensor ops on `node` and `node.inputs`, and keep masks as bools"
    )
    return [guard(x.to(node.device), *hidden) if isinstance(x, Tensor) else x for x in parts]


def gradient(grad: Any, node: Tensor) -> Gradients:
    """Run the rule of `node.op`. It gets zeros for an output that has no gradient."""
    op = node.op
    assert op is not None
    check_current(type(op).__name__, (*node.inputs, *node.outputs))  # it may read them with no op
    run = _gradient_with_graph if mode.grad else _gradient_as_it_ran
    # Other nodes may share the gradient, and the rule may change it in place.
    copy = trees.map_leaves(Tensor.clone, with_zeros(grad, node))
    parts = Using(in_backward=False).call(run, op, copy, node)
    rule = f"{type(op).__name__}.gradient"
    if len(parts) != len(node.inputs):
        raise ValueError(f"{rule} returned {len(parts)} gradients for {len(node.inputs)} inputs")
    if all(part is None for part in parts):
        raise TypeError(f"{rule} returned no gradient")
    for x, needs_grad, part in zip(node.inputs, node.needs_input_grad, parts, strict=True):
        if part is not None and not isinstance(part, Tensor):
            raise TypeError(f"{rule} must return Tensors, not {type(part).__name__}")
        if part is not None and needs_grad and part.shape != x.shape:
            raise ValueError(f"{rule} returned shape {part.shape} for an input of shape {x.shape}")
    # A rule that makes a tensor from numpy gets it on the default device.
    return [p if p is None else p.to(x.device) for x, p in zip(node.inputs, parts, strict=True)]


class OnceDifferentiable(Depends):
    """Its first input, which depends on the others in a way that the graph does not know."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        if any(needed(node)[1:]):
            raise RuntimeError(self.reason)
        return super().gradient(grad, node)


class _NumpyUse(Listener):
    """Notes whether a rule takes values out of the graph, and what arrays it brings back."""

    def __init__(self) -> None:
        super().__init__()
        self.read_by: str | None = None
        self.arrays: list[Any] = []

    def leaving_ops(self, what: str) -> None:
        self.read_by = what

    def computed(self, op: TensorOp, inputs: Sequence[Tensor], result: Any) -> None:
        if isinstance(op, Upload):
            self.arrays.append(op.values)


def _are_discrete(values: Any) -> bool:
    """Masks, indices and shapes are piecewise constant, so their derivative really is zero."""
    plain = int | str | slice | range | np.dtype | None
    return all(
        x.dtype.kind in "biu" if hasattr(x, "dtype") else isinstance(x, plain)
        for x in trees.leaves(values)
    )
