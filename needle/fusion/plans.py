"""Runs a fixed sequence of kernels as one planned program, once it is hot."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from needle.autograd import KernelOp
from needle.autograd.precision import precision
from needle.autograd.tuples import as_tuple
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import default_float
from needle.backend.protocol import Kernel
from needle.fusion.compiler import Compiled
from needle.fusion.ir import Trace

# It calls kernels, and which ones depends on nothing but its arrays' layouts.
# It returns an array, or a tuple of arrays and Nones.
Routine = Callable[[Device, Arrays], Any]
Op = TypeVar("Op", bound=KernelOp)

MAX_PLANS = 1024
# Planning takes about as long as this many small calls. A large call counts for several.
CALLS_BEFORE_PLANNING, ELEMENTS_PER_CALL = 32, 16384


class _DryRun(Trace):
    """Records the kernel calls, and only allocates their arrays and uploads their constants."""

    def wrap_kernel(self, device: Device, name: str, kernel: Kernel) -> Kernel:
        def allocate(*args: Any) -> Array:
            self.add_buffer(array := kernel(*args))
            return array

        def upload_constant(function: Kernel, values: Array) -> Array:
            assert self.find(values, device.storage_of(values))[1] is None, "a plan runs no Python"
            return kernel(function, values)

        run_now: dict[str, Kernel] = {"empty": allocate, "call": upload_constant}
        return run_now.get(name, lambda *args: self.add_call(name, args))


def _all_of(getters: list[Callable[[Arrays], Any]]) -> Callable[[Arrays], Any]:
    return lambda buffers: tuple([get(buffers) for get in getters])


class Plan:
    """For one routine, on arrays of one layout."""

    calls = 0
    compiled: Compiled | None = None

    def compile(self, routine: Routine, device: Device, arrays: Arrays) -> Compiled:
        trace = _DryRun(device)
        aliases = [device.storage.view(a, a.shape, a.strides) for a in arrays]  # two may be one
        inputs = [trace.add_buffer(alias) for alias in aliases]
        results = routine(device.tapped(functools.partial(trace.wrap_kernel, device)), aliases)
        refs = [None if a is None else trace.ref(a) for a in as_tuple(results)]
        compiled = Compiled(trace, inputs, filter(None, refs))
        getters = list(map(compiled.getter, refs))
        self.result = _all_of(getters) if isinstance(results, tuple | list) else getters[0]
        self.compiled = compiled
        return compiled

    def run(self, routine: Routine, device: Device, arrays: Arrays) -> Any:
        if (compiled := self.compiled) is None:
            self.calls += 1 + sum(a.size for a in arrays) // (len(arrays) * ELEMENTS_PER_CALL)
            if self.calls <= CALLS_BEFORE_PLANNING:
                return routine(device, arrays)
            compiled = self.compile(routine, device, arrays)
        buffers = compiled.program((*compiled.fixed, *arrays), None)
        if buffers is None:  # an array that it writes overlaps another
            return routine(device, arrays)
        return self.result(buffers)


@functools.lru_cache(maxsize=MAX_PLANS, typed=True)  # a setting of 1 is not one of 1.0
def _plan(*key: Any) -> Plan:
    return Plan()


def run(routine: Routine, device: Device, arrays: Arrays, *settings: Any) -> Any:
    """routine(device, arrays), where the settings tell this routine from all others.

    A device that a listener has tapped makes no plans, so the listener sees each kernel.
    """
    if device.plan is None:
        return routine(device, arrays)
    layouts = device.layouts(*arrays)
    plan = _plan(device, precision.bfloat16, default_float.dtype, *settings, layouts)
    return plan.run(routine, device, arrays)


def planned(compute_on: Callable[[Op, Device, Arrays], Any]) -> Callable[..., Any]:
    """For an op of several kernels, whose settings can be hashed."""

    def by_plan(op: Op, device: Device, arrays: Arrays) -> Any:
        if device.plan is None:
            return compute_on(op, device, arrays)
        kind: type = type(op)
        settings, layouts = vars(op).values(), device.layouts(*arrays)
        plan = _plan(device, precision.bfloat16, default_float.dtype, kind, *settings, layouts)
        return plan.run(MethodType(compute_on, op), device, arrays)

    return by_plan
