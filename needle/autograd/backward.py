"""Backpropagation: the chain rule, applied to one node after another.

A node's gradient, or adjoint, is the derivative of the final result by that node. The chain rule
says that it is a sum, with a partial adjoint from each op that used the node: the gradient of that
op's result, times the op's own derivative. Take

    x = 3;  h = 2 * x;  y = h * x

and start from y, whose gradient is 1.

    node   gradient       its op sends
    y      1              1 * x = 3 to h, and 1 * h = 6 to x
    h      3              3 * 2 = 6 to x
    x      6 + 6 = 12     nothing: it is a leaf

Indeed y = 2 x^2 has the derivative 4 x = 12. The nodes must come in reverse topological order,
since x has to wait for both of its partial adjoints. A node is always younger than its inputs, so
taking the youngest first gives such an order.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

from needle import autograd
from needle.autograd import grad_state, hooks, inplace
from needle.autograd.lazy import LazyGradient
from needle.autograd.modes import Using, mode
from needle.autograd.op import KernelOp
from needle.autograd.precision import autocast, precision
from needle.autograd.primitives import CloneInOrder, Freed, Full, clone, gradient_dtype, to
from needle.autograd.tensor import Operand, Tensor
from needle.autograd.tuples import TensorTuple

_FREED = Freed()
_WITHOUT_GRAPH = Using(grad=False, wanted=None, in_backward=True)


def backward(
    root: Tensor, out_grad: Operand | None, retain_graph: bool | None, in_place: bool = False
) -> None:
    """Add to each leaf's `.grad`. With `in_place`, that stays the same tensor, as in PyTorch."""
    if not root.requires_grad:
        raise RuntimeError(
            "backward: this tensor depends on nothing that requires a gradient; it was "
            "computed under no_grad, or from leaves made without requires_grad=True"
        )
    if inplace.stale_views:
        inplace.check_current("backward", [root])
    for listener in mode.listeners:
        listener.backward_began()

    nodes = youngest_first(root)
    leaves = [x for x in nodes if x.op is None and x.requires_grad]
    if retain_graph is None:
        retain_graph = any(map(attrgetter("retains_grad"), nodes))
    grad_state.drop_consumed(leaves)
    if all(map(attrgetter("_accumulates"), leaves)):
        grads = _WITHOUT_GRAPH.call(as_pass(nodes, leaf_gradients), nodes, out_grad, retain_graph)
        grad_state.accumulate(grads, in_place)
    else:
        autograd.course.backward(nodes, leaves, out_grad, retain_graph, in_place)


