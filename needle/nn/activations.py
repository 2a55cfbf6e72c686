"""Activations."""

import math

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor
from needle.nn.layer import Layer


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """x * P(Z <= x) for a standard normal Z, exactly or by the "tanh" approximation."""
    a = as_tensor(x)
    if approximate == "none":
        return a * (ops.erf(a * math.sqrt(0.5)) + 1) * 0.5
    if approximate == "tanh":
        return a * ops.sigmoid((a * a * 0.044715 + 1) * a * math.sqrt(8 / math.pi))
    raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")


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
        return gelu(x, self.approximate)
