"""The races under strain: at ten times the size, for memory, and with a busy core."""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Iterator

from benchmarks import model_races, races
from benchmarks.harness import Arena, Entry, Score, memory, milliseconds, speedup, table
from benchmarks.models import MODELS
from benchmarks.workloads import NETWORKS

MLP = NETWORKS["mlp"]._replace(steps=60)
LARGE_NETWORKS = {
    "mlp, 10x the width": MLP._replace(widths=(784, 4000, 10)),
    "mlp, 10x the batch": MLP._replace(batch=1000),
    "regression, 10x the width": NETWORKS["regression"]._replace(widths=(117, 160, 80, 1)),
}


def _against_the_best(name: str, scores: dict[str, Score]) -> list[str]:
    ours, peers = scores["needle jit"], [who for who in scores if "needle" not in who]
    best = min(peers, key=lambda who: scores[who].seconds)
    times = milliseconds(ours), f"{milliseconds(scores[best])}, {best}"
    ratios = speedup(ours, [scores[best]]), speedup(scores["needle eager"], [scores["PyTorch"]])
    return [
        name,
        *times,
        *ratios,
        *(memory(scores[x]) for x in ("needle jit", "PyTorch", "JAX jit")),
    ]


def ten_times(rounds: int) -> None:
    rows = []
    for name, net in LARGE_NETWORKS.items():
        with Arena(rounds) as arena:
            scores = arena.race(races.trainers(net, {}), races.LOSS_TOLERANCE)
        rows.append(_against_the_best(name, scores))
    for name, sizes in MODELS.items():
        large = sizes._replace(batch=10 * sizes.batch)
        scores = model_races.race(large, model_races.CONTESTANTS, rounds)
        rows.append(_against_the_best(f"{name}, 10x the batch", scores))
    header = ["", "jit, ms", "fastest peer, ms", "jit vs that", "eager vs PyTorch"]
    table("At ten times the size", [*header, "jit, MB", "PyTorch, MB", "JAX, MB"], rows)


def peak_memory(rounds: int) -> None:
    rows = []
    networks = (32, 32, 64, 64, 128, 128), (16,) * 6, (32,) * 6
    for widths, keeps_loss in itertools.product(networks, (False, True)):
        entries = {
            "needle": Entry("with_needle", "plain_loop", (widths, keeps_loss)),
            "needle.torch": Entry("with_needle", "plain_loop", (widths, keeps_loss, True)),
            "PyTorch": Entry("with_torch", "plain_loop", (widths, keeps_loss)),
        }
        with Arena(min(rounds, 2)) as arena:
            scores = arena.race(entries, model_races.LOSS_TOLERANCE)
        total = "`total += loss`" if keeps_loss else "`total += loss.item()`"
        rows.append(["-".join(map(str, widths)), total, *map(memory, scores.values())])
    title = "Peak MB of the process (the part added after its imports), without jit"
    table(title, ["channels", "the loop keeps", *entries], rows)


def _spin(core: int) -> None:
    os.sched_setaffinity(0, {core})
    while True:
        pass


@contextlib.contextmanager
def _last_core_shared() -> Iterator[None]:
    """A process that always wants that core, and so gets half of it from a contestant that does."""
    core = max(os.sched_getaffinity(0))
    rival = multiprocessing.get_context("spawn").Process(target=_spin, args=(core,), daemon=True)
    rival.start()
    try:
        yield
    finally:
        rival.kill()


def busy_core(rounds: int) -> None:
    if not hasattr(os, "sched_setaffinity"):
        print("\nA busy core: skipped, since this system cannot pin a process")
        return
    everyone, gpt = races.trainers(MLP, {}), MODELS["gpt"]
    groups = {
        "mlp, 60 steps": [everyone[x] for x in ("needle jit", "PyTorch", "JAX scan")],
        "gpt": [model_races.entry(x, gpt) for x in ("needle jit", "PyTorch", "JAX jit")],
    }
    names, columns = ["needle jit", "needle jit, one thread", "PyTorch", "JAX"], {}
    for title, (ours, *theirs) in groups.items():
        alone = ours._replace(environment={"NEEDLE_NUM_THREADS": "1"})
        entries = dict(zip(names, [ours, alone, *theirs], strict=True))
        with Arena(rounds) as arena:
            columns[title] = arena.race(entries, races.LOSS_TOLERANCE)
            with _last_core_shared():
                columns[f"{title}, busy"] = arena.race(entries, races.LOSS_TOLERANCE)
    rows = [[who, *(milliseconds(scores[who]) for scores in columns.values())] for who in names]
    table("Milliseconds, and the same with one core half taken", ["", *columns], rows)
