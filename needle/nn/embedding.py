"""Looking up a vector for each index."""

import numpy as np
from numpy.typing import DTypeLike

from needle import ops
from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensors
from needle.autograd.creation import copy_of
from needle.autograd.modes import no_grad
from needle.backend import Array, Arrays, Device
from needle.backend.devices import DeviceLike
from needle.nn.module import Layer, as_parameter
from needle.ops.indexing import GatherGradients
from needle.ops.random import randn
from needle.utils.arguments import Fixed


def _padding_row(padding_idx: int, rows: int) -> int:
    if padding_idx not in range(-rows, rows):
        raise ValueError(f"Embedding: padding_idx={padding_idx} is not one of the {rows} rows")
    return padding_idx % rows


class EmbeddingLookup(KernelOp):
    """table[indices], for indices of any shape. The row `padding` gets no gradient."""

    def __init__(self, padding: int | None) -> None:
        self.padding = padding

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        table, indices = arrays
        out = device.empty((*indices.shape, table.shape[1]), table.dtype)
        rows = out.reshape(indices.size, table.shape[1])
        device.gather(rows, table, indices.reshape(indices.size))
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        table, indices = node.inputs
        vector = indices.flatten()
        rows = grad.reshape(len(vector), table.shape[1])
        if self.padding is not None:
            rows = ops.where(vector[:, None] == self.padding, 0, rows)
        return GatherGradients(table.shape, 0, [vector], rows).deferred(), None


def embedding(input: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """Look up weight[i] for each index i >= 0. The row `padding_idx` gets no gradient."""
    indices, table = as_tensors(input, weight)
    if table.ndim != 2:
        raise ValueError(f"Embedding: the weight must be a matrix, not of shape {table.shape}")
    if indices.dtype.kind not in "iu":
        raise TypeError(f"Embedding: indices must be integers, not {indices.dtype}")
    padding = None if padding_idx is None else _padding_row(padding_idx, len(table))
    try:  # Unsigned indices do not count from the end. They are a copy, so the caller's may change.
        return EmbeddingLookup(padding)(table, copy_of(indices, dtype=np.uint64))
    except IndexError as error:
        raise IndexError(f"Embedding: {error}") from None


class Embedding(Layer):
    """A table of learned vectors: indices of shape (...) give (..., embedding_dim).

    The weight is (num_embeddings, embedding_dim), and starts standard normal. The row `padding_idx`
    starts as zeros, and gets no gradient.
    """

    max_norm, scale_grad_by_freq, sparse = Fixed(None), Fixed(False), Fixed(False)

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = as_parameter(randn(num_embeddings, embedding_dim, device=device, dtype=dtype))
        self.padding_idx = padding_idx
        if padding_idx is not None:
            self.padding_idx = _padding_row(padding_idx, len(self.weight))
            with no_grad():
                self.weight[self.padding_idx] = 0

    def forward(self, indices: Operand) -> Tensor:
        return embedding(indices, self.weight, self.padding_idx)
