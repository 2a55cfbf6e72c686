"""Normalization: (x - mean) / sqrt(variance + eps), then perhaps a scale and a shift."""

import math
from collections.abc import Callable, Sequence

from needle.autograd import Gradients, KernelOp, Tensor
from needle.autograd.backward import needed
from needle.autograd.modes import mode
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import float64, floating
from needle.fusion import Composite, planned_gradient
from needle.ops.binary import minimum
from needle.ops.reductions import Mean, Summation, reduced_sizes
from needle.ops.shapes import MIN_SUM_IN_BLOCKS, in_blocks
from needle.ops.unary import rsqrt, sqrt


def _reduce_and_divide(device: Device, op: str, a: Array, axes: Shape, divisor: float) -> Array:
    """In float64, where no total of float32s overflows, and the mean of equal ones is exact."""
    kept = reduced_sizes(a.shape, axes).kept
    total = device.empty(kept, float64)
    device.reduce(op, total, in_blocks(device, op, a, kept) if a.size >= MIN_SUM_IN_BLOCKS else a)
    return device.cast(device.apply("divide", total, divisor), floating(a.dtype))


class PreciseMean(Mean):
    def __init__(self, axes: Shape) -> None:
        super().__init__(axes, keepdims=True)

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        count = reduced_sizes(a.shape, self.axes).values
        return _reduce_and_divide(device, "sum", a, self.axes, count)


class QuadraticMean(KernelOp):
    """sqrt(mean(a^2)), also where the squares overflow."""

    differentiable = False

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        divisor = math.sqrt(reduced_sizes(a.shape, self.axes).values)
        if a.dtype == float64 and divisor:  # whose norm has no wider dtype to stay in range in
            a, divisor = device.apply("multiply", a, 1 / divisor), 1
        return _reduce_and_divide(device, "norm", a, self.axes, divisor)


def _with_eps(root: Tensor, eps: float) -> Tensor:
    """sqrt(root^2 + eps). Where the square overflows, the upper bound is the result."""
    if eps < 0:
        raise ValueError(f"a normalization's eps must be from 0 up, not {eps}")
    return minimum(sqrt(root * root + eps), root + math.sqrt(eps))


class RootMeanSquare(Composite):
    """sqrt(mean(x^2) + eps). Its rule is smooth at 0, where that of QuadraticMean is undefined."""

    def __init__(self, axes: Shape, eps: float) -> None:
        self.axes, self.eps = axes, eps

    def formula(self, x: Tensor) -> Tensor:
        return _with_eps(QuadraticMean(self.axes)(x), self.eps)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (x,) = node.inputs
        return x / node * (grad / reduced_sizes(x.shape, self.axes).values)


def _mean_and_divisor(x: Tensor, axes: Shape, eps: float) -> tuple[Tensor, Tensor]:
    mean = PreciseMean(axes)(x)
    return mean, RootMeanSquare(axes, eps)(x - mean)


