"""Importing needle: instruction sets, threads, forks and the environment."""

import os
import platform
import shutil
import struct
import subprocess
from types import SimpleNamespace

import pytest
from numpy._core._multiarray_umath import __cpu_features__

import needle as ndl
from needle import backend_cpu
from needle.backend_cpu import cores
from tests.helpers import ROOT, forks, python

PRODUCT = """import needle as ndl
a = (ndl.arange(90000.0).reshape(300, 300) > 2**16).float()
total = (a @ a.T).sum().item()"""


def output(*args, **options):
    result = python(*args, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def test_the_best_instruction_set_is_chosen_and_no_other_is_loaded():
    needs = {"avx512": "AVX512F AVX512DQ AVX512BW AVX512VL", "avx2": "AVX2 FMA3", "baseline": ""}
    runnable = [x for x in needs if all(__cpu_features__.get(name) for name in needs[x].split())]
    assert backend_cpu.instruction_sets == runnable
    program = "import sys, needle; print(*(x for x in sys.modules if 'cpu._native_' in x))"
    assert output("-c", program, NEEDLE_ISA="") == f"needle.backend_cpu._native_{runnable[0]}"


@pytest.mark.parametrize("name", backend_cpu.instruction_sets[1:])
@pytest.mark.slow
def test_the_other_instruction_sets(name):
    assert (
        output("-c", "import needle; print(needle.backend_cpu.instruction_set)", NEEDLE_ISA=name)
        == name
    )
    names = "kernels", "numerics", "random_training", "ops", "large_inputs"
    files = [next(ROOT.glob(f"tests/*/test_{x}.py")) for x in names]
    output(
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        "-k",
        "not cpu_numpy",
        *files,
        NEEDLE_ISA=name,
    )


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs QEMU"
)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("Nehalem", "baseline"), ("Haswell,-xsave", "baseline"), ("Haswell", "avx2")],
)
def test_an_older_cpu_gets_loops_that_it_can_run(cpu, expected):
    program = f"{PRODUCT}; print(ndl.backend_cpu.instruction_set, total)"
    emulated = output(
        "-c", program, launcher=["qemu-x86_64", "-cpu", cpu], OPENBLAS_CORETYPE="Nehalem"
    )
    assert emulated.split() == [expected, output("-c", program).split()[1]]


@forks
def test_a_forked_child_can_use_threads():
    program = f"""{PRODUCT}
import os
if os.fork() == 0:
    os._exit((a @ a.T).sum().item() != total)
print(os.wait()[1])"""
    assert output("-c", program, timeout=30, NEEDLE_NUM_THREADS="2") == "0"


SIBLINGS, EFFICIENT = "topology/thread_siblings_list", "sys/devices/cpu_atom/cpus"


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{i}/{name}": x for i, x in enumerate(values.split())}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
                "sys/fs/cgroup/a/cpu.max": "50000 100000",
            },
            1,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "3:cpuacct,cpu:/",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        ({}, 8),
        (each_cpu(SIBLINGS, "0,4 1,5 2,6 3,7 0,4 1,5 2,6 3,7"), 4),
        (each_cpu(SIBLINGS, "0,8 1,9 2,10 3,11 4,12 5,13 6,14 7,15"), 8),
        (each_cpu(SIBLINGS, "0-1 0-1 2-3 2-3 4 5 6 7") | {EFFICIENT: "4-6,7"}, 2),
        ({EFFICIENT: "0-15"}, 8),
        (each_cpu("cpu_capacity", "446 446 446 446 871 871 871 1024"), 4),
    ],
)
def test_the_threads_are_the_fast_physical_cores_that_a_container_allows(
    tmp_path, monkeypatch, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert backend_cpu.usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([], 18),
        ([(8, None), (10, None)], 8),
        ([(12, "Performance"), (6, "Efficiency")], 12),
        ([(4, "Super"), (14, "Efficiency")], 4),
        ([(6, "Super"), (12, "Performance")], 18),
    ],
)
def test_a_mac_counts_every_fast_kind_of_core(monkeypatch, levels, expected):
    text = "hw.ncpu: 36\nhw.physicalcpu: 18\nhw.physicalcpu_max: 18\n"
    for i, (count, name) in enumerate(levels):
        text += f"hw.perflevel{i}.physicalcpu: {count}\nhw.perflevel{i}.physicalcpu_max: {count}\n"
        text += f"hw.perflevel{i}.name: {name}\n" if name else ""
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=text))
    assert cores._performance_cores_of_a_mac() == expected


# Each core's efficiency class, mask of CPUs and group.
HYBRID = [(1, 0b11, 0), (1, 0b1100, 0), (0, 0b10000, 0), (0, 0b100000, 0), (0, 0b1000000, 0)]
TWO_GROUPS = [(0, 0b11 << 2 * i, group) for group in range(2) for i in range(32)]


