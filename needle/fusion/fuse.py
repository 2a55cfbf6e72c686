"""Operator fusion: joins elementwise maps to each other, and to matmuls as their epilogues."""

from collections import Counter, defaultdict
from itertools import takewhile
from typing import Any

from needle.backend import DType
from needle.backend.dtypes import bool_, float32, float64
from needle.backend.shapes import inverse
from needle.backend.steps import (
    MAX_TILES,
    Call,
    Callback,
    FusedElementwise,
    Product,
    Ref,
    SgdUpdate,
    Tile,
)
from needle.fusion.ir import (
    Group,
    are_disjoint,
    broadcast,
    memory_order,
    permuted,
    reshaped,
    size,
    span,
    touched,
    written,
)
from needle.fusion.simplify import find_barriers
from needle.fusion.unroll import Run, find_runs

MAX_GROUP = 32  # calls


def _reshape_maps(maps: Group, ours: Ref, theirs: Ref) -> Group:
    """The same maps on another shape, in which the operand `ours` is `theirs` if it can be."""
    shape, order = maps[0].outputs[0].shape, memory_order(theirs)

    def reshape(x: Any) -> Any:
        if not isinstance(x, Ref) or not x.shape:
            return x
        in_order = permuted(broadcast(x, shape), memory_order(ours))
        return permuted(reshaped(in_order, permuted(theirs, order).shape), inverse(order))

    if ours == theirs or ours.shape != shape or not shape or not theirs.shape:
        return maps
    try:
        return [Call("map", tuple(map(reshape, call.args))) for call in maps]
    except ValueError:
        return maps


def _is_tileable(group: Group) -> bool:
    """Whether running all of the calls on each tile in turn equals running one after another."""
    head, shape, changed = group[0], group[0].outputs[0].shape, written(group)
    if any(call.kernel != "map" or call.outputs[0].shape != shape for call in group[1:]):
        return False
    if head.kernel == "matmul" and len(shape) != 2:
        return False
    outputs = {call.outputs[0] for call in group}
    factors = head.refs[1:] if head.kernel == "matmul" else []
    views = {ref for call in group for ref in call.refs if ref.buffer in changed}
    return outputs.isdisjoint(factors) and all(
        view == out or are_disjoint(view, out) for view in views for out in outputs
    )


def _has_gaps(ref: Ref) -> bool:
    low, high = span(ref)
    return len(ref.shape) > 2 and high - low > size(ref) * ref.dtype.itemsize


def _writes_transposed(group: Group) -> bool:
    """Whether the last call would make the others cross their rows, a cache line for each element.

    That is so for a product, and for several maps, which all run in the order of the last.
    """
    first, last = group[0].outputs[0], group[-1].outputs[0]
    if group[0].kernel == "matmul":
        orders = {memory_order(call.outputs[0]) for call in group}
        return 1 not in first.shape and len(orders) > 1
    return len(group) > 2 and _innermost_axis(first) != _innermost_axis(last)


def _innermost_axis(ref: Ref) -> list[int]:
    return [axis for axis in memory_order(ref) if ref.shape[axis] > 1][-1:]


def _try_fuse(earlier: Group, later: Group) -> Group | None:
    """One group for two, where `earlier` writes what `later` uses."""
    if len(earlier) + len(later) > MAX_GROUP or earlier[0].kernel not in ("map", "matmul"):
        return None
    if _has_gaps(later[-1].outputs[0]):  # which would cut the others' rows short
        return None
    outputs = {call.outputs[0].buffer: call.outputs[0] for call in earlier}
    used = next(ref for call in later for ref in call.refs if ref.buffer in outputs)
    if later[0].kernel == "map":
        group = earlier + _reshape_maps(later, used, outputs[used.buffer])
    elif earlier[0].kernel == "map" and written(later[:1]).isdisjoint(touched(earlier)):
        group = later[:1] + _reshape_maps(earlier, outputs[used.buffer], used) + later[1:]
    else:
        return None
    return group if _is_tileable(group) and not _writes_transposed(group) else None


