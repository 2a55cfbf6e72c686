"""The functions of `torch` that compute on tensors. Most are also methods of Tensor.

needle's own code calls those methods too, so one that replaces needle's also takes its keywords.
"""

# ruff: noqa: F403, F405
from needle.torch.functions.counting import *
from needle.torch.functions.elementwise import *
from needle.torch.functions.products import *
from needle.torch.functions.promotion import *
from needle.torch.functions.reductions import *
from needle.torch.functions.selection import *
from needle.torch.functions.shapes import *
from needle.torch.wrappers import in_place as in_place
from needle.torch.wrappers import retyped as retyped

__all__ = [
    "abs", "acos", "acosh", "add", "addcdiv", "addcmul", "addmm", "all", "allclose", "amax", "amin",
    "any", "argmax", "argmin", "argsort", "asin", "asinh", "atan", "atan2", "atanh", "bernoulli",
    "bincount", "bmm", "broadcast_to", "bucketize", "cat", "ceil", "chunk", "clamp", "clamp_max",
    "clamp_min", "clip", "cos", "cosh", "cov", "cumprod", "cumsum", "det", "diag", "div", "dot",
    "einsum", "eq", "equal", "erf", "exp", "expm1", "flatten", "flip", "floor", "floor_divide",
    "fmod", "gather", "ge", "gt", "histc", "histogram", "index_add", "index_fill", "index_select",
    "inverse", "isclose", "isfinite", "isinf", "isnan", "le", "lerp", "lgamma", "log", "log1p",
    "log2", "log10", "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or",
    "logsumexp", "lt", "masked_fill", "masked_select", "matmul", "max", "maximum", "mean", "min",
    "minimum", "mm", "movedim", "mul", "multinomial", "mv", "nan_to_num", "narrow", "ne", "neg",
    "nonzero", "norm", "outer", "permute", "pow", "prod", "reciprocal", "relu", "remainder",
    "repeat_interleave", "reshape", "roll", "round", "rsqrt", "scatter", "scatter_add", "sigmoid",
    "sign", "sin", "sinh", "softmax", "sort", "split", "sqrt", "square", "squeeze", "stack", "std",
    "sub", "sum", "swapaxes", "t", "tan", "tanh", "topk", "trace", "transpose", "trapezoid",
    "trapz", "tril", "triu", "true_divide", "unbind", "unflatten", "unique", "unsqueeze", "var",
    "where",
]  # fmt: skip
