"""Datasets, and ways to split and join them."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np

import needle as ndl
from needle.data import datasets
from needle.torch.absent import explain_missing_names
from needle.torch.random import drawing_from

explain_missing_names(__name__)

T = TypeVar("T", covariant=True)


class Dataset(Generic[T]):
    """Define `__getitem__` and `__len__`."""

    def __add__(self, other: Any) -> ConcatDataset[T]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T]):
    """Define `__iter__`."""

    __iter__: Any


class TensorDataset(Dataset[tuple[Any, ...]], ndl.data.NDArrayDataset):
    """Item i is the tuple of row i of each tensor."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tensors
        self._check_lengths()

    @property
    def arrays(self) -> Any:
        return self.tensors

    def _can_batch(self) -> bool:
        return all(isinstance(x, ndl.Tensor) for x in self.tensors)

    def _batch(self, keys: list[Any]) -> Any:
        return list(self[ndl.from_numpy(np.array(keys, np.int64))])


class Subset(Dataset[T], ndl.data.Subset):
    """The items of `dataset` at `indices`, which are kept as they are given."""

    indices: Any

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def _can_batch(self) -> bool:
        return is_vectorized(self.dataset)

    def _batch(self, keys: list[Any]) -> Any:
        return self.dataset._batch([self.indices[key] for key in keys])


class ConcatDataset(Dataset[T]):
    """The items of several datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(x, IterableDataset) for x in self.datasets):
            raise ValueError("ConcatDataset takes one dataset or more, and no IterableDataset")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def _locate(self, index: int) -> tuple[int, int]:
        """Which dataset has this item, and its index there."""
        ends = self.cumulative_sizes
        if not -ends[-1] <= index < ends[-1]:
            raise IndexError(f"index {index} is out of range for {ends[-1]} items")
        index = index % ends[-1]
        part = bisect_right(ends, index)
        return part, index - ends[part - 1] if part else index

    def __getitem__(self, index: int) -> Any:
        part, key = self._locate(index)
        return self.datasets[part][key]

    def _can_batch(self) -> bool:
        return all(map(is_vectorized, self.datasets))

    def _batch(self, keys: list[Any]) -> Any:
        places, keys_of = defaultdict(list), defaultdict(list)
        for place, (part, key) in enumerate(map(self._locate, keys)):
            places[part].append(place)
            keys_of[part].append(key)
        batches = [self.datasets[part]._batch(its_keys) for part, its_keys in keys_of.items()]
        order = ndl.from_numpy(np.concatenate(list(places.values())).argsort())
        return [ndl.cat(field)[order] for field in zip(*batches, strict=True)]


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Any = None
) -> list[Subset[Any]]:
    parts = drawing_from(generator).call(ndl.data.random_split, dataset, lengths)
    return [Subset(dataset, part.indices.tolist()) for part in parts]


def is_vectorized(dataset: Any) -> bool:
    """needle's own datasets do not count, since they would collate by its rules."""
    if isinstance(dataset, IterableDataset) or hasattr(dataset, "__getitems__"):
        return False
    return isinstance(dataset, Dataset) and datasets.is_vectorized(dataset)
