"""Lets a leaf hold a `.grad` with a graph, though that graph leads back to the leaf.

Such a cycle would keep every batch alive until Python's garbage collector came by. So the leaf gets
a copy of the graph, in which a twin takes its place. The twin shares the leaf's values, and knows
the leaf by a weak reference only.
"""

import weakref

from needle.autograd.backward import youngest_first
from needle.autograd.tensor import Tensor, wrap


def _twin(leaf: Tensor) -> Tensor:
    if leaf._original is not None:  # it is a twin itself
        return leaf
    if leaf._twin is None:
        twin = leaf._twin = wrap(leaf._array, leaf.device).requires_grad_()
        twin.sequence_number, twin._accumulates = leaf.sequence_number, leaf._accumulates
        twin._original = weakref.ref(leaf)
    return leaf._twin


def original(x: Tensor) -> Tensor | None:
    """The leaf that `x` is the twin of, if it still exists. Any other tensor is its own."""
    return x if x._original is None else x._original()


def with_twins(roots: list[Tensor]) -> list[Tensor]:
    """Copy the graph behind the roots. No values are copied."""
    copies: dict[Tensor, Tensor] = {}

    def copy_of(x: Tensor) -> Tensor:
        if x in copies:
            return copies[x]
        has_grad = x._grad_state.grad is not None  # it is frozen, and its .grad is old
        return wrap(x._array, x.device) if has_grad else x

    for node in reversed(youngest_first(*roots)):
        if node.op is None:
            copies[node] = _twin(node)
            continue
        copy = copies[node] = wrap(node._array, node.device).requires_grad_()
        copy.op, copy.inputs = node.op, tuple(map(copy_of, node.inputs))
        copy.sequence_number, copy.needs_input_grad, copy.saved = (
            node.sequence_number,
            node.needs_input_grad,
            node.saved,
        )
    return [copies[root] for root in roots]
