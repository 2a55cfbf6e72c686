"""Losses. A `reduction` is "mean", "sum" or "none".

Regression and binary losses compare each value with its target, and the shapes must be equal.

For classification, scores are (n, classes), (n, classes, ...) or (classes,), and labels have that
shape without the classes. `weight` has a factor for each class, and labels equal to `ignore_index`
do not count. A term whose weight or probability is 0 adds 0 to the loss and the gradient, even if
it is infinite.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.primitives import OnHost
from needle.backend import Array, Arrays, Device, HostArray, Shape
from needle.backend.dtypes import floating
from needle.backend.shapes import broadcast_shapes
from needle.fusion import Composite, ElementwiseComposite
from needle.nn.module import Layer
from needle.ops.binary import clip, multiply_no_nan
from needle.ops.reductions import Mean
from needle.ops.shapes import Permute, sum_to
from needle.ops.softmax import SoftmaxCrossEntropy, without_ignored
from needle.ops.unary import log, log1p, sigmoid


def check_reduction(reduction: str, *others: str) -> str:
    if reduction not in (known := ("mean", "sum", "none", *others)):
        raise ValueError(f"reduction must be one of {known}, not {reduction!r}")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return Mean(tuple(range(losses.ndim)))(losses)
    return ops.summation(losses) if check_reduction(reduction) == "sum" else losses


def _same_shape(loss: str, prediction: Operand, target: Operand) -> list[Tensor]:
    a, b = as_tensors(prediction, target)
    if a.shape != b.shape:
        raise ValueError(
            f"{loss}: the prediction is {a.shape} but the target is {b.shape}; "
            "reshape one, since broadcasting would compare the wrong pairs"
        )
    return [a if a.dtype.kind == "f" else a.to(floating(b.dtype)), b]


class PointwiseLoss(ElementwiseComposite):
    """A loss for each pair of values, and the reduction of them all."""

    def __init__(self, reduction: str) -> None:
        self.reduction = reduction

    def losses(self, *inputs: Any, **unused: Any) -> Tensor:
        raise NotImplementedError

    def formula(self, *inputs: Tensor) -> Tensor:
        return reduced(self.losses(*inputs), self.reduction)


class SquaredError(PointwiseLoss):
    def losses(self, a: Tensor, b: Tensor) -> Tensor:
        return (a - b) ** 2


def mse_loss(prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """The mean squared error: the mean of (prediction - target)^2. The shapes must be equal."""
    return SquaredError(reduction)(*_same_shape("mse_loss", prediction, target))


class AbsoluteError(PointwiseLoss):
    def losses(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.abs(a - b)


def l1_loss(prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """The mean absolute error: the mean of |prediction - target|. The shapes must be equal."""
    return AbsoluteError(reduction)(*_same_shape("l1_loss", prediction, target))


class HuberOfError(Composite):
    def formula(self, error: Tensor, delta: Tensor) -> Tensor:
        limited = ops.clip(error, -delta, delta)
        return limited * (error - limited * 0.5)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        error, delta = node.inputs
        limited = ops.clip(error, -delta, delta)
        ddelta = sum_to(grad * abs(error - limited), delta.shape) if needed(node)[1] else None
        return grad * limited, ddelta


class Huber(PointwiseLoss):
    def losses(self, a: Tensor, b: Tensor, delta: Tensor) -> Tensor:
        return HuberOfError()(a - b, delta)


def huber_loss(
    prediction: Operand, target: Operand, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """The Huber loss: e^2 / 2 for an error |e| <= delta, and delta * (|e| - delta / 2) beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be above 0, not {delta}")
    return Huber(reduction)(*_same_shape("huber_loss", prediction, target), delta)


class SmoothL1(Huber):
    def losses(self, a: Tensor, b: Tensor, beta: Tensor) -> Tensor:
        return super().losses(a, b, beta) / beta


