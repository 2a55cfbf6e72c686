"""Changes in place. They are never part of a graph, and the backward pass hears of each."""

from typing import Any

import numpy as np

from needle.arrays import broadcast, broadcast_shapes
from needle.autograd import Operand, Tensor, as_tensors
from needle.backend import Array, Shape
from needle.modes import mode
from needle.ops import elementwise
from needle.ops.indexing import select
from needle.writes import note_write


def _source(op: str, a: Tensor, value: Operand, shape: Shape) -> Array:
    """The values to write to a part of `a` that has this shape."""
    value = as_tensors(a, value)[1]
    if mode.grad and (a.requires_grad or value.requires_grad):
        raise RuntimeError(
            f"{op}: a change in place has no gradient. To update weights, do it under "
            "ndl.no_grad(); inside a model, build a new tensor, as with where, cat or x = x + y"
        )
    if value.device is not a.device:
        raise ValueError(
            f"{op}: the tensors are on different devices, {a.device} and {value.device}"
        )
    if not a._array.flags.writeable:
        raise ValueError(f"{op}: the tensor is a broadcast, or shares a read-only array")
    array = value._array
    while array.ndim > len(shape) and array.shape[0] == 1:
        array = array[0, ...]
    if broadcast_shapes(op, shape, array.shape) != shape:
        raise ValueError(f"{op}: cannot write the shape {value.shape} into the shape {shape}")
    return a.device.copy(array) if np.may_share_memory(array, a._array) else array


def assign(a: Tensor, key: Any, value: Operand) -> Tensor:
    chosen = select(a, key)
    target = a._array[chosen.slices]
    if chosen.indices:
        shape = tuple(chosen.gathered[axis] for axis in chosen.put_back)
        values = broadcast(_source("assignment", a, value, shape), shape)
        target = target.transpose(chosen.to_front)
        rows = len(chosen.indices[0]), *target.shape[len(chosen.indices) :]
        values = a.device.reshape(values.transpose(np.argsort(chosen.put_back)), rows)
        a.device.scatter("copy", target, values, *chosen.indices)
    else:
        a.device.map("copy", target, _source("assignment", a, value, target.shape))
    note_write(a._array)
    return a


def update(op: str, a: Tensor, value: Operand) -> Tensor:
    """`a += value` and its kin. Where that must be part of a graph, it is `a = a + value`."""
    value = as_tensors(a, value)[1]
    is_weight = a.requires_grad and a.op is None
    if mode.grad and (a.requires_grad or value.requires_grad) and not is_weight:
        result: Tensor = getattr(elementwise, op)(a, value)
        return result
    return update_in_place(op, a, value)


def update_in_place(op: str, a: Tensor, value: Operand) -> Tensor:
    values = _source(op, a, value, a.shape)
    if a.dtype.kind != "f" and (values.dtype.kind == "f" or op == "divide"):
        raise TypeError(f"{op}: the result is floating point, and the tensor holds {a.dtype}")
    a.device.map(op, a._array, a._array, values)
    note_write(a._array)
    return a
