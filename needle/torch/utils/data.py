"""Datasets, samplers, the DataLoader and its worker processes."""

import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

import numpy as np

import needle as ndl
from needle.backend_cpu import set_num_threads
from needle.data.datasets import collate_with, is_vectorized
from needle.torch.absent import explain_missing_names, namespace
from needle.torch.factories import randint, randperm
from needle.torch.random import default_generator, drawing_from, manual_seed
from needle.torch.tensors import adopt, tensor

__all__ = [
    "DataLoader", "Dataset", "IterableDataset", "RandomSampler", "Sampler", "SequentialSampler",
    "Subset", "SubsetRandomSampler", "TensorDataset", "default_collate", "get_worker_info",
    "random_split",
]  # fmt: skip
explain_missing_names(__name__)

T = TypeVar("T", covariant=True)


class Dataset(Generic[T]):
    """Define `__getitem__` and `__len__`."""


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
        return list(self[np.array(keys, np.int64)])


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
        return _is_vectorized(self.dataset)

    def _batch(self, keys: list[Any]) -> Any:
        return self.dataset._batch([self.indices[key] for key in keys])


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Any = None
) -> list[Subset[Any]]:
    parts = drawing_from(generator).call(ndl.data.random_split, dataset, lengths)
    return [Subset(dataset, part.indices.tolist()) for part in parts]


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


def _is_vectorized(dataset: Any) -> bool:
    """needle's own datasets do not count, since they would collate by its rules."""
    if isinstance(dataset, IterableDataset) or hasattr(dataset, "__getitems__"):
        return False
    return isinstance(dataset, Dataset) and is_vectorized(dataset)


def _items(dataset: Any, keys: list[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(keys)
    if getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        return _items(dataset.dataset, [dataset.indices[key] for key in keys])
    return [dataset[key] for key in keys]


class Sampler(Generic[T]):
    """Define `__iter__`, to yield indices."""


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Any) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))


class RandomSampler(Sampler[int]):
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
        for done in range(0, len(self), n):  # n at a time, since num_samples may be huge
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
        """Begin an epoch."""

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
        pin_memory_device: str = "",
        in_order: bool = True,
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
        super().__init__(dataset, *settings, pin_memory, drop_last)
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
        # The seed is drawn even with no workers, so that later draws do not depend on num_workers.
        seed = int((self.generator or default_generator).integers(0, 2**63, ()))
        if not self._needs_workers():
            fetch.restart()
            return map(fetch, tasks)
        workers = self._workers
        if workers is None or not workers.close.alive:
            workers = Workers(self, fetch, seed)
        self._workers = workers if self.persistent_workers else None
        return workers.start_epoch(tasks)

    def _needs_workers(self) -> bool:
        """Workers are skipped if they would run no user code. A vectorized batch is the same in
        any process, and costs less to compute than to send.
        """
        is_builtin = _is_vectorized(self.dataset) and not (self.collate_fn or self.worker_init_fn)
        return self.num_workers > 0 and not is_builtin


SECONDS_TO_STOP = 5  # how long a worker may take to finish its batch, before it is killed


