"""The DataLoader."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from needle.data.datasets import batch, collate
from needle.utils.arguments import explains_arguments, with_settings


def count_batches(items: int, batch_size: int, drop_last: bool) -> int:
    full_batches, remainder = divmod(items, batch_size)
    return full_batches + (remainder > 0 and not drop_last)


def in_batches(keys: Iterable[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    keys = iter(keys)
    while chunk := list(islice(keys, batch_size)):
        if len(chunk) == batch_size or not drop_last:
            yield chunk


@explains_arguments
class DataLoader:
    """Iterates over a dataset in minibatches of tensors. Each iteration over it is one epoch.

    With `shuffle`, each epoch has a new order, from `np.random`. `drop_last` skips a final batch
    that is smaller than `batch_size`. To choose the order yourself, give a `sampler`, which is an
    iterable of indices, or a `batch_sampler`, which yields a list of them for each batch. Either is
    iterated anew each epoch, and may be endless.

    `collate_fn` makes a batch from a list of items, and defaults to `default_collate`.
    `num_workers` and `pin_memory` are accepted for compatibility with PyTorch, and have no effect.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(
                f"DataLoader: batch_size must be an integer from 1 up, not {batch_size}"
            )
        if isinstance(sampler, int):
            raise TypeError(f"DataLoader: a sampler yields indices, and {sampler} does not")
        if sampler is not None and shuffle:
            raise ValueError("DataLoader: a sampler sets the order, so leave shuffle out")
        if batch_sampler is not None and (
            batch_size != 1 or shuffle or drop_last or sampler is not None
        ):
            raise ValueError(
                "DataLoader: a batch_sampler chooses the batches, so leave batch_size, shuffle, "
                "sampler and drop_last out"
            )
        self.dataset, self.batch_size = dataset, batch_size
        self.shuffle, self.drop_last = shuffle, drop_last
        self.sampler, self.batch_sampler, self.collate_fn = sampler, batch_sampler, collate_fn

    def __repr__(self) -> str:
        shown = ("batch_size", "shuffle", "drop_last")
        return with_settings(self, {name: getattr(self, name) for name in shown})

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        count = len(self.dataset if self.sampler is None else self.sampler)
        return count_batches(count, self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self.batch_sampler is not None:
            return (self._load(keys) for keys in self.batch_sampler)
        if self.sampler is not None:
            batches = in_batches(iter(self.sampler), self.batch_size, self.drop_last)
            return (self._load(keys) for keys in batches)
        n, size = len(self.dataset), self.batch_size
        order = np.arange(n)
        if self.shuffle:
            np.random.shuffle(order)  # `permutation(n)` is the same, but int32 on Windows
        return (self._load(order[i * size : (i + 1) * size]) for i in range(len(self)))

    def _load(self, keys: Iterable[Any]) -> Any:
        if isinstance(keys, np.ndarray):
            if self.collate_fn is None and keys.dtype == np.int64 and keys.ndim == 1:
                return batch(self.dataset, keys)
            keys = keys.tolist()
        keys = list(keys)
        if self.collate_fn is None and all(isinstance(key, int | np.integer) for key in keys):
            return batch(self.dataset, np.array(keys, np.int64))
        return (self.collate_fn or collate)([self.dataset[key] for key in keys])
