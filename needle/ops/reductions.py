"""Reductions, and the softmax family.

They take `axes` and `keepdims`, and also numpy's `axis` and PyTorch's `dim` and `keepdim`.
"""

import builtins
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from needle.arrays import as_axes, as_axis, float32, floating
from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensors, wrap
from needle.backend import Array, Shape
from needle.modes import mode
from needle.ops.elementwise import DivScalar, exp, log, sqrt, where
from needle.ops.shapes import BroadcastTo, Reshape, one_axis, reduce_to, reshape


def _resolve(
    op: str,
    a: Operand,
    axes: Any = None,
    keepdims: bool = False,
    *,
    axis: Any = None,
    dim: Any = None,
    keepdim: bool = False,
) -> tuple[Tensor, Shape, bool]:
    if not isinstance(a, Tensor):
        (a,) = as_tensors(a)
    if axis is not None or dim is not None:
        axes = one_axis(op, None, axes=axes, axis=axis, dim=dim)
    return a, as_axes(op, axes, a.ndim), keepdims or keepdim


@functools.lru_cache(maxsize=1024)
def _shapes(shape: Shape, axes: Shape) -> tuple[Shape, Shape, int]:
    """The result's shape with its reduced axes kept and dropped, and the values to each result."""
    kept = tuple(1 if i in axes else n for i, n in enumerate(shape))
    dropped = tuple(n for i, n in enumerate(shape) if i not in axes)
    return kept, dropped, math.prod(shape[i] for i in axes)


class Reduction(KernelOp):
    kernel: str

    def __init__(self, axes: Shape, keepdims: bool = False) -> None:
        self.axes, self.keepdims = axes, keepdims

    def compute(self, a: Array) -> Array:
        self.kept, dropped, self.count = _shapes(a.shape, self.axes)
        if self.count == 0 and self.kernel != "sum":
            raise ValueError(f"{self.kernel}: the input of shape {a.shape} is empty")
        return reduce_to(
            self.device, self.kernel, a, self.kept, self.kept if self.keepdims else dropped
        )

    def restore_axes(self, reduced: Tensor) -> Tensor:
        return Reshape(self.kept)(reduced) if reduced.ndim and not self.keepdims else reduced


class Summation(Reduction):
    kernel = "sum"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return BroadcastTo(node.inputs[0].shape)(self.restore_axes(grad))


def summation(a: Operand, axes: Any = None, keepdims: bool = False, **spelling: Any) -> Tensor:
    """The sum over `axes`, by default all. Integers and bools give int64.

    >>> summation([[1, 2], [3, 4]], axes=0).tolist()
    [4, 6]
    """
    a, axes, keepdims = _resolve("sum", a, axes, keepdims, **spelling)
    return Summation(axes, keepdims)(a)


class Mean(Summation):
    def compute(self, a: Array) -> Array:
        total = super().compute(a)
        out = total if total.dtype.kind == "f" else self.device.empty(total.shape, float32)
        self.device.map("divide", out, total, self.count)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return super().gradient(DivScalar(self.count)(grad), node)


def mean(a: Operand, axes: Any = None, keepdims: bool = False, **spelling: Any) -> Tensor:
    """The mean over `axes`, by default all."""
    a, axes, keepdims = _resolve("mean", a, axes, keepdims, **spelling)
    return Mean(axes, keepdims)(a)


def var(
    a: Operand,
    axes: Any = None,
    keepdims: bool = False,
    *,
    correction: float = 1,
    unbiased: bool = True,
    **spelling: Any,
) -> Tensor:
    """sum((a - mean)^2) / (n - correction). The default is unbiased, as in PyTorch."""
    a, axes, keepdims = _resolve("var", a, axes, keepdims, **spelling)
    freedom = _shapes(a.shape, axes)[2] - (correction if unbiased else 0)
    squares = (a - Mean(axes, keepdims=True)(a)) ** 2
    return Summation(axes, keepdims)(squares) / builtins.max(freedom, 0)


