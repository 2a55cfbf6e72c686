"""Modules, layers and losses."""

from needle.nn import functional
from needle.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from needle.nn.attention import MultiheadAttention
from needle.nn.containers import ModuleDict, ModuleList, ParameterList, Residual, Sequential
from needle.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from needle.nn.dropout import Dropout, Dropout2d
from needle.nn.embedding import Embedding
from needle.nn.linear import Flatten, Identity, Linear
from needle.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
    SoftmaxLoss,
)
from needle.nn.module import Module, Parameter, functional_call
from needle.nn.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm1d, RMSNorm
from needle.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool1d, MaxPool2d
from needle.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from needle.nn.transformer import TransformerEncoder, TransformerEncoderLayer

CrossEntropyLoss, LayerNorm = SoftmaxLoss, LayerNorm1d

__all__ = [
    "ELU", "GELU", "GRU", "LSTM", "RNN", "AdaptiveAvgPool2d", "AvgPool2d", "BCELoss",
    "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "Conv1d", "Conv2d", "ConvTranspose2d",
    "CrossEntropyLoss", "Dropout", "Dropout2d", "Embedding", "Flatten", "GRUCell", "GroupNorm",
    "HuberLoss", "Identity", "KLDivLoss", "L1Loss", "LSTMCell", "LayerNorm", "LayerNorm1d",
    "LeakyReLU", "Linear", "LogSoftmax", "MSELoss", "MaxPool1d", "MaxPool2d", "Module",
    "ModuleDict", "ModuleList", "MultiheadAttention", "NLLLoss", "Parameter", "ParameterList",
    "RMSNorm", "RNNCell", "ReLU", "Residual", "Sequential", "SiLU", "Sigmoid", "SmoothL1Loss",
    "Softmax", "SoftmaxLoss", "Softplus", "Tanh", "TransformerEncoder", "TransformerEncoderLayer",
    "functional", "functional_call",
]  # fmt: skip
