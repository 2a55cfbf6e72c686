"""Convolution, and the sliding windows that it shares with pooling.

Convolution has no kernel of its own. The matmul kernel reads a strided view of an image's windows,
so there is no im2col copy.

Inside these ops, images are NHWC. Their results are NCHW views of that order, which elementwise ops
keep, so the next layer finds its channels contiguous.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.precision import precision
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import floating, promote
from needle.backend.shapes import as_shape
from needle.fusion import planned, planned_gradient

Pair = int | Sequence[int]

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
MIN_VALUES_TO_FILL_MARGINS = 4096  # of an image. A smaller one is filled whole, in one call.


class Axis(NamedTuple):
    """How a window slides along the height or the width of an image."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def steps(self) -> int:
        return (self.padded - self.extent) // self.stride + 1

    def rounded_up(self) -> "Axis":
        """Padded further for a last, partial window, unless that would start in the padding."""
        last = math.ceil((self.padded - self.extent) / self.stride) * self.stride
        if last >= self.before + self.size:
            return self
        return self._replace(after=last + self.extent - self.before - self.size)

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
    op: str,
    shape: Shape,
    kernel: Pair,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    ceil_mode: bool = False,
) -> tuple[Axis, ...]:
    if len(shape) not in (3, 4):
        raise ValueError(f"{op}: expected (batch, channels, height, width), not the shape {shape}")
    kernel, stride = as_pair(op, "the kernel size", kernel, 1), as_pair(op, "stride", stride, 1)
    dilation = as_pair(op, "dilation", dilation, 1)
    padding = padding if isinstance(padding, str) else as_pair(op, "padding", padding, 0)
    return _axes(op, shape, kernel, stride, padding, dilation, ceil_mode)


