"""All that a backend must provide: eight kernels, which do the arithmetic, and a storage.

Every kernel writes into the `out` that it is given and accepts any strides. An output may be one of
the inputs, but not overlap it partly.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

# A device's array need not be numpy's, but describes and views itself as numpy's does: `shape`,
# `strides`, `dtype`, `ndim`, `size`, `len`, `flags.c_contiguous`, slices, `view`, `reshape`,
# `transpose` and `swapaxes`. Its values are reached through the kernels and the storage alone.
Array: TypeAlias = np.ndarray[Any, Any]
Arrays: TypeAlias = Sequence[Array]
HostArray: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Kernel: TypeAlias = Callable[..., Any]

KERNELS = ("empty", "map", "reduce", "matmul", "gather", "scatter", "softmax_loss", "random")


class Kernels(Protocol):
    def empty(self, shape: Shape, dtype: DType, /) -> Array:
        """Allocate a C-contiguous array."""

    def map(self, op: str, out: Array, /, *inputs: Array | float) -> None:
        """out = op(*inputs), elementwise. The inputs broadcast, and may have any dtypes.

        The arithmetic runs in out's dtype if that is a float, and otherwise in the widest float
        among the input arrays, or in float64 for a Python float, or in int64. A uint64 that
        int64 cannot hold raises ValueError, unless the result is right modulo 2^64.
        """

    def reduce(self, op: str, out: Array, a: Array, /) -> None:
        """Take the sum, max, min, argmax or norm over the axes where out has length 1.

        Integers and bools are reduced as int64, and raise ValueError if they do not fit. argmax
        counts in row-major order over those axes. norm is the Euclidean norm of floats, and
        overflows or underflows only if its result does.

        cumsum and cumprod keep every partial result, along the last axis of floats, and compute in
        float64. Their `out` has the shape and the dtype of `a`.
        """

    def matmul(self, out: Array, a: Array, b: Array, bfloat16: bool = False, /) -> None:
        """(..., m, n) = (..., m, k) @ (..., k, n), in one dtype and with equal leading axes.

        A float `a` may spread m and k over several axes each, as a convolution's windows do.
        The rows of `out` are contiguous. With `bfloat16`, float32 operands are first rounded to
        that, unless the backend would gain nothing by it.
        """

    def gather(self, out: Array, a: Array, /, *indices: Array) -> None:
        """out = a[indices], for vectors of one length. Raise IndexError if out of range.

        Indices in the shape of `out` choose single values: out[i, j] = a[indices[0][i, j], j].
        They are int64 or uint64, and only a vector of int64 may count from the end.
        """

    def scatter(self, op: str, out: Array, values: Array, /, *indices: Array) -> None:
        """The reverse of gather: out[indices] = values if op is "copy", or += if it is "add".

        Where an index repeats, the last copy wins, and a sum is taken in the same order every time.
        """

    def softmax_loss(self, losses: Array, grads: Array, logits: Array, labels: Array, /) -> None:
        """Write each row's cross-entropy, and its gradient: softmax(logits) - one_hot(labels)."""

    def random(self, out: Array, key: Array, /) -> None:
        """Fill with multiples of 2^-24 in [0, 1) that depend on position and the int64 key."""


class Storage(Protocol):
    """The memory that a backend's arrays live in. Strides and offsets are in bytes."""

    def upload(self, out: Array, values: HostArray, /) -> None:
        """Fill a contiguous array from numpy's, of the same shape and dtype."""

    def download(self, a: Array, /) -> HostArray:
        """The values, in a numpy array that is only to be read."""

    def broadcast(self, a: Array, shape: Shape, /) -> Array:
        """A view that repeats `a` to fill a shape that it is known to broadcast to."""

    def view(self, a: Array, shape: Shape, strides: Shape, offset: int = 0, /) -> Array:
        """Any view of the memory at `a`. Its own views descend from it, and it from `a`."""

    def parent(self, a: Array, /) -> Array | None:
        """An array that `a` is a view of, or None if it owns its memory."""

    def address(self, a: Array, /) -> int:
        """Where the first element lies."""

    def may_overlap(self, a: Array, b: Array, /) -> bool:
        """False if the two certainly share no memory."""

    def is_writable(self, a: Array, /) -> bool:
        """False for a broadcast, and for read-only memory."""
