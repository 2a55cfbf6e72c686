"""Convolutions, and the sliding windows that they read."""

# A mixin's members take only tensors, where those of needle's layer also take arrays.
# mypy: disable-error-code="misc"
from collections.abc import Callable, Sequence
from typing import Any

import needle as ndl
from needle import nn
from needle.backend.shapes import as_shape
from needle.fusion import Composite
from needle.nn import functional as F
from needle.ops.convolution import Axis, Pair, geometry
from needle.ops.pooling import image_windows
from needle.torch import layouts
from needle.torch.layouts import has_channels_last, in_format_of
from needle.torch.nn.modules.layer import Layer, StatefulLayer, describe, reset_weight_and_bias
from needle.torch.nn.modules.padding import pad
from needle.torch.tensors import Tensor
from needle.utils.arguments import Fixed


def _format_source(input: Tensor, weight: Tensor) -> Tensor:
    """The result is channels-last if either is."""
    return weight if weight._layout and input.ndim == 4 and has_channels_last(weight) else input


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    return in_format_of(input, F.conv1d(input, weight, bias, stride, padding, dilation, groups))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    y = F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return in_format_of(_format_source(input, weight), y)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    y = F.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return in_format_of(_format_source(input, weight), y)


class ImageToColumns(Composite):
    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes

    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        windows = image_windows(x, self.axes)
        _, down, kh, across, kw, channels = windows.shape
        columns = windows.permute(0, 5, 2, 4, 1, 3).clone()
        return columns.reshape(*x.shape[:-3], channels * kh * kw, down * across)


def unfold(
    input: Tensor, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1
) -> Tensor:
    """Each window of (n, channels, height, width) as a column: (n, channels * kh * kw, windows)."""
    axes = geometry("unfold", input.shape, kernel_size, stride, padding, dilation)
    return layouts.set_layout(ImageToColumns(axes)(input))


class Unfold(Layer):
    """`unfold` as a layer."""

    def __init__(
        self, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1
    ) -> None:
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)

    def extra_repr(self) -> str:
        return describe(self, "kernel_size", "dilation", "padding", "stride")


class _ConvNd(StatefulLayer):
    in_channels: int
    out_channels: int
    weight: Any
    bias: Any
    kernel_size: tuple[int, ...]
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    output_padding: Any
    _padding_modes: tuple[str, ...] = ("zeros",)
    reset_parameters = reset_weight_and_bias

    def __init__(self, *args: Any, padding_mode: str, **options: Any) -> None:
        if padding_mode not in self._padding_modes:
            raise ValueError(
                f"{type(self).__name__}: padding_mode must be one of {self._padding_modes}, "
                f"not {padding_mode!r}"
            )
        self.padding_mode, self.output_padding = padding_mode, 0
        super().__init__(*args, **options)
        for name in "stride", "padding", "dilation", "output_padding":
            if not isinstance(setting := getattr(self, name), str):
                values = as_shape(setting)
                setattr(self, name, values * len(self.kernel_size) if len(values) == 1 else values)

    def extra_repr(self) -> str:
        zeros, ones = ((n,) * len(self.kernel_size) for n in (0, 1))
        return describe(
            self, "kernel_size", "stride", leading=(self.in_channels, self.out_channels),
            padding=zeros, dilation=ones, output_padding=zeros, groups=1, bias=True,
            padding_mode="zeros",
        )  # fmt: skip


class _Conv(_ConvNd):
    _convolve: Callable[..., Tensor]
    _padding_modes = "zeros", "reflect", "replicate", "circular"
    padding_mode = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(*settings, padding_mode=padding_mode, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Private in PyTorch too, but subclasses call and override it."""
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = pad(input, self._widths(), self.padding_mode), 0
        return self._convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _widths(self) -> list[int]:
        """The padding, as `pad` takes it."""
        if not isinstance(self.padding, str):
            return [width for width in reversed(self.padding) for _ in range(2)]
        if self.padding != "valid" and (self.padding != "same" or max(self.stride) > 1):
            raise ValueError(f"padding can be 'valid', or 'same' at stride 1, not {self.padding!r}")
        pairs = zip(self.kernel_size, self.dilation, strict=True)
        totals = [(k - 1) * d * (self.padding == "same") for k, d in pairs]
        return [width for total in reversed(totals) for width in (total // 2, total - total // 2)]


class Conv1d(_Conv, nn.Conv1d):
    """A convolution over (batch, channels, length)."""

    _convolve = staticmethod(conv1d)


class Conv2d(_Conv, nn.Conv2d):
    """A convolution over (batch, channels, height, width)."""

    _convolve = staticmethod(conv2d)


class ConvTranspose2d(_ConvNd, nn.ConvTranspose2d):
    """A transposed convolution over (batch, channels, height, width)."""

    padding_mode: Any = Fixed("zeros")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size
        settings = stride, padding, output_padding, groups, bias, dilation
        super().__init__(*sizes, *settings, padding_mode=padding_mode, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return in_format_of(input, super().forward(input))
