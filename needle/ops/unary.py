"""Elementwise ops of one input. Those whose results are fractions give float32 for integers."""

import math

from needle.autograd import Elementwise, Gradients, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.autograd.primitives import zero_gradient
from needle.backend.dtypes import floating
from needle.fusion import ElementwiseComposite, planned_gradient
from needle.ops.comparisons import isfinite, where


class Exp(Elementwise):
    kernel = "exp"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * node


def exp(a: Operand) -> Tensor:
    """The exponential function, e ** a."""
    return Exp()(a)


class Log(Elementwise):
    kernel = "log"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / node.inputs[0]


def log(a: Operand) -> Tensor:
    """The natural logarithm."""
    return Log()(a)


class Log2(Elementwise):
    kernel = "log2"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / node.inputs[0] * math.log2(math.e)


def log2(a: Operand) -> Tensor:
    """The logarithm to base 2. It is exact for a power of 2."""
    return Log2()(a)


class Log10(Elementwise):
    kernel = "log10"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / node.inputs[0] * math.log10(math.e)


def log10(a: Operand) -> Tensor:
    """The logarithm to base 10. It is exact for a power of 10."""
    return Log10()(a)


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
    """The reciprocal square root, 1 / sqrt(a)."""
    return Rsqrt()(a)


class Log1p(Elementwise):
    kernel = "log1p"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / (node.inputs[0] + 1)


def log1p(a: Operand) -> Tensor:
    """Compute log(1 + a), with full precision near a = 0."""
    return Log1p()(a)


class Expm1(Elementwise):
    kernel = "expm1"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * exp(node.inputs[0])  # node + 1 would cancel where the input is far below 0


def expm1(a: Operand) -> Tensor:
    """Compute exp(a) - 1, with full precision near a = 0."""
    return Expm1()(a)


class Sin(Elementwise):
    kernel = "sin"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * cos(node.inputs[0])


def sin(a: Operand) -> Tensor:
    """The sine of an angle in radians."""
    return Sin()(a)


class Cos(Elementwise):
    kernel = "cos"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad * sin(node.inputs[0])


def cos(a: Operand) -> Tensor:
    """The cosine of an angle in radians."""
    return Cos()(a)


class Tan(Elementwise):
    kernel = "tan"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * (node * node + 1)


def tan(a: Operand) -> Tensor:
    """The tangent of an angle in radians."""
    return Tan()(a)


def _one_minus_square(a: Tensor) -> Tensor:
    return (1.0 - a) * (1.0 + a)  # 1 - a * a would cancel near 1


class Asin(Elementwise):
    kernel = "asin"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / sqrt(_one_minus_square(node.inputs[0]))


def asin(a: Operand) -> Tensor:
    """The inverse sine, in [-pi / 2, pi / 2]."""
    return Asin()(a)


class Acos(Elementwise):
    kernel = "acos"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad / sqrt(_one_minus_square(node.inputs[0]))


def acos(a: Operand) -> Tensor:
    """The inverse cosine, in [0, pi]."""
    return Acos()(a)


class Atan(Elementwise):
    kernel = "atan"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        a = node.inputs[0].to(grad.dtype)
        return grad / (a * a + 1)


def atan(a: Operand) -> Tensor:
    """The inverse tangent, in [-pi / 2, pi / 2]."""
    return Atan()(a)


class Sinh(Elementwise):
    kernel = "sinh"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * cosh(node.inputs[0])


def sinh(a: Operand) -> Tensor:
    """The hyperbolic sine."""
    return Sinh()(a)


class Cosh(Elementwise):
    kernel = "cosh"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * sinh(node.inputs[0])


def cosh(a: Operand) -> Tensor:
    """The hyperbolic cosine."""
    return Cosh()(a)


class Asinh(Elementwise):
    kernel = "asinh"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        a = node.inputs[0].to(grad.dtype)
        return grad / where(abs(a) > 1e17, abs(a), sqrt(a * a + 1))  # the square may overflow


