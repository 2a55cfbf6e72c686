"""Batches of sequences of different lengths, padded or packed."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from needle.backend import HostArray
from needle.torch.absent import explain_missing_names
from needle.torch.functions import cat
from needle.torch.tensors import Tensor, tensor

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence"
]  # fmt: skip
explain_missing_names(__name__)


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Fields):
    """The first time step of every sequence, then the second of those that have one, and so on.

    `batch_sizes` counts the sequences at each time step. They are in order of length, longest
    first, and `sorted_indices` has their places in the batch, unless that was in this order.
    """

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *targets: Any, **options: Any) -> Self:
        data = self.data.to(*targets, **options)
        indices = (None if x is None else x.to(data.device) for x in self[2:])
        return type(self)(data, self.batch_sizes, *indices)


def positions(packed: PackedSequence) -> tuple[HostArray, HostArray, HostArray]:
    """For each row of the data, its time step and its sequence's rank. Then each rank's length."""
    sizes = np.array(packed.batch_sizes.tolist())
    if not len(sizes) or (np.diff(sizes) > 0).any() or sizes.sum() != len(packed.data):
        raise ValueError(
            f"PackedSequence: batch_sizes must never rise, and must add up to {len(packed.data)}"
        )
    is_filled = np.arange(sizes[0]) < sizes[:, None]
    times, ranks = np.nonzero(is_filled)
    return times, ranks, is_filled.sum(0)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack (length, ...) tensors as (longest, n, ...), or as (n, longest, ...)."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side is 'left' or 'right', not {padding_side!r}")
    if not (given := list(sequences)):
        raise ValueError("pad_sequence: needs at least one sequence")
    lengths, first = list(map(len, given)), given[0]
    shape = max(lengths), *first.shape[1:]
    filling, parts = first.new_full(shape, padding_value), []
    for x, length in zip(given, lengths, strict=True):
        parts += [x, filling[length:]] if padding_side == "right" else [filling[length:], x]
    batch = cat(parts).to(first.dtype).contiguous().reshape(len(given), *shape)
    return batch if batch_first else batch.transpose(0, 1).contiguous()


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Pack a (longest, n, ...) batch, or an (n, longest, ...) one."""
    x = input.transpose(0, 1) if batch_first else input
    counts = np.array(
        lengths.tolist() if isinstance(lengths, Tensor) else [*map(int, lengths)], int
    )
    if counts.shape != x.shape[1:2] or not 0 < counts.min() <= counts.max() <= len(x):
        raise ValueError(
            f"pack_padded_sequence: the input {input.shape} needs a length from 1 to {len(x)} for "
            f"each sequence, not {counts}"
        )
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise ValueError(
            "pack_padded_sequence: the lengths are not in falling order; pass enforce_sorted=False"
        )
    order = np.argsort(-counts, kind="stable")
    is_filled = np.arange(counts.max())[:, None] < counts[order]
    times, ranks = np.nonzero(is_filled)
    data, batch_sizes = x[times, order[ranks]], tensor(is_filled.sum(1), device="cpu")
    return PackedSequence(
        data, batch_sizes, None if enforce_sorted else tensor(order, device=x.device)
    )


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of (length, ...) tensors."""
    padded = pad_sequence(sequences, batch_first=True)
    return pack_padded_sequence(padded, list(map(len, sequences)), True, enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`: return the padded batch and the lengths."""
    data, (times, ranks, lengths) = sequence.data, positions(sequence)
    longest, is_sorted = int(lengths[0]), sequence.sorted_indices is None
    if total_length is not None and total_length < longest:
        raise ValueError(
            f"pad_packed_sequence: total_length={total_length} is below the length {longest}"
        )
    if sequence.sorted_indices is not None:
        order = np.array(sequence.sorted_indices.tolist())
        ranks, lengths = order[ranks], lengths[np.argsort(order)]
    padded = data.new_full((total_length or longest, len(lengths), *data.shape[1:]), padding_value)
    padded[times, ranks] = data
    if batch_first:  # PyTorch leaves this a view, unless it has to reorder the batch
        padded = padded.transpose(0, 1) if is_sorted else padded.transpose(0, 1).contiguous()
    return padded, tensor(lengths, device="cpu")
