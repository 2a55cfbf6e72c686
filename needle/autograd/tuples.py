"""Ops with several outputs. As in the course, a TensorTuple is the op's node in the graph, and each
output is a TupleGetItem of that.

The op's rule runs once, on a tuple with the gradient of each output, or None where there is none.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from needle.autograd.inplace import next_sequence_number
from needle.autograd.lazy import LazyGradient
from needle.autograd.op import KernelOp
from needle.autograd.primitives import zero_gradient
from needle.autograd.tensor import Tensor, wrap
from needle.backend import Array, Arrays, Device

Item = tuple[weakref.ref[Tensor] | None, Array, int]  # an output, its array, its sequence number


class TensorTuple(Tensor):
    """A node with no array of its own. Only its `outputs` take part in other ops.

    The outputs refer to it, so referring back would make a reference cycle. It keeps their arrays
    instead, and makes an output again if the program has dropped or changed the first.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.device, self.requires_grad = outputs[0].device, True
        self.sequence_number = next_sequence_number()
        self.op, self.inputs, self.needs_input_grad = None, (), ()
        self._kind = type(outputs[0])
        self._count = len(outputs)
        self._items: list[Item] = []
        for index, x in enumerate(outputs):
            self._items.append(self._attach(index, x, next_sequence_number()))

    def _attach(self, index: int, x: Tensor, number: int) -> Item:
        x.sequence_number = number
        if x._array.dtype.kind == "f":
            x.op, x.inputs = _get_item(index, self._count), (self,)
            x.requires_grad, x.needs_input_grad = True, (True,)
        return weakref.ref(x), x._array, number

    def output(self, index: int) -> Tensor:
        reference, array, number = self._items[index]
        x = None if reference is None else reference()
        if x is None or x.sequence_number != number or x._array is not array:
            x = wrap(array, self.device, self._kind)
            self._items[index] = self._attach(index, x, number)
        return x

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(map(self.output, range(len(self._items))))

    def drop_outputs(self) -> None:
        self._items = []

    def detached(self) -> Tensor:
        """A node for the same values, with no op, which makes outputs of its own."""
        copy = object.__new__(TensorTuple)
        copy.device, copy._kind, copy._count = self.device, self._kind, self._count
        copy._items = [(None, array, number) for _, array, number in self._items]
        return copy

    def __repr__(self) -> str:
        return f"TensorTuple({', '.join(map(repr, self.outputs))})"


class GradientTuple(tuple[Tensor | None, ...]):
    """The gradient of a TensorTuple. Adding two adds their items."""

    def __add__(self, other: Any) -> GradientTuple:
        pairs = zip(self, other, strict=True)
        return GradientTuple(a if b is None else b if a is None else a + b for a, b in pairs)


class OutputGradients(LazyGradient):
    """Adding up a GradientTuple for each of many outputs would take quadratic time."""

    def __init__(self, index: int, grad: Tensor, count: int) -> None:
        super().__init__((index, grad), None, 0, 0)
        self.count = count

    def compute(self, *columns: Any) -> Any:
        grads: list[Tensor | None] = [None] * self.count
        for index, grad in self.terms:
            grads[index] = grad if grads[index] is None else grads[index] + grad
        return GradientTuple(grads)


class TupleGetItem(KernelOp):
    reads_values = False
    needs_only_shapes = True

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = index, count

    def gradient(self, grad: Tensor, node: Tensor) -> Any:
        if self.count == 2:  # the usual case, where laziness costs more than it saves
            return [GradientTuple((None, grad) if self.index else (grad, None))]
        return [OutputGradients(self.index, grad, self.count).deferred()]


_get_item = functools.cache(TupleGetItem)


def wrap_all(
    arrays: Arrays, device: Device, kind: type[Tensor], is_in_graph: bool
) -> tuple[Any, Tensor]:
    """A tensor for each of an op's outputs, and the node that stands for them all."""
    outputs = tuple([wrap(array, device, kind) for array in arrays])
    return outputs, TensorTuple(outputs) if is_in_graph else outputs[0]


def as_tuple(value: Any) -> tuple[Any, ...]:
    """What an op or a rule returns, as a tuple also where that is one value."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def with_zeros(grad: Any, node: Tensor) -> Any:
    """The gradient of `node`, with zeros for the outputs that have none."""
    if not isinstance(grad, tuple):
        return grad
    pairs = zip(grad, node.outputs, strict=True)
    return tuple(zero_gradient(y) if given is None else given for given, y in pairs)


def producer(x: Tensor) -> Tensor:
    """The node that holds the op which computed `x`, and that op's inputs."""
    return x.inputs[0] if isinstance(x.op, TupleGetItem) else x
