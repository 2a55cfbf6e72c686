"""PyTorch's type promotion, where it differs from needle's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import needle as ndl
from needle.torch.dtypes import KINDS, float32
from needle.torch.settings import defaults

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor


def floats(x: Any) -> Any:
    """The operand of an op whose result is floating point. needle's ops would choose float32."""
    if defaults.dtype is float32 or not isinstance(x, ndl.Tensor) or x.dtype.kind == "f":
        return x
    return x.to(defaults.dtype)


def _wrapped(number: Any, beside: ndl.Tensor) -> Any:
    dtype = beside._array.dtype
    if dtype.kind in "iu" and dtype.itemsize < 8 and isinstance(number, int | np.integer):
        return np.int64(number).astype(dtype).item()
    return number


def narrowed(a: Any, b: Any) -> tuple[Any, Any]:
    """PyTorch's type promotion: a scalar or a 0-d tensor does not widen the other operand's dtype.

    An integer that is too large for that dtype wraps around.
    """
    if not isinstance(a, ndl.Tensor):
        return narrowed(b, a)[::-1] if isinstance(b, ndl.Tensor) else (a, b)
    if not isinstance(b, ndl.Tensor):
        return (floats(a), b) if isinstance(b, float) else (a, _wrapped(b, a))
    is_one_scalar = (a._array.ndim > 0) != (b._array.ndim > 0)
    if is_one_scalar and KINDS[a.dtype.kind] == KINDS[b.dtype.kind]:
        return (a, b.to(a.dtype)) if a.ndim else (a.to(b.dtype), b)
    return a, b


def narrowed_if_floats(a: Tensor, b: Any) -> tuple[Any, Any]:
    """For a true division, which turns integers into floats first."""
    return narrowed(a, b) if a.dtype.kind == "f" or isinstance(b, float) else (floats(a), b)


def narrowed_together(*tensors: Any) -> Sequence[Any]:
    """`narrowed`, for any number of tensors."""
    if len({x._array.dtype for x in tensors}) == 1:
        return tensors
    with_axes = [x for x in tensors if x.ndim]
    widest = max(with_axes or tensors, key=lambda x: (x.dtype.kind == "f", x.dtype.itemsize))
    return [narrowed(widest, x)[1] for x in tensors]
