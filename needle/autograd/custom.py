"""Users' own ops: running their numpy code, and holding their rules to what needle's promise."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from needle.autograd.modes import mode
from needle.autograd.tensor import Tensor
from needle.backend import Array, Arrays, Device

if TYPE_CHECKING:
    from needle.autograd.op import Gradients, TensorOp

State = dict[str, Any]


def compute_on_host(op: TensorOp, device: Device, arrays: Arrays) -> tuple[Array, State]:
    """`compute` may store what its gradient needs on the op, so the node keeps the op's state."""
    before = dict(vars(op))
    result = device.call(op.compute, *arrays)
    after = dict(vars(op))
    if not _holds(before, after):
        for listener in mode.listeners:
            listener.op_changed(op)
    return result, after


def _holds(state: State, entries: State) -> bool:
    return all(name in state and state[name] is value for name, value in entries.items())


def checked_gradient(op: TensorOp, grad: Tensor, node: Tensor) -> Gradients:
    if not _holds(vars(op), node.saved):  # the op has run again since, or has been changed
        op = copy.copy(op)
        vars(op).update(node.saved)
    parts = op.gradient_as_tuple(grad, node)

    rule = f"{type(op).__name__}.gradient"
    if len(parts) != len(node.inputs):
        raise ValueError(f"{rule} returned {len(parts)} gradients for {len(node.inputs)} inputs")
    if all(part is None for part in parts):
        raise TypeError(f"{rule} returned no gradient")
    for x, tracked, part in zip(node.inputs, node.tracked, parts, strict=True):
        if part is not None and not isinstance(part, Tensor):
            raise TypeError(f"{rule} must return Tensors, not {type(part).__name__}")
        if part is not None and tracked and part.shape != x.shape:
            raise ValueError(f"{rule} returned shape {part.shape} for an input of shape {x.shape}")
    # A rule that makes a tensor from numpy gets it on the default device.
    return [p if p is None else p.to(x.device) for x, p in zip(node.inputs, parts, strict=True)]
