"""A gradient whose parts are cheaper to compute all at once, when the last of them has come."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from needle.autograd.tensor import Tensor


class LazyGradient:
    """A rule may return one in the place of a tensor, and the backward pass adds them up.

    Parts of one `kind` pile up until their sizes exceed `room`, so that memory stays bounded.
    """

    def __init__(self, part: tuple[Any, ...], kind: Hashable, size: int, room: int) -> None:
        self.parts, self.kind, self.size, self.room = [part], (type(self), kind), size, room
        self.rest: Tensor | LazyGradient | None = None  # the sum of all others

    def compute(self, *columns: Any) -> Tensor:
        """The sum of the parts, from all their first items, all their second items and so on."""
        raise NotImplementedError

    def __add__(self, other: Tensor | LazyGradient) -> Tensor | LazyGradient:
        """`other` is one rule's result, and so at most one part."""
        if isinstance(other, Tensor) or other.kind != self.kind:
            self.rest = other if self.rest is None else self.rest + other
            return self
        self.parts += other.parts
        self.size += other.size
        return self.materialize() if self.size > self.room else self

    __radd__ = __add__

    def added_to(self, rest: Tensor, *columns: Any) -> Tensor:
        return self.compute(*columns) + rest

    def materialize(self) -> Tensor:
        columns, rest = zip(*self.parts, strict=True), self.rest
        if rest is None:
            return self.compute(*columns)
        return self.added_to(rest if isinstance(rest, Tensor) else rest.materialize(), *columns)
