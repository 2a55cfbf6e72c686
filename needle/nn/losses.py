"""Losses that compare each value with its target. The shapes must be equal.

A `reduction` is "mean", "sum" or "none".
"""

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor, as_tensors
from needle.backend.dtypes import floating
from needle.backend.shapes import broadcast_shapes
from needle.nn.layer import Layer
from needle.ops.binary_entropy import BinaryCrossEntropy
from needle.ops.elementwise import multiply_no_nan
from needle.ops.reductions import Mean
from needle.ops.softmaxes import SigmoidCrossEntropy


def check_reduction(reduction: str, *others: str) -> str:
    if reduction not in (known := ("mean", "sum", "none", *others)):
        raise ValueError(f"reduction must be one of {known}, not {reduction!r}")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return Mean(tuple(range(losses.ndim)))(losses)
    return ops.summation(losses) if check_reduction(reduction) == "sum" else losses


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
    return reduced((a - b) ** 2, reduction)


def l1_loss(prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """|prediction - target|, for equal shapes."""
    a, b = _alike("l1_loss", prediction, target)
    return reduced(ops.abs(a - b), reduction)


def _huber(miss: Tensor, delta: float) -> Tensor:
    limited = ops.clip(miss, -delta, delta)
    return limited * (miss - limited / 2)


def huber_loss(
    prediction: Operand, target: Operand, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line from there on."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be above 0, not {delta}")
    a, b = _alike("huber_loss", prediction, target)
    return reduced(_huber(a - b, delta), reduction)


def smooth_l1_loss(
    prediction: Operand, target: Operand, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`huber_loss` with a delta of `beta`, divided by it. At 0 that is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must be at least 0, not {beta}")
    a, b = _alike("smooth_l1_loss", prediction, target)
    return reduced(_huber(a - b, beta) / beta if beta else ops.abs(a - b), reduction)


def kl_div(
    input: Operand, target: Operand, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """target * (log(target) - input), where `input` holds log-probabilities.

    A class whose target probability is 0 adds 0, even if its input is -inf.
    The mean divergence of a batch's rows is `reduction="batchmean"`: the sum, divided by n.
    """
    log_q, p = _alike("kl_div", input, target)
    if log_target:
        losses = multiply_no_nan(p - log_q, ops.exp(p))
    else:
        losses = multiply_no_nan(ops.log(ops.where(p == 0, 1, p)) - log_q, p)
    if check_reduction(reduction, "batchmean") == "batchmean":
        return losses.sum() / (len(losses) if losses.ndim else 1)
    return reduced(losses, reduction)


def _factor(name: str, weight: Operand, like: Tensor) -> Tensor:
    weight = as_tensor(weight, beside=like)
    if broadcast_shapes(name, weight.shape, like.shape) != like.shape:
        raise ValueError(f"{name}: the shape {weight.shape} does not broadcast to {like.shape}")
    return weight.to(like.dtype)


def _weighted(losses: Tensor, weight: Operand | None) -> Tensor:
    return losses if weight is None else multiply_no_nan(losses, _factor("weight", weight, losses))


def binary_cross_entropy(
    input: Operand, target: Operand, weight: Operand | None = None, *, reduction: str = "mean"
) -> Tensor:
    """-y log(p) - (1 - y) log(1 - p), from probabilities p. No log goes below -100."""
    p, y = _alike("binary_cross_entropy", input, target)
    losses = BinaryCrossEntropy()(p, y if y.dtype.kind == "f" else y.to(p.dtype))
    return reduced(_weighted(losses, weight), reduction)


def binary_cross_entropy_with_logits(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    """-pos_weight y log(sigmoid(z)) - (1 - y) log(1 - sigmoid(z)), without overflow."""
    z, y = _alike("binary_cross_entropy_with_logits", logits, target)
    if pos_weight is None:
        losses = SigmoidCrossEntropy()(z, y)
    else:
        yes, no = _factor("pos_weight", pos_weight, z) * y, 1.0 - y
        losses = multiply_no_nan(ops.softplus(-z), yes) + multiply_no_nan(ops.softplus(z), no)
    return reduced(_weighted(losses, weight), reduction)


class Loss(Layer):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = check_reduction(reduction)


class MSELoss(Loss):
    """(prediction - target)^2. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return mse_loss(prediction, target, reduction=self.reduction)


class L1Loss(Loss):
    """|prediction - target|. The shapes must be equal."""

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return l1_loss(prediction, target, reduction=self.reduction)


class HuberLoss(Loss):
    """`huber_loss` as a module."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return huber_loss(prediction, target, self.reduction, self.delta)


class SmoothL1Loss(Loss):
    """`smooth_l1_loss` as a module."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, prediction: Operand, target: Operand) -> Tensor:
        return smooth_l1_loss(prediction, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(Loss):
    """`kl_div` as a module."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = check_reduction(reduction, "batchmean"), log_target

    def forward(self, input: Operand, target: Operand) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(Loss):
    """Binary cross-entropy, from probabilities and targets in [0, 1]."""

    _buffers = ("weight",)

    def __init__(self, *, weight: Operand | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = weight

    def forward(self, input: Operand, target: Operand) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(Loss):
    """Binary cross-entropy, from logits and targets in [0, 1]."""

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
