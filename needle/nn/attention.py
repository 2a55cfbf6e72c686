"""Attention: each query averages the values, weighted by its similarity to their keys."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor, as_tensors
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import floating
from needle.backend.shapes import broadcast_shapes
from needle.fusion import Composite
from needle.nn.dropout import check_probability
from needle.nn.linear import Linear, project, uniform
from needle.nn.module import Layer, Parameter
from needle.ops.factories import AboveDiagonal, zeros
from needle.ops.random import dropout_mask, randn

QUERY_BLOCK = 64
# Longer sequences take a node for each few blocks, so that memory is linear in their length.
MAX_QUERIES_IN_ONE_NODE, QUERIES_IN_A_PART = 512, 128


class AttentionWeights(Composite):
    """softmax(q @ k.T * scale + bias) * keep. Its inputs are q, k, and perhaps keep and bias."""

    def __init__(self, scale: float, is_causal: bool, first: int = 0) -> None:
        self.scale, self.is_causal = scale, is_causal
        self.first = first  # the position of the first query

    def formula(
        self, q: Tensor, k: Tensor, keep: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        scores = q * self.scale @ k.transpose()
        if self.is_causal:
            bias = _causal_bias(q, k, self.first)
        weights = ops.softmax(scores if bias is None else scores + bias)
        return weights if keep is None else weights * keep


class Attention(AttentionWeights):
    """The weights @ v, whose first input is v. It stores no weights for the backward pass.

    It takes a block of queries at a time, whose weights stay in cache. If it is causal, the keys
    after a block's last query are left out, which saves nearly half of the work.
    """

    def formula(self, v: Tensor, *others: Any) -> Tensor:
        q, k, *masks = others
        if q.shape[-2] <= QUERY_BLOCK:
            return super().formula(q, k, *masks) @ v
        return self.in_blocks(QUERY_BLOCK, v, *others)

    def in_blocks(self, height: int, v: Tensor, q: Tensor, k: Tensor, *masks: Tensor) -> Tensor:
        length, blocks = q.shape[-2], []
        for start in range(0, length, height):
            rows, first = slice(start, start + height), self.first + start
            seen = slice(first + height if self.is_causal else None)
            parts = (x.broadcast_to(*x.shape[:-2], length, k.shape[-2]) for x in masks)
            inputs = v[..., seen, :], q[..., rows, :], k[..., seen, :]
            block = Attention(self.scale, self.is_causal, first * self.is_causal)
            run = block.formula if height == QUERY_BLOCK else block
            blocks.append(run(*inputs, *(x[..., rows, seen] for x in parts)))
        return ops.cat(blocks, -2)


def _as_bias(name: str, mask: Operand, q: Tensor, hides: bool) -> Tensor:
    """What to add to the scores: a float mask itself, or -inf where a bool mask equals `hides`."""
    mask, dtype = as_tensor(mask, beside=q), floating(q.dtype)
    if mask.dtype.kind == "f":
        return mask.to(dtype)
    if mask.dtype.kind != "b":
        raise TypeError(f"attention: {name} must hold bools or floats, not {mask.dtype}")
    return ops.where(mask == hides, -math.inf, zeros((), dtype=dtype, device=q.device))


def _causal_bias(q: Tensor, k: Tensor, first: int = 0) -> Tensor:
    shape = q.shape[-2], k.shape[-2]
    return AboveDiagonal(shape, -math.inf, floating(q.dtype), q.device, first)()


def _scores_shape(q: Tensor, k: Tensor, v: Tensor) -> Shape:
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention: expected queries (..., L, E), keys (..., S, E) and values (..., S, V), "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    batch = broadcast_shapes("attention", q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return (*batch, q.shape[-2], k.shape[-2])


def _masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    with_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    shape, keep = _scores_shape(q, k, v), None
    if bias is not None:
        if not bias.ndim or broadcast_shapes("attention's mask", bias.shape, shape) != shape:
            raise ValueError(f"attention: the mask {bias.shape} does not fit the scores {shape}")
        if is_causal:
            bias, is_causal = bias + _causal_bias(q, k), False
        # The softmax of a row that is all -inf is NaN. Unmask it, and zero its weights instead.
        keep = (bias != -math.inf).sum(-1, keepdims=True) > 0
        bias, keep = ops.where(keep, bias, 0), keep.to(bias.dtype)
    if check_probability(dropout_p) > 0:
        like_scores = zeros((), dtype=q.dtype, device=q.device).broadcast_to(shape)
        dropout_keep = dropout_mask(like_scores, dropout_p)
        keep = dropout_keep if keep is None else keep * dropout_keep
    settings = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale), bool(is_causal)
    masks = [x for x in (keep, bias) if x is not None]
    if not with_weights:
        attention, inputs = Attention(*settings), (v, q, k, *masks)
        if shape[-2] > MAX_QUERIES_IN_ONE_NODE:
            return attention.in_blocks(QUERIES_IN_A_PART, *inputs), None
        return attention(*inputs), None
    weights = AttentionWeights(*settings)(q, k, *masks)
    return weights @ v, weights


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """Attention over the last two axes: softmax(query @ key.T * scale) @ value.

    `query` is (..., L, E), `key` is (..., S, E), `value` is (..., S, V), and the result is
    (..., L, V). `scale` defaults to 1 / sqrt(E), and `dropout_p` applies to the attention weights.

    A bool mask is True where a query may see a key, and a float mask is added to the scores. With
    `is_causal`, query i also sees no key after key i. A query that sees no key gives zeros, and
    sends no NaN to any gradient.

    >>> same = [[0.0], [0.0]]
    >>> scaled_dot_product_attention(same, same, [[2.0], [4.0]], is_causal=True).tolist()
    [[2.0], [3.0]]
    """
    q, k, v = as_tensors(query, key, value)
    bias = None if attn_mask is None else _as_bias("attn_mask", attn_mask, q, hides=False)
    return _masked_attention(q, k, v, bias, dropout_p, is_causal, scale)[0]


class MultiheadAttention(Layer):
    """Multi-head attention: project the inputs, attend in each head, and project the result.

    The parameters have PyTorch's names and initialization. `in_proj_weight` stacks the (out, in)
    projections of queries, keys and values. If the keys' width `kdim` or the values' width `vdim`
    differs from `embed_dim`, they are `q_proj_weight`, `k_proj_weight` and `v_proj_weight` instead.
    `out_proj` is a `Linear`. `add_bias_kv` appends a learned key and value to each sequence, and
    `add_zero_attn` appends zeros.
    """

    _optional_parameters = ("in_proj_weight", "in_proj_bias", "bias_k", "bias_v")
    in_proj_weight: Any
    in_proj_bias: Any
    bias_k: Any
    bias_v: Any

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
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: embed_dim={embed_dim} does not split into {num_heads} heads"
            )
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.head_dim = embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn = check_probability(dropout), add_zero_attn
        self.batch_first = batch_first

        def xavier(rows: int, columns: int) -> Parameter:
            return uniform((rows, columns), math.sqrt(6 / (rows + columns)), device, dtype)

        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = xavier(3 * embed_dim, embed_dim)
        else:
            self.in_proj_weight = None
            self.q_proj_weight = xavier(embed_dim, embed_dim)
            self.k_proj_weight = xavier(embed_dim, self.kdim)
            self.v_proj_weight = xavier(embed_dim, self.vdim)
        self.in_proj_bias = self.bias_k = self.bias_v = None
        if bias:
            self.in_proj_bias = Parameter(zeros(3 * embed_dim, device=device, dtype=dtype))
        if add_bias_kv:
            pair = randn(2, 1, 1, embed_dim, device=device, dtype=dtype) / math.sqrt(embed_dim)
            self.bias_k, self.bias_v = Parameter(pair[0]), Parameter(pair[1])
        self.out_proj = Linear(embed_dim, embed_dim, bias, device=device, dtype=dtype)
        self.out_proj.weight = uniform((embed_dim, embed_dim), embed_dim**-0.5, device, dtype)

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Operand | None = None,
        need_weights: bool = True,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return (output, attention weights), for L queries and S keys.

        Inputs are (length, n, width), (n, length, width) with `batch_first`, or (length, width).
        The output has the shape of `query`. The weights are (n, L, S), or (n, heads, L, S) without
        `average_attn_weights`, or None without `need_weights`.

        `key_padding_mask` is (n, S), and `attn_mask` is (L, S) or (n * heads, L, S). A bool mask is
        True where a key is hidden, the opposite of `scaled_dot_product_attention`. A float mask is
        added to the scores. `is_causal` hides later keys, with or without a mask.
        """
        inputs = [as_tensor(x, beside=self.out_proj.weight) for x in (query, key, value)]
        self._check(*inputs)
        q, k, v = (self._split_heads(x) for x in self._project(*inputs))
        bias = self._bias(q, k, key_padding_mask, attn_mask)
        if self.bias_k is not None or self.add_zero_attn:
            if is_causal:  # which must not hide the added keys
                bias = _causal_bias(q, k) if bias is None else bias + _causal_bias(q, k)
            k, v, bias = self._add_keys(k, v, bias)
            is_causal = False
        dropout = self.dropout * self.training
        y, weights = _masked_attention(q, k, v, bias, dropout, is_causal, None, need_weights)
        y = self.out_proj.forward(self._join_heads(y))  # as in PyTorch, without its hooks
        if weights is None:
            return y, None
        return y, weights.mean(-3) if average_attn_weights else weights

    def _check(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        widths, batch = (self.embed_dim, self.kdim, self.vdim), 0 if self.batch_first else 1
        if not (
            q.ndim == k.ndim == v.ndim in (2, 3)
            and (q.shape[-1], k.shape[-1], v.shape[-1]) == widths
            and k.shape[:-1] == v.shape[:-1]
            and (q.ndim == 2 or q.shape[batch] == k.shape[batch])
        ):
            queries, keys = ("n, L", "n, S") if self.batch_first else ("L, n", "S, n")
            raise ValueError(
                f"MultiheadAttention: expected queries ({queries}, {widths[0]}), keys ({keys}, "
                f"{widths[1]}) and values ({keys}, {widths[2]}), or all without n, "
                f"not {q.shape}, {k.shape} and {v.shape}"
            )

    def _project(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        stacked, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if stacked is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif q is k is v:
            return project(q, stacked, bias).split(width, -1)
        else:
            weights = stacked.split(width)
        biases = (None, None, None) if bias is None else bias.split(width)
        return [project(*parts) for parts in zip((q, k, v), weights, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """To (n, heads, length, head_dim), or the same without n."""
        x = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        return x.transpose(-3, -2) if self.batch_first or x.ndim == 3 else x.permute(1, 2, 0, 3)

    def _join_heads(self, y: Tensor) -> Tensor:
        y = y.transpose(-3, -2) if self.batch_first or y.ndim == 3 else y.permute(2, 0, 1, 3)
        return y.flatten(-2)

    def _bias(
        self, q: Tensor, k: Tensor, key_padding_mask: Operand | None, attn_mask: Operand | None
    ) -> Tensor | None:
        """The sum of the masks, shaped to broadcast against the scores."""
        batch, pairs, bias = q.shape[:-3], (q.shape[-2], k.shape[-2]), None
        if attn_mask is not None:
            bias = _as_bias("attn_mask", attn_mask, q, hides=True)
            for_each_head = (math.prod(q.shape[:-2]), *pairs)
            if bias.shape == for_each_head:
                bias = bias.reshape(*q.shape[:-2], *pairs)
            elif bias.shape != pairs:
                raise ValueError(
                    f"MultiheadAttention: attn_mask must be {pairs} or {for_each_head}, "
                    f"not {bias.shape}"
                )
        if key_padding_mask is not None:
            padding = _as_bias("key_padding_mask", key_padding_mask, q, hides=True)
            if padding.shape != (expected := (*batch, k.shape[-2])):
                raise ValueError(
                    f"MultiheadAttention: key_padding_mask must be {expected}, not {padding.shape}"
                )
            padding = padding[..., None, None, :]
            bias = padding if bias is None else bias + padding
        return bias

    def _add_keys(
        self, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append the learnt key and value, and a pair of zeros. No mask hides these."""
        keys, values, shape = [k], [v], (*k.shape[:-2], 1, self.head_dim)
        if self.bias_k is not None:
            keys.append(self.bias_k.reshape(shape[-3:]).broadcast_to(shape))
            values.append(self.bias_v.reshape(shape[-3:]).broadcast_to(shape))
        if self.add_zero_attn:
            keys.append(zeros(shape, dtype=k.dtype, device=k.device))
            values.append(keys[-1])
        if bias is not None:
            bias = ops.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, len(keys) - 1)])
        return ops.cat(keys, -2), ops.cat(values, -2), bias
