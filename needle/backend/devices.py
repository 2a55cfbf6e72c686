"""The devices, by name."""

import copyreg
import os
import re
import threading
import warnings
from typing import TypeAlias

from needle.backend import host, reference, self_check
from needle.backend.device import Device
from needle.backend_cpu import extension, native
from needle.utils.installation import in_one_line, require

DeviceLike: TypeAlias = Device | str | None

_NUMPY = Device("cpu_numpy", reference, host)
_CPU = Device("cpu", native, host, native.plan) if native else _NUMPY
DEVICES = {"cpu": _CPU, "cpu_numpy": _NUMPY}  # and each GPU that has passed its self-check
_CHOICES = "cpu, cpu_numpy, cuda, cuda:N"
if native:
    _CPU.apply = native.with_fast_path(_CPU.apply, False)  # type: ignore[method-assign]
    _CPU.apply_as = native.with_fast_path(_CPU.apply_as, True)  # type: ignore[method-assign]
    _CPU.layouts = native.layouts  # type: ignore[method-assign]
    host.address = native.address


def device(name: DeviceLike = None) -> Device:
    """Return the device named "cpu", "cpu_numpy", "cuda" or "cuda:N", or the default device."""
    if name is None:
        return _DEFAULT
    if found := DEVICES.get(name.name if isinstance(name, Device) else str(name)):
        return found
    if gpu := re.fullmatch(r"cuda(?::(\d+))?", str(name)):
        return DEVICES.setdefault(str(name), cuda(int(gpu[1] or 0)).open())
    raise ValueError(f"unknown device {name!r}: choose from {_CHOICES}")


def is_name(text: str) -> bool:
    return text in DEVICES or text.startswith(("cpu", "cuda"))


def cpu() -> Device:
    """Return the device of the C++ backend, or of the numpy backend if the C++ is not built."""
    return DEVICES["cpu"]


def cpu_numpy() -> Device:
    """Return the device of the numpy backend, a slower but short reference implementation."""
    return DEVICES["cpu_numpy"]


class _Gpu(Device):
    """Any program can name a GPU. It has no kernels until `device` opens it, on its first use."""

    def __init__(self, index: int) -> None:
        self.name, self.type, self.index = f"cuda:{index}", "cuda", index
        self._opening = threading.Lock()
        self._mismatch: str | None = None

    def enabled(self) -> bool:
        """False, so that a program which looks for a GPU is not moved onto an untried backend."""
        return False

    def open(self) -> Device:
        with self._opening:
            if self.name not in DEVICES and self._mismatch is None:
                require("cupy", "cuda")
                from needle.backend.cuda import Backend

                backend = Backend(self.index)
                super().__init__(self.name, backend, backend)
                self._mismatch = self_check.first_mismatch(self, _NUMPY)
            if self._mismatch is not None:
                raise RuntimeError(
                    f"cannot use {self}: it failed its self-check, since {self._mismatch}. "
                    "Use 'cpu', and report this with the output of cupy.show_config()"
                )
            return DEVICES.setdefault(self.name, self)


_GPUS: dict[int, _Gpu] = {}


class _Cuda:
    """The device of an NVIDIA GPU: `cuda()` is the first, and `cuda(1)` the second."""

    def __call__(self, index: int = 0) -> _Gpu:
        return _GPUS.setdefault(index, _Gpu(index))

    def is_available(self) -> bool:
        """Always False, even with a GPU: this backend is untested, and runs only on request."""
        return self().enabled()


cuda = _Cuda()

copyreg.pickle(Device, lambda original: (device, (original.name,)))
copyreg.pickle(_Gpu, lambda original: (cuda, (original.index,)))

_name = os.environ.get("NEEDLE_BACKEND") or "cpu"
try:
    _DEFAULT: Device = device(_name)
except (ImportError, RuntimeError, ValueError) as error:
    raise in_one_line(type(error)(f"NEEDLE_BACKEND is {_name!r}: {error}")) from None

if not native and _name == "cpu":
    if os.environ.get("NEEDLE_BACKEND"):
        problem = "NEEDLE_BACKEND is 'cpu', but the C++ backend is not built"
        raise in_one_line(ImportError(f"{problem}. {extension.how_to_build()}"))
    warnings.warn(
        "needle is running on its slower numpy backend (NEEDLE_BACKEND=cpu_numpy hides this), "
        f"since the C++ one is not built for this Python. {extension.how_to_build()}",
        stacklevel=1,
    )
