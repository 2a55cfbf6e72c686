"""Resizing images and sequences."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import needle as ndl
from needle.fusion import Composite
from needle.ops.convolution import CHANNELS_FIRST, CHANNELS_LAST
from needle.ops.pooling import MIN_CHANNELS_TO_REORDER, channels_last
from needle.ops.shapes import along
from needle.torch.absent import lacks
from needle.torch.layouts import in_format_of
from needle.torch.nn.modules.layer import Layer, describe
from needle.torch.tensors import Tensor
from needle.utils import trees

# The number of axes that each of these modes resizes.
_LINEAR_MODES = {"linear": 1, "bilinear": 2, "trilinear": 3}


class NearestNeighbor(Composite):
    """Along each axis after the first two, `count` elements that are `step` apart."""

    def __init__(self, counts: tuple[int, ...], steps: tuple[float, ...]) -> None:
        self.counts, self.steps = counts, steps

    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        sources = [
            np.minimum((np.arange(count, dtype=np.float32) * np.float32(step)).astype(int), n - 1)
            for count, step, n in zip(self.counts, self.steps, x.shape[2:], strict=True)
        ]
        if x.ndim == 4 and x.shape[1] >= MIN_CHANNELS_TO_REORDER and x.numel():
            batch, channels, height, width = x.shape
            down, across = self.counts[0] // height, self.counts[1] // width
            repeated = np.arange(height).repeat(down), np.arange(width).repeat(across)
            if all(map(np.array_equal, sources, repeated)):  # then a broadcast will do
                pixels = x.permute(CHANNELS_LAST)[:, :, None, :, None]
                copies = pixels.broadcast_to(batch, height, down, width, across, channels)
                return copies.clone().reshape(batch, *self.counts, channels).permute(CHANNELS_FIRST)
        for axis in reversed(range(2, x.ndim)):
            x = x[along(axis, sources[axis - 2])]
        return x


class LinearInterpolation(Composite):
    """As NearestNeighbor, but it blends the two elements beside each position.

    The first and the last element of the result lie on those of the input if `aligned`. Otherwise
    elements are cells, and the outer edges of the first cells coincide.
    """

    def __init__(self, counts: tuple[int, ...], steps: tuple[float, ...], aligned: bool) -> None:
        self.counts, self.steps, self.aligned = counts, steps, aligned

    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        if x.dtype.kind != "f":
            raise TypeError(f"interpolate: only floats can be blended, not {x.dtype}; use .float()")
        if x.shape[2:] == self.counts:
            return x.clone()
        if x.ndim == 4:  # so that a gather moves whole pixels, and not single values
            x = channels_last(x).permute(CHANNELS_FIRST)
        for axis in reversed(range(2, x.ndim)):
            if (count := self.counts[axis - 2]) != x.shape[axis]:
                x = self._resized(x, axis, count, self.steps[axis - 2])
        return x

    def _resized(self, x: ndl.Tensor, axis: int, count: int, step: float) -> ndl.Tensor:
        last, places = x.shape[axis] - 1, np.arange(count, dtype=x.dtype)
        positions = (
            places * (last / max(count - 1, 1)) if self.aligned else (places + 0.5) * step - 0.5
        )
        fraction, below = np.modf(np.clip(positions, 0, last))
        below, fraction = below.astype(int), fraction.reshape(-1, *[1] * (x.ndim - 1 - axis))
        above = np.minimum(below + 1, last)
        return x[along(axis, below)] * (1 - fraction) + x[along(axis, above)] * fraction


def _for_each_axis(name: str, given: Any, input: Tensor) -> list[Any]:
    values = list(given) if isinstance(given, Sequence) else [given] * (input.ndim - 2)
    if not values or len(values) != input.ndim - 2:
        raise ValueError(
            f"interpolate: {name}={given} does not fit the axes after the second in {input.shape}"
        )
    return values


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize all axes but the first two, from the nearest element or by linear interpolation."""
    if antialias or mode not in (modes := ("nearest", *_LINEAR_MODES)):
        wanted = "antialias=True" if antialias else f"mode={mode!r}"
        has = "" if antialias else f"; it has {modes}"
        raise NotImplementedError(lacks(f"interpolate({wanted})") + has)
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate takes either a size or a scale_factor")
    lengths = input.shape[2:]
    if size is None:
        scales = list(map(float, _for_each_axis("scale_factor", scale_factor, input)))
        counts = tuple(int(n * scale) for n, scale in zip(lengths, scales, strict=True))
    else:
        counts = tuple(map(operator.index, _for_each_axis("size", size, input)))
    if min(*lengths, *counts) < 1:
        raise ValueError(f"interpolate: cannot resize {tuple(lengths)} to {counts}")
    # PyTorch's kernel for small images ignores the scale along an axis that stays or doubles.
    is_small_image = mode == "nearest" and len(counts) == 2 and sum(counts) <= 128
    from_sizes = size is not None or recompute_scale_factor
    steps = tuple(
        n / count if from_sizes or (is_small_image and count in (n, 2 * n)) else 1 / scales[i]
        for i, (n, count) in enumerate(zip(lengths, counts, strict=True))
    )
    if mode == "nearest":
        if align_corners is not None:
            raise ValueError("interpolate: align_corners needs a linear mode, such as 'bilinear'")
        return in_format_of(input, NearestNeighbor(counts, steps)(input))
    if len(counts) != _LINEAR_MODES[mode]:
        raise ValueError(
            f"interpolate: {mode!r} takes {_LINEAR_MODES[mode] + 2} axes, not {input.shape}"
        )
    return in_format_of(input, LinearInterpolation(counts, steps, bool(align_corners))(input))


class Upsample(Layer):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        if self.scale_factor is None:
            return f"size={self.size!r}, mode={self.mode!r}"
        return f"scale_factor={trees.map_leaves(float, self.scale_factor)}, mode={self.mode!r}"


class DepthToSpace(Composite):
    needs_only_shapes = True

    def __init__(self, factor: int) -> None:
        self.factor = factor

    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        (*batch, channels, height, width), r = x.shape, self.factor
        blocks = x.reshape(math.prod(batch), channels // r**2, r, r, height, width)
        pixels = blocks.permute(0, 1, 4, 2, 5, 3).clone()
        return pixels.reshape(*batch, channels // r**2, height * r, width * r)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """From (..., channels * r * r, height, width) to (..., channels, height * r, width * r)."""
    if input.ndim < 3 or upscale_factor < 1 or input.shape[-3] % upscale_factor**2:
        raise ValueError(
            f"pixel_shuffle: the channels of {input.shape} do not form squares of side "
            f"{upscale_factor}"
        )
    return in_format_of(input, DepthToSpace(upscale_factor)(input))


class PixelShuffle(Layer):
    """`pixel_shuffle` as a layer."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)

    def extra_repr(self) -> str:
        return describe(self, "upscale_factor")
