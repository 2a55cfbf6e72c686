"""Batches of sequences of different lengths, padded or packed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import needle as ndl
from needle.autograd import KernelOp
from needle.backend import Array, Arrays, Device
from needle.torch.absent import explain_missing_names
from needle.torch.functions import cat
from needle.torch.tensors import Tensor, adopt, tensor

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

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")


def _conjugate(counts: Sequence[int]) -> list[int]:
    """The batch sizes for these falling lengths, or the lengths for these batch sizes."""
    result: list[int] = []
    for n in range(len(counts), 0, -1):
        result += [n] * (counts[n - 1] - len(result))
    return result


def sorted_lengths(packed: PackedSequence) -> list[int]:
    """The lengths of the sequences, longest first."""
    sizes, rows = packed.batch_sizes.tolist(), len(packed.data)
    if not sizes or sizes != sorted(sizes, reverse=True) or sum(sizes) != rows:
        raise ValueError(f"PackedSequence: batch_sizes must never rise, and must add up to {rows}")
    return _conjugate(sizes)


def _blocks(lengths: Sequence[int], padded: Array, packed: Array) -> Iterator[tuple[Array, Array]]:
    """For each run of time steps with one batch size, its values in both arrays."""
    time = row = 0
    for size in range(len(lengths), 0, -1):
        if (end := lengths[size - 1]) > time:
            block, rows = padded[time:end, :size], (end - time) * size
            yield block, packed[row : row + rows].reshape(block.shape)
            time, row = end, row + rows


class Pack(KernelOp):
    """From a (time, batch, ...) tensor with these falling lengths to a PackedSequence's data."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (padded,) = arrays
        packed = device.empty((sum(self.lengths), *padded.shape[2:]), padded.dtype)
        for source, target in _blocks(self.lengths, padded, packed):
            device.map("copy", target, source)
        return packed

    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> ndl.Tensor:
        return Unpack(self.lengths, len(node.inputs[0]), 0)(grad)


class Unpack(KernelOp):
    """The reverse of Pack, padded to `steps` time steps with `fill`."""

    def __init__(self, lengths: Sequence[int], steps: int, fill: float) -> None:
        self.lengths, self.steps, self.fill = lengths, steps, fill

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (packed,), shortest = arrays, self.lengths[-1]
        padded = device.empty((self.steps, len(self.lengths), *packed.shape[1:]), packed.dtype)
        if shortest < self.steps:
            device.map("copy", padded[shortest:], self.fill)
        for target, source in _blocks(self.lengths, padded, packed):
            device.map("copy", target, source)
        return padded

    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> ndl.Tensor:
        return Pack(self.lengths)(grad)


def _host_vector(values: Sequence[int]) -> Tensor:
    return adopt(ndl.from_numpy(np.array(values, np.int64)))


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
    counts = list(map(int, lengths.tolist() if isinstance(lengths, Tensor) else lengths))
    falling = sorted(counts, reverse=True)
    if not counts or x.shape[1:2] != (len(counts),) or not 0 < falling[-1] <= falling[0] <= len(x):
        raise ValueError(
            f"pack_padded_sequence: the input {input.shape} needs a length from 1 to {len(x)} for "
            f"each sequence, not {counts}"
        )
    order = None
    if not enforce_sorted:
        order = tensor(np.argsort(np.negative(counts), kind="stable"), device=x.device)
        x = x.index_select(1, order)
    elif counts != falling:
        raise ValueError(
            "pack_padded_sequence: the lengths are not in falling order; pass enforce_sorted=False"
        )
    return PackedSequence(Pack(falling)(x), _host_vector(_conjugate(falling)), order)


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
    lengths = sorted_lengths(sequence)
    if total_length is not None and total_length < lengths[0]:
        raise ValueError(
            f"pad_packed_sequence: total_length={total_length} is below the length {lengths[0]}"
        )
    fill = sequence.data.dtype.type(padding_value).item()
    padded = Unpack(lengths, total_length or lengths[0], fill)(sequence.data)
    if batch_first:
        padded = padded.transpose(0, 1)
    if (order := sequence.unsorted_indices) is not None:
        padded = padded.index_select(0 if batch_first else 1, order)
        lengths = [lengths[rank] for rank in order.tolist()]
    return padded, _host_vector(lengths)
