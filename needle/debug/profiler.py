"""Time by kernel."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from needle.backend import Device
from needle.backend.protocol import Kernel


class Profile(Listener):
    """`calls` and `seconds` by kernel, and the block's `total` seconds. It prints as a table."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self.total = 0.0

    def timed(self, timings: Iterable[tuple[str, float]]) -> None:
        for name, seconds in timings:
            self.calls[name] += 1
            self.seconds[name] = self.seconds.get(name, 0) + seconds

    def wrap_kernel(self, device: Device, name: str, kernel: Kernel) -> Kernel:
        def timer(*args: Any) -> Any:
            start = time.perf_counter()
            result = kernel(*args)
            label = args[0] if name in ("map", "reduce") else name
            self.timed([(label, time.perf_counter() - start)])
            return result

        return kernel if name == "call" else timer

    def __repr__(self) -> str:
        rows = [(name, f"{self.calls[name]:,}", seconds) for name, seconds in self.seconds.items()]
        rows.sort(key=lambda row: -row[2])
        rows.append(("(Python)", "", max(0, self.total - sum(self.seconds.values()))))
        width = max(len(row[0]) for row in rows)
        lines = [f"{'kernel':{width}} {'calls':>9} {'ms':>10} {'share':>6}"]
        lines += [
            f"{name:{width}} {calls:>9} {seconds * 1e3:10.3f} {seconds / (self.total or 1):6.1%}"
            for name, calls, seconds in rows
        ]
        return "\n".join(lines)


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel that this thread runs in a `with` block, and print a table at the end.

    Kernels that `jit` has fused share a row, such as "matmul+add+relu".
    """
    result = Profile()
    with listening(result):
        start = time.perf_counter()
        yield result
        result.total = time.perf_counter() - start
    print(result)
