"""What a jitted function remembers of the calls that it could not replay."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.tracing.calls import Arguments
from needle.utils import trees

RECORDINGS_IF_RECURRING = 4  # a first step, which may make state, a steady one, and their audits
CALLS_TO_COUNT_AS_RECURRING = 32  # in a row. One return after other calls counts as well.


@dataclass
class Sighting:
    """The history of one signature."""

    last_call: int
    calls: int = 1
    recurs: bool = False
    credit: int = RECORDINGS_IF_RECURRING
    unsettled: int = 0  # recordings in a row that changed Python's state

    def has_credit(self) -> bool:
        return self.recurs and self.credit > 0


class Misses:
    """Tells a fixed set of models or shapes, which repay their recordings, from ever new ones."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.changed: dict[int | str, bool] = {}  # the arguments that last changed; True for floats
        self._last: dict[int | str, Any] = {}
        self._sightings: dict[int, Sighting] = {}
        self._stranger = Sighting(0)  # stands for all signatures, once there are too many

    def note(self, call: Arguments, number: int) -> Sighting:
        """`number` counts all the function's calls."""
        now, given = call.descriptions(), dict(enumerate(call.args)) | call.kwargs
        if now != self._last:
            differing = (key for key in now if now[key] != self._last.get(key, now[key]))
            self.changed = {key: isinstance(given[key], float | np.floating) for key in differing}
            self._last = now
        if len(self._sightings) > self.capacity:
            return self._stranger
        seen = self._sightings.setdefault(hash(call.signature), Sighting(number))
        if seen.last_call != number:
            seen.calls += 1
            seen.recurs |= number > seen.last_call + 1 or seen.calls >= CALLS_TO_COUNT_AS_RECURRING
            seen.last_call = number
        return seen

    def may_yet_recur(self, seen: Sighting) -> bool:
        only_floats = bool(self.changed) and all(self.changed.values())
        return not (seen is self._stranger or seen.recurs or only_floats)

    def explain(self, function: Callable[..., Any], call: Arguments) -> str | None:
        """Which argument stood in the way of a replay, and what to do about it."""
        if not self.changed:
            return None
        key = max(self.changed, key=self.changed.__getitem__)
        name = _parameter(function, key)
        leaves = trees.leaves(call.args[key] if isinstance(key, int) else call.kwargs[key])
        if any(isinstance(x, int | float | np.number) for x in leaves):
            return f"its argument {name} keeps changing; pass a number that changes as a tensor"
        if any(isinstance(x, Tensor | np.ndarray) for x in leaves):
            return f"the shapes of its argument {name} keep changing; pad it to a few shapes"
        return f"its argument {name} keeps changing; pass the same object, or only its tensors"


def _parameter(function: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, str):
        return f"`{key}`"
    try:
        parameter = list(inspect.signature(function).parameters.values())[key]
    except (IndexError, ValueError):  # it is among *args, or the function is written in C
        return f"at position {key}"
    is_named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return f"`{parameter.name}`" if is_named else f"at position {key}"
