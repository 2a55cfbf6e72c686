"""Finds the device that a function computes on, before it has run, for its array arguments."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from needle.autograd import Tensor
from needle.backend import Device

MAX_VALUES, MAX_ITEMS = 2000, 16  # to look at, in all and in one container
_EMPTY = CellType()


def _neighbours(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        names = value.__code__.co_names
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY]
        return [*cells, *(value.__globals__[x] for x in names if x in value.__globals__)]
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return *value.args, *value.keywords.values(), value.func
    if isinstance(value, list | tuple | dict):
        return itertools.islice(value.values() if isinstance(value, dict) else value, MAX_ITEMS)
    return () if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {}).values()


def device_near(roots: list[Any]) -> Device | None:
    """That of the nearest tensor. A wrong guess is no wrong result: mixing devices is an error."""
    queue = deque(roots)
    for _ in range(MAX_VALUES):
        if not queue:
            break
        if isinstance(value := queue.popleft(), Tensor):
            return value.device
        queue.extend(_neighbours(value))
    return None
