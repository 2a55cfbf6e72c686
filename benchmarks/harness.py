"""Times contestants, each in a process of its own.

They take turns, round after round, so that a busy spell on the machine falls on all of them.
"""

import contextlib
import importlib
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

SAMPLE_SECONDS = 0.2
SETTLE_SECONDS = 0.15  # for the last contestant's threads to stop spinning


class Job(NamedTuple):
    run: Callable[[], object]
    # Read after the first run, and compared between the contestants that have one.
    result: Callable[[], float | None] = lambda: None
    # Entered around all the runs of a sample, as `no_grad` is around a loop.
    mode: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


class Entry(NamedTuple):
    """`function(*args)`, from a module of `contestants`, makes the job."""

    module: str
    function: str
    args: tuple[Any, ...] = ()
    environment: Mapping[str, str] = {}


class Score(NamedTuple):
    seconds: float
    peak_megabytes: float
    import_megabytes: float  # the peak before the job was made


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        import resource  # which Windows lacks

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage would also count the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _serve(pipe: Any, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    if "CORES" in environment:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(environment["CORES"])])
    for entry in iter(pipe.recv, None):
        if isinstance(entry, Entry):
            module = importlib.import_module(f"benchmarks.contestants.{entry.module}")
            imported = peak_megabytes()
            job: Job = getattr(module, entry.function)(*entry.args)
            with job.mode():
                job.run()
                pipe.send(job.result())
            continue
        with job.mode():
            start, runs = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS or not runs:
                job.run()
                runs += 1
        pipe.send((elapsed / runs, peak_megabytes(), imported))


class Arena:
    """Keeps a process for each contestant, from one race to the next."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.pipes: dict[str, Any] = {}

    def __enter__(self) -> "Arena":
        return self

    def __exit__(self, *exception: object) -> None:
        for pipe in self.pipes.values():
            with contextlib.suppress(BrokenPipeError):
                pipe.send(None)
        for process in multiprocessing.active_children():
            process.join()

    def _ask(self, name: str, entry: Entry, message: Any) -> Any:
        if name not in self.pipes:
            context = multiprocessing.get_context("spawn")
            self.pipes[name], theirs = context.Pipe()
            context.Process(target=_serve, args=(theirs, dict(entry.environment))).start()
            theirs.close()
        self.pipes[name].send(message)
        return self.pipes[name].recv()

    def race(self, entries: Mapping[str, Entry], tolerance: float) -> dict[str, Score]:
        """Each sample is a mean over many runs, and a contestant's score is its best sample."""
        results = {name: self._ask(name, entry, entry) for name, entry in entries.items()}
        values = [x for x in results.values() if x is not None] or [0]
        if any(map(math.isnan, values)) or max(values) - min(values) > tolerance * abs(max(values)):
            raise RuntimeError(f"the contestants' results differ: {results}")
        samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in entries}
        for _ in range(self.rounds):
            for name, entry in entries.items():
                time.sleep(SETTLE_SECONDS)
                samples[name].append(self._ask(name, entry, "sample"))
        return {name: Score(min(s)[0], *s[-1][1:]) for name, s in samples.items()}


def milliseconds(score: Score) -> str:
    return f"{score.seconds * 1e3:.3g}" if score.seconds < 1 else f"{score.seconds * 1e3:.0f}"


def speedup(ours: Score, peers: Iterable[Score]) -> str:
    return f"{min(peer.seconds for peer in peers) / ours.seconds:.2f}x"


def memory(score: Score) -> str:
    return f"{score.peak_megabytes:.0f} ({score.peak_megabytes - score.import_megabytes:.0f})"


def table(title: str, header: list[str], rows: list[list[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
