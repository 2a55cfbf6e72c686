"""Layers and losses as functions. Most are needle's own."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import needle as ndl
from needle.nn import functional as F
from needle.nn.functional import *  # noqa: F403
from needle.nn.linear import project
from needle.ops.indexing import index
from needle.torch import functions, layouts
from needle.torch.absent import explaining_absence, lacks, meaningful
from needle.torch.functions import Function, in_place
from needle.torch.layouts import gives_contiguous, keeps_format
from needle.torch.random import with_default_generator

__all__ = ["interpolate", "linear", "logsigmoid", "one_hot", "pad"]
__all__ += F.__all__
__getattr__ = explaining_absence(__name__)


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """input @ weight.T + bias, for an (out, in) weight."""
    return project(input, weight, bias)


def relu(input: Any, inplace: bool = False) -> Any:  # type: ignore[no-redef]
    return input.relu_() if inplace else ndl.relu(input)


@gives_contiguous
def logsigmoid(input: Any) -> Any:
    return -ndl.softplus(-input)


def _with_inplace(drop: Function) -> Function:
    def dropping(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return (in_place(drop) if inplace and training else drop)(input, p, training)

    return dropping


def _drop_channels(input: Any, p: float, training: bool) -> Any:
    """The first two axes are the batch and the channels, however many follow."""
    images = input if input.ndim == 4 else input.reshape(len(input), input.shape[1], -1, 1)
    return F.dropout2d(images, p, training).reshape(input.shape)


dropout = _with_inplace(with_default_generator(F.dropout))
dropout2d = _with_inplace(with_default_generator(_drop_channels))


@with_default_generator  # type: ignore[no-redef]
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    y = F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale
    )
    # Where PyTorch's fused kernel runs, it orders the result's axes as the query's.
    is_fused = not dropout_p and y.ndim == 4 and y.shape == query.shape
    if is_fused and all(layouts.layout_of(x).strides[-1] == 1 for x in (query, key, value)):
        return layouts.in_order_of(query, y)
    return y


def _with_implicit_dim(normalise: Function) -> Function:
    def normalising(input: Any, dim: int | None = None, *, dtype: Any = None) -> Any:
        implicit = 0 if input.ndim in (0, 1, 3) else 1
        return normalise(input, implicit if dim is None else dim, dtype=dtype)

    return normalising


softmax, log_softmax = map(_with_implicit_dim, (functions.softmax, functions.log_softmax))


def _with_defaults(function: Function) -> Function:
    return functools.wraps(function)(lambda *args, **kw: function(*args, **meaningful(kw)))


embedding = _with_defaults(F.embedding)
max_pool1d, max_pool2d, avg_pool2d = (
    keeps_format(_with_defaults(pool)) for pool in (F.max_pool1d, F.max_pool2d, F.avg_pool2d)
)
adaptive_avg_pool2d, conv1d, conv2d, conv_transpose2d = map(
    keeps_format, (F.adaptive_avg_pool2d, F.conv1d, F.conv2d, F.conv_transpose2d)
)
batch_norm, group_norm, rms_norm = map(keeps_format, (F.batch_norm, F.group_norm, F.rms_norm))


def one_hot(tensor: Any, num_classes: int = -1) -> Any:
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return ndl.one_hot(count, tensor, dtype=ndl.int64)


_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """`pad` holds the widths before and after the last axis, then the one before, and so on."""
    if len(pad) % 2 or len(pad) > 2 * input.ndim or mode not in ("constant", *_PAD_MODES):
        raise ValueError(f"pad: cannot pad the shape {input.shape} by {pad} in the mode {mode!r}")
    widths = np.reshape([*pad, *[0] * (2 * input.ndim - len(pad))], (-1, 2))[::-1]
    cuts = zip(np.maximum(-widths, 0).tolist(), input.shape, strict=True)  # negative widths
    x = input[tuple(slice(before, n - after) for (before, after), n in cuts)]
    widths = np.maximum(widths, 0)
    if mode == "constant":
        padded = ndl.pad(x, widths)
        if value:
            padded = padded.masked_fill(~np.pad(np.ones(x.shape, bool), widths), value)
        return layouts.in_format_of(input, padded)
    for axis in range(x.ndim - len(pad) // 2, x.ndim):
        sources = np.pad(np.arange(x.shape[axis]), widths[axis], _PAD_MODES[mode])
        x = index(x, (*[slice(None)] * axis, sources))
    return layouts.set_layout(x) if mode == "circular" else layouts.in_format_of(input, x)


@keeps_format
def interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest"
) -> Any:
    """Resize all axes but the first two, by repeating or skipping elements."""
    if mode != "nearest":
        raise NotImplementedError(lacks(f"interpolate(mode={mode!r})") + "; it has 'nearest'")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate takes either a size or a scale_factor")
    wanted = np.broadcast_to(size or scale_factor, input.ndim - 2).tolist()
    lengths = input.shape[2:]
    counts = wanted if size else [int(n * scale) for n, scale in zip(lengths, wanted, strict=True)]
    # PyTorch's kernel for small images ignores the scale along an axis that stays or doubles.
    is_small_image = len(counts) == 2 and sum(counts) <= 128
    for axis, (n, count, scale) in enumerate(zip(lengths, counts, wanted, strict=True), 2):
        step = n / count if size or (is_small_image and count in (n, 2 * n)) else 1 / scale
        sources = (np.arange(count, dtype=np.float32) * np.float32(step)).astype(int)
        input = index(input, (*[slice(None)] * axis, np.minimum(sources, n - 1)))
    return input


def with_reduction(options: dict[str, Any]) -> dict[str, Any]:
    """Translate `size_average` and `reduce`, the old way to choose a reduction."""
    average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    if average is not None or reduce is not None:
        options["reduction"] = "none" if reduce is False else "sum" if average is False else "mean"
    return options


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


def _loss(loss: Any, broadcasts: bool = False, **defaults: Any) -> Function:
    @functools.wraps(loss)
    def measuring(input: Any, target: Any, *args: Any, **options: Any) -> Any:
        pair = broadcast_pair(input, target) if broadcasts else (input, target)
        return loss(*pair, *args, **defaults | with_reduction(options))

    return measuring


mse_loss, l1_loss, smooth_l1_loss, huber_loss = (
    _loss(loss, broadcasts=True) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
)
cross_entropy, nll_loss = (_loss(loss, ignore_index=-100) for loss in (F.cross_entropy, F.nll_loss))
binary_cross_entropy, binary_cross_entropy_with_logits = map(
    _loss, (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
)
