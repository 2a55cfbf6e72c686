"""Losses for a choice of one class among several.

Scores are (n, classes), (n, classes, ...) or (classes,), and labels have that shape without the
classes. `weight` has a factor for each class, and labels equal to `ignore_index` do not count. A
term whose weight or probability is 0 adds 0 to the loss and the gradient, even if it is infinite.
"""

import numpy as np

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor, as_tensors
from needle.backend import Shape
from needle.backend.dtypes import floating
from needle.nn.losses import Loss, reduced
from needle.ops.elementwise import multiply_no_nan
from needle.ops.factories import ClassIndices
from needle.ops.softmaxes import SoftmaxCrossEntropy


def _labels_fit(logits: Shape, labels: Shape) -> bool:
    return logits != () and labels == (logits[:1] + logits[2:] if len(logits) > 1 else ())


def _why_labels_misfit(z: Tensor, y: Tensor) -> str:
    if _labels_fit(y.shape, z.shape) or (z.dtype.kind != "f" and y.dtype.kind == "f"):
        return "the arguments look swapped: pass the logits first, and then the labels"
    if z.shape == y.shape and z.ndim > 1 and z.shape[1] > 1:
        return "they look one-hot: pass class indices, labels.argmax(1)"
    if z.shape == y.shape:
        return "give a row of logits for each label, or for yes or no use BCEWithLogitsLoss"
    if y.shape[1:2] == (1,) and _labels_fit(z.shape, y.shape[:1] + y.shape[2:]):
        return "drop their axis of length 1, with labels.squeeze(1)"
    return "expected (n,) and (n, classes)"


def _check_labels(op: str, z: Tensor, y: Tensor) -> None:
    if not _labels_fit(z.shape, y.shape):
        raise ValueError(
            f"{op}: the labels {y.shape} do not fit the logits {z.shape}; "
            + _why_labels_misfit(z, y)
        )
    if y.dtype.kind not in "iu":
        raise TypeError(f"{op}: labels must be class indices, not {y.dtype}; use .long()")


def _as_rows(z: Tensor) -> Tensor:
    """A matrix with a row of scores for each label."""
    if z.ndim < 3:
        return z if z.ndim == 2 else z[None]
    return ops.flatten(ops.permute(z, (0, *range(2, z.ndim), 1)), 0, -2)


def _class_weights(op: str, weight: Operand | None, rows: Tensor) -> Tensor | None:
    if weight is None:
        return None
    if (weight := as_tensor(weight, beside=rows)).shape != rows.shape[1:]:
        raise ValueError(
            f"{op}: weight must have a value for each of the {rows.shape[1]} classes, "
            f"not the shape {weight.shape}"
        )
    return weight.to(floating(rows.dtype))


def _without_ignored(y: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor | None]:
    """The labels as a vector, with class 0 standing in for those ignored; and which ones count."""
    labels = y if y.ndim == 1 else y.flatten()
    if ignore_index is None:
        return labels, None
    counts = labels.long() != ignore_index
    return ops.where(counts, labels, 0), counts


def _total(
    losses: Tensor, shares: Tensor | None, counts: Tensor | None, shape: Shape, reduction: str
) -> Tensor:
    """Reduce the losses that count. A mean divides by the sum of `shares`, their weights."""
    if counts is not None:
        losses = ops.where(counts, losses, 0)
        shares = counts.to(losses.dtype) if shares is None else shares * counts
    if reduction == "mean" and shares is not None:
        return losses.sum() / shares.sum()
    return reduced(losses if losses.shape == shape else losses.reshape(shape), reduction)


def _surprises(rows: Tensor, weights: Tensor | None) -> Tensor:
    """What each class would cost, if it were the label."""
    surprises = -ops.log_softmax(rows)
    return surprises if weights is None else multiply_no_nan(surprises, weights)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log(softmax(logits)[label]), for class indices, or its mean under given probabilities.

    Probabilities are floats in the shape of the logits. `label_smoothing` is the part of each
    label that is spread evenly over all the classes.
    """
    z, y = as_tensors(logits, labels)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}"
        )
    # One logit for each example, with a float for a label, is a mistaken yes-or-no loss.
    if z.shape == y.shape and z.dtype.kind == y.dtype.kind == "f" and z.ndim > 1 and z.shape[1] > 1:
        if ignore_index is not None and ignore_index >= 0:
            raise ValueError("cross_entropy: ignore_index needs class indices, not probabilities")
        return reduced(_soft_cross_entropy(z, y, weight, label_smoothing), reduction)

    _check_labels("cross_entropy", z, y)
    rows, (indices, counts) = _as_rows(z), _without_ignored(y, ignore_index)
    weights = _class_weights("cross_entropy", weight, rows)
    losses, shares = SoftmaxCrossEntropy()(rows, indices), None
    if weights is not None:
        shares = weights[indices]
        losses = multiply_no_nan(losses, shares)
    if label_smoothing:
        spread = _surprises(rows, weights).mean(1)
        losses = multiply_no_nan(losses, 1 - label_smoothing) + spread * label_smoothing
    return _total(losses, shares, counts, y.shape, reduction)


def _soft_cross_entropy(z: Tensor, y: Tensor, weight: Operand | None, smoothing: float) -> Tensor:
    rows, chances = _as_rows(z), _as_rows(y)
    if smoothing:
        chances = chances * (1 - smoothing) + smoothing / rows.shape[1]
    surprises = _surprises(rows, _class_weights("cross_entropy", weight, rows))
    return multiply_no_nan(surprises, chances).sum(1).reshape(z.shape[:1] + z.shape[2:])


def nll_loss(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """-input[label], from log-probabilities, such as `log_softmax` gives, and class indices."""
    z, y = as_tensors(input, target)
    _check_labels("nll_loss", z, y)
    rows, (indices, counts) = _as_rows(z), _without_ignored(y, ignore_index)
    weights = _class_weights("nll_loss", weight, rows)
    indices = ClassIndices("nll_loss", rows.shape[1])(indices)
    losses, shares = -rows[np.arange(len(rows)), indices], None
    if weights is not None:
        shares = weights[indices]
        losses = multiply_no_nan(losses, shares)
    return _total(losses, shares, counts, y.shape, reduction)


class SoftmaxLoss(Loss):
    """`cross_entropy`, from logits and either class indices or probabilities."""

    _buffers = ("weight",)

    def __init__(
        self,
        reduction: str = "mean",
        *,
        weight: Operand | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.ignore_index, self.label_smoothing = weight, ignore_index, label_smoothing

    def forward(self, logits: Operand, labels: Operand) -> Tensor:
        return cross_entropy(
            logits,
            labels,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(Loss):
    """`nll_loss`, from log-probabilities and class indices."""

    _buffers = ("weight",)

    def __init__(
        self,
        *,
        weight: Operand | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.ignore_index = weight, ignore_index

    def forward(self, input: Operand, target: Operand) -> Tensor:
        return nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )
