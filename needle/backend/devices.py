"""The devices, by name."""

import copyreg
import os
import warnings
from typing import TypeAlias

from needle.backend import host, reference
from needle.backend.device import Device
from needle.backend_cpu import extension, native
from needle.utils.installation import in_one_line

DeviceLike: TypeAlias = Device | str | None

_NUMPY = Device("cpu_numpy", reference, host)
_CPU = Device("cpu", native, host, native.plan) if native else _NUMPY
DEVICES = {"cpu": _CPU, "cpu_numpy": _NUMPY}
if native:
    _CPU.apply = native.with_fast_path(_CPU.apply)  # type: ignore[method-assign]
    _CPU.layouts = native.layouts  # type: ignore[method-assign]


def device(name: DeviceLike = None) -> Device:
    """Return the device of this name, "cpu" or "cpu_numpy", or else the default one."""
    if name is None:
        return _DEFAULT
    if str(name) in DEVICES:
        return DEVICES[str(name)]
    if str(name).partition(":")[0] == "cuda":
        raise RuntimeError(f"cannot use the device {name}: needle has no GPU backend; use 'cpu'")
    raise ValueError(f"unknown device {name!r}: choose from {', '.join(DEVICES)}")


def is_name(text: str) -> bool:
    return text in DEVICES or text.startswith(("cpu", "cuda"))


copyreg.pickle(Device, lambda original: (device, (original.name,)))


def cpu() -> Device:
    """The C++ backend, or the numpy one if that is not built."""
    return DEVICES["cpu"]


def cpu_numpy() -> Device:
    """The numpy backend: slower, and short enough to check by eye."""
    return DEVICES["cpu_numpy"]


class _Absent(Device):
    def __init__(self, name: str) -> None:
        self.name = self.type = name

    def enabled(self) -> bool:
        return False


class _Cuda:
    """`cuda()` is a device that is not enabled, and `cuda.is_available()` is False."""

    def __call__(self) -> Device:
        return _Absent("cuda")

    def is_available(self) -> bool:
        return self().enabled()


cuda = _Cuda()

_name = os.environ.get("NEEDLE_BACKEND") or "cpu"
if _name not in DEVICES:
    raise in_one_line(ValueError(f"NEEDLE_BACKEND is {_name!r}: choose from {', '.join(DEVICES)}"))
_DEFAULT = DEVICES[_name]

if not native and _name == "cpu":
    if os.environ.get("NEEDLE_BACKEND"):
        problem = "NEEDLE_BACKEND is 'cpu', but the C++ backend is not built"
        raise in_one_line(ImportError(f"{problem}. {extension.how_to_build()}"))
    warnings.warn(
        "needle is running on its slower numpy backend (NEEDLE_BACKEND=cpu_numpy hides this), "
        f"since the C++ one is not built for this Python. {extension.how_to_build()}",
        stacklevel=1,
    )
