"""The dtypes that a tensor may hold, and how they combine."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.backend.protocol import Array, DType, HostArray

float32, float64 = np.dtype(np.float32), np.dtype(np.float64)
int64, uint64, bool_ = np.dtype(np.int64), np.dtype(np.uint64), np.dtype(np.bool_)

SCALARS = (int, float, np.number, np.bool_)
# For hot paths: a failing isinstance costs as much as a small kernel.
SCALAR_TYPES = frozenset({int, float, bool, float32.type, float64.type, int64.type})


class DefaultFloat(threading.local):
    """The dtype of a float that nothing else decides, as in `mask * 0.1` and `zeros(3)`.

    A transform makes it float64 while it differentiates by float64 variables.
    """

    def __init__(self) -> None:
        self.dtype: DType = float32


default_float = DefaultFloat()


def as_dtype(dtype: DTypeLike) -> DType:
    return _supported(np.dtype(dtype))


@functools.cache
def _supported(dtype: DType) -> DType:
    dtype = dtype.newbyteorder("=")
    if dtype.kind not in "biu" and dtype not in (float32, float64):
        raise TypeError(f"a tensor holds float32, float64, integers or bools, not {dtype}")
    return np.dtype(dtype.name)


def as_host_array(data: Any) -> HostArray:
    """Return `data` as a numpy array that a tensor can hold, sharing its memory if it can."""
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a tensor has no mask: fill the masked array first")
    array = np.asarray(data)
    dtype = _supported(array.dtype)
    return array if array.dtype is dtype and array.flags.aligned else np.require(array, dtype, "A")


@functools.cache
def promote(*dtypes: DType) -> DType:
    """The widest float if there is one, whatever the integers beside it."""
    return np.result_type(*[d for d in dtypes if d.kind == "f"] or dtypes)


def promote_scalar(dtype: DType, scalar: float) -> DType:
    """The dtype of a tensor combined with a Python number, which never widens it."""
    if dtype.kind == "f" or isinstance(scalar, bool):
        return dtype
    if isinstance(scalar, float):
        return default_float.dtype
    if not -(2**63) <= scalar < 2**63:
        raise OverflowError(f"{scalar} does not fit in int64")
    fits = dtype != bool_ and np.iinfo(dtype).min <= scalar <= np.iinfo(dtype).max
    return dtype if fits else int64


def check_fit_in_int64(*arrays: Array) -> None:
    """Integer arithmetic runs in int64, which would take a large uint64 for negative."""
    for a in arrays:
        if a.dtype == np.uint64 and a.size and a.max() >= 2**63:
            raise ValueError(
                "a uint64 of 2^63 or more does not fit in int64, in which this op computes; "
                "convert the tensor with .double(), or use numpy"
            )


def floating(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else default_float.dtype


_FLOAT_ONLY = {
    "divide", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "softplus", "erf",
    "normal_cdf", "log1p", "expm1", "floor", "round", "log2", "log10", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "lgamma", "atan2", "logaddexp",
}  # fmt: skip


def result_dtype(op: str, operands: Sequence[Array | float]) -> DType:
    """The dtype of an elementwise op on arrays and numbers."""
    dtype = promote(*[x.dtype for x in operands if not isinstance(x, (int, float))])
    if op in _FLOAT_ONLY or dtype.kind == "f":
        return floating(dtype)
    for x in operands:
        if isinstance(x, (int, float)):
            dtype = promote_scalar(dtype, x)
    if dtype == bool_ and op in ("subtract", "negate"):
        raise TypeError(f"{op}: cannot {op} bools; use != or ~, or convert them first")
    return dtype
