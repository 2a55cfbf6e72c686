"""The races on an NVIDIA GPU, all in full float32."""

import os
import subprocess
import sys

from benchmarks import model_races, races
from benchmarks.harness import Arena, Entry, milliseconds, speedup, table
from benchmarks.models import GPT
from benchmarks.workloads import NETWORKS, Network

ENVIRONMENT = {
    "NEEDLE_BACKEND": "cuda",
    "TORCH_DEVICE": "cuda",
    "JAX_PLATFORMS": "cuda",
    "NVIDIA_TF32_OVERRIDE": "0",  # for cuBLAS, whoever calls it
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of the memory
}

# Each fails if its library is missing, or cannot reach the GPU.
PROBES = {
    "needle eager": "import needle",
    "PyTorch": "import torch; torch.ones(1, device='cuda')",
    "JAX jit": "import jax; jax.devices()",
}

WORK = {
    "mlp, an epoch": NETWORKS["mlp"],
    "784-4096-4096-10 at batch 1024, an epoch": Network(
        (784, 4096, 4096, 10), 1024, 58, "sgd", 0.1
    ),
    "gpt, a step": GPT(),
}


def _can_race(who: str) -> bool:
    command, environment = [sys.executable, "-c", PROBES[who]], os.environ | ENVIRONMENT
    probe = subprocess.run(command, env=environment, capture_output=True, text=True)
    if probe.returncode:
        print(f"{who} cannot race:", *probe.stderr.splitlines()[-1:], file=sys.stderr)
    return probe.returncode == 0


def _entry(who: str, work: Network | GPT) -> Entry:
    plain = (
        races.trainers(work, {})[who] if isinstance(work, Network) else model_races.entry(who, work)
    )
    return Entry("on_gpu", "synchronized", (plain.module, plain.function, *plain.args), ENVIRONMENT)


def gpu(rounds: int) -> None:
    contestants, rows = list(filter(_can_race, PROBES)), []
    if "needle eager" not in contestants:
        sys.exit(1)
    with Arena(rounds) as arena:
        for title, work in WORK.items():
            tolerance = (races if isinstance(work, Network) else model_races).LOSS_TOLERANCE
            scores = arena.race({who: _entry(who, work) for who in contestants}, tolerance)
            ours, *peers = scores.values()
            ratios = [speedup(ours, [peer]) for peer in peers]
            rows.append([title, *map(milliseconds, scores.values()), *ratios])
    header = ["work", *contestants, *(f"vs {who}" for who in contestants[1:])]
    table("Milliseconds on the GPU, in float32 without TF32", header, rows)
