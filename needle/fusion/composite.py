"""An op that is defined by a formula in other ops, and costs about as much as one of them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensors
from needle.autograd.backward import backpropagate, needed, youngest_first
from needle.autograd.listener import Listener
from needle.autograd.modes import Using, mode
from needle.autograd.primitives import Depends
from needle.autograd.tensor import wrap
from needle.autograd.writes import check_current, followed
from needle.backend import Array, Arrays, Device, devices
from needle.fusion import plans


class _Through(Listener):
    """Sends kernels to a tapped device. Its listener hears those, but not the ops inside an op."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def tap(self, device: Device) -> Device:
        return self.device


def on_arrays(function: Callable[..., Gradients], device: Device, arrays: Arrays) -> list[Any]:
    """Call a function of tensors, outside the graph. It returns several, or None in their place."""
    real = devices.device(device.name)
    alone = Using(grad=False, listeners=() if device is real else (_Through(device),))
    results = alone.call(function, *[wrap(a, real) for a in arrays])
    return [None if x is None else x._array for x in results]


def _is_part_of_needle(definition: object) -> bool:
    source = getattr(inspect.getmodule(definition), "__file__", None)
    return source is not None and Path(source).is_relative_to(Path(__file__).parents[1])


class Composite(KernelOp):
    """One node of the graph, which keeps nothing but its inputs. Its settings can be hashed.

    Its gradient runs the formula again, and differentiates that. Both directions become plans, so
    they may depend on the settings and the inputs' shapes, but on nothing else.

    Plans do not check that. So a subclass from outside needle, whose formula may call a layer, read
    a global or draw random numbers, is not one node: its formula runs as ordinary ops.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _is_part_of_needle(cls):
            return
        for name in "gradient", "pull_back", "__call__":
            if not _is_part_of_needle(getattr(cls, name)):
                raise TypeError(
                    f"{cls.__name__} overrides {name}, but a Composite is defined by its formula "
                    "alone; for a gradient rule of your own, subclass TensorOp"
                )
        cls.__call__ = cls._call_formula  # type: ignore[method-assign, assignment]

    def _call_formula(self, *operands: Operand) -> Tensor:
        result = self.formula(*as_tensors(*operands))
        return result if self.differentiable else result.detach()

    def formula(self, *inputs: Any, **unused: Any) -> Tensor:
        raise NotImplementedError

    @plans.planned
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return on_arrays(lambda *inputs: [self.formula(*inputs)], device, arrays)[0]

    def pull_back(
        self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        """The inputs' gradients. Override this if there is a shorter way to them."""
        if mode.grad:  # they need a graph, which leads back to the inputs
            variables = [Depends()(x) for x in inputs]
        else:
            variables = [x.detach() for x in inputs]
            for x, want in zip(variables, wanted, strict=True):
                x.requires_grad = want
        again = Using(grad=True).call(self.formula, *variables)
        grads: dict[Tensor, Tensor | None] = dict.fromkeys(variables)
        with Using(wanted=None):
            for x, part in backpropagate(youngest_first(again, ends=variables), grad):
                if x in grads:
                    grads[x] = part
        return list(grads.values())

    def read_by_gradient(self, node: Tensor) -> Sequence[Tensor]:
        """The tensors whose values `pull_back` reads."""
        return node.inputs

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        if followed:  # a plan reads arrays, and so makes none of an op call's checks
            check_current("backward", self.read_by_gradient(node))
        wanted = tuple(needed(node))
        if mode.grad or mode.listeners:
            return self.pull_back(grad, node, node.inputs, wanted)

        def rule(grad: Tensor, result: Tensor, *inputs: Tensor) -> Gradients:
            return self.pull_back(grad, result, inputs, wanted)

        routine = functools.partial(on_arrays, rule)
        arrays = [x._array for x in (grad, node, *node.inputs)]
        parts = plans.run(routine, node.device, arrays, wanted, type(self), *vars(self).values())
        kind = node.result_class or Tensor
        made = [None if a is None else wrap(a, node.device, kind) for a in parts]
        # A rule may pass `grad` on, and the backward pass must see that it did.
        return [grad if a is grad._array else x for a, x in zip(parts, made, strict=True)]
