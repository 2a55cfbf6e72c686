"""Static analysis of bytecode: what each line of a function looks up.

An access path is a name and the accesses that follow it, such as `self.table["k"].size`. Anything
more complex is over-approximated: `f(x).size` gives `f`, `x`, and `.size` of an unknown object.

To add a version of CPython, check what its new and changed instructions look up, list them below,
and run `scripts/pythons`.
"""

import dis
import functools
import sys
from types import CodeType
from typing import Any, Literal, NamedTuple

TESTED_VERSIONS = (3, 11), (3, 12), (3, 13), (3, 14), (3, 15)

LOCALS = {
    "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_AND_CLEAR", "LOAD_DEREF", "LOAD_CLASSDEREF",
    "LOAD_FROM_DICT_OR_DEREF",
}  # fmt: skip
GLOBALS = {
    "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL",
}  # fmt: skip
ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
NO_OPS = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}
CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_OTHER_LOOKUPS = {"IMPORT_NAME", "IMPORT_FROM", "LOAD_SUPER_ATTR", "MATCH_CLASS"}
# These look up nothing but special methods, and use only constants and what is on the stack.
_STACK_ONLY = {
    # Frames and variables
    "RESUME", "MAKE_CELL", "COPY_FREE_VARS", "LOAD_CLOSURE", "LOAD_LOCALS", "STORE_FAST",
    "STORE_DEREF", "STORE_NAME", "DELETE_FAST", "DELETE_DEREF", "DELETE_NAME", "POP_TOP", "COPY",
    "SWAP", "RETURN_VALUE", "RETURN_CONST", "KW_NAMES", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE",
    "LOAD_BUILD_CLASS", "SETUP_ANNOTATIONS", "CALL_INTRINSIC_1", "CALL_INTRINSIC_2",
    # Constants and operators
    "LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_ASSERTION_ERROR", "UNARY_INVERT", "UNARY_NEGATIVE",
    "UNARY_NOT", "UNARY_POSITIVE", "TO_BOOL", "BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP",
    "BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR", "BINARY_SLICE", "STORE_SLICE",
    # Containers and strings
    "BUILD_LIST", "BUILD_TUPLE", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SLICE",
    "LIST_APPEND", "LIST_EXTEND", "LIST_TO_TUPLE", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_MERGE",
    "DICT_UPDATE", "UNPACK_SEQUENCE", "UNPACK_EX", "GET_LEN", "MATCH_KEYS", "MATCH_MAPPING",
    "MATCH_SEQUENCE", "BUILD_STRING", "FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC",
    "CONVERT_VALUE", "BUILD_INTERPOLATION", "BUILD_TEMPLATE",
    # Jumps
    "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_IF_TRUE_OR_POP",
    "JUMP_IF_FALSE_OR_POP",
    *(
        f"POP_JUMP{direction}_IF_{condition}"
        for direction in ("", "_FORWARD", "_BACKWARD")
        for condition in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    ),
    # Iterators and generators
    "GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER", "RETURN_GENERATOR", "YIELD_VALUE", "SEND",
    "END_SEND", "GET_YIELD_FROM_ITER", "CLEANUP_THROW",
    # Exceptions and `with`
    "RAISE_VARARGS", "RERAISE", "PUSH_EXC_INFO", "POP_EXCEPT", "CHECK_EXC_MATCH", "CHECK_EG_MATCH",
    "PREP_RERAISE_STAR", "BEFORE_WITH", "LOAD_SPECIAL", "WITH_EXCEPT_START",
}  # fmt: skip
KNOWN = LOCALS | GLOBALS | ATTRIBUTES | CALLS | _OTHER_LOOKUPS | _STACK_ONLY


def is_tested_python() -> bool:
    return sys.implementation.name == "cpython" and sys.version_info[:2] in TESTED_VERSIONS


class Access(NamedTuple):
    """An attribute, or an item whose key is a constant or the value of a local variable."""

    kind: Literal["attribute", "item", "item by local"]
    key: Any


class AccessPath(NamedTuple):
    scope: Literal["local", "global", "constant", "import", "unknown", "unsupported"]
    name: Any
    steps: tuple[Access, ...] = ()
    assigned: bool = False  # whether the line writes there, and does not read
    # The global that is called with this path as its first argument, as in `len(self.items)`.
    passed_to: str | None = None
    source: str = ""
    after_mutation: bool = False  # whether its line may have changed a container before it is read


class _Instruction(NamedTuple):
    name: str
    value: Any
    line: int | None
    is_target: bool  # of a jump, so that the stack's contents may come from elsewhere


