"""The layers and losses. Each subclasses needle's, and adds PyTorch's Module, arguments,
initialization and layouts.
"""

# A mixin's `forward` takes only tensors, where that of needle's layer also takes arrays.
# mypy: disable-error-code="misc"
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import needle as ndl
from needle import nn
from needle.autograd.modes import mode
from needle.backend.shapes import as_shape
from needle.ops.convolution import Pair
from needle.torch import layouts
from needle.torch.absent import lacks, meaningful
from needle.torch.factories import empty, zeros
from needle.torch.nn import functional as F
from needle.torch.nn import init
from needle.torch.nn.module import Module, ModuleList, Parameter
from needle.torch.random import (
    get_rng_state,
    set_rng_state,
    with_default_generator,
    without_drawing,
)
from needle.torch.settings import defaults
from needle.torch.tensors import Tensor, adopt
from needle.utils.arguments import Fixed

# Private methods that subclasses of PyTorch's layers override, each with its caller in PyTorch.
_PRIVATE_METHODS = {
    "_conv_forward": "forward", "_sa_block": "forward", "_ff_block": "forward",
    "_reset_parameters": "__init__", "reset_running_stats": "reset_parameters",
}  # fmt: skip


class _Layer(Module):
    """Goes before one of needle's layers among a class's bases."""

    forward: Callable[..., Tensor]

    def __init_subclass__(cls) -> None:
        for method, caller in _PRIVATE_METHODS.items():
            if method in vars(cls) and caller not in vars(cls):
                ignored = f"and would ignore {cls.__name__}'s; override {caller}"
                raise NotImplementedError(f"{lacks(method)}, {ignored}")


class _Stateful(_Layer):
    """A layer with parameters or buffers, which needle's constructor makes and this converts."""

    def __init__(self, *args: Any, device: Any = None, **options: Any) -> None:
        if "dtype" in options:
            options["dtype"] = options["dtype"] or defaults.dtype
        device = defaults.device if device is None else device
        with without_drawing:
            super().__init__(*args, **meaningful(options))
        _convert_members(self)
        if device is not None:
            self.to(device)
        if hasattr(self, "reset_parameters"):  # a subclass may have replaced it
            self.reset_parameters()


def _convert_members(module: Module) -> None:
    for name, member in list(vars(module).items()):
        if isinstance(member, nn.Module | ndl.Tensor) or name in module._optional_parameters:
            setattr(module, name, _converted(member))


def _converted(member: Any) -> Any:
    """PyTorch's form of a tensor or a sublayer that one of needle's constructors has made."""
    kind = type(member)
    if kind is nn.Parameter:
        return Parameter(member)
    if kind is nn.Linear:
        sizes, weight = (member.in_features, member.out_features), member.weight
        return Linear(*sizes, member.bias is not None, weight.device, weight.dtype)
    if kind in _SUBLAYERS:
        layer = object.__new__(_SUBLAYERS[kind])
        vars(layer).update(vars(member))
        _convert_members(layer)
        if isinstance(layer, MultiheadAttention):
            layer._reset_parameters()
        return layer
    return adopt(member)


def _reset_parameters(self: Any) -> None:
    """Initialize the weight and the bias uniformly within 1 / sqrt(fan-in)."""
    bound = (init._calculate_fan_in_and_fan_out(self.weight)[0] or 1) ** -0.5
    for x in self.weight, self.bias:
        if x is not None:
            init.uniform_(x, -bound, bound)


