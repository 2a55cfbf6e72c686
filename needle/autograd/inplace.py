"""Keeps gradients right when tensors change in place.

**Version counters.** One sequence numbers every tensor and every write. A gradient rule may run
only if nothing that it reads has been written since its node was made. The forward pass pays
nothing for this.

**Rebasing the history.** A write such as `y += w`, where either side requires a gradient, is part
of the graph: `y` becomes the result of a new node. Its previous state is kept as a tensor of its
own, which takes its place among the inputs of the older nodes. Other views of the same memory are
now stale, since their graphs no longer lead to their values, and no op may compute with them.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from needle.autograd.mirrors import linked, mirrored, repeat_write
from needle.autograd.modes import mode
from needle.backend import Array, Device

if TYPE_CHECKING:
    from needle.autograd.tensor import Tensor

# Looking further for nodes that refer back to a changed tensor could cost more than the change.
MAX_NODES_TO_RESTORE = 256

next_sequence_number = itertools.count(1).__next__


class VersionCounter:
    """The sequence number of one writer's last write."""

    version = 0

    def bump(self) -> None:
        last_write.version = self.version = next_sequence_number()


last_write, last_rebase = VersionCounter(), VersionCounter()
_counters: dict[int, list[VersionCounter]] = {}  # by the id of an owner array; the first is its own

# By the id of an owner array: the sequence numbers of the views that rebasing has made stale.
# The last write has a range of its own, after one for all the earlier ones.
stale_views: dict[int, list[range]] = {}


def _owner(x: Tensor) -> Array:
    return x.device.owner(x._array)


def share_memory(a: Tensor, b: Tensor) -> bool:
    return _owner(a) is _owner(b)


def place(x: Tensor) -> tuple[Any, ...]:
    """The same for two tensors only if they are the same view of the same memory."""
    storage = x.device.storage
    return storage, storage.address(x._array), x.shape, x._array.strides, x.dtype


# Version counters


def _counters_of(owner: Array) -> list[VersionCounter]:
    if id(owner) not in _counters:
        _counters[id(owner)] = [VersionCounter()]
        weakref.finalize(owner, _counters.pop, id(owner), None).atexit = False
    return _counters[id(owner)]


def note_write(array: Array, device: Device) -> None:
    (_counters.get(id(array)) or _counters_of(device.owner(array)))[0].bump()
    if mirrored:
        repeat_write(device.owner(array), device)
        for owner in linked(device.owner(array)):
            _counters_of(owner)[0].bump()


def share_counter(array: Array, device: Device, counter: VersionCounter, writer: object) -> None:
    """Count each bump of `counter` as a write to `array`, for as long as `writer` lives.

    A writer of many arrays can then note them all at once.
    """
    counters = _counters_of(device.owner(array))
    counters.append(counter)

    def retire() -> None:
        counters[0].version = max(counters[0].version, counter.version)
        counters.remove(counter)

    weakref.finalize(writer, retire).atexit = False


def _version(x: Tensor) -> int:
    """The sequence number of the last write to the memory of `x`, or 0."""
    counters = _counters.get(id(_owner(x)))
    return max([counter.version for counter in tuple(counters)]) if counters else 0


def written_since(x: Tensor, sequence_number: int) -> bool:
    return last_write.version > sequence_number and _version(x) > sequence_number


def changed_in_place(node: Tensor) -> Tensor | None:
    """An input or an output of `node`, if one has been written since `node` was computed."""
    if node.op is not None and node.op.reads_values:
        for x in (*node.inputs, *node.outputs):
            if _version(x) > node.sequence_number:
                return x
    return None


def check_unchanged(node: Tensor) -> None:
    if (changed := changed_in_place(node)) is not None:
        role = "input" if any(changed is x for x in node.inputs) else "result"
        raise RuntimeError(
            f"backward: the {role} of shape {changed.shape} of {type(node.op).__name__} was "
            "changed in place after the forward pass; compute the result again, or change a clone"
        )


# Rebasing the history


