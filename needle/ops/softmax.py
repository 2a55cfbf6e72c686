"""softmax, logsumexp, and softmax fused with the cross-entropy loss."""

import math

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.tuples import GradientTuple, TensorTuple
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import floating
from needle.backend.shapes import Axes, as_axes, one_axis
from needle.fusion import Composite, planned_gradient
from needle.ops.binary import multiply_no_nan
from needle.ops.comparisons import where
from needle.ops.reductions import Max, Mean, Summation, summation, with_axes
from needle.ops.shapes import reshape
from needle.ops.unary import exp, log


def _shift(a: Tensor, axes: Shape) -> Tensor:
    """What to subtract so that exp cannot overflow. No derivative depends on it."""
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
    shift = _shift(a, axes)
    shift = where(abs(shift) == math.inf, 0, shift)
    total = summation(exp(a - shift), axes, keepdims or keepdim)
    is_empty = total == 0  # log's derivative is infinite there, and would turn exp's 0 into NaN
    return where(is_empty, -math.inf, log(total + is_empty)) + reshape(shift, total.shape)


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
    """exp(a) / sum(exp(a)), by default along the last axis."""
    a = as_tensor(a)
    axes = as_axes("softmax", one_axis("softmax", -1, axes=axes, axis=axis, dim=dim), a.ndim)
    return Softmax(axes)(a)


class LogSoftmax(Softmax):
    def formula(self, a: Tensor) -> Tensor:
        shifted = a - _shift(a, self.axes)
        return shifted - log(summation(exp(shifted), self.axes, True))

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad - multiply_no_nan(exp(node), summation(grad, self.axes, True))


def logsoftmax(a: Operand, axes: Axes = None, *, axis: Axes = None, dim: Axes = None) -> Tensor:
    """log(softmax(a)), without overflow or underflow."""
    a = as_tensor(a)
    axes = as_axes("logsoftmax", one_axis("logsoftmax", -1, axes=axes, axis=axis, dim=dim), a.ndim)
    return LogSoftmax(axes)(a)


class SoftmaxCrossEntropy(KernelOp):
    """From (n, classes) logits and (n,) labels: each row's loss or their mean, and the derivatives.

    The second output is softmax(logits) - one_hot(labels), which the kernel gets almost for free.
    """

    def __init__(self, mean: bool) -> None:
        self.mean = mean

    def compute_on(self, device: Device, arrays: Arrays) -> tuple[Array, Array]:
        logits, labels = arrays
        logits = device.cast(logits, floating(logits.dtype))
        losses = device.empty(labels.shape, logits.dtype)
        derivatives = device.empty(logits.shape, logits.dtype)
        device.softmax_loss(losses, derivatives, logits, labels)
        return _MEAN.compute_on(device, [losses]) if self.mean else losses, derivatives

    def gradient(self, grads: GradientTuple, node: TensorTuple) -> Gradients:
        (dloss, dderivatives), (logits, _), dlogits = grads, node.inputs, None
        if dloss is not None:
            factors = dloss / len(logits) if self.mean else dloss[:, None]
            dlogits = multiply_no_nan(node.output(1), factors)
        if dderivatives is not None:  # only from the second order on
            partial = _softmax_backward(dderivatives, softmax(logits), (1,))
            dlogits = partial if dlogits is None else dlogits + partial
        return dlogits, None


_MEAN = Mean((0,))
