"""Traces a call line by line with `sys.settrace`, and guards everything that each line looks up."""

import functools
import importlib.util
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from needle.autograd.modes import mode
from needle.tracing.guards import bytecode, trust
from needle.tracing.guards.builder import UNKNOWN, GuardBuilder
from needle.tracing.guards.bytecode import AccessPath, paths_by_line
from needle.tracing.guards.trust import FIRST_PARTY, TRUSTED, Origin

_CACHED = type(functools.cache(len))
_IMPORTER = importlib.util.module_from_spec.__code__.co_filename


def why_tracing_is_unavailable() -> str | None:
    """Why no call can be traced right now, if so."""
    if not bytecode.is_tested_python():
        return f"it has not been tested on Python {sys.version.split()[0]}; use another, or upgrade"
    events: list[str] = []

    def hook(frame: FrameType, event: str, argument: Any) -> Any:
        events.append(event)
        return hook

    previous = sys.gettrace()
    try:
        sys.settrace(hook)
        (lambda: None)()
    finally:
        sys.settrace(previous)
    if "line" not in events:
        return "Python has suspended tracing, as at a debugger's prompt; later calls may replay"
    return None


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


def _has_constant_globals(frame: FrameType) -> bool:
    return trust.origin_of_code(frame.f_code) is Origin.LAYERS


def _has_traced_caller(frame: FrameType) -> bool:
    return frame.f_back is not None and frame.f_back.f_trace is not None


def _shadowed(code: CodeType) -> set[str]:
    """The names that are both an inlined comprehension's and an enclosing function's.

    `f_locals` has only one of the two, and Python 3.12 would then write that one back to both.
    """
    return set(code.co_freevars).intersection(code.co_varnames)


