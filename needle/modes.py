"""What the current thread is in the middle of."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Mode(threading.local):
    def __init__(self) -> None:
        self.grad = True  # whether ops record a graph
        self.wanted: set[int] | None = None  # ids of what a backward pass is after; None for all
        self.eager = False  # whether jitted functions must simply run
        self.recording: Any = None  # jit's Recording
        self.observer: Any = None  # detect_anomaly's Observer
        self.profile: Any = None
        self.saved: list[dict[str, Any]] = []


mode = Mode()


class Using:
    """Sets fields of the mode, for a `with` block or for each call of a decorated function."""

    def __init__(self, **fields: Any) -> None:
        self.fields = fields

    def __enter__(self) -> None:
        state = vars(mode)
        state["saved"].append(state.copy())
        state.update(self.fields)

    def __exit__(self, *exception: object) -> None:
        vars(mode).update(mode.saved.pop())

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Unlike a `with` block, this restores the mode wherever a Ctrl-C lands."""
        state = vars(mode)
        before = state.copy()
        try:
            state.update(self.fields)
            return function(*args, **kwargs)
        finally:
            state.update(before)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            return self.call(function, *args, **kwargs)

        return wrapper


def no_grad() -> Using:
    """Record no graph in this thread: `with no_grad():`, or `@no_grad()` on a function."""
    return Using(grad=False)


def enable_grad() -> Using:
    """Record a graph again, inside `no_grad`."""
    return Using(grad=True)
