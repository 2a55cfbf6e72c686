"""Pooling: a reduction over a view of an image's windows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from needle.autograd import Elementwise, Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.backend import Array, Arrays, Device, DType, HostArray
from needle.backend.dtypes import floating
from needle.fusion import Composite
from needle.ops.binary import maximum
from needle.ops.convolution import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Axis,
    Pair,
    geometry,
    padded,
    windows_of,
)
from needle.ops.reductions import Max, mean, reduced_sizes
from needle.ops.shapes import Reshape, Slice, Unslice, sum_to

WINDOW_AXES = (2, 4)
MIN_OVERLAP_TO_SEPARATE = 2
MIN_CHANNELS_TO_REORDER = 4  # so that they lie side by side, and share a vector


class Contiguous(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (x,) = arrays
        return x.view() if x.flags.c_contiguous else device.copy(x)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad


def channels_last(images: Tensor) -> Tensor:
    """(n, c, h, w) as (n, h, w, c), and in that order in memory if there are enough channels."""
    pixels = images.permute(CHANNELS_LAST)
    return Contiguous()(pixels) if images.shape[1] >= MIN_CHANNELS_TO_REORDER else pixels


class Unfold(KernelOp):
    def __init__(self, axes: Sequence[Axis], fill: float = 0) -> None:
        self.axes, self.fill = axes, fill

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (x,) = arrays
        return windows_of(device, padded(device, x, self.axes, fill=self.fill), self.axes)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        down, across = self.axes
        if all(a.kernel == a.stride and a.dilation == 1 for a in self.axes):  # they tile the image
            covered = len(grad), down.steps * down.kernel, across.steps * across.kernel
            images = Reshape((*covered, grad.shape[5]))(grad)
            if covered[1:] != (down.padded, across.padded):
                shape = len(grad), down.padded, across.padded, grad.shape[5]
                images = Unslice(shape, [tuple(map(slice, covered))])(images)
        else:
            images = Fold(self.axes)(grad)
        inside = (slice(axis.before, axis.before + axis.size) for axis in self.axes)
        return Slice((slice(None), *inside))(images)


class Fold(KernelOp):
    """Add each window back onto the padded image that it came from."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (windows,) = arrays
        down, across = self.axes
        shape = len(windows), down.padded, across.padded, windows.shape[5]
        out = device.full(shape, 0, windows.dtype)
        targets = windows_of(device, out, self.axes)
        for i, j in np.ndindex(down.kernel, across.kernel):
            target = targets[:, :, i, :, j]
            device.map("add", target, target, windows[:, :, i, :, j])
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Unfold([a._replace(size=a.padded, before=0, after=0) for a in self.axes])(grad)


def _first_inside(axis: Axis) -> HostArray:
    """For each window along an axis, the first of its positions that is not padding."""
    overhang = np.maximum(axis.before - np.arange(axis.steps) * axis.stride, 0)
    return np.ceil(overhang / axis.dilation)


def unpadded_argmax(windows: Tensor, axes: Sequence[Axis], dtype: DType) -> Tensor:
    """WindowArgmax, in which the padding never wins, though it ties with -inf."""
    argmax = WindowArgmax(dtype)(windows)
    if not any(axis.before for axis in axes):
        return argmax
    row, column = map(_first_inside, axes)
    first = row.reshape(-1, 1, 1, 1, 1) * axes[1].kernel + column.reshape(-1, 1, 1)
    return maximum(argmax, first.astype(dtype))


class WindowMax(Max):
    """The first of a tie gets all the gradient, as in PyTorch."""

    def __init__(self, geometry: Sequence[Axis]) -> None:
        super().__init__(WINDOW_AXES)
        self.geometry = geometry

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (windows,) = node.inputs
        argmax, (kh, kw) = unpadded_argmax(windows, self.geometry, grad.dtype), windows.shape[2::2]
        positions = np.arange(kh * kw, dtype=grad.dtype).reshape(kh, 1, kw, 1)
        return Match()(Reshape(argmax.shape)(grad), argmax, positions)


class WindowArgmax(KernelOp):
    """Where in each window its first largest value lies, as a float for `Match` to compare."""

    differentiable = False

    def __init__(self, dtype: DType) -> None:
        self.dtype = np.dtype(dtype)

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (windows,) = arrays
        out = device.empty(reduced_sizes(windows.shape, WINDOW_AXES).kept, self.dtype)
        device.reduce("argmax", out, windows)
        return out


class Match(Elementwise):
    """`x` where `a` equals `b`, and 0 elsewhere."""

    kernel = "match"

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        x, a, b = node.inputs
        return sum_to(Match()(grad, a, b), x.shape), None, None


def image_windows(x: Tensor, axes: Sequence[Axis], fill: float = 0) -> Tensor:
    """The windows of (n, c, h, w) or of (c, h, w), as `windows_of` gives them."""
    images = x if x.ndim == 4 else x[None]
    is_padded = any(axis.before or axis.after for axis in axes)  # which copies them anyway
    return Unfold(axes, fill)(images.permute(CHANNELS_LAST) if is_padded else channels_last(images))


class Pooling(Composite):
    padding: float

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes

    def reduce(self, windows: Tensor) -> Tensor:
        raise NotImplementedError

    def formula(self, x: Tensor) -> Tensor:
        windows = image_windows(x.to(floating(x.dtype)), self.axes, self.padding)
        pooled = self.reduce(windows).permute(CHANNELS_FIRST)
        return pooled if x.ndim == 4 else pooled[0]


class MaxPool(Pooling):
    padding = -math.inf

    def reduce(self, windows: Tensor) -> Tensor:
        return WindowMax(self.axes)(windows)

    def formula(self, x: Tensor) -> Tensor:
        """Windows that overlap much take two passes: across first, to keep the order of ties."""
        down, across = self.axes
        if min(down.kernel - down.stride, across.kernel - across.stride) < MIN_OVERLAP_TO_SEPARATE:
            return super().formula(x)
        rows = MaxPool((Axis(down.size, 1, 1, 1, 0, 0), across)).formula(x)
        return MaxPool((down, Axis(across.steps, 1, 1, 1, 0, 0))).formula(rows)


class AveragePool(Pooling):
    padding = 0

    def reduce(self, windows: Tensor) -> Tensor:
        return mean(windows, WINDOW_AXES)


def pooling_axes(
    op: str, x: Tensor, kernel: Pair, stride: Pair | None, *rest: Any
) -> Sequence[Axis]:
    down, across = geometry(op, x.shape, kernel, kernel if stride is None else stride, *rest)
    if down.before > down.kernel // 2 or across.before > across.kernel // 2:
        raise ValueError(f"{op}: padding {rest[0]} is more than half of the kernel size {kernel}")
    return down, across


def max_pool2d(
    input: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Tensor:
    """Max pooling: the largest value in each window of (n, channels, h, w) images.

    The axis n is optional. Each setting is a number or a (height, width) pair. `stride` defaults to
    `kernel_size`, so that windows do not overlap.
    """
    x = as_tensor(input)
    return MaxPool(pooling_axes("max_pool2d", x, kernel_size, stride, padding, dilation))(x)


def avg_pool2d(
    input: Operand, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0
) -> Tensor:
    """Average pooling: the mean of each window, as in `max_pool2d`. Padding counts as zeros."""
    x = as_tensor(input)
    return AveragePool(pooling_axes("avg_pool2d", x, kernel_size, stride, padding, 1))(x)
