"""The DataLoader."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, Self

import needle as ndl
from needle.data.loader import count_batches
from needle.torch.absent import explain_missing_names
from needle.torch.utils.data.dataset import Dataset, IterableDataset
from needle.torch.utils.data.fetch import Fetcher, IterableFetcher, default_collate, default_convert
from needle.torch.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    draw_seed,
)
from needle.torch.utils.data.workers import Workers, get_worker_info

# Programs import these from here too.
__all__ = [
    "BatchSampler", "DataLoader", "Dataset", "IterableDataset", "RandomSampler", "Sampler",
    "SequentialSampler", "default_collate", "default_convert", "get_worker_info",
]  # fmt: skip
explain_missing_names(__name__)

_FIXED = ("batch_sampler", "batch_size", "dataset", "drop_last", "persistent_workers", "sampler")


class DataLoader(ndl.data.DataLoader):
    """With `num_workers`, that many processes load, each `prefetch_factor` batches ahead."""

    batch_size: Any
    collate_fn: Any

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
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
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if min(num_workers, timeout) < 0 or (prefetch_factor is not None and prefetch_factor < 1):
            raise ValueError(
                "DataLoader: num_workers and timeout must be from 0 up, and prefetch_factor from 1"
            )
        if batch_size is None and drop_last:
            raise ValueError("DataLoader: batch_size=None makes no batches, so leave drop_last out")
        size = 1 if batch_size is None else batch_size
        super().__init__(dataset, size, bool(shuffle), sampler, batch_sampler, drop_last=drop_last)
        self.batch_size = batch_size if batch_sampler is None else None
        if isinstance(dataset, IterableDataset):
            if shuffle or sampler is not None or batch_sampler is not None:
                raise ValueError("an IterableDataset sets its own order, so leave out any other")
        else:
            if shuffle:
                self.sampler = RandomSampler(dataset, generator=generator)
            elif sampler is None:
                self.sampler = SequentialSampler(dataset)
            if self.batch_size is not None:
                self.batch_sampler = BatchSampler(self.sampler, size, drop_last)
        if collate_fn is None:
            collate_fn = default_collate if self._is_batched() else default_convert
        self.collate_fn, self.pin_memory = collate_fn, pin_memory
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.multiprocessing_context, self.generator = multiprocessing_context, generator
        self.prefetch_factor, self.persistent_workers = prefetch_factor or 2, persistent_workers
        self._seed: int | None = None  # the workers'
        self._workers: Workers | None = None  # if they are persistent

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_workers" in vars(self):
            raise ValueError(f"a DataLoader's {name} cannot change; make a new DataLoader")
        super().__setattr__(name, value)

    def _is_batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    def _tasks(self) -> Any:
        """The keys of each batch."""
        if isinstance(self.dataset, IterableDataset):
            return repeat(None)
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _fetcher(self) -> Fetcher:
        settings = self.dataset, self.collate_fn, self._is_batched()
        if isinstance(self.dataset, IterableDataset):
            return IterableFetcher(*settings, self.batch_size or 1, self.drop_last)
        return Fetcher(*settings)

    def __len__(self) -> int:
        if isinstance(dataset := self.dataset, IterableDataset):
            return count_batches(len(dataset), self.batch_size or 1, self.drop_last)  # type: ignore[arg-type]
        return len(self._tasks())

    def __iter__(self) -> "_Epoch":
        # A sampler's `__iter__` may draw, so these calls are as many as PyTorch's, in its order.
        tasks = iter(self._tasks())
        if self._seed is None or not (self.persistent_workers and self.num_workers):
            self._seed = draw_seed(self.generator)
            if self.num_workers:
                tasks = iter(self._tasks())
        return _Epoch(self._batches(tasks, self._seed), self._tasks())

    def _batches(self, tasks: Iterator[Any], seed: int) -> Iterator[Any]:
        fetch = self._fetcher()
        if not self.num_workers:
            fetch.restart()
            return map(fetch, tasks)
        if fetch.is_vectorized() and self.worker_init_fn is None:
            # Workers would run no user code, and such a batch costs less to compute than to send.
            ahead = deque(islice(tasks, self.num_workers * self.prefetch_factor))
            return map(fetch, _delayed(ahead, tasks))
        workers = self._workers
        if workers is None or not workers.close.alive:
            workers = Workers(self, fetch, seed)
        self._workers = workers if self.persistent_workers else None
        return workers.start_epoch(tasks)


def _delayed(ahead: deque[Any], tasks: Iterator[Any]) -> Iterator[Any]:
    """The tasks, taken from the sampler as early as workers would take them."""
    for task in tasks:
        ahead.append(task)
        yield ahead.popleft()
    yield from ahead


@dataclass(eq=False)
class _Epoch:
    """An iterator over batches that knows how many it began with."""

    batches: Iterator[Any]
    tasks: Any

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self.batches)