class LineTracer:
    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self.builder, self._is_paused = GuardBuilder(), is_paused
        self._importing = False
        self._entered: set[int] = set()  # functions, by their ids
        self._methods: set[tuple[int, type]] = set()
        self._inner: set[int] = set()  # the code of functions that the call itself may define
        # Those of needle's tools that are listening, such as the profiler, change no result.
        kinds = (type(x) for x in mode.listeners)
        self._tools = {inspect.getfile(x) for x in kinds if trust.origin_of_class(x) in FIRST_PARTY}

    def run(self, function: Callable[[], Any], roots: list[Any]) -> Any:
        """Run `function`, which gets all its state from `roots`. A debugger misses this call."""
        for root in roots:
            self.builder.escape(self.builder.track(root))
        hook, previous = self._on_call, sys.gettrace()
        try:
            sys.settrace(hook)
            return function()
        finally:
            if (current := sys.gettrace()) is not hook:
                self.builder.source = "sys.settrace"
                self.builder.fall_back("replaced the hook by which jit traces the call")
            if current is hook or current is None:  # or else a debugger has started, and stays
                sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if (origin := trust.origin_of_file(frame.f_code.co_filename)) in TRUSTED:
            return None
        code, file, builder = frame.f_code, frame.f_code.co_filename, self.builder
        if builder.fallback_reason or self._importing or self._is_paused():
            return None
        if frame.f_globals.get("_tuple_new") is tuple.__new__ and code.co_name == "<lambda>":
            return None  # a named tuple's constructor
        if file == _IMPORTER:  # a module's code runs once, and not in later calls
            self._importing = True
            return self._on_import
        if code.co_name == "__setattr__" and origin is Origin.LAYERS:
            return None  # the line that assigns has guarded the attribute
        if (origin is Origin.STANDARD or file in self._tools) and code not in builder.functions:
            is_finalizer = file == weakref.__file__  # which can start anywhere
            if is_finalizer or not _has_traced_caller(frame):
                return None
        if shadowed := _shadowed(code):
            builder.source = shadowed.pop()
            builder.fall_back("is both a comprehension's variable and a closure's")
            return None
        if type(frame.f_globals) is not dict:
            builder.source = code.co_qualname
            builder.fall_back("has globals that are not a plain dict")
            return None
        if not self._enter(frame) and id(code) not in self._inner:
            builder.source = code.co_qualname
            builder.fall_back("was called in a way that jit cannot trace")
            return None
        if "__class__" in code.co_freevars and code.co_argcount:  # super() passes it on implicitly
            builder.escape(frame.f_locals.get(code.co_varnames[0]))
        self._inner.update(id(x) for x in code.co_consts if isinstance(x, CodeType))
        return self._on_line

    def _on_import(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _enter(self, frame: FrameType) -> bool:
        """Guard the function that runs in this frame. Return whether it is external."""
        code, builder = frame.f_code, self.builder
        if id(code) not in self._inner:
            self._find_method(frame)
        for function in builder.functions.get(code, ()):
            if id(function) not in self._entered:
                self._entered.add(id(function))
                builder.enter(function)
        return code in builder.functions

    def _find_method(self, frame: FrameType) -> None:
        """Python and needle call methods that no line names, such as `__call__` and `gradient`."""
        code, builder = frame.f_code, self.builder
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        kind = first if isinstance(first, type) else type(first)
        if first is None or (id(code), kind) in self._methods:
            return
        self._methods.add((id(code), kind))
        builder.source = code.co_qualname
        bases = [*kind.__mro__[:-1], *(type(kind).__mro__[:-2] if kind is first else ())]
        by_its_name = [(base, code.co_name) for base in bases if code.co_name in vars(base)]
        by_any_name = ((base, name) for base in bases for name in list(vars(base)))
        for base, name in itertools.chain(by_its_name, by_any_name):
            member = vars(base)[name]
            if any(function.__code__ is code for function in _functions_in(member)):
                builder.guard_member(kind, name)
                if getattr(kind, name, None) is not member:  # it may be reached by super()
                    builder.guard_member(base, name)
                for function in _functions_in(member):
                    builder.escape(builder.track(function))
                return

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self.builder.fallback_reason:
            return self._on_line
        if event == "line":
            self._look_up_line(frame)
        elif event == "return":  # this call may have changed where the rest of the line leads
            caller = frame.f_back
            while caller is not None and caller.f_trace != self._on_line:
                caller = caller.f_back
            if caller is not None and not _has_constant_globals(frame):
                self._look_up_line(caller)
        elif issubclass(argument[0], AttributeError):  # the attribute may be added later
            self.builder.source = frame.f_code.co_qualname
            self.builder.reflect(UNKNOWN)
        return self._on_line

    def _look_up_line(self, frame: FrameType) -> None:
        code, variables, external = frame.f_code, frame.f_locals, self.builder.external
        for path in paths_by_line(code, code.co_filename).get(frame.f_lineno, ()):
            is_plain_local = path.scope == "local" and not path.steps and not path.passed_to
            if not is_plain_local or id(variables.get(path.name)) in external:
                self._look_up(path, frame, variables)

    def _global(self, name: str, frame: FrameType) -> Any:
        builder = self.builder
        if not _has_constant_globals(frame):
            value = builder.variable(frame.f_globals, name)
            return builder.variable(frame.f_builtins, name) if value is UNKNOWN else value
        value = frame.f_globals.get(name, frame.f_builtins.get(name, UNKNOWN))
        if value is id or isinstance(value, ContextVar):  # they only find cycles
            return UNKNOWN
        return builder.track(value.__wrapped__ if type(value) is _CACHED else value)

    def _look_up(self, path: AccessPath, frame: FrameType, variables: Any) -> None:
        builder = self.builder
        builder.source = path.source
        if path.scope == "local":
            value = variables.get(path.name, UNKNOWN)
        elif path.scope == "global":
            value = self._global(path.name, frame)
        elif path.scope == "import":
            name = importlib.util.resolve_name(path.name, frame.f_globals.get("__package__") or "?")
            value = builder.variable(sys.modules, name)
            builder.escape(builder.track(sys.modules.get(name.partition(".")[0])))
        elif path.scope == "unsupported":
            builder.source = frame.f_code.co_qualname
            return builder.fall_back(f"has the instruction {path.name}, which jit does not know")
        else:
            value = builder.track(path.name) if path.scope == "constant" else UNKNOWN

        for i, (kind, key) in enumerate(path.steps, 1):
            is_assigned = path.assigned and i == len(path.steps)
            if kind == "item by local":
                builder.escape(key := variables.get(key, UNKNOWN))
            if value is UNKNOWN:
                if kind == "attribute":
                    builder.unresolved_attribute(key, is_assigned)
            elif type(value) is ModuleType and _has_constant_globals(frame):
                value = builder.track(getattr(value, key, UNKNOWN))
            elif kind == "attribute":
                value = builder.attribute(value, key)
            else:
                value = builder.item(value, key)
                if path.after_mutation:  # so another item may be there by now, as after `pop()`
                    self._look_up(path._replace(scope="unknown", steps=path.steps[i:]), frame, {})

        callee = self._global(path.passed_to, frame) if path.passed_to else None
        if callee is len:
            builder.length(value)
        elif callee is vars and value is not UNKNOWN:
            builder.reflect(value)
        elif not path.assigned:
            builder.escape(value)
            if callee is not None:
                builder.source = str(path.passed_to)
                builder.escape(callee)
