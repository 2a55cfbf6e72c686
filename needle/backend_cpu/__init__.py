"""The C++ backend. Importing it chooses an instruction set and a number of threads."""

import importlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from needle.backend.steps import Buffer, Program, Step

try:
    native = importlib.import_module("needle.backend_cpu._native")
except ImportError as error:
    raise ImportError(
        f"needle's C++ extension is not built for this Python ({error}). "
        "In needle's source folder, run: pip install -e ."
    ) from error

MAX_THREADS = 256


def plan(buffers: Sequence[Buffer], steps: Sequence[Step]) -> Program:
    """Check and plan the steps once, and return a function that runs them on given arrays."""
    program: Program = native.plan(buffers, steps)
    if not buffers or not buffers[-1].is_scratch:
        return program
    # Each run gets its own, so that runs can overlap and an idle program holds no memory.
    shape, dtype = buffers[-1].layout.shape, buffers[-1].layout.dtype
    return lambda arrays, seconds: program((*arrays, native.empty(shape, dtype)), seconds)


def _quota(folder: Path) -> float:
    """The CPUs that one control group allows, in either version's files."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        if all(os.access(folder / name, os.R_OK) for name in names):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdigit() else math.inf
    return math.inf


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process may use, given its affinity and its container's limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits: list[float] = [cores or 1, MAX_THREADS]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            limits += [_quota(mount / folder) for folder in (group, *group.parents)]
    return math.ceil(min(limits))


def set_num_threads(count: int) -> None:
    """Set how many threads the C++ kernels use. Results do not depend on it."""
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    native.set_num_threads(count)


def get_num_threads() -> int:
    """Return how many threads the C++ kernels use."""
    return int(native.get_num_threads())


instruction_sets: list[str] = native.instruction_sets()
instruction_set = os.environ.get("NEEDLE_ISA") or instruction_sets[0]
if instruction_set not in instruction_sets:
    raise ValueError(f"NEEDLE_ISA is {instruction_set!r}, but this CPU runs {instruction_sets}")
native.use_instruction_set(instruction_set)

_threads = os.environ.get("NEEDLE_NUM_THREADS") or str(usable_cores())
if not _threads.isdecimal() or not 1 <= int(_threads) <= MAX_THREADS:
    raise ValueError(f"NEEDLE_NUM_THREADS must be from 1 to {MAX_THREADS}, not {_threads!r}")
set_num_threads(int(_threads))
