"""The kernel protocol: all that a backend must provide.

numpy holds the memory and a backend does the arithmetic. Every kernel writes into the `out` that
it is given and accepts any strides. An output may be one of the inputs, but not overlap it partly.
"""

from typing import Any, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

KERNELS = ("empty", "map", "reduce", "matmul", "gather", "scatter", "softmax_loss", "random")


class Backend(Protocol):
    def empty(self, shape: Shape, dtype: DType, /) -> Array:
        """Allocate a C-contiguous array."""

    def map(self, op: str, out: Array, /, *inputs: Array | float) -> None:
        """out = op(*inputs), elementwise. The inputs broadcast, and may have any dtypes.

        The arithmetic runs in out's dtype if that is a float, and otherwise in the widest float
        among the input arrays, or in float64 for a Python float, or in int64.
        """

    def reduce(self, op: str, out: Array, a: Array, /) -> None:
        """Take the sum, max, min or argmax over the axes where out has length 1.

        `a` is float32, float64 or int64. argmax counts in row-major order over those axes.
        """

    def matmul(self, out: Array, a: Array, b: Array, /) -> None:
        """(..., m, n) = (..., m, k) @ (..., k, n), in one dtype and with equal leading axes.

        A float `a` may spread m and k over several axes each, as a convolution's windows do.
        The rows of `out` are contiguous.
        """

    def gather(self, out: Array, a: Array, /, *indices: Array) -> None:
        """out = a[indices], for int64 vectors of one length. Raise IndexError if out of range."""

    def scatter(self, op: str, out: Array, values: Array, /, *indices: Array) -> None:
        """out[indices] = values if op is "copy", or += if it is "add", one row after another."""

    def softmax_loss(self, losses: Array, slopes: Array, logits: Array, labels: Array, /) -> None:
        """Write each row's cross-entropy, and its gradient: softmax(logits) - one_hot(labels)."""

    def random(self, out: Array, key: Array, /) -> None:
        """Fill with multiples of 2^-24 in [0, 1) that depend on position and the int64 key."""