def asinh(a: Operand) -> Tensor:
    """The inverse hyperbolic sine."""
    return Asinh()(a)


class Acosh(Elementwise):
    kernel = "acosh"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        size = abs(node.inputs[0])  # as in PyTorch, whose derivative is a number below -1 too
        return grad / (sqrt(size - 1.0) * sqrt(size + 1.0))


def acosh(a: Operand) -> Tensor:
    """The inverse hyperbolic cosine."""
    return Acosh()(a)


class Atanh(Elementwise):
    kernel = "atanh"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / _one_minus_square(node.inputs[0])


def atanh(a: Operand) -> Tensor:
    """The inverse hyperbolic tangent."""
    return Atanh()(a)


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
    """The logistic function, 1 / (1 + exp(-a)), computed without overflow."""
    return Sigmoid()(a)


class Softplus(Elementwise):
    kernel = "softplus"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * sigmoid(node.inputs[0])


def softplus(a: Operand) -> Tensor:
    """A smooth approximation of ReLU, log(1 + exp(a)), computed without overflow."""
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


_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6  # B2, B4, ...


class Digamma(ElementwiseComposite):
    """The derivative of lgamma: its asymptotic series at y + 10, brought back a step at a time."""

    def formula(self, a: Tensor) -> Tensor:
        x = a.double()
        y = where(x < 0, 1 - x, x)
        inverse = 1 / (y + 10)
        total, power = log(y + 10) - inverse / 2, inverse * inverse
        for k, number in enumerate(_BERNOULLI, 1):
            total, power = total - power * (number / (2 * k)), power * (inverse * inverse)
        for k in reversed(range(10)):
            total = total - 1 / (y + k)
        angle = where(x < 0, x - round(x), 0.5) * math.pi
        return where(x < 0, total - math.pi * cos(angle) / sin(angle), total).to(floating(a.dtype))


class Lgamma(Elementwise):
    kernel = "lgamma"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * Digamma()(node.inputs[0])


def lgamma(a: Operand) -> Tensor:
    """The log-gamma function, log |gamma(a)|. It is inf at 0 and at the negative integers."""
    return Lgamma()(a)


class Negate(Elementwise):
    kernel = "negate"
    needs_only_shapes = True

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad


def negate(a: Operand) -> Tensor:
    """Negate elementwise, -a."""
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
    """The rectified linear unit, max(a, 0). Its derivative at 0 is 0, and NaN stays NaN."""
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
    """The absolute value. Its derivative at 0 is 0."""
    return Abs()(a)


class PiecewiseConstant(Elementwise):
    reads_values = False

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        pairs = zip(node.inputs, needed(node), strict=True)
        return [zero_gradient(x) if wanted else None for x, wanted in pairs]


def sign(a: Operand) -> Tensor:
    """The sign: 1 above zero, -1 below it, and 0 for zero and NaN. Its derivative is 0."""
    return PiecewiseConstant("sign")(a)


def floor(a: Operand) -> Tensor:
    """Round down to a whole number, in the same dtype. The derivative is 0."""
    a = as_tensor(a)
    return PiecewiseConstant("floor" if a.dtype.kind == "f" else "copy")(a)


def round(a: Operand, *, decimals: int = 0) -> Tensor:
    """Round to `decimals` places, with halves to even, in the same dtype. The derivative is 0."""
    a = as_tensor(a)
    if decimals == 0:
        return PiecewiseConstant("round" if a.dtype.kind == "f" else "copy")(a)
    if a.dtype.kind != "f":
        raise TypeError(f"round: decimals= needs floats, not {a.dtype}")
    scale = 10.0 ** math.fabs(decimals)
    rounded = round(a * scale) / scale if decimals > 0 else round(a / scale) * scale
    # What overflows is too large to have decimals.
    return where(isfinite(rounded), rounded, PiecewiseConstant("copy")(a))
