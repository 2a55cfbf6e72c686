import ctypes
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Job


def fma_peak(flop: float) -> Job:
    """This much arithmetic on every core, with no memory to wait for."""
    with tempfile.TemporaryDirectory() as folder:
        target = "haswell" if os.environ.get("NEEDLE_ISA") == "avx2" else "native"
        flags = "-O2", f"-march={target}", "-ffp-contract=fast", "-shared", "-fPIC"
        source, library = Path(__file__).parents[1] / "fma_peak.cpp", f"{folder}/peak.so"
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        burn = ctypes.CDLL(library).burn
    burn.argtypes = ctypes.c_double, ctypes.c_float
    cores = int(os.environ.get("CORES") or os.cpu_count() or 1)
    pool = ThreadPoolExecutor(cores)
    return Job(lambda: list(pool.map(burn, [flop / cores] * cores, [0.5] * cores)))
