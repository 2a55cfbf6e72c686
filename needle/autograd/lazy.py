"""Gradients whose partial adjoints are cheaper to compute all at once, when the last has come.

The gradient of a slice is zero outside the slice, for example. Writing out those zeros for each of
T slices would cost T times the whole tensor.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from needle.autograd.modes import mode
from needle.autograd.tensor import Tensor


class LazyGradient:
    """A sum of terms, which a rule may return in the place of a tensor, through `deferred`.

    Terms of one `kind` pile up until their sizes exceed `limit`, so that memory stays bounded.
    """

    def __init__(self, term: tuple[Any, ...], kind: Hashable, size: int, limit: int) -> None:
        self.terms, self.kind, self.size, self.limit = [term], (type(self), kind), size, limit
        self.rest: Tensor | LazyGradient | None = None  # the sum of all other partial adjoints

    def compute(self, *columns: Any) -> Tensor:
        """The sum of the terms, from all their first items, all their second items and so on."""
        raise NotImplementedError

    def added_to(self, rest: Tensor, *columns: Any) -> Tensor:
        return self.compute(*columns) + rest

    def deferred(self) -> Tensor | LazyGradient:
        """Only a backward pass can take a lazy gradient. Any other caller gets the tensor."""
        return self if mode.in_backward else self.materialize()

    def __add__(self, other: Tensor | LazyGradient) -> Tensor | LazyGradient:
        """`other` is one rule's result, and so at most one term."""
        if isinstance(other, Tensor) or other.kind != self.kind:
            self.rest = other if self.rest is None else self.rest + other
            return self
        self.terms += other.terms
        self.size += other.size
        return self.materialize() if self.size > self.limit else self

    __radd__ = __add__

    def materialize(self) -> Tensor:
        columns, rest = zip(*self.terms, strict=True), self.rest
        if rest is None:
            return self.compute(*columns)
        return self.added_to(rest if isinstance(rest, Tensor) else rest.materialize(), *columns)
