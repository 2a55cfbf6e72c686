"""Reverse-mode differentiation. Read tensor.py, op.py and backward.py first, in that order."""

from needle.autograd import leaves as leaves
from needle.autograd import primitives as primitives
from needle.autograd.op import Gradients, KernelOp, TensorOp
from needle.autograd.operands import Operand, as_tensor, as_tensors
from needle.autograd.partials import grad
from needle.autograd.tensor import Tensor

__all__ = [
    "Gradients", "KernelOp", "Operand", "Tensor", "TensorOp", "as_tensor", "as_tensors", "grad",
]  # fmt: skip
