"""An op that is defined by a formula in other ops, and costs about as much as one of them."""

import functools
import inspect
from collections.abc import Callable
from itertools import compress
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensors, inplace
from needle.autograd.backward import needed
from needle.autograd.listener import Listener
from needle.autograd.modes import Using, enable_grad, mode
from needle.autograd.primitives import Depends
from needle.autograd.tensor import wrap
from needle.autograd.tuples import TensorTuple, as_tuple, with_zeros
from needle.autograd.vjp import vjp
from needle.backend import Arrays, Device, devices
from needle.fusion import plans
from needle.utils import trees

Op = TypeVar("Op", bound=KernelOp)

_array_of = attrgetter("_array")


class _Redirect(Listener):
    """Sends kernels to a tapped device. Its listener sees those, but not the ops inside an op."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def tap(self, device: Device) -> Device:
        return self.device


def on_arrays(function: Callable[..., Any], device: Device, arrays: Arrays) -> Any:
    """Call a function of tensors outside the graph, on arrays. Return the arrays of its results."""
    real = devices.device(device.name)
    listeners = () if device is real else (_Redirect(device),)
    isolated = Using(grad=False, wanted=None, in_backward=False, listeners=listeners)
    result = isolated.call(function, *[wrap(a, real) for a in arrays])
    if isinstance(result, Tensor):
        return result._array
    return tuple(None if x is None else x._array for x in result)


def planned_gradient(rule: Callable[[Op, Any, Any], Any]) -> Callable[[Op, Any, Any], Any]:
    """Run a gradient rule as one plan, for an op whose settings can be hashed.

    A plan reads arrays. So the rule runs as it is whenever its ops have to be recorded in a graph,
    seen by a listener, or checked for stale inputs.
    """

    @functools.wraps(rule)
    def gradient(op: Op, grad: Any, node: Tensor) -> Any:
        if mode.grad or mode.listeners:
            return rule(op, grad, node)
        outputs, needs = node.outputs, tuple(needed(node))
        grads = (grad,) if outputs[0] is node else with_zeros(grad, node)
        tensors = *grads, *outputs, *node.inputs
        if inplace.stale_views and any(map(inplace.is_stale, tensors)):
            return rule(op, grad, node)

        def routine(device: Device, arrays: Arrays) -> Any:
            return on_arrays(functools.partial(_run_rule, rule, op, needs), device, arrays)

        arrays, device = list(map(_array_of, tensors)), node.device
        partials = plans.run(routine, device, arrays, needs, type(op), *vars(op).values())
        kind, results = outputs[0].result_class or Tensor, []
        for a in partials:
            for x in grads:  # A rule may pass one on, and the backward pass must see that it did.
                if a is x._array:
                    break
            else:
                x = None if a is None else wrap(a, device, kind)
            results.append(x)
        return results

    return gradient


def _run_rule(
    rule: Callable[..., Any], op: KernelOp, needs: tuple[bool, ...], *tensors: Tensor
) -> Gradients:
    """Make a node of a plan's own tensors, which are the gradients, the outputs and the inputs."""
    count = (len(tensors) - len(needs)) // 2
    grads, outputs, inputs = tensors[:count], tensors[count : 2 * count], tensors[2 * count :]
    grad, node = (grads[0], outputs[0]) if count == 1 else (grads, TensorTuple(outputs))
    node.op, node.inputs, node.needs_input_grad = op, inputs, needs
    return as_tuple(rule(op, grad, node))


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
        for name in "gradient", "__call__":
            if not _is_part_of_needle(getattr(cls, name)):
                raise TypeError(
                    f"{cls.__name__} overrides {name}, but a Composite is defined by its formula "
                    "alone; for a gradient rule of your own, subclass TensorOp"
                )
        cls.__call__ = cls._call_formula  # type: ignore[method-assign, assignment]

    def _call_formula(self, *operands: Operand) -> Any:
        result = self.formula(*as_tensors(*operands))
        return result if self.differentiable else trees.map_leaves(Tensor.detach, result)

    def formula(self, *inputs: Any, **unused: Any) -> Any:
        """The result, or a tuple of several, in tensor ops."""
        raise NotImplementedError

    @plans.planned
    def compute_on(self, device: Device, arrays: Arrays) -> Any:
        results = on_arrays(self.formula, device, arrays)
        return results[0] if type(results) is tuple and len(results) == 1 else results

    @planned_gradient
    def gradient(self, grad: Any, node: Tensor) -> Tensor | Gradients:
        """Override this if there is a shorter way than to differentiate the formula."""
        with enable_grad():
            variables = [Depends()(x) for x in node.inputs]  # two inputs may be one tensor
            # An input may need a gradient and no longer say so, as in a replay of the graph.
            chosen = [x.requires_grad_() for x in compress(variables, needed(node))]
            outputs = as_tuple(self.formula(*variables))
        grads = vjp(outputs, as_tuple(grad), chosen)
        return [grads.get(x) for x in variables]


class ElementwiseComposite(Composite):
    """A formula whose result, unless it is one number, has an element for each of its inputs'.

    `needle.torch` reads that, to know how PyTorch would lay the result out.
    """
