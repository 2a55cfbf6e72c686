"""Modules, layers and losses."""

from needle.nn import functional
from needle.nn.containers import ModuleList, Residual, Sequential
from needle.nn.layers import (
    GELU,
    AvgPool2d,
    Conv2d,
    Dropout,
    Embedding,
    Flatten,
    Identity,
    Linear,
    MaxPool2d,
    ReLU,
    Sigmoid,
    Tanh,
)  # fmt: skip
from needle.nn.losses import BCEWithLogitsLoss, L1Loss, MSELoss, SoftmaxLoss
from needle.nn.module import Module, Parameter
from needle.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm1d

CrossEntropyLoss, LayerNorm = SoftmaxLoss, LayerNorm1d

__all__ = [
    "GELU", "AvgPool2d", "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "Conv2d",
    "CrossEntropyLoss", "Dropout", "Embedding", "Flatten", "Identity", "L1Loss", "LayerNorm",
    "LayerNorm1d", "Linear", "MSELoss", "MaxPool2d", "Module", "ModuleList", "Parameter", "ReLU",
    "Residual", "Sequential", "Sigmoid", "SoftmaxLoss", "Tanh", "functional",
]  # fmt: skip
