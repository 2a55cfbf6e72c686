"""The ops. Each is a class that holds its forward rule and its gradient, and a function."""

from needle.autograd import methods
from needle.ops import conversion as conversion
from needle.ops import indexing as indexing
from needle.ops import mutation as mutation
from needle.ops import numpy_calls as numpy_calls
from needle.ops import rounding as rounding
from needle.ops import shapes as shapes
from needle.ops.choices import abs, clip, maximum, minimum, relu, where
from needle.ops.comparisons import allclose, equal, isfinite, isnan
from needle.ops.comparisons import eq as eq
from needle.ops.comparisons import less as less
from needle.ops.comparisons import less_equal as less_equal
from needle.ops.comparisons import logical_and as logical_and
from needle.ops.comparisons import logical_not as logical_not
from needle.ops.comparisons import logical_or as logical_or
from needle.ops.comparisons import not_equal as not_equal
from needle.ops.contraction import einsum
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
from needle.ops.extremes import argmax, argmin, max, min
from needle.ops.functions import (
    cos,
    erf,
    exp,
    expm1,
    log,
    log1p,
    rsqrt,
    sigmoid,
    sin,
    softplus,
    sqrt,
    tanh,
)
from needle.ops.gathering import gather, scatter, scatter_add
from needle.ops.indexing import flip, pad, split
from needle.ops.linalg import matmul
from needle.ops.masks import diag, masked_fill, tril, triu
from needle.ops.norms import norm
from needle.ops.pieces import chunk, roll, unbind
from needle.ops.pieces import repeat as repeat
from needle.ops.pooling import avg_pool2d, max_pool2d
from needle.ops.reductions import all, any, mean, std, summation, var
from needle.ops.rounding import floor, floor_divide, remainder, round, sign
from needle.ops.running import cumsum, prod
from needle.ops.sampling import bernoulli as bernoulli
from needle.ops.sampling import multinomial as multinomial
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
from needle.ops.sorting import argsort, sort, topk

pow = power
sum = summation
clamp = clip
log_softmax = logsoftmax

methods.bind(globals())

__all__ = [
    "abs", "add", "add_scalar", "all", "allclose", "any", "argmax", "argmin", "argsort",
    "avg_pool2d", "broadcast_to", "cat", "chunk", "clamp", "clip", "conv2d", "cos", "cumsum",
    "diag", "divide", "divide_scalar", "einsum", "equal", "erf", "exp", "expm1", "flatten", "flip",
    "floor", "floor_divide", "gather", "isfinite", "isnan", "log", "log1p", "log_softmax",
    "logsoftmax", "logsumexp", "masked_fill", "matmul", "max", "max_pool2d", "maximum", "mean",
    "min", "minimum", "mul_scalar", "multiply", "negate", "norm", "pad", "permute", "pow", "power",
    "power_scalar", "prod", "relu", "remainder", "reshape", "roll", "round", "rsqrt", "scatter",
    "scatter_add", "sigmoid", "sign", "sin", "softmax", "softplus", "sort", "split", "sqrt",
    "squeeze", "stack", "std", "subtract", "sum", "summation", "tanh", "topk", "transpose", "tril",
    "triu", "unbind", "unsqueeze", "var", "where",
]  # fmt: skip
