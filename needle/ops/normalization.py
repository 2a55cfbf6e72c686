"""Standardising: (x - mean) / sqrt(variance + eps), then perhaps a scale and a shift."""

import math
from collections.abc import Sequence

from needle.autograd import Gradients, Tensor
from needle.autograd.modes import mode
from needle.backend import Shape
from needle.fusion import Composite
from needle.ops.functions import rsqrt
from needle.ops.reductions import Mean, Summation
from needle.ops.shapes import stack


def _moments(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
    mean = Mean(axes, keepdims=True)(x)
    return mean, Mean(axes, keepdims=True)((x - mean) ** 2)


def _affine(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def held_still(statistic: Tensor) -> Tensor:
    """A copy if there may be a backward pass, since training may move the statistic before it."""
    return statistic.clone() if mode.grad else statistic


class Moments(Composite):
    """The mean and the biased variance, stacked."""

    differentiable = False

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def formula(self, x: Tensor) -> Tensor:
        return stack(_moments(x, self.axes))


class Standardise(Composite):
    """By a given mean and variance. Any weight and bias have their shape."""

    def __init__(self, axes: Shape, eps: float) -> None:
        self.axes, self.eps = axes, eps

    def formula(self, x: Tensor, mean: Tensor, variance: Tensor, *affine: Tensor) -> Tensor:
        return _affine(x - mean, _affine(rsqrt(variance + self.eps), *affine[:1]), *affine[1:])


class StandardiseChannels(Standardise):
    """By a given mean and variance, which like any weight and bias are vectors for axis 1."""

    def formula(self, x: Tensor, *vectors: Tensor) -> Tensor:
        return super().formula(x, *(v.reshape(len(v), *[1] * (x.ndim - 2)) for v in vectors))


class StandardiseByOwn(Standardise):
    """The mean and the variance are those of x, detached, and this rule accounts for them.

    It takes two sums over x, where differentiating the formula step by step would take six.
    """

    def pull_back(
        self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        x, mean, variance, *affine = inputs
        if mode.grad:  # the next order needs them as functions of x
            mean, variance = _moments(x, self.axes)
        total, count = Summation(self.axes, keepdims=True), math.prod(x.shape[i] for i in self.axes)
        scale = rsqrt(variance + self.eps)
        for_bias, for_weight = total(grad), total(grad * (x - mean)) * scale
        level, tilt, gain = (
            for_bias / count,
            for_weight * scale / count,
            _affine(scale, *affine[:1]),
        )
        # Neither a shift nor a stretch of x changes the result, so those parts of `grad` go.
        for_x = (grad - level - (x - mean) * tilt) * gain if wanted[0] else None
        for_affine = zip((for_weight, for_bias), affine, strict=False)
        return for_x, None, None, *(part.reshape(like.shape) for part, like in for_affine)


class LayerNorm(Composite):
    """By x's own moments, with a weight and a bias that may vary along the axes."""

    def __init__(self, axes: Shape, eps: float) -> None:
        self.axes, self.eps = axes, eps

    def formula(self, x: Tensor, *affine: Tensor) -> Tensor:
        moments = _moments(x.detach(), self.axes)
        return _affine(StandardiseByOwn(self.axes, self.eps)(x, *moments), *affine)


class RMSNorm(LayerNorm):
    def formula(self, x: Tensor, *affine: Tensor) -> Tensor:
        return _affine(x * rsqrt(Mean(self.axes, keepdims=True)(x**2) + self.eps), *affine)
