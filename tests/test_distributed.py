"""Runs under a real mpiexec."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    app,
    app_without,
    close,
    fails_in_one_line,
    python,
    rows_of,
    within_mlp_tolerances,
    write_idx_set,
)

import needle as ndl

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
PROGRAM = ROOT / "tests/programs/data_parallel.py"
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs MPI"
)


def on(ranks):
    return {"launcher": [MPIEXEC, "-n", str(ranks)], "NEEDLE_NUM_THREADS": ""}


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "backend"), [(1, "cpu"), (2, "cpu"), (3, "cpu"), (2, "cpu_numpy")]
)
def test_the_weights_equal_those_of_one_process(ranks, backend):
    result = python(PROGRAM, **on(ranks), NEEDLE_BACKEND=backend)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == [str(max(1, ndl.backend_cpu.usable_cores() // ranks))] * ranks


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        ("raise", "the cause"),
        ("kill", "signal 9"),
        ("differ", "models differ"),
        ("exit 0", "rank 1 has exited"),
        ("exit 3", "rank 1 has exited"),
    ],
)
def test_a_mishap_on_one_rank_ends_the_job(ranks, mishap, cause):
    result = python(PROGRAM, mishap, **on(ranks), timeout=60)
    assert result.returncode != 0 and cause in result.stdout + result.stderr


@needs_mpi
@pytest.mark.slow
def test_the_published_table_prints_once():
    result = app("mnist_mlp", "--mpi", **on(2), timeout=900)
    assert result.returncode == 0, result.stderr
    assert within_mlp_tolerances(rows_of(result.stdout))


@needs_mpi
def test_a_run_resumes_on_another_number_of_ranks(tmp_path, mnist):
    data, path = ("--data", write_idx_set(tmp_path, mnist, 301)), tmp_path / "run"
    unbroken = rows_of(app("mnist_softmax", *data, "--epochs", 3).stdout)
    for epoch, ranks in enumerate([2, 3, 1]):
        result = app(
            "mnist_softmax",
            *data,
            "--mpi",
            "--checkpoint",
            path,
            "--epochs",
            epoch + 1,
            **on(ranks),
        )
        close(rows_of(result.stdout), unbroken[[epoch]], 2e-5)
    before = path.read_bytes()
    result = app(
        "mnist_softmax", *data, "--mpi", "--checkpoint", path, "--lr", 1, **on(2), timeout=60
    )
    assert result.returncode != 0 and "--lr" in result.stderr and "Traceback" not in result.stderr
    assert path.read_bytes() == before


def test_without_mpi_the_error_names_the_extra():
    fails_in_one_line(app_without("mpi4py", "mnist_mlp", "--mpi"), "extra 'mpi'")
