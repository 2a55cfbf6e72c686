"""The reference backend: each kernel of protocol.py, in plain numpy.

The GPU runs these kernels too, since numpy hands a call on CuPy's arrays to CuPy's function of the
same name. So they keep to what both libraries have, and make a new array `like=` an operand.
"""

import math
from typing import Any

import numpy as np

from needle.backend.dtypes import check_fit_in_int64, int64
from needle.backend.protocol import Array, DType, Kernel

empty = np.empty
_without_warnings = np.errstate(all="ignore")  # infinities and NaN are results like any other
_erf = np.vectorize(math.erf, otypes=[float])


def _flushed(x: Array) -> Array:
    return np.where(abs(x) < np.finfo(x.dtype).tiny, 0, x)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or too large
        return math.inf


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return np.where((b < 0) & (abs(a) != 1), 0, a ** abs(b))
    # numpy takes a lone exponent of 0.5 for a square root, which differs at -0 and -inf.
    return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), abs(a), a**b)


MAPS: dict[str, Kernel] = {
    "copy": lambda x: x,
    "negate": np.negative,
    "abs": np.abs,
    "sign": lambda x: (x > 0) * 1 - (x < 0),
    "relu": lambda x: np.where(x <= 0, 0, x),
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": lambda x: np.log10(x.astype(np.float64)),  # in float32 it misses the powers of 10
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "lgamma": np.vectorize(_lgamma, otypes=[float]),
    "erf": _erf,
    "normal_cdf": lambda x: (_erf(x * math.sqrt(0.5)) + 1) / 2,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "floor": np.floor,
    "round": np.rint,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "multiply_no_nan": lambda x, by: np.where(by == 0, 0, x * by),
    "divide": np.divide,
    "power": _power,
    "atan2": np.arctan2,
    "logaddexp": np.logaddexp,
    "remainder": np.remainder,
    "floor_divide": np.floor_divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "relu_backward": lambda x, by: np.where(by <= 0, 0, x),
    "tanh_backward": lambda x, y: x * (1 - y * y),
    "sigmoid_backward": lambda x, y: x * (y * (1 - y)),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "match": lambda x, a, b: np.where(a == b, x, 0),
    "where": np.where,
    "descend": lambda x, grad, lr: x - lr * grad,
    "moving_average": lambda moment, x, keep, take: _flushed(keep * moment + take * x),
    "moving_square": lambda moment, x, keep, take: _flushed(keep * moment + take * x * x),
    "adam": lambda x, mean, square, lr, eps: x - lr * (mean / (np.sqrt(square) + eps)),
}


def _working_dtype(out: Array, inputs: tuple[Array | float, ...]) -> DType:
    if out.dtype.kind == "f":
        return out.dtype
    floats = [x for x in inputs if np.dtype(getattr(x, "dtype", type(x))).kind == "f"]
    return np.result_type(*floats) if floats else int64


def _cast(x: Array | float, dtype: DType) -> Any:
    if isinstance(x, (int, float)):
        return np.asarray(x).astype(dtype)[()]  # CuPy takes numpy's scalars, but not its arrays
    return x.astype(dtype, copy=False)


# In int64, these give the right bits for any uint64 values, as long as no operand is signed.
_MODULAR = {"copy", "where", "negate", "add", "subtract", "multiply", "equal", "not_equal"}


@_without_warnings
def map(op: str, out: Array, *inputs: Array | float, maps: dict[str, Kernel] = MAPS) -> None:
    dtype = _working_dtype(out, inputs)
    if dtype.kind == "i":
        arrays = [x for x in inputs if not isinstance(x, (int, float))]
        if op not in _MODULAR or any(x.dtype.kind == "i" for x in (out, *arrays)):
            check_fit_in_int64(*arrays)
    np.copyto(out, maps[op](*[_cast(x, dtype) for x in inputs]), "unsafe")


