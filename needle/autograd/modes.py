"""The state of the current thread: whether it builds a graph, and who listens."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from needle.autograd.listener import Listener
from needle.utils.arguments import with_settings
from needle.utils.generators import stepwise

if TYPE_CHECKING:
    from needle.autograd.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")


class Mode(threading.local):
    def __init__(self) -> None:
        self.grad = True  # whether ops build a graph
        self.wanted: set[Tensor] | None = None  # what a backward pass is after; None for all
        self.in_backward = False  # whether gradient rules are being called by such a pass
        self.variables: dict[Tensor, Any] | None = None  # in a transform: what each stands for
        self.every_op = False  # whether each op must really run, with no shortcut in its place
        self.recorded = False  # whether jit is recording
        self.generator: Any = None  # what random draws come from; None for np.random
        self.listeners: tuple[Listener, ...] = ()
        self.saved: list[dict[str, Any]] = []


mode = Mode()


class Using:
    """Sets fields of the mode, for a `with` block or for each call of a decorated function."""

    state: Any = mode
    _restore: Any = staticmethod(dict.update)

    def __init__(self, **fields: Any) -> None:
        self.fields = fields

    def __enter__(self) -> None:
        state = vars(self.state)
        state["saved"].append(state.copy())
        state.update(self.fields)

    def __exit__(self, *exception: object) -> None:
        self._restore(vars(self.state), self.state.saved.pop())

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Unlike a `with` block, this restores the mode wherever a Ctrl-C lands."""
        state = vars(self.state)
        before = state.copy()
        try:
            state.update(self.fields)
            return function(*args, **kwargs)
        finally:
            self._restore(state, before)

    def _new_caller(self) -> Callable[..., Any]:
        """A generator keeps its own mode between steps, since it may yield in a `with` block."""
        own = copy.copy(self)
        own.fields = self.fields | {"saved": []}

        def step(resume: Callable[..., Any], *args: Any) -> Any:
            try:
                return resume(*args)
            finally:
                own.fields = {name: getattr(self.state, name) for name in own.fields}

        return lambda *args: own.call(step, *args)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            return self.call(function, *args, **kwargs)

        return functools.wraps(function)(stepwise(function, self._new_caller) or wrapper)

    def __repr__(self) -> str:
        return with_settings(self, self.fields)


def listening(listener: Listener, **fields: Any) -> Using:
    """Add a listener to those that this thread has now."""
    return Using(listeners=(*mode.listeners, listener), **fields)


def no_grad() -> Using:
    """Stop recording the computational graph in this thread, for evaluation or a weight update.

    Use it as `with no_grad():`, or as the decorator `@no_grad()`. On a generator or an async
    function, it applies only while the body runs.
    """
    return Using(grad=False)


def enable_grad() -> Using:
    """Record the graph again inside `no_grad`. It is a context manager and a decorator."""
    return Using(grad=True)


def is_in_graph(*operands: object) -> bool:
    """Whether an op on these operands would be recorded in the graph."""
    for x in operands:
        if getattr(x, "requires_grad", False):
            return mode.grad
    return False
