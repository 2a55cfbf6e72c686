"""Catches changes in place that would make a gradient wrong.

One clock dates every tensor and every write. A gradient rule may run only if nothing that it reads
has been written since its node was made. The forward pass pays nothing for this.
"""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING

from needle.backend import Array, Device

if TYPE_CHECKING:
    from needle.autograd.tensor import Tensor

tick = itertools.count(1).__next__


class Stamp:
    """When one writer last wrote."""

    time = 0

    def renew(self) -> None:
        _latest.time = self.time = tick()


_latest = Stamp()
_stamps: dict[int, list[Stamp]] = {}  # by the id of an owner array; the first is its own


def _stamps_of(array: Array, device: Device) -> list[Stamp]:
    owner = device.owner(array)
    if id(owner) not in _stamps:
        _stamps[id(owner)] = [Stamp()]
        weakref.finalize(owner, _stamps.pop, id(owner), None).atexit = False
    return _stamps[id(owner)]


def note_write(array: Array, device: Device) -> None:
    (_stamps.get(id(array)) or _stamps_of(array, device))[0].renew()


def share_stamp(array: Array, device: Device, stamp: Stamp, writer: object) -> None:
    """Count each renewal of `stamp` as a write to `array`, for as long as `writer` lives.

    A writer of many arrays can then date them all at once.
    """
    stamps = _stamps_of(array, device)
    stamps.append(stamp)

    def retire() -> None:
        stamps[0].time = max(stamps[0].time, stamp.time)
        stamps.remove(stamp)

    weakref.finalize(writer, retire).atexit = False


def written_since(x: Tensor, time: int) -> bool:
    stamps = tuple(_stamps.get(id(x.device.owner(x._array)), ()))
    return any(stamp.time > time for stamp in stamps)


def changed_in_place(node: Tensor) -> Tensor | None:
    """An input of `node`, or `node` itself, if it has been written since `node` was computed."""
    if node.op is not None and node.op.reads_values:
        for x in (*node.inputs, node):
            if written_since(x, node.born):
                return x
    return None


def check_unchanged(node: Tensor) -> None:
    if node.born < _latest.time and (changed := changed_in_place(node)) is not None:
        raise RuntimeError(
            f"backward: the {'result' if changed is node else 'input'} of shape {changed.shape} of "
            f"{type(node.op).__name__} was changed in place after the forward pass; compute the "
            "result again, or change a clone"
        )
