"""Runs the benchmarks, and prints Markdown tables."""

import argparse
import os
from pathlib import Path

from benchmarks import ablation, programs, races

SECTIONS = {
    section.__name__: section
    for section in (
        races.training, races.one_thread, races.avx2, races.limits, ablation.passes, races.matmul,
        races.overheads, races.convolution, programs.whole_run, programs.footprint, programs.mpi,
    )
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"by default all: {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contestant gets")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the training times")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}")
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they hold numpy below its real speed
        os.environ.pop(name, None)
    for name in options.sections or SECTIONS:
        results = SECTIONS[name](options.rounds)
        if name == "training" and options.chart:
            from benchmarks import chart

            chart.draw(results, options.chart)
