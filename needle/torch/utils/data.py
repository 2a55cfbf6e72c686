"""Datasets, samplers and the DataLoader."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from types import GenericAlias
from typing import Any

import numpy as np

import needle as ndl
from needle.torch.absent import explaining_absence, meaningful, namespace
from needle.torch.factories import randint, randperm
from needle.torch.random import default_generator, with_generator
from needle.torch.tensors import adopt, tensor
from needle.torch.utils.workers import Exhausted, Workers, get_worker_info

__all__ = [
    "DataLoader", "Dataset", "IterableDataset", "RandomSampler", "Sampler", "SequentialSampler",
    "Subset", "SubsetRandomSampler", "TensorDataset", "default_collate", "get_worker_info",
    "random_split",
]  # fmt: skip
__getattr__ = explaining_absence(__name__)


class Dataset:
    """Define `__getitem__` and `__len__`."""

    __class_getitem__: Any = classmethod(GenericAlias)


class IterableDataset(Dataset):
    """Define `__iter__`."""

    __iter__: Any


class TensorDataset(Dataset):
    def __init__(self, *tensors: Any) -> None:
        if len(lengths := {len(x) for x in tensors}) != 1:
            raise ValueError(f"a dataset needs tensors of one length, not of the lengths {lengths}")
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(x[index] for x in self.tensors)

    def _can_batch(self) -> bool:
        return all(isinstance(x, ndl.Tensor) for x in self.tensors)

    def _batch(self, keys: list[Any]) -> Any:
        return list(self[np.array(keys, np.int64)])


class Subset(Dataset):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def _can_batch(self) -> bool:
        return _is_vectorized(self.dataset)

    def _batch(self, keys: list[Any]) -> Any:
        return self.dataset._batch([self.indices[key] for key in keys])


def random_split(dataset: Any, lengths: Sequence[float], generator: Any = None) -> list[Subset]:
    parts = with_generator(ndl.data.random_split)(dataset, lengths, generator=generator)
    return [Subset(dataset, part.indices.tolist()) for part in parts]


def default_collate(batch: Sequence[Any]) -> Any:
    """Unlike needle's, it keeps graphs, makes float64 of Python floats, and lists of tuples."""
    first = batch[0]
    if isinstance(first, ndl.Tensor):
        return adopt(ndl.stack(batch))
    if isinstance(first, float):
        return tensor(batch, dtype=ndl.float64)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return {key: default_collate([item[key] for item in batch]) for key in first}
    if isinstance(first, list | tuple):
        fields = [default_collate(field) for field in zip(*batch, strict=True)]
        return getattr(first, "_make", list)(fields)
    return adopt(ndl.data.default_collate(batch))


def _is_vectorized(dataset: Any) -> bool:
    """Whether `dataset._batch(keys)` gives the collated items, with no loop over them.

    A subclass with its own `__getitem__` may change the items, so it must be asked for each.
    """
    if isinstance(dataset, IterableDataset) or hasattr(dataset, "__getitems__"):
        return False
    owner = next((kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind)), object)
    return "_can_batch" in vars(owner) and dataset._can_batch()


def _items(dataset: Any, keys: list[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(keys)
    if getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        return _items(dataset.dataset, [dataset.indices[key] for key in keys])
    return [dataset[key] for key in keys]


class Sampler:
    """Define `__iter__`, to yield indices."""

    __class_getitem__: Any = classmethod(GenericAlias)


class SequentialSampler(Sampler):
    def __init__(self, data_source: Any) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))


class RandomSampler(Sampler):
    def __init__(
        self,
        data_source: Any,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Any = None,
    ) -> None:
        self.data_source, self.replacement = data_source, replacement
        self.num_samples, self.generator = num_samples, generator

    def __len__(self) -> int:
        return self.num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        n = len(self.data_source)
        for done in range(0, len(self), n):  # a round at a time, since there may be billions
            if self.replacement:
                order = randint(n, (n,), generator=self.generator)
            else:
                order = randperm(n, generator=self.generator)
            yield from order.tolist()[: len(self) - done]


class SubsetRandomSampler(RandomSampler):
    def __init__(self, indices: Sequence[int], generator: Any = None) -> None:
        super().__init__(indices, generator=generator)
        self.indices = indices

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in super().__iter__())


@dataclass
class _Fetcher:
    """Makes a batch from a list of keys, here or in a worker."""

    dataset: Any
    collate_fn: Any

    def restart(self) -> None:
        pass

    def __call__(self, keys: Any) -> Any:
        keys = keys.tolist() if isinstance(keys, np.ndarray) else list(keys)
        if self.collate_fn is None and _is_vectorized(self.dataset):
            return self.dataset._batch(keys)
        return (self.collate_fn or default_collate)(_items(self.dataset, keys))


@dataclass
class _IterableFetcher(_Fetcher):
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
        return (self.collate_fn or default_collate)(items)


class DataLoader(ndl.data.DataLoader):
    """With `num_workers`, that many processes load, each `prefetch_factor` batches ahead."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Any = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Any = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        **hints: Any,
    ) -> None:
        if min(num_workers, timeout) < 0 or (prefetch_factor is not None and prefetch_factor < 1):
            raise ValueError(
                "DataLoader: num_workers and timeout must be from 0 up, and prefetch_factor from 1"
            )
        if isinstance(dataset, IterableDataset):
            if shuffle or sampler is not None or batch_sampler is not None:
                raise ValueError("an IterableDataset sets its own order, so leave out any other")
        elif sampler is None and batch_sampler is None:
            sampler = (
                RandomSampler(dataset, generator=generator)
                if shuffle
                else SequentialSampler(dataset)
            )
            shuffle = False
        settings = batch_size, bool(shuffle), sampler, batch_sampler, num_workers, collate_fn
        super().__init__(dataset, *settings, pin_memory, drop_last, **meaningful(hints))
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.multiprocessing_context, self.generator = multiprocessing_context, generator
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self._workers: Workers | None = None  # if they are persistent

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataset" and name in vars(self):
            raise ValueError("a DataLoader's sampler is tied to its dataset; make a new DataLoader")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:
        fetch = _Fetcher(self.dataset, self.collate_fn)
        if isinstance(self.dataset, IterableDataset):
            fetch = _IterableFetcher(self.dataset, self.collate_fn, self.batch_size, self.drop_last)
            tasks: Iterator[Any] = repeat(None)
        elif self.batch_sampler is None:
            tasks = self._in_batches(iter(self.sampler))
        else:
            tasks = iter(self.batch_sampler)
        # Drawn with no workers too, so that their number does not change the draws that follow.
        seed = int((self.generator or default_generator).stream.randint(2**62, dtype=np.int64))
        if not self._needs_workers():
            fetch.restart()
            return map(fetch, tasks)
        workers = self._workers
        if workers is None or not workers.close.alive:
            workers = Workers(self, fetch, seed)
        self._workers = workers if self.persistent_workers else None
        return workers.start_epoch(tasks)

    def _needs_workers(self) -> bool:
        """Not if they would run none of the program's code: a vectorized batch is the same
        wherever it is made, and costs less to make than to send.
        """
        is_all_ours = _is_vectorized(self.dataset) and not (self.collate_fn or self.worker_init_fn)
        return self.num_workers > 0 and not is_all_ours


# PyTorch's own files, from which programs also import these names.
dataloader, dataset, sampler = (
    namespace(f"utils.data.{file}", **{name: globals()[name] for name in __all__})
    for file in ("dataloader", "dataset", "sampler")
)
distributed = namespace("utils.data.distributed", "DistributedSampler")
__path__: list[str] = []  # which lets those be imported
