"""The ops that the graph itself needs: to make, convert and detach a tensor, and to mark a node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd.op import Gradients, KernelOp
from needle.autograd.tensor import Tensor, wrap
from needle.backend import Array, Arrays, Device, DType, HostArray, Shape, devices
from needle.backend.device import Pure
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import as_dtype, float64


class Full(KernelOp):
    def __init__(self, shape: Shape, value: float, dtype: DType, device: Device) -> None:
        self.shape, self.value, self.dtype, self.output_device = shape, value, dtype, device

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.full(self.shape, self.value, self.dtype)


def gradient_dtype(x: Tensor) -> DType:
    dtype = x._array.dtype
    return dtype if dtype.kind == "f" else float64


def zero_gradient(x: Tensor) -> Tensor:
    return Full(x.shape, 0, gradient_dtype(x), x.device)()


class Upload(KernelOp):
    """A copy of a numpy array."""

    def __init__(self, values: HostArray, dtype: DType, device: Device) -> None:
        self.values, self.dtype, self.output_device = values, dtype, device

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.upload(self.values, self.dtype)


class Convert(KernelOp):
    """A copy of a tensor on the device `source`, in this dtype and on the device `target`."""

    needs_only_shapes = True

    def __init__(self, source: Device, target: Device, dtype: DType) -> None:
        self.source, self.output_device, self.dtype = source, target, dtype

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        if device.storage is self.source.storage:
            return device.copy(a, self.dtype)
        return device.upload(self.source.download(a), self.dtype)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad.to(self.source)


class Copy(Convert):
    """`Convert`, outside the graph."""

    differentiable = needs_current_inputs = False


class CloneInOrder(KernelOp):
    """A copy in which images keep their order in memory, where `clone` would make it contiguous."""

    needs_only_shapes = True
    needs_current_inputs = False

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.apply_as(arrays[0].dtype, "copy", arrays[0])

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad


class Detach(KernelOp):
    """The same memory, outside the graph, and perhaps on another device of the same storage."""

    differentiable = needs_current_inputs = False

    def __init__(self, device: Device | None = None) -> None:
        self.output_device = device

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return a.view()


class Depends(KernelOp):
    """Its first input, in the graph with the others: they get a gradient, and it is zero."""

    reads_values = False

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return arrays[0]

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return grad, *(None for _ in node.inputs[1:])


class Variable(Depends):
    """An alias of a transform's argument, to differentiate by."""

    stands_for_leaf = True


class ErrorNode(KernelOp):
    """Marks where a graph was not kept, so that differentiating there fails and is not zero."""

    reads_values = False

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def gradient(self, grad: Tensor, node: Tensor) -> Any:
        raise RuntimeError(self.reason)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Freed(ErrorNode):
    """The op of a node that a backward pass has cut from its inputs."""

    def __init__(self) -> None:
        super().__init__(
            "backward: an earlier backward pass has freed this part of the graph. Give that pass "
            "retain_graph=True, or detach() a tensor that is carried from one step to the next"
        )


def error_node(x: Tensor, reason: str) -> Tensor:
    node = wrap(x._array, x.device, x.result_class or Tensor)
    node.op, node.requires_grad = ErrorNode(reason), True
    return node


class OnHost(KernelOp):
    """function(*settings, *inputs), on numpy arrays. The result is outside the graph."""

    differentiable = False
    callback: type[partial[Any]] = Pure

    def __init__(self, function: Callable[..., HostArray], *settings: Any) -> None:
        self.function, self.settings = function, settings

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.call(self.callback(self.function, *self.settings), *arrays)


def clone(a: Tensor) -> Tensor:
    return Convert(a.device, a.device, a._array.dtype)(a)


def destination(
    targets: Sequence[Any], device: DeviceLike, dtype: DTypeLike | None
) -> tuple[Device | None, DType | None]:
    """Read the arguments of `to`, which may give a device and a dtype in either order."""
    for target in targets:
        if isinstance(target, Device):
            device = target
        elif not isinstance(target, str) or target in np.sctypeDict:
            dtype = target
        elif devices.is_name(target):
            device = target
        else:
            raise ValueError(f"to: {target!r} is neither a device nor a dtype")
    return (
        None if device is None else devices.device(device),
        None if dtype is None else as_dtype(dtype),
    )


def to(a: Tensor, device: Device | None, dtype: DType | None) -> Tensor:
    own = a._array.dtype
    device, dtype = device or a.device, own if dtype is None else dtype
    if device is a.device and dtype == own:
        return a
    is_differentiable = dtype.kind == "f" or dtype == own  # rounding to integers is not
    return (Convert if is_differentiable else Copy)(a.device, device, dtype)(a)
