"""Which code need not be traced, and which objects hide no state. Anything not listed may.

Code is identified by the file that it comes from, since any code can claim any module's name.
"""

import abc
import collections
import functools
import inspect
import operator
import re
import sys
import types
import typing
import weakref
from enum import Enum, auto
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from needle import (
    autograd,
    backend,
    backend_cpu,
    fusion,
    init,
    numpy_adapter,
    ops,
    transforms,
    utils,
)


class Origin(Enum):
    CORE = auto()  # needle, up to jit. It reads only its arguments, or else tells the recording.
    LAYERS = auto()  # needle's layers and optimizers, whose globals no program changes
    NEEDLE = auto()  # the rest of it
    NUMPY = auto()  # except numpy.random
    TYPING = auto()  # Python's own machinery for checking types
    STANDARD = auto()  # the rest of Python's library
    OTHER = auto()


TRUSTED = Origin.CORE, Origin.NUMPY, Origin.TYPING  # not traced line by line
FIRST_PARTY = Origin.CORE, Origin.LAYERS, Origin.NEEDLE


def _location(module: ModuleType) -> Path:
    path = Path(str(module.__file__))
    return path.parent if hasattr(module, "__path__") else path


_NEEDLE, _NUMPY, _PYTHON = Path(__file__).parents[2], _location(np), _location(typing).parent
_CORE = autograd, backend, backend_cpu, fusion, init, numpy_adapter, ops, transforms, utils
# The innermost path decides.
ORIGINS = {
    _PYTHON: Origin.STANDARD,
    _PYTHON / "site-packages": Origin.OTHER,
    _PYTHON / "dist-packages": Origin.OTHER,
    _NUMPY: Origin.NUMPY,
    _NUMPY / "random": Origin.OTHER,
    _NEEDLE: Origin.NEEDLE,
    _NEEDLE / "nn": Origin.LAYERS,
    _NEEDLE / "optim": Origin.LAYERS,
    _NEEDLE / "torch" / "layouts.py": Origin.CORE,
    _NEEDLE / "torch" / "wrappers.py": Origin.CORE,
    **dict.fromkeys([*map(_location, _CORE), _NEEDLE / "tracing"], Origin.CORE),
    **dict.fromkeys(map(_location, (abc, typing)), Origin.TYPING),
}


@functools.lru_cache(maxsize=4096)
def origin_of_file(name: str) -> Origin:
    path = Path(name)
    if name.startswith("<frozen "):  # a part of the library that is built into the interpreter
        path = _PYTHON / f"{name.removeprefix('<frozen ').removesuffix('>')}.py"
    return next((ORIGINS[x] for x in (path, *path.parents) if x in ORIGINS), Origin.OTHER)


def origin_of_code(code: CodeType) -> Origin:
    return origin_of_file(code.co_filename)


def origin_of_module(module: ModuleType | None) -> Origin:
    members = getattr(module, "__dict__", {})
    if getattr(members.get("__spec__"), "origin", None) == "built-in":
        return Origin.STANDARD
    return origin_of_file(str(members.get("__file__")))