def as_pass(nodes: list[Tensor], run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, which backpropagates through `nodes`, as any listeners have wrapped it."""
    for listener in mode.listeners:
        run = listener.wrap_pass(nodes, run)
    return run


def youngest_first(*roots: Tensor, since: int = 0) -> list[Tensor]:
    """The roots and all their ancestors that required a gradient, in reverse topological order.

    The search does not go past a node whose sequence number is `since` or lower.
    """
    found, unvisited = set(roots), list(roots)
    while unvisited:
        node = unvisited.pop()
        if node.sequence_number <= since:
            continue
        if node.sequence_number < inplace.last_rebase.version:
            inplace.restore_inputs(node)  # one may have changed in place since the op ran
        for x in compress(node.inputs, node.needs_input_grad):
            if x not in found:
                found.add(x)
                unvisited.append(x)
    return sorted(found, key=attrgetter("sequence_number"), reverse=True)


def leaf_gradients(
    nodes: list[Tensor], out_grad: Operand | None, retain_graph: bool
) -> dict[Tensor, Tensor]:
    """The gradient of `nodes[0]` by each leaf, and by each node that asked to retain its own."""
    start, grads = inplace.next_sequence_number(), {}
    pending = {nodes[0]: initial_gradient(nodes[0], out_grad)}
    for node, grad in backpropagate(nodes, pending, retain_graph):
        if node.requires_grad and (node.op is None or node.retains_grad):
            grads[node] = grad
    return without_aliases(grads, start)


def backpropagate(
    nodes: list[Tensor], pending: dict[Tensor, Any], retain_graph: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each node with its gradient. `pending` holds the sums of the partial adjoints so far.

    `nodes` is youngest first. It is emptied, so that a freed node's values can go at once.
    """
    nodes.reverse()
    kept = None if retain_graph else reusable(nodes)
    while nodes:
        node = nodes.pop()
        grad = pending.pop(node, None)
        if grad is None:  # every rule that used it gave None, for zero
            continue
        if isinstance(grad, LazyGradient):
            grad = grad.materialize()
        if node._hooks:
            grad = hooks.hooked_gradient(node, grad)
        yield node, grad
        if node.op is None:
            continue
        partials = chain_rule(node, grad)
        for x, partial in partials:
            pending[x] = pending[x] + partial if x in pending else partial
        if kept is not None and partials and node not in kept:
            node.op, node.inputs, node.needs_input_grad = _FREED, (), ()
            if node._op_state:
                node._op_state = None
            if type(node) is TensorTuple:
                node.drop_outputs()
        del partials


def chain_rule(node: Tensor, grad: Any) -> list[tuple[Tensor, Any]]:
    """The inputs of `node` that need a gradient, each with its partial adjoint from `node`."""
    if node.op is None:
        return []
    if node.sequence_number < inplace.last_write.version:
        inplace.check_unchanged(node)
    rule: Any = node.op.gradient if isinstance(node.op, KernelOp) else autograd.custom.gradient
    if node._bfloat16 is not precision.bfloat16:
        rule = functools.partial(autocast(node._bfloat16).call, rule)
    for listener in mode.listeners:
        rule = listener.wrap_rule(rule)
    partials: Any = rule(grad, node)
    if isinstance(partials, (Tensor, LazyGradient)):
        partials = (partials,)

    pairs, is_needed = [], needed(node)
    for i, x in enumerate(node.inputs):
        if is_needed[i] and (partial := partials[i]) is not None:
            if isinstance(partial, Tensor) and partial._array.dtype is not x._array.dtype:
                partial = partial.to(x.dtype) if x.dtype.kind == "f" else partial  # mixed dtypes
            pairs.append((x, partial))
    return pairs


def needed(node: Tensor) -> Sequence[bool]:
    """`node.needs_input_grad`, less what the current pass is not after. A rule may skip those."""
    if mode.wanted is None:
        return node.needs_input_grad
    pairs = zip(node.inputs, node.needs_input_grad, strict=True)
    return [needs_grad and x in mode.wanted for x, needs_grad in pairs]


def initial_gradient(root: Tensor, out_grad: Operand | None) -> Tensor:
    """The gradient that a backward pass starts from: ones, unless one is given."""
    if out_grad is None:
        return Full(root.shape, 1, gradient_dtype(root), root.device)()
    grad = autograd.creation.as_tensor(out_grad, beside=root)
    if grad._array.shape != root._array.shape or grad.device is not root.device:
        raise ValueError(
            f"backward: the tensor is {root.shape} on {root.device}, "
            f"but its gradient is {grad.shape} on {grad.device}"
        )
    return to(grad, None, gradient_dtype(root))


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


def without_aliases(grads: dict[Tensor, Tensor], start: int) -> dict[Tensor, Tensor]:
    """Give each gradient memory of its own, since programs change a `.grad` in place.

    A rule may pass on a view, one tensor to two inputs, or a tensor from before `start`.
    """
    taken, owned = set(), {}
    for x, grad in grads.items():
        array = grad._array
        is_shared = id(array) in taken or grad.device.storage.parent(array) is not None
        if is_shared or grad.sequence_number < start:
            grad = clone(grad) if x._array.flags.c_contiguous else CloneInOrder()(grad)
        owned[x] = grad
        taken.add(id(array))
    return owned
