"""Turns the arrays, lists and numbers that an op is given into tensors."""

import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from needle.autograd.leaks import has_gradient_to_lose
from needle.autograd.tensor import Tensor, wrap
from needle.backend import Device, DType, devices
from needle.backend.dtypes import (
    SCALARS,
    as_host_array,
    float32,
    float64,
    floating,
    promote,
    promote_scalar,
)
from needle.utils import trees

Operand: TypeAlias = Tensor | ArrayLike


class Proxy:
    """Stands for a numpy array or scalar, whose values are in a tensor: see ops/array_proxy.py."""

    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        vars(self)["tensor"] = tensor


def unwrapped(tree: Any) -> Any:
    """`tree` with each proxy's tensor in its place. If it has none, it is returned as it is."""
    if isinstance(tree, Proxy):
        return tree.tensor
    if not any(isinstance(x, Proxy) for x in trees.leaves(tree)):
        return tree
    return trees.map_leaves(unwrapped, tree)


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
    if isinstance(operand, Proxy):
        return _from_proxy(operand, device, partner)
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


def _from_proxy(proxy: Proxy, device: Device, partner: DType | None) -> Tensor:
    """What its array or scalar would give, but in the graph."""
    x = proxy.tensor
    dtype = x.dtype
    if partner is not None and isinstance(proxy, SCALARS) and "f" in (partner.kind, dtype.kind):
        dtype = floating(partner)
    moved = x.to(x.device if partner is None else device, dtype)
    return x.clone() if moved is x else moved


@functools.lru_cache(maxsize=1024, typed=True)
def _constant(number: float, sign: float, partner: DType, device: Device) -> Tensor:
    """Made once, as if before the program began. `sign` tells the cache 0.0 from -0.0."""
    array = device.full((), number, promote_scalar(partner, number))
    constant = wrap(device.storage.broadcast(array, ()), device)
    constant.sequence_number = 0
    return constant
