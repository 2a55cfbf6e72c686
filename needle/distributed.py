"""Data-parallel training with MPI. Importing this module joins the job.

`rank` is the number of this process, from 0, and `world_size` is the number of processes. After the
import, an uncaught exception or an early exit on one rank ends all of them.
"""

import atexit
import os
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

from needle import backend_cpu
from needle.autograd import KernelOp, Tensor, grad_state
from needle.autograd.modes import enable_grad, no_grad
from needle.backend import Array, Arrays, Device, HostArray, devices
from needle.backend.dtypes import float64, promote
from needle.ops.factories import from_numpy, ones, zeros
from needle.ops.inplace import Write
from needle.ops.random import get_rng_state, set_rng_state
from needle.optim import LBFGS, Optimizer, clip_grad_norm
from needle.utils.installation import pip_install, require

__all__ = ["DataParallel", "abort", "broadcast", "rank", "world_size"]

try:
    MPI = require("mpi4py.MPI", "mpi")
except RuntimeError as error:  # mpi4py's, with every path that it tried
    raise RuntimeError(
        f"mpi4py could not load an MPI library; load your cluster's, or run: {pip_install('mpich')}"
    ) from error

_world = MPI.COMM_WORLD.Dup()
rank: int = _world.rank  # the number of this process, from 0
world_size: int = _world.size  # how many processes the job has

# Where Open MPI, MPICH and srun say how many tasks they started. The first that is set counts,
# since an mpiexec under Slurm starts its helpers, one to a host, with srun.
_TASK_COUNTS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_CHECKSUM_BYTES = 4


def _check_launcher() -> None:
    """Under a launcher that MPI does not recognize, each task would be rank 0 of its own job."""
    name = next((name for name in _TASK_COUNTS if os.environ.get(name)), None)
    if name and (tasks := int(os.environ[name])) != world_size:
        raise RuntimeError(
            f"the launcher started {tasks} tasks ({name}), but MPI's job has {world_size}. Use the "
            "mpiexec of the MPI that mpi4py loads, or give srun its --mpi= (see srun --mpi=list)"
        )


