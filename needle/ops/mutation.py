"""Changes in place. They are ops that stay outside the graph, and writes.py hears of each."""

from collections.abc import Callable
from typing import Any

from needle.autograd import KernelOp, Operand, Tensor, as_tensor
from needle.autograd.modes import mode
from needle.autograd.slices import Slice
from needle.autograd.writes import note_write
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.shapes import broadcast_shapes, inverse
from needle.ops.indexing import select
from needle.ops.shapes import BroadcastTo, Permute, Reshape


class Write(KernelOp):
    """Given (target, *inputs), writes target = kernel(*inputs, *numbers), with no checks."""

    differentiable = False

    def __init__(self, kernel: str, *numbers: float) -> None:
        self.kernel, self.numbers = kernel, numbers

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        device.map(self.kernel, *arrays, *self.numbers)
        note_write(arrays[0], device)
        return arrays[0]


class Update(KernelOp):
    """target = kernel(target, values), or for "copy" just values, if that is safe."""

    differentiable = False

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        target, values = arrays
        values = _safe_to_write(device, target, values)
        if self.kernel == "copy":
            device.map("copy", target, values)
        else:
            device.map(self.kernel, target, target, values)
        note_write(target, device)
        return target


class Scatter(KernelOp):
    """target[indices] = rows"""

    differentiable = False

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        target, rows, *indices = arrays
        device.scatter("copy", target, _safe_to_write(device, target, rows), *indices)
        note_write(target, device)
        return target


def _safe_to_write(device: Device, target: Array, values: Array) -> Array:
    """The values, copied if writing the target could change them on the way."""
    if not device.storage.is_writable(target):
        raise ValueError(
            "cannot write to a broadcast, or to a tensor that shares a read-only array"
        )
    return device.copy(values) if device.storage.may_overlap(values, target) else values


def _source(op: str, a: Tensor, value: Operand, shape: Shape) -> Tensor:
    """The values to write to a part of `a` that has this shape."""
    given = values = as_tensor(value, beside=a)
    if mode.grad and (a.requires_grad or given.requires_grad):
        raise RuntimeError(
            f"{op}: a change in place has no gradient. To update weights, do it under "
            "ndl.no_grad(); inside a model, build a new tensor, as with where, cat or x = x + y"
        )
    if given.device is not a.device:
        raise ValueError(
            f"{op}: the tensors are on different devices, {a.device} and {given.device}"
        )
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0]
    if values.shape != shape and broadcast_shapes(op, shape, values.shape) != shape:
        raise ValueError(f"{op}: cannot write the shape {given.shape} into the shape {shape}")
    return values


def assign(a: Tensor, key: Any, value: Operand) -> Tensor:
    """a[key] = value"""
    chosen = select(a, key)
    target = Slice(chosen.slices)(a)
    if not chosen.indices:
        Update("copy")(target, _source("assignment", a, value, target.shape))
        return a
    # Run the steps of indexing backwards, to get one row of values for each index.
    shape = tuple(chosen.gathered[axis] for axis in chosen.put_back)
    values = BroadcastTo(shape)(_source("assignment", a, value, shape))
    target = Permute(chosen.to_front)(target)
    rows = len(chosen.indices[0]), *target.shape[len(chosen.indices) :]
    Scatter()(target, Reshape(rows)(Permute(inverse(chosen.put_back))(values)), *chosen.indices)
    return a


def update(kernel: str, a: Tensor, value: Operand) -> Tensor:
    """`a.add_(value)` and its kin."""
    values = _source(kernel, a, value, a.shape)
    if a.dtype.kind != "f" and (values.dtype.kind == "f" or kernel == "divide"):
        raise TypeError(f"{kernel}: the result is floating point, and the tensor holds {a.dtype}")
    Update(kernel)(a, values)
    return a


def augment(op: Callable[[Tensor, Tensor], Tensor], a: Tensor, value: Operand) -> Tensor:
    """`a += value` and its kin. Where that must be part of a graph, it is `a = a + value`."""
    value = as_tensor(value, beside=a)
    is_weight = a.requires_grad and a.op is None
    if mode.grad and (a.requires_grad or value.requires_grad) and not is_weight:
        return op(a, value)
    return update(op.__name__, a, value)
