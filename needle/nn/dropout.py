"""Dropout."""

from needle.autograd import Operand, Tensor, as_tensor
from needle.fusion import ElementwiseComposite
from needle.nn.module import Layer
from needle.ops.factories import zeros
from needle.ops.random import DropoutMask, generator
from needle.utils.arguments import Fixed


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be from 0 to 1, not {p}")
    return float(p)


class DropValues(ElementwiseComposite):
    """It keeps no mask: the gradient makes the same one again, from the noise."""

    def __init__(self, p: float) -> None:
        self.p = p

    def formula(self, x: Tensor, noise: Tensor) -> Tensor:
        return x * DropoutMask(self.p)(x, noise)


class DropChannels(DropValues):
    def formula(self, x: Tensor, noise: Tensor) -> Tensor:
        return x * DropoutMask(self.p)(x[:, :, :1, :1], noise)


def dropout(x: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """If `training`, zero each value with probability p, and scale the rest by 1 / (1 - p)."""
    a, p = as_tensor(x), check_probability(p)
    return DropValues(p)(a, generator().dropout_noise(a, p)) if training and p > 0 else a


def dropout2d(input: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """Apply `dropout` to whole channels of (n, channels, height, width) images."""
    x, p = as_tensor(input), check_probability(p)
    if x.ndim != 4:
        raise ValueError(f"dropout2d: expected (n, channels, height, width), not {x.shape}")
    if not training or p == 0:
        return x
    channels = zeros(*x.shape[:2], 1, 1, device=x.device)
    return DropChannels(p)(x, generator().dropout_noise(channels, p))


class Dropout(Layer):
    """Zeros each value with probability p, and scales the rest by 1 / (1 - p), until `eval()`."""

    inplace = Fixed(False)

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(p)

    def forward(self, x: Operand) -> Tensor:
        return dropout(x, self.p, self.training)


class Dropout2d(Layer):
    """Like `Dropout`, but zeros whole channels of (n, channels, height, width) images."""

    inplace = Fixed(False)

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(p)

    def forward(self, x: Operand) -> Tensor:
        return dropout2d(x, self.p, self.training)
