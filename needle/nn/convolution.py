"""Convolution layers."""

import math

from numpy.typing import DTypeLike

from needle import init, ops
from needle.autograd import Operand, Tensor, as_tensor, as_tensors
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.backend.shapes import as_shape
from needle.nn.linear import uniform
from needle.nn.module import Layer, Parameter
from needle.ops.convolution import Axis, Convolution, Pair, as_pair
from needle.ops.factories import zeros
from needle.utils.arguments import Fixed


def conv1d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The 1-D version of `conv2d`: (n, in, length) inputs, and (out, in / groups, k) weights."""
    x, w = as_tensors(input, weight)
    if w.ndim != 3:
        raise ValueError(f"conv1d: expected (out, in, k) weights, not the shape {w.shape}")
    row = as_row("conv1d", x)
    if x.shape[-2] != w.shape[1] * groups:
        raise ValueError(
            f"conv1d: the input {x.shape} has {x.shape[-2]} channels, which do not fit the "
            f"weights {w.shape} with groups={groups}"
        )
    if not isinstance(padding, str):
        padding = along_row("conv1d", "padding", padding, down=0)
    stride = along_row("conv1d", "stride", stride)
    dilation = along_row("conv1d", "dilation", dilation)
    return ops.conv2d(row, w.unsqueeze(-2), bias, stride, padding, dilation, groups).squeeze(-2)


def conv_transpose2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """The transposed convolution: the gradient of `conv2d` with respect to its input.

    `weight` is (in, out / groups, kh, kw). A stride enlarges the images. Since a strided `conv2d`
    maps several sizes to one, `output_padding` chooses among them. The output height is

        (h - 1) * stride - 2 * padding + dilation * (kh - 1) + output_padding + 1

    >>> from needle import ones
    >>> conv_transpose2d(ones(8, 16, 7, 7), ones(16, 3, 4, 4), stride=2, padding=1).shape
    (8, 3, 14, 14)
    """
    x, w = as_tensors(input, weight)
    op = "conv_transpose2d"
    if (
        x.ndim not in (3, 4)
        or w.ndim != 4
        or x.shape[-3] != len(w)
        or groups < 1
        or len(w) % groups
    ):
        raise ValueError(
            f"{op}: expected (batch, in, height, width) images and (in, out / groups, kh, kw) "
            f"weights, not {x.shape} and {w.shape} with groups={groups}"
        )
    settings = (
        as_pair(op, "stride", stride, 1),
        as_pair(op, "padding", padding, 0),
        as_pair(op, "output_padding", output_padding, 0),
        as_pair(op, "dilation", dilation, 1),
    )
    axes = [
        _transposed_axis(*each) for each in zip(x.shape[-2:], w.shape[2:], *settings, strict=True)
    ]
    channels = w.shape[1] * groups
    bias = None if bias is None else as_tensor(bias, beside=w)
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"{op}: the bias must be {(channels,)}, not {bias.shape}")
    y = Convolution("x", axes, groups).with_bias(w, x if x.ndim == 4 else x[None], bias)
    return y if x.ndim == 4 else y[0]


def _transposed_axis(
    steps: int, kernel: int, stride: int, padding: int, extra: int, dilation: int
) -> Axis:
    """An axis of the image over which a convolution would take this many steps."""
    if extra >= max(stride, dilation):
        raise ValueError(
            f"conv_transpose2d: output_padding {extra} must be below the stride or the dilation"
        )
    size = (steps - 1) * stride + (kernel - 1) * dilation + 1 - 2 * padding + extra
    if min(steps, size) < 1:
        raise ValueError(f"conv_transpose2d: padding {padding} leaves nothing of a side of {steps}")
    return Axis(size, kernel, stride, dilation, padding, padding - extra)


def _check_channels(layer: str, inputs: int, outputs: int, groups: int) -> None:
    if min(inputs, outputs) < 1:
        raise ValueError(f"{layer}: needs at least one channel, not {inputs} in and {outputs} out")
    if groups < 1 or inputs % groups or outputs % groups:
        raise ValueError(
            f"{layer}: groups={groups} does not divide {inputs} and {outputs} channels"
        )


class Conv1d(Layer):
    """A 1-D convolution layer for (n, in_channels, length) sequences. See `conv1d`.

    The weight and the bias start uniform within ±1 / sqrt(fan_in), as in PyTorch.
    """

    _optional_parameters = ("bias",)
    padding_mode = Fixed("zeros")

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
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        _check_channels("Conv1d", in_channels, out_channels, groups)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = along_row("Conv1d", "kernel_size", kernel_size)[1:]
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        shape = out_channels, in_channels // groups, *self.kernel_size
        bound = math.prod(shape[1:]) ** -0.5
        self.weight = uniform(shape, bound, device, dtype)
        self.bias = uniform((out_channels,), bound, device, dtype) if bias else None

    def forward(self, x: Operand) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return conv1d(x, self.weight, self.bias, *settings)


class Conv2d(Layer):
    """A 2-D convolution layer for (n, in_channels, h, w) images. `conv2d` explains the settings.

    The weight is (out_channels, in_channels / groups, kh, kw). Unlike in PyTorch, it starts uniform
    within ±sqrt(6 / fan_in), and the bias starts at zero.
    """

    _optional_parameters = ("bias",)
    padding_mode = Fixed("zeros")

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
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        _check_channels("Conv2d", in_channels, out_channels, groups)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = kh, kw = as_pair("Conv2d", "kernel_size", kernel_size, 1)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        shape = out_channels, in_channels // groups, kh, kw
        fans = in_channels // groups * kh * kw, out_channels
        self.weight = Parameter(
            init.kaiming_uniform(*fans, shape=shape, device=device, dtype=dtype)
        )
        self.bias = Parameter(zeros(out_channels, device=device, dtype=dtype)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return ops.conv2d(x, self.weight, self.bias, *settings)


class ConvTranspose2d(Layer):
    """A transposed convolution layer, initialized as in PyTorch. See `conv_transpose2d`."""

    _optional_parameters = ("bias",)
    padding_mode = Fixed("zeros")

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
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        _check_channels("ConvTranspose2d", in_channels, out_channels, groups)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = as_pair("ConvTranspose2d", "kernel_size", kernel_size, 1)
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.groups, self.dilation = groups, dilation
        shape = in_channels, out_channels // groups, *self.kernel_size
        bound = math.prod(shape[1:]) ** -0.5
        self.weight = uniform(shape, bound, device, dtype)
        self.bias = uniform((out_channels,), bound, device, dtype) if bias else None

    def forward(self, x: Operand) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose2d(x, self.weight, self.bias, *settings)


def as_row(op: str, input: Operand) -> Tensor:
    x = as_tensor(input)
    if x.ndim not in (2, 3):
        raise ValueError(f"{op}: expected (batch, channels, length), not the shape {x.shape}")
    return x.unsqueeze(-2)


def along_row(op: str, name: str, value: Pair, down: int = 1) -> Shape:
    """A setting for the length, as a pair whose setting for the height changes nothing."""
    if len(across := as_shape(value)) != 1 or across[0] < down:
        raise ValueError(f"{op}: {name} must be one integer from {down} up, not {value}")
    return down, across[0]
