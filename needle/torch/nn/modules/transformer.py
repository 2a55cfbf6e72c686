"""The transformer, its encoder and its decoder."""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import needle as ndl
from needle import nn
from needle.autograd.modes import mode
from needle.nn.transformer import as_activation
from needle.torch.factories import full
from needle.torch.nn import init
from needle.torch.nn.module import Module, ModuleList
from needle.torch.nn.modules.activation import gelu, relu
from needle.torch.nn.modules.attention import MultiheadAttention
from needle.torch.nn.modules.dropout import Dropout
from needle.torch.nn.modules.layer import Layer
from needle.torch.nn.modules.linear import Linear
from needle.torch.nn.modules.normalization import LayerNorm
from needle.torch.tensors import Tensor

Activation = str | Callable[[Tensor], Tensor]


class _TransformerLayer(Layer):
    """Attentions and a feed-forward network, with a `norm1`, `dropout1` and so on for each."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )
            self.add_module(name, attention)
        self.linear1: Any = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout: Any = Dropout(dropout)
        self.linear2: Any = Linear(dim_feedforward, d_model, bias, device, dtype)
        branches = range(1, len(self._attentions) + 2)
        for i in branches:
            self.add_module(
                f"norm{i}", LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            )
        for i in branches:
            self.add_module(f"dropout{i}", Dropout(dropout))
        self.activation: Any = relu if activation == "relu" else as_activation(activation)
        self.norm_first = norm_first


class TransformerEncoderLayer(_TransformerLayer, nn.TransformerEncoderLayer):
    """Self-attention and a feed-forward network, each with a residual connection and LayerNorm."""

    _attentions = ("self_attn",)


class TransformerDecoderLayer(_TransformerLayer):
    """An encoder layer that also attends to `memory`, before its feed-forward network."""

    _attentions = "self_attn", "multihead_attn"
    self_attn: MultiheadAttention
    multihead_attn: MultiheadAttention
    norm1: LayerNorm
    norm2: LayerNorm
    norm3: LayerNorm
    dropout1: Dropout
    dropout2: Dropout
    dropout3: Dropout

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch's copies lose an activation that is a module, and its weights are trained so."""
        vars(self).update(state)
        if isinstance(self.activation, Module):
            warnings.warn(
                "as in PyTorch, a copy of a TransformerDecoderLayer runs relu in the place of the "
                f"module {type(self.activation).__name__}; pass a function, such as F.gelu",
                stacklevel=2,
            )
            vars(self)["activation"] = relu

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        def self_attention(x: Tensor) -> Tensor:
            masks: Any = {"attn_mask": tgt_mask, "key_padding_mask": tgt_key_padding_mask}
            y, _ = self.self_attn(x, x, x, **masks, need_weights=False, is_causal=tgt_is_causal)
            return self.dropout1(y)

        def cross_attention(x: Tensor) -> Tensor:
            masks: Any = {"attn_mask": memory_mask, "key_padding_mask": memory_key_padding_mask}
            y, _ = self.multihead_attn(
                x, memory, memory, **masks, need_weights=False, is_causal=memory_is_causal
            )
            return self.dropout2(y)

        def feed_forward(x: Tensor) -> Tensor:
            return self.dropout3(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x, norms = tgt, (self.norm1, self.norm2, self.norm3)
        for branch, norm in zip(
            (self_attention, cross_attention, feed_forward), norms, strict=True
        ):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x


def _takes_nested_tensors(layer: Any) -> bool:
    return (
        isinstance(layer, nn.TransformerEncoderLayer)
        and not layer.norm_first
        and layer.self_attn.batch_first
        and layer.self_attn.in_proj_bias is not None
        and layer.self_attn.num_heads % 2 == 0
        and layer.norm1.eps == layer.norm2.eps
        and (layer.activation in (relu, gelu) or isinstance(layer.activation, nn.ReLU | nn.GELU))
    )


class TransformerEncoder(Layer, nn.TransformerEncoder):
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


class TransformerDecoder(Layer):
    """A stack of copies of one decoder layer, and then `norm`."""

    def __init__(self, decoder_layer: Any, num_layers: int, norm: Any = None) -> None:
        self.layers = ModuleList(copy.deepcopy(decoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return tgt if self.norm is None else self.norm(tgt)


class Transformer(Layer):
    """An encoder of `src`, and a decoder of `tgt` that attends to the encoder's result."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        custom_encoder: Any = None,
        custom_decoder: Any = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings: Any = (
            d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first,
            norm_first, bias, device, dtype,
        )  # fmt: skip
        norm = partial(LayerNorm, d_model, layer_norm_eps, True, bias, device, dtype)
        self.encoder = custom_encoder
        if custom_encoder is None:
            encoder_layer = TransformerEncoderLayer(*settings)
            self.encoder = TransformerEncoder(encoder_layer, num_encoder_layers, norm())
        self.decoder = custom_decoder
        if custom_decoder is None:
            decoder_layer = TransformerDecoderLayer(*settings)
            self.decoder = TransformerDecoder(decoder_layer, num_decoder_layers, norm())
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for x in self.parameters():
            if x.ndim > 1:
                init.xavier_uniform_(x)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """A causal mask: -inf above the diagonal, and 0 elsewhere."""
        return full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
