"""The course's leaf, whose `.grad` is replaced by each backward pass and can be differentiated.

                  the course's Tensor(a)     PyTorch's tensor(a)
requires_grad     True by default            False by default
Python floats     float64                    float32
backward()        replaces .grad             adds to .grad
.grad             can be differentiated      is detached

The graph of such a `.grad` leads back to the leaf that holds it. That reference cycle would keep
every batch alive until Python's garbage collector ran. So the leaf gets a copy of the graph, in
which a proxy takes its place.
"""

import weakref
from typing import Any

from needle.autograd import grad_state
from needle.autograd.backward import leaf_gradients, youngest_first
from needle.autograd.modes import Using, mode
from needle.autograd.primitives import Depends, error_node, zero_gradient
from needle.autograd.tensor import Operand, Tensor, wrap
from needle.autograd.tuples import TensorTuple

_NO_GRAPH_KEPT = (
    "this .grad has no graph: backward() keeps one only if every leaf is an ndl.Tensor, outside "
    "no_grad. Use ndl.grad for higher derivatives"
)


class LeafProxy(Tensor):
    """Shares a leaf's values, and knows the leaf by a weak reference only."""

    _accumulates = False
    _hooks: Any = property(lambda self: getattr(self.leaf(), "_hooks", ()))

    def __init__(self, leaf: Tensor) -> None:
        self._adopt(leaf)
        self.requires_grad, self.leaf = True, weakref.ref(leaf)


def original(x: Tensor) -> Tensor:
    """The leaf that `x` is the proxy of, if that still exists, and otherwise `x` itself."""
    leaf = x.leaf() if isinstance(x, LeafProxy) else None
    return x if leaf is None else leaf


def backward(
    nodes: list[Tensor],
    leaves: list[Tensor],
    out_grad: Operand | None,
    retain_graph: bool,
    in_place: bool,
) -> None:
    """A backward pass in which some of the leaves are the course's."""
    replacing = [x for x in leaves if not original(x)._accumulates]
    are_all = len(replacing) == len(leaves)

    def run() -> None:
        grads: dict[Tensor, Tensor] = {}
        for node, grad in leaf_gradients(nodes, out_grad, retain_graph or are_all).items():
            if _takes_grad(x := original(node)):
                grads[x] = grads[x] + grad if x in grads else grad
        owners = list(filter(_takes_grad, dict.fromkeys(map(original, replacing))))
        if are_all:  # then the gradients that nodes retain are replaced too
            owners += [x for x in grads if x.op is not None]
        replaced = {x: grads.pop(x) if x in grads else zero_gradient(x) for x in owners}
        grad_state.accumulate(grads, in_place)
        _replace(replaced, replacing)

    Using(grad=mode.grad and are_all, wanted=None, in_backward=True).call(run)


def _takes_grad(x: Tensor) -> bool:
    return x.requires_grad and not isinstance(x, LeafProxy)


def _replace(grads: dict[Tensor, Tensor], leaves: list[Tensor]) -> None:
    if mode.grad:
        # Through this anchor, differentiating a .grad resets the .grad of every leaf, also of
        # those that it does not depend on.
        anchor = Depends()(*leaves)
        results = _with_proxies([Depends()(grad, anchor) for grad in grads.values()])
    else:
        results = [error_node(grad, _NO_GRAPH_KEPT) for grad in grads.values()]
    for x, grad in zip(grads, results, strict=True):
        grad_state.store(x, grad)


def _proxy_for(leaf: Tensor) -> Tensor:
    if isinstance(leaf, LeafProxy):
        return leaf
    if leaf._proxy is None:
        leaf._proxy = LeafProxy(leaf)
    return leaf._proxy


def _with_proxies(roots: list[Tensor]) -> list[Tensor]:
    """Copy the graph behind the roots. No values are copied."""
    copies: dict[Tensor, Tensor] = {}

    def copy_of(x: Tensor) -> Tensor:
        if x in copies:
            return copies[x]
        has_grad = x._grad_state.grad is not None  # it is frozen, and its .grad is old
        return wrap(x._array, x.device) if has_grad else x

    for node in reversed(youngest_first(*roots)):
        if node.op is None:
            copies[node] = _proxy_for(node)
            continue
        copy = node.detached() if isinstance(node, TensorTuple) else wrap(node._array, node.device)
        copies[node] = copy
        copy.op, copy.inputs = node.op, tuple(map(copy_of, node.inputs))
        copy.needs_input_grad, copy._op_state = node.needs_input_grad, node._op_state
        copy.requires_grad, copy.sequence_number = True, node.sequence_number
        copy._bfloat16, copy._hooks = node._bfloat16, node._hooks
    return [copies[root] for root in roots]
