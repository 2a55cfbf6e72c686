"""Datasets, and how their items become a batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Tensor
from needle.autograd.creation import tensor
from needle.backend import HostArray, devices
from needle.backend.dtypes import SCALARS
from needle.ops.factories import from_numpy
from needle.ops.indexing import Gather
from needle.ops.random import generator


class Dataset:
    """The base class of datasets. A subclass defines `__len__` and `__getitem__`.

    An item is a tensor, an array, a number or a string, or a tuple or dict of those. The built-in
    datasets load a whole batch with no loop over items, by `_batch(indices)` if `_can_batch()`.
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __repr__(self) -> str:
        sized = type(self).__len__ is not Dataset.__len__
        return f"<{type(self).__name__} of {len(self):,} items>" if sized else super().__repr__()


def _on_default_device(x: Tensor) -> Tensor:
    return x if x.device is devices.device() else x.to(devices.device())


def is_vectorized(dataset: Any) -> bool:
    """Not for a subclass with its own `__getitem__`, which may change each item."""
    owner = next((kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind)), object)
    return "_can_batch" in vars(owner) and dataset._can_batch()


def batch(dataset: Any, indices: HostArray) -> Any:
    if isinstance(dataset, Tensor):
        return Gather()(dataset.detach(), from_numpy(indices, dataset.device))
    if isinstance(dataset, np.ndarray):
        if dataset.dtype.kind in "biuf" and dataset.dtype.isnative and dataset.flags.aligned:
            return _on_default_device(Gather()(from_numpy(dataset), from_numpy(indices)))
        return collate(list(dataset[indices]))
    if is_vectorized(dataset):
        return dataset._batch(indices)
    return collate([dataset[i] for i in indices.tolist()])


def collate(items: Sequence[Any]) -> Any:
    """Stack a list of items into a batch, field by field if they are tuples or dicts."""
    return collate_with(items, _stack, tuple)


def collate_with(
    items: Sequence[Any], stack: Callable[[Sequence[Any]], Any], sequence: type
) -> Any:
    """`collate`, where `stack` joins the leaves, and a `sequence` holds the fields of a tuple."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: collate_with([item[key] for item in items], stack, sequence) for key in first}
    if isinstance(first, list | tuple):
        if len(lengths := set(map(len, items))) > 1:
            raise ValueError(f"the items of a batch differ in length: {sorted(lengths)}")
        fields = [collate_with(field, stack, sequence) for field in zip(*items, strict=True)]
        return getattr(first, "_make", sequence)(fields)  # a named tuple keeps its class
    return stack(items)


def _stack(items: Sequence[Any]) -> Any:
    first = items[0]
    if isinstance(first, Tensor):
        return ops.stack([x.detach() if getattr(x, "requires_grad", False) else x for x in items])
    if isinstance(first, np.ndarray):
        return _on_default_device(from_numpy(np.stack(items)))
    if isinstance(first, SCALARS):
        return tensor(items)
    if isinstance(first, str):
        return list(items)
    raise TypeError(f"cannot make a batch of {type(first).__name__} items")


class NDArrayDataset(Dataset):
    """A dataset of arrays or tensors of equal length. Item i is the tuple of their rows i."""

    def __init__(self, *arrays: Any) -> None:
        self.arrays = [a if isinstance(a, Tensor) else np.asarray(a) for a in arrays]
        for i, given in enumerate(arrays):
            if isinstance(given, list | tuple) and self.arrays[i].dtype.kind == "f":
                self.arrays[i] = tensor(given).numpy()
        self._check_lengths()

    def _check_lengths(self) -> None:
        if len(set(lengths := [len(a) for a in self.arrays])) != 1:
            raise ValueError(f"a dataset needs arrays of one length, not of the lengths {lengths}")

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(a[index] for a in self.arrays)

    def _can_batch(self) -> bool:
        return True

    def _batch(self, indices: HostArray) -> Any:
        return tuple(batch(a, indices) for a in self.arrays)


class Subset(Dataset):
    """A dataset with only the items of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Sequence[int] | HostArray) -> None:
        self.dataset, self.indices = dataset, np.asarray(indices, np.int64)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[self.indices[index].tolist()]

    def _can_batch(self) -> bool:
        return True

    def _batch(self, indices: HostArray) -> Any:
        return batch(self.dataset, self.indices[indices])


def random_split(dataset: Any, lengths: Sequence[float]) -> list[Subset]:
    """Split a dataset at random into disjoint subsets. `lengths` are counts, or fractions of 1."""
    n, sizes = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        sizes = [math.floor(n * fraction) for fraction in lengths]
        for i in range(n - sum(sizes)):
            sizes[i % len(sizes)] += 1
    if sum(sizes) != n or min(lengths) < 0:
        raise ValueError(f"random_split: cannot split {n} items into {list(lengths)}")
    parts = np.split(generator().permutation((n,)), list(accumulate(sizes[:-1])))
    return [Subset(dataset, part) for part in parts]
