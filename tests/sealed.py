"""A device whose memory the host cannot read, as a GPU's: only the device may touch it.

Its arrays describe and view themselves, and do nothing else. Its kernels take no numpy array.
"""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from needle.backend import Device, host, reference
from needle.backend.protocol import KERNELS
from needle.backend.steps import Call, Callback, Loop, Product, Ref, Tile, ref_to
from needle.tracing.guards import trust

trust.ORIGINS[Path(__file__)] = trust.Origin.CORE  # like a real backend, it is not traced


class Sealed:
    def __init__(self, values, parent=None):
        assert type(values) is np.ndarray, "a view must be an array, and never a number"
        self.__values, self.__parent = values, parent
        self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype
        self.ndim, self.size = values.ndim, values.size
        self.flags = SimpleNamespace(c_contiguous=values.flags.c_contiguous)

    def __array__(self, *args, **kwargs):
        raise TypeError("the host cannot read this device's memory")

    def __bool__(self):
        return self.__array__()

    def __len__(self):
        return len(self.__values)

    def __getitem__(self, key):
        for part in key if isinstance(key, tuple) else (key,):
            assert part is None or part is ... or isinstance(part, int | slice), "that would copy"
        return Sealed(self.__values[key], self)

    def view(self):
        return Sealed(self.__values.view(), self)

    def reshape(self, *shape, copy=False):
        return Sealed(self.__values.reshape(*shape, copy=False), self)

    def transpose(self, *axes):
        return Sealed(self.__values.transpose(*axes), self)

    def swapaxes(self, i, j):
        return Sealed(self.__values.swapaxes(i, j), self)


def inside(a):
    if type(a) is not Sealed:
        raise TypeError(f"the device was handed a {type(a).__name__} from the host")
    return a._Sealed__values


def sealed_kernel(kernel):
    def run(*args):
        kernel(*(x if isinstance(x, str | int | float) else inside(x) for x in args))

    return run


def upload(out, values):
    assert type(values) is np.ndarray and out.flags.c_contiguous
    assert (values.shape, values.dtype) == (out.shape, out.dtype)
    host.upload(inside(out), values)


kernels = SimpleNamespace(**{name: sealed_kernel(getattr(reference, name)) for name in KERNELS})
kernels.empty = lambda shape, dtype: Sealed(np.empty(shape, dtype))

storage = SimpleNamespace(
    upload=upload,
    download=lambda a: host.download(inside(a).copy()),
    broadcast=lambda a, shape: Sealed(host.broadcast(inside(a), shape), a),
    view=lambda a, *layout: Sealed(host.view(inside(a), *layout), a),
    parent=lambda a: a._Sealed__parent,
    address=lambda a: host.address(inside(a)),
    may_overlap=lambda a, b: host.may_overlap(inside(a), inside(b)),
    is_writable=lambda a: host.is_writable(inside(a)),
)


def run_step(step, arrays):
    tiles = {}

    def operand(x):
        if isinstance(x, Tile):
            return tiles.setdefault(x, kernels.empty(x.shape, x.dtype))
        if not isinstance(x, Ref):
            return x
        root = arrays[x.buffer]
        if x.buffer == len(arrays) - 1:  # the arena, which holds every dtype
            return Sealed(np.ndarray(x.shape, x.dtype, inside(root), x.offset, x.strides))
        return DEVICE.storage_of(root).view(root, x.shape, x.strides, x.offset)

    if isinstance(step, Callback):
        step.function(*map(operand, (*step.outputs, *step.inputs)))
        return
    if isinstance(step, Loop):
        parts = [operand(part.layout) for part in step.parts]
        for iteration in reversed(range(step.iterations)):  # any order will do
            own = kernels.empty((step.local_bytes // 8,), np.float64)
            for inner in step.steps:
                run_step(inner, (*(part[iteration] for part in parts), own))
        return
    if isinstance(step, Product):
        calls = step.epilogue
        product = tiles[Tile(0, step.out.shape, step.out.dtype)] = operand(step.out)
        kernels.matmul(product, operand(step.a), operand(step.b))
        if step.sgd_update:
            weights, lr = step.sgd_update
            calls = [Call("map", ("descend", weights, weights, step.out, lr))]
    else:
        calls = [step] if isinstance(step, Call) else step.maps
    for call in calls:
        getattr(kernels, call.kernel)(*map(operand, call.args))


def plan(buffers, steps):
    def program(arrays, seconds):
        given = list(zip(arrays, buffers, strict=False))
        if any(ref_to(a, buffer.layout.buffer) != buffer.layout for a, buffer in given):
            return False
        ours = [(a, buffer.written) for a, buffer in given if type(a) is Sealed]
        for (a, a_written), (b, b_written) in itertools.combinations(ours, 2):
            if (a_written or b_written) and storage.may_overlap(a, b):
                return False
        arena = kernels.empty(buffers[-1].layout.shape, buffers[-1].layout.dtype)
        for step in steps:
            run_step(step, (*arrays, arena))
        if seconds is not None:
            seconds += [0.0] * len(steps)
        return True

    return program


DEVICE = Device("sealed", kernels, storage, plan)
