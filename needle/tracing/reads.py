"""Follows a call's Python line by line, and has each thing that a line looks up guarded."""

import builtins
import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from needle.tracing import purity
from needle.tracing.guards import UNKNOWN, Guards
from needle.tracing.paths import Path, paths_by_line


def _functions_in(member: Any) -> Iterator[FunctionType]:
    """The functions behind a member of a class, through properties and decorators."""
    if isinstance(member, FunctionType):
        yield member
    if isinstance(member, property):
        for accessor in member.fget, member.fset, member.fdel:
            yield from _functions_in(accessor)
    elif isinstance(member, FunctionType | staticmethod | classmethod) or hasattr(
        type(member), "_jitted"
    ):
        yield from _functions_in(getattr(member, "__wrapped__", None))


def _stays_put(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of needle's layers or optimizers, which no program changes."""
    return str(scope.get("__name__")).startswith(("needle.nn", "needle.optim"))


class Reads:
    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self.guards, self._is_paused = Guards(), is_paused
        self._importing = False
        self._entered: set[int] = set()  # functions, by their ids
        self._methods: set[tuple[int, type]] = set()
        self._inner: set[int] = set()  # the code of functions that the call itself may define

    def follow(self, function: Callable[[], Any], roots: list[Any]) -> Any:
        """Run `function`, which gets all its state from `roots`. A debugger misses this call."""
        for root in roots:
            self.guards.let_loose(self.guards.found(root))
        previous, collects = sys.gettrace(), gc.isenabled()
        try:
            gc.disable()  # which would run others' code in the middle of the call
            sys.settrace(self._on_call)
            return function()
        finally:
            sys.settrace(previous)
            if collects:
                gc.enable()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module = frame.f_globals.get("__name__")
        if purity.is_trusted(module) or self.guards.culprit or self._importing or self._is_paused():
            return None
        if module == "importlib._bootstrap":  # a module's code runs once, and not in later calls
            self._importing = True
            return self._on_import
        code, guards = frame.f_code, self.guards
        if code.co_name == "__setattr__" and _stays_put(frame.f_globals):
            return None  # the line that assigns has guarded the attribute
        if purity.is_standard(module) and code not in guards.functions:
            is_asked_for = frame.f_back is not None and frame.f_back.f_trace is not None
            if not is_asked_for or module == "weakref":  # a finalizer can start anywhere
                return None
        if not self._enter(frame) and id(code) not in self._inner:
            guards.spelling = code.co_qualname
            guards.blame("was called in a way that jit cannot follow")
            return None
        if "__class__" in code.co_freevars and code.co_argcount:  # super() passes it on unseen
            guards.let_loose(frame.f_locals.get(code.co_varnames[0]))
        self._inner.update(id(x) for x in code.co_consts if isinstance(x, CodeType))
        return self._on_line

    def _on_import(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _enter(self, frame: FrameType) -> bool:
        """Guard the function that runs in this frame. Return whether it is one from outside."""
        code, guards = frame.f_code, self.guards
        if id(code) not in self._inner:
            self._find_method(frame)
        for function in guards.functions.get(code, ()):
            if id(function) not in self._entered:
                self._entered.add(id(function))
                guards.enter(function)
        return code in guards.functions

    def _find_method(self, frame: FrameType) -> None:
        """Python and needle call methods that no line names, such as `__call__` and `gradient`."""
        code, guards = frame.f_code, self.guards
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        kind = first if isinstance(first, type) else type(first)
        if first is None or (id(code), kind) in self._methods:
            return
        self._methods.add((id(code), kind))
        guards.spelling = code.co_qualname
        bases = [*kind.__mro__[:-1], *(type(kind).__mro__[:-2] if kind is first else ())]
        by_its_name = [(base, code.co_name) for base in bases if code.co_name in vars(base)]
        by_any_name = ((base, name) for base in bases for name in list(vars(base)))
        for base, name in itertools.chain(by_its_name, by_any_name):
            member = vars(base)[name]
            if any(function.__code__ is code for function in _functions_in(member)):
                guards.watch(kind, name)
                if getattr(kind, name, None) is not member:  # it may be reached by super()
                    guards.watch(base, name)
                for function in _functions_in(member):
                    guards.let_loose(guards.found(function))
                return

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and not self.guards.culprit:
            code, variables = frame.f_code, frame.f_locals
            for path in paths_by_line(code, code.co_filename).get(frame.f_lineno, ()):
                self._look_up(path, frame, variables)
        return self._on_line

    def _global(self, name: str, frame: FrameType) -> Any:
        scope = frame.f_globals
        if _stays_put(scope):
            if name == "id" or isinstance(scope.get(name), ContextVar):  # they only find cycles
                return UNKNOWN
            value = self.guards.found(scope.get(name, UNKNOWN))
        else:
            value = self.guards.entry(scope, name)
        return self.guards.found(getattr(builtins, name, UNKNOWN)) if value is UNKNOWN else value

    def _look_up(self, path: Path, frame: FrameType, variables: Any) -> None:
        guards = self.guards
        guards.spelling = path.spelling
        if path.scope == "local":
            value = variables.get(path.name, UNKNOWN)
        elif path.scope == "global":
            value = self._global(path.name, frame)
        elif path.scope == "import":
            value = guards.found(sys.modules.get(path.name, UNKNOWN))
            guards.let_loose(guards.found(sys.modules.get(path.name.partition(".")[0])))
        else:
            value = guards.found(path.name) if path.scope == "constant" else UNKNOWN

        for i, (kind, key) in enumerate(path.steps, 1):
            is_assigned = path.assigned and i == len(path.steps)
            if kind == "item by local":
                guards.let_loose(key := variables.get(key, UNKNOWN))
            if value is UNKNOWN:
                if kind == "attribute":
                    guards.stray_attribute(key, is_assigned)
            elif type(value) is ModuleType and _stays_put(frame.f_globals):
                value = guards.found(getattr(value, key, UNKNOWN))
            elif kind == "attribute":
                value = guards.attribute(value, key)
            else:
                value = guards.item(value, key)

        callee = self._global(path.passed_to, frame) if path.passed_to else None
        if callee is len:
            guards.length(value)
        elif callee is vars and value is not UNKNOWN:
            guards.reflect(value)
        elif not path.assigned:
            guards.let_loose(value)
            if callee is not None:
                guards.spelling = str(path.passed_to)
                guards.let_loose(callee)
