"""TensorOp: one step of a computation, which knows its own derivative."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from needle.autograd import custom
from needle.autograd.listener import announce, tapped
from needle.autograd.modes import mode
from needle.autograd.operands import Operand, as_tensors
from needle.autograd.tensor import Tensor, wrap
from needle.autograd.writes import check_current, followed
from needle.backend import Array, Arrays, Device, HostArray, devices
from needle.utils.arguments import with_settings

if TYPE_CHECKING:
    from needle.autograd.postponed import LazyGradient

Gradients: TypeAlias = Sequence[Tensor | None]


class TensorOp:
    """An operation on tensors. To add your own, define `compute` and `gradient`.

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
    reads_values = True  # False if the gradient is right even after a change in place
    needs_only_shapes = False  # True if it only moves or adds values; see backward.reusable
    needs_current_inputs = True  # False if it may take a stale view; see versions.py
    stands_for_leaf = False  # True if its result is what a transform differentiates by
    output_device: Device | None = None  # by default, that of the inputs

    def __call__(self, *operands: Operand) -> Tensor:
        """Compute the result, and note on it where it came from. Every op runs through here."""
        inputs: tuple[Any, ...] = operands
        device: Any = None
        arrays, tracked, kind = [], [], Tensor
        for x in inputs:
            if type(x) is not kind:
                if not isinstance(x, Tensor):
                    return self(*as_tensors(*inputs))
                kind = x.result_class or kind
            if device and x.device is not device:
                raise ValueError(
                    f"{type(self).__name__}: the inputs are on different devices, "
                    f"{device} and {x.device}; move one with .to()"
                )
            device = x.device
            arrays.append(x._array)
            tracked.append(x.requires_grad)

        if followed and self.needs_current_inputs:
            check_current(type(self).__name__, inputs)
        device, listeners = self.output_device or device, mode.listeners
        if listeners:
            result = self.compute_on(*tapped(device, arrays, listeners))
        else:
            result = self.compute_on(device, arrays)
        node = wrap(result, device, kind)
        if type(result) is tuple:
            node._array, node.saved = result
        if True in tracked and self.differentiable and mode.grad:
            node.op, node.inputs = self, inputs
            node.requires_grad, node.needs_input_grad = True, tracked
        if kind is not Tensor:
            for x in inputs:
                if x._layout:
                    x._layout.pass_on(self, inputs, node)
                    break
        if listeners:
            announce(listeners, self, inputs, node)
        return node

    def compute(self, *arrays: Any, **unused: Any) -> HostArray:
        """Return the result, from the inputs' values as numpy arrays."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute")

    def gradient(self, out_grad: Tensor, node: Tensor, /) -> Tensor | Gradients:
        """Return the gradient of each of `node.inputs`, from `out_grad`, that of `node` itself.

        It is written in tensor ops, so that it has a gradient in its turn.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define gradient")

    def gradient_as_tuple(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor | None, ...]:
        """`gradient`, as a tuple also where there is one input."""
        grads: Any = self.gradient(out_grad, node)
        return tuple(grads) if isinstance(grads, (tuple, list)) else (grads,)

    def compute_on(self, device: Device, arrays: Arrays) -> Any:
        """Return the result's array on `device`, or a pair of that and `node.saved`."""
        return custom.compute_on_host(self, device, arrays)

    def gradient_parts(
        self, out_grad: Tensor, node: Tensor
    ) -> Sequence[Tensor | LazyGradient | None]:
        """The gradients, as the backward pass takes them."""
        return custom.checked_gradient(self, out_grad, node)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return with_settings(self, vars(self))


class KernelOp(TensorOp):
    """One of needle's own ops. It defines `compute_on` in kernels, and never changes itself."""

    def gradient_parts(
        self, out_grad: Tensor, node: Tensor
    ) -> Sequence[Tensor | LazyGradient | None]:
        grads = self.gradient(out_grad, node)
        return (grads,) if isinstance(grads, Tensor) else grads

    def compute(self, *arrays: Any, **unused: Any) -> HostArray:
        result: Array | tuple[Array, Any] = self.compute_on(devices.cpu_numpy(), arrays)
        return result[0] if isinstance(result, tuple) else result
