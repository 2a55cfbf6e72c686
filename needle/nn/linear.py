"""Linear, and the layers that only pass values on."""

from functools import partial
from typing import TypeVar

from numpy.typing import DTypeLike

from needle import init, ops
from needle.autograd import Operand, Tensor, as_tensor
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.nn.module import Layer, Parameter, as_parameter
from needle.ops.factories import zeros
from needle.ops.linalg import linear
from needle.ops.random import generator, sample

T = TypeVar("T")


class Linear(Layer):
    """A fully connected layer, x @ weight + bias, from (..., in_features) to (..., out_features).

    The weight is (in_features, out_features), the transpose of PyTorch's. It starts uniform within
    ±sqrt(6 / in_features), which is Kaiming initialization, and the bias starts at zero.
    """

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
        self.weight = as_parameter(start)
        self.bias = Parameter(zeros(out_features, device=device, dtype=dtype)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        try:
            return linear(as_tensor(x, self.weight), self.weight, self.bias, transposed=False)
        except ValueError:
            shape, width = as_tensor(x).shape, len(self.weight)
            if shape[-1:] == (width,):
                raise
            raise ValueError(
                f"Linear: the input {shape} does not end in in_features={width}; "
                "change in_features, or reshape the input, as with Flatten"
            ) from None


class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Operand) -> Tensor:
        return ops.flatten(x, self.start_dim, self.end_dim)


class Identity(Layer):
    """Returns its input."""

    def forward(self, x: T) -> T:
        return x


def uniform(shape: Shape, bound: float, device: DeviceLike, dtype: DTypeLike | None) -> Parameter:
    """A parameter drawn evenly from -bound to bound."""
    draw = partial(generator().uniform, -bound, bound)
    return as_parameter(sample(draw, shape, dtype, device, False))


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, for an (out, in) weight."""
    return linear(x, weight, bias, transposed=True)
