"""A function, run once on variables of its own, with its graph kept for many backward passes."""

from collections.abc import Callable, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.autograd.backward import youngest_first
from needle.autograd.leaves import tensor
from needle.autograd.modes import Using, mode
from needle.autograd.operands import unwrapped
from needle.autograd.partials import partials
from needle.autograd.primitives import Variable, zero_gradient
from needle.backend import Device, devices
from needle.backend.dtypes import SCALARS, float64
from needle.ops.array_proxy import as_proxy, check_plain
from needle.utils import trees

Function = Callable[..., Any]


def _variable(value: Any, device: Device) -> Tensor:
    """A node of its own for each argument, so that no inner derivative mistakes it for another."""
    x = value if isinstance(value, Tensor) else tensor(np.asarray(value), device=device)
    x = x if x.dtype.kind == "f" else x.to(float64)
    return Variable()(x) if x.requires_grad and mode.grad else x.detach().requires_grad_()


def _in_place_of(value: Any, variable: Tensor) -> Any:
    """What the function gets. An array or a number keeps numpy's meaning."""
    if isinstance(value, Tensor):
        return variable
    if not isinstance(value, SCALARS):
        check_plain("a transform", value)
    return as_proxy(variable, isinstance(value, SCALARS))


def gradients(
    outputs: list[Tensor], seeds: list[Any], variables: list[Tensor], keep_graph: bool
) -> list[Tensor]:
    """The gradient of sum(output * seed), over all the outputs, by each variable."""
    found = Using(grad=keep_graph).call(partials, outputs, seeds, variables)
    return [found[x] if x in found else zero_gradient(x) for x in variables]


class Linearisation:
    def __init__(self, f: Function, primals: Sequence[Any]) -> None:
        passed = trees.leaves(list(primals))
        given = unwrapped(passed)
        device = next((x.device for x in given if isinstance(x, Tensor)), devices.device())
        self.variables = [_variable(x, device) for x in given]
        self.primals = trees.with_leaves(list(primals), self.variables)
        made = {} if mode.variables is None else mode.variables
        made.update(zip(self.variables, given, strict=True))
        before_f = len(made)
        with Using(grad=True, every_op=True, variables=made):
            arguments = map(_in_place_of, passed, self.variables)
            self.result = unwrapped(f(*trees.with_leaves(self.primals, arguments)))
        self.outputs = trees.leaves(self.result)
        for y in self.outputs:
            if not isinstance(y, Tensor):
                raise TypeError(
                    f"the function returned a {type(y).__name__}, which has no graph; "
                    "compute the result with tensor ops, without item() or numpy()"
                )
        inner = list(islice(reversed(made), len(made) - before_f))  # of transforms that f called
        self._check_used(made, inner)
        own = {*self.variables, *inner}
        self.depends_on_outside = any(
            not node.inputs and node.requires_grad and node not in own
            for node in youngest_first(*self.outputs)
        )

    def _check_used(self, stands_for: dict[Tensor, Any], inner: list[Tensor]) -> None:
        """Refuse a result that goes round a variable, straight to the tensor that it stands for."""
        reached, own = {*self.outputs, *inner}, set(self.variables)
        for node in youngest_first(*reached):
            if node in reached and node not in own:
                reached.update(compress(node.inputs, node.tracked))
        for variable in self.variables:
            x = stands_for[variable]
            while variable not in reached and isinstance(x, Tensor):
                if x in reached:
                    raise ValueError(
                        f"the function ignores its argument of shape {x.shape}, and uses the "
                        "tensor that was passed for it, so the derivative would be zero. Compute "
                        "the result from the argument, or use ndl.autograd.grad(outputs, inputs)"
                    )
                x = stands_for.get(x)  # x may be the variable of an outer transform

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
