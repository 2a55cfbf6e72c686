"""Sorting along one axis. NaN counts as the largest value."""

import operator

import numpy as np

from needle.autograd import Operand, Tensor, as_tensor
from needle.autograd.primitives import OnHost
from needle.backend import HostArray
from needle.backend.shapes import as_axis
from needle.ops.indexing import GatherAlong
from needle.ops.reductions import ValuesAndIndices
from needle.ops.shapes import along

MAX_SIZE_TO_SORT = 4096  # for `topk`; selecting takes more calls


def _ranks(a: HostArray) -> HostArray | None:
    """Integers of 32 bits that are in the order of the values, if such are easy to find."""
    if a.dtype == np.float32:
        bits = np.where(a == a, a + np.float32(0), np.float32(np.nan)).view(np.int32)  # no -0, -NaN
        return bits ^ (bits >> 31 & 0x7FFFFFFF)
    is_wide = a.dtype.kind == "i" and a.itemsize >= 4  # numpy sorts narrow ones by radix
    return a if is_wide and a.size and a.min() >= -(2**31) and a.max() < 2**31 else None


def _order(axis: int, descending: bool, a: HostArray) -> HostArray:
    if a.shape[axis] < 2**32 and (ranks := _ranks(a)) is not None:
        # numpy vectorizes only its unstable sort. So this makes each key unique, by its position.
        keys = np.left_shift(~ranks if descending else ranks, 32, dtype=np.int64)
        keys |= np.arange(a.shape[axis]).reshape(-1, *[1] * (a.ndim - axis - 1))
        keys.sort(axis)
        keys &= 0xFFFFFFFF
        return keys
    if not descending:
        return np.argsort(a, axis, stable=True)
    # Reversing both before and after leaves equal values in their first order.
    return a.shape[axis] - 1 - np.flip(np.argsort(np.flip(a, axis), axis, stable=True), axis)


def argsort(a: Operand, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """The indices that sort `a` along an axis. The sort is always stable, and NaN is largest."""
    a = as_tensor(a)
    return OnHost(_order, as_axis("argsort", dim, a.ndim), descending)(a)


def _values_at(a: Tensor, axis: int, indices: Tensor) -> ValuesAndIndices:
    """The graph keeps its own indices, so the caller's may change."""
    values = GatherAlong(axis)(a, indices)
    return ValuesAndIndices(values, indices.clone() if values.requires_grad else indices)


def sort(
    a: Operand, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> ValuesAndIndices:
    """Sort along an axis, and return (values, indices). It is always stable, and NaN is largest."""
    a = as_tensor(a)
    axis = as_axis("sort", dim, a.ndim)
    return _values_at(a, axis, OnHost(_order, axis, descending)(a))


def top_indices(k: int, axis: int, largest: bool, a: HostArray) -> HostArray:
    """Select in linear time, and sort only what was selected."""
    if k == 1 and largest:
        return a.argmax(axis, keepdims=True)
    if k == 0 or a.size <= MAX_SIZE_TO_SORT:
        return _order(axis, largest, a)[along(axis, slice(k))]
    start = a.shape[axis] - k if largest else 0
    parted = np.argpartition(a, start if largest else k - 1, axis)
    chosen = np.sort(parted.take(range(start, start + k), axis), axis)
    order = _order(axis, largest, np.take_along_axis(a, chosen, axis))
    return np.take_along_axis(chosen, order, axis)


def topk(
    a: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """Return (values, indices) of the `k` largest values along an axis, or of the smallest.

    They are always in order, so `sorted` has no effect. If values tie for the last place, any of
    them may be chosen.

    >>> [x.tolist() for x in topk([3, 9, 1, 4], 2)]
    [[9, 4], [1, 3]]
    """
    a = as_tensor(a)
    axis = as_axis("topk", dim, a.ndim)
    if not 0 <= k <= a.shape[axis]:
        raise ValueError(f"topk: cannot take {k} values from an axis of size {a.shape[axis]}")
    return _values_at(a, axis, OnHost(top_indices, operator.index(k), axis, largest)(a))
