"""Every row of op_rows.py, through `ndl` and `needle.torch`, against PyTorch."""

import multiprocessing
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import op_rows
from benchmarks.contestants.ops import SIZES, Times, time_rows
from benchmarks.harness import SETTLE_SECONDS, table

OURS, PEER = ("needle", "needle.torch"), "torch"
FLOORS = {"small": 0.4, "large": 0.7}  # cases below these are listed

Row = dict[str, str]  # the code for each library that has it


class Case(NamedTuple):
    group: str
    code: str
    library: str
    size: str
    passes: str
    seconds: float
    ratio: float  # PyTorch's time over ours


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


def rows_by_group() -> dict[str, list[Row]]:
    groups = {
        group: [dict.fromkeys((*OURS, PEER), code) for code in _lines(text)]
        for group, text in op_rows.SHARED.items()
    }
    groups["only in needle.torch"] = [
        dict.fromkeys(("needle.torch", PEER), code) for code in _lines(op_rows.TORCH_ONLY)
    ]
    groups["only in ndl"] = [
        dict(zip(("needle", PEER), line.split(" -> "), strict=True))
        for line in _lines(op_rows.NEEDLE_ONLY)
    ]
    return groups


def _cases(group: str, size: str, row: Row, samples: dict[str, list[Times]]) -> Iterator[Case]:
    peer = samples[PEER]
    for library in OURS:
        if not (ours := samples.get(library)):
            continue
        if None not in (ours[0].shape, peer[0].shape) and ours[0].shape != peer[0].shape:
            raise RuntimeError(f"{row[library]}: the shapes differ, {ours[0]} and {peer[0]}")
        for i, passes in enumerate(("forward", "with backward")):
            if ours[0][i] and peer[0][i]:
                best, theirs = (min(x[i] for x in times) for times in (ours, peer))  # type: ignore
                yield Case(group, row[library], library, size, passes, best, theirs / best)


def race(rounds: int, pattern: str) -> list[Case]:
    """Each library has a process. They take turns, a group of rows at a time."""
    context, cases = multiprocessing.get_context("spawn"), []
    pools = {library: context.Pool(1) for library in (*OURS, PEER)}
    for group, listed in rows_by_group().items():
        rows = [x for x in listed if re.search(pattern, f"{group}: {' '.join(x.values())}")]
        for size in SIZES if rows else ():
            samples: list[dict[str, list[Times]]] = [defaultdict(list) for _ in rows]
            for library in [*rows[0]] * rounds:
                codes = [row[library] for row in rows]
                times = pools[library].apply(time_rows, (library, size, codes))
                for held, new in zip(samples, times, strict=True):
                    held[library].append(new)
                time.sleep(SETTLE_SECONDS / 10)
            for row, held in zip(rows, samples, strict=True):
                cases += _cases(group, size, row, held)
    for pool in pools.values():
        pool.terminate()
    return cases


def _means(cases: list[Case]) -> list[str]:
    chosen = (
        [x.ratio for x in cases if (x.size, x.library) == (size, library)]
        for size in SIZES
        for library in OURS
    )
    return [f"{geometric_mean(ratios):.2f}x" if ratios else "" for ratios in chosen]


def ops(rounds: int, pattern: str = "") -> list[Case]:
    """With a `pattern`, only the rows that it matches are timed, and all their cases are listed."""
    cases = race(min(rounds, 3), pattern)
    parts = {x.group: [y for y in cases if y.group == x.group] for x in cases}
    for passes in "forward", "with backward":
        parts[f"**all, {passes}**"] = [x for x in cases if x.passes == passes]
    parts["**all**"] = cases
    table(
        f"PyTorch's time over needle's: geometric means of {len(cases):,} cases",
        ["", *(f"{size}: {library}" for size in SIZES for library in OURS)],
        [[name, *_means(part)] for name, part in parts.items()],
    )
    listed = [x for x in cases if pattern or x.ratio < FLOORS[x.size]]
    table(
        f"{len(listed)} cases" + ("" if pattern else f" below their floors, {FLOORS}"),
        ["row", "library", "size", "passes", "microseconds", "ratio"],
        [
            [
                f"`{x.code}`".replace("|", r"\|"),
                *x[2:5],
                f"{x.seconds * 1e6:,.1f}",
                f"{x.ratio:.2f}x",
            ]
            for x in sorted(listed, key=lambda x: x.ratio)
        ],
    )
    return cases
