"""The benchmarks of whole programs, start to finish."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import table

MLP = "-m", "needle.apps.mnist_mlp"


def _start(*args: Any, **environment: str) -> "subprocess.Popen[str]":
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )


def _finish(process: "subprocess.Popen[str]") -> str:
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed")
    return output


def _timed(*args: Any, copies: int = 1) -> tuple[float, str]:
    start = time.perf_counter()
    outputs = [_finish(process) for process in [_start(*args) for _ in range(copies)]]
    return time.perf_counter() - start, outputs[0]


def _megabytes(process: "subprocess.Popen[str]", field: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def whole_run(rounds: int) -> None:
    programs = {
        "needle": MLP,
        "needle, --no-jit": (*MLP, "--no-jit"),
        "PyTorch": ("-m", "benchmarks.mlp_in_pytorch"),
    }
    runs = [[_timed(*args) for args in programs.values()] for _ in range(min(rounds, 2))]
    losses = [float(output.splitlines()[-1].strip("| ").split("|")[1]) for _, output in runs[0]]
    if np.ptp(losses) > 0.003:
        raise RuntimeError(f"the programs' last losses differ: {losses}")
    best = np.min([[seconds for seconds, _ in run] for run in runs], axis=0)
    rows = [
        [name, f"{s:.1f}", f"{best[-1] / s:.2f}x"] for name, s in zip(programs, best, strict=True)
    ]
    table("apps/mnist_mlp.py, start to finish", ["program", "seconds", "ratio"], rows)


def language_model(rounds: int, text: Path | None = None, flags: str = "") -> None:
    programs = {
        "needle": "needle.apps.language_model",
        "PyTorch": "benchmarks.language_model_in_pytorch",
    }
    with tempfile.TemporaryDirectory() as folder:
        if text is None:
            from needle.apps.text.corpus import python_manual

            text = Path(folder, "manual.txt")
            text.write_text(python_manual(), encoding="utf-8")
        runs = [
            [_timed("-m", x, text, "--seed", seed, *shlex.split(flags)) for x in programs.values()]
            for seed in range(min(rounds, 3))
        ]
    losses = np.median([[float(output.split()[2]) for _, output in run] for run in runs], axis=0)
    if not np.ptp(losses) <= 0.03 * losses.max():  # they draw different weights and windows
        raise RuntimeError(f"the programs' validation losses differ: {losses}")
    best = np.min([[seconds for seconds, _ in run] for run in runs], axis=0)
    rows = [
        [name, f"{loss:.3f}", f"{s:.1f}", f"{best[-1] / s:.2f}x"]
        for name, loss, s in zip(programs, losses, best, strict=True)
    ]
    header = ["program", f"validation loss, median of {len(runs)}", "seconds", "ratio"]
    table(f"apps/language_model.py on {text.name}, start to finish", header, rows)


def footprint(rounds: int) -> None:
    process = _start(*MLP, "--epochs", 21)
    assert process.stdout
    memory = [
        (_megabytes(process, "VmRSS"), _megabytes(process, "VmHWM"))
        for _ in zip(range(21), process.stdout, strict=False)
    ]
    _finish(process)

    importing = (
        "import time, numpy; t = time.perf_counter(); import needle; print(time.perf_counter() - t)"
    )
    idling = (
        "import time, needle as ndl; a = ndl.ones(500, 500); a @ a; time.sleep(0.2);"
        "t = time.process_time(); time.sleep(1); print(time.process_time() - t)"
    )
    with tempfile.TemporaryDirectory() as folder:
        cached = {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        imported = min(float(_finish(_start("-c", importing, **cached))) for _ in range(rounds + 1))
    alone, together = np.min(
        [[_timed(*MLP, "--epochs", 5, copies=n)[0] for n in (1, 2)] for _ in range(2)], 0
    )
    rows = [
        ["mlp run: peak memory", f"{memory[-1][1]:.0f} MB"],
        [
            "mlp run: memory after epoch 2, and after epoch 19",
            f"{memory[3][0]:.0f} MB, {memory[20][0]:.0f} MB",
        ],
        ["`import needle` after numpy, with bytecode cached", f"{imported * 1e3:.0f} ms"],
        ["two mlp runs at once, against one alone", f"{together / alone:.2f}x the time"],
        [
            "CPU time of an idle second after threaded work",
            f"{float(_finish(_start('-c', idling))) * 1e3:.1f} ms",
        ],
    ]
    table("Memory, start-up and manners", ["measure", "result"], rows)


def mpi(rounds: int) -> None:
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not launcher:
        print("\nMPI: skipped, since there is no mpiexec")
        return

    def measure(*launch: str) -> np.ndarray:
        command = [*launch, sys.executable, "-m", "benchmarks.mpi_ranks"]
        return np.loadtxt(subprocess.check_output(command).splitlines())

    links = {"shared memory": (launcher, "-n", "2")}
    if sys.platform == "linux":
        two_hosts = str(Path(__file__).parents[1] / "scripts/two-hosts")
        links |= {f"{n} Gbit/s": (two_hosts, "--rate", f"{n}gbit") for n in (10, 1)}
    sizes, batches, alone, *_ = measure(launcher, "-n", "1").T
    columns = [[f"{x:,.0f}" for x in sizes], [f"{x:,.0f}" for x in batches]]
    columns.append([f"{x:.2f}" for x in alone])
    for launch in links.values():
        *_, steps, reduces = measure(*launch).T
        cases = zip(alone, steps, reduces, strict=True)
        columns.append([f"{one / two:.2f}x ({reduce:.2f})" for one, two, reduce in cases])
    title = "Milliseconds a step in one process, and the gain from two ranks (their all-reduce)"
    header = ["parameters", "batch", "one process", *links]
    table(title, header, [list(row) for row in zip(*columns, strict=True)])
