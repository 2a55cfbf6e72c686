"""Elementwise ops that choose between values, and so have kinks."""

import operator
from collections.abc import Callable

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import SCALARS, bool_
from needle.ops.shapes import sum_to


class Relu(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return device.apply("relu", a)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        # Gating by the result, not the input, means that only the result need be stored.
        return Gate()(grad, node)


class Gate(KernelOp):
    """`a`, but 0 where `by`, of the same shape, is not positive."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, by = arrays
        return device.apply("gate", a, by)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return Gate()(grad, node.inputs[1]) if needed(node)[0] else None, None


def relu(a: Operand) -> Tensor:
    """max(a, 0), with slope 0 at 0. NaN stays NaN."""
    return Relu()(a)


class Abs(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return device.apply("abs", a)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * Sign()(node.inputs[0])


class Sign(KernelOp):
    differentiable = False

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return device.apply("sign", a)


def abs(a: Operand) -> Tensor:
    """|a|, with slope 0 at 0."""
    return Abs()(a)


class Where(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.apply("where", *arrays)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (condition, a, b), (_, for_a, for_b) = node.inputs, needed(node)
        return (
            None,
            sum_to(where(condition, grad, 0), a.shape) if for_a else None,
            sum_to(where(condition, 0, grad), b.shape) if for_b else None,
        )


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, else `b`.

    A NaN that is not chosen does not reach the value, but the op that made it may still send NaN
    to the gradient: mask that op's input too.
    """
    if not hasattr(condition, "dtype"):
        condition = np.asarray(condition)
    return Where()(condition if condition.dtype == bool_ else condition != 0, a, b)


def _winners_share(grad: Tensor, loses: Tensor, tied: Tensor) -> Tensor:
    return where(loses, 0, where(tied, grad / 2, grad))


class Maximum(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("maximum", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        return (
            sum_to(_winners_share(grad, a < b, a == b), a.shape) if for_a else None,
            sum_to(_winners_share(grad, b < a, a == b), b.shape) if for_b else None,
        )


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair. A tie splits the gradient evenly."""
    return Maximum()(a, b)


class Minimum(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("minimum", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        return (
            sum_to(_winners_share(grad, a > b, a == b), a.shape) if for_a else None,
            sum_to(_winners_share(grad, b > a, a == b), b.shape) if for_b else None,
        )


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair. A tie splits the gradient evenly."""
    return Minimum()(a, b)


def _limited(a: Tensor, beyond: Callable[..., Tensor], limit: Operand) -> Tensor:
    if issubclass(type(limit), SCALARS) and limit == limit:
        return where(beyond(a, limit), limit, a)
    limit = as_tensor(limit, beside=a)
    return where(beyond(a, limit) | (limit != limit), limit, a)


def clip(a: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit to [min, max]. The slope is 1 inside and on the limits. A limit of NaN gives NaN."""
    result = as_tensor(a)
    if min is None and max is None:
        raise ValueError("clip: give min, max or both")
    if min is not None:
        result = _limited(result, operator.lt, min)
    if max is not None:
        result = _limited(result, operator.gt, max)
    return result
