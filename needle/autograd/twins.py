"""Lets a leaf hold a `.grad` with a graph, though that graph leads back to the leaf.

Such a cycle would keep every batch alive until Python's garbage collector came by. So the leaf gets
a copy of the graph, in which a twin takes its place. The twin shares the leaf's values, and knows
the leaf by a weak reference only.
"""

import weakref

from needle.autograd.backward import youngest_first
from needle.autograd.tensor import Tensor, wrap


class Link:
    """What a leaf and all its twins share."""

    def __init__(self, leaf: Tensor) -> None:
        self.leaf = weakref.ref(leaf)


def original(x: Tensor) -> Tensor | None:
    """The leaf that `x` is the twin of, if it still exists. Any other tensor is its own."""
    return x if x._link is None else x._link.leaf()


def hand_over_twins(old: Tensor, new: Tensor) -> None:
    if old._link is not None:
        old._link.leaf = weakref.ref(new)


def with_twins(roots: list[Tensor]) -> list[Tensor]:
    """Copy the graph behind the roots. No values are copied."""
    copies: dict[Tensor, Tensor] = {}

    def copy_of(x: Tensor) -> Tensor:
        if x in copies:
            return copies[x]
        return x if x._grad is None else wrap(x._array, x.device)  # frozen, with an old .grad

    for node in reversed(youngest_first(*roots)):
        copy = copies[node] = wrap(node._array, node.device)
        copy.born, copy.requires_grad = node.born, node.requires_grad
        copy.op, copy.tracked, copy.saved = node.op, node.tracked, node.saved
        copy.inputs = tuple(map(copy_of, node.inputs))
        if node.op is None:
            copy._link = node._link = node._link or Link(node)
            copy._accumulates = node._accumulates
    return [copies[root] for root in roots]
