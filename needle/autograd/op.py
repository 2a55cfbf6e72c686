"""TensorOp: one step of a computation, with its gradient rule."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, TypeAlias

from needle import autograd
from needle.autograd import inplace
from needle.autograd.lazy import LazyGradient
from needle.autograd.listener import tapped
from needle.autograd.modes import mode
from needle.autograd.precision import precision
from needle.autograd.tensor import Operand, Tensor, wrap
from needle.backend import Array, Arrays, Device, devices
from needle.utils.arguments import with_settings

Gradient: TypeAlias = Tensor | LazyGradient | None  # None stands for zero
Gradients: TypeAlias = Sequence[Gradient]  # one gradient for each input of an op


class TensorOp:
    """A differentiable operation on tensors. To add your own, define `compute` and `gradient`.

    An op without a derivative, such as a comparison, sets `differentiable = False` instead.

    >>> class Cube(TensorOp):
    ...     def compute(self, x):
    ...         return x**3
    ...
    ...     def gradient(self, out_grad, node):
    ...         return out_grad * 3 * node.inputs[0] ** 2
    >>> Cube()(Tensor([2.0])).tolist()
    [8.0]
    """

    differentiable = True  # False keeps the result out of the graph, as for a comparison
    output_device: Device | None = None  # by default, that of the inputs
    needs_only_shapes = False  # True if it only moves or adds values; see backward.reusable
    reads_values = True  # False if the gradient is right even after a change in place
    needs_current_inputs = True  # False if it may take a stale view; see inplace.py
    transposable = False  # True if its rule is known to be linear in out_grad; see transforms.py
    stands_for_leaf = False  # True if its result is what a transform differentiates by

    def __call__(self, *operands: Operand) -> Any:
        """Compute the result, and record it in the graph. Every op runs through here.

        The result is a tensor, or a tuple of them if the op has several outputs.
        """
        inputs: tuple[Any, ...] = operands
        device: Any = None
        arrays, needs_input_grad, kind = [], [], Tensor
        for x in inputs:
            if type(x) is not kind:
                if not isinstance(x, Tensor):  # a number, a list or an array
                    return self(*autograd.creation.as_tensors(*inputs))
                kind = x.result_class or kind
            if device and x.device is not device:
                raise ValueError(
                    f"{type(self).__name__}: the inputs are on different devices, "
                    f"{device} and {x.device}; move one with .to()"
                )
            device = x.device
            arrays.append(x._array)
            needs_input_grad.append(x.requires_grad)
        if inplace.stale_views and self.needs_current_inputs:
            inplace.check_current(type(self).__name__, inputs)

        device = worker = self.output_device or device
        if listeners := mode.listeners:  # such as a profiler, which wraps the device's kernels
            worker, arrays = tapped(device, arrays, listeners)
        if isinstance(self, KernelOp):
            values, op_state = self.compute_on(worker, arrays), None
        else:
            values, op_state = autograd.custom.compute(self, worker, arrays)

        is_in_graph = True in needs_input_grad and self.differentiable and mode.grad
        if type(values) is tuple:
            result, node = autograd.tuples.wrap_all(values, device, kind, is_in_graph)
        else:
            result = node = wrap(values, device, kind)
        if is_in_graph:
            node.op, node.inputs = self, inputs
            node.requires_grad, node.needs_input_grad = True, needs_input_grad
            if op_state:
                node._op_state = op_state
            if precision.bfloat16:
                node._bfloat16 = True

        if kind is not Tensor:
            for x in inputs:
                if x._layout:
                    x._layout.propagate(self, inputs, result)
                    break
        for listener in listeners:
            listener.computed(self, inputs, result)
        return result

    def compute(self, *arrays: Any, **unused: Any) -> Any:
        """The forward pass: map the inputs' numpy arrays to an array, or to a tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute")

    def gradient(self, out_grad: Any, node: Any, /) -> Gradient | Gradients:
        """The gradient rule, or vector-Jacobian product: the partial adjoint of each input.

        `out_grad` is the adjoint of `node`, and `node.inputs` are the inputs. If the op has several
        outputs, `node.outputs` lists them and `out_grad` is a tuple. Write the rule in tensor ops,
        so that it can be differentiated again.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define gradient")

    def gradient_as_tuple(self, out_grad: Any, node: Tensor) -> tuple[Tensor | None, ...]:
        """Call `gradient`, and return a tuple even if the op has only one input."""
        return autograd.tuples.as_tuple(self.gradient(out_grad, node))

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return with_settings(self, vars(self))


class KernelOp(TensorOp):
    """The base class of built-in ops, which hold only settings and call a device's kernels."""

    transposable = True

    def compute_on(self, device: Device, arrays: Arrays) -> Any:
        """Return the result as an array on `device`, or a tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute_on")

    def compute(self, *arrays: Any, **unused: Any) -> Any:
        return self.compute_on(devices.cpu_numpy(), arrays)


class Elementwise(KernelOp):
    """An op that applies one function, named by `kernel`, to each element of broadcast inputs."""

    kernel: str

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.apply(self.kernel, *arrays)