class Exhausted(StopIteration):
    """A copy of an IterableDataset has no more batches in this epoch."""


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Which worker this process is, if it is one."""
    return _info


def _init_worker(info: WorkerInfo) -> None:
    global _info
    _info = info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the main process stops the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # and not a handler inherited from the program
    set_num_threads(1)
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))


def _pickled_error(error: Exception, worker: int) -> bytes:
    note = f"In DataLoader worker {worker}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(note)
    try:
        pickle.loads(reply := pickle.dumps((None, error)))
    except Exception:  # unpickling fails if the class's constructor does not take its own `args`
        return pickle.dumps((None, RuntimeError(note)))
    return reply


def _send_all(replies: SimpleQueue[bytes], pipe: Connection) -> None:
    with suppress(OSError):  # the main process has gone
        while True:
            pipe.send_bytes(replies.get())


def _worker_loop(
    info: WorkerInfo, fetch: _Fetcher, init: Callable[[int], Any] | None, pipe: Any, stop: Any
) -> None:
    _init_worker(info)
    # A batch can be larger than the pipe's buffer, so a thread waits for it to be read.
    replies: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_send_all, args=(replies, pipe), daemon=True).start()
    parent: Any = multiprocessing.parent_process()
    failure, current_epoch = None, None
    try:
        if init is not None:
            init(info.id)
    except Exception as error:
        failure = _pickled_error(error, info.id)
    while wait([pipe, stop, parent.sentinel]) == [pipe]:
        epoch, task = pipe.recv()
        try:
            if epoch != current_epoch:
                fetch.restart()
                current_epoch = epoch
            replies.put(failure or pickle.dumps((fetch(task), None), pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            replies.put(_pickled_error(error, info.id))


def _shut_down(owner: int, stop: tuple[Any, Any], processes: list[Any], pipes: list[Any]) -> None:
    if os.getpid() != owner:  # a forked process has collected its copy of the Workers
        return
    stop[1].send_bytes(b"")  # it is never read, so the pipe stays readable for every worker
    deadline = time.monotonic() + SECONDS_TO_STOP
    for process in processes:
        process.join(deadline - time.monotonic())
        process.kill()
        process.join()
    for pipe in *pipes, *stop:
        pipe.close()


class Workers:
    """Yields an epoch's batches. The processes stop when it is dropped, or unless it is
    `persistent`, when the epoch ends.

    Each worker has its own copy of the dataset, and a pipe on which it answers tasks in order. The
    workers take turns, so the batches arrive in order with no sorting.
    """

    def __init__(self, loader: Any, fetch: _Fetcher, seed: int) -> None:
        context = loader.multiprocessing_context
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._timeout, self._persistent = loader.timeout or None, loader.persistent_workers
        self._prefetch = loader.prefetch_factor or 2
        self._epoch = 0
        self._pending: deque[int] = deque()  # the worker of each task that awaits its reply
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        stop = context.Pipe(duplex=False)
        self.close = weakref.finalize(
            self, _shut_down, os.getpid(), stop, self._processes, self._pipes
        )
        for i in range(loader.num_workers):
            main_end, worker_end = context.Pipe()
            self._pipes.append(main_end)
            info = WorkerInfo(i, loader.num_workers, seed + i, fetch.dataset)
            arguments = info, fetch, loader.worker_init_fn, worker_end, stop[0]
            process = context.Process(target=_worker_loop, args=arguments, daemon=True)
            with worker_end:  # once only the worker holds this end, its death closes the pipe
                process.start()
            self._processes.append(process)

    def start_epoch(self, tasks: Iterator[Any]) -> Self:
        while self._pending:  # from an epoch that was left early
            self._receive(self._pending.popleft())
        self._epoch, self._tasks = self._epoch + 1, tasks
        for worker in list(range(len(self._pipes))) * self._prefetch:
            self._submit(worker)
        return self

    def _submit(self, worker: int) -> None:
        with suppress(StopIteration):
            task = next(self._tasks)
            with suppress(ConnectionError):  # `_receive` reports a dead worker
                self._pipes[worker].send((self._epoch, task))
            self._pending.append(worker)

    def _receive(self, worker: int) -> bytes:
        pipe, reply = self._pipes[worker], None
        try:
            if pipe.poll(self._timeout):
                reply = pipe.recv_bytes()
                return reply
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
        except (EOFError, OSError):
            self.close()
            raise RuntimeError(
                f"DataLoader worker {worker} exited unexpectedly, with the code "
                f"{self._processes[worker].exitcode}; set num_workers=0 to debug the dataset"
            ) from None
        finally:
            if reply is None:  # also after Ctrl-C, which may leave half of a reply in the pipe
                self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while self._pending:
            reply = self._receive(worker := self._pending[0])
            self._pending.popleft()
            batch, error = pickle.loads(reply)
            if isinstance(error, Exhausted):
                continue
            self._submit(worker)
            if error is None:
                return batch
            try:
                raise error
            finally:
                del error  # or its traceback would hold this frame, and keep the workers alive
        if not self._persistent:
            self.close()
        raise StopIteration


# PyTorch's own files, from which programs also import these names.
dataloader, dataset, sampler = (
    namespace(f"utils.data.{file}", **{name: globals()[name] for name in __all__})
    for file in ("dataloader", "dataset", "sampler")
)
distributed = namespace("utils.data.distributed", "DistributedSampler")
__path__: list[str] = []  # makes this a package, so that those can be imported
