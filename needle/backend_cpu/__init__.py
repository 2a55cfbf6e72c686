"""The C++ backend. Importing it chooses an instruction set and a number of threads."""

import os

from needle.backend_cpu import extension
from needle.backend_cpu.cores import MAX_THREADS, requested_threads, usable_cores
from needle.utils.installation import in_one_line

native = extension.load()  # None if needle was installed without it


def set_num_threads(count: int) -> None:
    """Set how many threads the C++ kernels use. Results do not depend on it."""
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    if native:
        native.set_num_threads(count)


def get_num_threads() -> int:
    """Return how many threads the C++ kernels use, or 1 if they are not built."""
    return int(native.get_num_threads()) if native else 1


if native:
    instruction_sets: list[str] = native.instruction_sets()
    instruction_set = os.environ.get("NEEDLE_ISA") or instruction_sets[0]
    if instruction_set not in instruction_sets:
        problem = f"NEEDLE_ISA is {instruction_set!r}, but this CPU runs {instruction_sets}"
        raise in_one_line(ValueError(problem))
    extension.load_loops(native, instruction_set)
    set_num_threads(requested_threads() or usable_cores())
