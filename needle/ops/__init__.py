"""The ops. Each is a class that holds its forward rule and its gradient, and a function."""

from needle.ops import conversion as conversion
from needle.ops import indexing as indexing
from needle.ops import mutation as mutation
from needle.ops import numpy_calls as numpy_calls
from needle.ops import shapes as shapes
from needle.ops.choices import abs, clip, maximum, minimum, relu, where
from needle.ops.comparisons import equal as equal
from needle.ops.comparisons import less as less
from needle.ops.comparisons import less_equal as less_equal
from needle.ops.comparisons import logical_and as logical_and
from needle.ops.comparisons import logical_not as logical_not
from needle.ops.comparisons import logical_or as logical_or
from needle.ops.comparisons import not_equal as not_equal
from needle.ops.convolution import conv2d
from needle.ops.elementwise import (
    add,
    add_scalar,
    divide,
    divide_scalar,
    mul_scalar,
    multiply,
    negate,
    power,
    power_scalar,
    subtract,
)
from needle.ops.functions import cos, erf, exp, log, sigmoid, sin, softplus, sqrt, tanh
from needle.ops.indexing import flip, pad, split
from needle.ops.linalg import matmul
from needle.ops.pooling import avg_pool2d, max_pool2d
from needle.ops.reductions import argmax, max, mean, min, std, summation, var
from needle.ops.shapes import (
    broadcast_to,
    cat,
    flatten,
    permute,
    reshape,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)  # fmt: skip
from needle.ops.softmaxes import logsoftmax, logsumexp, softmax

pow = power
sum = summation
clamp = clip
log_softmax = logsoftmax

__all__ = [
    "abs", "add", "add_scalar", "argmax", "avg_pool2d", "broadcast_to", "cat", "clamp", "clip",
    "conv2d", "cos", "divide", "divide_scalar", "erf", "exp", "flatten", "flip", "log",
    "log_softmax", "logsoftmax", "logsumexp", "matmul", "max", "max_pool2d", "maximum", "mean",
    "min", "minimum", "mul_scalar", "multiply", "negate", "pad", "permute", "pow", "power",
    "power_scalar", "relu", "reshape", "sigmoid", "sin", "softmax", "softplus", "split", "sqrt",
    "squeeze", "stack", "std", "subtract", "sum", "summation", "tanh", "transpose", "unsqueeze",
    "var", "where",
]  # fmt: skip
