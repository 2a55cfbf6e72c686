"""The settings of `torch`, which hold in all threads. needle's own names do not follow them."""

from dataclasses import dataclass
from typing import Any

from needle.backend import Device
from needle.backend.devices import device as needles_device
from needle.torch.absent import lacks
from needle.torch.devices import usable
from needle.torch.dtypes import dtype, float32, float64


@dataclass
class Defaults:
    dtype: dtype = float32  # of Python's floats, of layers, and of ops that make floats of integers
    device: Device | None = None
    is_deterministic: bool = False


defaults = Defaults()


def set_default_dtype(d: Any) -> None:
    if d not in (float32, float64):
        raise NotImplementedError(lacks(f"{d} as the default dtype"))
    defaults.dtype = float32 if d == float32 else float64


def get_default_dtype() -> dtype:
    return defaults.dtype


def set_default_device(device: Any) -> None:
    defaults.device = usable(device)


def get_default_device() -> Device:
    return defaults.device or needles_device()


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Changes no result: all of needle's algorithms are deterministic."""
    defaults.is_deterministic = mode


def are_deterministic_algorithms_enabled() -> bool:
    return defaults.is_deterministic
