"""`grad_fn`: the computational graph, as PyTorch shows it. Its nodes are needle's ops."""

from __future__ import annotations

from needle.autograd import Tensor, inplace
from needle.autograd.primitives import ErrorNode
from needle.autograd.tuples import producer


class Node:
    """The op that computed a tensor. In needle the tensor itself is the node, and this wraps it."""

    def __init__(self, node: Tensor) -> None:
        self._node = producer(node)

    def name(self) -> str:
        return type(self._node.op).__name__

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """For each input, its node if it needs a gradient, and its index among the outputs."""
        node = self._node
        if isinstance(node.op, ErrorNode):
            raise RuntimeError(node.op.reason)
        inplace.restore_inputs(node)
        return tuple(map(_edge, node.inputs, node.needs_input_grad))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._node is other._node

    def __hash__(self) -> int:
        return id(self._node)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self._node):#x}>"


class AccumulateGrad(Node):
    """The node of a leaf."""

    def name(self) -> str:
        return "AccumulateGrad"

    @property
    def variable(self) -> Tensor:
        return self._node


def _edge(x: Tensor, needs_grad: bool) -> tuple[Node | None, int]:
    if not needs_grad:
        return None, 0
    return (AccumulateGrad(x), 0) if x.op is None else (Node(x), getattr(x.op, "index", 0))
