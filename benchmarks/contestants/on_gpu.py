"""Makes another contestant wait for the GPU, so that a run is timed to its end."""

import importlib
from typing import Any

from benchmarks.harness import Job


def synchronized(module: str, function: str, *args: Any) -> Job:
    job: Job = getattr(importlib.import_module(f"{__package__}.{module}"), function)(*args)
    if module == "with_needle":
        wait = importlib.import_module("cupy").cuda.get_current_stream().synchronize
    elif module == "with_torch":
        wait = importlib.import_module("torch").cuda.synchronize
    else:
        return job  # JAX's jobs wait as they are

    def run() -> None:
        job.run()
        wait()

    return job._replace(run=run)
