"""Loop tiling: runs consecutive steps whose rows are independent a block of rows at a time.

A softmax is four passes over its scores: a maximum, an exponential, a sum and a division. In a
loop, a few rows go through all four while they are in cache, and no intermediate is stored whole.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from needle.backend import DType, Shape
from needle.backend.steps import Call, Ref
from needle.fusion.ir import Group, broadcast, reshaped, size, span, touched, written
from needle.fusion.simplify import SIDE_EFFECTING
from needle.fusion.unroll import Run

MIN_ITERATIONS = 8  # so that threads get nearly equal shares
MIN_ELEMENTS = 1 << 15  # fewer stay in cache as they are
BLOCK, MAX_BLOCK = 1 << 13, 1 << 20  # elements of an iteration's largest result: ideal, and limit
# Each iteration reads all of a product's B, which must stay in cache. It may have to pack it, too.
MAX_SHARED_B, MAX_PACKED_B, MAX_UNPACKED_COLUMNS = 1 << 16, 1 << 12, 64


class Stage(NamedTuple):
    """The body of a loop over blocks of rows, or with one iteration, a single group on its own."""

    groups: list[Group]
    iterations: int = 1


def _map_operands(call: Call, change: Callable[[Ref, bool], Ref]) -> Call:
    """Change each operand, given whether its rows are partitioned. Those of a 2-D B are not."""
    whole = 2 if call.kernel == "matmul" and len(call.args[0].shape) == 2 else None
    args = (
        change(x, i != whole and x.shape != ()) if isinstance(x, Ref) else x
        for i, x in enumerate(call.args)
    )
    return Call(call.kernel, tuple(args))


def _first_rows(ref: Ref, count: int) -> Ref:
    strides = ref.strides[0] * (count > 1), *ref.strides[1:]
    return Ref(ref.buffer, ref.offset, (count, *ref.shape[1:]), strides, ref.dtype)


def _parallel_axes(head: Call) -> int:
    """How many of its leading axes a call could be split along."""
    out, a = head.outputs[0], head.refs[-1]
    if head.kernel == "map":
        return len(out.shape)
    if head.kernel == "reduce" and out.shape == a.shape:  # a scan
        return 0
    if head.kernel == "reduce":  # it adds in the same order, if the axes are outermost in memory
        for axis, n in enumerate(a.shape):
            inner = max([a.dtype.itemsize, *map(abs, a.strides[axis + 1 :])])
            if n > 1 and (out.shape[axis] == 1 or a.strides[axis] <= inner):
                return axis
    if head.kernel != "matmul":
        return 0
    unpacked = a.strides[-1] == a.dtype.itemsize and a.shape[-1] <= MAX_UNPACKED_COLUMNS
    return len(out.shape) - 2 or int(size(a) <= (MAX_SHARED_B if unpacked else MAX_PACKED_B))


def _innermost(ref: Ref, shape: Shape) -> int:
    """The axis to keep whole, if `ref` is transposed. Cutting it would waste its cache lines."""
    strides = broadcast(ref, shape).strides
    for axis, stride in enumerate(strides):
        if stride == ref.dtype.itemsize and any(strides[axis + 1 :]):
            return axis
    return len(shape)


def _by_rows(group: Group) -> Group | None:
    """The group with as many of its leading axes as can be merged into one, the rows."""
    shape = group[0].outputs[0].shape

    def merged(call: Call, axes: int) -> Call:
        def merge(x: Ref, is_partitioned: bool) -> Ref:
            x = broadcast(x, shape) if call.kernel == "map" and x.shape else x
            return (
                reshaped(x, (math.prod(x.shape[:axes]), *x.shape[axes:])) if is_partitioned else x
            )

        return _map_operands(call, merge)

    if type(group) is Run or any(0 in ref.shape for call in group for ref in call.refs):
        return None
    most = _parallel_axes(group[0])
    if group[0].kernel == "map":
        most = min(most, *(_innermost(ref, shape) for call in group for ref in call.refs))
    for axes in range(most, 0, -1):
        try:
            return [merged(call, axes) for call in group]
        except ValueError:
            continue
    return None


def _elements(group: Group) -> int:
    head = group[0]
    return size(head.refs[1] if head.kernel == "reduce" else head.outputs[0])


def _range_of(ref: Ref) -> range | None:
    """The bytes that its rows divide among themselves, or None if they interleave."""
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


class _LoopBuilder:
    """A loop that is being built, and the groups that must be deferred until after it."""

    def __init__(self) -> None:
        self.whole: list[Group] = []
        self.by_rows: list[Group] = []
        self.deferred: list[Group] = []
        self.inside, self.after = _Uses(), _Uses()
        self.rows = self.elements = 0  # what divides all the groups' rows; the largest group's size
        self.ranges: dict[int, range | None] = {}  # by buffer, if all its operands have the same

    def try_add(self, group: Group, by_rows: Group) -> bool:
        rows, ranges, out = self.rows, self.ranges.copy(), by_rows[0].outputs[0]
        if group[0].kernel == "matmul" and len(out.shape) == 2:  # one row sums in another order
            rows = math.gcd(rows, 1 if out.shape[0] % 2 else out.shape[0] // 2)

        def note(x: Ref, is_partitioned: bool) -> Ref:
            nonlocal rows
            rows = math.gcd(rows, x.shape[0]) if is_partitioned else rows
            own = _range_of(x) if is_partitioned else None
            ranges[x.buffer] = own if ranges.get(x.buffer, own) == own else None
            return x

        for call in by_rows:
            _map_operands(call, note)
        elements = max(self.elements, _elements(group))
        are_disjoint = all(ranges[b] for b in self.inside.written | written(group))
        if not (
            are_disjoint and rows >= MIN_ITERATIONS and MIN_ELEMENTS <= elements <= rows * MAX_BLOCK
        ):
            return False
        self.rows, self.elements, self.ranges = rows, elements, ranges
        self.whole.append(group)
        self.by_rows.append(by_rows)
        self.inside.add(group)
        return True

    def stages(self) -> list[Stage]:
        if len(self.whole) < 2:
            return [Stage([group]) for group in self.whole + self.deferred]
        fewest = max(MIN_ITERATIONS, min(self.rows, self.elements // BLOCK))
        iterations = next(n for n in range(fewest, self.rows + 1) if self.rows % n == 0)
        return [Stage(self.by_rows, iterations), *(Stage([group]) for group in self.deferred)]


def find_loops(groups: list[Group]) -> list[Stage]:
    """A group that cannot join the open loop is hoisted above it if possible, or else deferred."""
    stages: list[Stage] = []
    loop = _LoopBuilder()
    for group in groups:
        is_large, is_needed = _elements(group) >= MIN_ELEMENTS, loop.inside.must_precede(group)
        by_rows = _by_rows(group) if is_large or is_needed else None
        must_defer = loop.after.must_precede(group)
        belongs = not must_defer and (is_needed or not loop.deferred)
        if by_rows and belongs and loop.try_add(group, by_rows):
            continue
        if (by_rows and is_large) or group[0].kernel in SIDE_EFFECTING:
            stages += loop.stages()
            loop = _LoopBuilder()
            if not (by_rows and loop.try_add(group, by_rows)):
                stages.append(Stage([group]))
        elif must_defer or is_needed:
            loop.deferred.append(group)
            loop.after.add(group)
        else:
            stages.append(Stage([group]))
    return stages + loop.stages()


class Partition(NamedTuple):
    """The bytes of a buffer that the first iteration uses, and how far each iteration advances."""

    buffer: int
    advance: int
    dtype: DType
    low: int
    high: int


def first_iteration(stage: Stage) -> tuple[list[Group], list[Partition]]:
    """The groups as the first iteration runs them. Each of their buffers is a partition."""
    numbers: dict[tuple[int, int, DType], int] = {}
    ends: dict[int, list[int]] = {}

    def cut(x: Ref, is_partitioned: bool) -> Ref:
        advance = x.shape[0] // stage.iterations * x.strides[0] if is_partitioned else 0
        x = _first_rows(x, x.shape[0] // stage.iterations) if is_partitioned else x
        number = numbers.setdefault((x.buffer, advance, x.dtype), len(numbers))
        ends.setdefault(number, []).extend(span(x))
        return x._replace(buffer=number)

    groups = [[_map_operands(call, cut) for call in group] for group in stage.groups]
    return groups, [Partition(*key, min(ends[i]), max(ends[i])) for key, i in numbers.items()]
