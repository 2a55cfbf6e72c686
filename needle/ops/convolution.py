"""Convolution and pooling, with no kernels of their own.

The matmul kernel reads a strided view of an image's windows where they lie, so nothing is unrolled.
Inside this file images are (batch, height, width, channels). The results are NCHW views of that
order, which elementwise ops keep: the next layer then finds its channels contiguous.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from needle.arrays import as_shape, floating, promote
from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensors, needs, wrap
from needle.backend import Array, Shape
from needle.devices import Device
from needle.ops.elementwise import Match
from needle.ops.indexing import Slice, Unslice
from needle.ops.reductions import Max, mean
from needle.ops.shapes import Permute, Reshape

Pair = int | Sequence[int]

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

# A convolution takes as many images at a time as have this many values in all their windows.
# That bounds its padded copy, and what the numpy backend unrolls.
WINDOW_VALUES_AT_ONCE = 1 << 23


class Axis(NamedTuple):
    """How a kernel moves along the height or the width of an image."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def steps(self) -> int:
        return (self.padded - self.reach) // self.stride + 1


def as_pair(op: str, name: str, value: Pair, least: int) -> Shape:
    pair = as_shape(value)
    if len(pair) not in (1, 2) or min(pair) < least:
        raise ValueError(f"{op}: {name} must be one or two integers from {least} up, not {value}")
    return pair[0], pair[-1]


