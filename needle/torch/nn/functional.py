"""Layers and losses as functions. Each calls needle's, and adds PyTorch's arguments and layout."""

# needle's functions are annotated with its base class, though they return that of their inputs.
# mypy: disable-error-code="return-value"
import operator
import warnings
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

import needle as ndl
from needle.fusion import Composite
from needle.nn import functional as F
from needle.nn.linear import project
from needle.nn.pooling import OutputSize
from needle.ops.convolution import CHANNELS_FIRST, CHANNELS_LAST, Pair
from needle.ops.pooling import MIN_CHANNELS_TO_REORDER
from needle.ops.shapes import along
from needle.torch import functions, layouts
from needle.torch.absent import explain_missing_names, lacks, meaningful
from needle.torch.functions import in_place, retyped
from needle.torch.layouts import in_format_of
from needle.torch.random import with_default_generator
from needle.torch.tensors import Tensor

__all__ = [
    "adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv_transpose2d", "cross_entropy",
    "dropout", "dropout2d", "elu", "embedding", "gelu", "group_norm", "huber_loss", "interpolate",
    "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid",
    "max_pool1d", "max_pool2d", "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "relu",
    "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu", "smooth_l1_loss", "softmax",
    "softplus", "tanh",
]  # fmt: skip
explain_missing_names(__name__)

# These are the same in needle and in PyTorch.
elu = retyped(F.elu)
gelu = retyped(F.gelu)
kl_div = retyped(F.kl_div)
layer_norm = retyped(F.layer_norm)
leaky_relu = retyped(F.leaky_relu)
normalize = retyped(F.normalize)
sigmoid = retyped(F.sigmoid)
silu = retyped(F.silu)
softplus = retyped(F.softplus)
tanh = retyped(F.tanh)


class EmbeddingOptions(TypedDict, total=False):
    """Like the two classes below, it lists options that needle supports only at their default."""

    max_norm: float | None
    scale_grad_by_freq: bool
    sparse: bool


class MaxPoolOptions(TypedDict, total=False):
    ceil_mode: bool
    return_indices: bool


class AvgPoolOptions(TypedDict, total=False):
    ceil_mode: bool
    count_include_pad: bool
    divisor_override: int | None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, for an (out, in) weight."""
    return project(input, weight, bias)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else ndl.relu(input)


class LogSigmoid(Composite):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return -ndl.softplus(-x)


def logsigmoid(input: Tensor) -> Tensor:
    return layouts.set_layout(LogSigmoid()(input))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    drop = in_place(retyped(F.dropout)) if inplace and training else F.dropout
    return with_default_generator.call(drop, input, p, training)


def _drop_channels(input: Tensor, p: float, training: bool) -> Tensor:
    """The first two axes are the batch and the channels, however many follow."""
    images = input if input.ndim == 4 else input.reshape(len(input), input.shape[1], -1, 1)
    return F.dropout2d(images, p, training).reshape(input.shape)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    drop = in_place(_drop_channels) if inplace and training else _drop_channels
    return with_default_generator.call(drop, input, p, training)


@with_default_generator
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    y = F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale
    )
    # Where PyTorch's fused kernel runs, it orders the result's axes as the query's.
    is_fused = not dropout_p and y.ndim == 4 and y.shape == query.shape
    if is_fused and all(layouts.layout_of(x).strides[-1] == 1 for x in (query, key, value)):
        return layouts.in_order_of(query, y)
    return y


def _implicit_dim(input: Tensor) -> int:
    return 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return functions.softmax(input, _implicit_dim(input) if dim is None else dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return functions.log_softmax(input, _implicit_dim(input) if dim is None else dim, dtype)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Tensor:
    return F.embedding(input, weight, padding_idx, **meaningful(options))


def max_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    **options: Unpack[MaxPoolOptions],
) -> Tensor:
    y = F.max_pool1d(input, kernel_size, stride, padding, dilation, **meaningful(options))
    return in_format_of(input, y)


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    **options: Unpack[MaxPoolOptions],
) -> Tensor:
    y = F.max_pool2d(input, kernel_size, stride, padding, dilation, **meaningful(options))
    return in_format_of(input, y)


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    **options: Unpack[AvgPoolOptions],
) -> Tensor:
    y = F.avg_pool2d(input, kernel_size, stride, padding, **meaningful(options))
    return in_format_of(input, y)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return in_format_of(input, F.adaptive_avg_pool2d(input, output_size))


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    return in_format_of(input, F.conv1d(input, weight, bias, stride, padding, dilation, groups))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    return in_format_of(input, F.conv2d(input, weight, bias, stride, padding, dilation, groups))


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    y = F.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return in_format_of(input, y)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    y = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return in_format_of(input, y)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return in_format_of(input, F.group_norm(input, num_groups, weight, bias, eps))


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    return in_format_of(input, F.rms_norm(input, normalized_shape, weight, eps))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return ndl.one_hot(count, tensor, dtype=ndl.int64)


_PAD_MODES = "constant", "reflect", "replicate", "circular"


class Pad(Composite):
    def __init__(self, widths: tuple[tuple[int, int], ...], mode: str) -> None:
        self.widths, self.mode = widths, mode

    def formula(self, x: ndl.Tensor, value: ndl.Tensor | None = None) -> ndl.Tensor:
        cuts = zip(np.maximum(np.negative(self.widths), 0).tolist(), x.shape, strict=True)
        x = x[tuple(slice(before, n - after) for (before, after), n in cuts)]  # negative widths
        widths = np.maximum(self.widths, 0)
        if self.mode == "constant" or not widths.any():
            padded = ndl.pad(x, widths)
            if value is None:
                return padded
            inside = ndl.ones(
                [n if w.any() else 1 for n, w in zip(x.shape, widths, strict=True)],
                dtype=bool,
                device=x.device,
            )
            return padded.masked_fill(~ndl.pad(inside, widths), value.to(x.dtype))
        for axis in np.flatnonzero(widths.any(1)).tolist():
            left, right = self._margins(x, axis, *widths[axis].tolist())
            x = ndl.cat([left, x, right], axis)
        return x

    def _margins(self, x: ndl.Tensor, axis: int, before: int, after: int) -> list[ndl.Tensor]:
        n = x.shape[axis]
        if self.mode == "replicate":
            return [x[along(axis, [edge] * count)] for edge, count in ((0, before), (-1, after))]
        if max(before, after) > n - (self.mode == "reflect"):
            raise ValueError(
                f"pad: an axis of size {n} is too short for {self.mode!r} to pad so far"
            )
        if self.mode == "circular":
            return [x[along(axis, slice(n - before, n))], x[along(axis, slice(after))]]
        end = n - 2 - after
        parts = slice(before, 0, -1), slice(n - 2, end if end >= 0 else None, -1)
        return [x[along(axis, part)] for part in parts]


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` holds the widths before and after the last axis, then the one before, and so on."""
    if len(pad) % 2 or len(pad) > 2 * input.ndim or mode not in _PAD_MODES:
        raise ValueError(f"pad: cannot pad the shape {input.shape} by {pad} in the mode {mode!r}")
    sides = [operator.index(width) for width in pad] + [0] * (2 * input.ndim - len(pad))
    widths = tuple(zip(sides[-2::-2], sides[::-2], strict=True))
    padded = Pad(widths, mode)(input, value) if value else Pad(widths, mode)(input)
    return layouts.set_layout(padded) if mode == "circular" else in_format_of(input, padded)


