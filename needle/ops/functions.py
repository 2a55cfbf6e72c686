"""Functions of one number, applied to each element. Integers give float32."""

import math

from needle.autograd import KernelOp, Operand, Tensor
from needle.backend import Array, Arrays, Device


class Function(KernelOp):
    kernel: str

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return device.apply(self.kernel, a)


class Exp(Function):
    kernel = "exp"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * node


def exp(a: Operand) -> Tensor:
    """e ** a, elementwise."""
    return Exp()(a)


class Log(Function):
    kernel = "log"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / node.inputs[0]


def log(a: Operand) -> Tensor:
    """The natural logarithm."""
    return Log()(a)


class Sqrt(Function):
    kernel = "sqrt"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / (node * 2)


def sqrt(a: Operand) -> Tensor:
    """The square root."""
    return Sqrt()(a)


class Sin(Function):
    kernel = "sin"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * cos(node.inputs[0])


def sin(a: Operand) -> Tensor:
    """The sine, of radians."""
    return Sin()(a)


class Cos(Function):
    kernel = "cos"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad * sin(node.inputs[0])


def cos(a: Operand) -> Tensor:
    """The cosine, of radians."""
    return Cos()(a)


class Tanh(Function):
    kernel = "tanh"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * (1 - node * node)


def tanh(a: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return Tanh()(a)


class Sigmoid(Function):
    kernel = "sigmoid"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * (node * (1 - node))


def sigmoid(a: Operand) -> Tensor:
    """1 / (1 + exp(-a)), without overflow."""
    return Sigmoid()(a)


class Softplus(Function):
    kernel = "softplus"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * sigmoid(node.inputs[0])


def softplus(a: Operand) -> Tensor:
    """log(1 + exp(a)), without overflow."""
    return Softplus()(a)


class Erf(Function):
    kernel = "erf"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        return grad * exp(a * -1.0 * a) * (2 / math.sqrt(math.pi))


def erf(a: Operand) -> Tensor:
    """The error function."""
    return Erf()(a)
