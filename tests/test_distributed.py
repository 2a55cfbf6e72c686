"""Runs under a real mpiexec."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import needle as ndl
from tests.helpers import (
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

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
PROGRAM = ROOT / "tests/programs/data_parallel.py"
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs MPI"
)


def on(ranks):
    return {
        "launcher": [MPIEXEC, "-n", str(ranks)],
        "NEEDLE_NUM_THREADS": "",
        "OMP_NUM_THREADS": "",
    }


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
        ("rate", "settings differ between ranks"),
        ("clip", "pass max_norm"),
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


@needs_mpi
def test_tasks_that_mpi_has_not_joined_are_refused(tmp_path):
    path = tmp_path / "run"
    result = app("mnist_softmax", "--mpi", "--checkpoint", path, SLURM_STEP_NUM_TASKS="4")
    fails_in_one_line(result, "started 4 tasks", "--mpi=")
    assert not path.exists()
    result = python("-c", "import needle.distributed", OMPI_COMM_WORLD_SIZE="2")
    assert "started 2 tasks" in result.stderr


@needs_mpi
def test_a_slurm_allocation_or_an_mpiexec_inside_one_is_no_mismatch():
    for options in {"SLURM_NTASKS": "4"}, {"SLURM_STEP_NUM_TASKS": "3", **on(2)}:
        result = python("-c", "import needle.distributed", **options)
        assert result.returncode == 0, result.stderr


@needs_mpi
@pytest.mark.slow
def test_two_hosts_train_over_tcp():
    probe = "PATH=$PATH:/usr/sbin unshare --map-root-user --net --mount ip link add type veth"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    launcher, path = [ROOT / "scripts/two-hosts"], f"{Path(MPIEXEC).parent}:{os.environ['PATH']}"
    result = python(
        PROGRAM, launcher=launcher, PATH=path, NEEDLE_NUM_THREADS="", OMP_NUM_THREADS=""
    )
    assert result.returncode == 0, result.stderr
    # Each rank takes itself to be alone on its host, and so keeps all the cores.
    assert result.stdout.split() == [str(ndl.backend_cpu.usable_cores())] * 2
    send = "from needle import distributed as d; d.MPI.COMM_WORLD.bcast(bytes(10**6), root=1)"
    result = python("-c", send, launcher=launcher, PATH=path)
    assert int(result.stderr.split()[-2]) > 10**6


def test_without_mpi_the_error_names_the_extra():
    fails_in_one_line(app_without("mpi4py", "mnist_mlp", "--mpi"), "extra 'mpi'")
