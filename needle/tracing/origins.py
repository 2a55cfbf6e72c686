"""Whose a piece of code is, by the file that it lies in. Any code can claim any module's name."""

import abc
import functools
import sys
import typing
from enum import Enum, auto
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from needle import autograd, backend, backend_cpu, fusion, init, ops, transforms, utils


class Origin(Enum):
    CORE = auto()  # needle, up to jit. It reads only its arguments, or else tells the recording.
    LAYERS = auto()  # needle's layers and optimizers, whose globals no program changes
    NEEDLE = auto()  # the rest of it
    NUMPY = auto()  # less its random numbers
    TYPING = auto()  # Python's own machinery for checking types
    STANDARD = auto()  # the rest of Python's library
    OTHER = auto()


TRUSTED = Origin.CORE, Origin.NUMPY, Origin.TYPING  # not followed line by line
OURS = Origin.CORE, Origin.LAYERS, Origin.NEEDLE


def _place(module: ModuleType) -> Path:
    path = Path(str(module.__file__))
    return path.parent if hasattr(module, "__path__") else path


_NEEDLE, _NUMPY, _PYTHON = Path(__file__).parents[1], _place(np), _place(typing).parent
_CORE = autograd, backend, backend_cpu, fusion, init, ops, transforms, utils
# The innermost place decides.
PLACES = {
    _PYTHON: Origin.STANDARD,
    _PYTHON / "site-packages": Origin.OTHER,
    _PYTHON / "dist-packages": Origin.OTHER,
    _NUMPY: Origin.NUMPY,
    _NUMPY / "random": Origin.OTHER,
    _NEEDLE: Origin.NEEDLE,
    _NEEDLE / "nn": Origin.LAYERS,
    _NEEDLE / "optim": Origin.LAYERS,
    _NEEDLE / "torch" / "layouts.py": Origin.CORE,
    **dict.fromkeys([*map(_place, _CORE), Path(__file__).parent], Origin.CORE),
    **dict.fromkeys(map(_place, (abc, typing)), Origin.TYPING),
}


@functools.lru_cache(maxsize=4096)
def of_file(name: str) -> Origin:
    path = Path(name)
    if name.startswith("<frozen "):  # a part of the library that is built into the interpreter
        path = _PYTHON / f"{name.removeprefix('<frozen ').removesuffix('>')}.py"
    return next((PLACES[x] for x in (path, *path.parents) if x in PLACES), Origin.OTHER)


def of_code(code: CodeType) -> Origin:
    return of_file(code.co_filename)


def of_module(module: ModuleType | None) -> Origin:
    members = getattr(module, "__dict__", {})
    if getattr(members.get("__spec__"), "origin", None) == "built-in":
        return Origin.STANDARD
    return of_file(str(members.get("__file__")))


def is_immutable(kind: type) -> bool:
    """Whether this class is written in C, and lets no program change it."""
    return bool(kind.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


def module_of(value: Any) -> ModuleType | None:
    """The module that a class or a C function names as its own, if that module really holds it."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if getattr(module, "__dict__", {}).get(getattr(value, "__name__", None)) is value:
        return module
    return None


def of_class(kind: type) -> Origin:
    return of_module(module_of(kind))
