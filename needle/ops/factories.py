"""Ways to make a leaf, all by PyTorch's convention."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import KernelOp, Operand, Tensor, as_tensor
from needle.autograd.creation import shared_with, tensor
from needle.autograd.interop import Proxy, check_array, unwrapped
from needle.autograd.primitives import Full
from needle.autograd.tensor import wrap
from needle.backend import Array, Arrays, Device, DType, HostArray, Shape, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import as_dtype, as_host_array, default_float, float32, int64
from needle.backend.shapes import Sizes, as_shape


def FloatTensor(data: Any) -> Tensor:
    """Create a float32 tensor from a copy of `data`."""
    if isinstance(data, Tensor):
        check_array(data, float32)
    if isinstance(data, int):
        raise TypeError(f"FloatTensor takes values; for a size, use zeros({data})")
    return tensor(data, float32)


def from_numpy(array: HostArray | Tensor, device: DeviceLike = None) -> Tensor:
    """Create a tensor that shares a numpy array's memory.

    A byte-swapped or unaligned array is copied. The tensor is on the CPU, unless `device` has its
    own memory, as a GPU does, and then it is a copy too.
    """
    if isinstance(array, (Tensor, Proxy)):
        check_array(x := unwrapped(array))
        return shared_with(x, devices.device(device or x.device))
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes an ndarray, not {type(array).__name__}; use tensor()")
    target = devices.device(device)
    if target.on_host:
        return wrap(as_host_array(array).view(), target)
    return from_numpy(array, devices.cpu()) if device is None else tensor(array, device=target)


def from_dlpack(source: Any, device: DeviceLike = None) -> Tensor:
    """Create a tensor that shares the memory of a numpy, PyTorch or JAX array, through DLPack."""
    return from_numpy(source if isinstance(source, Tensor) else np.from_dlpack(source), device)


def full(
    shape: Sizes,
    value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create a tensor of the given shape, filled with `value`."""
    number = value if type(value) is float or type(value) is int else np.asarray(value).item()
    if dtype is None:
        dtype = default_float.dtype if isinstance(number, float) else type(number)
    dtype = as_dtype(dtype)
    if dtype.kind in "iu" and isinstance(number, int) and not -(2**63) <= number < 2**63:
        raise OverflowError(f"full: {number} does not fit in int64; pass an array to tensor()")
    result = Full(as_shape(shape), number, dtype, devices.device(device))()
    return result.requires_grad_(requires_grad)


def _filled(shape: Shape, value: int, dtype: DTypeLike | None, device: DeviceLike) -> Tensor:
    dtype = default_float.dtype if dtype is None else as_dtype(dtype)
    return Full(shape, value, dtype, devices.device(device))()


def zeros(
    *sizes: Sizes,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create a tensor of zeros, float32 by default: `zeros(2, 3)` or `zeros((2, 3))`."""
    return _filled(as_shape(*sizes), 0, dtype, device).requires_grad_(requires_grad)


def ones(
    *sizes: Sizes,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create a tensor of ones, float32 by default: `ones(2, 3)` or `ones((2, 3))`."""
    return _filled(as_shape(*sizes), 1, dtype, device).requires_grad_(requires_grad)


def zeros_like(
    a: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Zeros with the shape of `a`, and by default its dtype and device."""
    return _full_like(as_tensor(a), 0, dtype, device).requires_grad_(requires_grad)


def ones_like(
    a: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Ones with the shape of `a`, and by default its dtype and device."""
    return _full_like(as_tensor(a), 1, dtype, device).requires_grad_(requires_grad)


def _full_like(a: Tensor, value: int, dtype: DTypeLike | None, device: DeviceLike) -> Tensor:
    return _filled(tuple(a.shape), value, dtype or a.dtype, device or a.device)


def arange(
    start: float | None = None,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create a vector of values from `start` up to but not including `end`, `step` apart.

    `arange(end)` starts at 0. The dtype is int64 for integer arguments, and otherwise float32.
    """
    if end is None:
        start, end = 0, start
    if end is None or step == 0:
        raise ValueError("arange needs an end, and a step that is not 0")
    values = np.arange(start or 0, end, step)
    default = default_float.dtype if values.dtype.kind == "f" else int64
    return tensor(values, dtype or default, device, requires_grad)


def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create a vector of `steps` evenly spaced values from `start` to `end`, both included."""
    values = np.linspace(start, end, steps)
    return tensor(values, dtype or default_float.dtype, device, requires_grad)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create an (n, m) matrix of zeros with ones on the diagonal. `m` defaults to `n`."""
    return tensor(np.eye(n, m, dtype=bool), dtype or default_float.dtype, device, requires_grad)


def one_hot(
    n: int,
    labels: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """One-hot encode labels: each becomes a row of `n` zeros, with a 1 at the label's index."""
    indices = as_tensor(labels)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"one_hot: indices must be integers, not {indices.dtype}")
    op = OneHot(n, as_dtype(dtype or default_float.dtype))
    try:
        result = op(indices.to(device) if device else indices)
    except IndexError as error:
        problem = str(error).partition(" for an axis")[0]
        raise IndexError(f"one_hot: {problem} for {n} classes") from None
    return result.requires_grad_(requires_grad)


class AboveDiagonal(Full):
    """A matrix of zeros, with `value` above a diagonal. Its rows are views of one vector."""

    def __init__(
        self, shape: Shape, value: float, dtype: DType, device: Device, diagonal: int = 0
    ) -> None:
        super().__init__(shape, value, as_dtype(dtype), device)
        self.diagonal = diagonal

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (rows, cols), step = self.shape, self.dtype.itemsize
        diagonals = device.full((rows + 1 + cols,), 0, self.dtype)
        device.map("copy", diagonals[max(rows + 1 + self.diagonal, 0) :], self.value)
        return device.storage.view(diagonals, self.shape, (-step, step), rows * step)


class OneHot(KernelOp):
    differentiable = False

    def __init__(self, classes: int, dtype: DType) -> None:
        self.classes, self.dtype = classes, dtype

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (labels,) = arrays
        indices = device.reshape(device.cast(labels, int64), (1, labels.size))
        out = device.full((labels.size, self.classes), 0, self.dtype)
        device.scatter(
            "copy", out.swapaxes(0, 1), device.full(indices.shape, 1, self.dtype), indices
        )
        return out.reshape(*labels.shape, self.classes)
