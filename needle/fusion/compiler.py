"""The pipeline: runs the passes on a trace, and has the device plan the result."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from needle.backend import Array
from needle.backend.dtypes import float64
from needle.backend.steps import Buffer, Call, Loop, Ref, Step, Unrolled
from needle.fusion import fuse, loops, memory_planning, simplify
from needle.fusion.ir import Group, Trace, reshape_and_transpose, size, touched, written
from needle.fusion.unroll import Run

Relocations = dict[int, tuple[int, int]]  # by buffer: the one that it lies in, and its offset there


def _calls(stage: loops.Stage) -> list[Call]:
    return [call for group in stage.groups for call in group]


def _as_step(group: Group, moved: Relocations) -> Step:
    calls = [call.with_refs(moved) for call in group]
    return Unrolled(tuple(calls)) if type(group) is Run else fuse.as_step(calls)


def _as_loop(stage: loops.Stage, own: set[int], moved: Relocations) -> Loop:
    """The buffers `own` are used nowhere else, so each thread needs room for one iteration only."""
    groups, partitions = loops.first_iteration(stage)
    local = {
        i: partition.high - partition.low
        for i, partition in enumerate(partitions)
        if partition.buffer in own
    }
    groups = fuse.keep_in_tiles(groups, set(local))
    offsets, local_bytes = memory_planning.plan_buffers([touched(group) for group in groups], local)

    parts: list[Buffer] = []
    inner, changed = {}, written(_calls(stage))
    for i, (buffer, advance, dtype, low, high) in enumerate(partitions):
        if i not in local:
            outer, start = moved[buffer]
            shape = stage.iterations, (high - low) // dtype.itemsize
            rows = Ref(outer, start + low, shape, (advance, dtype.itemsize), dtype)
            inner[i] = len(parts), -low
            parts.append(Buffer(rows, buffer in changed))
    inner |= {i: (len(parts), offset - partitions[i].low) for i, offset in offsets.items()}
    return Loop(
        stage.iterations, tuple(parts), local_bytes, tuple(_as_step(x, inner) for x in groups)
    )


def _optimize(trace: Trace, slots: dict[int, int]) -> tuple[list[Step], int | None]:
    """The steps, and the bytes of any arena. Buffers without a slot are private to them."""
    private = set(range(len(trace.layouts))) - slots.keys()
    calls = simplify.propagate_copies(trace.calls, private, trace)
    calls = simplify.eliminate_dead_code(
        simplify.eliminate_common_subexpressions(calls, private), private
    )
    stages = loops.find_loops(fuse.fuse(calls))
    users = Counter(buffer for stage in stages for buffer in touched(_calls(stage)))
    own = {buffer for buffer in private if users[buffer] == 1}

    uses = []
    for stage in stages:
        if stage.iterations > 1:
            uses.append(touched(_calls(stage)) - own)
        elif type(stage.groups[0]) is Run:
            uses += [{ref.buffer for ref in call.refs} for call in stage.groups[0]]
        else:
            stage.groups[:] = fuse.keep_in_tiles(stage.groups, own)
            uses.append(touched(_calls(stage)))
    sizes = {b: size(trace.layouts[b]) * trace.layouts[b].dtype.itemsize for b in private}
    offsets, arena_bytes = memory_planning.plan_buffers(uses, sizes)
    moved = {buffer: (slot, 0) for buffer, slot in slots.items()}
    moved |= {buffer: (len(slots), offset) for buffer, offset in offsets.items()}
    steps = [
        _as_loop(x, own, moved) if x.iterations > 1 else _as_step(x.groups[0], moved)
        for x in stages
    ]
    return steps, arena_bytes if offsets else None


class Compiled:
    """A program, whose buffers are the fixed ones, the inputs, the results and last the arena.

    Results are allocated for each run, so runs never share them.
    """

    def __init__(self, trace: Trace, inputs: Sequence[int], visible: Iterable[Ref]) -> None:
        self.device, self.layouts = device, layouts = trace.device, trace.layouts
        self.fixed, given = tuple(trace.fixed.values()), [*trace.fixed, *inputs]
        # Python may keep what it is passed, so no later step may reuse that memory.
        callbacks = [call for call in trace.calls if call.kernel == "call"]
        passed = [ref for call in callbacks for ref in call.refs[len(call.outputs) :]]
        results = {ref.buffer for ref in (*visible, *passed)} - set(given)
        self.slots = {buffer: slot for slot, buffer in enumerate(given + sorted(results))}
        steps, arena_bytes = _optimize(trace, self.slots)
        self.names, self.written = [step.name for step in steps], written(trace.calls)
        buffers = [Buffer(layouts[b], b in self.written, b in results) for b in self.slots]
        if arena_bytes is not None:
            arena = Ref(len(buffers), 0, (arena_bytes // 8,), (8,), float64)
            buffers.append(Buffer(arena, written=True, is_allocated=True))
        assert device.plan is not None
        self.program = device.plan(buffers, steps)

    def getter(self, ref: Ref | None) -> Callable[[Sequence[Array]], Any]:
        """A function from the arrays of one run to what `ref` stands for in them."""
        if ref is None:
            return lambda arrays: None
        slot, layout = self.slots[ref.buffer], self.layouts[ref.buffer]
        if ref == layout:
            return itemgetter(slot)
        if way := reshape_and_transpose(layout, ref):
            return lambda arrays: arrays[slot].reshape(way[0]).transpose(way[1])
        view = self.device.storage.view
        return lambda arrays: view(arrays[slot], ref.shape, ref.strides, ref.offset)
