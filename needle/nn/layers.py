"""Layers."""

from typing import TypeVar

from numpy.typing import DTypeLike

from needle import init, ops
from needle.autograd import Operand, Tensor, as_tensor
from needle.backend.devices import DeviceLike
from needle.nn import functional as F
from needle.nn.layer import Layer
from needle.nn.module import Parameter
from needle.ops.factories import ClassIndices, zeros
from needle.ops.random import randn
from needle.ops.windows import Pair, as_pair
from needle.utils.arguments import Fixed

T = TypeVar("T")


class Linear(Layer):
    """x @ weight + bias. The weight is (in, out), uniform within sqrt(6 / in); the bias is 0."""

    _optional_parameters = ("bias",)
    _transposed_in_torch = ("weight",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        start = init.kaiming_uniform(in_features, out_features, device=device, dtype=dtype)
        self.weight = Parameter(start)
        self.bias = Parameter(zeros(out_features, device=device, dtype=dtype)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        try:
            y = ops.matmul(x, self.weight)
        except ValueError:
            shape, width = as_tensor(x).shape, len(self.weight)
            if shape[-1:] == (width,):
                raise
            raise ValueError(
                f"Linear: the input {shape} does not end in in_features={width}; "
                "change in_features, or reshape the input, as with Flatten"
            ) from None
        return y if self.bias is None else ops.add(y, self.bias)


class Embedding(Layer):
    """Looks up rows of a (num_embeddings, embedding_dim) weight, which starts standard normal."""

    padding_idx, max_norm = Fixed(None), Fixed(None)
    scale_grad_by_freq, sparse = Fixed(False), Fixed(False)

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(randn(num_embeddings, embedding_dim, device=device, dtype=dtype))

    def forward(self, indices: Operand) -> Tensor:
        given = as_tensor(indices, beside=self.weight)
        return self.weight[ClassIndices("Embedding", len(self.weight))(given)]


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


class Flatten(Layer):
    """Merges axes: by default, all but the first."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Operand) -> Tensor:
        return ops.flatten(x, self.start_dim, self.end_dim)


class Identity(Layer):
    """Returns its input."""

    def forward(self, x: T) -> T:
        return x


class ReLU(Layer):
    """max(x, 0). With `inplace` it also overwrites x, as in PyTorch, which here saves nothing."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Operand) -> Tensor:
        if self.inplace and isinstance(x, Tensor):
            return x.copy_(ops.relu(x.clone()))
        return ops.relu(x)


class Sigmoid(Layer):
    """1 / (1 + exp(-x))"""

    def forward(self, x: Operand) -> Tensor:
        return ops.sigmoid(x)


class Tanh(Layer):
    """tanh(x)"""

    def forward(self, x: Operand) -> Tensor:
        return ops.tanh(x)


class GELU(Layer):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        return F.gelu(x, self.approximate)


class Dropout(Layer):
    """In training, zeros each value with probability p and scales the rest by 1 / (1 - p)."""

    inplace = Fixed(False)

    def __init__(self, p: float = 0.5) -> None:
        self.p = F.check_probability(p)

    def forward(self, x: Operand) -> Tensor:
        return F.dropout(x, self.p, self.training)
