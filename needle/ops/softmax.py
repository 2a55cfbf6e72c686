"""softmax, logsumexp, and softmax fused with the cross-entropy loss."""

import math

from needle.autograd import Gradients, KernelOp, Operand, Tensor
from needle.autograd.tuples import GradientTuple, TensorTuple
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import floating
from needle.backend.shapes import Axes
from needle.fusion import Composite, planned_gradient
from needle.ops.binary import multiply_no_nan
from needle.ops.comparisons import where
from needle.ops.reductions import CompositeReduction, Max, Summation, summation, with_axes
from needle.ops.shapes import reshape
from needle.ops.unary import exp, log


def _shift(a: Tensor, axes: Shape) -> Tensor:
    """What to subtract so that exp cannot overflow. No derivative depends on it."""
    largest = Max if a.numel() else Summation
    return largest(axes, keepdims=True)(a.detach().to(floating(a.dtype)))


class LogSumExp(CompositeReduction):
    def formula(self, a: Tensor) -> Tensor:
        shift = _shift(a, self.axes)
        shift = where(abs(shift) == math.inf, 0, shift)
        total = summation(exp(a - shift), self.axes, self.keepdims)
        is_empty = total == 0  # log's derivative is infinite there, and would turn exp's 0 into NaN
        return where(is_empty, -math.inf, log(total + is_empty)) + reshape(shift, total.shape)


def logsumexp(
    a: Operand,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    axis: Axes = None,
    dim: Axes = None,
    keepdim: bool = False,
) -> Tensor:
    """Compute log(sum(exp(a))) over `axes`, by default all, without overflow."""
    a, axes = with_axes("logsumexp", a, axes, axis, dim)
    return LogSumExp(axes, keepdims or keepdim)(a)


def _softmax_backward(grad: Tensor, result: Tensor, axes: Shape) -> Tensor:
    return result * (grad - summation(grad * result, axes, True))


class Softmax(Composite):
    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def formula(self, a: Tensor) -> Tensor:
        weights = exp(a - _shift(a, self.axes))
        return weights / summation(weights, self.axes, True)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return _softmax_backward(grad, node, self.axes)


def softmax(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """Turn logits into probabilities, exp(a) / sum(exp(a)), by default along the last axis."""
    a, axes = with_axes("softmax", a, -1 if axes is axis is dim is None else axes, axis, dim)
    return Softmax(axes)(a)


class LogSoftmax(Softmax):
    def formula(self, a: Tensor) -> Tensor:
        shifted = a - _shift(a, self.axes)
        return shifted - log(summation(exp(shifted), self.axes, True))

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad - multiply_no_nan(exp(node), summation(grad, self.axes, True))


def logsoftmax(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """The logarithm of `softmax`, by default along the last axis, without overflow or underflow."""
    a, axes = with_axes("logsoftmax", a, -1 if axes is axis is dim is None else axes, axis, dim)
    return LogSoftmax(axes)(a)


def without_ignored(labels: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor | None]:
    """The labels, with class 0 standing in for those that are ignored; and which ones count."""
    if ignore_index is None:
        return labels, None
    is_counted = labels.long() != ignore_index
    return where(is_counted, labels, 0), is_counted


class _SoftmaxLossKernel(KernelOp):
    differentiable = False

    def compute_on(self, device: Device, arrays: Arrays) -> tuple[Array, Array]:
        logits, labels = arrays
        logits = device.cast(logits, floating(logits.dtype))
        losses = device.empty(labels.shape, logits.dtype)
        derivatives = device.empty(logits.shape, logits.dtype)
        device.softmax_loss(losses, derivatives, logits, labels)
        return losses, derivatives


class SoftmaxCrossEntropy(Composite):
    """From (n, classes) logits and (n,) labels: each row's loss or their mean, and the derivatives.

    The second output is softmax(logits) - one_hot(labels), which the kernel gets almost for free.
    """

    def __init__(self, mean: bool, ignore_index: int | None = None) -> None:
        self.mean, self.ignore_index = mean, ignore_index

    def formula(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        labels, is_counted = without_ignored(labels, self.ignore_index)
        losses, derivatives = _SoftmaxLossKernel()(logits, labels)
        if is_counted is None:
            return losses.mean() if self.mean else losses, derivatives
        losses = where(is_counted, losses, 0)
        return losses.sum() / is_counted.sum() if self.mean else losses, derivatives

    def gradient(self, grads: GradientTuple, node: TensorTuple) -> Gradients:
        (dloss, dderivatives), (logits, labels), dlogits = grads, node.inputs, None
        if dloss is not None:
            dlogits = _ScaleRows(self.mean, self.ignore_index)(node.output(1), dloss, labels)
        if dderivatives is not None:  # only from the second order on
            partial = _softmax_backward(dderivatives, softmax(logits), (1,))
            dlogits = partial if dlogits is None else dlogits + partial
        return dlogits, None


class _ScaleRows(Composite):
    """Multiplies each row's derivatives by the gradient of that row's loss."""

    def __init__(self, mean: bool, ignore_index: int | None) -> None:
        self.mean, self.ignore_index = mean, ignore_index

    def formula(self, derivatives: Tensor, dloss: Tensor, labels: Tensor) -> Tensor:
        _, is_counted = without_ignored(labels, self.ignore_index)
        if self.mean:
            dloss = dloss / (len(labels) if is_counted is None else is_counted.sum())
        if is_counted is not None:
            dloss = where(is_counted, dloss, 0)
        return multiply_no_nan(derivatives, dloss[:, None] if dloss.ndim else dloss)
