"""Finds runs of steps that treat the rows of their operands apart, to run them a block at a time.

A softmax is four passes over its scores: a maximum, a chain, a sum and a chain. In a loop, a few
rows go through all four while they are in cache, and what lies between is never stored whole.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from needle.backend import DType
from needle.backend.steps import Call, Ref
from needle.fusion.ir import Group, broadcast, reshaped, size, span, touched, written
from needle.fusion.simplify import ALWAYS

MIN_TURNS = 8  # so that threads get nearly equal shares
MIN_ELEMENTS = 1 << 15  # fewer stay in cache as they are
BLOCK, MAX_BLOCK = 1 << 13, 1 << 20  # elements of the largest result in one turn: best, and most
# Each turn reads all of a product's B, which must stay in cache. It may have to pack it, too.
MAX_SHARED_B, MAX_PACKED_B, MAX_UNPACKED_COLUMNS = 1 << 16, 1 << 12, 64


class Stage(NamedTuple):
    """Groups that run in turns, each on a share of its rows. One turn is no loop."""

    groups: list[Group]
    turns: int = 1


def _with_shares(call: Call, change: Callable[[Ref, bool], Ref]) -> Call:
    """Change each operand, given whether its rows are shared out. Those of a plain B are not."""
    whole = 2 if call.kernel == "matmul" and len(call.args[0].shape) == 2 else None
    args = (
        change(x, i != whole and x.shape != ()) if isinstance(x, Ref) else x
        for i, x in enumerate(call.args)
    )
    return Call(call.kernel, tuple(args))


def _first_rows(ref: Ref, count: int) -> Ref:
    strides = ref.strides[0] * (count > 1), *ref.strides[1:]
    return Ref(ref.buffer, ref.offset, (count, *ref.shape[1:]), strides, ref.dtype)


def _separate_axes(head: Call) -> int:
    """How many of its leading axes a call could be cut along."""
    out, a = head.outputs[0], head.refs[-1]
    if head.kernel == "map":
        return len(out.shape)
    if head.kernel == "reduce":  # it adds in the same order, if the axes are outermost in memory
        for axis, n in enumerate(a.shape):
            inner = max([a.dtype.itemsize, *map(abs, a.strides[axis + 1 :])])
            if n > 1 and (out.shape[axis] == 1 or a.strides[axis] <= inner):
                return axis
    if head.kernel != "matmul":
        return 0
    unpacked = a.strides[-1] == a.dtype.itemsize and a.shape[-1] <= MAX_UNPACKED_COLUMNS
    return len(out.shape) - 2 or int(size(a) <= (MAX_SHARED_B if unpacked else MAX_PACKED_B))


def _by_rows(group: Group) -> Group | None:
    """The group with as many of its leading axes as can be merged into one, the rows."""
    shape = group[0].outputs[0].shape

    def merged(call: Call, axes: int) -> Call:
        def merge(x: Ref, is_shared_out: bool) -> Ref:
            x = broadcast(x, shape) if call.kernel == "map" and x.shape else x
            return reshaped(x, (math.prod(x.shape[:axes]), *x.shape[axes:])) if is_shared_out else x

        return _with_shares(call, merge)

    if any(0 in ref.shape for call in group for ref in call.refs):
        return None
    for axes in range(_separate_axes(group[0]), 0, -1):
        try:
            return [merged(call, axes) for call in group]
        except ValueError:
            continue
    return None


def _elements(group: Group) -> int:
    head = group[0]
    return size(head.refs[1] if head.kernel == "reduce" else head.outputs[0])


def _range_of(ref: Ref) -> range | None:
    """The bytes that its rows divide among themselves, or None if they reach into each other."""
    stride, (low, high) = ref.strides[0], span(_first_rows(ref, 1))
    if stride <= 0 or high > (start := low - low % stride) + stride:
        return None
    return range(start, start + ref.shape[0] * stride)


class _Uses:
    """The buffers that some groups use."""

    def __init__(self) -> None:
        self.touched: set[int] = set()
        self.written: set[int] = set()

    def add(self, group: Group) -> None:
        self.touched |= touched(group)
        self.written |= written(group)

    def must_precede(self, group: Group) -> bool:
        return bool(touched(group) & self.written or written(group) & self.touched)


class _Loop:
    """A loop in the making, and the groups that have to wait for its end."""

    def __init__(self) -> None:
        self.whole: list[Group] = []
        self.by_rows: list[Group] = []
        self.waiting: list[Group] = []
        self.inside, self.after = _Uses(), _Uses()
        self.rows = self.elements = 0  # what divides all the groups' rows; the largest group's size
        self.ranges: dict[int, range | None] = {}  # by buffer, if all its operands have the same

    def takes(self, group: Group, by_rows: Group) -> bool:
        rows, ranges, out = self.rows, self.ranges.copy(), by_rows[0].outputs[0]
        if group[0].kernel == "matmul" and len(out.shape) == 2:  # one row would add up otherwise
            rows = math.gcd(rows, 1 if out.shape[0] % 2 else out.shape[0] // 2)

        def note(x: Ref, is_shared_out: bool) -> Ref:
            nonlocal rows
            rows = math.gcd(rows, x.shape[0]) if is_shared_out else rows
            own = _range_of(x) if is_shared_out else None
            ranges[x.buffer] = own if ranges.get(x.buffer, own) == own else None
            return x

        for call in by_rows:
            _with_shares(call, note)
        elements = max(self.elements, _elements(group))
        are_apart = all(ranges[b] for b in self.inside.written | written(group))
        if not (are_apart and rows >= MIN_TURNS and MIN_ELEMENTS <= elements <= rows * MAX_BLOCK):
            return False
        self.rows, self.elements, self.ranges = rows, elements, ranges
        self.whole.append(group)
        self.by_rows.append(by_rows)
        self.inside.add(group)
        return True

    def stages(self) -> list[Stage]:
        if len(self.whole) < 2:
            return [Stage([group]) for group in self.whole + self.waiting]
        fewest = max(MIN_TURNS, min(self.rows, self.elements // BLOCK))
        turns = next(n for n in range(fewest, self.rows + 1) if self.rows % n == 0)
        return [Stage(self.by_rows, turns), *(Stage([group]) for group in self.waiting)]


def find_loops(groups: list[Group]) -> list[Stage]:
    """What cannot join the open loop goes before it if it can, and otherwise waits for its end."""
    stages: list[Stage] = []
    loop = _Loop()
    for group in groups:
        is_large, is_needed = _elements(group) >= MIN_ELEMENTS, loop.inside.must_precede(group)
        by_rows = _by_rows(group) if is_large or is_needed else None
        waits = loop.after.must_precede(group)
        belongs = not waits and (is_needed or not loop.waiting)
        if by_rows and belongs and loop.takes(group, by_rows):
            continue
        if (by_rows and is_large) or group[0].kernel in ALWAYS:
            stages += loop.stages()
            loop = _Loop()
            if not (by_rows and loop.takes(group, by_rows)):
                stages.append(Stage([group]))
        elif waits or is_needed:
            loop.waiting.append(group)
            loop.after.add(group)
        else:
            stages.append(Stage([group]))
    return stages + loop.stages()


class Share(NamedTuple):
    """The bytes of a buffer that the first turn uses, and how far on those of the next turn lie."""

    buffer: int
    advance: int
    dtype: DType
    low: int
    high: int


def first_turn(stage: Stage) -> tuple[list[Group], list[Share]]:
    """The groups as the first turn runs them. Each of their buffers is one of the shares."""
    numbers: dict[tuple[int, int, DType], int] = {}
    ends: dict[int, list[int]] = {}

    def cut(x: Ref, is_shared_out: bool) -> Ref:
        advance = x.shape[0] // stage.turns * x.strides[0] if is_shared_out else 0
        x = _first_rows(x, x.shape[0] // stage.turns) if is_shared_out else x
        number = numbers.setdefault((x.buffer, advance, x.dtype), len(numbers))
        ends.setdefault(number, []).extend(span(x))
        return x._replace(buffer=number)

    groups = [[_with_shares(call, cut) for call in group] for group in stage.groups]
    return groups, [Share(*key, min(ends[i]), max(ends[i])) for key, i in numbers.items()]
