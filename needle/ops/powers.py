"""Variants of sqrt, exp and log."""

from needle.autograd import Operand, Tensor
from needle.ops.functions import Function, exp, sqrt


def rsqrt(a: Operand) -> Tensor:
    """1 / sqrt(a)"""
    return 1 / sqrt(a)


class Log1p(Function):
    kernel = "log1p"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / (node.inputs[0] + 1)


def log1p(a: Operand) -> Tensor:
    """log(1 + a), also where `a` is too small to add to 1."""
    return Log1p()(a)


class Expm1(Function):
    kernel = "expm1"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * exp(node.inputs[0])  # node + 1 would cancel where the input is far below 0


def expm1(a: Operand) -> Tensor:
    """exp(a) - 1, also where exp(a) would round to 1."""
    return Expm1()(a)