@functools.lru_cache(maxsize=1024)
def _axes(
    op: str,
    shape: Shape,
    kernel: Shape,
    stride: Shape,
    padding: Shape | str,
    dilation: Shape,
    ceil_mode: bool,
) -> tuple[Axis, ...]:
    if not isinstance(padding, str):
        totals = [2 * side for side in padding]
    elif padding == "valid" or (padding == "same" and stride == (1, 1)):
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
    else:
        raise ValueError(f"{op}: padding can be 'valid', or 'same' at stride 1, not {padding!r}")
    fields = zip(shape[-2:], kernel, stride, dilation, totals, strict=True)
    axes = [Axis(n, k, s, d, total // 2, total - total // 2) for n, k, s, d, total in fields]
    if ceil_mode:
        axes = [axis.rounded_up() for axis in axes]
    if any(axis.extent > axis.padded for axis in axes):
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
    if all(axis.before <= 0 and axis.after <= 0 for axis in axes):
        return images[tuple(source)]
    shape = len(images), axes[0].padded, axes[1].padded, images.shape[3]
    out, (_, rows, columns) = device.empty(shape, images.dtype), target
    margins = [out]
    if math.prod(shape[1:]) >= MIN_VALUES_TO_FILL_MARGINS:
        inside = out[:, rows]
        margins = [out[:, : rows.start], out[:, rows.stop :]]
        margins += [inside[:, :, : columns.start], inside[:, :, columns.stop :]]
    for margin in margins:
        if margin.size:
            device.map("copy", margin, fill)
    device.map("copy", out[tuple(target)], images[tuple(source)])
    return out


def _widest(axes: Sequence[Axis]) -> Axis:
    """With as much padding as any of these windows needs."""
    used = [axis for axis in axes if axis.kernel]
    before, after = max([0, *(x.before for x in used)]), max([0, *(x.after for x in used)])
    return axes[0]._replace(before=before, after=after)


def _within(axis: Axis, wider: Axis) -> Axis:
    """The same windows, over an image that has been padded as `wider` says."""
    before, after = axis.before - wider.before, axis.after - wider.after
    return axis._replace(size=wider.padded, before=before, after=after)


def _contiguous(device: Device, images: Array, axes: Sequence[Axis] = ()) -> Array:
    """The images with their channels side by side, unless padding will copy them anyway."""
    is_padded = any(axis.before > 0 or axis.after > 0 for axis in axes)
    return images if is_padded or images.flags.c_contiguous else device.copy(images)


def _by_channel(device: Device, images: Array) -> Array:
    """(n, h, w, c) as (n, c, pixel, 1)."""
    n, height, width, channels = images.shape
    return device.reshape(images, (n, height * width, 1, channels)).transpose(0, 3, 1, 2)


# A convolution takes as many images at a time as have this many values in all their windows.
# That bounds its padded copy, and what the numpy backend unrolls.
WINDOW_VALUES_AT_ONCE = 1 << 25
# Windows are read fastest with their channels last. Fewer pixels than this do not repay copying the
# weights into that order.
MIN_PIXELS_TO_REORDER = 600
MIN_PIXELS_FOR_WINOGRAD = 128  # as in backend_cpu/winograd.cpp


class Convolution(KernelOp):
    """Images x, weights w and results y are tied by one trilinear form, sum(conv(x, w) * y).

    Its derivative by any one of them is a bilinear function of the other two: the convolution
    itself, and its two gradients. So this op, given two of the three, has itself for a gradient.
    A third input is a bias, which it adds in place, so that the graph holds one result and not two.
    """

    def __init__(self, wanted: str, axes: Sequence[Axis], groups: int) -> None:
        self.wanted, self.axes, self.groups = wanted, tuple(axes), groups

    @planned
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b, *bias = arrays
        dtype = floating(promote(a.dtype, b.dtype))
        a, b = device.cast(a, dtype), device.cast(b, dtype)
        if self.wanted == "w":
            return self.weights(device, a.transpose(CHANNELS_LAST), b.transpose(CHANNELS_LAST))
        if self.wanted == "y":
            out = self.results(device, a.transpose(CHANNELS_LAST), b)
        else:
            out = self.images(device, a, b.transpose(CHANNELS_LAST))
        if bias:
            pixels = out.reshape(math.prod(out.shape[:3]), out.shape[3])
            device.map("add", pixels, pixels, bias[0])
        return out.transpose(CHANNELS_FIRST)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        first, second = (name for name in "xwy" if name != self.wanted)
        known = {first: node.inputs[0], second: node.inputs[1], self.wanted: grad}

        def solve_for(name: str) -> Tensor:
            others = [known[other] for other in "xwy" if other != name]
            return Convolution(name, self.axes, self.groups)(*others)

        needs_first, needs_second, *for_bias = needed(node)
        return (
            solve_for(first) if needs_first else None,
            solve_for(second) if needs_second else None,
            *(grad.sum((0, 2, 3)) if wanted else None for wanted in for_bias),
        )

    def with_bias(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return self(a, b)
        fits = bias.dtype in (a.dtype, b.dtype) and bias.dtype.kind == "f"
        return self(a, b, bias) if fits else self(a, b) + bias[:, None, None]

    def patches(
        self, device: Device, images: Array, axes: Sequence[Axis]
    ) -> Iterator[tuple[slice, Array]]:
        """Yield parts of the batch, each as (group, n, down, across, kh, kw, channel)."""
        per_image = images.shape[3] * math.prod(axis.steps * axis.kernel for axis in axes)
        count = max(1, WINDOW_VALUES_AT_ONCE // max(per_image, 1))
        for first in range(0, len(images), count):
            part = slice(first, first + count)
            windows = windows_of(device, padded(device, images[part], axes), axes)
            grouped = windows.reshape(
                *windows.shape[:5], self.groups, images.shape[3] // self.groups
            )
            yield part, grouped.transpose(5, 0, 1, 3, 2, 4, 6)

    def pixels(self, device: Device, images: Array) -> Array:
        """(n, h, w, c) as (group, pixel, channel)."""
        shape = math.prod(images.shape[:3]), self.groups, images.shape[3] // self.groups
        return device.reshape(images, shape).swapaxes(0, 1)

    def multiply(self, device: Device, out: Array, a: Array, b: Array) -> None:
        if self.groups == 1:  # later ops can be folded into a plain product, but not into a batch
            out, a, b = out[0], a[0], b[0]
        device.matmul(out, a, b, precision.bfloat16)

    def correlate(self, device: Device, x: Array, taps: Array, axes: Sequence[Axis]) -> Array:
        """`taps` is (group, kh, kw, channel in, channel out)."""
        groups, *window, channels = taps.shape
        if self.is_depthwise(x.shape[3], groups * channels):
            return self.correlate_depthwise(device, x, taps, axes)
        out = device.empty((len(x), axes[0].steps, axes[1].steps, groups * channels), x.dtype)
        by_channel = taps.transpose(0, 4, 3, 1, 2)
        as_stored = (
            by_channel.flags.c_contiguous and math.prod(out.shape[:3]) < MIN_PIXELS_TO_REORDER
        )
        if as_stored:
            matrix = by_channel.reshape(groups, channels, math.prod(window)).swapaxes(1, 2)
        else:
            matrix = device.reshape(taps, (groups, math.prod(window), channels))
        for part, patches in self.patches(device, x, axes):
            patches = patches.transpose(0, 1, 2, 3, 6, 4, 5) if as_stored else patches
            self.multiply(device, self.pixels(device, out[part]), patches, matrix)
        return out

    def is_depthwise(self, inputs: int, outputs: int) -> bool:
        """If so, each channel of each image is a product, and matmul takes neighbors together."""
        return 1 < self.groups == inputs == outputs

    def correlate_depthwise(
        self, device: Device, x: Array, taps: Array, axes: Sequence[Axis]
    ) -> Array:
        (down, across), channels = axes, self.groups
        columns = device.copy(taps.transpose(1, 2, 3, 4, 0)).reshape(-1, 1, channels)
        out = device.empty((len(x), down.steps, across.steps, channels), x.dtype)
        for part, patches in self.patches(device, _contiguous(device, x, axes), axes):
            results = _by_channel(device, out[part])
            factors = device.storage.broadcast(columns, (len(results), *columns.shape))
            windows = patches[..., 0].swapaxes(0, 1)
            self.multiply(device, results, windows, factors.transpose(0, 3, 1, 2))
        return out

    def depthwise_weights(self, device: Device, x: Array, y: Array) -> Array:
        (down, across), channels = self.axes, self.groups
        each = device.empty((len(x), down.kernel, across.kernel, channels), x.dtype)
        y = _contiguous(device, y)
        for part, patches in self.patches(device, _contiguous(device, x, self.axes), self.axes):
            by_tap = patches[..., 0].transpose(1, 0, 4, 5, 2, 3)
            sums, results = _by_channel(device, each[part]), _by_channel(device, y[part])
            self.multiply(device, sums, by_tap, results)
        out = device.empty((channels, 1, down.kernel, across.kernel), x.dtype)
        device.reduce("sum", out.transpose(1, 2, 3, 0), each)
        return out

    def by_group(self, w: Array) -> Array:
        return w.reshape(self.groups, len(w) // self.groups, *w.shape[1:])

    def results(self, device: Device, x: Array, w: Array) -> Array:
        return self.correlate(device, x, self.by_group(w).transpose(0, 3, 4, 2, 1), self.axes)

    def images(self, device: Device, w: Array, y: Array) -> Array:
        """Slide the flipped kernel over y. Pixels that lie a stride apart meet the same taps."""
        taps, (down, across) = self.by_group(w).transpose(0, 3, 4, 1, 2), self.axes
        if down.stride == across.stride == 1:
            axes = [axis.backward(0)[1] for axis in self.axes]
            return self.correlate(device, y, taps[:, ::-1, ::-1], axes)
        taps = device.copy(taps)  # so that each phase copies whole rows
        out = device.empty((len(y), down.size, across.size, self.groups * w.shape[1]), y.dtype)
        phases = [
            [axis.backward(i) for i in range(min(axis.stride, axis.size))] for axis in self.axes
        ]
        margins = [_widest([axis for _, axis in each]) for each in phases]
        y = padded(device, y, margins)  # once, for all the phases
        for (i, (rows, first)), (j, (cols, second)) in itertools.product(*map(enumerate, phases)):
            values: Array | float = 0
            if first.kernel and second.kernel:
                axes = list(map(_within, (first, second), margins))
                values = self.correlate(device, y, taps[:, rows, cols], axes)
            device.map("copy", out[:, i :: down.stride, j :: across.stride], values)
        return out

    def weights(self, device: Device, x: Array, y: Array) -> Array:
        if self.is_depthwise(x.shape[3], y.shape[3]):
            return self.depthwise_weights(device, x, y)
        groups, kernel = self.groups, [axis.kernel for axis in self.axes]
        fan_in, fan_out = x.shape[3] // groups, y.shape[3] // groups
        out = device.empty((y.shape[3], fan_in, *kernel), x.dtype)
        total = self.by_group(out)
        if not len(x):
            device.map("copy", out, 0)
        terms, pixels = math.prod(kernel) * fan_in, math.prod(y.shape[1:3])
        suits_winograd = all(x.kernel == 3 and x.stride == x.dilation == 1 for x in self.axes)
        least = max(terms / 2, MIN_PIXELS_FOR_WINOGRAD * suits_winograd)  # pixels in a product
        for part, patches in self.patches(device, x, self.axes):
            partial = device.empty((groups, terms, fan_out), x.dtype)
            results, n = self.pixels(device, y[part]), patches.shape[1]
            # Small products, each for a few images, can join a loop over those.
            few = next((i for i in range(1, n) if n % i == 0 and least <= pixels * i), n)
            if terms <= 2 * pixels * few or suits_winograd:
                shape = n // few, *partial.shape
                each = device.empty(shape, x.dtype) if few < n else partial[None]
                results = results.reshape(groups, len(each), few * pixels, fan_out).swapaxes(0, 1)
                patches = patches.reshape(groups, len(each), few, *patches.shape[2:])
                by_tap = patches.transpose(1, 0, 5, 6, 7, 2, 3, 4)
                device.matmul(each, by_tap, results, precision.bfloat16)
                if few < n:
                    device.reduce("sum", partial[None], each)
                partial = partial.reshape(groups, *kernel, fan_in, fan_out).transpose(0, 4, 3, 1, 2)
            else:  # the weights are many, and in this order they need only a plain transpose
                self.multiply(device, partial, patches.transpose(0, 6, 4, 5, 1, 2, 3), results)
                partial = partial.swapaxes(1, 2).reshape(total.shape)
            if part.start:
                device.map("add", total, total, partial)
            else:
                device.map("copy", total, partial)
        return out


def conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The 2-D convolution of deep learning, which is a cross-correlation: filters are not flipped.

    `input` is (n, in, h, w) or (in, h, w), `weight` is (out, in / groups, kh, kw), and `bias` is
    (out,). `stride`, `padding` and `dilation` are each a number or a (height, width) pair.
    `padding` adds zeros on both sides, and may be "valid" for none, or "same" to keep the size at
    stride 1. `groups` splits the channels into sets that are convolved separately. The output
    height is

        (h + 2 * padding - dilation * (kh - 1) - 1) // stride + 1

    A large 3x3 convolution in float32 uses Winograd's method. It is as accurate, but an infinite
    pixel gives NaN, and a pixel under a weight of 0 may change the last bits of a result.

    >>> from needle import ones
    >>> conv2d(ones(8, 3, 32, 32), ones(16, 3, 5, 5), stride=2).shape
    (8, 16, 14, 14)
    """
    x, w = as_tensors(input, weight)
    if w.ndim != 4:
        raise ValueError(f"conv2d: expected (out, in, kh, kw) weights, not the shape {w.shape}")
    axes = geometry("conv2d", x.shape, w.shape[2:], stride, padding, dilation)
    if groups < 1 or x.shape[-3] != w.shape[1] * groups or len(w) % groups:
        raise ValueError(
            f"conv2d: the input {x.shape} has {x.shape[-3]} channels, which do not fit the "
            f"weights {w.shape} with groups={groups}"
        )
    bias = None if bias is None else as_tensor(bias, beside=w)
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(f"conv2d: the bias {bias.shape} does not fit the weights {w.shape}")
    y = Convolution("y", axes, groups).with_bias(x if x.ndim == 4 else x[None], w, bias)
    return y if x.ndim == 4 else y[0]
