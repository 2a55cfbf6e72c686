"""Elementwise ops of one input. Those whose results are fractions give float32 for integers."""

import math

from needle.autograd import Elementwise, Gradients, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.autograd.primitives import zero_gradient
from needle.fusion import ElementwiseComposite, planned_gradient
from needle.ops.comparisons import isfinite, where


class Exp(Elementwise):
    kernel = "exp"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * node


def exp(a: Operand) -> Tensor:
    """e ** a, elementwise."""
    return Exp()(a)


class Log(Elementwise):
    kernel = "log"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / node.inputs[0]


def log(a: Operand) -> Tensor:
    """The natural logarithm."""
    return Log()(a)


class Sqrt(Elementwise):
    kernel = "sqrt"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / (node * 2)


def sqrt(a: Operand) -> Tensor:
    """The square root."""
    return Sqrt()(a)


class Rsqrt(ElementwiseComposite):
    def formula(self, a: Tensor) -> Tensor:
        return 1 / sqrt(a)


def rsqrt(a: Operand) -> Tensor:
    """1 / sqrt(a)"""
    return Rsqrt()(a)


class Log1p(Elementwise):
    kernel = "log1p"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / (node.inputs[0] + 1)


def log1p(a: Operand) -> Tensor:
    """log(1 + a), also where `a` is too small to add to 1."""
    return Log1p()(a)


class Expm1(Elementwise):
    kernel = "expm1"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * exp(node.inputs[0])  # node + 1 would cancel where the input is far below 0


def expm1(a: Operand) -> Tensor:
    """exp(a) - 1, also where exp(a) would round to 1."""
    return Expm1()(a)


class Sin(Elementwise):
    kernel = "sin"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * cos(node.inputs[0])


def sin(a: Operand) -> Tensor:
    """The sine, of radians."""
    return Sin()(a)


class Cos(Elementwise):
    kernel = "cos"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad * sin(node.inputs[0])


def cos(a: Operand) -> Tensor:
    """The cosine, of radians."""
    return Cos()(a)


class TanhBackward(Elementwise):
    """a * (1 - y^2), where y is the result of tanh, in one pass over memory."""

    kernel = "tanh_backward"

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, y), (needs_a, needs_y) = node.inputs, needed(node)
        return self(grad, y) if needs_a else None, grad * a * (y * -2) if needs_y else None


class SigmoidBackward(Elementwise):
    """a * y * (1 - y), where y is the result of sigmoid."""

    kernel = "sigmoid_backward"

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, y), (needs_a, needs_y) = node.inputs, needed(node)
        return self(grad, y) if needs_a else None, grad * a * (1 - y * 2) if needs_y else None


class Tanh(Elementwise):
    kernel = "tanh"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return TanhBackward()(grad, node)


def tanh(a: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return Tanh()(a)


class Sigmoid(Elementwise):
    kernel = "sigmoid"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return SigmoidBackward()(grad, node)


def sigmoid(a: Operand) -> Tensor:
    """1 / (1 + exp(-a)), without overflow."""
    return Sigmoid()(a)


class Softplus(Elementwise):
    kernel = "softplus"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * sigmoid(node.inputs[0])


def softplus(a: Operand) -> Tensor:
    """log(1 + exp(a)), without overflow."""
    return Softplus()(a)


class Erf(Elementwise):
    kernel = "erf"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        return grad * exp(a * -1.0 * a) * (2 / math.sqrt(math.pi))


def erf(a: Operand) -> Tensor:
    """The error function."""
    return Erf()(a)


class Negate(Elementwise):
    kernel = "negate"
    needs_only_shapes = True

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad


def negate(a: Operand) -> Tensor:
    """-a, elementwise."""
    return Negate()(a)


class Relu(Elementwise):
    kernel = "relu"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        # With the result as the mask, a fused program need not store the input.
        return ReluBackward()(grad, node)


class ReluBackward(Elementwise):
    """Its first input, but 0 where the second, of the same shape, is not positive."""

    kernel = "relu_backward"

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return ReluBackward()(grad, node.inputs[1]) if needed(node)[0] else None, None


def relu(a: Operand) -> Tensor:
    """max(a, 0), with derivative 0 at 0. NaN stays NaN."""
    return Relu()(a)


class Abs(Elementwise):
    kernel = "abs"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * Sign()(node.inputs[0])


class Sign(Elementwise):
    kernel = "sign"
    differentiable = False


def abs(a: Operand) -> Tensor:
    """|a|, with derivative 0 at 0."""
    return Abs()(a)


class PiecewiseConstant(Elementwise):
    reads_values = False

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        pairs = zip(node.inputs, needed(node), strict=True)
        return [zero_gradient(x) if wanted else None for x, wanted in pairs]


def sign(a: Operand) -> Tensor:
    """1 above zero, -1 below it, and else 0, also for NaN."""
    return PiecewiseConstant("sign")(a)


def floor(a: Operand) -> Tensor:
    """The whole number at or below each value, in the same dtype."""
    a = as_tensor(a)
    return PiecewiseConstant("floor" if a.dtype.kind == "f" else "copy")(a)


def round(a: Operand, *, decimals: int = 0) -> Tensor:
    """Round to so many decimal places, in the same dtype. A half goes to the even neighbor."""
    a = as_tensor(a)
    if decimals == 0:
        return PiecewiseConstant("round" if a.dtype.kind == "f" else "copy")(a)
    if a.dtype.kind != "f":
        raise TypeError(f"round: decimals= needs floats, not {a.dtype}")
    scale = 10.0 ** math.fabs(decimals)
    rounded = round(a * scale) / scale if decimals > 0 else round(a / scale) * scale
    # What overflows is too large to have decimals.
    return where(isfinite(rounded), rounded, PiecewiseConstant("copy")(a))