def std(a: Operand, axes: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
    """The square root of `var`."""
    return sqrt(var(a, axes, keepdims, **options))


class Max(Reduction):
    kernel = "max"

    def compute(self, a: Array) -> Array:
        return self.device.cast(super().compute(a), a.dtype)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        winners = a == self.restore_axes(node)
        return self.restore_axes(grad) / summation(winners, self.axes, True) * winners


class Min(Max):
    kernel = "min"


class Argmax(Reduction):
    kernel = "argmax"


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _extreme(op: type[Max], a: Operand, positional: tuple[Any, ...], **options: Any) -> Any:
    if positional:
        raise TypeError(
            f"{op.kernel}: write axes= for the values, or dim= for PyTorch's (values, indices); "
            f"to compare two tensors, use {op.kernel}imum"
        )
    a, axes, keepdims = _resolve(op.kernel, a, **options)
    if options.get("dim") is None:
        return op(axes, keepdims)(a)
    axis = as_axis(op.kernel, options["dim"], a.ndim)
    best = op(axes, keepdims=True)(a.detach())
    indices = argmax((a == best) | (a != a), axis, keepdims=True)
    positions = np.arange(a.shape[axis]).reshape(-1, *[1] * (a.ndim - axis - 1))
    values = summation(where(indices == positions, a, 0), axis, keepdims).to(a.dtype)
    return Extremes(values, reshape(indices, values.shape))


def max(a: Operand, *positional: Any, **options: Any) -> Any:
    """The largest values with `axes=`; ties share the gradient.

    With `dim=` it is PyTorch's pair (values, indices), and the first of a tie gets the gradient.
    """
    return _extreme(Max, a, positional, **options)


def min(a: Operand, *positional: Any, **options: Any) -> Any:
    """The smallest values, in the manner of `max`."""
    return _extreme(Min, a, positional, **options)


def argmax(a: Operand, axes: Any = None, keepdims: bool = False, **spelling: Any) -> Tensor:
    """The position of the first largest value, counted in row-major order over `axes`."""
    a, axes, keepdims = _resolve("argmax", a, axes, keepdims, **spelling)
    return Argmax(axes, keepdims)(a.detach())


def _top(a: Tensor, axes: Shape) -> Tensor:
    """What to subtract so that exp cannot overflow. No slope depends on it."""
    largest = Max if a.numel() else Summation
    return largest(axes, keepdims=True)(a.detach().to(floating(a.dtype)))


def logsumexp(a: Operand, axes: Any = None, keepdims: bool = False, **spelling: Any) -> Tensor:
    """log(sum(exp(a))), without overflow."""
    a, axes, keepdims = _resolve("logsumexp", a, axes, keepdims, **spelling)
    top = _top(a, axes)
    top = where(abs(top) == math.inf, 0, top)
    total = summation(exp(a - top), axes, keepdims)
    return log(total) + reshape(top, total.shape)


def softmax(a: Operand, axes: Any = None, *, axis: Any = None, dim: Any = None) -> Tensor:
    """exp(a) / sum(exp(a)), by default along the last axis."""
    a, axes, _ = _resolve("softmax", a, one_axis("softmax", -1, axes=axes, axis=axis, dim=dim))
    weights = exp(a - _top(a, axes))
    return weights / summation(weights, axes, True)


def logsoftmax(a: Operand, axes: Any = None, *, axis: Any = None, dim: Any = None) -> Tensor:
    """log(softmax(a)), without overflow or underflow."""
    axes = one_axis("logsoftmax", -1, axes=axes, axis=axis, dim=dim)
    a, axes, _ = _resolve("logsoftmax", a, axes)
    shifted = a - _top(a, axes)
    return shifted - log(summation(exp(shifted), axes, True))


class SoftmaxCrossEntropy(KernelOp):
    """Each row's loss, from (n, classes) logits and (n,) labels."""

    def compute(self, logits: Array, labels: Array) -> Array:
        logits = self.device.cast(logits, floating(logits.dtype))
        losses = self.device.empty(labels.shape, logits.dtype)
        self.slopes = self.device.empty(logits.shape, logits.dtype)
        self.device.softmax_loss(losses, self.slopes, logits, labels)
        return losses

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        logits, labels = node.inputs
        if mode.grad:  # the kernel's slopes are constants, which would make the next order 0
            slopes = softmax(logits) - (labels[:, None] == np.arange(logits.shape[1]))
        else:
            slopes = wrap(self.slopes, grad.device)
        return slopes * Reshape((len(labels), 1))(grad), None
