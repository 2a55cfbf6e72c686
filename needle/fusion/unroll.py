"""Sets runs of small maps apart, for the backend to unroll.

Fusing them would save no memory traffic, and a loop in Python may make many thousands of them.
"""

from itertools import groupby

from needle.backend.steps import Call
from needle.fusion.ir import size

MAX_ELEMENTS = 64
MIN_RUN, MAX_RUN = 4, 2048  # maps


class Run(list[Call]):
    """A group of small maps, which no other pass takes apart or adds to."""


def _is_small_map(call: Call) -> bool:
    return call.kernel == "map" and size(call.outputs[0]) <= MAX_ELEMENTS


def find_runs(calls: list[Call]) -> list[list[Call]]:
    """A group for each run, and for each of the other calls."""
    groups: list[list[Call]] = []
    for are_small, consecutive in groupby(calls, _is_small_map):
        run = list(consecutive)
        if are_small and len(run) >= MIN_RUN:
            groups += [Run(run[i : i + MAX_RUN]) for i in range(0, len(run), MAX_RUN)]
        else:
            groups += [[call] for call in run]
    return groups
