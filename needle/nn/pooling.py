"""Pooling layers."""

import math
from collections.abc import Sequence
from typing import Any

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor
from needle.fusion import Composite
from needle.nn.convolution import along_row, as_row
from needle.nn.module import Layer
from needle.ops.convolution import Pair
from needle.ops.shapes import along
from needle.utils.arguments import Fixed

OutputSize = int | Sequence[int | None]


def max_pool1d(
    input: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Tensor:
    """The 1-D version of `max_pool2d`, for (n, channels, length) sequences."""
    settings = row_windows(kernel_size, stride, padding, dilation)
    return ops.max_pool2d(as_row("max_pool1d", input), *settings).squeeze(-2)


def row_windows(
    kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair
) -> tuple[Any, ...]:
    """The settings of `max_pool1d`, as those of `max_pool2d` for images of one row."""
    return (
        along_row("max_pool1d", "kernel_size", kernel_size),
        None if stride is None else along_row("max_pool1d", "stride", stride),
        along_row("max_pool1d", "padding", padding, down=0),
        along_row("max_pool1d", "dilation", dilation),
    )


def adaptive_avg_pool2d(input: Operand, output_size: OutputSize) -> Tensor:
    """Average pooling to the (height, width) `output_size`. A size of None keeps the input's."""
    x = as_tensor(input)
    if x.ndim not in (3, 4) or 0 in x.shape[-2:]:
        raise ValueError(
            f"adaptive_avg_pool2d: expected (batch, channels, height, width), not {x.shape}"
        )
    sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    if len(sizes) != 2 or any(n is not None and n < 1 for n in sizes):
        raise ValueError(
            f"adaptive_avg_pool2d: output_size must be one or two sizes, not {output_size}"
        )
    height, width = x.shape[-2:]
    rows, columns = sizes[0] or height, sizes[1] or width
    if height % rows == 0 and width % columns == 0:
        return ops.avg_pool2d(x, (height // rows, width // columns))
    return UnevenPool(rows, columns)(x)


class UnevenPool(Composite):
    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns

    def formula(self, x: Tensor) -> Tensor:
        images = x.permute(*range(x.ndim - 3), -2, -1, -3)  # whose channels are last in memory
        pooled = _window_means(_window_means(images, -3, self.rows), -2, self.columns)
        return pooled.permute(*range(x.ndim - 3), -1, -3, -2)


def _window_means(x: Tensor, axis: int, count: int) -> Tensor:
    """Cut an axis into equal parts, each widened to whole positions."""
    n, axis = x.shape[axis], axis % x.ndim
    parts = [slice(i * n // count, math.ceil((i + 1) * n / count)) for i in range(count)]
    return ops.stack([x[along(axis, part)].mean(axis) for part in parts], axis)


class MaxPool1d(Layer):
    """A max pooling layer for (n, channels, length) sequences. See `max_pool1d`."""

    ceil_mode, return_indices = Fixed(False), Fixed(False)

    def __init__(
        self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
    ) -> None:
        self.kernel_size, self.stride = kernel_size, stride
        self.padding, self.dilation = padding, dilation

    def forward(self, x: Operand) -> Tensor:
        return max_pool1d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class MaxPool2d(Layer):
    """A max pooling layer for (n, channels, height, width) images. See `max_pool2d`."""

    ceil_mode, return_indices = Fixed(False), Fixed(False)

    def __init__(
        self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
    ) -> None:
        self.kernel_size, self.stride = kernel_size, stride
        self.padding, self.dilation = padding, dilation

    def forward(self, x: Operand) -> Tensor:
        return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class AvgPool2d(Layer):
    """An average pooling layer for (n, channels, height, width) images. See `avg_pool2d`."""

    ceil_mode, count_include_pad, divisor_override = Fixed(False), Fixed(True), Fixed(None)

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(self, x: Operand) -> Tensor:
        return ops.avg_pool2d(x, self.kernel_size, self.stride, self.padding)


class AdaptiveAvgPool2d(Layer):
    """Averages over windows that are chosen to give images of the (height, width) `output_size`."""

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: Operand) -> Tensor:
        return adaptive_avg_pool2d(x, self.output_size)
