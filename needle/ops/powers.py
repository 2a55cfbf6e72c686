"""Variants of sqrt, exp and log."""

from needle.autograd import Operand, Tensor
from needle.ops.functions import sqrt


def rsqrt(a: Operand) -> Tensor:
    """1 / sqrt(a)"""
    return 1 / sqrt(a)