def is_immutable(kind: type) -> bool:
    """Whether this class is written in C, and lets no program change it."""
    return bool(kind.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


def module_of(value: Any) -> ModuleType | None:
    """The module that a class or a C function names as its own, if that module really holds it."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if getattr(module, "__dict__", {}).get(getattr(value, "__name__", None)) is value:
        return module
    return None


def origin_of_class(kind: type) -> Origin:
    return origin_of_module(module_of(kind))


def has_only_trusted_code(kind: type) -> bool:
    """False too for one of the core's classes on which a program has put a method of its own."""
    if origin_of_class(kind) not in TRUSTED:
        return is_immutable(kind)
    members = {name: x for base in kind.__mro__[::-1] for name, x in vars(base).items()}
    del members["__repr__"]  # which reprlib may have wrapped
    functions = [f for x in members.values() if inspect.isfunction(f := getattr(x, "fget", x))]
    return all(origin_of_code(f.__code__) in TRUSTED for f in functions)


_PURE_MODULES = {
    "builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools",
    "collections", "_collections", "bisect", "_bisect", "heapq", "_heapq", "types", "copy",
}  # fmt: skip
# The exceptions, in those modules and in trusted code.
_IMPURE = {
    "id", "print", "input", "open", "eval", "exec", "globals", "locals", "breakpoint", "__import__",
    "manual_seed", "get_rng_state", "set_rng_state", "set_num_threads", "get_num_threads",
    "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "save", "savetxt", "savez",
    "savez_compressed", "seterr", "datetime64",
}  # fmt: skip

NUMPY_FUNCTIONS = np.ufunc, type(np.sum)
IMPURE_METHODS = {"tofile", "dump"}  # of arrays

# These read or write attributes under names that are not in the bytecode.
REFLECTIVE = (
    getattr,
    hasattr,
    setattr,
    delattr,
    vars,
    dir,
    operator.attrgetter,
    operator.methodcaller,
)
REFLECTIVE_ATTRIBUTES = {
    "__dict__", "__getattribute__", "__setattr__", "__delattr__", "__getstate__", "__reduce__",
    "__reduce_ex__", "__get__", "__set__", "format", "format_map",
}  # fmt: skip

CONSTANTS = (
    int, float, complex, str, bytes, range, slice, np.generic, np.dtype, re.Pattern,
    types.NoneType, types.EllipsisType, types.NotImplementedType, types.UnionType,
    types.GenericAlias, types.CodeType, typing.TypeVar, typing.ParamSpec,
)  # fmt: skip
CONTAINERS = list, tuple, dict, set, frozenset, collections.deque
_TRANSPARENT = {
    object, types.SimpleNamespace, typing.Generic, collections.OrderedDict, collections.defaultdict,
    *CONSTANTS, *CONTAINERS, bool,
}  # fmt: skip
_WEAK = {weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet, weakref.finalize}
_INTERPRETER_TYPES = {x for x in vars(types).values() if isinstance(x, type)}
_NATIVE_ROUTINES = (
    types.BuiltinFunctionType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
)
_FIELD = type(vars(collections.namedtuple("Record", "field"))["field"])  # of any named tuple


def is_native(function: Any) -> bool:
    """Whether this is a routine or a descriptor with no Python code to trace."""
    if isinstance(function, types.FunctionType | property | staticmethod | classmethod):
        return False
    is_routine = inspect.isroutine(function) or inspect.isdatadescriptor(function)
    return is_routine and not is_transparent(type(function))


def _owner(member: Any) -> Any:
    return getattr(member, "__objclass__", None) or getattr(member, "__self__", None)


def is_transparent(kind: type) -> bool:
    """Whether all that an instance holds is in its attributes and its items.

    A class that is written in C can keep more, as a random generator, an iterator or a file does.
    """
    return _are_transparent(kind.__mro__)


@functools.lru_cache(maxsize=1024)
def _are_transparent(bases: tuple[type, ...]) -> bool:
    return _WEAK.isdisjoint(bases) and all(
        base in _TRANSPARENT
        or issubclass(base, BaseException | np.generic | np.dtype)
        or not any(
            isinstance(x, _NATIVE_ROUTINES) and _owner(x) is base for x in vars(base).values()
        )
        for base in bases
    )


def is_pure(function: Any) -> bool:
    """For a function or a class whose code is not traced: whether it reads only its arguments."""
    if type(function) in (_FIELD, types.MemberDescriptorType, np.ufunc):
        return True
    if getattr(function, "__name__", None) in _IMPURE:
        return False
    if isinstance(function, types.FunctionType):
        return origin_of_code(function.__code__) in TRUSTED
    owner = getattr(function, "__objclass__", function)
    if isinstance(owner, type) and owner in _INTERPRETER_TYPES:
        return True
    if (module := module_of(owner)) is None:
        return False
    origin = origin_of_module(module)
    return origin in TRUSTED or (origin is Origin.STANDARD and module.__name__ in _PURE_MODULES)
