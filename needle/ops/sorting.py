"""Sorting along one axis. NaN counts as the largest value."""

import operator

import numpy as np

from needle.autograd import Operand, Tensor, as_tensor
from needle.autograd.primitives import OnHost
from needle.backend import HostArray
from needle.backend.shapes import as_axis
from needle.ops.indexing import gather
from needle.ops.reductions import ValuesAndIndices


def _order(axis: int, descending: bool, a: HostArray) -> HostArray:
    if not descending:
        return np.argsort(a, axis, stable=True)
    # Reversing both before and after leaves equal values in their first order.
    return a.shape[axis] - 1 - np.flip(np.argsort(np.flip(a, axis), axis, stable=True), axis)


def argsort(a: Operand, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """The indices that sort `a`. Equal values keep their order, whatever `stable` says."""
    a = as_tensor(a)
    return OnHost(_order, as_axis("argsort", dim, a.ndim), descending)(a)


def sort(
    a: Operand, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> ValuesAndIndices:
    """The sorted values, and their `argsort`."""
    a = as_tensor(a)
    indices = OnHost(_order, as_axis("sort", dim, a.ndim), descending)(a)
    return ValuesAndIndices(gather(a, dim, indices), indices)


def top_indices(k: int, axis: int, largest: bool, a: HostArray) -> HostArray:
    """Select in linear time, and sort only what was selected."""
    start = a.shape[axis] - k if largest else 0
    if k == 0:
        return np.take(a, [], axis).astype(np.int64)
    parted = np.argpartition(a, start if largest else k - 1, axis)
    chosen = np.sort(parted.take(range(start, start + k), axis), axis)
    order = _order(axis, largest, np.take_along_axis(a, chosen, axis))
    return np.take_along_axis(chosen, order, axis)


def topk(
    a: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` largest values, or smallest, and their indices: in order, whatever `sorted` says.

    Of values that tie for the last place, any may be chosen.

    >>> [x.tolist() for x in topk([3, 9, 1, 4], 2)]
    [[9, 4], [1, 3]]
    """
    a = as_tensor(a)
    axis = as_axis("topk", dim, a.ndim)
    if not 0 <= k <= a.shape[axis]:
        raise ValueError(f"topk: cannot take {k} values from an axis of size {a.shape[axis]}")
    indices = OnHost(top_indices, operator.index(k), axis, largest)(a)
    return ValuesAndIndices(gather(a, axis, indices), indices)
