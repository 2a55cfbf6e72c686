"""Memory planning: places a program's private buffers in one arena, by their live ranges."""

from collections.abc import Mapping, Sequence

ALIGNMENT = 64


def plan_buffers(uses: Sequence[set[int]], sizes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Give each buffer of `sizes` room for as long as it lives. `uses` lists those of each step.

    Return their offsets, and the arena's size.
    """
    last_use = {buffer: i for i, used in enumerate(uses) for buffer in used}
    room = {buffer: -(-size // ALIGNMENT) * ALIGNMENT for buffer, size in sizes.items()}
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
        buffers = sorted(buffer for buffer in used if buffer in sizes)
        for buffer in (b for b in buffers if b not in offsets):
            # The tightest fit, and of those the latest freed, which is likeliest to be in cache.
            fits = [start for start in reversed(ends) if ends[start] - start >= room[buffer]]
            start = min(fits, key=lambda x: ends[x] - x, default=starts.get(top, top))
            end = take_gap(start) if start in ends else top
            offsets[buffer], top = start, max(top, start + room[buffer])
            if start + room[buffer] < end:
                add_gap(start + room[buffer], end)
        for buffer in (b for b in buffers if last_use[b] == i and room[b]):
            add_gap(offsets[buffer], offsets[buffer] + room[buffer])
    return offsets, top
