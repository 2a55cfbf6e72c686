"""softmax, logsumexp, and softmax fused with the cross-entropy loss."""

import math

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.modes import mode
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import floating
from needle.backend.shapes import Axes, as_axes, one_axis
from needle.fusion import Composite
from needle.ops.binary import multiply_no_nan
from needle.ops.comparisons import where
from needle.ops.reductions import Max, Summation, summation, with_axes
from needle.ops.shapes import reshape
from needle.ops.unary import exp, log


def _top(a: Tensor, axes: Shape) -> Tensor:
    """What to subtract so that exp cannot overflow. No slope depends on it."""
    largest = Max if a.numel() else Summation
    return largest(axes, keepdims=True)(a.detach().to(floating(a.dtype)))


def logsumexp(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """log(sum(exp(a))), without overflow."""
    a, axes = with_axes("logsumexp", a, axes, axis, dim)
    top = _top(a, axes)
    top = where(abs(top) == math.inf, 0, top)
    total = summation(exp(a - top), axes, keepdims or keepdim)
    nothing = total == 0  # log's slope is infinite there, and would turn exp's 0 into NaN
    return where(nothing, -math.inf, log(total + nothing)) + reshape(top, total.shape)


class Softmax(Composite):
    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def formula(self, a: Tensor) -> Tensor:
        weights = exp(a - _top(a, self.axes))
        return weights / summation(weights, self.axes, True)

    def read_by_gradient(self, node: Tensor) -> tuple[Tensor]:
        return (node,)

    def pull_back(self, grad: Tensor, result: Tensor, *unused: object) -> Gradients:
        return [result * (grad - summation(grad * result, self.axes, True))]


def softmax(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """exp(a) / sum(exp(a)), by default along the last axis."""
    a = as_tensor(a)
    axes = as_axes("softmax", one_axis("softmax", -1, axes=axes, axis=axis, dim=dim), a.ndim)
    return Softmax(axes)(a)


class LogSoftmax(Softmax):
    def formula(self, a: Tensor) -> Tensor:
        shifted = a - _top(a, self.axes)
        return shifted - log(summation(exp(shifted), self.axes, True))

    def pull_back(self, grad: Tensor, result: Tensor, *unused: object) -> Gradients:
        return [grad - multiply_no_nan(exp(result), summation(grad, self.axes, True))]


def logsoftmax(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """log(softmax(a)), without overflow or underflow."""
    a = as_tensor(a)
    axes = as_axes("logsoftmax", one_axis("logsoftmax", -1, axes=axes, axis=axis, dim=dim), a.ndim)
    return LogSoftmax(axes)(a)


class SoftmaxCrossEntropy(KernelOp):
    """Each row's loss, from (n, classes) logits and (n,) labels. The node saves the slopes."""

    def compute_on(self, device: Device, arrays: Arrays) -> tuple[Array, Array]:
        logits, labels = arrays
        logits = device.cast(logits, floating(logits.dtype))
        losses = device.empty(labels.shape, logits.dtype)
        slopes = device.empty(logits.shape, logits.dtype)
        device.softmax_loss(losses, slopes, logits, labels)
        return losses, slopes

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        logits, labels = node.inputs
        if not mode.grad:
            return ScaleRows(node.saved)(grad), None
        # The saved slopes are constants, which would make the next order 0.
        slopes = softmax(logits) - (labels[:, None] == np.arange(logits.shape[1]))
        return multiply_no_nan(slopes, grad[:, None]), None


class ScaleRows(KernelOp):
    """A constant matrix, with each row multiplied by its own factor. A factor of 0 gives zeros."""

    differentiable = False

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (factors,) = arrays
        return device.apply("multiply_no_nan", self.matrix, factors[:, None])
