"""Runs each of a device's kernels on small inputs, beside a device that is trusted."""

import itertools
from collections.abc import Iterator

import numpy as np

from needle.backend import reference
from needle.backend.device import Device
from needle.backend.dtypes import float32, float64, int64
from needle.backend.protocol import Array, DType, HostArray

Results = Iterator[tuple[str, Array]]  # what was computed, and its result

_TOLERANCE = 64  # units in the last place
_FLOATS = [0, 1, -1, 0.1, 0.5, 2, 2.5, -7, 100, np.inf, -np.inf, np.nan]
_INTEGERS = [0, 1, -1, 2, -7, 2**40 + 1]
_INTEGER_MAPS = "add", "multiply", "power", "remainder", "floor_divide", "less"


def first_mismatch(device: Device, trusted: Device) -> str | None:
    """Say what went wrong first, if anything did."""
    try:
        return _compare(device, trusted)
    except MemoryError:
        raise  # which may pass
    except Exception as error:  # such as a compiler or a library that is missing
        return f"it raised {type(error).__name__}: {error}"


def _compare(device: Device, trusted: Device) -> str | None:
    for (what, result), (_, correct) in zip(_results(device), _results(trusted), strict=True):
        ours, expected = device.download(result), trusted.download(correct)
        if ours.dtype.kind == "f":
            info = np.finfo(ours.dtype)
            relative, absolute = _TOLERANCE * info.eps, _TOLERANCE * info.smallest_subnormal
            agree = np.isclose(ours, expected, relative, absolute, equal_nan=True)
        else:
            agree = ours == expected
        if not agree.all():
            return f"{what} of {ours.dtype} gave {ours[~agree][0]} and not {expected[~agree][0]}"
    return None


def arity(op: str) -> int:
    """The number of inputs of a map."""
    function = reference.MAPS[op]
    known = {"erf": 1, "lgamma": 1, "where": 3}.get(op) or getattr(function, "nin", 0)
    return known or function.__code__.co_argcount


def _results(device: Device) -> Results:
    yield from _views(device)
    for dtype in float32, float64, int64:
        for check in _maps, _reductions, _products, _indexing:
            yield from check(device, dtype)
    for dtype in float32, float64:
        yield from _loss_and_noise(device, dtype)


def _numbers(*shape: int) -> HostArray:
    """Positive, so that no sum cancels and magnifies its rounding."""
    return np.random.default_rng(shape).uniform(1, 10, shape)


def _views(device: Device) -> Results:
    a = device.upload(_numbers(4, 6), float32)
    yield "an upload", a
    yield "a copy of a slice", device.copy(a[::-1, 1::2].transpose())
    yield "a broadcast", device.copy(device.storage.broadcast(a[1], (3, 6)))
    yield "a window", device.copy(device.storage.view(a, (3, 4), (-4, 8), 12))
    yield "a fill", device.full((3,), 2.5, float32)
    yield "a cast", device.copy(a, int64)
    yield "a subnormal product", device.apply("multiply", a, 1e-40)


def _maps(device: Device, dtype: DType) -> Results:
    ops, values = (_INTEGER_MAPS, _INTEGERS) if dtype == int64 else (reference.MAPS, _FLOATS)
    pairs = np.array(list(itertools.product(values, repeat=2))).T
    shuffled = np.random.default_rng(0).permuted
    for op in ops:
        columns = [*pairs, *(shuffled(pairs[0]) for _ in range(arity(op) - 2))][: arity(op)]
        yield op, device.apply_as(dtype, op, *(device.upload(x, dtype) for x in columns))


def _reductions(device: Device, dtype: DType) -> Results:
    values = _numbers(5, 40)
    if dtype != int64:
        values[0], values[1, 7::9] = -np.inf, np.nan
    a = device.upload(values, dtype)
    ops = ["sum", "max", "min", "argmax"] + ([] if dtype == int64 else ["norm"])
    for op, shape in itertools.product(ops, [(5, 1), (1, 40)]):
        out = device.empty(shape, int64 if op == "argmax" else dtype)
        device.reduce(op, out, a)
        yield op, out
    for op in () if dtype == int64 else ("cumsum", "cumprod"):
        device.reduce(op, out := device.empty((5, 8), dtype), a[:, :8])
        yield op, out


def _products(device: Device, dtype: DType) -> Results:
    a, b = (device.upload(_numbers(2, rows, 32), dtype) for rows in (48, 64))
    b = b.swapaxes(1, 2)
    for left, right in (a[0], b[0]), (a, b):
        out = device.empty((*left.shape[:-1], 64), dtype)
        device.matmul(out, left, right)
        yield "matmul", out


def _indexing(device: Device, dtype: DType) -> Results:
    a = device.upload(_numbers(4, 3), dtype)
    rows, columns = (device.upload(np.arange(20) % n - 1, int64) for n in (5, 3))
    for_each_value = device.upload(np.arange(60).reshape(20, 3) % 4, int64)
    for indices in (rows,), (rows, columns), (for_each_value,):
        shape = 20, *a.shape[len(indices) :]
        device.gather(out := device.empty(shape, dtype), a, *indices)
        yield "gather", out
        for op in "copy", "add":
            device.scatter(
                op, out := device.copy(a), device.upload(_numbers(*shape), dtype), *indices
            )
            yield f"scatter ({op})", out


def _loss_and_noise(device: Device, dtype: DType) -> Results:
    logits = device.upload(_numbers(6, 4) / 10, dtype)
    losses, grads, noise = (device.empty(shape, dtype) for shape in ((6,), (6, 4), (100,)))
    device.softmax_loss(losses, grads, logits, device.upload(np.arange(6) % 4, int64))
    yield "softmax_loss", losses
    yield "the gradient of softmax_loss", grads
    device.random(noise, device.upload(np.array(-(2**40) + 5), int64))
    yield "random", noise
