"""Losses as modules. `reduction` is "mean", "sum" or "none"."""

from needle.autograd import Operand, Tensor
from needle.nn import functional as F
from needle.nn.layer import Layer
from needle.utils.arguments import Fixed


class Loss(Layer):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = F.check_reduction(reduction)


class SoftmaxLoss(Loss):
    """Cross-entropy, from (n, classes) logits and (n,) class indices."""

    weight, ignore_index, label_smoothing = Fixed(None), Fixed(-100), Fixed(0.0)

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(self, logits: Operand, labels: Operand) -> Tensor:
        return F.cross_entropy(logits, labels, reduction=self.reduction)


class MSELoss(Loss):
    """(prediction - target)^2. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return F.mse_loss(prediction, target, reduction=self.reduction)


class L1Loss(Loss):
    """|prediction - target|. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return F.l1_loss(prediction, target, reduction=self.reduction)


class BCEWithLogitsLoss(Loss):
    """Binary cross-entropy, from logits and targets in [0, 1]. The shapes must be equal."""

    weight, pos_weight = Fixed(None), Fixed(None)

    def forward(self, logits: Operand, target: Operand) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, target, reduction=self.reduction)
