"""A function, run once on variables of its own, with its graph kept for many backward passes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from needle.autograd import Tensor, writes
from needle.autograd.backward import backpropagate, youngest_first
from needle.autograd.leaves import in_own_memory, seed_for, tensor
from needle.autograd.modes import Using, mode
from needle.autograd.primitives import DeadEnd, Tie, zero_gradient
from needle.backend import Device, devices
from needle.backend.dtypes import float64
from needle.utils import trees

Function = Callable[..., Any]


def _variable(value: Any, device: Device) -> Tensor:
    """A node of its own for each argument, so that no inner derivative mistakes it for another."""
    x = value if isinstance(value, Tensor) else tensor(np.asarray(value), device=device)
    x = x if x.dtype.kind == "f" else x.to(float64)
    return Tie()(x) if x.requires_grad and mode.grad else x.detach().requires_grad_()


def gradients(
    outputs: list[Tensor], seeds: list[Any], variables: list[Tensor], keep_graph: bool
) -> list[Tensor]:
    """The gradient of sum(output * seed), over all the outputs, by each variable."""
    start, ends = writes.tick(), set(variables)
    oldest = min((x.born for x in variables), default=start)
    totals: dict[Tensor, Tensor] = {}
    for output, seed in zip(outputs, seeds, strict=True):
        nodes = youngest_first(output)
        wanted = ends.copy()  # and all that depends on them
        for node in reversed(nodes):
            # A dead end that is younger than the variables may hide a dependence on them.
            hides = isinstance(node.op, DeadEnd) and node.born > oldest
            if hides or not wanted.isdisjoint(node.inputs):
                wanted.add(node)
        if output not in wanted:
            continue
        with Using(grad=keep_graph, wanted=wanted):
            for x, grad in backpropagate(nodes, seed_for(output, seed)):
                if x in ends:
                    totals[x] = totals[x] + grad if x in totals else grad
    totals = Using(grad=keep_graph).call(in_own_memory, totals, start)
    return [totals[x] if x in totals else zero_gradient(x) for x in variables]


class Linearisation:
    def __init__(self, f: Function, primals: Sequence[Any]) -> None:
        given = trees.leaves(list(primals))
        device = next((x.device for x in given if isinstance(x, Tensor)), devices.device())
        self.variables = [_variable(x, device) for x in given]
        self.primals = trees.with_leaves(list(primals), self.variables)
        with Using(grad=True, every_op=True):
            self.result = f(*trees.with_leaves(self.primals, self.variables))
        self.outputs = trees.leaves(self.result)
        for y in self.outputs:
            if not isinstance(y, Tensor):
                raise TypeError(
                    f"the function returned a {type(y).__name__}, which has no graph; "
                    "compute the result with tensor ops, without item() or numpy()"
                )
        own = set(self.variables)
        self.depends_on_outside = any(
            not node.inputs and node.requires_grad and node not in own
            for node in youngest_first(*self.outputs)
        )

    def keeps_graph(self, *extra: Any) -> bool:
        return mode.grad and (
            self.depends_on_outside or any(getattr(x, "requires_grad", False) for x in extra)
        )

    def value(self) -> Any:
        return self.result if self.keeps_graph() else trees.map_leaves(Tensor.detach, self.result)

    def pull_back(self, cotangent: Any) -> tuple[Any, ...]:
        seeds = trees.leaves_like(self.result, cotangent)
        grads = gradients(self.outputs, seeds, self.variables, self.keeps_graph(*seeds))
        return tuple(trees.with_leaves(self.primals, grads))
