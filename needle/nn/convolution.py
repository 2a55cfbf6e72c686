"""Convolution layers."""

from numpy.typing import DTypeLike

from needle import init, ops
from needle.autograd import Operand, Tensor
from needle.backend.devices import DeviceLike
from needle.nn.layer import Layer
from needle.nn.module import Parameter
from needle.ops.factories import zeros
from needle.ops.windows import Pair, as_pair
from needle.utils.arguments import Fixed


class Conv2d(Layer):
    """`conv2d` with an (out, in / groups, kh, kw) weight, which starts as Linear's does."""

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
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: groups={groups} does not divide {in_channels} and {out_channels} channels"
            )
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
