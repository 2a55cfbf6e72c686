"""Losses. A `reduction` is "mean", "sum" or "none"."""

from needle import ops
from needle.autograd import Operand, Tensor, as_tensors
from needle.backend import Shape
from needle.backend.dtypes import floating
from needle.nn.layer import Layer
from needle.ops.reductions import Mean
from needle.ops.softmaxes import SigmoidCrossEntropy, SoftmaxCrossEntropy
from needle.utils.arguments import Fixed


def check_reduction(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return reduction


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return Mean(tuple(range(losses.ndim)))(losses)
    return ops.summation(losses) if check_reduction(reduction) == "sum" else losses


def _labels_fit(logits: Shape, labels: Shape) -> bool:
    return logits != () and labels == (logits[:1] + logits[2:] if len(logits) > 1 else ())


def _why_labels_misfit(z: Tensor, y: Tensor) -> str:
    if _labels_fit(y.shape, z.shape) or (z.dtype.kind != "f" and y.dtype.kind == "f"):
        return "the arguments look swapped: pass the logits first, and then the labels"
    if z.shape == y.shape and z.ndim > 1 and z.shape[1] > 1:
        return "they look one-hot, or like probabilities: pass class indices, labels.argmax(1)"
    if z.shape == y.shape:
        return "give a row of logits for each label, or for yes or no use BCEWithLogitsLoss"
    if y.shape[1:2] == (1,) and _labels_fit(z.shape, y.shape[:1] + y.shape[2:]):
        return "drop their axis of length 1, with labels.squeeze(1)"
    return "expected (n,) and (n, classes)"


def cross_entropy(logits: Operand, labels: Operand, *, reduction: str = "mean") -> Tensor:
    """-log(softmax(logits)[label]), from (n, classes, ...) logits and (n, ...) class indices."""
    z, y = as_tensors(logits, labels)
    if not _labels_fit(z.shape, y.shape):
        raise ValueError(
            f"cross_entropy: the labels {y.shape} do not fit the logits {z.shape}; "
            + _why_labels_misfit(z, y)
        )
    if y.dtype.kind not in "iu":
        raise TypeError(f"cross_entropy: labels must be class indices, not {y.dtype}; use .long()")
    if z.ndim == 2:
        return _reduced(SoftmaxCrossEntropy()(z, y), reduction)
    rows = z if z.ndim == 1 else z.permute(0, *range(2, z.ndim), 1)
    losses = SoftmaxCrossEntropy()(rows.reshape(y.numel(), rows.shape[-1]), y.flatten())
    return _reduced(losses.reshape(y.shape), reduction)


def _alike(loss: str, prediction: Operand, target: Operand) -> list[Tensor]:
    a, b = as_tensors(prediction, target)
    if a.shape != b.shape:
        raise ValueError(
            f"{loss}: the prediction is {a.shape} but the target is {b.shape}; "
            "reshape one, since broadcasting would compare the wrong pairs"
        )
    return [a if a.dtype.kind == "f" else a.to(floating(b.dtype)), b]


def mse_loss(prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """(prediction - target)^2, for equal shapes."""
    a, b = _alike("mse_loss", prediction, target)
    return _reduced((a - b) ** 2, reduction)


def l1_loss(prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """|prediction - target|, for equal shapes."""
    a, b = _alike("l1_loss", prediction, target)
    return _reduced(ops.abs(a - b), reduction)


def binary_cross_entropy_with_logits(
    logits: Operand, target: Operand, *, reduction: str = "mean"
) -> Tensor:
    """-y log(sigmoid(z)) - (1 - y) log(1 - sigmoid(z)), for equal shapes and without overflow."""
    z, y = _alike("binary_cross_entropy_with_logits", logits, target)
    return _reduced(SigmoidCrossEntropy()(z, y), reduction)


class Loss(Layer):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = check_reduction(reduction)


class SoftmaxLoss(Loss):
    """Cross-entropy, from (n, classes) logits and (n,) class indices."""

    weight, ignore_index, label_smoothing = Fixed(None), Fixed(-100), Fixed(0.0)

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(self, logits: Operand, labels: Operand) -> Tensor:
        return cross_entropy(logits, labels, reduction=self.reduction)


class MSELoss(Loss):
    """(prediction - target)^2. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return mse_loss(prediction, target, reduction=self.reduction)


class L1Loss(Loss):
    """|prediction - target|. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return l1_loss(prediction, target, reduction=self.reduction)


class BCEWithLogitsLoss(Loss):
    """Binary cross-entropy, from logits and targets in [0, 1]. The shapes must be equal."""

    weight, pos_weight = Fixed(None), Fixed(None)

    def forward(self, logits: Operand, target: Operand) -> Tensor:
        return binary_cross_entropy_with_logits(logits, target, reduction=self.reduction)
