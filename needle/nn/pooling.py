"""Pooling layers."""

from needle import ops
from needle.autograd import Operand, Tensor
from needle.nn.layer import Layer
from needle.ops.windows import Pair
from needle.utils.arguments import Fixed


class MaxPool2d(Layer):
    """`max_pool2d` as a layer."""

    ceil_mode, return_indices = Fixed(False), Fixed(False)

    def __init__(
        self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
    ) -> None:
        self.kernel_size, self.stride = kernel_size, stride
        self.padding, self.dilation = padding, dilation

    def forward(self, x: Operand) -> Tensor:
        return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class AvgPool2d(Layer):
    """`avg_pool2d` as a layer."""

    ceil_mode, count_include_pad, divisor_override = Fixed(False), Fixed(True), Fixed(None)

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(self, x: Operand) -> Tensor:
        return ops.avg_pool2d(x, self.kernel_size, self.stride, self.padding)
