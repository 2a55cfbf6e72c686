"""softmax, and the ops and the loss that are built like it."""

import math

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.modes import mode
from needle.autograd.tensor import wrap
from needle.backend import Array, Device, Shape
from needle.backend.dtypes import floating
from needle.backend.shapes import Axes, as_axes, one_axis
from needle.ops.choices import where
from needle.ops.functions import exp, log
from needle.ops.reductions import Max, Summation, summation, with_axes
from needle.ops.shapes import Reshape, reshape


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
    return log(total) + reshape(top, total.shape)


def softmax(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """exp(a) / sum(exp(a)), by default along the last axis."""
    a = as_tensor(a)
    axes = as_axes("softmax", one_axis("softmax", -1, axes=axes, axis=axis, dim=dim), a.ndim)
    weights = exp(a - _top(a, axes))
    return weights / summation(weights, axes, True)


def logsoftmax(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """log(softmax(a)), without overflow or underflow."""
    a = as_tensor(a)
    axes = as_axes("logsoftmax", one_axis("logsoftmax", -1, axes=axes, axis=axis, dim=dim), a.ndim)
    shifted = a - _top(a, axes)
    return shifted - log(summation(exp(shifted), axes, True))


class SoftmaxCrossEntropy(KernelOp):
    """Each row's loss, from (n, classes) logits and (n,) labels. The node saves the slopes."""

    def compute_on(self, device: Device, logits: Array, labels: Array) -> tuple[Array, Array]:
        logits = device.cast(logits, floating(logits.dtype))
        losses = device.empty(labels.shape, logits.dtype)
        slopes = device.empty(logits.shape, logits.dtype)
        device.softmax_loss(losses, slopes, logits, labels)
        return losses, slopes

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        logits, labels = node.inputs
        if mode.grad:  # the saved slopes are constants, which would make the next order 0
            slopes = softmax(logits) - (labels[:, None] == np.arange(logits.shape[1]))
        else:
            slopes = wrap(node.saved, node.device)
        return slopes * Reshape((len(labels), 1))(grad), None
