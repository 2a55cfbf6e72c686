"""What each of jit's passes wins.

The effects are smaller than a shared machine's noise, so the variants run in one process, an epoch
each in turn, and the figure is the median of the paired ratios.
"""

import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness import table
from benchmarks.workloads import NETWORKS, Network

CASES = {
    **{name: NETWORKS[name] for name in ("mlp", "regression", "deep, Adam")},
    "1000-1000-10, batch 8, SGD": Network((1000, 1000, 10), 8, 50, "sgd", 0.001),
    "20-256-256-256-10, batch 8192, SGD": Network((20, 256, 256, 256, 10), 8192, 3, "sgd", 0.01),
    "softmax, on `ndl.Tensor` batches": NETWORKS["softmax"],
}

# What stands in for each pass, given the pass itself and its arguments.
WITHOUT: dict[str, Callable[..., Any]] = {
    "drop_dead_work": lambda run, calls, private: calls,
    "fuse": lambda run, calls: [[call] for call in calls],
    "keep_in_tiles": lambda run, groups, private: run(groups, set()),
    "plan_buffers": lambda run, groups, sizes: run([[c for g in groups for c in g]], sizes),
    "find_descent": lambda run, product, maps: None,
}


def passes(rounds: int) -> None:
    import needle as ndl
    from benchmarks.contestants.with_needle import train
    from needle.tracing import passes as module

    rows = []
    for name, net in CASES.items():
        leaf = ndl.Tensor if "Tensor" in name else None
        jobs = [train(net, True, leaf) for _ in range(len(WITHOUT) + 1)]
        jobs[0].run()
        for job, (left_out, stand_in) in zip(jobs[1:], WITHOUT.items(), strict=True):
            with mock.patch.object(module, left_out, partial(stand_in, getattr(module, left_out))):
                job.run()
        times, deadline = [], time.perf_counter() + rounds
        while time.perf_counter() < deadline or len(times) < rounds:
            times.append([timeit.timeit(job.run, number=1) for job in jobs])
        ratios = np.median(np.divide(times, np.array(times)[:, :1]), axis=0)[1:]
        rows.append([name, *(f"{ratio:.2f}x" for ratio in ratios)])
    table("Time without each of jit's passes, over time with it", ["network", *WITHOUT], rows)
