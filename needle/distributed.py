"""Data-parallel training on MPI. Importing this module joins the job.

From then on, an uncaught exception or an early exit on one rank ends all of them.
"""

import atexit
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

from needle import backend_cpu
from needle.arrays import promote
from needle.autograd import UNSTORED, wrap
from needle.backend import Array
from needle.extras import require
from needle.factories import get_rng_state, set_rng_state
from needle.modes import mode, no_grad
from needle.optim import Optimizer, clip_grad_norm

MPI = require("mpi4py.MPI", "mpi")

_world = MPI.COMM_WORLD.Dup()
rank: int = _world.rank
world_size: int = _world.size


def abort(status: int = 1) -> None:
    """End every rank."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # the launcher drops output that it has not yet passed on
    MPI.COMM_WORLD.Abort(status)


class _Watch:
    """Waits for collectives, but not for a rank that has left.

    At exit each rank tells the next how many collectives it took part in. If the ranks disagree,
    some rank is waiting in one that its neighbour will never join, and that rank raises.
    """

    def __init__(self) -> None:
        self.count, self.previous = 0, (rank - 1) % world_size
        self.final_count = np.zeros(1, np.int64)
        self.goodbye = _world.Irecv(self.final_count, self.previous)
        atexit.register(self.leave)

    def wait(self, request: Any) -> None:
        self.count += 1
        if self.goodbye:
            MPI.Request.Waitany([request, self.goodbye])
        if not self.goodbye and self.final_count[0] < self.count:
            raise RuntimeError(
                f"rank {self.previous} has exited, and rank {rank} is still training"
            )
        request.Wait()

    def leave(self) -> None:
        if not MPI.Is_finalized():
            _world.Send(np.array([self.count], np.int64), (rank + 1) % world_size)
            self.goodbye.Wait()


def _report_and_abort(
    report: Callable[..., Any], kind: type, error: BaseException, trace: TracebackType | None
) -> None:
    print(f"rank {rank} failed:", file=sys.stderr)
    report(kind, error, trace)
    abort()


def _divide_cores() -> None:
    """Ranks that the launcher has bound to different cores are not competing."""
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    host = _world.Split_type(MPI.COMM_TYPE_SHARED)
    rivals = sum(bool(mine & theirs) for theirs in host.allgather(mine))
    if not os.environ.get("NEEDLE_NUM_THREADS"):
        backend_cpu.set_num_threads(max(1, backend_cpu.get_num_threads() // rivals))


_watch = _Watch()
_divide_cores()
if world_size > 1:
    sys.excepthook = partial(_report_and_abort, sys.excepthook)


def broadcast(value: Any) -> Any:
    """Return rank 0's `value` on every rank. All must call it."""
    _watch.wait(_world.Ibarrier())
    return _world.bcast(value)


class DataParallel:
    """Wraps an optimizer, so that each step uses the gradient of all ranks' shares together.

    It starts every rank from rank 0's parameters, optimizer state and random state. With
    `max_norm`, it clips the averaged gradient. Other attributes are the optimizer's.
    """

    optimizer: Optimizer
    max_norm: float | None
    _weight: Array

    def __init__(self, optimizer: Optimizer, max_norm: float | None = None) -> None:
        vars(self).update(optimizer=optimizer, max_norm=max_norm, _weight=np.ones(()))
        ours = [f"{p.dtype} {p.shape}" for p in optimizer.params]
        if ours != (first := broadcast(ours)):
            raise ValueError(f"the models differ: rank 0 has {first}, and rank {rank} has {ours}")
        with no_grad():
            for p in optimizer.params:
                p.copy_(broadcast(p.numpy()))
        optimizer.load_state_dict(broadcast(optimizer.state_dict()))
        set_rng_state(broadcast(get_rng_state()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value) if name not in vars(self) else vars(self).update(
            {name: value}
        )

    def share(self, *batch: Any) -> Any:
        """Return this rank's rows of each array, and weight its next gradients by their number."""
        if len(lengths := {len(x) for x in batch}) != 1:
            raise ValueError(
                f"share: needs arrays of one length, not of the lengths {sorted(lengths)}"
            )
        (n,) = lengths
        first, last = n * rank // world_size, n * (rank + 1) // world_size
        self.optimizer.params[0].device.map("copy", self._weight, last - first)
        parts = tuple(x[first:last] for x in batch)
        return parts[0] if len(parts) == 1 else parts

    def step(self) -> None:
        """Average the gradients of a mean loss over the ranks, and step. All must call it."""
        params = self.optimizer.params
        grads = {
            i: grad._array for i, p in enumerate(params) if (grad := p._unspent_grad()) is not None
        }
        size = sum(p.numel() for p in params) + len(params) + 1
        flat = params[0].device.empty((size,), promote(*{p.dtype for p in params}))
        # Which parameters move depends on the other ranks, so a replay calls back for all of it.
        params[0].device.call(
            partial(self._step, tuple(grads)), flat, self._weight, *grads.values()
        )

        if mode.recording:
            for p in params:
                p._spent_grad = UNSTORED

    def _step(self, present: tuple[int, ...], flat: Array, weight: Array, *grads: Array) -> None:
        """`flat` holds the weighted gradients, then who has one, and last the weight."""
        params = self.optimizer.params
        *slots, holders, total = np.split(
            flat, np.cumsum([*(p.numel() for p in params), len(params)])
        )
        ours = (
            dict(zip(present, grads, strict=True)) if weight else {}
        )  # an empty share's may be NaN
        for i, (p, slot) in enumerate(zip(params, slots, strict=True)):
            p.device.map("multiply", slot.reshape(p.shape), ours.get(i, 0), weight)
            holders[i] = i in ours
        total[...] = weight
        _watch.wait(_world.Iallreduce(MPI.IN_PLACE, flat))
        for p, slot, held in zip(params, slots, holders, strict=True):
            mean = p.device.apply("divide", slot, total, dtype=p.dtype).reshape(p.shape)
            p._grad, p._spent_grad = wrap(mean, p.device) if held else None, None
        if self.max_norm is not None:
            clip_grad_norm(params, self.max_norm)
        self.optimizer.step()
