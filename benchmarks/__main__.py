"""Runs the benchmarks, and prints Markdown tables."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from benchmarks import races

SECTIONS: dict[str, Callable[[int], Any]] = {
    f.__name__: f
    for f in (
        races.training,
        races.one_thread,
        races.avx2,
        races.matmul,
        races.overheads,
        races.convolution,
        races.passes,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they hold numpy below its real speed
        os.environ.pop(name, None)
    for name in options.sections or SECTIONS:
        SECTIONS[name](options.rounds)
