"""Collects the guards of one call: each piece of Python's state that it read, with its value.

An object is external if the call got it from guarded state. It escapes when it is passed on,
iterated or the like, since untraced code may then do anything with it. An escaped container is
guarded whole, and an escaped object that could hide state makes jit fall back to eager execution.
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
from needle.numpy_adapter.results import ArrayResult
from needle.tracing.guards import trust
from needle.tracing.guards.trust import FIRST_PARTY, TRUSTED, Origin

# In place of a name, for `native.make_guard`: an object's contents, all that is in its __dict__,
# its length, and its class. For a class and its bases: all their members, or else the outline,
# which is the names of the members, and the special methods that Python calls unasked.
ALL, ATTRIBUTES, LENGTH, CLASS = None, dict, ..., type
MEMBERS, OUTLINE = NotImplemented, object
UNKNOWN: Any = object()  # the result of a lookup that cannot be resolved statically
# All that needle itself stores on a tensor.
TENSOR_FIELDS = frozenset(
    name
    for kind in Tensor.__mro__
    for name in (*inspect.get_annotations(kind), *vars(kind))
    if not callable(getattr(kind, name, None))
)

_NO_ATTRIBUTES: Any = MappingProxyType({})
_STANDARD_LIBRARY = Origin.STANDARD, Origin.TYPING
_LAYOUT = {"shape", "ndim", "dtype", "size"}
_BYTES_PER_ITEM = 64  # comparing this much of an array costs about as much as one item of a list


def _lookup_in_mro(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return UNKNOWN


def _attributes(owner: Any) -> Any:
    """The object's `__dict__`, without asking its `__getattr__`."""
    if _lookup_in_mro(type(owner), "__dict__") is UNKNOWN:
        return _NO_ATTRIBUTES
    return object.__getattribute__(owner, "__dict__")


def _is_builtin(kind: type) -> bool:
    """A class such as `list` or `str`, whose instances have no attributes of their own."""
    return trust.is_immutable(kind) and kind.__module__ == "builtins" and not kind.__dictoffset__


