"""Finds the Python state that a function can reach, so that a replay can tell when it changes."""

import dis
import functools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from needle.autograd import Tensor

Place = tuple[Any, Any]  # (owner, name); the name None stands for all of a list or a dict

# State past this many values, taken nearest first, is left to the audits.
MAX_VALUES = 100_000

_ATOMS = (int, float, str, bytes, type(None))
# The library classes whose attributes are followed.
_OPEN = (
    "needle.nn.", "needle.optim.", "needle.data.", "needle.distributed.",
    "needle.autograd.op.TensorOp", "types.SimpleNamespace", "argparse.Namespace",
)  # fmt: skip


def _package(module: str | None) -> str:
    return (module or "__main__").partition(".")[0]


@functools.cache
def _is_library(module: str | None) -> bool:
    """Whether code comes with Python, or with an installed package."""
    name = _package(module)
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    if name == "needle":
        return not (module or "").startswith("needle.apps")
    if name in sys.stdlib_module_names:
        return not path or path.startswith(os.path.dirname(os.path.dirname(os.__file__)))
    return name != "__main__" and ("site-packages" in path or "dist-packages" in path)


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that some code reads, and all the names that it uses, attributes included."""
    loads = {
        i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return loads.union(*(x[0] for x in inner)), set(code.co_names).union(*(x[1] for x in inner))


class Reach:
    """Walks closures, named globals, containers and objects, from some roots.

    The globals of libraries are not followed, nor the insides of most of their objects.
    """

    def __init__(self, roots: list[Any]) -> None:
        self.places: list[Place] = []
        self.tensors: dict[int, Tensor] = {}
        self._home = _package(getattr(roots[0], "__module__", None))
        self._names: set[str] = set()
        self._scopes: list[dict[str, Any]] = []  # modules, of which only named entries count
        seen: dict[int, Any] = {}
        queue, budget = deque(roots), MAX_VALUES
        while queue:
            value = queue.popleft()
            if isinstance(value, _ATOMS) or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, list | tuple | dict | deque):
                if len(value) > budget:
                    continue
                budget -= len(value)
            queue.extend(self._visit(value))

    def _foreign(self, module: str | None) -> bool:
        """The function's own package is never foreign, even if it is installed."""
        return _is_library(module) and (_package(module) != self._home or self._home == "needle")

    def _watch(self, owner: Any, names: Iterable[str]) -> Iterator[Any]:
        for name in names:
            self.places.append((owner, name))
            try:
                yield owner[name] if isinstance(owner, dict) else getattr(owner, name)
            except (KeyError, AttributeError, ValueError):  # the last is an empty cell
                continue

    def _visit(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, ModuleType):
            if not self._foreign(value.__name__):
                self._scopes.append(vars(value))
                yield from self._watch(vars(value), self._names & vars(value).keys())
        elif isinstance(value, type):
            for kind in (kind for kind in value.__mro__ if not self._foreign(kind.__module__)):
                members = dict(vars(kind))
                data = [
                    k for k, v in members.items() if not hasattr(v, "__get__") and k[:2] != "__"
                ]
                yield from self._watch(kind, data)
                yield from (
                    v for k, v in members.items() if k != "__init__" and hasattr(v, "__get__")
                )
        else:
            yield from self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            yield from self._watch(cell, ["cell_contents"])
        if self._foreign(function.__globals__.get("__name__")):
            return
        yield from (function.__defaults__, function.__kwdefaults__)
        loads, names = _names(function.__code__)
        for scope in self._scopes:
            yield from self._watch(scope, (names - self._names) & scope.keys())
        self._names |= names
        yield from self._watch(function.__globals__, loads & function.__globals__.keys())

    def _visit_object(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | dict):
            self.places.append((value, None))
        if isinstance(value, list | tuple | dict | deque):
            yield from list(value.values() if isinstance(value, dict) else value)
        kind = type(value)
        if hasattr(kind, "_jitted"):
            yield value.__wrapped__
        elif not self._foreign(kind.__module__):
            yield from (kind, getattr(value, "__dict__", None))
            bases = (base for base in kind.__mro__ if not self._foreign(base.__module__))
            slots = (name for base in bases for name in vars(base).get("__slots__", ()))
            yield from self._watch(value, [name for name in slots if name[:2] != "__"])
        elif any(f"{base.__module__}.{base.__name__}".startswith(_OPEN) for base in kind.__mro__):
            yield vars(value)
