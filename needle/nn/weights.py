"""For the layers that take PyTorch's weight layouts and starting weights."""

from functools import partial

from numpy.typing import DTypeLike

from needle.autograd import Tensor
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.nn.module import Parameter
from needle.ops.linalg import linear
from needle.ops.random import current_stream, sample


def uniform(shape: Shape, bound: float, device: DeviceLike, dtype: DTypeLike | None) -> Parameter:
    """A parameter drawn evenly from -bound to bound."""
    draw = partial(current_stream().uniform, -bound, bound)
    return Parameter(sample(draw, shape, dtype, device, False))


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, for an (out, in) weight."""
    return linear(x, weight, bias, transposed=True)
