"""How many threads are worth starting on this machine."""

import math
import os
import subprocess
import sys
from pathlib import Path

from needle.utils.installation import in_one_line

MAX_THREADS = 256

# The fast cores of one chip differ a little, and its efficiency cores have about half their
# capacity or less.
_FAST_ENOUGH = 0.7


def _read(path: Path, default: str = "") -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else default


def _numbers(ranges: str) -> set[int]:
    """The CPUs in one of Linux's lists, such as 0-3,8."""
    ends = [part.split("-") for part in ranges.split(",") if part]
    return {cpu for end in ends for cpu in range(int(end[0]), int(end[-1]) + 1)}


def _performance_cores(cpus: set[int], root: Path) -> int:
    """Count the fast physical cores among these CPUs, or the slow ones if there are no others."""
    efficient = _numbers(_read(root / "sys/devices/cpu_atom/cpus"))  # as Intel calls them
    folders = [root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in (cpus - efficient or cpus)]
    capacities = {folder: int(_read(folder / "cpu_capacity", "0")) for folder in folders}
    enough = _FAST_ENOUGH * max(capacities.values())
    fast = [folder for folder in folders if capacities[folder] >= enough]
    # The hardware threads of one core share its arithmetic, and give the same list of siblings.
    return len({_read(folder / "topology/thread_siblings_list", folder.name) for folder in fast})


def _performance_cores_of_a_mac() -> int:
    """The first name is for the fastest kind of core, and older systems have only the second."""
    command = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
    counts = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return int(counts[0]) if counts else os.cpu_count() or 1


def _quota(folder: Path) -> float:
    """The CPUs that one control group allows, in either version's files."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        if all(os.access(folder / name, os.R_OK) for name in names):
            quota, period = " ".join(_read(folder / name) for name in names).split()
            return int(quota) / int(period) if quota.isdigit() else math.inf
    return math.inf


def usable_cores(root: Path = Path("/")) -> int:
    """Count the physical performance cores that affinity and a container's limit allow."""
    if hasattr(os, "sched_getaffinity"):
        cores = _performance_cores(os.sched_getaffinity(0), root)
    else:
        cores = _performance_cores_of_a_mac() if sys.platform == "darwin" else os.cpu_count() or 1
    limits: list[float] = [cores, MAX_THREADS]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            limits += [_quota(mount / folder) for folder in (group, *group.parents)]
    return math.ceil(min(limits))


def requested_threads() -> int | None:
    """The number of threads that the environment asks for, if it does."""
    if ours := os.environ.get("NEEDLE_NUM_THREADS"):
        if not ours.isdecimal() or not 1 <= int(ours) <= MAX_THREADS:
            problem = f"NEEDLE_NUM_THREADS must be from 1 to {MAX_THREADS}, not {ours!r}"
            raise in_one_line(ValueError(problem))
        return int(ours)
    # This one may be meant for another library, so a bad value is not needle's to refuse.
    # It can be a list, for nested loops.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), MAX_THREADS)
    return None