def _geometry(
    op: str, shape: Shape, kernel: Pair, stride: Pair, padding: Pair | str, dilation: Pair
) -> list[Axis]:
    if len(shape) not in (3, 4):
        raise ValueError(f"{op}: expected (batch, channels, height, width), not the shape {shape}")
    kernel, stride = as_pair(op, "the kernel size", kernel, 1), as_pair(op, "stride", stride, 1)
    dilation = as_pair(op, "dilation", dilation, 1)
    if not isinstance(padding, str):
        totals = [2 * side for side in as_pair(op, "padding", padding, 0)]
    elif padding == "valid" or (padding == "same" and stride == (1, 1)):
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
    else:
        raise ValueError(f"{op}: padding can be 'valid', or 'same' at stride 1, not {padding!r}")
    fields = zip(shape[-2:], kernel, stride, dilation, totals, strict=True)
    axes = [Axis(n, k, s, d, total // 2, total - total // 2) for n, k, s, d, total in fields]
    if any(axis.reach > axis.padded for axis in axes):
        raise ValueError(
            f"{op}: the kernel {kernel} at dilation {dilation} is larger than the input "
            f"{shape} with padding {padding}"
        )
    return axes


def _windows(padded: Array, axes: Sequence[Axis]) -> Array:
    """View (n, h, w, c) as (n, steps down, kernel height, steps across, kernel width, c)."""
    shape, strides = [len(padded)], [padded.strides[0]]
    for axis, stride in zip(axes, padded.strides[1:3], strict=True):
        shape += [axis.steps, axis.kernel]
        strides += [stride * axis.stride, stride * axis.dilation]
    return as_strided(padded, (*shape, padded.shape[3]), (*strides, padded.strides[3]))


def _padded(
    device: Device, images: Array, axes: Sequence[Axis], gaps: Shape = (1, 1), fill: float = 0
) -> Array:
    """Pad, after spreading the pixels `gaps` apart. Padding below zero crops."""
    if gaps == (1, 1) and all(axis.before == axis.after == 0 for axis in axes):
        return images
    source, target = [slice(None)], [slice(None)]
    for axis, gap, n in zip(axes, gaps, images.shape[1:3], strict=True):
        first = max(0, -(axis.before // gap))
        last = max(first, min(n, -((axis.before - axis.padded) // gap)))
        source.append(slice(first, last))
        target.append(slice(axis.before + first * gap, axis.before + last * gap, gap))
    shape = len(images), axes[0].padded, axes[1].padded, images.shape[3]
    out = device.full(shape, fill, images.dtype)
    device.map("copy", out[tuple(target)], images[tuple(source)])
    return out


class Convolution(KernelOp):
    """Images x, weights w and results y are tied by one trilinear form, sum(conv(x, w) * y).

    Its derivative by any one of them is a bilinear function of the other two: the convolution
    itself, and its two gradients. So this op, given two of the three, has itself for a gradient.
    """

    def __init__(self, wanted: str, axes: Sequence[Axis], groups: int) -> None:
        self.wanted, self.axes, self.groups = wanted, axes, groups

    def compute(self, a: Array, b: Array) -> Array:
        dtype = floating(promote(a.dtype, b.dtype))
        solve = {"y": self.results, "x": self.images, "w": self.weights}[self.wanted]
        return solve(self.device.cast(a, dtype), self.device.cast(b, dtype))

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        given = "xwy".replace(self.wanted, "")
        known = dict(zip(given, node.inputs, strict=True)) | {self.wanted: grad}
        return [
            Convolution(name, self.axes, self.groups)(*(known[k] for k in "xwy" if k != name))
            if needs(known[name])
            else None
            for name in given
        ]

    def patches(
        self, images: Array, axes: Sequence[Axis], gaps: Shape = (1, 1)
    ) -> Iterator[tuple[slice, Array]]:
        """Yield parts of the batch, each as (group, n, down, across, kh, kw, channel)."""
        per_image = images.shape[3] * math.prod(axis.steps * axis.kernel for axis in axes)
        count = max(1, WINDOW_VALUES_AT_ONCE // max(per_image, 1))
        for first in range(0, len(images), count):
            part = slice(first, first + count)
            windows = _windows(_padded(self.device, images[part], axes, gaps), axes)
            grouped = windows.reshape(
                *windows.shape[:5], self.groups, images.shape[3] // self.groups
            )
            yield part, grouped.transpose(5, 0, 1, 3, 2, 4, 6)

    def pixels(self, images: Array) -> Array:
        """(n, h, w, c) as (group, pixel, channel)."""
        shape = math.prod(images.shape[:3]), self.groups, images.shape[3] // self.groups
        return self.device.reshape(images, shape).swapaxes(0, 1)

    def multiply(self, out: Array, a: Array, b: Array) -> None:
        # jit folds what follows into a plain product only.
        self.device.matmul(*((out[0], a[0], b[0]) if self.groups == 1 else (out, a, b)))

    def correlate(self, x: Array, taps: Array, axes: Sequence[Axis], gaps: Shape = (1, 1)) -> Array:
        """`taps` is (group, kh, kw, channel in, channel out)."""
        groups, *window, channels = taps.shape
        matrix = self.device.reshape(taps, (groups, math.prod(window), channels))
        out = self.device.empty((len(x), axes[0].steps, axes[1].steps, groups * channels), x.dtype)
        for part, patches in self.patches(x, axes, gaps):
            self.multiply(self.pixels(out[part]), patches, matrix)
        return out

    def by_group(self, w: Array) -> Array:
        return w.reshape(self.groups, len(w) // self.groups, *w.shape[1:])

    def results(self, x: Array, w: Array) -> Array:
        return self.correlate(x, self.by_group(w).transpose(0, 3, 4, 2, 1), self.axes)

    def images(self, w: Array, y: Array) -> Array:
        """Slide the flipped kernel over y, spread out by the stride."""
        axes = []
        for axis in self.axes:
            spread, before = (axis.steps - 1) * axis.stride + 1, axis.reach - 1 - axis.before
            after = axis.size + axis.before - spread
            axes.append(Axis(spread, axis.kernel, 1, axis.dilation, before, after))
        taps = self.by_group(w)[..., ::-1, ::-1].transpose(0, 3, 4, 1, 2)
        return self.correlate(y, taps, axes, tuple(axis.stride for axis in self.axes))

    def weights(self, x: Array, y: Array) -> Array:
        device, groups, kernel = self.device, self.groups, [axis.kernel for axis in self.axes]
        fan_in, fan_out = x.shape[3] // groups, y.shape[3] // groups
        total = device.full((groups, fan_out, fan_in, *kernel), 0, x.dtype)
        for part, patches in self.patches(x, self.axes):
            share = device.empty((groups, math.prod(kernel) * fan_in, fan_out), x.dtype)
            self.multiply(share, patches.transpose(0, 4, 5, 6, 1, 2, 3), self.pixels(y[part]))
            share = share.reshape(groups, *kernel, fan_in, fan_out).transpose(0, 4, 3, 1, 2)
            device.map("add", total, total, share)
        return total.reshape(y.shape[3], fan_in, *kernel)


def _channels_last(x: Tensor) -> Tensor:
    return Permute(CHANNELS_LAST)(x if x.ndim == 4 else x[None])


def _channels_first(y: Tensor, ndim: int) -> Tensor:
    y = Permute(CHANNELS_FIRST)(y)
    return y if ndim == 4 else y[0]


def conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (n, in, h, w) images with (out, in / groups, kh, kw) weights.

    >>> conv2d(np.ones((8, 3, 32, 32)), np.ones((16, 3, 5, 5)), stride=2).shape
    (8, 16, 14, 14)
    """
    x, w = as_tensors(input, weight)
    if w.ndim != 4:
        raise ValueError(f"conv2d: expected (out, in, kh, kw) weights, not the shape {w.shape}")
    axes = _geometry("conv2d", x.shape, w.shape[2:], stride, padding, dilation)
    if groups < 1 or x.shape[-3] != w.shape[1] * groups or len(w) % groups:
        raise ValueError(
            f"conv2d: the input {x.shape} has {x.shape[-3]} channels, which do not fit the "
            f"weights {w.shape} with groups={groups}"
        )
    y = Convolution("y", axes, groups)(_channels_last(x), w)
    if bias is not None:
        if (bias := as_tensors(w, bias)[1]).shape != w.shape[:1]:
            raise ValueError(f"conv2d: the bias {bias.shape} does not fit the weights {w.shape}")
        y = (y.flatten(0, 2) + bias).reshape(y.shape)
    return _channels_first(y, x.ndim)


class Windows(KernelOp):
    def __init__(self, axes: Sequence[Axis], fill: float = 0) -> None:
        self.axes, self.fill = axes, fill

    def compute(self, x: Array) -> Array:
        return _windows(_padded(self.device, x, self.axes, fill=self.fill), self.axes)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        down, across = self.axes
        if all(a.kernel == a.stride and a.dilation == 1 for a in self.axes):  # they tile the image
            covered = len(grad), down.steps * down.kernel, across.steps * across.kernel
            padded = Reshape((*covered, grad.shape[5]))(grad)
            if covered[1:] != (down.padded, across.padded):
                shape = len(grad), down.padded, across.padded, grad.shape[5]
                padded = Unslice(tuple(map(slice, covered)), shape)(padded)
        else:
            padded = Overlay(self.axes)(grad)
        return Slice((slice(None), *(slice(a.before, a.before + a.size) for a in self.axes)))(
            padded
        )


class Overlay(KernelOp):
    """Add each window back onto the padded image that it came from."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes

    def compute(self, windows: Array) -> Array:
        down, across = self.axes
        shape = len(windows), down.padded, across.padded, windows.shape[5]
        out = self.device.full(shape, 0, windows.dtype)
        targets = _windows(out, self.axes)
        for i, j in np.ndindex(down.kernel, across.kernel):
            target = targets[:, :, i, :, j]
            self.device.map("add", target, target, windows[:, :, i, :, j])
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return Windows([a._replace(size=a.padded, before=0, after=0) for a in self.axes])(grad)


class WindowMax(Max):
    """The first of a tie gets all the gradient, as in PyTorch."""

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (windows,), device = node.inputs, grad.device
        kept, (kh, kw) = self.kept, windows.shape[2::2]
        winners = device.empty(kept, grad.dtype)
        device.reduce("argmax", winners, windows._array)
        positions = np.arange(kh * kw, dtype=grad.dtype).reshape(kh, 1, kw, 1)
        return Match()(Reshape(kept)(grad), wrap(winners, device), wrap(positions, device))


def _pooling_windows(
    op: str, x: Tensor, fill: float, kernel: Pair, stride: Pair | None, *rest: Any
) -> Tensor:
    axes = _geometry(op, x.shape, kernel, kernel if stride is None else stride, *rest)
    if any(axis.before > axis.kernel // 2 for axis in axes):
        raise ValueError(f"{op}: padding {rest[0]} is more than half of the kernel size {kernel}")
    return Windows(axes, fill)(_channels_last(x.to(floating(x.dtype))))


def max_pool2d(
    input: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Tensor:
    """The largest value of each window. The stride is the kernel's size by default."""
    (x,) = as_tensors(input)
    windows = _pooling_windows("max_pool2d", x, -math.inf, kernel_size, stride, padding, dilation)
    return _channels_first(WindowMax((2, 4))(windows), x.ndim)


def avg_pool2d(
    input: Operand, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0
) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    (x,) = as_tensors(input)
    windows = _pooling_windows("avg_pool2d", x, 0, kernel_size, stride, padding, 1)
    return _channels_first(mean(windows, (2, 4)), x.ndim)
