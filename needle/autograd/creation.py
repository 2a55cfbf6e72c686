"""Making tensors from arrays, lists and numbers, and giving a tensor new values."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import grad_state, inplace
from needle.autograd.interop import Proxy, has_gradient_to_lose
from needle.autograd.modes import mode
from needle.autograd.primitives import Copy, Detach, Upload, zero_gradient
from needle.autograd.tensor import Operand, Tensor, wrap
from needle.backend import Device, DType, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import (
    SCALARS,
    as_dtype,
    as_host_array,
    default_float,
    float32,
    float64,
    floating,
    promote,
    promote_scalar,
)
from needle.utils import trees


def as_tensor(operand: Operand, beside: Tensor | None = None) -> Tensor:
    """Return a tensor as it is, or copy an array, list or number to suit the tensor `beside`."""
    if isinstance(operand, Tensor):
        return operand
    if beside is None:
        return _converted(operand, devices.device(), None)
    return _converted(operand, beside.device, beside._array.dtype)


def as_tensors(*operands: Operand) -> list[Tensor]:
    """Convert operands to tensors on one device. Numbers and lists take the tensors' precision."""
    for x in operands:
        if not isinstance(x, Tensor):
            return _converted_together(operands)
    return list(operands)  # type: ignore[arg-type]


def _converted_together(operands: tuple[Operand, ...]) -> list[Tensor]:
    device = dtype = None
    for x in operands:
        if isinstance(x, Tensor):
            device, own = device or x.device, x._array.dtype
        elif type(x) is not float and type(x) is not int and isinstance(x, np.ndarray):
            own = x.dtype
        else:
            continue
        dtype = own if dtype is None or dtype is own else promote(dtype, own)
    tensors, device = [], device or devices.device()
    for x in operands:
        tensors.append(x if isinstance(x, Tensor) else _converted(x, device, dtype))
    return tensors


def _converted(operand: Any, device: Device, partner: DType | None) -> Tensor:
    if partner is not None and issubclass(type(operand), SCALARS):  # and no proxy for one
        if partner.kind != "f" and isinstance(operand, float | np.floating):
            partner = default_float.dtype  # which the cache must see
        return _constant(operand, math.copysign(1, operand), partner, device)
    if operand is None:
        raise TypeError(
            "expected a tensor, not None. Does a `forward` or another function lack its `return`, "
            "or is this the .grad of a tensor that has none?"
        )
    if isinstance(operand, Proxy):
        return _from_proxy(operand, device, partner)
    parts = [] if hasattr(operand, "__array__") else trees.leaves(operand)
    if any(isinstance(x, Tensor) and has_gradient_to_lose(x) for x in parts):
        raise TypeError("a list of tensors would lose their gradients; join them with stack")
    values = as_host_array(operand)
    dtype = values.dtype
    if dtype == float64 and not hasattr(operand, "dtype"):  # Python's floats
        dtype = default_float.dtype if partner is None else floating(partner)
    return Tensor(values, device=device, dtype=dtype, requires_grad=False).detach()


def _from_proxy(proxy: Proxy, device: Device, partner: DType | None) -> Tensor:
    """What its array or scalar would give, but in the graph."""
    x = proxy.tensor
    dtype = x.dtype
    if partner is not None and isinstance(proxy, SCALARS) and "f" in (partner.kind, dtype.kind):
        dtype = floating(partner)
    moved = x.to(x.device if partner is None else device, dtype)
    return x.clone() if moved is x else moved


@functools.lru_cache(maxsize=1024, typed=True)
def _constant(number: Any, sign: float, partner: DType, device: Device) -> Tensor:
    """Made once, as if before the program began. `sign` tells the cache 0.0 from -0.0."""
    number = number.item() if isinstance(number, np.generic) else number
    array = device.full((), number, promote_scalar(partner, number))
    constant = wrap(device.storage.broadcast(array, ()), device)
    constant.sequence_number = 0
    return constant


def copy_of(data: Any, device: DeviceLike = None, dtype: DTypeLike | None = None) -> Tensor:
    """A new leaf with the values of a tensor, an array, a list or a number."""
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(data, Proxy) and has_gradient_to_lose(data := data.tensor):
        raise RuntimeError(
            "a new leaf made from this array would drop its gradient. Use the array as it is, "
            "since ops and layers take it, or for the values alone pass array.detach()"
        )
    if isinstance(data, Tensor):
        target = devices.device(device or data.device)
        return Copy(data.device, target, data._array.dtype if wanted is None else wanted)(data)
    if wanted is not None and (not isinstance(data, np.ndarray) or data.dtype == np.float16):
        data = np.asarray(data, wanted)
    values = as_host_array(data)
    return Upload(values, values.dtype if wanted is None else wanted, devices.device(device))()


def tensor(
    data: Any,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create a leaf tensor from a copy of `data`, by PyTorch's convention.

    An array keeps its dtype, and Python floats become float32. With `requires_grad=True`, each
    `backward()` adds to the tensor's `.grad`.

    >>> tensor([1.0, 2.0]).dtype
    dtype('float32')
    """
    if dtype is None and not hasattr(data, "dtype"):
        first = data
        while isinstance(first, list | tuple) and first:
            first = first[0]
        data = np.asarray(data)
        if data.dtype == float64 and getattr(first, "dtype", float32) != float64:
            dtype = default_float.dtype
    return copy_of(data, device, dtype).requires_grad_(requires_grad)


def shared_with(x: Tensor, device: Device) -> Tensor:
    """A leaf on `device` with the memory of `x`, or with a copy if the device cannot reach it."""
    return Detach(device)(x) if device.storage is x.device.storage else copy_of(x, device)


def replace_values(x: Tensor, new: Tensor) -> None:
    """Give `x` the memory and the device of `new`. Old views of `x` keep the old values."""
    for listener in mode.listeners:
        listener.touching(x, "_array")
    x._array, x.device = new._array, new.device
    if x._proxy is not None:
        x._proxy._array, x._proxy.device = new._array, new.device
    inplace.note_write(x._array, x.device)


def assign_data(x: Tensor, value: Operand) -> None:
    given = as_tensor(value, beside=x)
    inplace.check_current("data", [x])  # new memory would hide that its graph is out of date
    # `x.data -= y` has done its work in place, and now assigns x's own memory back.
    if inplace.place(given) != inplace.place(x):
        replace_values(x, copy_of(given, x.device))


def assign_grad(x: Tensor, value: Operand | None) -> None:
    if value is None:
        return grad_state.store(x, None)
    if isinstance(value, Tensor) and value is grad_state.read(x).grad:  # after `x.grad *= 2`
        return None
    grad = copy_of(as_tensor(value, beside=x), x.device, x.dtype if x.dtype.kind == "f" else None)
    if grad.shape != x.shape:
        raise ValueError(f"grad: a tensor of shape {x.shape} was given {grad.shape}")
    if grad_state.is_leftover_reused(x) and (grad != 0).any():
        raise RuntimeError(
            f"grad: the last backward() did not reach a parameter of shape {x.shape}, so the .grad "
            "that was read is one that an earlier step consumed. Call zero_grad() after each step"
        )
    grad_state.store(x, grad)


def zero_grad(x: Tensor, set_to_none: bool) -> None:
    if set_to_none or grad_state.read(x) is grad_state.EMPTY:
        grad_state.write(x, grad_state.EMPTY)
    else:
        grad_state.store(x, zero_gradient(x))
    x._zeroed = True
