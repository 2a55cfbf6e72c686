"""The storage of both CPU backends: numpy arrays, in the host's memory."""

import numpy as np

from needle.backend.protocol import Array, HostArray, Shape
from needle.backend.shapes import broadcast_strides, repeats


def upload(out: Array, values: HostArray) -> None:
    out[...] = values


def download(a: Array) -> HostArray:
    values = a.view()
    values.setflags(write=False)
    return values


def broadcast(a: Array, shape: Shape) -> Array:
    if not a.flags.c_contiguous or a.size == 0:
        return np.broadcast_to(a, shape)
    # np.broadcast_to would cost as much as two small ops.
    result: Array = np.ndarray(shape, a.dtype, a, 0, broadcast_strides(a.shape, a.strides, shape))
    result.setflags(write=False)
    return result


class _Window:
    """Shows numpy a part of `base`. numpy links a view to the last array before such an object."""

    def __init__(self, base: Array, shape: Shape, strides: Shape, offset: int) -> None:
        interface = base.__array_interface__
        start, read_only = interface["data"]
        data = start + offset, read_only or repeats(shape, strides)
        self.base = base
        self.__array_interface__ = interface | {"data": data, "shape": shape, "strides": strides}


def view(a: Array, shape: Shape, strides: Shape, offset: int = 0) -> Array:
    return np.asarray(_Window(a, shape, strides, offset))


def parent(a: Array) -> Array | None:
    if (base := a.base) is None:
        return None
    if not isinstance(base, np.ndarray):
        base = getattr(base, "base", None)  # a _Window, or the like from numpy's as_strided
    return base if isinstance(base, np.ndarray) and base.dtype == a.dtype else None


def address(a: Array) -> int:
    return a.ctypes.data


may_overlap = np.may_share_memory


def is_writable(a: Array) -> bool:
    return a.flags.writeable
