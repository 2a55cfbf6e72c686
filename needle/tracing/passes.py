"""Optimisations of a recording. None changes a bit of any result.

`private` is the set of buffers that nothing outside the recording can see.
"""

from collections import Counter
from collections.abc import Mapping

from needle.backend.steps import Call, Callback, Chain, Descent, Product, Ref, Step, Tile
from needle.tracing.trace import Group, touched, written

MAX_GROUP = 8  # the number of scratch tiles in backend_cpu/chain.h
ALIGNMENT = 64

# These run even if their results are unused, since they raise errors or have effects.
_ALWAYS = ("call", "gather", "scatter", "softmax_loss")


def drop_dead_work(calls: list[Call], private: set[int]) -> list[Call]:
    """Drop the calls whose results nobody reads."""
    unread, kept = set(private), []
    for call in reversed(calls):
        if call.kernel in _ALWAYS or not written([call]) <= unread:
            kept.append(call)
            unread -= touched([call])
    return kept[::-1]


def _can_join(group: Group, call: Call) -> bool:
    """Whether running `call` on each tile of `group` in turn equals running it afterwards."""
    head, joined = group[0], [*group, call]
    shape = head.outputs[0].shape
    if len(joined) > MAX_GROUP or call.outputs[0].shape != shape:
        return False
    changed = written(joined)
    if head.kernel == "matmul":
        if len(shape) != 2 or any(ref.buffer in changed for ref in head.refs[1:]):
            return False
    elif head.kernel != "map":
        return False
    views = {ref for member in joined for ref in member.refs if ref.buffer in changed}
    return len(views) == len(changed)


def fuse(calls: list[Call]) -> list[Group]:
    """Hang each map on the matmul or chain that feeds it, delaying that one if need be.

    This is what folds a bias and an activation into a product, and an update into its gradient.
    """
    groups: list[Group] = []
    last_use: dict[int, int] = {}  # by buffer, the index of a group
    last_write: dict[int, int] = {}
    barrier = -1  # Python code may touch any buffer
    for call in calls:
        group = [call]
        sources = {
            last_write[b] for b in touched(group) if b in last_write and call.kernel == "map"
        }
        for i in sorted(sources, reverse=True):
            earlier = groups[i]
            if (
                i > barrier
                and all(last_use[b] == i for b in written(earlier))
                and all(last_write.get(b, -1) <= i for b in touched(earlier))
                and _can_join(earlier, call)
            ):
                group, groups[i] = [*earlier, call], []
                break
        last_use.update(dict.fromkeys(touched(group), len(groups)))
        last_write.update(dict.fromkeys(written(group), len(groups)))
        if call.kernel == "call":
            barrier = len(groups)
        groups.append(group)
    return [group for group in groups if group]


def _in_tiles(call: Call, numbers: Mapping[int, int]) -> Call:
    """Replace the operands in each buffer of `numbers` by the tile of that number."""
    args = (
        Tile(numbers[x.buffer], x.shape, x.dtype)
        if isinstance(x, Ref) and x.buffer in numbers
        else x
        for x in call.args
    )
    return Call(call.kernel, tuple(args))


def keep_in_tiles(groups: list[Group], private: set[int]) -> list[Group]:
    """Never store what only one group uses: let it live in that group's scratch tiles.

    Only maps work on tiles. A matmul keeps its buffer, for partial sums.
    """
    users = Counter(buffer for group in groups for buffer in touched(group))
    result = []
    for group in groups:
        numbers: dict[int, int] = {}
        for position, call in enumerate(group):
            buffer = call.outputs[0].buffer
            if len(group) > 1 and buffer in private and users[buffer] == 1:
                numbers.setdefault(buffer, position)
        result.append([_in_tiles(c, numbers) if c.kernel == "map" else c for c in group])
    return result


def plan_buffers(groups: list[Group], sizes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Place buffers of these sizes in one arena, reusing the room of those that are done with.

    Return their offsets, and the arena's size.
    """
    last_use = {buffer: i for i, group in enumerate(groups) for buffer in touched(group)}
    blocks: dict[int, tuple[int, int]] = {}  # by buffer, (size, offset)
    free: list[tuple[int, int]] = []
    end = 0
    for i, group in enumerate(groups):
        buffers = sorted(touched(group) & sizes.keys())
        for buffer in (b for b in buffers if b not in blocks):
            size = -(-sizes[buffer] // ALIGNMENT) * ALIGNMENT
            # The tightest fit, and of those the latest freed, which is likeliest to be in cache.
            if fits := [block for block in reversed(free) if size <= block[0] <= 4 * size]:
                blocks[buffer] = min(fits, key=lambda block: block[0])
                free.remove(blocks[buffer])
            else:
                blocks[buffer], end = (size, end), end + size
        free += [blocks[buffer] for buffer in buffers if last_use[buffer] == i]
    return {buffer: offset for buffer, (_, offset) in blocks.items()}, end


def find_descent(product: Tile, maps: Group) -> Descent | None:
    """Recognise plain SGD: all that is done with `product` is weights -= rate * product."""
    if len(maps) != 1 or maps[0].name != "descend":
        return None
    _, out, weights, slope, rate = maps[0].args
    in_place = isinstance(out, Ref) and out == weights and out.dtype == product.dtype
    single_rate = isinstance(rate, Ref) and rate.shape == ()
    return Descent(weights, rate) if in_place and single_rate and slope == product else None


def as_step(group: Group) -> Step:
    """Turn a group into the record that a backend plans."""
    head, *maps = group
    if head.kernel == "map":
        return Chain(tuple(group))
    if head.kernel == "call":
        function, out, *inputs = head.args
        return Callback(function, out, tuple(inputs))
    if head.kernel != "matmul":
        return head
    out, a, b = head.args
    product = Tile(0, out.shape, out.dtype)
    if descent := find_descent(product, maps):
        return Product(out, a, b, stored=False, descent=descent)
    stored = not any(product in call.args for call in maps)
    return Product(out, a, b, tuple(maps), stored)