@pytest.mark.parametrize(
    ("chip", "ours", "everyones", "expected"),
    [
        (HYBRID, 0b1111111, 0b1111111, 2),
        (HYBRID, 0b1110011, 0b1111111, 1),
        (HYBRID, 0b1110000, 0b1111111, 3),
        (TWO_GROUPS, 2**64 - 1, 2**64 - 1, 64),
        (TWO_GROUPS, 0, 0, 64),
        (TWO_GROUPS, 0b111 << 61, 2**64 - 1, 2),
    ],
)
def test_windows_counts_the_fastest_cores_that_affinity_allows(chip, ours, everyones, expected):
    records = b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, 0, x[0], 1, *x[1:]) for x in chip)

    def describe(relation, buffer, length):
        fits, length[0] = length[0] >= len(records), len(records)
        if fits:
            buffer.raw = records
        return fits

    def affinity(process, first, second):
        first[0], second[0] = ours, everyones

    kernel32 = SimpleNamespace(
        GetLogicalProcessorInformationEx=describe, GetProcessAffinityMask=affinity
    )
    assert cores._performance_cores_on_windows(kernel32) == expected


ONE_CPU = {
    "Linux": "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "Windows": "from ctypes import *; windll.kernel32.SetProcessAffinityMask(c_void_p(-1), 1)",
}


@pytest.mark.skipif(platform.system() not in ONE_CPU, reason="needs affinity")
@pytest.mark.parametrize(
    ("ours", "openmp", "expected"),
    [("", "", "1"), ("3", "5", "3"), ("", "5,2", "5"), ("", "999", "256"), ("", "auto", "1")],
)
def test_affinity_caps_the_threads_unless_they_are_set(ours, openmp, expected):
    program = f"{ONE_CPU[platform.system()]}; import needle; print(needle.get_num_threads())"
    assert output("-c", program, NEEDLE_NUM_THREADS=ours, OMP_NUM_THREADS=openmp) == expected


@pytest.mark.parametrize("name", ["NEEDLE_BACKEND", "NEEDLE_ISA", "NEEDLE_NUM_THREADS"])
def test_bad_settings_are_named_in_one_line(name):
    result = python("-m", "needle.apps.mnist_mlp", **{name: "nonsense"})
    (line,) = result.stderr.splitlines()
    assert name in line and result.returncode == 1
    with pytest.raises(ValueError, match="not 0"):
        ndl.set_num_threads(0)


def test_importing_needle_imports_no_extras():
    loaded = output(
        "-c", "import sys, needle; print(needle.device(), *sys.modules)", NEEDLE_BACKEND="cpu_numpy"
    ).split()
    assert loaded[0] == "cpu_numpy"
    assert not {"pandas", "matplotlib", "mpi4py", "safetensors", "tqdm", "torch"} & set(loaded)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
@pytest.mark.parametrize("backend", ["cpu", "cpu_numpy"])
def test_small_dtypes_are_reduced_without_a_wider_copy(backend):
    program = """import numpy as np, needle as ndl
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
arrays = [np.ones((8192, 4096), dtype) for dtype in ("uint8", "bool", "int16")]
before = peak()
for x in map(ndl.from_numpy, arrays):
    x.mean(), x.mean(0), x.sum(1), x.max(), x.min(axis=0)
print((peak() - before) / arrays[0].size)"""
    assert float(output("-c", program, NEEDLE_BACKEND=backend)) < 0.5


# Each of these would take minutes, so only a run that stops early meets the timeout.
@pytest.mark.parametrize(
    ("backend", "work"),
    [
        ("cpu", "one.broadcast_to(4096, 10**7) @ one.broadcast_to(10**7, 4096)"),
        ("cpu", "one.long().broadcast_to(4096, 10**5) @ one.long().broadcast_to(10**5, 4096)"),
        ("cpu", "one.broadcast_to(10**7, 10**5).sum(1)"),
        ("cpu", "ndl.conv2d(ndl.ones(1, 1, 4000, 4000), ndl.ones(1, 1, 2000, 2000))"),
        ("cpu", "ndl.max_pool2d(ndl.ones(1, 1, 4000, 4000), 400, 1)"),
        ("cpu", "replay(one.broadcast_to(4096, 10**7), one.broadcast_to(10**7, 4096))"),
        ("cpu_numpy", "one.long().broadcast_to(10**5, 10**5) @ one.long().broadcast_to(10**5, 99)"),
    ],
)
def test_ctrl_c_stops_a_long_kernel(backend, work):
    program = f"""{PRODUCT}
import signal, threading
from needle.backend.steps import Buffer, Product, ref_to

def replay(a, b):
    arrays = a.cached_data, b.cached_data, ndl.zeros(len(a), b.shape[1]).cached_data
    refs = [ref_to(array, i) for i, array in enumerate(arrays)]
    buffers = [Buffer(ref, ref is refs[2], is_allocated=ref is refs[2]) for ref in refs]
    ndl.backend_cpu.native.plan(buffers, [Product(refs[2], *refs[:2])])(arrays[:2], None)

def interrupt(*_):
    print((a @ a.T).sum().item() == total)
    raise KeyboardInterrupt

one = ndl.ones(())
signal.signal(signal.SIGINT, interrupt)
try:
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    {work}
except KeyboardInterrupt:
    print((a @ a.T).sum().item() == total)"""
    result = output("-c", program, timeout=60, NEEDLE_BACKEND=backend, NEEDLE_NUM_THREADS="2")
    assert result.split() == ["True", "True"]
