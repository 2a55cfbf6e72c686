"""Activations."""

import math

from needle import ops
from needle.autograd import Elementwise, Gradients, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.backend import Shape
from needle.backend.shapes import Axes
from needle.fusion import Composite, ElementwiseComposite, planned_gradient
from needle.nn.module import Layer
from needle.ops.inplace import activate_, overwrite, relu_
from needle.ops.reductions import with_axes
from needle.ops.shapes import sum_to


class NormalCdf(Elementwise):
    kernel = "normal_cdf"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * _normal_pdf(*node.inputs)


def _normal_pdf(x: Tensor) -> Tensor:
    return ops.exp(x * x * -0.5) * (2 * math.pi) ** -0.5


class Gelu(ElementwiseComposite):
    def formula(self, x: Tensor) -> Tensor:
        return x * NormalCdf()(x)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (x,) = node.inputs
        return (NormalCdf()(x) + x * _normal_pdf(x)) * grad


class TanhGelu(ElementwiseComposite):
    def formula(self, x: Tensor) -> Tensor:
        return x * ops.sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit: x * P(Z <= x), for a standard normal Z.

    `approximate` is "none" for the exact function, or "tanh" for the usual approximation.
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return Gelu()(x) if approximate == "none" else TanhGelu()(x)


def activate(op: Composite, x: Operand, inplace: bool, *numbers: float) -> Tensor:
    return overwrite(op, x, *numbers) if inplace and isinstance(x, Tensor) else op(x, *numbers)


class LeakyRelu(ElementwiseComposite):
    def formula(self, x: Tensor, negative_slope: Tensor) -> Tensor:
        return ops.where(x > 0, x, x * negative_slope)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (x, slope), (_, needs_slope) = node.inputs, needed(node)
        dslope = sum_to(ops.where(x > 0, 0, grad * x), slope.shape) if needs_slope else None
        return sum_to(LeakyReluBackward()(grad, x, slope), x.shape), dslope


class LeakyReluBackward(ElementwiseComposite):
    def formula(self, grad: Tensor, x: Tensor, negative_slope: Tensor) -> Tensor:
        return ops.where(x > 0, grad, grad * negative_slope)


def leaky_relu(input: Operand, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """The leaky ReLU: x where x > 0, and x * negative_slope elsewhere."""
    keeps_sign = type(negative_slope) is float and negative_slope >= 0
    if inplace and keeps_sign and isinstance(input, Tensor):
        return activate_(LeakyRelu(), LeakyReluBackward(), input, negative_slope)
    return activate(LeakyRelu(), input, inplace, negative_slope)


class Elu(ElementwiseComposite):
    def formula(self, x: Tensor, alpha: Tensor) -> Tensor:
        # Unclipped, exp could overflow where it is not chosen, and send NaN to the gradient.
        return ops.where(x > 0, x, ops.expm1(ops.where(x > 0, 0, x)) * alpha)


def elu(input: Operand, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """The exponential linear unit: x where x > 0, and alpha * (exp(x) - 1) elsewhere."""
    return activate(Elu(), input, inplace, alpha)


class Silu(ElementwiseComposite):
    def formula(self, x: Tensor) -> Tensor:
        return x * ops.sigmoid(x)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (x,) = node.inputs
        gate = ops.sigmoid(x)
        return grad * gate * (1 + x * (1 - gate))


def silu(input: Operand, inplace: bool = False) -> Tensor:
    """The sigmoid linear unit, also called swish: x * sigmoid(x)."""
    return activate(Silu(), input, inplace)


class ScaledSoftplus(ElementwiseComposite):
    def formula(self, x: Tensor, beta: Tensor, threshold: Tensor) -> Tensor:
        scaled = x * beta
        return ops.where(scaled > threshold, x, ops.softplus(scaled) / beta)


def softplus(input: Operand, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """A smooth ReLU: log(1 + exp(beta * x)) / beta, or x where beta * x is above `threshold`."""
    return ScaledSoftplus()(input, beta, threshold)


class UnitLength(ElementwiseComposite):
    def __init__(self, p: float, axes: Shape) -> None:
        self.p, self.axes = p, axes

    def formula(self, x: Tensor, eps: Tensor) -> Tensor:
        return x / ops.clip(ops.norm(x, self.p, self.axes, keepdim=True), min=eps)


def normalize(input: Operand, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    """Scale the vectors along `dim` to a p-norm of 1: x / max(norm(x), eps)."""
    x, axes = with_axes("normalize", input, None, None, dim)
    return UnitLength(p, axes)(x, eps)


class ReLU(Layer):
    """The rectified linear unit, max(x, 0). `inplace` overwrites the input, to save memory."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Operand) -> Tensor:
        return relu_(x) if self.inplace and isinstance(x, Tensor) else ops.relu(x)


class LeakyReLU(Layer):
    """The layer for `leaky_relu`. `inplace` overwrites the input, but saves no memory."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, x: Operand) -> Tensor:
        return leaky_relu(x, self.negative_slope, self.inplace)


class ELU(Layer):
    """The layer for `elu`. `inplace` overwrites the input, but saves no memory."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, x: Operand) -> Tensor:
        return elu(x, self.alpha, self.inplace)


class SiLU(Layer):
    """The layer for `silu`, x * sigmoid(x). `inplace` overwrites the input, but saves no memory."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Operand) -> Tensor:
        return silu(x, self.inplace)


class Softplus(Layer):
    """The layer for `functional.softplus`, a smooth ReLU: log(1 + exp(beta * x)) / beta."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Operand) -> Tensor:
        return softplus(x, self.beta, self.threshold)


class Sigmoid(Layer):
    """The logistic function, 1 / (1 + exp(-x)), as a layer."""

    def forward(self, x: Operand) -> Tensor:
        return ops.sigmoid(x)


class Tanh(Layer):
    """The hyperbolic tangent, as a layer."""

    def forward(self, x: Operand) -> Tensor:
        return ops.tanh(x)


class GELU(Layer):
    """The layer for `gelu`, the Gaussian error linear unit. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        return gelu(x, self.approximate)


def _softmax_axis(dim: int | None, x: Operand) -> int:
    """With no `dim`, PyTorch takes the last axis only of a vector or a matrix."""
    if dim is None and len(shape := as_tensor(x).shape) > 2:
        raise ValueError(f"softmax: give a dim, to say which axis of {shape} holds the classes")
    return -1 if dim is None else dim


class Softmax(Layer):
    """The layer for `softmax`. An input with more than two axes needs a `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Operand) -> Tensor:
        return ops.softmax(x, _softmax_axis(self.dim, x))


class LogSoftmax(Layer):
    """The layer for `log_softmax`. An input with more than two axes needs a `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Operand) -> Tensor:
        return ops.log_softmax(x, _softmax_axis(self.dim, x))
