"""The ops. Each is a class that holds its forward rule and its gradient, and a function."""

from needle.ops import methods as methods
from needle.ops.binary import (
    add,
    add_scalar,
    atan2,
    clip,
    divide,
    divide_scalar,
    floor_divide,
    logaddexp,
    maximum,
    minimum,
    mul_scalar,
    multiply,
    power,
    power_scalar,
    remainder,
    subtract,
)
from needle.ops.comparisons import allclose, equal, isfinite, isnan, where
from needle.ops.comparisons import eq as eq
from needle.ops.comparisons import less as less
from needle.ops.comparisons import less_equal as less_equal
from needle.ops.comparisons import logical_and as logical_and
from needle.ops.comparisons import logical_not as logical_not
from needle.ops.comparisons import logical_or as logical_or
from needle.ops.comparisons import not_equal as not_equal
from needle.ops.convolution import conv2d
from needle.ops.einsum import einsum
from needle.ops.indexing import (
    diag,
    gather,
    index_add,
    masked_fill,
    scatter,
    scatter_add,
    tril,
    triu,
)
from needle.ops.linalg import cov, matmul, outer
from needle.ops.pooling import avg_pool2d, max_pool2d
from needle.ops.random import bernoulli as bernoulli
from needle.ops.random import multinomial as multinomial
from needle.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    max,
    mean,
    min,
    norm,
    prod,
    std,
    summation,
    var,
)
from needle.ops.shapes import (
    broadcast_to,
    cat,
    chunk,
    flatten,
    flip,
    pad,
    permute,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    transpose,
    unbind,
    unsqueeze,
)  # fmt: skip
from needle.ops.shapes import repeat as repeat
from needle.ops.softmax import logsoftmax, logsumexp, softmax
from needle.ops.sorting import argsort, sort, topk
from needle.ops.unary import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    floor,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    negate,
    relu,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    softplus,
    sqrt,
    tan,
    tanh,
)

pow = power
sum = summation
clamp = clip
log_softmax = logsoftmax

__all__ = [
    "abs", "acos", "acosh", "add", "add_scalar", "all", "allclose", "any", "argmax", "argmin",
    "argsort", "asin", "asinh", "atan", "atan2", "atanh", "avg_pool2d", "broadcast_to", "cat",
    "chunk", "clamp", "clip", "conv2d", "cos", "cosh", "cov", "cumsum", "diag", "divide",
    "divide_scalar", "einsum", "equal", "erf", "exp", "expm1", "flatten", "flip", "floor",
    "floor_divide", "gather", "index_add", "isfinite", "isnan", "lgamma", "log", "log1p", "log2",
    "log10", "log_softmax", "logaddexp", "logsoftmax", "logsumexp", "masked_fill", "matmul", "max",
    "max_pool2d", "maximum", "mean", "min", "minimum", "mul_scalar", "multiply", "negate", "norm",
    "outer", "pad", "permute", "pow", "power", "power_scalar", "prod", "relu", "remainder",
    "reshape", "roll", "round", "rsqrt", "scatter", "scatter_add", "sigmoid", "sign", "sin", "sinh",
    "softmax", "softplus", "sort", "split", "sqrt", "squeeze", "stack", "std", "subtract", "sum",
    "summation", "tan", "tanh", "topk", "transpose", "tril", "triu", "unbind", "unsqueeze", "var",
    "where",
]  # fmt: skip
