"""Reads from a function's bytecode what each of its lines looks up.

A path is a name and the steps that follow it, such as `self.table["k"].size`. Whatever is not so
simple is covered by less exact paths: `f(x).size` gives `f`, `x`, and `.size` with no known start.
"""

import dis
import functools
from types import CodeType
from typing import Any, Literal, NamedTuple

from needle.tracing import opcodes


class Step(NamedTuple):
    """An attribute, or an item whose key is a constant or the value of a local variable."""

    kind: Literal["attribute", "item", "item by local"]
    key: Any


class Path(NamedTuple):
    scope: Literal["local", "global", "constant", "import", "unknown", "unsupported"]
    name: Any
    steps: tuple[Step, ...] = ()
    assigned: bool = False  # whether the line writes there, and does not read
    # The global that is called with this path as its first argument, as in `len(self.items)`.
    passed_to: str | None = None
    spelling: str = ""
    is_late: bool = False  # whether its line may have changed a container before it is read


class _Instruction(NamedTuple):
    name: str
    value: Any
    line: int | None
    is_target: bool  # of a jump, so that what lies on the stack may come from elsewhere


def _instructions(code: CodeType) -> list[_Instruction]:
    """The bytecode, less what differs between versions of Python."""
    result: list[_Instruction] = []
    is_target = False
    for x in dis.get_instructions(code):
        is_target |= x.is_jump_target
        name, line = x.opname.replace("_BORROW", ""), x.positions and x.positions.lineno
        if name in opcodes.FILLERS:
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


def _start(x: _Instruction) -> Path | None:
    if x.name not in opcodes.KNOWN:
        return Path("unsupported", x.name)
    if x.name in opcodes.LOCALS:
        return Path("local", x.value)
    if x.name in opcodes.GLOBALS:
        return Path("global", x.value, assigned=not x.name.startswith("LOAD"))
    if x.name == "IMPORT_NAME":
        return Path("import", x.value)
    if x.name in (*opcodes.ATTRIBUTES, "IMPORT_FROM", "LOAD_SUPER_ATTR"):
        return Path("unknown", None, (Step("attribute", x.value),))
    if x.name == "MATCH_CLASS":  # which reads attributes by name
        return Path("constant", getattr)
    return None


def _follow(path: Path, rest: list[_Instruction], rebound: set[str]) -> tuple[Path, int]:
    """Extend `path` over the instructions that come next. Return how many it took, too."""
    taken = 0
    while not path.assigned and taken < len(rest) and not rest[taken].is_target:
        x, after = rest[taken], rest[taken + 1 : taken + 2]
        is_key = after and after[0].name == "BINARY_SUBSCR" and not after[0].is_target
        if x.name in opcodes.ATTRIBUTES:
            step, taken = Step("attribute", x.value), taken + 1
        elif is_key and path.scope != "unknown" and x.name == "LOAD_CONST":
            step, taken = Step("item", x.value), taken + 2
        elif (
            is_key and path.scope != "unknown" and x.name == "LOAD_FAST" and x.value not in rebound
        ):
            step, taken = Step("item by local", x.value), taken + 2
        else:
            break
        path = path._replace(steps=(*path.steps, step), assigned=not x.name.startswith("LOAD"))
    return path, taken


def _spelled(path: Path) -> str:
    steps = (
        f".{key}" if kind == "attribute" else f"[{key!r}]" if kind == "item" else f"[{key}]"
        for kind, key in path.steps
    )
    return f"{path.name if isinstance(path.name, str) else '(...)'}{''.join(steps)}"


@functools.lru_cache(maxsize=4096)
def paths_by_line(code: CodeType, filename: str) -> dict[int | None, list[Path]]:
    """`filename` is for the cache, to which code objects from different files can be equal."""
    instructions = _instructions(code)
    rebound: dict[int | None, set[str]] = {x.line: set() for x in instructions}
    for x in instructions:
        if x.name in ("STORE_FAST", "STORE_DEREF"):
            rebound[x.line].add(x.value)

    paths: dict[int | None, list[Path]] = {line: [] for line in rebound}
    # What each line has done so far: the globals and attributes it assigned, and whether it has
    # made a call or assigned to an item.
    assigned: dict[int | None, set[str]] = {line: set() for line in rebound}
    acting: set[int | None] = set()
    i, callee = 0, None
    while i < len(instructions):
        x, i = instructions[i], i + 1
        if (path := _start(x)) is None:
            if x.name in (*opcodes.CALLS, "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
                acting.add(x.line)
            callee = None
            continue
        path, taken = _follow(path, instructions[i : i + 32], rebound[x.line])
        i += taken
        path = path._replace(spelling=_spelled(path), is_late=x.line in acting)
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
