"""When memory was last changed in place, on the clock that also dates every tensor.

A gradient rule may run only if nothing that it reads has been written since its node was made.
The forward pass pays nothing for this.
"""

import itertools
import weakref

from needle.arrays import owner
from needle.backend import Array

tick = itertools.count(1).__next__


class Stamp:
    """When one writer last wrote. A replay has a single stamp for all the arrays it writes."""

    time = 0

    def renew(self) -> None:
        latest.time = self.time = tick()


latest = Stamp()
_stamps: dict[int, list[Stamp]] = {}  # by the id of an owner array; the first is its own


def _stamps_of(array: Array) -> list[Stamp]:
    root = array if id(array) in _stamps else owner(array)
    if id(root) not in _stamps:
        _stamps[id(root)] = [Stamp()]
        weakref.finalize(root, _stamps.pop, id(root), None).atexit = False
    return _stamps[id(root)]


def note_write(array: Array) -> None:
    _stamps_of(array)[0].renew()


def share_stamp(array: Array, stamp: Stamp, writer: object) -> None:
    """Count each renewal of `stamp` as a write to `array`, for as long as `writer` lives."""
    stamps = _stamps_of(array)
    stamps.append(stamp)

    def retire() -> None:
        stamps[0].time = max(stamps[0].time, stamp.time)
        stamps.remove(stamp)

    weakref.finalize(writer, retire).atexit = False


def written_since(array: Array, time: int) -> bool:
    return any(stamp.time > time for stamp in tuple(_stamps.get(id(owner(array)), ())))
