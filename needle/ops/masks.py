"""Ops that keep a part of a tensor and fill the rest: by a mask, a triangle or a diagonal."""

import numpy as np

from needle.autograd import Operand, Tensor, as_tensor
from needle.autograd.slices import Unslice
from needle.backend.dtypes import SCALARS, bool_
from needle.ops.choices import where


def as_filling(op: str, values: Operand, a: Tensor) -> Tensor:
    """Values to put into `a`, in its dtype. As in PyTorch, only a number may lose its fraction."""
    if issubclass(type(values), SCALARS):  # and no proxy for one
        try:
            values = a.dtype.type(values)
        except (OverflowError, ValueError):
            raise ValueError(f"{op}: a tensor of {a.dtype} cannot hold {values!s}") from None
    filling = as_tensor(values, beside=a)
    if not np.can_cast(filling.dtype, a.dtype, "same_kind"):
        raise TypeError(f"{op}: a tensor of {a.dtype} cannot hold values of {filling.dtype}")
    return filling.to(a.dtype)


def masked_fill(a: Operand, mask: Operand, value: Operand) -> Tensor:
    """`a`, with `value` wherever the mask is True. The shapes broadcast."""
    a = as_tensor(a)
    mask = as_tensor(mask, beside=a)
    if mask.dtype != bool_:
        raise TypeError(f"masked_fill: the mask must hold bools, not {mask.dtype}")
    return where(mask, as_filling("masked_fill", value, a), a)


def _diagonals(op: str, a: Tensor) -> Tensor:
    """For each element of a matrix, which diagonal it is on: its column less its row."""
    if a.ndim < 2:
        raise ValueError(f"{op}: needs a matrix or a batch of them, not the shape {a.shape}")
    rows, columns = (as_tensor(np.arange(n, dtype=np.int32), beside=a) for n in a.shape[-2:])
    return columns - rows[:, None]


def tril(a: Operand, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros above a diagonal. 0 is the main one, and 1 the next above it."""
    a = as_tensor(a)
    return masked_fill(a, _diagonals("tril", a) > diagonal, 0)


def triu(a: Operand, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros below a diagonal. 0 is the main one, and 1 the next above it."""
    a = as_tensor(a)
    return masked_fill(a, _diagonals("triu", a) < diagonal, 0)


def _flat_diagonal(rows: int, columns: int, diagonal: int) -> slice:
    """Where a diagonal lies in a flattened matrix."""
    row, column = max(-diagonal, 0), max(diagonal, 0)
    start, length = row * columns + column, max(min(rows - row, columns - column), 0)
    return slice(start, start + length * (columns + 1), columns + 1)


def diag(a: Operand, diagonal: int = 0) -> Tensor:
    """A matrix's diagonal as a vector, or a vector as the diagonal of a square of zeros."""
    a = as_tensor(a)
    if a.ndim == 2:
        return a.flatten()[_flat_diagonal(len(a), a.shape[1], diagonal)].clone()
    if a.ndim != 1:
        raise ValueError(f"diag: needs a vector or a matrix, not the shape {a.shape}")
    n = len(a) + abs(diagonal)
    return Unslice((n * n,), [(_flat_diagonal(n, n, diagonal),)])(a).reshape(n, n)
