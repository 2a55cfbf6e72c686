"""Activations."""

# needle's functions are annotated with its base class, though they return that of their inputs.
# mypy: disable-error-code="return-value"
from typing import Any

from numpy.typing import DTypeLike

import needle as ndl
from needle import nn
from needle.autograd import Gradients
from needle.fusion import Composite, ElementwiseComposite, planned_gradient
from needle.nn import functional as F
from needle.nn.activations import LeakyRelu, activate
from needle.ops.inplace import activate_
from needle.torch import functions, layouts
from needle.torch.factories import empty
from needle.torch.functions import retyped
from needle.torch.nn import init
from needle.torch.nn.module import Parameter
from needle.torch.nn.modules.layer import Layer, describe
from needle.torch.tensors import Tensor

# These are the same in needle and in PyTorch.
elu = retyped(F.elu)
gelu = retyped(F.gelu)
leaky_relu = retyped(F.leaky_relu)
sigmoid = retyped(F.sigmoid)
silu = retyped(F.silu)
softplus = retyped(F.softplus)
tanh = retyped(F.tanh)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else ndl.relu(input)


class LogSigmoid(Composite):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return -ndl.softplus(-x)


def logsigmoid(input: Tensor) -> Tensor:
    return layouts.set_layout(LogSigmoid()(input))


class HardTanh(ElementwiseComposite):
    """Unlike that of `clip`, its derivative is 0 on the limits. So its result tells that too."""

    def formula(self, x: ndl.Tensor, low: ndl.Tensor, high: ndl.Tensor) -> ndl.Tensor:
        return ndl.clip(x, low, high).to(x.dtype)

    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> Gradients:
        return HardTanhBackward()(grad, *node.inputs), None, None


class HardTanhBackward(ElementwiseComposite):
    def formula(self, grad: ndl.Tensor, x: ndl.Tensor, *limits: ndl.Tensor) -> ndl.Tensor:
        low, high = limits
        return ndl.where(x <= low, 0, ndl.where(x >= high, 0, grad))


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val={min_val} is above max_val={max_val}")
    if inplace:
        return activate_(HardTanh(), HardTanhBackward(), input, min_val, max_val)
    return HardTanh()(input, min_val, max_val)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6, inplace)


class HardSigmoid(ElementwiseComposite):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return (HardTanh()(x, -3, 3) + 3) * (1 / 6)  # a sum and a product take one pass


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return activate(HardSigmoid(), input, inplace)


class HardSwish(HardSigmoid):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return x * super().formula(x)

    @planned_gradient
    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> ndl.Tensor:
        (x,) = node.inputs
        return ndl.where(x <= -3, 0, ndl.where(x >= 3, grad, (x * (1 / 3) + 0.5) * grad))


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return activate(HardSwish(), input, inplace)


class ScaledElu(ElementwiseComposite):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return 1.0507009873554805 * F.elu(x, 1.6732632423543772)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return activate(ScaledElu(), input, inplace)


class ParametricRelu(Composite):
    def formula(self, x: ndl.Tensor, weight: ndl.Tensor) -> ndl.Tensor:
        if weight.ndim > 1 or weight.numel() not in (1, *x.shape[1:2]):
            raise ValueError(
                f"prelu: the weight {weight.shape} is neither one slope nor one for each channel "
                f"of {x.shape}"
            )
        shape = () if weight.numel() == 1 else (-1, *[1] * (x.ndim - 2))
        return LeakyRelu()(x, weight.reshape(shape))


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one slope, or with one for each channel of (n, channels, ...)."""
    return layouts.in_order_of(input, ParametricRelu()(input, weight))


def _implicit_dim(input: Tensor) -> int:
    return 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return functions.softmax(input, _implicit_dim(input) if dim is None else dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return functions.log_softmax(input, _implicit_dim(input) if dim is None else dim, dtype)


class _Activation(Layer):
    """One whose only setting is `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def extra_repr(self) -> str:
        return describe(self, inplace=False)


class ReLU(_Activation, nn.ReLU):
    """max(x, 0)"""


class LeakyReLU(Layer, nn.LeakyReLU):
    """x where it is positive, and else negative_slope * x."""

    def extra_repr(self) -> str:
        return describe(self, "negative_slope", inplace=False)


class SELU(_Activation):
    """An ELU that is scaled to keep a mean of 0 and a variance of 1."""

    def forward(self, input: Tensor) -> Tensor:
        return selu(input, self.inplace)


class PReLU(Layer):
    """A LeakyReLU that learns its slope, or one slope for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(empty(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)

    def extra_repr(self) -> str:
        return describe(self, "num_parameters")


class ELU(Layer, nn.ELU):
    """x where it is positive, and else alpha * (exp(x) - 1)."""

    def extra_repr(self) -> str:
        return describe(self, "alpha", inplace=False)


class GELU(Layer, nn.GELU):
    """x times the standard normal distribution function of x."""

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class SiLU(_Activation, nn.SiLU):
    """x * sigmoid(x)"""


class Sigmoid(Layer, nn.Sigmoid):
    """1 / (1 + exp(-x))"""


class Tanh(Layer, nn.Tanh):
    """The hyperbolic tangent."""


class Hardtanh(Layer):
    """Limits values to the range from `min_val` to `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: Tensor) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)

    def extra_repr(self) -> str:
        return describe(self, "min_val", "max_val", inplace=False)


class ReLU6(Hardtanh):
    """min(max(x, 0), 6)"""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)

    def extra_repr(self) -> str:
        return describe(self, inplace=False)


class Hardsigmoid(_Activation):
    """relu6(x + 3) / 6"""

    extra_repr = Layer.extra_repr

    def forward(self, input: Tensor) -> Tensor:
        return hardsigmoid(input, self.inplace)


class Hardswish(_Activation):
    """x * hardsigmoid(x)"""

    extra_repr = Layer.extra_repr

    def forward(self, input: Tensor) -> Tensor:
        return hardswish(input, self.inplace)


class Softplus(Layer, nn.Softplus):
    """log(1 + exp(beta * x)) / beta"""

    def extra_repr(self) -> str:
        return describe(self, "beta", "threshold")


class Softmax(Layer, nn.Softmax):
    """exp(x) / sum(exp(x)), along `dim`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)

    def extra_repr(self) -> str:
        return describe(self, "dim")


class LogSoftmax(Layer, nn.LogSoftmax):
    """The logarithm of Softmax."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)

    def extra_repr(self) -> str:
        return describe(self, "dim")
