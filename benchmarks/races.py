"""The benchmarks in which contestants race on the same work."""

import math
import tempfile
from collections.abc import Iterable, Mapping

from benchmarks.harness import Arena, Entry, Score, milliseconds, speedup, table
from benchmarks.workloads import NETWORKS, Network

LOSS_TOLERANCE = 0.03  # training amplifies rounding
PEAK_FLOP = 1e10  # enough that starting the threads does not count

ONE_THREAD = {"CORES": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
AVX2 = {
    "NEEDLE_ISA": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # torch.compile would reuse the code that it built for AVX-512, and compute NaN.
    "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/needle-benchmarks-avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


TRAINERS = {
    "needle jit": ("with_needle", True),
    "needle eager": ("with_needle", False),
    "numpy by hand": ("with_numpy",),
    "PyTorch": ("with_torch", False),
    "torch.compile": ("with_torch", True),
    "JAX jit": ("with_jax", False),
    "JAX scan": ("with_jax", True),
}


def trainers(net: Network, environment: Mapping[str, str]) -> dict[str, Entry]:
    return {
        who: Entry(str(module), "train", (net, *args), environment)
        for who, (module, *args) in TRAINERS.items()
    }


def _training(
    title: str, names: Iterable[str], rounds: int, environment: Mapping[str, str]
) -> dict[str, dict[str, Score]]:
    results, columns = {}, []
    for name in names:
        net = NETWORKS[name]
        burner = {"peak": Entry("bare_metal", "fma_peak", (PEAK_FLOP,), environment)}
        with Arena(rounds) as arena:
            scores = results[name] = arena.race(trainers(net, environment) | burner, LOSS_TOLERANCE)
        peak = PEAK_FLOP / scores.pop("peak").seconds
        jit, eager, *peers = scores.values()
        ratios = speedup(jit, peers), speedup(eager, [scores["PyTorch"]])
        share = f"{net.flop / jit.seconds / peak:.0%} of {peak / 1e9:.0f}"
        columns.append([*map(milliseconds, scores.values()), *(f"**{x}**" for x in ratios), share])
    labels = [*TRAINERS, "jit vs fastest peer", "eager vs PyTorch", "jit's share of peak GFLOP/s"]
    table(title, ["", *results], [list(row) for row in zip(labels, *columns, strict=True)])
    return results


def training(rounds: int) -> dict[str, dict[str, Score]]:
    return _training("Milliseconds an epoch", NETWORKS, rounds, {})


def one_thread(rounds: int) -> None:
    _training("Milliseconds an epoch, all on one core", list(NETWORKS)[:3], rounds, ONE_THREAD)


def avx2(rounds: int) -> None:
    _training("Milliseconds an epoch, all asked to keep to AVX2", NETWORKS, rounds, AVX2)


def matmul(rounds: int) -> None:
    def cell(m: int, k: int, n: int, order: str) -> str:
        entries = {
            who: Entry(f"with_{who}", "matmul", (m, k, n, order))
            for who in ("needle", "numpy", "torch")
        }
        ours, *peers = arena.race(entries, 1e-4).values()
        return f"{speedup(ours, peers)} ({2 * m * k * n / ours.seconds / 1e9:.0f})"

    orders = ["nn", "nt", "tn", "tt"]
    title = "float32 matmul against the better of numpy and PyTorch (needle's GFLOP/s)"
    shapes = [
        (100, 784, 400, "nn"), (784, 100, 400, "tn"), (100, 400, 10, "nn"), (400, 100, 10, "tn"),
        (100, 10, 400, "nt"), (100, 784, 10, "nn"), (784, 100, 10, "tn"), (1, 784, 400, "nn"),
    ]  # fmt: skip
    with Arena(rounds) as arena:
        squares = [
            [str(n), *(cell(n, n, n, order) for order in orders)]
            for n in (64 << i for i in range(7))
        ]
        table(title, ["size", *orders], squares)
        others = [["{} x {} x {}, {}".format(*shape), cell(*shape)] for shape in shapes]
        table("The same, on the MNIST networks' shapes", ["m x k x n", "ratio"], others)


def overheads(rounds: int) -> None:
    rows = []
    with Arena(rounds) as arena:
        for title, job in (
            ("10,000 tiny ops, forward and backward", "chain"),
            ("a shuffled MNIST epoch through DataLoader", "loader"),
        ):
            ours, theirs = arena.race(
                {who: Entry(f"with_{who}", job) for who in ("needle", "torch")}, 1e-3
            ).values()
            rows.append([title, milliseconds(ours), milliseconds(theirs), speedup(ours, [theirs])])
    table("Milliseconds", ["work", "needle", "PyTorch", "ratio"], rows)


def convolution(rounds: int) -> None:
    for title, job, ours, turns in (
        ("An epoch of apps/mnist_cnn.py's network", "cnn", {"needle jit": ()}, min(rounds, 3)),
        (
            "A 3x3 layer on 32 images of 64 channels by 32x32: forward and both gradients",
            "conv_layer",
            {"needle jit, NCHW": (False,), "needle jit, channels last": (True,)},
            rounds,
        ),
    ):
        peers = {
            "PyTorch, NCHW": Entry("with_torch", job, (False,)),
            "PyTorch, channels last": Entry("with_torch", job, (True,)),
            "JAX jit": Entry("with_jax", job),
        }
        with Arena(turns) as arena:
            scores = arena.race(
                {who: Entry("with_needle", job, args) for who, args in ours.items()} | peers, 0.015
            )
        rows = [
            [
                who,
                milliseconds(score),
                speedup(score, map(scores.__getitem__, peers)),
                f"{score.peak_megabytes:.0f}",
            ]
            for who, score in scores.items()
        ]
        table(title, ["contestant", "ms", "vs fastest peer", "peak MB"], rows)


def limits(rounds: int) -> None:
    def pair(first: Entry, second: Entry) -> list[Score]:
        with Arena(rounds) as arena:
            return list(arena.race({"first": first, "second": second}, math.inf).values())

    early, late = pair(*(Entry("with_needle", "idle_adam", (steps,)) for steps in (100, 2000)))
    small, large = pair(
        *(Entry("with_needle", "first_call", (NETWORKS[x],)) for x in ("regression", "mlp"))
    )
    rows = [
        [
            "first call of a jitted step: regression, mlp",
            f"{milliseconds(small)} ms, {milliseconds(large)} ms",
        ],
        [
            "Adam on zero gradients: time at step 2,000 over time at step 100",
            speedup(early, [late]),
        ],
    ]
    table("Limits", ["measure", "result"], rows)
