"""Gives functions the names that they go by, since pickle stores a function as its name."""

import sys
from types import FunctionType, ModuleType
from typing import Any


def _is_at_its_name(x: Any) -> bool:
    found: Any = sys.modules.get(x.__module__)
    for part in x.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is x


def name_members(owner: Any, seen: set[int]) -> None:
    """Rename each lambda, closure and generated class in a module or a class of needle.torch."""
    is_class = isinstance(owner, type)
    module = owner.__module__ if is_class else owner.__name__
    if id(owner) in seen or not module.startswith("needle.torch"):
        return
    seen.add(id(owner))
    for name, member in list(vars(owner).items()):
        x = member.__func__ if isinstance(member, staticmethod) else member
        is_ours = isinstance(x, FunctionType | type) and x.__module__.startswith("needle.")
        if is_ours and not _is_at_its_name(x):
            x.__module__, x.__name__ = module, name
            x.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
        if isinstance(x, type | ModuleType):
            name_members(x, seen)
