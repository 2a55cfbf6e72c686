"""How a sampler's keys become a batch, in this process or in a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

import needle as ndl
from needle.data.datasets import collate_with
from needle.torch.tensors import adopt, as_tensor, tensor
from needle.torch.utils.data.dataset import Subset, is_vectorized


def default_collate(batch: Sequence[Any]) -> Any:
    """Unlike needle's, it keeps graphs, makes float64 of Python floats, and lists of tuples."""
    return collate_with(batch, _stack, list)


def _stack(items: Sequence[Any]) -> Any:
    first = items[0]
    if isinstance(first, ndl.Tensor):
        return adopt(ndl.stack(items))
    if isinstance(first, float):
        return tensor(items, dtype=ndl.float64)
    if isinstance(first, str | bytes):
        return items
    return adopt(ndl.data.default_collate(items))


def default_convert(data: Any) -> Any:
    """An item that is not batched, with tensors for numpy's values, and lists for tuples."""
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind not in "OSU":
        return as_tensor(data)
    if isinstance(data, Mapping):
        return {key: default_convert(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return getattr(data, "_make", list)(map(default_convert, data))
    return data


def _items(dataset: Any, keys: list[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(keys)
    if getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        return _items(dataset.dataset, [dataset.indices[key] for key in keys])
    return [dataset[key] for key in keys]


@dataclass
class Fetcher:
    """Makes a batch from a list of keys, or with `batch_size=None` from one key."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool

    def is_vectorized(self) -> bool:
        return (
            self.collate_fn is default_collate and self.is_batched and is_vectorized(self.dataset)
        )

    def restart(self) -> None:
        """Begin an epoch."""

    def __call__(self, keys: Any) -> Any:
        if not self.is_batched:
            return self.collate_fn(self.dataset[keys])
        keys = keys.tolist() if isinstance(keys, np.ndarray) else list(keys)
        if self.is_vectorized():
            return self.dataset._batch(keys)
        return self.collate_fn(_items(self.dataset, keys))


class Exhausted(StopIteration):
    """A copy of an IterableDataset has no more batches in this epoch."""


@dataclass
class IterableFetcher(Fetcher):
    """Makes the next batch of an IterableDataset, which has no keys."""

    batch_size: int
    drop_last: bool

    def restart(self) -> None:
        self._items = iter(self.dataset)

    def __call__(self, keys: Any) -> Any:
        items = list(islice(self._items, self.batch_size))
        if len(items) < self.batch_size:
            self._items = iter(())  # an iterator may start again after it has ended
            if self.drop_last or not items:
                raise Exhausted
        return self.collate_fn(items if self.is_batched else items[0])
