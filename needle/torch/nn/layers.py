"""needle's layers, with PyTorch's Module, starting weights and weight layouts."""

import functools
import math
from typing import Any

import needle as ndl
from needle import nn
from needle.autograd.modes import mode
from needle.backend.shapes import as_shape
from needle.torch import devices, layouts
from needle.torch.absent import lacks, meaningful
from needle.torch.factories import empty, zeros
from needle.torch.nn import functional as F
from needle.torch.nn import init
from needle.torch.nn.module import Module, ModuleList, Parameter
from needle.torch.random import with_default_generator
from needle.torch.tensors import adopt

_COUNTERPARTS: dict[type, type] = {}
# Methods that subclasses of PyTorch's layers override, each with the one that calls it there.
_INNER_STEPS = {
    "_conv_forward": "forward", "_sa_block": "forward", "_ff_block": "forward",
    "_reset_parameters": "__init__", "reset_running_stats": "reset_parameters",
}  # fmt: skip


def _converted(member: Any) -> Any:
    """PyTorch's form of something that one of needle's constructors has made."""
    kind = type(member)
    if kind is nn.Parameter:
        member.__class__ = Parameter
    elif kind is nn.ModuleList:
        return ModuleList(member)
    elif kind is nn.Linear:
        layer = Linear(member.in_features, member.out_features)
        layer.weight, layer.bias = Parameter(member.weight.T.clone()), _converted(member.bias)
        return layer
    elif kind in _COUNTERPARTS:
        member.__class__ = _COUNTERPARTS[kind]
        _convert_members(member)
    return adopt(member)


def _convert_members(module: Module) -> None:
    for name, member in list(vars(module).items()):
        if isinstance(member, nn.Module | ndl.Tensor) or name in module._optional_parameters:
            setattr(module, name, _converted(member))


class _Ported(Module):
    """Goes before one of needle's layers among a class's bases."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__ and issubclass(cls, nn.module.Layer):
            _COUNTERPARTS[cls.__bases__[-1]] = cls
        for step, caller in _INNER_STEPS.items():
            if step in vars(cls) and caller not in vars(cls):
                ignored = f"and would ignore {cls.__name__}'s; override {caller}"
                raise NotImplementedError(f"{lacks(step)}, {ignored}")

    def __init__(self, *args: Any, device: Any = None, **options: Any) -> None:
        devices.usable(device)
        with with_default_generator:
            super().__init__(*args, **F.with_reduction(meaningful(options)))
        _convert_members(self)
        if hasattr(self, "reset_parameters"):  # which a subclass may have replaced
            self.reset_parameters()


def _ported(base: type, mixin: type = _Ported, name: str = "") -> Any:
    return type(name or base.__name__, (mixin, base), {"__module__": __name__})


def _reset_parameters(self: Any) -> None:
    """The weight and the bias start uniform within 1 / sqrt(fan-in)."""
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

    def forward(self, input: Any) -> Any:
        return F.linear(input, self.weight, self.bias)


class _OfImages(_Ported):
    def forward(self, input: Any) -> Any:
        return layouts.in_format_of(input, super().forward(input))


class _Convolution(_OfImages):
    kernel_size: tuple[int, ...]
    reset_parameters = _reset_parameters

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for name in {"stride", "padding", "dilation", "output_padding"} & vars(self).keys():
            if isinstance(setting := getattr(self, name), int):
                setattr(self, name, (setting,) * len(self.kernel_size))


class _Pooling(_OfImages):
    kernel_size: Any
    stride: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.stride = self.stride or self.kernel_size


class _Normalization(_Ported):
    def reset_parameters(self) -> None:
        for name, x in [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]:
            if name in ("weight", "running_var"):
                init.ones_(x)
            elif name in ("bias", "running_mean", "num_batches_tracked"):
                init.zeros_(x)


class _BatchNorm(_Normalization):
    track_running_stats: bool
    num_batches_tracked: Any
    affine = property(lambda self: self.weight is not None)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        count = zeros((), dtype=ndl.int64) if self.track_running_stats else None
        self.register_buffer("num_batches_tracked", count)

    def forward(self, input: Any) -> Any:
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
        return layouts.in_format_of(input, super().forward(input))


class LayerNorm(_Normalization, nn.LayerNorm1d):
    normalized_shape = property(lambda self: as_shape(self.dim))

    def __init__(self, normalized_shape: Any, *args: Any, **options: Any) -> None:
        super().__init__(normalized_shape, *args, **options)


class GroupNorm(_Normalization, _OfImages, nn.GroupNorm):
    pass


class RMSNorm(_Normalization, nn.RMSNorm):
    def forward(self, x: Any) -> Any:
        return layouts.in_format_of(x, super().forward(x))


class Flatten(_Ported, nn.Flatten):
    def forward(self, input: Any) -> Any:
        return input.flatten(self.start_dim, self.end_dim)


class Embedding(_Ported, nn.Embedding):
    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: Any = None) -> Any:
        layer = cls(*embeddings.shape, padding_idx)
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer


class Identity(_Ported, nn.Identity):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes any arguments, so that it can stand in for any layer."""