def fuse(calls: list[Call]) -> list[Group]:
    """Fuse each map with the matmul and the maps that produce its inputs, delaying them if needed.

    This is what folds a bias and an activation into a product, and an update into its gradient.
    """
    groups: list[Group] = []  # one that has been delayed leaves an empty one in its place
    users: dict[int, list[int]] = defaultdict(list)  # by buffer, indices of groups
    writers: dict[int, list[int]] = defaultdict(list)
    barriers, barrier = find_barriers(calls), -1

    def can_delay(i: int) -> bool:
        conflicts = [users[b] for b in written(groups[i])] + [
            writers[b] for b in touched(groups[i])
        ]
        return i > barrier and not any(
            groups[j]
            for indices in conflicts
            for j in takewhile(lambda j: j > i, reversed(indices))
        )

    for group in find_runs(calls):
        call = group[0]
        may_fuse = call.kernel == "map" and type(group) is not Run
        sources = {writers[b][-1] for b in touched(group) if writers[b]} if may_fuse else ()
        for i in sorted(sources, reverse=True):
            if (
                type(groups[i]) is not Run
                and can_delay(i)
                and (joined := _try_fuse(groups[i], group))
            ):
                group, groups[i] = joined, []
        for buffer in touched(group):
            users[buffer].append(len(groups))
        for buffer in written(group):
            writers[buffer].append(len(groups))
        if id(call) in barriers:
            barrier = len(groups)
        groups.append(group)
    return [group for group in groups if group]


def _mask_dtype(group: Group) -> DType:
    """If the group's only other dtype is one of floats, its masks need never leave that."""
    dtypes = {ref.dtype for call in group for ref in call.refs} - {bool_}
    return dtypes.pop() if dtypes in ({float32}, {float64}) else bool_


def _gives_zero_or_one(call: Call) -> bool:
    is_logic = call.name in ("minimum", "maximum") and all(
        isinstance(x, Ref) and x.dtype == bool_ for x in call.args[1:]
    )
    return is_logic or call.name in ("less", "less_equal", "equal", "not_equal")


def _in_tiles(group: Group, own: set[int]) -> Group:
    """Put the buffers `own` in as few tiles as will do. Tile 0 is a product's."""
    last_use = {ref.buffer: i for i, call in enumerate(group) for ref in call.refs}
    views = Counter(ref.buffer for ref in {ref for call in group for ref in call.refs})
    writes = Counter(call.outputs[0].buffer for call in group)
    own = {buffer for buffer in own if views[buffer] == 1}
    tiles: dict[int, Tile] = {}
    free: list[Tile] = []
    unused = list(range(MAX_TILES - 1, 0, -1))
    result = []
    for i, call in enumerate(group):
        out = call.outputs[0]
        free += [tiles[b] for b in touched([call]) if b in tiles and last_use[b] == i]
        if out.buffer in own:
            own = own - {out.buffer}
            is_mask = out.dtype == bool_ and writes[out.buffer] == 1 and _gives_zero_or_one(call)
            dtype = _mask_dtype(group) if is_mask else out.dtype
            if call.kernel == "matmul":
                tiles[out.buffer] = Tile(0, out.shape, out.dtype)
            elif fits := [x for x in free if x.number and x.dtype == dtype]:
                tiles[out.buffer] = fits[-1]
                free.remove(fits[-1])
            elif unused:
                tiles[out.buffer] = Tile(unused.pop(), out.shape, dtype)
        args = (tiles.get(x.buffer, x) if isinstance(x, Ref) else x for x in call.args)
        result.append(Call("map", tuple(args)) if call.kernel == "map" else call)
    return result


def keep_in_tiles(groups: list[Group], private: set[int]) -> list[Group]:
    """Never store what only one group uses: let it live in that group's scratch tiles.

    Only maps work on tiles. A matmul keeps its buffer, for partial sums.
    """
    users = Counter(buffer for group in groups for buffer in touched(group))
    alone = {buffer for buffer, count in users.items() if count == 1 and buffer in private}
    return [
        x if len(x) == 1 or type(x) is Run else _in_tiles(x, written(x) & alone) for x in groups
    ]


def match_sgd_update(product: Tile, maps: Group) -> SgdUpdate | None:
    """Recognize plain SGD: the only use of `product` is weights -= lr * product."""
    if len(maps) != 1 or maps[0].name != "descend":
        return None
    _, out, weights, grad, lr = maps[0].args
    in_place = isinstance(out, Ref) and out == weights and out.dtype == product.dtype
    is_scalar_lr = isinstance(lr, Ref) and lr.shape == ()
    return SgdUpdate(weights, lr) if in_place and is_scalar_lr and grad == product else None


def as_step(group: Group) -> Call | FusedElementwise | Product | Callback:
    """Turn a group into the record that a backend plans."""
    head, *maps = group
    if head.kernel == "map":
        return FusedElementwise(tuple(group))
    if head.kernel == "call":
        return Callback(head.args[0], tuple(head.outputs), tuple(head.refs[len(head.outputs) :]))
    if head.kernel != "matmul":
        return head
    out, a, b, bfloat16 = head.args
    product = Tile(0, out.shape, out.dtype)
    if sgd_update := match_sgd_update(product, maps):
        return Product(out, a, b, stored=False, sgd_update=sgd_update, bfloat16=bfloat16)
    stored = not any(product in call.args for call in maps)
    return Product(out, a, b, tuple(maps), stored, bfloat16=bfloat16)
