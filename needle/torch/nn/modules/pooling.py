"""Pooling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import needle as ndl
from needle import nn
from needle.autograd import as_tensor
from needle.backend import HostArray
from needle.nn import functional as F
from needle.nn.convolution import as_row
from needle.nn.pooling import OutputSize, row_windows
from needle.ops.convolution import Axis, Pair
from needle.ops.pooling import (
    WINDOW_AXES,
    AveragePool,
    MaxPool,
    Pooling,
    pooling_axes,
    unpadded_argmax,
)
from needle.torch import layouts
from needle.torch.layouts import in_format_of
from needle.torch.nn.modules.layer import Layer, describe
from needle.torch.tensors import Tensor


def _starts(axis: Axis) -> HostArray:
    """Where each window starts. The image starts at 0."""
    return np.arange(axis.steps) * axis.stride - axis.before


class MaxPoolIndices(Pooling):
    """Where each window's largest value is, as row * width + column."""

    differentiable, padding = False, MaxPool.padding

    def reduce(self, windows: ndl.Tensor) -> ndl.Tensor:
        down, across = self.axes
        position = unpadded_argmax(windows, self.axes, windows.dtype)[:, :, 0, :, 0].long()
        rows, columns = np.divmod(np.arange(down.kernel * across.kernel), across.kernel)
        offsets = rows * down.dilation * across.size + columns * across.dilation
        corners = _starts(down)[:, None] * across.size + _starts(across)
        return as_tensor(offsets, beside=position)[position] + corners[..., None]


def max_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    row = as_row("max_pool1d", input)
    windows = row_windows(kernel_size, stride or None, padding, dilation)
    axes = pooling_axes("max_pool1d", row, *windows, ceil_mode)
    values = layouts.set_layout(MaxPool(axes)(row).squeeze(-2))
    if return_indices:
        return values, layouts.set_layout(MaxPoolIndices(axes)(row).squeeze(-2))
    return values


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    axes = pooling_axes(
        "max_pool2d", input, kernel_size, stride or None, padding, dilation, ceil_mode
    )
    values = in_format_of(input, MaxPool(axes)(input))
    if return_indices:
        return values, in_format_of(input, MaxPoolIndices(axes)(input))
    return values


class DividedSumPool(AveragePool):
    """Divides by `divisor`, or else by the number of values in the window.

    The padding that `ceil_mode` adds never counts.
    """

    def __init__(self, axes: Sequence[Axis], counts_padding: bool, divisor: int | None) -> None:
        self.axes, self.counts_padding, self.divisor = axes, counts_padding, divisor

    def _counts(self, axis: Axis) -> HostArray:
        margin, starts = axis.before * self.counts_padding, _starts(axis)
        return np.minimum(starts + axis.kernel, axis.size + margin) - np.maximum(starts, -margin)

    def reduce(self, windows: ndl.Tensor) -> ndl.Tensor:
        counts = np.outer(*map(self._counts, self.axes))[..., None].astype(windows.dtype)
        return windows.sum(WINDOW_AXES) / (self.divisor or counts)


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override == 0:
        raise ValueError("avg_pool2d: divisor_override cannot be 0")
    axes = pooling_axes("avg_pool2d", input, kernel_size, stride or None, padding, 1, ceil_mode)
    if ceil_mode or divisor_override or not count_include_pad:
        return in_format_of(input, DividedSumPool(axes, count_include_pad, divisor_override)(input))
    return in_format_of(input, AveragePool(axes)(input))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return in_format_of(input, F.adaptive_avg_pool2d(input, output_size))


class _MaxPool(Layer):
    _pool: Callable[..., Any]

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        dilation: Pair = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, stride or kernel_size
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        windows = self.kernel_size, self.stride, self.padding, self.dilation
        return self._pool(input, *windows, self.ceil_mode, self.return_indices)

    def extra_repr(self) -> str:
        return describe(self, "kernel_size", "stride", "padding", "dilation", "ceil_mode")


class MaxPool1d(_MaxPool):
    """Max pooling over (batch, channels, length)."""

    _pool = staticmethod(max_pool1d)


class MaxPool2d(_MaxPool):
    """Max pooling over (batch, channels, height, width)."""

    _pool = staticmethod(max_pool2d)


class AvgPool2d(Layer):
    """Average pooling over (batch, channels, height, width)."""

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad
        self.divisor_override = divisor_override

    def forward(self, input: Tensor) -> Tensor:
        windows = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool2d(input, *windows, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        return describe(self, "kernel_size", "stride", "padding")


class AdaptiveAvgPool2d(Layer, nn.AdaptiveAvgPool2d):
    """Average pooling to a given height and width."""

    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)

    def extra_repr(self) -> str:
        return describe(self, "output_size")
