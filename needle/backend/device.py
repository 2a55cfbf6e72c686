"""Device: the interface to a backend."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from needle.backend import host
from needle.backend.dtypes import as_host_array, result_dtype
from needle.backend.protocol import (
    KERNELS,
    Array,
    DType,
    HostArray,
    Kernel,
    Kernels,
    Shape,
    Storage,
)
from needle.backend.shapes import broadcast_shapes, inverse
from needle.backend.steps import Planner


class Pure(partial[Any]):
    """A function for `call` that has no side effects, so that it is safe to run it again."""


class Device:
    """Where tensors are stored and computed: one backend's kernels and memory.

    Get one from `cpu()`, `cpu_numpy()`, `cuda()` or `device(name)`. Apart from `enabled`, its
    methods are for the authors of ops and backends, and work on arrays rather than tensors.
    """

    def __init__(
        self, name: str, kernels: Kernels, storage: Storage, plan: Planner | None = None
    ) -> None:
        self.name, self.type = name, name.partition(":")[0]
        self.storage = storage
        self.plan = plan  # None if it can only run one kernel at a time
        self.on_host = storage is host
        self.empty = kernels.empty
        self.map = kernels.map
        self.reduce = kernels.reduce
        self.matmul = kernels.matmul
        self.gather = kernels.gather
        self.scatter = kernels.scatter
        self.softmax_loss = kernels.softmax_loss
        self.random = kernels.random

    def enabled(self) -> bool:
        """Whether tensors can be made on this device."""
        return True

    def __repr__(self) -> str:
        return self.name

    def tapped(self, wrap: Callable[[str, Kernel], Kernel]) -> Device:
        """Return a copy of this device with `wrap(name, kernel)` for each kernel and for `call`."""
        wrapped = Device(self.name, self, self.storage)
        for name in (*KERNELS, "call"):
            setattr(wrapped, name, wrap(name, getattr(self, name)))
        return wrapped

    def call(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Run a Python function as a kernel. It maps numpy arrays to an array or a tuple."""
        result = function(*map(self.download, arrays))
        return tuple(map(self._store, result)) if isinstance(result, tuple) else self._store(result)

    def _store(self, result: Any) -> Array:
        values = as_host_array(result)
        out = self.empty(values.shape, values.dtype)
        self.storage.upload(out, values)
        return out

    def storage_of(self, a: Array | HostArray) -> Storage:
        return host if isinstance(a, np.ndarray) else self.storage

    def download(self, a: Array | HostArray) -> HostArray:
        return self.storage_of(a).download(a)

    def upload(self, values: HostArray, dtype: DType) -> Array:
        """A copy of a numpy array, on this device."""
        if self.on_host:
            return self.copy(values, dtype)
        return self.call(Pure(_converted, dtype), values)

    def owner(self, a: Array) -> Array:
        """The base array that owns the memory of `a`, which is the same for all its views."""
        while (parent := self.storage.parent(a)) is not None:
            a = parent
        return a

    def layouts(self, *arrays: Array) -> Hashable:
        """A key that is equal only for arrays of the same shapes, strides and dtypes."""
        return tuple((a.shape, a.strides, a.dtype) for a in arrays)

    def empty_like(self, a: Array, dtype: DType, shape: Shape | None = None) -> Array:
        """Allocate an array like `a`. Images keep their memory order, such as channels last."""
        shape = a.shape if shape is None else shape
        if a.ndim < 4 or a.ndim != len(shape) or a.flags.c_contiguous or 0 in a.strides:
            return self.empty(shape, dtype)
        order = sorted(range(a.ndim), key=lambda axis: -abs(a.strides[axis]))
        return self.empty(tuple([shape[i] for i in order]), dtype).transpose(inverse(order))

    def apply(self, op: str, *operands: Array | float) -> Array:
        """Apply the elementwise kernel named `op`, with broadcasting and type promotion."""
        return self.apply_as(result_dtype(op, operands), op, *operands)

    def apply_as(self, dtype: DType, op: str, *operands: Array | float) -> Array:
        arrays = [x for x in operands if not isinstance(x, (int, float))]
        shape = broadcast_shapes(op, *[x.shape for x in arrays])
        model = next((x for x in arrays if x.shape == shape), None)
        out = self.empty(shape, dtype) if model is None else self.empty_like(model, dtype)
        self.map(op, out, *operands)
        return out

    def full(self, shape: Shape, value: Array | float, dtype: DType) -> Array:
        out = self.empty(shape, dtype)
        self.map("copy", out, value)
        return out

    def copy(self, a: Array, dtype: DType | None = None) -> Array:
        out = self.empty(a.shape, a.dtype if dtype is None else dtype)
        self.map("copy", out, a)
        return out

    def cast(self, a: Array, dtype: DType) -> Array:
        return a if a.dtype == dtype else self.copy(a, dtype)

    def reshape(self, a: Array, shape: Shape) -> Array:
        """A view if there is one. The array would otherwise copy itself, without a kernel."""
        if a.flags.c_contiguous:
            return a.reshape(shape)
        try:
            return a.reshape(shape, copy=False)
        except ValueError:
            return self.copy(a).reshape(shape)


def _converted(dtype: DType, values: HostArray) -> HostArray:
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False)
