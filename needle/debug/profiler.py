"""Time by kernel."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from needle import devices
from needle.devices import Kernel
from needle.modes import Using


class Profile:
    """`calls` and `seconds` by kernel, and the block's `total` seconds. It prints as a table."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self.total = 0.0

    def add_all(self, timings: Iterable[tuple[str, float]]) -> None:
        for name, seconds in timings:
            self.calls[name] += 1
            self.seconds[name] = self.seconds.get(name, 0) + seconds

    def _timed(self, name: str, kernel: Kernel) -> Kernel:
        def timer(*args: Any) -> Any:
            start = time.perf_counter()
            result = kernel(*args)
            label = args[0] if name in ("map", "reduce") else name
            self.add_all([(label, time.perf_counter() - start)])
            return result

        return kernel if name == "call" else timer

    def __str__(self) -> str:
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
    """Time this thread's kernels, and print a table at the end of the block.

    Kernels that `jit` has fused share a row, such as "matmul+add+relu".
    """
    result = Profile()
    with ExitStack() as stack:
        for device in devices.DEVICES.values():
            stack.enter_context(device.tapped(result._timed))
        stack.enter_context(Using(profile=result))
        start = time.perf_counter()
        yield result
        result.total = time.perf_counter() - start
    print(result)