def check_may_rebase(op: str, x: Tensor) -> None:
    """Refuse a leaf that requires a gradient, and any view of one."""
    sources = [x]
    while sources:
        source = sources.pop()
        if not source.requires_grad or not any(share_memory(y, x) for y in source.outputs):
            continue
        if source.op is None or source.op.stands_for_leaf:
            raise RuntimeError(
                f"{op}: a leaf that requires a gradient, or a view of one, cannot change in place. "
                "To update weights, do it under ndl.no_grad(); otherwise change a clone()"
            )
        if source._previous is None:  # or else its first change was checked
            sources += source.inputs
    for listener in mode.listeners:
        listener.touching(x, "op")


def _take_history(x: Tensor, source: Tensor) -> None:
    x.op, x.inputs, x._op_state = source.op, source.inputs, source._op_state
    x.requires_grad, x.needs_input_grad = source.requires_grad, source.needs_input_grad
    if x._bfloat16 is not source._bfloat16 or x._hooks is not source._hooks:
        x._bfloat16, x._hooks = source._bfloat16, source._hooks


def as_previous(x: Tensor, stand_in: Tensor) -> Tensor:
    """Make `stand_in`, a new copy or alias of `x`, what `x` is before its coming change."""
    _take_history(stand_in, x)
    stand_in.sequence_number, stand_in._previous = x.sequence_number, x._previous
    if not share_memory(stand_in, x) and (version := _version(x)):
        _counters_of(_owner(stand_in))[0].version = version
    return stand_in


def rebase(x: Tensor, previous: Tensor, node: Tensor) -> None:
    """Make `x`, whose memory has been given the values of `node`, take the place of `node`."""
    _make_views_stale(x)
    _take_history(x, node)
    x.sequence_number, x._previous, x._accumulates = next_sequence_number(), previous, True
    last_rebase.bump()
    # A node that x now depends on, and that still pointed at x, would close a reference cycle.
    unvisited, budget = [x], MAX_NODES_TO_RESTORE
    while unvisited and budget:
        node, budget = unvisited.pop(), budget - 1
        restore_inputs(node)
        unvisited += [y for y in node.inputs if y.sequence_number > previous.sequence_number]


def restore_inputs(node: Tensor) -> None:
    """Point `node` at its inputs as they were when it was computed."""

    def as_it_was(x: Tensor) -> Tensor:
        while x.sequence_number >= node.sequence_number and x._previous is not None:
            x = x._previous
        return x

    node.inputs = tuple(map(as_it_was, node.inputs))


def _make_views_stale(x: Tensor) -> None:
    """As far as the graph goes, nothing from before `x` was detached is a view of it."""
    stale = range(x._detached_at, next_sequence_number())
    for owner in linked(_owner(x)):
        if id(owner) not in stale_views:
            weakref.finalize(owner, stale_views.pop, id(owner), None).atexit = False
        ranges = stale_views.get(id(owner), [])
        earlier = [range(min(each.start for each in ranges), ranges[-1].stop)] if ranges else []
        stale_views[id(owner)] = [*earlier, stale]
        if x._detached_at:  # to what it was detached from, this is a write like any other
            _counters_of(owner)[0].bump()


def excuse_last_write(x: Tensor, part: Tensor, value: Tensor) -> None:
    """`x[key] += y` changes the view `x[key]`, and only then assigns that to `x[key]`.

    So if `value` has just been changed, and is this very `part` of `x`, then `x` is not stale.
    """
    ranges = stale_views.get(id(_owner(x)))
    if not ranges or value._previous is None or place(value) != place(part):
        return
    if value._previous.sequence_number < ranges[-1].stop < value.sequence_number:
        ranges.pop()


def is_stale(x: Tensor) -> bool:
    ranges = stale_views.get(id(_owner(x)))
    return ranges is not None and any(x.sequence_number in each for each in ranges)


def check_current(user: str, tensors: Iterable[Tensor]) -> None:
    for x in filter(is_stale, tensors):
        raise RuntimeError(
            f"{user}: the memory of a tensor of shape {x.shape} was changed in place through "
            "another view, or after a gradient came to need it, and the graph cannot follow "
            "that. Change a clone(), or assign to the whole tensor as in x[i] += y"
        )
