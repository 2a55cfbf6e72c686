"""The ops that the graph itself needs: to make a tensor, to move it, and to cut or join it."""

from typing import Any

from needle.autograd.op import Gradients, KernelOp
from needle.autograd.tensor import Tensor, wrap
from needle.backend import Array, Arrays, Device, DType, HostArray, Shape
from needle.backend.dtypes import float64


class Full(KernelOp):
    def __init__(self, shape: Shape, value: float, dtype: DType, device: Device) -> None:
        self.shape, self.value, self.dtype, self.output_device = shape, value, dtype, device

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.full(self.shape, self.value, self.dtype)


def gradient_dtype(x: Tensor) -> DType:
    return x.dtype if x.dtype.kind == "f" else float64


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


class Detach(KernelOp):
    """The same memory, outside the graph, and perhaps on another device of the same storage."""

    differentiable = needs_current_inputs = False

    def __init__(self, device: Device | None = None) -> None:
        self.output_device = device

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return a.view()


class Tie(KernelOp):
    """Its first input, in the graph with the others: they get a gradient, and it is zero."""

    reads_values = False

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return arrays[0]

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return grad, *(None for _ in node.inputs[1:])


class Variable(Tie):
    stands_for_leaf = True


class DeadEnd(KernelOp):
    """Marks where a graph was not kept, so that differentiating there fails and is not zero."""

    reads_values = False

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def gradient(self, grad: Tensor, node: Tensor) -> Any:
        raise RuntimeError(self.reason)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Freed(DeadEnd):
    """The op of a node whose inputs a backward pass has let go of."""

    def __init__(self) -> None:
        super().__init__(
            "backward: an earlier backward pass has freed this part of the graph. Give that pass "
            "retain_graph=True, or detach() a tensor that is carried from one step to the next"
        )


def dead_end(x: Tensor, reason: str) -> Tensor:
    node = wrap(x._array, x.device, x.result_class or Tensor)
    node.op, node.requires_grad = DeadEnd(reason), True
    return node
