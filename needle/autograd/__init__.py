"""Reverse-mode automatic differentiation. Read tensor.py, op.py and backward.py first.

Each special case branches off their path into a file of its own. Those files build on the three,
which therefore look them up in this package at the moment of the call.
"""

from needle.autograd import backward as backward
from needle.autograd import course as course
from needle.autograd import creation as creation
from needle.autograd import custom as custom
from needle.autograd import primitives as primitives
from needle.autograd import tuples as tuples
from needle.autograd.creation import as_tensor, as_tensors
from needle.autograd.op import Elementwise, Gradients, KernelOp, TensorOp
from needle.autograd.tensor import Operand, Tensor
from needle.autograd.vjp import grad

__all__ = [
    "Elementwise", "Gradients", "KernelOp", "Operand", "Tensor", "TensorOp", "as_tensor",
    "as_tensors", "grad",
]  # fmt: skip
