"""Turns the arrays, lists and numbers that an op is given into tensors."""

import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from needle.autograd.leaks import has_gradient_to_lose
from needle.autograd.tensor import Tensor, wrap
from needle.backend import Device, DType, devices
from needle.backend.dtypes import SCALARS, as_host_array, float32, float64, promote, promote_scalar
from needle.utils import trees

Operand: TypeAlias = Tensor | ArrayLike


def as_tensor(operand: Operand, beside: Tensor | None = None) -> Tensor:
    """A tensor stays as it is. Anything else is copied, to suit the tensor that it is beside."""
    if isinstance(operand, Tensor):
        return operand
    if beside is None:
        return _converted(operand, devices.device(), None)
    return _converted(operand, beside.device, beside.dtype)


def as_tensors(*operands: Operand) -> list[Tensor]:
    """Copy arrays to the tensors' device. Numbers and lists also take the tensors' precision."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if len(tensors) == len(operands):
        return tensors
    dtype = None
    for x in operands:
        if isinstance(x, (Tensor, np.ndarray)):
            dtype = x.dtype if dtype is None else promote(dtype, x.dtype)
    device = tensors[0].device if tensors else devices.device()
    return [x if isinstance(x, Tensor) else _converted(x, device, dtype) for x in operands]


def _converted(operand: Any, device: Device, partner: DType | None) -> Tensor:
    if operand is None:
        raise TypeError(
            "expected a tensor, not None. Does a `forward` or another function lack its `return`, "
            "or is this the .grad of a tensor that has none?"
        )
    if partner is not None and isinstance(operand, SCALARS):
        number = operand.item() if isinstance(operand, np.generic) else operand
        return _constant(number, math.copysign(1, number), partner, device)
    parts = [] if hasattr(operand, "__array__") else trees.leaves(operand)
    if any(isinstance(x, Tensor) and has_gradient_to_lose(x) for x in parts):
        raise TypeError("a list of tensors would lose their gradients; join them with stack")
    values = as_host_array(operand)
    has_python_floats = values.dtype == float64 and not hasattr(operand, "dtype")
    dtype = float32 if has_python_floats and partner is not float64 else values.dtype
    return Tensor(values, device=device, dtype=dtype, requires_grad=False).detach()


@functools.lru_cache(maxsize=1024, typed=True)
def _constant(number: float, sign: float, partner: DType, device: Device) -> Tensor:
    """Made once, as if before the program began. `sign` tells the cache 0.0 from -0.0."""
    array = device.full((), number, promote_scalar(partner, number))
    constant = wrap(device.storage.broadcast(array, ()), device)
    constant.born = 0
    return constant
