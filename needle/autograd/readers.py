"""The methods through which values leave a tensor, for Python, numpy and other libraries."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import needle as ndl  # see methods.py
from needle.autograd import leaks
from needle.autograd.modes import mode
from needle.backend import Array, Device, HostArray

if TYPE_CHECKING:
    from needle.autograd.tensor import Tensor


class Readers:
    _array: Array
    device: Device

    @property
    def _tensor(self) -> Tensor:
        """`self`, which a type checker cannot know to be a Tensor."""
        return cast("Tensor", self)

    def _read(self, call: str) -> Array:
        """The one way out for values."""
        for listener in mode.listeners:
            listener.leaving_ops(call)
        return self._array

    def _values(self, call: str) -> HostArray:
        return self.device.storage.download(self._read(call))

    def realize_cached_data(self) -> Array:
        """The device's live array. Writes to it go unnoticed by the backward pass."""
        return self._read("cached_data")

    @property
    def cached_data(self) -> Array:
        """The device's live array. Writes to it go unnoticed by the backward pass."""
        return self._read("cached_data")

    def numpy(self) -> HostArray:
        """A copy of the values, as a numpy array."""
        return np.array(self._values("numpy()"), order="C")

    def tolist(self) -> Any:
        """The values, as nested lists of Python numbers."""
        return self._values("tolist()").tolist()

    def _only_value(self, call: str) -> Any:
        if self._array.size != 1:
            shape = self._array.shape
            raise ValueError(f"{call} needs a tensor of one element, not of shape {shape}")
        return self._values(call).item()

    def item(self) -> Any:
        """The value of a one-element tensor, as a Python number."""
        return self._only_value("item()")

    def __bool__(self) -> bool:
        return bool(self._only_value("bool(), or a branch on a tensor,"))

    def __float__(self) -> float:
        value = self._only_value("float()")
        leaks.check_float(self._tensor)
        return float(value)

    def __int__(self) -> int:
        return int(self._only_value("int()"))

    def __index__(self) -> int:
        # numpy tries this first, and would take an index of shape (1,), or a mask, for a number.
        if self._array.ndim or self._array.dtype.kind not in "iu":
            raise TypeError(
                "only an integer tensor with no axes can stand for a Python integer, not one of "
                f"{self._array.dtype} and shape {self._array.shape}; use int(tensor)"
            )
        return operator.index(self._only_value("using a tensor as a Python integer"))

    def __format__(self, spec: str) -> str:
        return format(self._only_value("format()"), spec) if spec else str(self)

    def __repr__(self) -> str:
        x, prefix = self._tensor, f"{type(self).__name__}("
        parts = [np.array2string(self._values("print() or repr()"), separator=", ", prefix=prefix)]
        if x.numel() == 0:
            parts.append(f"shape={x.shape}")
        parts.append(f"dtype={x.dtype}")
        if x.device is not ndl.device():
            parts.append(f"device={x.device}")
        if x.requires_grad:
            parts.append("requires_grad=True")
        if x.op is not None:
            parts.append(f"op={type(x.op).__name__}")
        return f"{prefix}{', '.join(parts)})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False and not self.device.on_host:
            raise ValueError(f"numpy can only get a copy of a tensor on {self.device}")
        leaks.check_array(self._tensor, dtype)
        return np.array(self._values("np.asarray()"), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        leaks.check_array(self._tensor)
        array = self._read("DLPack")
        # PyTorch aborts on negative strides, and JAX refuses read-only memory.
        if not self.device.storage.is_writable(array) or min(array.strides, default=0) < 0:
            if options.get("copy") is False:
                raise BufferError("a flipped or read-only tensor can only be exported as a copy")
            array = self._tensor.detach().clone().cached_data
        return array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return ndl.ops.numpy_dispatch.call_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return ndl.ops.numpy_dispatch.call_on_arrays(function, function.__name__, args, kwargs)


def values_for(call: str, x: Tensor) -> HostArray:
    """The values of `x`, only to be read. `call` says who asks, should a listener object."""
    return x._values(call)