class NearestNeighbor(Composite):
    """Along each axis after the first two, `count` elements that are `step` apart."""

    def __init__(self, counts: tuple[int, ...], steps: tuple[float, ...]) -> None:
        self.counts, self.steps = counts, steps

    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        sources = [
            np.minimum((np.arange(count, dtype=np.float32) * np.float32(step)).astype(int), n - 1)
            for count, step, n in zip(self.counts, self.steps, x.shape[2:], strict=True)
        ]
        if x.ndim == 4 and x.shape[1] >= MIN_CHANNELS_TO_REORDER and x.numel():
            batch, channels, height, width = x.shape
            down, across = self.counts[0] // height, self.counts[1] // width
            repeated = np.arange(height).repeat(down), np.arange(width).repeat(across)
            if all(map(np.array_equal, sources, repeated)):  # then a broadcast will do
                pixels = x.permute(CHANNELS_LAST)[:, :, None, :, None]
                copies = pixels.broadcast_to(batch, height, down, width, across, channels)
                return copies.clone().reshape(batch, *self.counts, channels).permute(CHANNELS_FIRST)
        for axis in reversed(range(2, x.ndim)):
            x = x[along(axis, sources[axis - 2])]
        return x


def interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest"
) -> Tensor:
    """Resize all axes but the first two, by repeating or skipping elements."""
    if mode != "nearest":
        raise NotImplementedError(lacks(f"interpolate(mode={mode!r})") + "; it has 'nearest'")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate takes either a size or a scale_factor")
    given = size or scale_factor
    is_number = isinstance(given, (int, float))
    wanted = (
        [given] * (input.ndim - 2) if is_number else np.broadcast_to(given, input.ndim - 2).tolist()
    )
    lengths = input.shape[2:]
    counts = wanted if size else [int(n * scale) for n, scale in zip(lengths, wanted, strict=True)]
    # PyTorch's kernel for small images ignores the scale along an axis that stays or doubles.
    is_small_image = len(counts) == 2 and sum(counts) <= 128
    steps = (
        n / count if size or (is_small_image and count in (n, 2 * n)) else 1 / scale
        for n, count, scale in zip(lengths, counts, wanted, strict=True)
    )
    return in_format_of(input, NearestNeighbor(tuple(counts), tuple(steps))(input))


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """`size_average` and `reduce` are the old way to choose a reduction, and take precedence."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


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
