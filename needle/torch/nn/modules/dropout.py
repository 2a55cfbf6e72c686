"""Dropout."""

# needle's functions are annotated with its base class, though they return that of their inputs.
# mypy: disable-error-code="return-value"
from typing import Any

from needle import nn
from needle.nn import functional as F
from needle.nn.dropout import check_probability
from needle.torch.functions import in_place, retyped
from needle.torch.nn.modules.layer import Layer, describe
from needle.torch.random import with_default_generator
from needle.torch.tensors import Tensor


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    drop = in_place(retyped(F.dropout)) if inplace and training else F.dropout
    return with_default_generator.call(drop, input, p, training)


def _drop_channels(input: Tensor, p: float, training: bool) -> Tensor:
    """The first two axes are the batch and the channels, however many follow."""
    images = input if input.ndim == 4 else input.reshape(len(input), input.shape[1], -1, 1)
    return F.dropout2d(images, p, training).reshape(input.shape)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    drop = in_place(_drop_channels) if inplace and training else _drop_channels
    return with_default_generator.call(drop, input, p, training)


class _Dropout(Layer):
    inplace: Any = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = check_probability(p), inplace

    def extra_repr(self) -> str:
        return describe(self, "p", "inplace")


class Dropout(_Dropout, nn.Dropout):
    """In training, zeros each value with probability p, and scales the rest by 1 / (1 - p)."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout, nn.Dropout2d):
    """Dropout of whole channels."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)
