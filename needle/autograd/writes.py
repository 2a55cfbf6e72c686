"""Catches changes in place that would make a gradient wrong.

One clock dates every tensor and every write. A gradient rule may run only if nothing that it reads
has been written since its node was made. The forward pass pays nothing for this.

A write that the graph follows, as versions.py arranges, is dated apart. It spoils only the other
views of that memory, and only if an op or a rule goes on to compute with one.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from needle.autograd.mirrors import linked, mirrored, repeat_write
from needle.backend import Array, Device

if TYPE_CHECKING:
    from needle.autograd.tensor import Tensor

next_sequence_number = itertools.count(1).__next__


class VersionCounter:
    """When one writer last wrote."""

    version = 0

    def bump(self) -> None:
        _latest.version = self.version = next_sequence_number()


_latest = VersionCounter()
_stamps: dict[int, list[VersionCounter]] = {}  # by the id of an owner array; the first is its own


def _stamps_of(array: Array, device: Device) -> list[VersionCounter]:
    owner = device.owner(array)
    if id(owner) not in _stamps:
        _stamps[id(owner)] = [VersionCounter()]
        weakref.finalize(owner, _stamps.pop, id(owner), None).atexit = False
    return _stamps[id(owner)]


def note_write(array: Array, device: Device) -> None:
    (_stamps.get(id(array)) or _stamps_of(array, device))[0].bump()
    if mirrored:
        repeat_write(device.owner(array), device)
        for owner in linked(device.owner(array)):
            _stamps_of(owner, device)[0].bump()


def share_counter(array: Array, device: Device, stamp: VersionCounter, writer: object) -> None:
    """Count each renewal of `stamp` as a write to `array`, for as long as `writer` lives.

    A writer of many arrays can then date them all at once.
    """
    stamps = _stamps_of(array, device)
    stamps.append(stamp)

    def retire() -> None:
        stamps[0].version = max(stamps[0].version, stamp.version)
        stamps.remove(stamp)

    weakref.finalize(writer, retire).atexit = False


def written_since(x: Tensor, time: int) -> bool:
    if _latest.version <= time:
        return False
    stamps = _stamps.get(id(x.device.owner(x._array)))
    return stamps is not None and any(stamp.version > time for stamp in tuple(stamps))


def carry_over(x: Tensor, copy: Tensor) -> None:
    """Give a copy of `x` the date of the last write to `x`."""
    if stamps := _stamps.get(id(x.device.owner(x._array))):
        _stamps_of(copy._array, copy.device)[0].version = max(
            stamp.version for stamp in tuple(stamps)
        )


def place(x: Tensor) -> tuple[Any, ...]:
    """The same for two tensors only if they are the same view of the same memory."""
    storage = x.device.storage
    return storage, storage.address(x._array), x.shape, x._array.strides, x.dtype


def changed_in_place(node: Tensor) -> Tensor | None:
    """An input of `node`, or `node` itself, if it has been written since `node` was computed."""
    if node.op is not None and node.op.reads_values:
        for x in (*node.inputs, node):
            if written_since(x, node.sequence_number):
                return x
    return None


def check_unchanged(node: Tensor) -> None:
    if node.sequence_number < _latest.version and (changed := changed_in_place(node)) is not None:
        raise RuntimeError(
            f"backward: the {'result' if changed is node else 'input'} of shape {changed.shape} of "
            f"{type(node.op).__name__} was changed in place after the forward pass; compute the "
            "result again, or change a clone"
        )


# By the id of an owner array: when the views were born that its followed writes have made stale.
# The last write has a span of its own, after one for all the earlier ones.
followed: dict[int, list[range]] = {}


def note_followed_write(x: Tensor) -> None:
    stale = range(x._detached_at, next_sequence_number())
    for owner in linked(x.device.owner(x._array)):
        if id(owner) not in followed:
            weakref.finalize(owner, followed.pop, id(owner), None).atexit = False
        spans = followed.get(id(owner), [])
        earlier = [range(min(span.start for span in spans), spans[-1].stop)] if spans else []
        followed[id(owner)] = [*earlier, stale]
        if x._detached_at:  # to what it was detached from, this is a write like any other
            _stamps_of(owner, x.device)[0].bump()


def forget_followed_write(x: Tensor, after: int, before: int) -> None:
    """Forget the last write to the memory of `x`, if it was made between these times."""
    spans = followed.get(id(x.device.owner(x._array)))
    if spans and after < spans[-1].stop < before:
        spans.pop()


def check_current(user: str, tensors: Iterable[Tensor]) -> None:
    for x in tensors:
        spans = followed.get(id(x.device.owner(x._array)))
        if spans and any(x.sequence_number in span for span in spans):
            raise RuntimeError(
                f"{user}: the memory of a tensor of shape {x.shape} was changed in place through "
                "another view, or after a gradient came to need it, and the graph cannot follow "
                "that. Change a clone(), or assign to the whole tensor as in x[i] += y"
            )
