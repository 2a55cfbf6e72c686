"""How a kernel moves over an image, for convolution and pooling.

Inside those ops images are (batch, height, width, channels). Their results are NCHW views of that
order, which elementwise ops keep: the next layer then finds its channels contiguous.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from needle.autograd import Tensor
from needle.backend import Array, Device, Shape
from needle.backend.shapes import as_shape
from needle.ops.shapes import Permute

Pair = int | Sequence[int]

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = Permute(CHANNELS_LAST), Permute(CHANNELS_FIRST)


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

    def backward(self, first: int) -> "tuple[slice, Axis]":
        """The taps that reach pixels first, first + stride and so on, last tap first, and how they
        move over the results to gather those pixels' gradients.
        """
        gaps = {tap: first + self.before - tap * self.dilation for tap in range(self.kernel)}
        taps = [tap for tap, gap in gaps.items() if gap % self.stride == 0]
        last, common = max(taps, default=0), math.gcd(self.stride, self.dilation)
        dilation, before = self.dilation // common, -gaps[last] // self.stride
        padded = len(range(first, self.size, self.stride)) + (len(taps) - 1) * dilation
        axis = Axis(self.steps, len(taps), 1, dilation, before, padded - before - self.steps)
        return slice(last, None, -self.stride // common), axis


def as_pair(op: str, name: str, value: Pair, least: int) -> Shape:
    if type(value) is int and value >= least:
        return value, value
    pair = as_shape(value)
    if len(pair) not in (1, 2) or min(pair) < least:
        raise ValueError(f"{op}: {name} must be one or two integers from {least} up, not {value}")
    return pair[0], pair[-1]


def geometry(
    op: str, shape: Shape, kernel: Pair, stride: Pair, padding: Pair | str, dilation: Pair
) -> tuple[Axis, ...]:
    if len(shape) not in (3, 4):
        raise ValueError(f"{op}: expected (batch, channels, height, width), not the shape {shape}")
    kernel, stride = as_pair(op, "the kernel size", kernel, 1), as_pair(op, "stride", stride, 1)
    dilation = as_pair(op, "dilation", dilation, 1)
    padding = padding if isinstance(padding, str) else as_pair(op, "padding", padding, 0)
    return _axes(op, shape, kernel, stride, padding, dilation)


@functools.lru_cache(maxsize=1024)
def _axes(
    op: str, shape: Shape, kernel: Shape, stride: Shape, padding: Shape | str, dilation: Shape
) -> tuple[Axis, ...]:
    if not isinstance(padding, str):
        totals = [2 * side for side in padding]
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
    return tuple(axes)


def windows_of(device: Device, images: Array, axes: Sequence[Axis]) -> Array:
    """View (n, h, w, c) as (n, steps down, kernel height, steps across, kernel width, c)."""
    shape, strides = [len(images)], [images.strides[0]]
    for axis, stride in zip(axes, images.strides[1:3], strict=True):
        shape += [axis.steps, axis.kernel]
        strides += [stride * axis.stride, stride * axis.dilation]
    return device.storage.view(images, (*shape, images.shape[3]), (*strides, images.strides[3]))


def padded(device: Device, images: Array, axes: Sequence[Axis], fill: float = 0) -> Array:
    """Padding below zero crops."""
    if all(axis.before == axis.after == 0 for axis in axes):
        return images
    source, target = [slice(None)], [slice(None)]
    for axis in axes:
        first = max(0, -axis.before)
        last = max(first, axis.size + min(0, axis.after))
        source.append(slice(first, last))
        target.append(slice(axis.before + first, axis.before + last))
    shape = len(images), axes[0].padded, axes[1].padded, images.shape[3]
    out = device.full(shape, fill, images.dtype)
    device.map("copy", out[tuple(target)], images[tuple(source)])
    return out


def channels_last(x: Tensor) -> Tensor:
    return _TO_CHANNELS_LAST(x if x.ndim == 4 else x[None])


def channels_first(y: Tensor, ndim: int) -> Tensor:
    y = _TO_CHANNELS_FIRST(y)
    return y if ndim == 4 else y[0]
