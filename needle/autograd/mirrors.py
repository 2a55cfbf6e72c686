"""Views that had to be copies. A write to the copy or to its base is repeated on the other.

Strides cannot express every view that PyTorch promises, since needle keeps images in another order.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from needle.autograd.modes import mode
from needle.backend import Array, Device, Shape


class Mirror:
    """Two arrays of one shape that stand for the same memory, for as long as both are alive."""

    def __init__(self, base: Array, copy: Array, device: Device) -> None:
        # Two copies reach each other through their base, so the second keeps that alive.
        self._base = base if id(device.owner(base)) in mirrored else None
        self._owners: list[weakref.ref[Array]] = []
        self.windows: dict[int, tuple[Shape, Shape, int]] = {}  # by the id of each owner
        for array in base, copy:
            owner, address = device.owner(array), device.storage.address
            self._owners.append(weakref.ref(owner, self._unlink))
            self.windows[id(owner)] = array.shape, array.strides, address(array) - address(owner)
            mirrored.setdefault(id(owner), []).append(self)
            for shared in _exported.pop(id(owner), {}).values():
                shared.setflags(write=False)

    def owners(self) -> list[Array]:
        return [owner for ref in self._owners if (owner := ref()) is not None]

    def _unlink(self, _: object) -> None:
        self._owners = []
        while self.windows:
            key, _ = self.windows.popitem()
            mirrored[key].remove(self)
            if not mirrored[key]:
                del mirrored[key]


mirrored: dict[int, list[Mirror]] = {}  # by the id of an owner array
_exported: dict[int, weakref.WeakValueDictionary[int, Array]] = {}  # likewise


def exported(array: Array, device: Device, may_be_mirrored: bool) -> Array:
    """A view for numpy. Its writes cannot be repeated, so a mirror makes it read-only."""
    view, owner = array.view(), device.owner(array)
    if id(owner) in mirrored:
        view.setflags(write=False)
    elif may_be_mirrored:
        if id(owner) not in _exported:
            weakref.finalize(owner, _exported.pop, id(owner), None).atexit = False
        _exported.setdefault(id(owner), weakref.WeakValueDictionary())[id(view)] = view
    return view


def _walk(owner: Array, came_by: Mirror | None = None) -> Iterator[tuple[Mirror, Array, Array]]:
    """Each mirror that `owner` leads to, with the owner on its near side and on its far side."""
    for mirror in tuple(mirrored.get(id(owner), ())):
        for far in mirror.owners():
            if mirror is not came_by and far is not owner:
                yield mirror, owner, far
                yield from _walk(far, mirror)


def linked(owner: Array) -> list[Array]:
    """`owner`, and all the others that stand for some of the same memory."""
    return [owner, *(far for _, _, far in _walk(owner))]


def repeat_write(owner: Array, device: Device) -> None:
    for mirror, near, far in _walk(owner):
        for listener in mode.listeners:
            listener.repeating_write((near, far))
        source, target = (device.storage.view(x, *mirror.windows[id(x)]) for x in (near, far))
        device.map("copy", target, source)
