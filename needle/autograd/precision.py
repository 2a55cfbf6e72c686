"""The precision of float32 matrix products."""

import threading
from typing import Any

from needle.autograd.modes import Using


class Precision(threading.local):
    # Whether products may round their operands. This is the default for all threads, which
    # `autocast` hides for a while with an attribute of one thread's.
    bfloat16 = False

    def __init__(self) -> None:
        self.saved: list[dict[str, Any]] = []


precision = Precision()


class autocast(Using):
    """Let float32 matrix products in this thread round their operands to bfloat16, for speed.

    Use it in a `with` block, or as `@autocast()`. Sums, results and weights stay float32. A
    gradient has the precision of its forward pass, wherever `backward()` is called.

    >>> from needle import tensor
    >>> x = tensor([[1.001]], device="cpu_numpy")
    >>> with autocast():
    ...     (x @ x).item()
    1.0
    """

    state = precision

    def __init__(self, enabled: bool = True) -> None:
        if callable(enabled):
            raise TypeError("autocast needs its brackets: write @autocast()")
        super().__init__(bfloat16=bool(enabled))

    def _restore(self, state: dict[str, Any], before: dict[str, Any]) -> None:
        state.update(before)
        if "bfloat16" not in before:
            state.pop("bfloat16", None)