def _affine(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalized(x: Tensor, mean: Tensor, scale: Tensor, *affine: Tensor) -> Tensor:
    return _affine(x - mean, _affine(scale, *affine[:1]), *affine[1:])


def snapshot(statistic: Tensor) -> Tensor:
    """A copy if there may be a backward pass, since training may move the statistic before it."""
    return statistic.clone() if mode.grad else statistic


def _by_channel(x: Tensor, vectors: Sequence[Tensor]) -> list[Tensor]:
    """Views of vectors that broadcast along axis 1 of x."""
    return [v.reshape(len(v), *[1] * (x.ndim - 2)) for v in vectors]


class BatchMoments(Composite):
    """For each channel: the mean, the unbiased variance, and sqrt(biased variance + eps)."""

    differentiable = False

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def formula(self, x: Tensor) -> tuple[Tensor, ...]:
        axes = 0, *range(2, x.ndim)
        mean, count = PreciseMean(axes)(x), reduced_sizes(x.shape, axes).values
        std = QuadraticMean(axes)(x - mean)
        moments = mean, std * std * (count / (count - 1)), _with_eps(std, self.eps)
        return tuple(v.flatten() for v in moments)


class NormalizeChannels(Composite):
    """By a given mean and variance, which like any weight and bias are vectors for axis 1."""

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def formula(self, x: Tensor, *vectors: Tensor) -> Tensor:
        mean, variance, *affine = _by_channel(x, vectors)
        return _normalized(x, mean, rsqrt(variance + self.eps), *affine)


class Normalize(Composite):
    """The mean and the divisor are those of x, detached, and this rule accounts for them.

    It takes two sums over x, where differentiating the formula step by step would take six.
    """

    def __init__(self, axes: Shape, eps: float) -> None:
        self.axes, self.eps = axes, eps

    def formula(self, x: Tensor, mean: Tensor, divisor: Tensor, *affine: Tensor) -> Tensor:
        return _normalized(x, mean, 1 / divisor, *affine)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        x, mean, divisor, *affine = node.inputs
        if mode.grad:  # the next order needs them as functions of x
            mean, divisor = _mean_and_divisor(x, self.axes, self.eps)
        total, count = Summation(self.axes, keepdims=True), math.prod(x.shape[i] for i in self.axes)
        scale = 1 / divisor
        dbias, dweight = total(grad), total(grad * (x - mean)) * scale
        dx = None
        if needed(node)[0]:
            # Shifting or scaling x leaves the result unchanged, so those components of `grad` go.
            along_ones, along_x = dbias / count, dweight * scale / count
            gain = _affine(scale, *affine[:1])
            dx = (grad - along_ones - (x - mean) * along_x) * gain
        daffine = zip((dweight, dbias), affine, strict=False)
        return dx, None, None, *(partial.reshape(like.shape) for partial, like in daffine)


class NormalizeBatch(NormalizeChannels):
    """Normalize, by the mean and the divisor that BatchMoments gives."""

    def formula(self, x: Tensor, *vectors: Tensor) -> Tensor:
        return Normalize((0, *range(2, x.ndim)), self.eps)(x, *_by_channel(x, vectors))


def _over_groups(reduce: Callable[[Tensor], Tensor], a: Tensor, groups: int) -> Tensor:
    """Reduce (n, channels, 1...) within each group, and give the result to all its channels."""
    grouped = a.reshape(len(a), groups, a.shape[1] // groups)
    return reduce(grouped).broadcast_to(grouped.shape).reshape(a.shape)


class GroupMoments(Composite):
    """For each channel of each example: its group's mean, and sqrt(variance + eps).

    The pixels are reduced first, since a group's few channels would not fill a vector.
    """

    differentiable = False

    def __init__(self, groups: int, eps: float) -> None:
        self.groups, self.eps = groups, eps

    def formula(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pixels = tuple(range(2, x.ndim))
        mean = _over_groups(PreciseMean((2,)), PreciseMean(pixels)(x), self.groups)
        by_channel = RootMeanSquare(pixels, self.eps)(x - mean)
        return mean, _over_groups(RootMeanSquare((2,), 0.0), by_channel, self.groups)


class NormalizeGroups(Composite):
    """As Normalize, by the moments of groups. The weight and the bias are vectors for axis 1."""

    def __init__(self, groups: int, eps: float) -> None:
        self.groups, self.eps = groups, eps

    def formula(self, x: Tensor, mean: Tensor, divisor: Tensor, *affine: Tensor) -> Tensor:
        return _normalized(x, mean, 1 / divisor, *_by_channel(x, affine))

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        x, mean, divisor, *affine = node.inputs
        if mode.grad:
            mean, divisor = GroupMoments(self.groups, self.eps).formula(x)
        total, count = Summation(tuple(range(2, x.ndim)), keepdims=True), math.prod(x.shape[2:])
        scale, weight = 1 / divisor, _by_channel(x, affine[:1])
        dbias, dweight = total(grad), total(grad * (x - mean)) * scale
        dx = None
        if needed(node)[0]:
            along_ones, along_x = (
                _over_groups(Mean((2,), keepdims=True), _affine(a, *weight), self.groups) / count
                for a in (dbias, dweight * scale)
            )
            dx = (_affine(grad, *weight) - along_ones - (x - mean) * along_x) * scale
        return dx, None, None, *(a.sum(0).flatten() for a in (dweight, dbias)[: len(affine)])


class LayerNorm(Composite):
    """By x's own moments, with a weight and a bias that may vary along the axes."""

    def __init__(self, axes: Shape, eps: float) -> None:
        self.axes, self.eps = axes, eps

    def formula(self, x: Tensor, *affine: Tensor) -> Tensor:
        moments = _mean_and_divisor(x.detach(), self.axes, self.eps)
        return _affine(Normalize(self.axes, self.eps)(x, *moments), *affine)


class DivideByRootMeanSquare(RootMeanSquare):
    """Its rule avoids the derivative of the reciprocal, which underflows for a large x."""

    def _scale(self, x: Tensor) -> Tensor:
        return 1 / RootMeanSquare(self.axes, self.eps)(x)

    def formula(self, x: Tensor) -> Tensor:
        return x * self._scale(x)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        along_result = Mean(self.axes, keepdims=True)(grad * node)
        return (grad - node * along_result) * self._scale(*node.inputs)


class RMSNorm(LayerNorm):
    def formula(self, x: Tensor, *affine: Tensor) -> Tensor:
        return _affine(DivideByRootMeanSquare(self.axes, self.eps)(x), *affine)
