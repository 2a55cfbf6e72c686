"""Attention."""

# needle's functions are annotated with its base class, though they return that of their inputs.
# mypy: disable-error-code="return-value"
from typing import Any

from needle import nn
from needle.nn import functional as F
from needle.torch import layouts
from needle.torch.nn import init
from needle.torch.nn.modules.layer import StatefulLayer
from needle.torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from needle.torch.random import with_default_generator
from needle.torch.tensors import Tensor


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


class MultiheadAttention(StatefulLayer, nn.MultiheadAttention):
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
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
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
