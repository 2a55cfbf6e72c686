"""Reading and writing along one axis, at an index for each element."""

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.backend import Array, Arrays, Device, HostArray, Shape
from needle.backend.dtypes import int64
from needle.backend.shapes import as_axis
from needle.ops.choices import where
from needle.ops.factories import arange, zeros_like
from needle.ops.indexing import Gather, ScatterAdd
from needle.ops.masks import as_filling
from needle.ops.on_host import OnHost


def _flat_positions(op: str, shape: Shape, axis: int, index: HostArray) -> HostArray:
    if (bad := index[(index < 0) | (index >= shape[axis])]).size:
        raise IndexError(f"{op}: index {bad[0]} is out of range for an axis of size {shape[axis]}")
    coordinates: list[HostArray] = list(np.indices(index.shape, sparse=True))
    coordinates[axis] = index.astype(int64, copy=False)
    return np.ravel_multi_index(coordinates, shape).ravel()


def _positions(op: str, a: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where each element of `index` points to, in the flattened `a`."""
    axis = as_axis(op, dim, a.ndim)
    if index.dtype.kind not in "iu":
        raise TypeError(f"{op}: the index must hold integers, not {index.dtype}")
    if index.ndim != a.ndim or any(index.shape[i] > n for i, n in enumerate(a.shape) if i != axis):
        raise ValueError(
            f"{op}: an index of shape {index.shape} does not fit the shape {a.shape}: it needs as "
            f"many axes, and only axis {axis} may be longer"
        )
    return OnHost(_flat_positions, op, a.shape, axis)(index)


def gather(a: Operand, dim: int, index: Operand) -> Tensor:
    """Pick along one axis: for dim=1, out[i, j] = a[i, index[i, j]]. No index may be negative.

    >>> gather([[1, 2], [3, 4]], 1, [[1], [0]]).tolist()
    [[2], [3]]
    """
    a = as_tensor(a)
    index = as_tensor(index, beside=a)
    return Gather()(a.flatten(), _positions("gather", a, dim, index)).reshape(index.shape)


class Overwrite(KernelOp):
    """A copy of a vector, with values written at positions, one after another."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, values, positions = arrays
        out = device.copy(a)
        device.scatter("copy", out, values, positions)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, values, positions), (for_a, for_values, _) = node.inputs, needed(node)
        da = dvalues = None
        if for_a:
            da = self(grad, zeros_like(values), positions)
        if for_values:
            turns = arange(len(positions), device=a.device)
            last_turns = self(zeros_like(a, dtype=int64), turns, positions)
            stays = Gather()(last_turns, positions) == turns
            dvalues = where(stays, Gather()(grad, positions), 0)
        return da, dvalues, None


def values_and_positions(
    op: str, a: Tensor, dim: int, index: Operand, src: Operand
) -> tuple[Tensor, Tensor]:
    index, src = as_tensor(index, beside=a), as_filling(op, src, a)
    positions = _positions(op, a, dim, index)
    if src.ndim == 0:
        return src.broadcast_to(positions.shape), positions
    if src.ndim != index.ndim or any(n < m for n, m in zip(src.shape, index.shape, strict=True)):
        raise ValueError(f"{op}: the values, {src.shape}, do not cover the index, {index.shape}")
    return src[tuple(map(slice, index.shape))].flatten(), positions


def scatter(
    a: Operand,
    dim: int,
    index: Operand,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
) -> Tensor:
    """A copy of `a` in which, for dim=1, out[i, index[i, j]] = src[i, j], or one `value` for all.

    If an index is repeated, the last value stays, and it alone gets a gradient.
    """
    a, source = as_tensor(a), src if value is None else value
    if source is None or not (src is None or value is None):
        raise TypeError("scatter: give either src or value")
    values, positions = values_and_positions("scatter", a, dim, index, source)
    return Overwrite()(a.flatten(), values, positions).reshape(a.shape)


def scatter_add(a: Operand, dim: int, index: Operand, src: Operand) -> Tensor:
    """A copy of `a` in which, for dim=1, each src[i, j] is added to out[i, index[i, j]]."""
    a = as_tensor(a)
    values, positions = values_and_positions("scatter_add", a, dim, index, src)
    return a + ScatterAdd((a.numel(),))(values, positions).reshape(a.shape)
