"""Layers and losses as functions. Each is defined beside its layer."""

from needle.torch.absent import explain_missing_names
from needle.torch.nn.modules.activation import (
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from needle.torch.nn.modules.attention import scaled_dot_product_attention
from needle.torch.nn.modules.conv import conv1d, conv2d, conv_transpose2d, unfold
from needle.torch.nn.modules.dropout import dropout, dropout2d
from needle.torch.nn.modules.linear import linear
from needle.torch.nn.modules.loss import (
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
from needle.torch.nn.modules.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    normalize,
    rms_norm,
)
from needle.torch.nn.modules.padding import pad
from needle.torch.nn.modules.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool1d, max_pool2d
from needle.torch.nn.modules.sparse import embedding, one_hot
from needle.torch.nn.modules.upsampling import interpolate, pixel_shuffle

__all__ = [
    "adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv_transpose2d", "cross_entropy",
    "dropout", "dropout2d", "elu", "embedding", "gelu", "group_norm", "hardsigmoid", "hardswish",
    "hardtanh", "huber_loss", "instance_norm", "interpolate", "kl_div", "l1_loss", "layer_norm",
    "leaky_relu", "linear", "log_softmax", "logsigmoid", "max_pool1d", "max_pool2d", "mse_loss",
    "nll_loss", "normalize", "one_hot", "pad", "pixel_shuffle", "prelu", "relu", "relu6",
    "rms_norm", "scaled_dot_product_attention", "selu", "sigmoid", "silu", "smooth_l1_loss",
    "softmax", "softplus", "tanh", "unfold",
]  # fmt: skip
explain_missing_names(__name__)
