"""Guards: the places in Python's state that a call has read, each with the value that it held.

An object is from outside if the call got it from such a place. When one is let loose, by being
passed on, iterated or the like, code that is not followed may do anything with it. So all of a
container is then guarded, and an object that could hide state is the culprit: it rules out replay.
"""

import functools
import inspect
import math
import operator
from collections import OrderedDict, defaultdict
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.backend_cpu import native
from needle.tracing.guards import trust
from needle.tracing.guards.trust import OURS, TRUSTED, Origin

# In the place of a name, for `native.snapshot`: an object's contents, all that is in its __dict__,
# its length, and its class. For a class and its bases: all their members, or else the outline,
# which is the names of the members, and the special methods that Python calls unasked.
ALL, ATTRIBUTES, LENGTH, CLASS = None, dict, ..., type
MEMBERS, OUTLINE = NotImplemented, object
UNKNOWN: Any = object()  # the result of a look-up that Python code or an error would decide
# All that needle itself stores on a tensor.
TENSOR_FIELDS = frozenset(
    name
    for kind in Tensor.__mro__
    for name in (*inspect.get_annotations(kind), *vars(kind))
    if not callable(getattr(kind, name, None))
)

_NO_ATTRIBUTES: Any = MappingProxyType({})
_PYTHONS = Origin.STANDARD, Origin.TYPING
_LAYOUT = {"shape", "ndim", "dtype", "size"}
_BYTES_AN_ITEM = 64  # comparing this much of an array costs about as much as one item of a list


def _in_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return UNKNOWN


def _attributes(owner: Any) -> Any:
    """The object's `__dict__`, without asking its `__getattr__`."""
    if _in_class(type(owner), "__dict__") is UNKNOWN:
        return _NO_ATTRIBUTES
    return object.__getattribute__(owner, "__dict__")


def _is_builtin(kind: type) -> bool:
    """A class such as `list` or `str`, whose instances have no attributes of their own."""
    return trust.is_immutable(kind) and kind.__module__ == "builtins" and not kind.__dictoffset__


