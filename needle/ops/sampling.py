"""Random choices: of an order, of categories, and of yes or no."""

import operator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Operand, Tensor, as_tensor
from needle.backend import HostArray, Shape, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import as_dtype, float64, int64
from needle.ops.on_host import OnHost
from needle.ops.random import Sample, Stream, check_holds, current_stream
from needle.ops.sorting import top_indices


def _permutation(stream: Stream, size: Shape) -> HostArray:
    return stream.permutation(size[0])


def randperm(
    n: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The integers from 0 to n - 1, in a random order."""
    if n < 0:
        raise ValueError(f"randperm: n cannot be negative, and is {n}")
    check_holds("randperm", dtype := as_dtype(dtype or int64), 0, n)
    draw = partial(_permutation, current_stream())
    op = Sample(draw, (operator.index(n),), dtype, devices.device(device))
    return op().requires_grad_(requires_grad)


def _categories(stream: Stream, count: int, replacement: bool, weights: HostArray) -> HostArray:
    rows = np.atleast_2d(weights).astype(float64)
    if (bad := rows[~np.isfinite(rows) | (rows < 0)]).size:
        raise ValueError(f"multinomial: a weight must be finite and not negative, but is {bad[0]}")
    fewest = 1 if replacement else count
    if (np.count_nonzero(rows, axis=1) < fewest).any():
        raise ValueError(f"multinomial: each row needs at least {fewest} of its weights above 0")
    if replacement and count > 1:
        drawn = np.empty((len(rows), count), int64)
        for i, row in enumerate(rows):
            totals = np.cumsum(row / row.max())
            drawn[i] = np.searchsorted(totals / totals[-1], stream.random_sample(count), "right")
    else:
        # With Gumbel noise added, the log-weights rank as draws without replacement would.
        with np.errstate(divide="ignore"):
            drawn = top_indices(count, 1, True, np.log(rows) + stream.gumbel(size=rows.shape))
    return drawn.reshape(*weights.shape[:-1], count)


def multinomial(a: Operand, num_samples: int, replacement: bool = False) -> Tensor:
    """Draw indices in proportion to the weights in a vector, or in each row of a matrix."""
    a = as_tensor(a)
    if a.ndim not in (1, 2):
        raise ValueError(f"multinomial: needs a vector or a matrix, not the shape {a.shape}")
    if num_samples < 1:
        raise ValueError(f"multinomial: cannot draw {num_samples} samples")
    return OnHost(_categories, current_stream(), operator.index(num_samples), replacement)(a)


def _coin_flips(stream: Stream, chances: HostArray) -> HostArray:
    if (bad := chances[~((chances >= 0) & (chances <= 1))]).size:
        raise ValueError(f"bernoulli: a probability must be from 0 to 1, but is {bad[0]}")
    return np.asarray(stream.random_sample(chances.shape) < chances, chances.dtype)


def bernoulli(a: Operand) -> Tensor:
    """For each element, 1 with that probability and else 0, in the dtype of `a`."""
    return OnHost(_coin_flips, current_stream())(a)
