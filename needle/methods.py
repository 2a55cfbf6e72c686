"""Tensor's operators, and its one-line conveniences from PyTorch."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

# The one import that points up. Ops are built on Tensor, and its methods are spelled in ops, so
# the methods look them up when they are called.
import needle as ndl
from needle.arrays import as_dtype, as_shape, read_only
from needle.backend import Array, Shape
from needle.devices import Device

if TYPE_CHECKING:
    from needle.autograd import Tensor

Method = Callable[..., "Tensor"]


def _op(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return getattr(ndl.ops, name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, f"See `needle.{name}`."
    return method


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    def method(a: Any, b: Any) -> Any:
        if not isinstance(b, _OPERANDS):
            return NotImplemented
        return getattr(ndl.ops, name)(b, a) if reflected else getattr(ndl.ops, name)(a, b)

    return method


def _in_place(name: str) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: ndl.ops.mutation.update_in_place(name, a, b)


def _augmented(name: str) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: ndl.ops.mutation.update(name, a, b)


class TensorMethods:
    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _augmented("add")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __isub__, __imul__ = _augmented("subtract"), _augmented("multiply")
    __itruediv__, __ipow__ = _augmented("divide"), _augmented("power")
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __neg__: Method = _op("negate")
    __abs__: Method = _op("abs")
    __invert__: Method = _op("logical_not")
    __hash__ = object.__hash__

    add, subtract, multiply, divide = __add__, __sub__, __mul__, __truediv__
    matmul, power, pow, eq = __matmul__, __pow__, __pow__, __eq__
    exp, log, sqrt, abs, sin, cos = map(_op, ("exp", "log", "sqrt", "abs", "sin", "cos"))
    tanh, sigmoid, relu, negate = map(_op, ("tanh", "sigmoid", "relu", "negate"))
    maximum, minimum, clip, clamp = map(_op, ("maximum", "minimum", "clip", "clip"))
    sum, summation, mean, var, std = map(_op, ("sum", "sum", "mean", "var", "std"))
    max, min, argmax, logsumexp = map(_op, ("max", "min", "argmax", "logsumexp"))
    softmax, logsoftmax, log_softmax = map(_op, ("softmax", "logsoftmax", "logsoftmax"))
    transpose, squeeze, unsqueeze = map(_op, ("transpose", "squeeze", "unsqueeze"))
    flatten, split, flip, pad = map(_op, ("flatten", "split", "flip", "pad"))

    add_, sub_, mul_, div_ = map(_in_place, ("add", "subtract", "multiply", "divide"))

    def __getitem__(self: Any, key: Any) -> Tensor:
        return ndl.ops.indexing.index(self, key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        ndl.ops.mutation.assign(self, key, value)

    def copy_(self: Any, value: Any) -> Tensor:
        return ndl.ops.mutation.assign(self, ..., value)

    fill_ = copy_

    def zero_(self) -> Tensor:
        return self.copy_(0)

    def reshape(self, *sizes: Any, shape: Any = None) -> Tensor:
        return ndl.ops.reshape(self, as_shape(*sizes) if shape is None else shape)

    view = reshape

    def broadcast_to(self, *sizes: Any, shape: Any = None) -> Tensor:
        return ndl.ops.broadcast_to(self, as_shape(*sizes) if shape is None else shape)

    def permute(self, *order: Any, axes: Any = None) -> Tensor:
        return ndl.ops.permute(self, as_shape(*order) if axes is None else axes)

    @property
    def T(self: Any) -> Tensor:
        """All axes reversed."""
        return ndl.ops.permute(self, range(self.ndim)[::-1])

    def to(self: Any, *targets: Any, device: Any = None, dtype: Any = None) -> Tensor:
        """This tensor on a device, in a dtype, or both. It is returned as it is if it fits."""
        for target in targets:
            if isinstance(target, Device) or str(target).startswith(("cpu", "cuda")):
                device = target
            elif isinstance(target, str) and target not in np.sctypeDict:
                raise ValueError(f"to: {target!r} is neither a device nor a dtype")
            else:
                dtype = target
        device = self.device if device is None else ndl.device(device)
        dtype = self.dtype if dtype is None else as_dtype(dtype)
        if device is self.device and dtype == self.dtype:
            return self
        return ndl.ops.elementwise.convert(self, device, dtype)

    def astype(self, dtype: Any) -> Tensor:
        return self.to(dtype=dtype)

    def clone(self: Any) -> Tensor:
        """A copy that stays in the graph."""
        return ndl.ops.elementwise.Convert(self.device, self.dtype)(self)

    def cpu(self: Any) -> Tensor:
        """This tensor: both backends keep their values in the CPU's memory."""
        return self

    def cuda(self) -> Tensor:
        return self.to("cuda")

    def float(self) -> Tensor:
        return self.to(np.float32)

    def double(self) -> Tensor:
        return self.to(np.float64)

    def long(self) -> Tensor:
        return self.to(np.int64)

    def any(self, *axes: Any, **options: Any) -> Tensor:
        return ndl.ops.summation(self != 0, *axes, **options) > 0

    def all(self, *axes: Any, **options: Any) -> Tensor:
        return ~(self == 0).any(*axes, **options)

    def requires_grad_(self: Any, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def size(self: Any, dim: int | None = None) -> Any:
        shape: Shape = self.shape
        return shape if dim is None else shape[dim]

    def numel(self: Any) -> int:
        return int(self._array.size)

    def dim(self: Any) -> int:
        return int(self.ndim)

    def __len__(self: Any) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def numpy(self: Any) -> Array:
        """A copy of the values."""
        return np.array(self._read("numpy()"), order="C")

    def tolist(self: Any) -> Any:
        return self._read("tolist()").tolist()

    def _only_value(self: Any, call: str) -> Any:
        if self._array.size != 1:
            raise ValueError(f"{call} needs a tensor of one element, not of shape {self.shape}")
        return self._read(call).item()

    def item(self) -> Any:
        """The value of a one-element tensor, as a Python number."""
        return self._only_value("item()")

    def __bool__(self) -> bool:
        return bool(self._only_value("bool(), or a branch on a tensor,"))

    def __float__(self) -> builtins.float:
        return float(self._only_value("float()"))

    def __int__(self) -> int:
        return int(self._only_value("int()"))

    def __index__(self) -> int:
        return operator.index(self._only_value("using a tensor as a Python integer"))

    def __format__(self, spec: str) -> str:
        return format(self._only_value("format()"), spec) if spec else str(self)

    def __repr__(self: Any) -> str:
        prefix = f"{type(self).__name__}("
        values = np.array2string(self._read("print() or repr()"), separator=", ", prefix=prefix)
        notes = [f"shape={self.shape}"] * (self._array.size == 0) + [f"dtype={self.dtype}"]
        notes += [f"device={self.device}"] * (self.device is not ndl.device())
        notes += ["requires_grad=True"] * self.requires_grad
        return f"{prefix}{values}, {', '.join(notes)})"

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(read_only(self._read("np.asarray()")), dtype, copy=copy)

    def __dlpack__(self: Any, **options: Any) -> Any:
        array = self._read("DLPack")
        # PyTorch aborts on negative strides, and JAX refuses read-only memory.
        if not array.flags.writeable or any(stride < 0 for stride in array.strides):
            if options.get("copy") is False:
                raise BufferError("a flipped or read-only tensor can only be exported as a copy")
            array = self.device.copy(array)
        return array.__dlpack__(**options)

    def __dlpack_device__(self: Any) -> Any:
        return self._array.__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return ndl.ops.numpy_calls.call_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return ndl.ops.numpy_calls.call_on_arrays(function, function.__name__, args, kwargs)


_OPERANDS = (TensorMethods, float, int, np.ndarray, np.generic, list, tuple)