def smooth_l1_loss(
    prediction: Operand, target: Operand, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The Huber loss with delta = `beta`, divided by `beta`. With `beta=0` it is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must be at least 0, not {beta}")
    a, b = _same_shape("smooth_l1_loss", prediction, target)
    return SmoothL1(reduction)(a, b, beta) if beta else AbsoluteError(reduction)(a, b)


class KLDivergence(PointwiseLoss):
    def __init__(self, reduction: str, log_target: bool) -> None:
        self.reduction, self.log_target = reduction, log_target

    def losses(self, log_q: Tensor, p: Tensor) -> Tensor:
        if self.log_target:
            return multiply_no_nan(p - log_q, ops.exp(p))
        return multiply_no_nan(ops.log(ops.where(p == 0, 1, p)) - log_q, p)


def kl_div(
    input: Operand, target: Operand, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The Kullback-Leibler divergence, whose terms are target * (log(target) - input).

    `input` holds log-probabilities, and so does `target` with `log_target`. A target probability of
    0 adds 0, even if its input is -inf. "mean" averages all the terms. For the mean divergence of a
    batch's n rows, use `reduction="batchmean"`, which divides the sum by n.
    """
    log_q, p = _same_shape("kl_div", input, target)
    if check_reduction(reduction, "batchmean") == "batchmean":
        return KLDivergence("sum", log_target)(log_q, p) / (len(p) if p.ndim else 1)
    return KLDivergence(reduction, log_target)(log_q, p)


def _factor(name: str, weight: Operand, like: Tensor) -> Tensor:
    weight = as_tensor(weight, beside=like)
    if broadcast_shapes(name, weight.shape, like.shape) != like.shape:
        raise ValueError(f"{name}: the shape {weight.shape} does not broadcast to {like.shape}")
    return weight.to(like.dtype)


def _weighted(
    loss: type[PointwiseLoss], inputs: Sequence[Tensor], weight: Operand | None, reduction: str
) -> Tensor:
    if weight is None:
        return loss(reduction)(*inputs)
    losses = loss("none")(*inputs)
    return reduced(multiply_no_nan(losses, _factor("weight", weight, losses)), reduction)


class BinaryLoss(PointwiseLoss):
    def losses(self, p: Tensor, y: Tensor) -> Tensor:
        return BinaryCrossEntropy()(p, y if y.dtype.kind == "f" else y.to(p.dtype))


class LogisticLoss(PointwiseLoss):
    def losses(self, z: Tensor, y: Tensor, pos_weight: Tensor | None = None) -> Tensor:
        if pos_weight is None:
            return SigmoidCrossEntropy()(z, y)
        yes, no = pos_weight * y, 1.0 - y
        return multiply_no_nan(ops.softplus(-z), yes) + multiply_no_nan(ops.softplus(z), no)


def binary_cross_entropy(
    input: Operand, target: Operand, weight: Operand | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The binary cross-entropy of probabilities p and targets y: -y log(p) - (1 - y) log(1 - p).

    Each p must be in [0, 1], and `weight` scales the terms. As in PyTorch, each logarithm is at
    least -100, and the derivative's divisor p (1 - p) is at least 1e-12.
    """
    p, y = _same_shape("binary_cross_entropy", input, target)
    OnHost(_check_probabilities)(p, y)
    return _weighted(BinaryLoss, (p, y), weight, reduction)


def binary_cross_entropy_with_logits(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    """The binary cross-entropy of logits z and targets y, computed without overflow.

        -pos_weight * y * log(sigmoid(z)) - (1 - y) * log(1 - sigmoid(z))

    `weight` scales the terms, and `pos_weight` only the cost of missing a positive example.
    """
    z, y = _same_shape("binary_cross_entropy_with_logits", logits, target)
    factors = [] if pos_weight is None else [_factor("pos_weight", pos_weight, z)]
    return _weighted(LogisticLoss, (z, y, *factors), weight, reduction)


class Loss(Layer):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = check_reduction(reduction)


class MSELoss(Loss):
    """The mean squared error, called as `loss(prediction, target)`. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return mse_loss(prediction, target, reduction=self.reduction)


class L1Loss(Loss):
    """The mean absolute error, called as `loss(prediction, target)`. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return l1_loss(prediction, target, reduction=self.reduction)


class HuberLoss(Loss):
    """The Huber loss, which is quadratic up to an error of `delta`. See `huber_loss`."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return huber_loss(prediction, target, self.reduction, self.delta)


class SmoothL1Loss(Loss):
    """The Huber loss with delta = `beta`, divided by `beta`. See `smooth_l1_loss`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return smooth_l1_loss(prediction, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(Loss):
    """The Kullback-Leibler divergence, from log-probabilities and targets. See `kl_div`."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = check_reduction(reduction, "batchmean"), log_target

    def forward(self, input: Operand, target: Operand) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(Loss):
    """The binary cross-entropy of probabilities and targets. See `binary_cross_entropy`."""

    _buffers = ("weight",)

    def __init__(self, *, weight: Operand | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = weight

    def forward(self, input: Operand, target: Operand) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(Loss):
    """The binary cross-entropy of logits and targets. See `binary_cross_entropy_with_logits`."""

    _buffers = ("weight", "pos_weight")

    def __init__(
        self,
        *,
        weight: Operand | None = None,
        reduction: str = "mean",
        pos_weight: Operand | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.pos_weight = weight, pos_weight

    def forward(self, logits: Operand, target: Operand) -> Tensor:
        return binary_cross_entropy_with_logits(
            logits, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class SigmoidCrossEntropy(KernelOp):
    """Each loss, from float logits z and targets y: ((z > 0) - y) z + softplus(-|z|)."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        z, y = arrays
        error = device.apply("subtract", device.apply_as(z.dtype, "less", 0, z), y)
        cost = device.apply("multiply_no_nan", z, error)  # a correct infinite logit costs nothing
        tail = device.apply("softplus", device.apply("negate", device.apply("abs", z)))
        return device.apply("add", cost, tail)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (z, y), (needs_z, needs_y) = node.inputs, needed(node)
        return (
            multiply_no_nan(sigmoid(z) - y, grad) if needs_z else None,
            multiply_no_nan(z, -grad) if needs_y else None,
        )


MIN_LOG = -100
# The true derivative overflows for a tiny p, and the sigmoid that made p would turn that into NaN.
MIN_VARIANCE = 1e-12


def _check_probabilities(*arrays: HostArray) -> HostArray:
    for values in arrays:
        if values.size and not (values.min() >= 0 and values.max() <= 1):
            bad = values[~((values >= 0) & (values <= 1))]
            raise ValueError(
                f"binary_cross_entropy: inputs and targets must be from 0 to 1, not {bad[0]}; "
                "for logits, use BCEWithLogitsLoss"
            )
    return np.empty(0)


class BinaryCrossEntropy(KernelOp):
    """-y log(p) - (1 - y) log(1 - p), for float probabilities p and targets y of one shape."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (p, y), apply = arrays, device.apply
        log_p = apply("maximum", apply("log", p), MIN_LOG)
        log_not_p = apply("maximum", apply("log1p", apply("negate", p)), MIN_LOG)
        negative_term = apply("multiply", apply("subtract", y, 1.0), log_not_p)
        return apply("subtract", negative_term, apply("multiply", y, log_p))

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (p, y), (needs_p, needs_y) = node.inputs, needed(node)
        dp = dy = None
        if needs_p:
            dp = grad * (p - y) / clip(p * (1 - p), min=MIN_VARIANCE)
        if needs_y:
            dy = grad * (clip(log1p(-p), min=MIN_LOG) - clip(log(p), min=MIN_LOG))
        return dp, dy


def _labels_fit(logits: Shape, labels: Shape) -> bool:
    return logits != () and labels == (logits[:1] + logits[2:] if len(logits) > 1 else ())


def _explain_mismatch(z: Tensor, y: Tensor) -> str:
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
            + _explain_mismatch(z, y)
        )
    if y.dtype.kind not in "iu":
        raise TypeError(f"{op}: labels must be class indices, not {y.dtype}; use .long()")


def _as_rows(z: Tensor) -> Tensor:
    """A matrix with a row of scores for each label."""
    if z.ndim < 3:
        return z if z.ndim == 2 else z[None]
    return ops.flatten(Permute((0, *range(2, z.ndim), 1))(z), 0, -2)


def _class_weights(op: str, weight: Operand | None, rows: Tensor) -> Tensor | None:
    if weight is None:
        return None
    if (weight := as_tensor(weight, beside=rows)).shape != rows.shape[1:]:
        raise ValueError(
            f"{op}: weight must have a value for each of the {rows.shape[1]} classes, "
            f"not the shape {weight.shape}"
        )
    return weight.to(floating(rows.dtype))


def _total(
    losses: Tensor,
    sample_weights: Tensor | None,
    is_counted: Tensor | None,
    shape: Shape,
    reduction: str,
) -> Tensor:
    """Reduce the losses that count. A mean divides by the sum of their weights."""
    if is_counted is not None:
        losses = ops.where(is_counted, losses, 0)
        sample_weights = (
            is_counted.to(losses.dtype) if sample_weights is None else sample_weights * is_counted
        )
    if reduction == "mean" and sample_weights is not None:
        return losses.sum() / sample_weights.sum()
    return reduced(losses if losses.shape == shape else losses.reshape(shape), reduction)


def _negative_log_probabilities(rows: Tensor, weights: Tensor | None) -> Tensor:
    """What each class would cost, if it were the label."""
    costs = -ops.log_softmax(rows)
    return costs if weights is None else multiply_no_nan(costs, weights)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The softmax cross-entropy loss for classification: -log(softmax(logits)[label]).

    `logits` is (n, classes), (n, classes, ...) or (classes,). `labels` holds integer class indices,
    in that shape without the class axis, or float probabilities in the shape of `logits`.

    `weight` has a factor for each class. With class indices, the mean then divides by the sum of
    the labels' weights. Labels equal to `ignore_index` do not count. By default none is ignored, so
    PyTorch's -100 raises unless you pass it. `label_smoothing` is the fraction of each label's
    probability that is spread evenly over all the classes.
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
        op: Composite = SoftCrossEntropy(reduction, None, float(label_smoothing))
    else:
        _check_labels("cross_entropy", z, y)
        ignored = None if ignore_index is None else operator.index(ignore_index)
        if reduction == "mean" and weight is None and not label_smoothing:
            return SoftmaxCrossEntropy(True, ignored)(
                _as_rows(z), y if y.ndim == 1 else y.flatten()
            )[0]
        op = CrossEntropy(reduction, ignored, float(label_smoothing))
    return op(z, y) if weight is None else op(z, y, as_tensor(weight, beside=z))


class CrossEntropy(Composite):
    def __init__(self, reduction: str, ignore_index: int | None, smoothing: float) -> None:
        self.reduction, self.ignore_index, self.smoothing = reduction, ignore_index, smoothing

    def formula(self, z: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        indices, is_counted = without_ignored(labels.flatten(), self.ignore_index)
        weights = _class_weights("cross_entropy", weight, rows := _as_rows(z))
        losses, sample_weights = SoftmaxCrossEntropy(False)(rows, indices)[0], None
        if weights is not None:
            sample_weights = weights[indices]
            losses = multiply_no_nan(losses, sample_weights)
        if self.smoothing:
            spread = _negative_log_probabilities(rows, weights).mean(1)
            losses = multiply_no_nan(losses, 1 - self.smoothing) + spread * self.smoothing
        return _total(losses, sample_weights, is_counted, labels.shape, self.reduction)


class SoftCrossEntropy(CrossEntropy):
    """Its labels are probabilities."""

    def formula(self, z: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        rows, probabilities = _as_rows(z), _as_rows(labels)
        if self.smoothing:
            probabilities = probabilities * (1 - self.smoothing) + self.smoothing / rows.shape[1]
        costs = _negative_log_probabilities(rows, _class_weights("cross_entropy", weight, rows))
        losses = multiply_no_nan(costs, probabilities).sum(1)
        return reduced(losses.reshape(z.shape[:1] + z.shape[2:]), self.reduction)


class NegativeLogLikelihood(Composite):
    def __init__(self, reduction: str, ignore_index: int | None) -> None:
        self.reduction, self.ignore_index = reduction, ignore_index

    def formula(self, z: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        _check_labels("nll_loss", z, labels)
        weights = _class_weights("nll_loss", weight, rows := _as_rows(z))
        indices, is_counted = without_ignored(labels.flatten(), self.ignore_index)
        losses, sample_weights = -ops.gather(rows, 1, indices[:, None])[:, 0], None
        if weights is not None:
            sample_weights = weights[indices]
            losses = multiply_no_nan(losses, sample_weights)
        return _total(losses, sample_weights, is_counted, labels.shape, self.reduction)


def nll_loss(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood, -input[label], of log-probabilities and class indices.

    Shapes, `weight` and `ignore_index` are as in `cross_entropy`.
    """
    z, y = as_tensors(input, target)
    ignored = None if ignore_index is None else operator.index(ignore_index)
    op = NegativeLogLikelihood(reduction, ignored)
    try:
        return op(z, y) if weight is None else op(z, y, as_tensor(weight, beside=z))
    except IndexError as error:
        problem = str(error).removeprefix("gather: ").partition(" for an axis")[0]
        raise IndexError(f"nll_loss: {problem} for {z.shape[z.ndim > 1]} classes") from None


class SoftmaxLoss(Loss):
    """The softmax cross-entropy loss, called as `loss(logits, labels)`. See `cross_entropy`."""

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
    """The negative log-likelihood of log-probabilities and class indices. See `nll_loss`."""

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
