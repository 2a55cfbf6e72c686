"""Layers and losses as functions. Each is defined beside its layer."""

from needle.nn.activations import elu, gelu, leaky_relu, normalize, silu, softplus
from needle.nn.attention import scaled_dot_product_attention
from needle.nn.convolution import conv1d, conv_transpose2d
from needle.nn.dropout import dropout, dropout2d
from needle.nn.embedding import embedding
from needle.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
from needle.nn.normalization import batch_norm, group_norm, layer_norm, rms_norm
from needle.nn.pooling import adaptive_avg_pool2d, max_pool1d
from needle.ops import avg_pool2d, conv2d, log_softmax, max_pool2d, relu, sigmoid, softmax, tanh

__all__ = [
    "adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv_transpose2d", "cross_entropy",
    "dropout", "dropout2d", "elu", "embedding", "gelu", "group_norm", "huber_loss", "kl_div",
    "l1_loss", "layer_norm", "leaky_relu", "log_softmax", "max_pool1d", "max_pool2d", "mse_loss",
    "nll_loss", "normalize", "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu",
    "smooth_l1_loss", "softmax", "softplus", "tanh",
]  # fmt: skip