class Dropout(_Ported, nn.Dropout):
    inplace: Any = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(p)
        self.inplace = inplace

    def forward(self, input: Any) -> Any:
        return F.dropout(input, self.p, self.training, self.inplace)  # type: ignore[call-arg]


class Dropout2d(_Ported, nn.Dropout2d):
    inplace: Any = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(p)
        self.inplace = inplace

    def forward(self, input: Any) -> Any:
        return F.dropout2d(input, self.p, self.training, self.inplace)  # type: ignore[call-arg]


class _Recurrent(_Ported):
    hidden_size: int

    def reset_parameters(self) -> None:
        for x in self.parameters():
            init.uniform_(x, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def flatten_parameters(self) -> None:
        """This arranges a GPU's memory."""


class _RecurrentLayers(_Recurrent):
    forward = with_default_generator(nn.recurrent.RNNBase.forward)


class MultiheadAttention(_Ported, nn.MultiheadAttention):
    @with_default_generator
    @functools.wraps(nn.MultiheadAttention.forward)
    def forward(self, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
        y, weights = super().forward(query, key, value, *args, **options)
        # PyTorch transposes a sequence-first result, but not on its fast path for inference.
        is_inference = not (self.training or y.requires_grad) and self.num_heads % 2 == 0
        if self.batch_first and y.ndim == 3 and not (is_inference and query is key is value):
            layouts.set_layout(y, layouts.dense(y._array.shape, (1, 0, 2)))
        return y, weights


class TransformerEncoderLayer(_Ported, nn.TransformerEncoderLayer):
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Any = F.relu,
        *args: Any,
        **options: Any,
    ) -> None:
        activation = F.relu if activation == "relu" else activation
        super().__init__(d_model, nhead, dim_feedforward, dropout, activation, *args, **options)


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


class TransformerEncoder(_Ported, nn.TransformerEncoder):
    """In inference, PyTorch may pack a padded batch in a nested tensor. The padding then comes
    back as zeros, and so it does here, under the same conditions.
    """

    def __init__(
        self,
        encoder_layer: Any,
        num_layers: int,
        norm: Any = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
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


class Upsample(Module):
    def __init__(self, size: Any = None, scale_factor: Any = None, mode: str = "nearest") -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode

    def forward(self, input: Any) -> Any:
        return F.interpolate(input, self.size, self.scale_factor, self.mode)


class _Broadcasting(_Ported):
    def forward(self, input: Any, target: Any) -> Any:
        return super().forward(*F.broadcast_pair(input, target))


class _Weighted(_Ported):
    def __init__(self, weight: Any = None, **options: Any) -> None:
        super().__init__(weight=weight, **options)

    def forward(self, input: Any, target: Any) -> Any:  # for these names of the arguments
        return super().forward(input, target)


class _OfClasses(_Weighted):
    def __init__(self, weight: Any = None, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__(weight, ignore_index=ignore_index, **options)


Conv1d, Conv2d, ConvTranspose2d = (
    _ported(base, _Convolution) for base in (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)
)
BatchNorm1d, BatchNorm2d = _ported(nn.BatchNorm1d, _BatchNorm), _ported(nn.BatchNorm2d, _BatchNorm)
RNN, GRU, LSTM = (_ported(base, _RecurrentLayers) for base in (nn.RNN, nn.GRU, nn.LSTM))
RNNCell, GRUCell, LSTMCell = (
    _ported(base, _Recurrent) for base in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)
)
MaxPool1d, MaxPool2d, AvgPool2d = (
    _ported(base, _Pooling) for base in (nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool2d)
)
AdaptiveAvgPool2d = _ported(nn.AdaptiveAvgPool2d, _OfImages)
ReLU, LeakyReLU, ELU, GELU, SiLU = map(_ported, (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU))
Sigmoid, Tanh, Softplus, Softmax, LogSoftmax = map(
    _ported, (nn.Sigmoid, nn.Tanh, nn.Softplus, nn.Softmax, nn.LogSoftmax)
)
MSELoss, L1Loss, SmoothL1Loss, HuberLoss = (
    _ported(base, _Broadcasting) for base in (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
)
BCELoss, BCEWithLogitsLoss = (
    _ported(nn.BCELoss, _Weighted),
    _ported(nn.BCEWithLogitsLoss, _Weighted),
)
CrossEntropyLoss = _ported(nn.CrossEntropyLoss, _OfClasses, "CrossEntropyLoss")
NLLLoss, KLDivLoss = _ported(nn.NLLLoss, _OfClasses), _ported(nn.KLDivLoss)

__all__ = ["Linear", "Upsample", *(kind.__name__ for kind in _COUNTERPARTS.values())]
