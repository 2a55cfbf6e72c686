"""The CUDA backend, with a `plan` that runs jit's steps one kernel at a time.

It runs over tests/stand_in/cupy.py, whose memory the host cannot read, or with CUPY=real on a GPU.
"""

import itertools
import os
import sys
from pathlib import Path

import numpy as np

from needle.backend import Device
from needle.backend.steps import Call, Callback, Loop, Product, Ref, Tile, ref_to
from needle.backend_cpu import native
from needle.tracing.guards import trust

STAND_IN = Path(__file__).with_name("stand_in")
IS_REAL = os.environ.get("CUPY") == "real"
if not IS_REAL:
    sys.path.insert(0, str(STAND_IN))

import cupy  # noqa: E402

from needle.backend.cuda import Backend  # noqa: E402

# Like any backend, they are not traced. CuPy finds its libraries with the package `cuda`.
_package = Path(cupy.__file__).parent
for path in Path(__file__), _package, *map(_package.with_name, ("cupyx", "cupy_backends", "cuda")):
    trust.ORIGINS[path] = trust.Origin.CORE

gpu = Backend(0)


def run_step(step, arrays):
    tiles = {}

    def operand(x):
        if isinstance(x, Tile):
            return tiles.setdefault(x, gpu.empty(x.shape, x.dtype))
        if not isinstance(x, Ref):
            return x
        root = arrays[x.buffer]
        if x.buffer == len(arrays) - 1:  # the arena, which holds every dtype
            return cupy.ndarray(x.shape, x.dtype, root.data + x.offset, x.strides)
        return DEVICE.storage_of(root).view(root, x.shape, x.strides, x.offset)

    if isinstance(step, Callback):
        step.function(*map(operand, (*step.outputs, *step.inputs)))
        return
    if isinstance(step, Loop):
        parts = [operand(part.layout) for part in step.parts]
        for iteration in reversed(range(step.iterations)):  # any order will do
            own = gpu.empty((step.local_bytes // 8,), np.float64)
            for inner in step.steps:
                run_step(inner, (*(part[iteration] for part in parts), own))
        return
    if isinstance(step, Product):
        calls = step.epilogue
        product = tiles[Tile(0, step.out.shape, step.out.dtype)] = operand(step.out)
        gpu.matmul(product, operand(step.a), operand(step.b), step.bfloat16)
        if step.sgd_update:
            weights, lr = step.sgd_update
            calls = [Call("map", ("descend", weights, weights, step.out, lr))]
    else:
        calls = [step] if isinstance(step, Call) else step.maps
    for call in calls:
        getattr(gpu, call.kernel)(*map(operand, call.args))


def plan(buffers, steps):
    def program(arrays, seconds):
        given = list(zip(arrays, buffers, strict=False))
        if any(ref_to(a, buffer.layout.buffer) != buffer.layout for a, buffer in given):
            return None
        ours = [(a, buffer.written) for a, buffer in given if isinstance(a, cupy.ndarray)]
        for (a, a_written), (b, b_written) in itertools.combinations(ours, 2):
            if (a_written or b_written) and gpu.may_overlap(a, b):
                return None
        made = [x.layout for x in buffers if x.is_allocated]
        arrays = *arrays, *(gpu.empty(x.shape, x.dtype) for x in made)
        for step in steps:
            run_step(step, arrays)
        if seconds is not None:
            seconds += [0.0] * len(steps)
        return arrays

    return program


DEVICE = Device("sealed", gpu, gpu, plan if native else None)
