"""Modules, layers and losses."""

from needle.nn import functional
from needle.nn.activations import GELU, ReLU, Sigmoid, Tanh
from needle.nn.attention import MultiheadAttention
from needle.nn.containers import ModuleList, Residual, Sequential
from needle.nn.convolution import Conv2d
from needle.nn.dropout import Dropout
from needle.nn.embedding import Embedding
from needle.nn.layers import Flatten, Identity, Linear
from needle.nn.losses import BCEWithLogitsLoss, L1Loss, MSELoss, SoftmaxLoss
from needle.nn.module import Module, Parameter
from needle.nn.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm1d, RMSNorm
from needle.nn.pooling import AvgPool2d, MaxPool2d
from needle.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from needle.nn.transformer import TransformerEncoder, TransformerEncoderLayer

CrossEntropyLoss, LayerNorm = SoftmaxLoss, LayerNorm1d

__all__ = [
    "GELU", "GRU", "LSTM", "RNN", "AvgPool2d", "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d",
    "Conv2d", "CrossEntropyLoss", "Dropout", "Embedding", "Flatten", "GRUCell", "GroupNorm",
    "Identity", "L1Loss", "LSTMCell", "LayerNorm", "LayerNorm1d", "Linear", "MSELoss", "MaxPool2d",
    "Module", "ModuleList", "MultiheadAttention", "Parameter", "RMSNorm", "RNNCell", "ReLU",
    "Residual", "Sequential", "Sigmoid", "SoftmaxLoss", "Tanh", "TransformerEncoder",
    "TransformerEncoderLayer", "functional",
]  # fmt: skip
