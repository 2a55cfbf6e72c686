"""How many threads are worth starting on this machine."""

import ctypes
import math
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

from needle.utils.installation import in_one_line

MAX_THREADS = 256

# The fast cores of one chip differ a little, and its efficiency cores have about half their
# capacity or less.
_FAST_ENOUGH = 0.7

# From Windows' headers. The record is a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, of which this
# reads Size, Processor.EfficiencyClass and Processor.GroupMask[0].Mask.
_CORE_RECORD = struct.Struct("4xI xB22x N")
_RELATION_CORE = 0
_THIS_PROCESS = ctypes.c_void_p(-1)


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
    """Apple's chips list their kinds of core, fastest first. Some have two fast kinds."""
    text = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
    counts = re.findall(r"perflevel(\d+)\.physicalcpu: (\d+)", text)
    names = dict(re.findall(r"perflevel(\d+)\.name: (\w+)", text))  # older systems give none
    fast = [n for level, n in counts if level == "0" or names.get(level) == "Performance"]
    return sum(map(int, fast or re.findall(r"hw\.physicalcpu: (\d+)", text)))


def _performance_cores_on_windows(kernel32: Any) -> int:
    """Count the cores of the fastest class among those that affinity allows."""
    length = ctypes.c_uint32()
    kernel32.GetLogicalProcessorInformationEx(_RELATION_CORE, None, ctypes.pointer(length))
    records = ctypes.create_string_buffer(length.value)
    if not kernel32.GetLogicalProcessorInformationEx(
        _RELATION_CORE, records, ctypes.pointer(length)
    ):
        return 0
    cores, offset = [], 0
    while offset < length.value:
        size, efficiency_class, cpus = _CORE_RECORD.unpack_from(records, offset)
        cores.append((efficiency_class, cpus))
        offset += size

    ours, everyones = ctypes.c_size_t(), ctypes.c_size_t()
    kernel32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.pointer(ours), ctypes.pointer(everyones))
    if ours.value != everyones.value:
        # The process is then within one group of up to 64 CPUs, and other groups repeat its masks.
        cores = [(kind, cpus) for kind, cpus in set(cores) if cpus & ours.value]
    classes = [kind for kind, _ in cores]
    return classes.count(max(classes, default=0))  # the higher, the faster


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
    elif sys.platform == "win32":
        cores = _performance_cores_on_windows(ctypes.WinDLL("kernel32"))
    else:
        cores = _performance_cores_of_a_mac() if sys.platform == "darwin" else 0
    limits: list[float] = [cores or os.cpu_count() or 1, MAX_THREADS]
    top = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # Version 1 names a mount after its controllers, which it may list in another order.
            mounts = top.glob("*cpu*") if controllers else [top]
            group = Path(name.lstrip("/"))
            limits += [_quota(mount / x) for mount in mounts for x in (group, *group.parents)]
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
