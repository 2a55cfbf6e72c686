"""Users' own ops: running their numpy code, and holding their rules to what needle's promise."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from needle.autograd.modes import mode
from needle.autograd.tensor import Tensor
from needle.autograd.writes import check_current
from needle.backend import Array, Arrays, Device

if TYPE_CHECKING:
    from needle.autograd.op import Gradients, TensorOp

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


def compute_on_host(op: TensorOp, device: Device, arrays: Arrays) -> tuple[Array, Any]:
    calls = _calls.setdefault(id(op), Calls(op))
    with calls.lock:
        before = _state(op, calls.latest)
        result = device.call(op.compute, *arrays)
        calls.latest = after = _state(op, before)
    if changed := {name for name, x in after.items() if x is not before.get(name)}:
        _stored.setdefault(type(op), set()).update(changed)
    return result, (calls, after)


def _gradient_as_it_ran(op: TensorOp, grad: Tensor, node: Tensor) -> Gradients:
    calls, state = node.saved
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


def _gradient_with_graph(op: TensorOp, grad: Tensor, node: Tensor) -> Gradients:
    from needle.autograd import first_order  # which builds on TensorOp

    (_, state), names = node.saved, _stored.get(type(op), ())
    stored = {name: x for name, x in state.items() if name in names}
    return first_order.guarded(lambda: _gradient_as_it_ran(op, grad, node), stored, grad, node)


def checked_gradient(op: TensorOp, grad: Tensor, node: Tensor) -> Gradients:
    check_current(type(op).__name__, (*node.inputs, node))  # it may read them without any op
    parts = (_gradient_with_graph if mode.grad else _gradient_as_it_ran)(op, grad, node)
    rule = f"{type(op).__name__}.gradient"
    if len(parts) != len(node.inputs):
        raise ValueError(f"{rule} returned {len(parts)} gradients for {len(node.inputs)} inputs")
    if all(part is None for part in parts):
        raise TypeError(f"{rule} returned no gradient")
    for x, tracked, part in zip(node.inputs, node.needs_input_grad, parts, strict=True):
        if part is not None and not isinstance(part, Tensor):
            raise TypeError(f"{rule} must return Tensors, not {type(part).__name__}")
        if part is not None and tracked and part.shape != x.shape:
            raise ValueError(f"{rule} returned shape {part.shape} for an input of shape {x.shape}")
    # A rule that makes a tensor from numpy gets it on the default device.
    return [p if p is None else p.to(x.device) for x, p in zip(node.inputs, parts, strict=True)]
