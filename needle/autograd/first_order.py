"""Keeps a user's gradient rule from giving a wrong second derivative.

Floats that reach a rule from outside the graph, stored by `compute` or taken through numpy, count
as constants though they depend on the inputs. Such a rule is right at the first order only.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from needle.autograd.backward import needed
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from needle.autograd.op import Gradients, TensorOp
from needle.autograd.primitives import Depends, Upload
from needle.autograd.tensor import Tensor
from needle.utils import trees


class FirstOrder(Depends):
    """Its first input, which depends on the others in a way that the graph does not know."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        if any(needed(node)[1:]):
            raise RuntimeError(self.reason)
        return super().gradient(grad, node)


class _NumpyUse(Listener):
    """Hears whether a rule takes values out of the graph, and what arrays it brings back."""

    def __init__(self) -> None:
        super().__init__()
        self.read_by: str | None = None
        self.arrays: list[Any] = []

    def leaving_ops(self, what: str) -> None:
        self.read_by = what

    def computed(self, op: TensorOp, inputs: Sequence[Tensor], node: Tensor) -> None:
        if isinstance(op, Upload):
            self.arrays.append(op.values)


def _are_discrete(values: Any) -> bool:
    """Masks, indices and shapes are piecewise constant, so their derivative really is zero."""
    plain = int | str | slice | range | np.dtype | None
    return all(
        x.dtype.kind in "biu" if hasattr(x, "dtype") else isinstance(x, plain)
        for x in trees.leaves(values)
    )


def guarded(
    rule: Callable[[], Gradients], stored: Mapping[str, Any], grad: Tensor, node: Tensor
) -> Gradients:
    """The results of `rule`, which raise when differentiated if that could be wrong."""
    parts = listening(use := _NumpyUse()).call(rule)
    if use.read_by and not (use.arrays and _are_discrete(use.arrays)):
        cause, hidden = f"its gradient takes values out by {use.read_by}", (grad, *node.inputs)
    elif floats := [name for name, value in stored.items() if not _are_discrete(value)]:
        cause, hidden = f"its compute stores self.{floats[0]}", node.inputs
    else:
        return parts
    op = FirstOrder(
        f"{type(node.op).__name__} has only a first derivative, since {cause}. Write the gradient "
        "in tensor ops on `node` and `node.inputs`, and keep masks as bools"
    )
    return [op(x.to(node.device), *hidden) if isinstance(x, Tensor) else x for x in parts]
