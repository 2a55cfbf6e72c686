"""Memory planning: places a program's private buffers in one arena, by their live ranges."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

ALIGNMENT = 64
MAX_SMALL = 1024  # bytes


def plan_buffers(uses: Sequence[set[int]], sizes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Give each buffer of `sizes` room for as long as it lives. `uses` lists those of each step.

    Return their offsets, and the arena's size.
    """
    last_use = {buffer: i for i, used in enumerate(uses) for buffer in used}
    large = {b: -(-size // ALIGNMENT) * ALIGNMENT for b, size in sizes.items() if size > MAX_SMALL}
    small = {b: 1 << max(size - 1, 7).bit_length() for b, size in sizes.items() if b not in large}
    offsets, top = _by_best_fit([large.keys() & used for used in uses], large, last_use)

    # A long program has too many small buffers to search for gaps. Each size has a free list.
    free: dict[int, list[int]] = defaultdict(list)
    for i, used in enumerate(uses):
        for buffer in used:
            if buffer not in offsets and (room := small.get(buffer)):
                if not free[room]:
                    start, top = top, top + max(room, ALIGNMENT)
                    free[room] += range(start, top, room)
                offsets[buffer] = free[room].pop()
        for buffer in used:
            if last_use[buffer] == i and buffer in small:
                free[small[buffer]].append(offsets[buffer])
    return offsets, top


def _by_best_fit(
    uses: Sequence[set[int]], room: Mapping[int, int], last_use: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    offsets: dict[int, int] = {}
    starts: dict[int, int] = {}  # of the gaps, by their ends
    ends: dict[int, int] = {}  # and the reverse
    top = 0

    def take_gap(start: int) -> int:
        del starts[end := ends.pop(start)]
        return end

    def add_gap(start: int, end: int) -> None:
        if start in starts:
            take_gap(start := starts[start])
        if end in ends:
            end = take_gap(end)
        if start < end:
            ends[start], starts[end] = end, start

    for i, used in enumerate(uses):
        buffers = sorted(used)
        for buffer in (b for b in buffers if b not in offsets):
            # The tightest fit, and of those the latest freed, which is likeliest to be in cache.
            fits = [start for start in reversed(ends) if ends[start] - start >= room[buffer]]
            start = min(fits, key=lambda x: ends[x] - x, default=starts.get(top, top))
            end = take_gap(start) if start in ends else top
            offsets[buffer], top = start, max(top, start + room[buffer])
            if start + room[buffer] < end:
                add_gap(start + room[buffer], end)
        for buffer in (b for b in buffers if last_use[b] == i):
            add_gap(offsets[buffer], offsets[buffer] + room[buffer])
    return offsets, top
