"""The backward pass: the chain rule, applied to one node after another.

Call the derivative of the final result by a node that node's gradient. The chain rule says that a
node's gradient is a sum, with a part from each op that used the node: the gradient of that op's
result, times the op's own slope. Take

    x = 3;  h = 2 * x;  y = h * x

and start from y, whose gradient is 1.

    node   gradient       its op sends
    y      1              1 * x = 3 to h, and 1 * h = 6 to x
    h      3              3 * 2 = 6 to x
    x      6 + 6 = 12     nothing: it is a leaf

Indeed y = 2 x^2 has the slope 4 x = 12. The order matters, since x must wait for both its parts.
A node is always younger than its inputs, so taking the youngest first is enough.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from operator import attrgetter

from needle.autograd import versions, writes
from needle.autograd.listener import Rule
from needle.autograd.modes import mode
from needle.autograd.postponed import LazyGradient
from needle.autograd.primitives import Freed
from needle.autograd.tensor import Tensor

_FREED = Freed()


def backpropagate(
    nodes: list[Tensor], seed: Tensor, retain_graph: bool = True
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each node with its gradient. `nodes` is youngest first, and the first's is `seed`.

    It empties the list, so that a freed node's values can go as soon as the pass has left it.
    """
    pending: dict[Tensor, Tensor | LazyGradient] = {nodes[0]: seed}
    nodes.reverse()
    kept = None if retain_graph else reusable(nodes)
    while nodes:
        grad = pending.pop(node := nodes.pop(), None)
        if grad is None:  # nothing depends on it with any slope
            continue
        if not isinstance(grad, Tensor):
            grad = grad.materialize()
        yield node, grad
        for x, part in (parts := chain_rule(node, grad)):
            pending[x] = pending[x] + part if x in pending else part
        if parts and kept is not None and node not in kept:
            node.op, node.inputs, node.needs_input_grad, node.saved = _FREED, (), (), None
        del parts


def reusable(oldest_first: list[Tensor]) -> set[Tensor]:
    """The leaves, and their views, sums and concatenations, which programs make before a loop.

    These hold no activations, so as in PyTorch a backward pass does not free them.
    """
    found: set[Tensor] = set()
    for node in oldest_first:
        if node.op is None or (
            node.op.needs_only_shapes
            and found.issuperset(compress(node.inputs, node.needs_input_grad))
        ):
            found.add(node)
    return found


def youngest_first(*roots: Tensor, ends: Sequence[Tensor] = ()) -> list[Tensor]:
    """The roots, and all that they were computed from that required a gradient, down to `ends`."""
    found, unvisited = {*roots, *ends}, list(roots)
    while unvisited:
        node = unvisited.pop()
        if (
            node.sequence_number < versions.latest_change.version
        ):  # an input may have changed in place since
            versions.rewind(node)
        for x in compress(node.inputs, node.needs_input_grad):
            if x not in found:
                found.add(x)
                unvisited.append(x)
    return sorted(found, key=attrgetter("born"), reverse=True)


def chain_rule(node: Tensor, grad: Tensor) -> list[tuple[Tensor, Tensor | LazyGradient]]:
    """The inputs of `node`, each with the part of its gradient that comes through `node`."""
    if node.op is None:
        return []
    writes.check_unchanged(node)
    rule: Rule = node.op.gradient_parts
    for listener in mode.listeners:
        rule = listener.wrap_rule(rule)
    wanted, pairs = needed(node), []
    for i, part in enumerate(rule(grad, node)):
        if wanted[i] and part is not None:
            x = node.inputs[i]
            if isinstance(part, Tensor) and part._array.dtype is not x._array.dtype:
                part = part.to(x.dtype) if x.dtype.kind == "f" else part  # the op mixed dtypes
            pairs.append((x, part))
    return pairs


def needed(node: Tensor) -> Sequence[bool]:
    """For each input of `node`, whether it needs a gradient. A rule may skip the others."""
    if mode.wanted is None:
        return node.needs_input_grad
    return [
        was and x in mode.wanted for x, was in zip(node.inputs, node.needs_input_grad, strict=True)
    ]
