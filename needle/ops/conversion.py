"""Copies: as they are, in another dtype, or on another device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Tensor
from needle.autograd.primitives import Convert, Copy
from needle.backend import Device, DType, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import as_dtype


def clone(a: Tensor) -> Tensor:
    return Convert(a.device, a.device, a.dtype)(a)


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


def to(a: Tensor, targets: Sequence[Any], device: DeviceLike, dtype: DTypeLike | None) -> Tensor:
    device, dtype = destination(targets, device, dtype)
    device, dtype = device or a.device, a.dtype if dtype is None else dtype
    if device is a.device and dtype == a.dtype:
        return a
    has_slope = dtype.kind == "f" or dtype == a.dtype  # rounding to integers has none
    return (Convert if has_slope else Copy)(a.device, device, dtype)(a)
