"""Losses."""

# A mixin's members take only tensors, where those of needle's layer also take arrays.
# needle's functions are annotated with its base class, though they return that of their inputs.
# mypy: disable-error-code="misc, return-value"
import warnings
from typing import Any

import numpy as np

from needle import nn
from needle.nn import functional as F
from needle.torch.functions import retyped
from needle.torch.nn.modules.layer import Layer, StatefulLayer
from needle.torch.tensors import Tensor

kl_div = retyped(F.kl_div)


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """`size_average` and `reduce` are the old way to choose a reduction, and take precedence."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def broadcast_pair(input: Any, target: Any) -> tuple[Any, Any]:
    if input.shape == target.shape:
        return input, target
    warnings.warn(
        f"a loss broadcasts the input {input.shape} against the target {target.shape}, which may "
        "compare the wrong pairs; give them one shape",
        stacklevel=3,
    )
    shape = np.broadcast_shapes(input.shape, target.shape)
    return input.broadcast_to(shape), target.broadcast_to(shape)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    return F.mse_loss(*broadcast_pair(input, target), reduction=reduction)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    return F.l1_loss(*broadcast_pair(input, target), reduction=reduction)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    return F.smooth_l1_loss(*broadcast_pair(input, target), reduction=reduction, beta=beta)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    return F.huber_loss(*broadcast_pair(input, target), reduction, delta)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    return F.cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    return F.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=reduction)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    return F.binary_cross_entropy(input, target, weight, reduction=reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    return F.binary_cross_entropy_with_logits(
        input, target, weight, reduction=reduction, pos_weight=pos_weight
    )


class _WeightedLoss(StatefulLayer):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:  # needle's have other names
        return super().forward(input, target)


class _RegressionLoss(Layer):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(*broadcast_pair(input, target))


class MSELoss(_RegressionLoss, nn.MSELoss):
    """The squared error."""

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction)


class L1Loss(_RegressionLoss, nn.L1Loss):
    """The absolute error."""

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction)


class SmoothL1Loss(_RegressionLoss, nn.SmoothL1Loss):
    """Quadratic for errors below `beta`, and linear above."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction, beta=beta)


class HuberLoss(_RegressionLoss, nn.HuberLoss):
    """Quadratic for errors below `delta`, and linear above."""


class KLDivLoss(Layer, nn.KLDivLoss):
    """The Kullback-Leibler divergence. The input holds log-probabilities."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction, log_target=log_target)


class BCELoss(_WeightedLoss, nn.BCELoss):
    """Binary cross-entropy of probabilities."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction, weight=weight)


class BCEWithLogitsLoss(_WeightedLoss, nn.BCEWithLogitsLoss):
    """Binary cross-entropy of logits."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction, weight=weight, pos_weight=pos_weight)


class NLLLoss(_WeightedLoss, nn.NLLLoss):
    """The negative log-likelihood, from log-probabilities."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction, weight=weight, ignore_index=ignore_index)


class CrossEntropyLoss(_WeightedLoss, nn.SoftmaxLoss):
    """Softmax cross-entropy of logits."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        reduction = legacy_reduction(size_average, reduce, reduction)
        super().__init__(
            reduction=reduction,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
        )
