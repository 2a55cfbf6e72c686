"""What each of jit's passes wins.

The effects are smaller than a shared machine's noise, so all versions run in one process, an epoch
or a step each in turn, and the figure is the median of the paired ratios.
"""

import pkgutil
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness import table
from benchmarks.workloads import NETWORKS

CASES = "mlp", "regression", "deep, Adam"

# By module and name: what stands in for each pass, given the pass itself and its arguments.
WITHOUT: dict[str, Callable[..., Any]] = {
    "simplify.eliminate_dead_code": lambda run, calls, private: calls,
    "simplify.eliminate_common_subexpressions": lambda run, calls, private: calls,
    "fuse.fuse": lambda run, calls: [[call] for call in calls],
    "loops.find_loops": lambda run, groups: [stage for x in groups for stage in run([x])],
    "fuse.keep_in_tiles": lambda run, groups, private: run(groups, set()),
    "memory_planning.plan_buffers": lambda run, uses, sizes: run([set().union(*uses)], sizes),
    "fuse.match_sgd_update": lambda run, product, maps: None,
}


def passes(rounds: int) -> None:
    from benchmarks import models
    from benchmarks.contestants.with_needle import model_step, train

    makers = {name: partial(train, NETWORKS[name], True) for name in CASES}
    makers |= {name: partial(model_step, sizes, True) for name, sizes in models.MODELS.items()}
    rows = []
    for name, make in makers.items():
        jobs = [make()]
        jobs[0].run()
        for left_out, stand_in in WITHOUT.items():
            path = f"needle.fusion.{left_out}"
            with mock.patch(path, partial(stand_in, pkgutil.resolve_name(path))):
                jobs.append(make())
                jobs[-1].run()
        times, deadline = [], time.perf_counter() + rounds
        while time.perf_counter() < deadline or len(times) < rounds:
            times.append([timeit.timeit(job.run, number=1) for job in jobs])
        ratios = np.median(np.divide(times, np.array(times)[:, :1]), axis=0)[1:]
        rows.append([name, *(f"{ratio:.2f}x" for ratio in ratios)])
    names = [path.partition(".")[2] for path in WITHOUT]
    table("Time without each of jit's passes, over time with it", ["network", *names], rows)
