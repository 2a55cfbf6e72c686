"""Runs a fixed sequence of kernels as one planned program, once it is hot."""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, TypeVar

from needle.autograd import KernelOp
from needle.autograd.tuples import as_tuple
from needle.backend import Array, Arrays, Device
from needle.backend.protocol import Kernel
from needle.fusion.compiler import Compiled
from needle.fusion.ir import Trace

# It calls kernels, and which ones depends on nothing but its arrays' layouts.
Routine = Callable[[Device, Arrays], Sequence[Array | None]]
Op = TypeVar("Op", bound=KernelOp)

MAX_PLANS = 1024
# Planning takes about as long as this many small calls. A large call counts for several.
CALLS_BEFORE_PLANNING, ELEMENTS_PER_CALL = 32, 16384


class _DryRun(Trace):
    """Records the kernel calls, and runs none but `empty`."""

    def wrap_kernel(self, device: Device, name: str, kernel: Kernel) -> Kernel:
        def allocate(*args: Any) -> Array:
            self.add_buffer(array := kernel(*args))
            return array

        return allocate if name == "empty" else lambda *args: self.add_call(name, args)


class Plan:
    """For one routine, on arrays of one layout."""

    calls = 0
    compiled: Compiled | None = None

    def compile(self, routine: Routine, device: Device, arrays: Arrays) -> Compiled:
        trace = _DryRun(device)
        aliases = [device.storage.view(a, a.shape, a.strides) for a in arrays]  # two may be one
        inputs = [trace.add_buffer(alias) for alias in aliases]
        results = routine(device.tapped(functools.partial(trace.wrap_kernel, device)), aliases)
        refs = [None if a is None else trace.ref(a) for a in results]
        compiled = Compiled(trace, inputs, filter(None, refs))
        self.results, self.compiled = list(map(compiled.getter, refs)), compiled
        return compiled

    def run(self, routine: Routine, device: Device, arrays: Arrays) -> Sequence[Array | None]:
        if (compiled := self.compiled) is None:
            self.calls += 1 + sum(a.size for a in arrays) // (len(arrays) * ELEMENTS_PER_CALL)
            if self.calls <= CALLS_BEFORE_PLANNING:
                return routine(device, arrays)
            compiled = self.compile(routine, device, arrays)
        buffers = (*compiled.fixed, *arrays, *starmap(device.empty, compiled.allocations))
        if not compiled.program(buffers, None):  # an array that it writes overlaps another
            return routine(device, arrays)
        return [get(buffers) for get in self.results]


@functools.lru_cache(maxsize=MAX_PLANS)
def _plan(*key: Any) -> Plan:
    return Plan()


def run(routine: Routine, device: Device, arrays: Arrays, *settings: Any) -> Sequence[Array | None]:
    """routine(device, arrays), where the settings tell this routine from all others.

    A device that a listener has tapped makes no plans, so the listener sees each kernel.
    """
    if device.plan is None:
        return routine(device, arrays)
    return _plan(device, *settings, device.layouts(*arrays)).run(routine, device, arrays)


def planned(compute_on: Callable[[Op, Device, Arrays], Any]) -> Callable[..., Any]:
    """For an op of several kernels, whose settings can be hashed."""

    def by_plan(op: Op, device: Device, arrays: Arrays) -> Any:
        def routine(device: Device, arrays: Arrays) -> Arrays:
            return as_tuple(compute_on(op, device, arrays))

        results = run(routine, device, arrays, type(op), *vars(op).values())
        return results[0] if len(results) == 1 else tuple(results)

    return by_plan