@_without_warnings
def reduce(op: str, out: Array, a: Array) -> None:
    check_fit_in_int64(a)
    axes = tuple(i for i, n in enumerate(out.shape) if n == 1)
    if op == "sum" or (op == "norm" and a.size == 0):
        out[...] = a.sum(axes, np.float64 if a.dtype.kind == "f" else np.int64, keepdims=True)
    elif op == "norm":
        largest = abs(a).max(axes, keepdims=True)
        scale = np.ldexp(a.dtype.type(0.5), np.frexp(largest)[1])  # a power of two is exact
        out[...] = np.sqrt(((a / scale) ** 2).sum(axes, np.float64, keepdims=True)) * scale
    elif op in ("cumsum", "cumprod"):
        out[...] = getattr(a, op)(-1, np.float64)
    elif op == "argmax":
        rows = np.moveaxis(a, axes, range(-len(axes), 0))
        count = math.prod(a.shape[i] for i in axes)
        out[...] = rows.reshape(out.size, count).argmax(1).reshape(out.shape)
    else:
        out[...] = getattr(a, op)(axes, keepdims=True)


def rounded_to_bfloat16(x: Array) -> Array:
    """Keep the upper half of each float32, rounding to the nearest and a tie to the even one."""
    bits = x.view(np.uint32)
    nearest = ((bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000).view(np.float32)
    return np.where(x == x, nearest, x)


@_without_warnings
def matmul(out: Array, a: Array, b: Array, bfloat16: bool = False) -> None:
    if bfloat16 and out.dtype == np.float32:
        a, b = rounded_to_bfloat16(a), rounded_to_bfloat16(b)
    a = a.reshape(*out.shape[:-1], b.shape[-2])
    # numpy handles Ctrl-C only between calls, and multiplies integers far more slowly than floats.
    rows = max(1, (2**33 if out.dtype.kind == "f" else 2**27) // max(b.size, 1))
    for i in range(0, out.shape[-2], rows):
        np.matmul(a[..., i : i + rows, :], b, out=out[..., i : i + rows, :])


def as_key(a: Array, indices: tuple[Array, ...]) -> tuple[Array, ...]:
    """Check the indices. If they choose single values, add each value's own other coordinates."""
    for index, n in zip(indices, a.shape, strict=False):
        lowest = -n if index.ndim == 1 else 0
        if np.count_nonzero(outside := (index < lowest) | (index >= n)):
            first = index[outside].astype(np.int64)[0]
            raise IndexError(f"index {first} is out of range for an axis of size {n}")
    _, *others = indices[0].shape
    axes = enumerate(others, 1)
    return *indices, *(np.arange(n, like=a).reshape(n, *[1] * (len(others) - i)) for i, n in axes)


def gather(out: Array, a: Array, *indices: Array) -> None:
    out[...] = a[as_key(a, indices)]


@_without_warnings
def scatter(op: str, out: Array, values: Array, *indices: Array) -> None:
    if op == "add":
        np.add.at(out, as_key(out, indices), values)
    else:
        out[as_key(out, indices)] = values


@_without_warnings
def softmax_loss(losses: Array, grads: Array, logits: Array, labels: Array) -> None:
    classes = logits.shape[1]
    if np.count_nonzero(outside := (labels < 0) | (labels >= classes)):
        raise IndexError(f"label {labels[outside][0]} is out of range for {classes} classes")
    if logits.size == 0:
        return
    chosen = np.arange(len(labels), like=labels), labels
    shifted = logits - logits.max(1, keepdims=True)
    weights = np.exp(shifted)
    totals = weights.sum(1)
    losses[...] = np.log(totals) - shifted[chosen]
    grads[...] = weights / totals[:, None]
    grads[chosen] -= 1


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


def random(out: Array, key: Array) -> None:
    high, low = divmod(key.item() % 2**64, 2**32)
    bits = _mix(_mix(np.arange(out.size, dtype=np.uint32, like=out) + low) ^ high) >> 8
    out[...] = bits.reshape(out.shape) / 2**24