class Guards:
    def __init__(self) -> None:
        self.snapshots: dict[tuple[int, Any], tuple[Any, ...]] = {}
        self.names: dict[tuple[int, Any], str] = {}  # how the program spells each place
        self.size = 0  # the values that a check compares
        self.largest = 0, ""
        self.culprit: str | None = None
        self.spelling = "an argument"  # of the path that is being followed
        self.outside: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}
        self.arrays: list[np.ndarray] = []  # whose values are guarded
        self.functions: dict[CodeType, list[FunctionType]] = {}
        self._loose: dict[int, Any] = {}
        self._objects: list[Any] = []  # the loose ones that have attributes
        self._strays: set[tuple[str, bool]] = set()  # attributes read from nobody knows what
        self._reflective = False

    def blame(self, reason: str) -> None:
        self.culprit = self.culprit or f"`{self.spelling}` {reason}"

    def watch(self, owner: Any, name: Any, weight: int = 1) -> None:
        if (key := (id(owner), name)) not in self.snapshots:
            self.snapshots[key], self.names[key] = native.snapshot(owner, name), self.spelling
            self.size += weight
            self.largest = max(self.largest, (weight, self.spelling))

    def changed(self) -> str | None:
        """The spelling of a place that no longer holds what it did."""
        if native.unchanged(tuple(self.snapshots.values())):
            return None
        return next(self.names[k] for k, x in self.snapshots.items() if not native.unchanged((x,)))

    def found(self, value: Any) -> Any:
        """Note that `value` comes from a guarded place."""
        if id(value) not in self.outside and value is not UNKNOWN:
            self.outside[id(value)] = value
            if isinstance(value, Tensor):
                self.tensors[id(value)] = value
                self.watch(value, "requires_grad")
                self.watch_methods(type(value))
        return value

    def watch_methods(self, kind: type[Tensor]) -> None:
        """No line names an operator's method, so this guards all of a tensor's class at once."""
        self.watch(kind, MEMBERS)

    def watch_member(self, kind: type, name: str) -> None:
        self._watch_outline(kind)
        member = _in_class(kind, name)
        is_outlined = member is UNKNOWN or (name[:2] == name[-2:] == "__" and callable(member))
        if not (
            trust.is_immutable(kind) or (is_outlined and (id(kind), OUTLINE) in self.snapshots)
        ):
            self.watch(kind, name)

    def _watch_outline(self, kind: type) -> None:
        if not trust.is_immutable(kind) and trust.of_class(kind) not in TRUSTED:
            self.watch(kind, OUTLINE)

    def _watch_defaults(self, function: Any) -> None:
        """This is all that is guarded of needle's own functions."""
        if isinstance(function, FunctionType):
            if function.__defaults__ or function.__kwdefaults__:
                self.watch(function, ALL)
            if function.__kwdefaults__:
                self.watch(function.__kwdefaults__, ALL)

    def may_have_read(self, name: str) -> bool:
        """Whether the call may have read this attribute of something that was not followed."""
        return self._reflective or (name, False) in self._strays

    def entry(self, scope: dict[str, Any], name: str) -> Any:
        self.watch(scope, (name,))
        return self.found(scope.get(name, UNKNOWN))

    def item(self, owner: Any, key: Any) -> Any:
        """`owner[key]`, if that needs no more than one guard."""
        kind, is_outside = type(owner), id(owner) in self.outside
        if kind in (list, tuple) and type(key) is int:
            value = owner[key] if -len(owner) <= key < len(owner) else UNKNOWN
        elif kind in (dict, OrderedDict) and (type(key) in (int, str) or id(key) in self.tensors):
            value = owner.get(key, UNKNOWN)
        else:
            self.let_loose(owner)
            return UNKNOWN
        if is_outside and kind is not tuple:
            self.watch(owner, (key,))
        return self.found(value) if is_outside else value

    def length(self, owner: Any) -> None:
        if type(owner) not in (*trust.CONTAINERS, OrderedDict, np.ndarray):
            self.let_loose(owner)
        elif id(owner) in self.outside:
            self.watch(owner, LENGTH)

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, found without running any code."""
        kind, is_outside = type(owner), id(owner) in self.outside
        if name in trust.REFLECTIVE_ATTRIBUTES and not isinstance(owner, ModuleType):
            self.let_loose(owner)
            self.reflect(owner if name == "__dict__" else UNKNOWN)
            return UNKNOWN
        if isinstance(owner, ModuleType):
            if name not in vars(owner) and "__getattr__" in vars(owner):
                self.let_loose(self.found(getattr(owner, name, UNKNOWN)))
            return self.entry(vars(owner), name)
        if isinstance(owner, Tensor) and (name in TENSOR_FIELDS or hasattr(Tensor, name)):
            self._watch_defaults(_in_class(kind, name))
            return UNKNOWN  # the recording follows those
        if kind is np.ndarray and name in _LAYOUT:
            if is_outside:
                self.watch(owner, name)
            return UNKNOWN
        if isinstance(owner, type):
            return self._class_attribute(owner, name)
        if isinstance(owner, np.ndarray) or _is_builtin(kind):
            if name in trust.IMPURE_METHODS:
                self.blame("has effects")
            self.spelling = self.spelling.removesuffix(f".{name}")
            self.let_loose(owner)
            return UNKNOWN
        if isinstance(owner, trust.CONTAINERS) or not (
            kind is FunctionType or trust.shows_its_state(kind)
        ):
            self.let_loose(owner)
        return self._own_attribute(owner, name, is_outside)

    def _class_attribute(self, kind: type, name: str) -> Any:
        if trust.is_immutable(kind) or trust.of_class(kind) in (*TRUSTED, Origin.STANDARD):
            value = getattr(kind, name, UNKNOWN)
            if not trust.is_pure(kind) and not trust.shows_its_state(kind):
                self.blame("may hide state")
            return self.found(value)
        self.watch_member(kind, name)
        self._watch_outline(type(kind))
        value = _in_class(kind, name)
        return self.found(_in_class(type(kind), name) if value is UNKNOWN else value)

    def _own_attribute(self, owner: Any, name: str, is_outside: bool) -> Any:
        kind, own = type(owner), _attributes(owner)
        member = _in_class(kind, name)
        self._watch_outline(kind)
        if isinstance(_in_class(kind, "__getattribute__"), FunctionType):  # which will be followed
            self.let_loose(owner)
            return UNKNOWN
        is_slot = type(member) is MemberDescriptorType
        if is_slot or (name in own and not hasattr(type(member), "__set__")):
            if is_outside:
                self.watch(owner, name)
            elif isinstance(owner, Tensor):
                self.blame("is an attribute of a tensor that may be another on each call")
            value = getattr(owner, name, UNKNOWN)
            return self.found(value) if is_outside else value
        if is_outside and own is not _NO_ATTRIBUTES:
            self.watch(own, (name,))  # which would hide the class's
        if is_outside and kind is not FunctionType:
            self.watch(owner, CLASS)
        self.watch_member(kind, name)
        if member is UNKNOWN:  # so a `__getattr__` may get the whole object
            self.let_loose(owner)
        if not hasattr(type(member), "__get__"):
            return self.found(member)
        # A method or a property. Python's are followed when they run; C's get the whole object.
        self.let_loose(owner if trust.is_in_c(member) else self.found(member))
        return UNKNOWN

    def stray_attribute(self, name: str, assigned: bool) -> None:
        """An attribute of something that only running the line would tell: so of all it can be."""
        if name in trust.REFLECTIVE_ATTRIBUTES:
            self.reflect(UNKNOWN)
        elif (name, assigned) not in self._strays:
            self._strays.add((name, assigned))
            self._watch_defaults(_in_class(Tensor, name))
            for owner in self._objects.copy():
                self._try_attribute(owner, name, assigned)

    def _try_attribute(self, owner: Any, name: str, assigned: bool = False) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        if name in _attributes(owner) or _in_class(kind, name) is not UNKNOWN:
            self.let_loose(self.attribute(owner, name))
        elif assigned:
            self.attribute(owner, name)
        elif _has_fallback(owner) and type(own := _attributes(owner)) is dict:
            self.watch(own, (name,))  # which `__getattr__` would no longer be asked for

    def reflect(self, owner: Any) -> None:
        """Guard all the attributes of `owner`, or if that is unknown, of everything loose."""
        if owner is UNKNOWN:
            if not self._reflective:
                self._reflective = True
                for each in self._objects.copy():
                    self.reflect(each)
        elif isinstance(owner, ModuleType):
            self.watch(vars(owner), ALL)
            if owner not in (math, operator) and trust.of_module(owner) not in OURS:
                self.blame("may look up any name in a module")
        elif isinstance(owner, Tensor):
            self.watch(vars(owner), LENGTH)
            for name in list(vars(owner)):
                self._try_attribute(owner, name)
        elif id(owner) in self.outside:
            if not isinstance(owner, type) and _attributes(owner) is not _NO_ATTRIBUTES:
                self.let_loose(self.found(_attributes(owner)))
            kind = owner if isinstance(owner, type) else type(owner)
            if not trust.is_immutable(kind):
                self.watch(kind, MEMBERS)
            for base in kind.__mro__:
                if not trust.is_immutable(base) and trust.of_class(base) not in _PYTHONS:
                    for name, member in list(vars(base).items()):
                        is_data = not name.startswith(("__", "_abc_")) and not callable(member)
                        if is_data or type(member) is MemberDescriptorType:
                            self._try_attribute(owner, name)

    def let_loose(self, value: Any) -> None:
        if id(value) in self._loose or id(value) not in self.outside:
            return
        self._loose[id(value)] = value
        kind = type(value)
        if isinstance(value, trust.CONTAINERS):
            self._let_items_loose(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
            self.watch(value, ALL, 1 + value.nbytes // _BYTES_AN_ITEM)
            if kind is not np.ndarray or value.dtype.hasobject:
                self.blame("is no plain array of numbers")
        elif isinstance(value, np.void):
            self.blame("is a view of a record")
        elif isinstance(value, FunctionType):
            self._let_function_loose(value)
        elif (parts := _wrapped(value)) is not None:
            self._let_all_loose(parts)
        elif isinstance(value, type):
            self._let_class_loose(value)
        elif trust.is_in_c(value) or kind in trust.NUMPY_FUNCTIONS:
            self._let_builtin_loose(value)
        elif _is_read_unseen(value):
            self.reflect(value)
        elif not (
            isinstance(value, ModuleType)
            or trust.shows_its_state(kind)
            or trust.of_class(kind) is Origin.CORE  # a tensor or a device, say
        ):
            self.blame(f"is a {kind.__name__}, which may hide state")
        if _has_attributes(value):
            self._objects.append(value)
            if not isinstance(value, Tensor | ModuleType | FunctionType | type):
                self.watch(value, CLASS)
                self._watch_outline(kind)
            for name, assigned in list(self._strays):
                self._try_attribute(value, name, assigned)
            if self._reflective:
                self.reflect(value)

    def _let_all_loose(self, values: Any) -> None:
        for value in values:
            if type(value) not in (int, float, str):
                self.let_loose(self.found(value))

    def _let_items_loose(self, items: Any) -> None:
        kind = next(x for x in trust.CONTAINERS if isinstance(items, x))
        if kind not in (tuple, frozenset):
            self.watch(items, ALL, 1 + kind.__len__(items))
        if isinstance(items, OrderedDict):  # which keeps its order apart
            self.watch(OrderedDict.keys(items), ALL, len(items))
        self._let_all_loose(list(kind.__iter__(items)))
        if isinstance(items, dict):
            self._let_all_loose(list(dict.values(items)))
        if isinstance(items, defaultdict):
            self._let_all_loose([items.default_factory])

    def _let_function_loose(self, function: FunctionType) -> None:
        if (origin := trust.of_code(function.__code__)) not in TRUSTED:
            self.functions.setdefault(function.__code__, []).append(function)
        elif not trust.is_pure(function) and not hasattr(function, "__wrapped__"):
            self.blame("has state of its own")
        else:  # such as a decorator's, which calls what it closes over
            if origin is Origin.CORE:
                self._watch_defaults(function)
            self._let_all_loose(inspect.getclosurevars(function).nonlocals.values())

    def _let_class_loose(self, kind: type) -> None:
        if kind in trust.REFLECTIVE:
            self.reflect(UNKNOWN)
        elif not (trust.is_pure(kind) or trust.shows_its_state(kind) or issubclass(kind, type)):
            self.blame("may hide state")
        if hasattr(kind, "_fields") and isinstance(new := kind.__new__, FunctionType):
            self.watch(new, ALL)  # a named tuple's constructor is not followed
            self._let_all_loose(new.__defaults__ or ())
        if trust.of_class(kind) is Origin.CORE:
            self._watch_defaults(_in_class(kind, "__init__"))
        self._watch_outline(kind)
        self._watch_outline(type(kind))
        self._let_all_loose(kind.__bases__)

    def _let_builtin_loose(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if (
            function in trust.REFLECTIVE
            or getattr(function, "__name__", "") in trust.REFLECTIVE_ATTRIBUTES
        ):
            self.reflect(UNKNOWN)
        if owner is not None and not isinstance(owner, ModuleType):
            self._let_all_loose([owner])
        elif not trust.is_pure(function):
            self.blame("has effects, or state of its own")

    def enter(self, function: FunctionType) -> None:
        """Guard what a function from outside holds, now that it runs."""
        if trust.of_code(function.__code__) not in OURS:
            self.watch(function, ALL)
        self._watch_defaults(function)
        for value in *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values():
            self.found(value)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self.spelling = name
            self.watch(cell, ALL)
            for value in self.snapshots[id(cell), ALL][2:]:
                self.found(value)
            if name == "__class__":  # for super()
                self.let_loose(cell.cell_contents)


def _wrapped(value: Any) -> tuple[Any, ...] | None:
    """What a callable that only passes calls on holds."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "_jitted"):
        return (value.__wrapped__,)
    return None


def _is_read_unseen(value: Any) -> bool:
    """Whether its methods read its attributes, but are not followed, as with an np.poly1d."""
    kind = type(value)
    is_numpys = any(trust.of_class(base) is Origin.NUMPY for base in kind.__mro__)
    is_plain = trust.shows_its_state(kind) and not isinstance(value, trust.CONSTANTS)
    return isinstance(value, SimpleNamespace) or (is_numpys and is_plain)


def _has_fallback(owner: Any) -> bool:
    return "__getattr__" in _attributes(owner) or hasattr(type(owner), "__getattr__")


def _has_attributes(value: Any) -> bool:
    """Whether `value` may have attributes that a program can change."""
    if isinstance(value, FunctionType):
        return bool(vars(value)) or trust.of_code(value.__code__) not in OURS
    if isinstance(value, Tensor | ModuleType):
        return True
    if isinstance(value, type) and trust.is_immutable(value):
        return False
    kind = value if isinstance(value, type) else type(value)
    is_fixed = _is_builtin(kind) or trust.of_class(kind) in TRUSTED
    return not is_fixed and trust.shows_its_state(kind)
