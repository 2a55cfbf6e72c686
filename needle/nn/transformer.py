"""The transformer's encoder."""

import copy
from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor
from needle.backend.devices import DeviceLike
from needle.nn.activations import gelu
from needle.nn.attention import MultiheadAttention
from needle.nn.containers import ModuleList
from needle.nn.dropout import Dropout
from needle.nn.linear import Linear, uniform
from needle.nn.module import Layer, Module
from needle.nn.normalization import LayerNorm1d


def _linear(
    fan_in: int, fan_out: int, bias: bool, device: DeviceLike, dtype: DTypeLike | None
) -> Linear:
    """A Linear that starts as PyTorch's does."""
    layer = Linear(fan_in, fan_out, bias, device=device, dtype=dtype)
    layer.weight = uniform((fan_in, fan_out), fan_in**-0.5, device, dtype)
    layer.bias = uniform((fan_out,), fan_in**-0.5, device, dtype) if bias else None
    return layer


def as_activation(activation: str | Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    if not isinstance(activation, str):
        return activation
    if activation not in ("relu", "gelu"):
        raise ValueError(f"activation must be 'relu', 'gelu' or a function, not {activation!r}")
    return ops.relu if activation == "relu" else gelu


class TransformerEncoderLayer(Layer):
    """A transformer block: self-attention, and then a two-layer feed-forward network.

        x = norm1(x + self_attn(x))
        x = norm2(x + linear2(activation(linear1(x))))

    With `norm_first`, each layer normalization applies to the input of its residual branch instead.
    `d_model` is the width of x, and `nhead` the number of heads. `activation` is "relu", "gelu" or
    a function. The parameters have PyTorch's names and initialization.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = ops.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
        )
        self.linear1 = _linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = _linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1 = LayerNorm1d(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
        self.norm2 = LayerNorm1d(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation, self.norm_first = as_activation(activation), norm_first

    def forward(
        self,
        src: Operand,
        src_mask: Operand | None = None,
        src_key_padding_mask: Operand | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Return a tensor shaped like `src`. Shapes and masks are as for `MultiheadAttention`."""

        def attention(x: Tensor) -> Tensor:
            masks: Any = {"attn_mask": src_mask, "key_padding_mask": src_key_padding_mask}
            y, _ = self.self_attn(x, x, x, **masks, need_weights=False, is_causal=is_causal)
            return self.dropout1(y)

        def feed_forward(x: Tensor) -> Tensor:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x = as_tensor(src, beside=self.linear1.weight)
        if self.norm_first:
            x = x + attention(self.norm1(x))
            return x + feed_forward(self.norm2(x))
        x = self.norm1(x + attention(x))
        return self.norm2(x + feed_forward(x))


class TransformerEncoder(Layer):
    """A stack of `num_layers` copies of `encoder_layer`, followed by the module `norm`, if any.

    All copies start with the same weights. `enable_nested_tensor` and `mask_check` are accepted for
    compatibility with PyTorch, and have no effect.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        if num_layers < 1:
            raise ValueError(f"TransformerEncoder: num_layers must be at least 1, not {num_layers}")
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Operand,
        mask: Operand | None = None,
        src_key_padding_mask: Operand | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Run the layers in order on `src`, each with the same masks."""
        x = self._run_layers(src, mask, src_key_padding_mask, bool(is_causal))
        return x if self.norm is None else self.norm(x)

    def _run_layers(self, x: Any, mask: Any, padding: Any, is_causal: bool) -> Tensor:
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=is_causal)
        return x
