"""Datasets, samplers and the DataLoader."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import GenericAlias
from typing import Any

import numpy as np

import needle as ndl
from needle.torch.absent import explaining_absence, meaningful, namespace
from needle.torch.factories import randint, randperm
from needle.torch.random import with_generator
from needle.torch.tensors import adopt, tensor

__all__ = [
    "DataLoader", "Dataset", "IterableDataset", "RandomSampler", "Sampler", "SequentialSampler",
    "Subset", "SubsetRandomSampler", "TensorDataset", "default_collate", "random_split",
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

    def _batch(self, keys: list[Any]) -> Any:
        return _batch(self.dataset, [self.indices[key] for key in keys])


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


def _batch(dataset: Any, keys: list[Any]) -> Any:
    """A class's `_batch` is faster than taking an item at a time, or gives None if it cannot be.

    A subclass with its own `__getitem__` may change the items, so it must be asked for each.
    """
    owner = next(kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind))
    is_ours = "_batch" in vars(owner) and owner.__module__.startswith("needle.torch.")
    batch = dataset._batch(keys) if is_ours and not hasattr(dataset, "__getitems__") else None
    return default_collate(_items(dataset, keys)) if batch is None else batch


def _items(dataset: Any, keys: list[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(keys)
    if type(dataset) is Subset:
        return _items(dataset.dataset, [dataset.indices[key] for key in keys])
    return [dataset[key] for key in keys]


class Sampler:
    """Define `__iter__`, to yield indices."""

    __class_getitem__: Any = classmethod(GenericAlias)


def SequentialSampler(data_source: Any) -> range:
    return range(len(data_source))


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


class DataLoader(ndl.data.DataLoader):
    """It loads in this process, so the options about workers change nothing."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        *args: Any,
        generator: Any = None,
        worker_init_fn: Any = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) and (num_workers > 1 or shuffle or sampler):
            raise ValueError("an IterableDataset takes no shuffle, sampler or several workers")
        if shuffle and sampler is None:
            shuffle, sampler = False, RandomSampler(dataset, generator=generator)
        settings = batch_size, bool(shuffle), sampler, batch_sampler, num_workers
        super().__init__(dataset, *settings, *args, **meaningful(options))
        self.num_workers = num_workers

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.dataset, IterableDataset):
            return map(self.collate_fn or default_collate, self._in_batches(iter(self.dataset)))
        return super().__iter__()

    def _load(self, keys: Iterable[Any]) -> Any:
        keys = keys.tolist() if isinstance(keys, np.ndarray) else list(keys)
        if self.collate_fn is None:
            return _batch(self.dataset, keys)
        return self.collate_fn(_items(self.dataset, keys))


# PyTorch's own files, from which programs also import these names.
dataloader, dataset, sampler = (
    namespace(f"utils.data.{file}", **{name: globals()[name] for name in __all__})
    for file in ("dataloader", "dataset", "sampler")
)
distributed = namespace("utils.data.distributed", "DistributedSampler")
__path__: list[str] = []  # which lets those be imported