class Linear(Module):
    """x @ weight.T + bias. The weight is (out, in)."""

    _optional_parameters = ("bias",)
    reset_parameters = _reset_parameters

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = Parameter(empty(out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class _ImageLayer(_Layer):
    """Its result has the memory format of its input."""

    def forward(self, input: Tensor) -> Tensor:
        return layouts.in_format_of(input, super().forward(input))


class _ConvBase(_Stateful, _ImageLayer):
    weight: Any
    bias: Any
    kernel_size: tuple[int, ...]
    padding_mode = Fixed("zeros")
    reset_parameters = _reset_parameters

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for name in {"stride", "padding", "dilation", "output_padding"} & vars(self).keys():
            if isinstance(setting := getattr(self, name), int):
                setattr(self, name, (setting,) * len(self.kernel_size))


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(*settings, padding_mode=padding_mode, device=device, dtype=dtype)


class Conv1d(_Conv, nn.Conv1d):
    """A convolution over (batch, channels, length)."""


class Conv2d(_Conv, nn.Conv2d):
    """A convolution over (batch, channels, height, width)."""


class ConvTranspose2d(_ConvBase, nn.ConvTranspose2d):
    """A transposed convolution over (batch, channels, height, width)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size
        settings = stride, padding, output_padding, groups, bias, dilation
        super().__init__(*sizes, *settings, padding_mode=padding_mode, device=device, dtype=dtype)


class _MaxPool(_ImageLayer):
    ceil_mode, return_indices = Fixed(False), Fixed(False)

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        dilation: Pair = 1,
        **options: Unpack[F.MaxPoolOptions],
    ) -> None:
        settings = kernel_size, stride or kernel_size, padding, dilation
        super().__init__(*settings, **meaningful(options))  # type: ignore[call-arg]


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """Max pooling over (batch, channels, length)."""


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """Max pooling over (batch, channels, height, width)."""


class AvgPool2d(_ImageLayer, nn.AvgPool2d):
    """Average pooling over (batch, channels, height, width)."""

    ceil_mode, count_include_pad, divisor_override = Fixed(False), Fixed(True), Fixed(None)

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        **options: Unpack[F.AvgPoolOptions],
    ) -> None:
        super().__init__(kernel_size, stride or kernel_size, padding, **meaningful(options))


class AdaptiveAvgPool2d(_ImageLayer, nn.AdaptiveAvgPool2d):
    """Average pooling to a given height and width."""


class _Normalization(_Stateful):
    def reset_parameters(self) -> None:
        for name, x in [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]:
            if name in ("weight", "running_var"):
                init.ones_(x)
            elif name in ("bias", "running_mean", "num_batches_tracked"):
                init.zeros_(x)


class _BatchNorm(_Normalization):
    weight: Any
    track_running_stats: bool
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, bias=bias, device=device, dtype=dtype)
        count = zeros((), dtype=ndl.int64, device=device) if track_running_stats else None
        self.register_buffer("num_batches_tracked", count)

    @property
    def affine(self) -> bool:
        return self.weight is not None

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
        return layouts.in_format_of(input, super().forward(input))


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """Batch normalization of (batch, channels) or (batch, channels, length)."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """Batch normalization of (batch, channels, height, width)."""


class LayerNorm(_Normalization, nn.LayerNorm1d):
    """Normalizes over the last axes, whose shape is `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = normalized_shape, eps, elementwise_affine, bias
        super().__init__(*settings, device=device, dtype=dtype)

    @property
    def normalized_shape(self) -> tuple[int, ...]:
        return as_shape(self.dim)


class GroupNorm(_Normalization, _ImageLayer, nn.GroupNorm):
    """Normalizes over each group of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_groups, num_channels, eps, affine
        super().__init__(*settings, bias=bias, device=device, dtype=dtype)


class RMSNorm(_Normalization, nn.RMSNorm):
    """Divides by the root mean square over the last axes."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return layouts.in_format_of(x, super().forward(x))


class Flatten(_Layer, nn.Flatten):
    """Merges axes: by default, all but the first."""

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Embedding(_Stateful, nn.Embedding):
    """Looks up a row of its weight for each index."""

    weight: Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
        **options: Unpack[F.EmbeddingOptions],
    ) -> None:
        settings = num_embeddings, embedding_dim, padding_idx
        super().__init__(*settings, device=device, dtype=dtype, **options)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        (rows, columns), state = embeddings.shape, get_rng_state()
        layer = cls(rows, columns, padding_idx)
        set_rng_state(state)  # as PyTorch draws nothing here
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer


class Identity(Module, nn.Identity):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes any arguments, so that it can stand in for any layer."""


class Dropout(_Layer, nn.Dropout):
    """In training, zeros each value with probability p, and scales the rest by 1 / (1 - p)."""

    inplace: Any = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(p)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout2d(_Layer, nn.Dropout2d):
    """Dropout of whole channels."""

    inplace: Any = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(p)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class _Recurrent(_Stateful):
    hidden_size: int
    forward: Callable[..., Any]

    def reset_parameters(self) -> None:
        for x in self.parameters():
            init.uniform_(x, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def flatten_parameters(self) -> None:
        """Does nothing: it only matters to cuDNN."""


class _RNNBase(_Recurrent):
    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        return with_default_generator.call(super().forward, input, hx)


class RNN(_RNNBase, nn.RNN):
    """An Elman network, with tanh or relu."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = num_layers, nonlinearity, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)


class _GatedRNN(_RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)


class GRU(_GatedRNN, nn.GRU):
    """A gated recurrent unit network."""


class LSTM(_GatedRNN, nn.LSTM):
    """A long short-term memory network. Its state is the pair (h, c)."""


class RNNCell(_Recurrent, nn.RNNCell):
    """One time step of an RNN."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, nonlinearity, device=device, dtype=dtype)


class _GatedCell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device=device, dtype=dtype)


class GRUCell(_GatedCell, nn.GRUCell):
    """One time step of a GRU."""


class LSTMCell(_GatedCell, nn.LSTMCell):
    """One time step of an LSTM."""


class MultiheadAttention(_Stateful, nn.MultiheadAttention):
    """Multi-head attention. A call returns the output and the attention weights."""

    out_proj: Any

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first
        super().__init__(embed_dim, num_heads, *settings, device=device, dtype=dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, x in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(x)
            elif name in ("bias_k", "bias_v"):
                init.xavier_normal_(x)
            elif name.endswith("bias"):
                init.zeros_(x)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        y, weights = with_default_generator.call(super().forward, query, key, value, *options)
        # PyTorch transposes a sequence-first result, but not on its fast path for inference.
        is_inference = not (self.training or y.requires_grad) and self.num_heads % 2 == 0
        if self.batch_first and y.ndim == 3 and not (is_inference and query is key is value):
            layouts.set_layout(y, layouts.dense(y._array.shape, (1, 0, 2)))
        return y, weights


# The layers that needle's attention and transformer layers hold, besides Linear.
_SUBLAYERS: dict[type, type[Module]] = {
    nn.Dropout: Dropout,
    nn.LayerNorm1d: LayerNorm,
    nn.MultiheadAttention: MultiheadAttention,
}


class TransformerEncoderLayer(_Stateful, nn.TransformerEncoderLayer):
    """Self-attention and a feed-forward network, each with a residual connection and LayerNorm."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        activation = F.relu if activation == "relu" else activation
        settings = dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        super().__init__(d_model, nhead, dim_feedforward, *settings, device=device, dtype=dtype)


def _takes_nested_tensors(layer: Any) -> bool:
    return (
        isinstance(layer, nn.TransformerEncoderLayer)
        and not layer.norm_first
        and layer.self_attn.batch_first
        and layer.self_attn.in_proj_bias is not None
        and layer.self_attn.num_heads % 2 == 0
        and layer.norm1.eps == layer.norm2.eps
        and (
            layer.activation in (F.relu, F.gelu) or isinstance(layer.activation, nn.ReLU | nn.GELU)
        )
    )


class TransformerEncoder(_Layer, nn.TransformerEncoder):
    """A stack of copies of one encoder layer.

    In inference, PyTorch may pack a padded batch in a nested tensor, and then returns zeros at the
    padding. This class returns zeros under the same conditions.
    """

    layers: Any

    def __init__(
        self,
        encoder_layer: Any,
        num_layers: int,
        norm: Any = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.layers = ModuleList(self.layers)
        self.use_nested_tensor = enable_nested_tensor and _takes_nested_tensors(encoder_layer)
        self.mask_check = mask_check

    def _run_layers(self, x: Any, mask: Any, padding: Any, is_causal: bool) -> Any:
        first = self.layers[0]
        if (
            not self.use_nested_tensor
            or first.training
            or padding is None
            or mask is not None
            or x.ndim != 3
            or (mode.grad and any(y.requires_grad for y in (x, *first.parameters())))
        ):
            return super()._run_layers(x, mask, padding, is_causal)
        # Packing takes the padding to be at the end of each row, and `mask_check` makes sure.
        is_padding = padding != 0
        dropped = ndl.arange(x.shape[1], device=x.device) >= (~is_padding).sum(1, keepdim=True)
        is_packed = (dropped == is_padding).all() | (not self.mask_check)
        hidden = dropped if padding.dtype == ndl.bool else ndl.where(dropped, -math.inf, 0.0)
        y = super()._run_layers(x, None, ndl.where(is_packed, hidden, padding), is_causal)
        return y.masked_fill((dropped & is_packed)[..., None], 0)


class Upsample(_Layer):
    """`interpolate` as a layer."""

    align_corners, recompute_scale_factor = Fixed(None), Fixed(None)

    def __init__(self, size: Any = None, scale_factor: Any = None, mode: str = "nearest") -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode

    def forward(self, input: Tensor) -> Tensor:
        return F.interpolate(input, self.size, self.scale_factor, self.mode)


class ReLU(_Layer, nn.ReLU):
    """max(x, 0)"""


class LeakyReLU(_Layer, nn.LeakyReLU):
    """x where it is positive, and else negative_slope * x."""


class ELU(_Layer, nn.ELU):
    """x where it is positive, and else alpha * (exp(x) - 1)."""


class GELU(_Layer, nn.GELU):
    """x times the standard normal distribution function of x."""


class SiLU(_Layer, nn.SiLU):
    """x * sigmoid(x)"""


class Sigmoid(_Layer, nn.Sigmoid):
    """1 / (1 + exp(-x))"""


class Tanh(_Layer, nn.Tanh):
    """The hyperbolic tangent."""


class Softplus(_Layer, nn.Softplus):
    """log(1 + exp(beta * x)) / beta"""


class Softmax(_Layer, nn.Softmax):
    """exp(x) / sum(exp(x)), along `dim`."""


class LogSoftmax(_Layer, nn.LogSoftmax):
    """The logarithm of Softmax."""


class _WeightedLoss(_Stateful):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:  # needle's have other names
        return super().forward(input, target)


class _RegressionLoss(_Layer):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(*F.broadcast_pair(input, target))


class MSELoss(_RegressionLoss, nn.MSELoss):
    """The squared error."""

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        reduction = F.legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction)


class L1Loss(_RegressionLoss, nn.L1Loss):
    """The absolute error."""

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        reduction = F.legacy_reduction(size_average, reduce, reduction)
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
        reduction = F.legacy_reduction(size_average, reduce, reduction)
        super().__init__(reduction=reduction, beta=beta)


class KLDivLoss(_Layer, nn.KLDivLoss):
    """The Kullback-Leibler divergence. The input holds log-probabilities."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        reduction = F.legacy_reduction(size_average, reduce, reduction)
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
        reduction = F.legacy_reduction(size_average, reduce, reduction)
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
        reduction = F.legacy_reduction(size_average, reduce, reduction)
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
        reduction = F.legacy_reduction(size_average, reduce, reduction)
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
        reduction = F.legacy_reduction(size_average, reduce, reduction)
        super().__init__(
            reduction=reduction,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
        )


class HuberLoss(_RegressionLoss, nn.HuberLoss):
    """Quadratic for errors below `delta`, and linear above."""
