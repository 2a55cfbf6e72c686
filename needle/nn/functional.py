"""Layers and losses as functions. Each is defined beside its layer."""

from needle.nn.activations import gelu
from needle.nn.attention import scaled_dot_product_attention
from needle.nn.dropout import dropout
from needle.nn.embedding import embedding
from needle.nn.losses import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss
from needle.nn.normalization import batch_norm, group_norm, layer_norm, rms_norm
from needle.ops import (
    avg_pool2d,
    conv2d,
    log_softmax,
    max_pool2d,
    relu,
    sigmoid,
    softmax,
    softplus,
    tanh,
)

__all__ = [
    "avg_pool2d", "batch_norm", "binary_cross_entropy_with_logits", "conv2d", "cross_entropy",
    "dropout", "embedding", "gelu", "group_norm", "l1_loss", "layer_norm", "log_softmax",
    "max_pool2d", "mse_loss", "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid",
    "softmax", "softplus", "tanh",
]  # fmt: skip
