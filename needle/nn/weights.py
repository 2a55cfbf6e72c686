"""For the layers that take PyTorch's weight layouts and starting weights."""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Tensor
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.nn.module import Parameter
from needle.ops.linalg import linear
from needle.ops.random import sample


def uniform(shape: Shape, bound: float, device: DeviceLike, dtype: DTypeLike | None) -> Parameter:
    """A parameter drawn evenly from -bound to bound."""
    return Parameter(sample(partial(np.random.uniform, -bound, bound), shape, dtype, device, False))


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, for an (out, in) weight."""
    return linear(x, weight, bias, transposed=True)