def _instructions(code: CodeType) -> list[_Instruction]:
    """The bytecode, normalized across versions of Python."""
    result: list[_Instruction] = []
    is_target = False
    for x in dis.get_instructions(code):
        is_target |= x.is_jump_target
        name, line = x.opname.replace("_BORROW", ""), x.positions and x.positions.lineno
        if name in NO_OPS:
            continue
        if name == "LOAD_ATTR" and not is_target and result[-1][:2] == ("COPY", 1):
            is_target = result.pop().is_target  # `a.b += 1` reads just what `a.b` does
        parts = [(name, x.argval)]
        if name.count("_FAST") == 2:  # two instructions in one
            parts = list(zip(name.replace("FAST_", "FAST ").split(), x.argval, strict=True))
        elif name == "BINARY_OP" and x.argrepr == "[]":
            parts = [("BINARY_SUBSCR", None)]
        elif name == "LOAD_SMALL_INT":
            parts = [("LOAD_CONST", x.argval)]
        elif name == "IMPORT_NAME":  # which comes after its level, and the names that it takes
            parts = [(name, "." * result[-2].value + x.argval)]
        for name, value in parts:
            result.append(_Instruction(name, value, line, is_target))
            is_target = False
    return result


def _start(x: _Instruction) -> AccessPath | None:
    if x.name not in KNOWN:
        return AccessPath("unsupported", x.name)
    if x.name in LOCALS:
        return AccessPath("local", x.value)
    if x.name in GLOBALS:
        return AccessPath("global", x.value, assigned=not x.name.startswith("LOAD"))
    if x.name == "IMPORT_NAME":
        return AccessPath("import", x.value)
    if x.name in (*ATTRIBUTES, "IMPORT_FROM", "LOAD_SUPER_ATTR"):
        return AccessPath("unknown", None, (Access("attribute", x.value),))
    if x.name == "MATCH_CLASS":  # which reads attributes by name
        return AccessPath("constant", getattr)
    return None


def _extend(
    path: AccessPath, rest: list[_Instruction], rebound: set[str]
) -> tuple[AccessPath, int]:
    """Extend `path` over the instructions that come next. Also return how many it consumed."""
    taken = 0
    while not path.assigned and taken < len(rest) and not rest[taken].is_target:
        x, after = rest[taken], rest[taken + 1 : taken + 2]
        is_key = after and after[0].name == "BINARY_SUBSCR" and not after[0].is_target
        if x.name in ATTRIBUTES:
            step, taken = Access("attribute", x.value), taken + 1
        elif is_key and path.scope != "unknown" and x.name == "LOAD_CONST":
            step, taken = Access("item", x.value), taken + 2
        elif (
            is_key and path.scope != "unknown" and x.name == "LOAD_FAST" and x.value not in rebound
        ):
            step, taken = Access("item by local", x.value), taken + 2
        else:
            break
        path = path._replace(steps=(*path.steps, step), assigned=not x.name.startswith("LOAD"))
    return path, taken


def _source_text(path: AccessPath) -> str:
    steps = (
        f".{key}" if kind == "attribute" else f"[{key!r}]" if kind == "item" else f"[{key}]"
        for kind, key in path.steps
    )
    return f"{path.name if isinstance(path.name, str) else '(...)'}{''.join(steps)}"


@functools.lru_cache(maxsize=4096)
def paths_by_line(code: CodeType, filename: str) -> dict[int | None, list[AccessPath]]:
    """`filename` is for the cache, to which code objects from different files can be equal."""
    instructions = _instructions(code)
    rebound: dict[int | None, set[str]] = {x.line: set() for x in instructions}
    for x in instructions:
        if x.name in ("STORE_FAST", "STORE_DEREF"):
            rebound[x.line].add(x.value)

    paths: dict[int | None, list[AccessPath]] = {line: [] for line in rebound}
    # What each line has done so far: the globals and attributes it assigned, and whether it has
    # made a call or assigned to an item.
    assigned: dict[int | None, set[str]] = {line: set() for line in rebound}
    mutating: set[int | None] = set()
    i, callee = 0, None
    while i < len(instructions):
        x, i = instructions[i], i + 1
        if (path := _start(x)) is None:
            if x.name in (*CALLS, "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
                mutating.add(x.line)
            callee = None
            continue
        path, taken = _extend(path, instructions[i : i + 32], rebound[x.line])
        i += taken
        path = path._replace(source=_source_text(path), after_mutation=x.line in mutating)
        names = [path.name, *(key for kind, key in path.steps if kind == "attribute")]
        # What the line itself assigns, as a loop does, was not yet there when it began.
        is_rebound = path.scope == "local" and path.name in rebound[x.line]
        if may_differ := is_rebound or not assigned[x.line].isdisjoint(names):
            paths[x.line].append(path._replace(scope="unknown"))
        if path.assigned:
            assigned[x.line].add(names[-1])
        following = instructions[i : i + 2]
        is_plain = not any(y.is_target for y in (x, *following[:1]))
        if callee and is_plain and path.scope != "unknown" and not may_differ:
            on_this_line = paths[x.line][-1:] == [callee]
            if on_this_line and following[0].name == "CALL" and following[0].value == 1:
                paths[x.line].pop()
                path = path._replace(passed_to=callee.name)
        paths[x.line].append(path)
        callee = path if path.scope == "global" and not (path.steps or path.passed_to) else None
    return paths
