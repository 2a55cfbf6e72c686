"""Lets the graph follow a change in place.

The changed tensor becomes the result of a new node. Its former self is set aside as a tensor of its
own, and takes its place among the inputs of the older nodes. Other views of the same memory are
now stale: their graphs no longer lead to their values, so writes.py refuses to compute with them.
"""

from needle.autograd import writes
from needle.autograd.modes import mode
from needle.autograd.tensor import Tensor, wrap

# Looking further for nodes that refer back to a changed tensor could cost more than the change.
MAX_NODES_TO_REWIND = 256

latest_change = writes.VersionCounter()


def _take_graph(to: Tensor, source: Tensor) -> None:
    to.op, to.inputs, to.needs_input_grad, to.saved = (
        source.op,
        source.inputs,
        source.needs_input_grad,
        source.saved,
    )
    to.sequence_number, to.requires_grad = source.sequence_number, source.requires_grad


def check_may_change(op: str, x: Tensor) -> None:
    """Refuse a leaf that requires a gradient, and any view of one."""
    source = x
    while source.requires_grad and share_memory(source, x):
        if source.op is None or source.op.stands_for_leaf:
            raise RuntimeError(
                f"{op}: a leaf that requires a gradient, or a view of one, cannot change in place. "
                "To update weights, do it under ndl.no_grad(); otherwise change a clone()"
            )
        if source._former is not None or not source.inputs:  # its first change was checked
            break
        source = source.inputs[0]
    for listener in mode.listeners:
        listener.touching(x, "op")


def share_memory(a: Tensor, b: Tensor) -> bool:
    return a.device.owner(a._array) is b.device.owner(b._array)


def set_aside(x: Tensor, values: Tensor) -> Tensor:
    """The former self of `x`, with the memory of `values`: `x` itself, or a copy."""
    former = wrap(values._array, x.device)
    _take_graph(former, x)
    former._former = x._former
    if values is not x:
        writes.carry_over(x, former)
    return former


def become(x: Tensor, former: Tensor, node: Tensor) -> None:
    """Make `x`, whose memory has been given the values of `node`, take the place of `node`."""
    writes.note_followed_write(x)
    _take_graph(x, node)
    x.sequence_number, x._former, x._accumulates = writes.next_sequence_number(), former, True
    latest_change.bump()
    # A node that x now depends on, and that still pointed at x, would close a reference cycle.
    unvisited, budget = [x], MAX_NODES_TO_REWIND
    while unvisited and budget:
        node, budget = unvisited.pop(), budget - 1
        rewind(node)
        unvisited += [y for y in node.inputs if y.sequence_number > former.sequence_number]


def rewind(node: Tensor) -> None:
    """Point `node` at its inputs as they were when it was computed."""

    def then(x: Tensor) -> Tensor:
        while x.sequence_number >= node.sequence_number and x._former is not None:
            x = x._former
        return x

    node.inputs = tuple(map(then, node.inputs))


def excuse_last_write(x: Tensor, part: Tensor, value: Tensor) -> None:
    """`x[key] += y` changes the view `x[key]`, and only then assigns that to `x[key]`.

    So if `value` has just been changed, and is this very `part` of `x`, then `x` is not stale.
    """
    if value._former is not None and writes.place(value) == writes.place(part):
        writes.forget_followed_write(
            x, after=value._former.sequence_number, before=value.sequence_number
        )
