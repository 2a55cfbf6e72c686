"""The DataLoader's worker processes."""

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
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, Self

import numpy as np

from needle.backend_cpu import set_num_threads
from needle.torch.random import manual_seed
from needle.torch.utils.data.fetch import Exhausted, Fetcher

SECONDS_TO_STOP = 5  # how long a worker may take to finish its batch, before it is killed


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
    high, low = divmod(info.seed - info.id, 2**32)
    np.random.seed(np.random.SeedSequence([info.id, low, high]).generate_state(4))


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
    info: WorkerInfo, fetch: Fetcher, init: Callable[[int], Any] | None, pipe: Any, stop: Any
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
    # It is never read, so it stays there for every worker. Windows' `wait` would take an empty one.
    stop[1].send_bytes(b"stop")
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

    def __init__(self, loader: Any, fetch: Fetcher, seed: int) -> None:
        context = loader.multiprocessing_context
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._timeout, self._persistent = loader.timeout or None, loader.persistent_workers
        self._prefetch = loader.prefetch_factor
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
