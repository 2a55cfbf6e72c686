"""Devices: the one door to a backend's kernels."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from needle.arrays import broadcast_shapes, promote
from needle.backend import reference
from needle.backend.protocol import KERNELS, Array, Backend, DType, Shape
from needle.backend_cpu import native

Kernel = Callable[..., Any]


class Device(threading.local):
    """A backend's kernels, and a few ways to call them that allocate the result.

    Each thread sees its own attributes, so one thread can listen in without slowing the others.
    """

    def __init__(self, name: str, backend: Backend | None) -> None:
        self.name = self.type = name
        self._enabled = backend is not None
        if backend is not None:
            self.empty = backend.empty
            self.map = backend.map
            self.reduce = backend.reduce
            self.matmul = backend.matmul
            self.gather = backend.gather
            self.scatter = backend.scatter
            self.softmax_loss = backend.softmax_loss
            self.random = backend.random

    def enabled(self) -> bool:
        return self._enabled

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Kernel, tuple[str]]:
        return device, (self.name,)

    def call(self, function: Kernel, out: Array, *inputs: Array) -> None:
        """Run Python in a kernel's place, as function(out, *inputs). A replay runs it again."""
        function(out, *inputs)

    @contextmanager
    def tapped(self, wrap: Callable[[str, Kernel], Kernel]) -> Iterator[None]:
        """Replace each kernel by wrap(name, kernel) for a while, in this thread."""
        kernels = {name: getattr(self, name) for name in (*KERNELS, "call")}
        vars(self).update({name: wrap(name, kernel) for name, kernel in kernels.items()})
        try:
            yield
        finally:
            vars(self).update(kernels)

    def empty_like(self, a: Array, dtype: DType) -> Array:
        """Images keep their order in memory, so that channels stay last between convolutions."""
        if a.ndim < 4 or a.flags.c_contiguous or 0 in a.strides:
            return self.empty(a.shape, dtype)
        order = sorted(range(a.ndim), key=lambda axis: -abs(a.strides[axis]))
        return self.empty(tuple(a.shape[i] for i in order), dtype).transpose(np.argsort(order))

    def apply(self, op: str, a: Array, *others: Array, dtype: DType | None = None) -> Array:
        """Return op(a, *others), broadcast, in the promoted dtype unless one is given."""
        shape, promoted = a.shape, a.dtype
        for x in others:
            if x.shape != shape:
                shape = broadcast_shapes(op, shape, x.shape)
            if x.dtype is not promoted:
                promoted = promote(promoted, x.dtype)
        dtype = promoted if dtype is None else dtype
        if len(shape) < 4 or shape != a.shape:
            out = self.empty(shape, dtype)
        else:
            out = self.empty_like(a, dtype)
        self.map(op, out, a, *others)
        return out

    def full(self, shape: Shape, value: Array | float, dtype: DType) -> Array:
        out = self.empty(shape, dtype)
        self.map("copy", out, value)
        return out

    def copy(self, a: Array, dtype: DType | None = None) -> Array:
        return self.full(a.shape, a, a.dtype if dtype is None else dtype)

    def cast(self, a: Array, dtype: DType) -> Array:
        return a if a.dtype == dtype else self.copy(a, dtype)

    def reshape(self, a: Array, shape: Shape) -> Array:
        """A view if there is one. numpy would otherwise copy where no recording can see it."""
        try:
            return a.reshape(shape, copy=False)
        except ValueError:
            return self.copy(a).reshape(shape)


DEVICES = {
    "cpu": Device("cpu", native),
    "cpu_numpy": Device("cpu_numpy", reference),
}
_NO_GPU = Device("cuda", None)


def device(name: str | Device | None = None) -> Device:
    """Return the device of this name, "cpu" or "cpu_numpy", or else the default one."""
    if name is None:
        return _DEFAULT
    if str(name) in DEVICES:
        return DEVICES[str(name)]
    if str(name).partition(":")[0] == "cuda":
        raise RuntimeError(f"cannot use the device {name}: needle has no GPU backend; use 'cpu'")
    raise ValueError(f"unknown device {name!r}: choose from {', '.join(DEVICES)}")


def cpu() -> Device:
    """The C++ backend."""
    return DEVICES["cpu"]


def cpu_numpy() -> Device:
    """The numpy backend: slower, and short enough to check by eye."""
    return DEVICES["cpu_numpy"]


class _Cuda:
    """`cuda()` is a device that is not enabled, and `cuda.is_available()` is False."""

    def __call__(self) -> Device:
        return _NO_GPU

    def is_available(self) -> bool:
        return self().enabled()


cuda = _Cuda()

_name = os.environ.get("NEEDLE_BACKEND") or "cpu"
if _name not in DEVICES:
    raise ValueError(f"NEEDLE_BACKEND is {_name!r}: choose from {', '.join(DEVICES)}")
_DEFAULT = DEVICES[_name]