def abort(status: int = 1) -> None:
    """End every process of the job, with the exit code `status`."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # the launcher drops output that it has not yet passed on
    MPI.COMM_WORLD.Abort(status)


class _Watch:
    """Waits for collectives, but not for a rank that has left.

    At exit each rank tells the next how many collectives it took part in. If the ranks disagree,
    some rank is waiting in one that its neighbor will never join, and that rank raises.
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
    local_ranks = sum(bool(mine & theirs) for theirs in host.allgather(mine))
    if backend_cpu.cores.requested_threads() is None:
        backend_cpu.set_num_threads(max(1, backend_cpu.get_num_threads() // local_ranks))


_check_launcher()
_watch = _Watch()
_divide_cores()
if world_size > 1:
    sys.excepthook = partial(_report_and_abort, sys.excepthook)


def broadcast(value: Any) -> Any:
    """Return rank 0's `value` on every rank. All must call it."""
    _watch.wait(_world.Ibarrier())
    return _world.bcast(value)


class _InPython(KernelOp):
    """Runs a function of numpy arrays for its effects, as one step that nothing looks into."""

    differentiable = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.call(self.function, *arrays)


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{k: v for k, v in g.items() if isinstance(v, int | float | tuple)} for g in groups]


class DataParallel:
    """Wraps an optimizer for data-parallel training: each step averages all ranks' gradients.

    Every rank starts from rank 0's parameters, optimizer state and random state. With `max_norm`,
    the averaged gradient is clipped to that norm. Other attributes are those of the optimizer.
    """

    optimizer: Optimizer
    max_norm: float | None
    _weight: Tensor
    _flat: Tensor

    def __init__(self, optimizer: Optimizer, max_norm: float | None = None) -> None:
        if isinstance(optimizer, LBFGS):
            raise ValueError("DataParallel cannot wrap LBFGS, which would see one rank's loss")
        params = optimizer.params
        size = sum(p.numel() for p in params) + len(params) + 1 + _CHECKSUM_BYTES
        vars(self).update(
            optimizer=optimizer,
            max_norm=max_norm,
            _weight=ones((), dtype=float64, device=params[0].device),
            _flat=zeros(size, dtype=promote(*{p.dtype for p in params}), device=devices.cpu()),
        )
        ours = [f"{p.dtype} {p.shape}" for p in optimizer.params]
        if ours != (first := broadcast(ours)):
            raise ValueError(f"the models differ: rank 0 has {first}, and rank {rank} has {ours}")
        with no_grad():
            for p in optimizer.params:
                p.copy_(broadcast(Tensor.numpy(p)))
        optimizer.load_state_dict(broadcast(optimizer.state_dict()))
        set_rng_state(broadcast(get_rng_state()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.optimizer, name, value)

    def __repr__(self) -> str:
        return f"DataParallel, as rank {rank} of {world_size}: {self.optimizer!r}"

    def share(self, *batch: Any) -> Any:
        """Return this rank's share of a batch: its rows of each array.

        The next `step` weights this rank's gradients by the number of those rows.
        """
        if len(lengths := {len(x) for x in batch}) != 1:
            raise ValueError(
                f"share: needs arrays of one length, not of the lengths {sorted(lengths)}"
            )
        (n,) = lengths
        first, last = n * rank // world_size, n * (rank + 1) // world_size
        Write("copy", last - first)(self._weight)
        parts = tuple(x[first:last] for x in batch)
        return parts[0] if len(parts) == 1 else parts

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Average the gradients of a mean loss over the ranks, and step. All ranks must call it."""
        loss = None if closure is None else enable_grad()(closure)()
        states = [grad_state.read(p, pending_only=True) for p in self.optimizer.params]
        if world_size > 1 and any(state.is_modified() for state in states):
            raise RuntimeError(
                "step: a gradient was changed in place, as by clip_grad_norm, while it was still "
                "one rank's alone. To clip, pass max_norm to DataParallel; to scale, scale the "
                "loss; for anything else, override the optimizer's `update`"
            )
        grads = {i: state.grad for i, state in enumerate(states) if state.grad is not None}
        # Which parameters move depends on the other ranks, so Python must decide it each time.
        _InPython(partial(self._step, tuple(grads)))(self._weight, *grads.values())
        return loss

    def _step(self, present: tuple[int, ...], weight: HostArray, *grads: HostArray) -> bool:
        """One all-reduce sums the weighted gradients, who has one, the weights and a checksum."""
        params, host = self.optimizer.params, self._flat.device
        sizes = [*(p.numel() for p in params), len(params), 1, _CHECKSUM_BYTES]
        *slots, holders, total, checksums = self._flat.split(sizes)
        ours = dict(zip(present, grads, strict=True)) if weight else {}  # an empty share's are NaN
        for i, (p, slot) in enumerate(zip(params, slots, strict=True)):
            if i in ours:
                Write("multiply", weight.item())(slot.reshape(p.shape), from_numpy(ours[i], host))
            else:
                slot.zero_()
        holders.cached_data[...] = [i in ours for i in range(len(params))]
        total.cached_data[...] = weight
        settings = _settings(self.optimizer)
        checksum = list(zlib.crc32(repr(settings).encode()).to_bytes(_CHECKSUM_BYTES))
        checksums.cached_data[...] = checksum  # a byte at a time, so that float32 sums are exact
        _watch.wait(_world.Iallreduce(MPI.IN_PLACE, self._flat.cached_data))
        if checksums.tolist() != [byte * world_size for byte in checksum]:
            raise RuntimeError(
                f"step: the optimizer's settings differ between ranks; rank {rank} has {settings}. "
                "Give a schedule the same metric on all, as in step(broadcast(loss.item()))"
            )
        for p, slot, held in zip(params, slots, holders.tolist(), strict=True):
            mean = (slot / total).reshape(p.shape).to(p.device, p.dtype) if held else None
            grad_state.store(p, mean)
        if self.max_norm is not None:
            clip_grad_norm(params, self.max_norm)
        self.optimizer.step()
        return True
