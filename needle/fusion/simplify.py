"""Copy propagation, common subexpression elimination and dead code elimination."""

from collections import Counter, defaultdict
from operator import attrgetter
from typing import Any

from needle.backend.steps import Call, Ref
from needle.fusion.ir import Trace, size

# These run even if their results are unused, since they raise errors or have effects.
SIDE_EFFECTING = ("call", "gather", "scatter", "softmax_loss")

# Recomputing one of these in a fused kernel costs less than storing and loading it.
_CHEAP = {"copy", "negate", "add", "subtract", "multiply", "divide", "relu", "relu_backward"}
MAX_REUSED = 1 << 20  # elements. A larger result would have left the cache, and hold much memory.

_buffer = attrgetter("buffer")


def _relocated(call: Call, moved: dict[int, tuple[int, int]]) -> Call:
    return call if moved.keys().isdisjoint(map(_buffer, call.refs)) else call.with_refs(moved)


def find_barriers(calls: list[Call]) -> set[int]:
    """The ids of the calls that may raise or run Python, and that no other call may move past.

    Indices that have passed once cannot fail again, as those of a gather in its gradient.
    """
    writes: dict[int, int] = defaultdict(int)
    first: dict[Any, int] = {}
    for call in calls:
        if call.kernel in ("gather", "scatter"):
            out, a, *indices = call.refs
            limits = (a if call.kernel == "gather" else out).shape[: len(indices)]
            first.setdefault((limits, *((x, writes[x.buffer]) for x in indices)), id(call))
        elif call.kernel in SIDE_EFFECTING:
            first[id(call)] = id(call)
        for out in call.outputs:
            writes[out.buffer] += 1
    return set(first.values())


def eliminate_dead_code(calls: list[Call], private: set[int]) -> list[Call]:
    """Drop the calls whose results nobody reads."""
    unread, kept = set(private), []
    for call in reversed(calls):
        if call.kernel in SIDE_EFFECTING or call.outputs[0].buffer not in unread:
            kept.append(call)
            unread.difference_update(map(_buffer, call.refs))
    return kept[::-1]


def propagate_copies(calls: list[Call], private: set[int], trace: Trace) -> list[Call]:
    """Read the original instead of a whole copy of it, if neither changes afterwards."""
    writes = Counter(ref.buffer for call in calls for ref in call.outputs)
    last_write = {ref.buffer: i for i, call in enumerate(calls) for ref in call.outputs}
    # A callback may write to a fixed buffer, such as a weight, without a trace.
    last_callback = max((i for i, call in enumerate(calls) if call.kernel == "call"), default=-1)
    last_write |= {b: max(last_write.get(b, -1), last_callback) for b in trace.fixed}
    moved: dict[int, tuple[int, int]] = {}
    kept = []
    for i, call in enumerate(calls):
        call = _relocated(call, moved)
        if call.name == "copy" and len(call.refs) == 2:
            out, source = call.refs
            is_whole = out == trace.layouts[out.buffer] and source[2:] == out[2:]
            stays = last_write.get(source.buffer, -1) < i
            if is_whole and stays and out.buffer in private and writes[out.buffer] == 1:
                moved[out.buffer] = source.buffer, source.offset
                continue
        kept.append(call)
    return kept


def eliminate_common_subexpressions(calls: list[Call], private: set[int]) -> list[Call]:
    """Reuse an earlier result instead of recomputing it. This is local value numbering."""
    writes = Counter(ref.buffer for call in calls for ref in call.outputs)
    assigned_once = {buffer for buffer in private if writes[buffer] == 1}
    # What each buffer holds: nothing yet, or what a call left in one of its outputs.
    contents: dict[int, tuple[int, int] | None] = dict.fromkeys(private)
    first_calls: dict[tuple[Any, ...], int] = {}  # by what they compute
    moved: dict[int, tuple[int, int]] = {}

    def value_number(x: Any) -> Any:  # repr tells 0 from 0.0 and -0.0
        return (contents.get(x.buffer, x.buffer), x[1:]) if type(x) is Ref else repr(x)

    kept = []
    for i, call in enumerate(calls):
        if call.kernel == "call":  # Python code may write to any buffer, and give any result
            first_calls.clear()
        key = (
            (i,) if call.kernel in SIDE_EFFECTING else (call.kernel, *map(value_number, call.args))
        )
        first = first_calls.setdefault(key, i)
        for n, ref in enumerate(call.outputs):
            contents[ref.buffer] = first, n
        out, earlier = call.outputs[0], calls[first].outputs[0]
        is_worth_it = first < i and call.name not in _CHEAP and size(out) <= MAX_REUSED
        if is_worth_it and {out.buffer, earlier.buffer} <= assigned_once:
            moved[out.buffer] = earlier.buffer, 0
        else:
            kept.append(_relocated(call, moved))
    return kept
