"""Cutting a tensor into pieces, and putting pieces of it together."""

import math
from collections.abc import Sequence

from needle.autograd import Operand, Tensor, as_tensor
from needle.backend.shapes import Axes, Sizes, as_axis, as_shape
from needle.ops.indexing import split
from needle.ops.shapes import along, cat


def chunk(a: Operand, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut into at most `chunks` views of one size, but for a shorter last one."""
    a = as_tensor(a)
    if chunks < 1:
        raise ValueError(f"chunk: cannot cut into {chunks} chunks")
    n = a.shape[as_axis("chunk", dim, a.ndim)]
    return split(a, math.ceil(n / chunks) if n else [0] * chunks, dim)


def unbind(a: Operand, dim: int = 0) -> tuple[Tensor, ...]:
    """The views at each index of an axis, without that axis. It undoes `stack`."""
    a = as_tensor(a)
    axis = as_axis("unbind", dim, a.ndim)
    return tuple(a[along(axis, i)] for i in range(a.shape[axis]))


def repeat(a: Tensor, *repeats: Sizes) -> Tensor:
    """Copies of the whole, so many along each axis, as `np.tile`. Extra counts add leading axes."""
    counts = as_shape(*repeats)
    if len(counts) < a.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeat: {counts} is not a count for each axis of {a.shape}")
    sizes = (1,) * (len(counts) - a.ndim) + a.shape
    # Each axis gets a new one before it, to broadcast along. Those of length 1 need no place.
    spaced, copied = [], []
    for count, n in zip(counts, sizes, strict=True):
        if count != 1:
            spaced.append(1)
            copied.append(count)
        if n != 1:
            spaced.append(n)
            copied.append(n)
    copies = a.reshape(spaced).broadcast_to(copied).clone()
    return copies.reshape([count * n for count, n in zip(counts, sizes, strict=True)])


def roll(a: Operand, shifts: int | Sequence[int], dims: Axes = None) -> Tensor:
    """Shift along each of `dims`, or along the flattened tensor. What falls off comes round."""
    a = as_tensor(a)
    if dims is None:
        return roll(a.flatten(), shifts, 0).reshape(a.shape)
    shifts, dims = as_shape(shifts), as_shape(dims)
    if not shifts or len(shifts) != len(dims):
        raise ValueError(f"roll: needs one shift for each axis, not {shifts} for {dims}")
    for shift, dim in zip(shifts, dims, strict=True):
        axis = as_axis("roll", dim, a.ndim)
        cut = -shift % max(a.shape[axis], 1)
        a = cat([a[along(axis, slice(cut, None))], a[along(axis, slice(cut))]], axis)
    return a