class GuardBuilder:
    def __init__(self) -> None:
        self.guards: dict[tuple[int, Any], tuple[Any, ...]] = {}
        self.sources: dict[tuple[int, Any], str] = {}  # the expression that each guard is for
        self.size = 0  # the values that a check compares
        self.largest = 0, ""
        self.fallback_reason: str | None = None
        self.source = "an argument"  # the expression that is being resolved
        self.external: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}
        self.arrays: list[np.ndarray] = []  # whose values are guarded
        self.functions: dict[CodeType, list[FunctionType]] = {}
        self._escaped: dict[int, Any] = {}
        self._objects: list[Any] = []  # the escaped ones that have attributes
        self._unresolved: set[tuple[str, bool]] = set()  # attributes of unknown objects
        self._reflective = False

    def fall_back(self, reason: str) -> None:
        self.fallback_reason = self.fallback_reason or f"`{self.source}` {reason}"

    def guard(self, owner: Any, name: Any, weight: int = 1) -> None:
        if (key := (id(owner), name)) not in self.guards:
            self.guards[key], self.sources[key] = native.make_guard(owner, name), self.source
            self.size += weight
            self.largest = max(self.largest, (weight, self.source))

    def failed_guard(self) -> str | None:
        """The source of a guard that fails, if any does."""
        if native.check_guards(tuple(self.guards.values())):
            return None
        failed = (key for key, guard in self.guards.items() if not native.check_guards((guard,)))
        return self.sources[next(failed)]

    def track(self, value: Any) -> Any:
        """Note that `value` comes from guarded state."""
        if id(value) not in self.external and value is not UNKNOWN:
            self.external[id(value)] = value
            if isinstance(value, Tensor):
                self.tensors[id(value)] = value
                self.guard(value, "requires_grad")
                self.guard_tensor_class(type(value))
        return value

    def guard_tensor_class(self, kind: type[Tensor]) -> None:
        """No line names an operator's method, so this guards all of a tensor's class at once."""
        self.guard(kind, MEMBERS)

    def guard_member(self, kind: type, name: str) -> None:
        self._guard_class_shape(kind)
        member = _lookup_in_mro(kind, name)
        is_in_shape = member is UNKNOWN or (name[:2] == name[-2:] == "__" and callable(member))
        if not (trust.is_immutable(kind) or (is_in_shape and (id(kind), OUTLINE) in self.guards)):
            self.guard(kind, name)

    def _guard_class_shape(self, kind: type) -> None:
        if not trust.is_immutable(kind) and trust.origin_of_class(kind) not in TRUSTED:
            self.guard(kind, OUTLINE)

    def _guard_defaults(self, function: Any) -> None:
        """This is all that is guarded of needle's own functions."""
        if isinstance(function, FunctionType):
            if function.__defaults__ or function.__kwdefaults__:
                self.guard(function, ALL)
            if function.__kwdefaults__:
                self.guard(function.__kwdefaults__, ALL)

    def may_have_read(self, name: str) -> bool:
        """Whether the call may have read this attribute of an object that is not tracked."""
        return self._reflective or (name, False) in self._unresolved

    def variable(self, scope: dict[str, Any], name: str) -> Any:
        self.guard(scope, (name,))
        return self.track(scope.get(name, UNKNOWN))

    def item(self, owner: Any, key: Any) -> Any:
        """`owner[key]`, if that needs no more than one guard."""
        kind, is_external = type(owner), id(owner) in self.external
        if kind in (list, tuple) and type(key) is int:
            value = owner[key] if -len(owner) <= key < len(owner) else UNKNOWN
        elif kind in (dict, OrderedDict) and (type(key) in (int, str) or id(key) in self.tensors):
            value = owner.get(key, UNKNOWN)
        else:
            self.escape(owner)
            return UNKNOWN
        if is_external and kind is not tuple:
            self.guard(owner, (key,))
        return self.track(value) if is_external else value

    def length(self, owner: Any) -> None:
        if type(owner) not in (*trust.CONTAINERS, OrderedDict, np.ndarray):
            self.escape(owner)
        elif id(owner) in self.external:
            self.guard(owner, LENGTH)

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, found without running any code."""
        kind, is_external = type(owner), id(owner) in self.external
        if name in trust.REFLECTIVE_ATTRIBUTES and not isinstance(owner, ModuleType):
            self.escape(owner)
            self.reflect(owner if name == "__dict__" else UNKNOWN)
            return UNKNOWN
        if isinstance(owner, ModuleType):
            if name not in vars(owner) and "__getattr__" in vars(owner):
                self.escape(self.track(getattr(owner, name, UNKNOWN)))
            return self.variable(vars(owner), name)
        if isinstance(owner, Tensor) and (name in TENSOR_FIELDS or hasattr(Tensor, name)):
            self._guard_defaults(_lookup_in_mro(kind, name))
            return UNKNOWN  # the recording tracks those
        if kind is np.ndarray and name in _LAYOUT:
            if is_external:
                self.guard(owner, name)
            return UNKNOWN
        if isinstance(owner, type):
            return self._class_attribute(owner, name)
        if isinstance(owner, np.ndarray) or _is_builtin(kind):
            if name in trust.IMPURE_METHODS:
                self.fall_back("has side effects")
            self.source = self.source.removesuffix(f".{name}")
            self.escape(owner)
            return UNKNOWN
        if isinstance(owner, trust.CONTAINERS) or not (
            kind is FunctionType or trust.is_transparent(kind)
        ):
            self.escape(owner)
        return self._own_attribute(owner, name, is_external)

    def _class_attribute(self, kind: type, name: str) -> Any:
        if trust.is_immutable(kind) or trust.origin_of_class(kind) in (*TRUSTED, Origin.STANDARD):
            value = getattr(kind, name, UNKNOWN)
            if not trust.is_pure(kind) and not trust.is_transparent(kind):
                self.fall_back("may hide state")
            return self.track(value)
        self.guard_member(kind, name)
        self._guard_class_shape(type(kind))
        value = _lookup_in_mro(kind, name)
        return self.track(_lookup_in_mro(type(kind), name) if value is UNKNOWN else value)

    def _own_attribute(self, owner: Any, name: str, is_external: bool) -> Any:
        kind, own = type(owner), _attributes(owner)
        member = _lookup_in_mro(kind, name)
        self._guard_class_shape(kind)
        if isinstance(_lookup_in_mro(kind, "__getattribute__"), FunctionType):
            self.escape(owner)  # to that function, which will be traced
            return UNKNOWN
        is_slot = type(member) is MemberDescriptorType
        if is_slot or (name in own and not hasattr(type(member), "__set__")):
            if is_external and not is_slot and id(own) in self._escaped:
                # All of `own` is guarded as the call found it, so the call may swap a value in
                # and out again, as functional_call does.
                self.guard(owner, "__dict__")
                self.guard(owner, CLASS)
                return own[name]
            if is_external:
                self.guard(owner, name)
            elif isinstance(owner, Tensor):
                self.fall_back("is an attribute of a tensor that may be another on each call")
            value = getattr(owner, name, UNKNOWN)
            return self.track(value) if is_external else value
        if is_external and own is not _NO_ATTRIBUTES:
            self.guard(own, (name,))  # which would hide the class's
        if is_external and kind is not FunctionType:
            self.guard(owner, CLASS)
        self.guard_member(kind, name)
        if member is UNKNOWN:  # so a `__getattr__` may get the whole object
            self.escape(owner)
        if not hasattr(type(member), "__get__"):
            return self.track(member)
        # A method or a property. One in Python is traced; one in C gets the whole object.
        self.escape(owner if trust.is_native(member) else self.track(member))
        return UNKNOWN

    def unresolved_attribute(self, name: str, assigned: bool) -> None:
        """Guard `name` on each escaped object, since its owner is known only at run time."""
        if name in trust.REFLECTIVE_ATTRIBUTES:
            self.reflect(UNKNOWN)
        elif (name, assigned) not in self._unresolved:
            self._unresolved.add((name, assigned))
            self._guard_defaults(_lookup_in_mro(Tensor, name))
            for owner in self._objects.copy():
                self._guard_possible_attribute(owner, name, assigned)

    def _guard_possible_attribute(self, owner: Any, name: str, assigned: bool = False) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        if name in _attributes(owner) or _lookup_in_mro(kind, name) is not UNKNOWN:
            self.escape(self.attribute(owner, name))
        elif assigned:
            self.attribute(owner, name)
        elif _has_fallback(owner) and type(own := _attributes(owner)) is dict:
            self.guard(own, (name,))  # which `__getattr__` would no longer be asked for

    def reflect(self, owner: Any) -> None:
        """Guard all the attributes of `owner`, or if that is unknown, of every escaped object."""
        if owner is UNKNOWN:
            if not self._reflective:
                self._reflective = True
                for each in self._objects.copy():
                    self.reflect(each)
        elif isinstance(owner, ModuleType):
            self.guard(vars(owner), ALL)
            if owner not in (math, operator) and trust.origin_of_module(owner) not in FIRST_PARTY:
                self.fall_back("may look up any name in a module")
        elif isinstance(owner, Tensor):
            self.guard(vars(owner), LENGTH)
            for name in list(vars(owner)):
                self._guard_possible_attribute(owner, name)
        elif id(owner) in self.external:
            if not isinstance(owner, type) and _attributes(owner) is not _NO_ATTRIBUTES:
                self.escape(self.track(_attributes(owner)))
            kind = owner if isinstance(owner, type) else type(owner)
            if not trust.is_immutable(kind):
                self.guard(kind, MEMBERS)
            for base in kind.__mro__:
                if (
                    not trust.is_immutable(base)
                    and trust.origin_of_class(base) not in _STANDARD_LIBRARY
                ):
                    for name, member in list(vars(base).items()):
                        is_data = not name.startswith(("__", "_abc_")) and not callable(member)
                        if is_data or type(member) is MemberDescriptorType:
                            self._guard_possible_attribute(owner, name)

    def escape(self, value: Any) -> None:
        if id(value) in self._escaped or id(value) not in self.external:
            return
        self._escaped[id(value)] = value
        kind = type(value)
        if isinstance(value, trust.CONTAINERS):
            self._escape_items(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
            self.guard(value, ALL, 1 + value.nbytes // _BYTES_PER_ITEM)
            if kind not in (np.ndarray, ArrayResult) or value.dtype.hasobject:
                self.fall_back("is not a plain array of numbers")
        elif isinstance(value, np.void):
            self.fall_back("is a view of a record")
        elif isinstance(value, FunctionType):
            self._escape_function(value)
        elif (parts := _wrapped(value)) is not None:
            self._escape_all(parts)
        elif isinstance(value, type):
            self._escape_class(value)
        elif trust.is_native(value) or kind in trust.NUMPY_FUNCTIONS:
            self._escape_builtin(value)
        elif _has_untraced_methods(value):
            self.reflect(value)
        elif not (
            isinstance(value, ModuleType)
            or trust.is_transparent(kind)
            or trust.origin_of_class(kind) is Origin.CORE  # a tensor or a device, say
        ):
            self.fall_back(f"is a {kind.__name__}, which may hide state")
        if _has_attributes(value):
            self._objects.append(value)
            if not isinstance(value, Tensor | ModuleType | FunctionType | type):
                self.guard(value, CLASS)
                self._guard_class_shape(kind)
            for name, assigned in list(self._unresolved):
                self._guard_possible_attribute(value, name, assigned)
            if self._reflective:
                self.reflect(value)

    def _escape_all(self, values: Any) -> None:
        for value in values:
            if type(value) not in (int, float, str):
                self.escape(self.track(value))

    def _escape_items(self, items: Any) -> None:
        kind = next(x for x in trust.CONTAINERS if isinstance(items, x))
        if kind not in (tuple, frozenset):
            self.guard(items, ALL, 1 + kind.__len__(items))
        if isinstance(items, OrderedDict):  # which keeps its order apart
            self.guard(OrderedDict.keys(items), ALL, len(items))
        self._escape_all(list(kind.__iter__(items)))
        if isinstance(items, dict):
            self._escape_all(list(dict.values(items)))
        if isinstance(items, defaultdict):
            self._escape_all([items.default_factory])

    def _escape_function(self, function: FunctionType) -> None:
        if (origin := trust.origin_of_code(function.__code__)) not in TRUSTED:
            self.functions.setdefault(function.__code__, []).append(function)
        elif not trust.is_pure(function) and not hasattr(function, "__wrapped__"):
            self.fall_back("has state of its own")
        else:  # such as a decorator's, which calls what it closes over
            if origin is Origin.CORE:
                self._guard_defaults(function)
            self._escape_all(inspect.getclosurevars(function).nonlocals.values())

    def _escape_class(self, kind: type) -> None:
        if kind in trust.REFLECTIVE:
            self.reflect(UNKNOWN)
        elif not (trust.is_pure(kind) or trust.is_transparent(kind) or issubclass(kind, type)):
            self.fall_back("may hide state")
        if hasattr(kind, "_fields") and isinstance(new := kind.__new__, FunctionType):
            self.guard(new, ALL)  # a named tuple's constructor is not traced
            self._escape_all(new.__defaults__ or ())
        if trust.origin_of_class(kind) is Origin.CORE:
            self._guard_defaults(_lookup_in_mro(kind, "__init__"))
        self._guard_class_shape(kind)
        self._guard_class_shape(type(kind))
        self._escape_all(kind.__bases__)

    def _escape_builtin(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if (
            function in trust.REFLECTIVE
            or getattr(function, "__name__", "") in trust.REFLECTIVE_ATTRIBUTES
        ):
            self.reflect(UNKNOWN)
        if owner is not None and not isinstance(owner, ModuleType):
            self._escape_all([owner])
        elif not trust.is_pure(function):
            self.fall_back("has side effects, or state of its own")

    def enter(self, function: FunctionType) -> None:
        """Guard what an external function holds, now that it runs."""
        if trust.origin_of_code(function.__code__) not in FIRST_PARTY:
            self.guard(function, ALL)
        self._guard_defaults(function)
        for value in *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values():
            self.track(value)
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        for name, cell in zip(names, cells, strict=True):
            self.source = name
            self.guard(cell, ALL)
            for value in self.guards[id(cell), ALL][2:]:
                self.track(value)
            if name == "__class__":  # for super()
                self.escape(cell.cell_contents)


def _wrapped(value: Any) -> tuple[Any, ...] | None:
    """What a wrapper holds, if `value` only forwards its calls."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "_jitted"):
        return (value.__wrapped__,)
    return None


def _has_untraced_methods(value: Any) -> bool:
    """Whether its methods read its attributes, but are not traced, as with an np.poly1d."""
    kind = type(value)
    is_numpys = any(trust.origin_of_class(base) is Origin.NUMPY for base in kind.__mro__)
    is_plain = trust.is_transparent(kind) and not isinstance(value, trust.CONSTANTS)
    return isinstance(value, SimpleNamespace) or (is_numpys and is_plain)


def _has_fallback(owner: Any) -> bool:
    return "__getattr__" in _attributes(owner) or hasattr(type(owner), "__getattr__")


def _has_attributes(value: Any) -> bool:
    """Whether `value` may have attributes that a program can change."""
    if isinstance(value, FunctionType):
        return bool(vars(value)) or trust.origin_of_code(value.__code__) not in FIRST_PARTY
    if isinstance(value, Tensor | ModuleType):
        return True
    if isinstance(value, type) and trust.is_immutable(value):
        return False
    kind = value if isinstance(value, type) else type(value)
    is_fixed = _is_builtin(kind) or trust.origin_of_class(kind) in TRUSTED
    return not is_fixed and trust.is_transparent(kind)
