"""Ways to make a leaf, all in PyTorch's spelling.

Each takes `device`, `dtype` and `requires_grad`, unless it shares memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from needle import devices
from needle.arrays import as_array, as_dtype, as_shape, float32, float64, int64
from needle.autograd import Operand, Tensor, as_tensors, wrap
from needle.backend import Array, Shape
from needle.devices import Device


def tensor(
    data: Any, dtype: Any = None, device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """Copy `data`. An array keeps its dtype, and Python floats become float32.

    >>> tensor([1.0, 2.0]).dtype
    dtype('float32')
    """
    if dtype is None and not hasattr(data, "dtype"):
        first = data
        while isinstance(first, list | tuple) and first:
            first = first[0]
        data = np.asarray(data)
        if data.dtype == float64 and getattr(first, "dtype", float32) != float64:
            dtype = float32
    leaf = Tensor(data, device=device, dtype=dtype, requires_grad=requires_grad)
    leaf._accumulates = True
    return leaf


def FloatTensor(data: Any) -> Tensor:
    """Copy `data` as float32."""
    if isinstance(data, int):
        raise TypeError(f"FloatTensor takes values; for a size, use zeros({data})")
    return tensor(data, float32)


def from_numpy(array: Array | Tensor, device: Device | str | None = None) -> Tensor:
    """Share `array`'s memory. Only a byte-swapped or unaligned array is copied."""
    if isinstance(array, Tensor):  # jit hands an array argument on as a tensor
        return wrap(array._array.view(), devices.device(device or array.device))
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes an ndarray, not {type(array).__name__}; use tensor()")
    return wrap(as_array(array).view(), devices.device(device))


def from_dlpack(source: Any, device: Device | str | None = None) -> Tensor:
    """Share the memory of a numpy, PyTorch or JAX array."""
    return from_numpy(source if isinstance(source, Tensor) else np.from_dlpack(source), device)


def full(
    shape: Any,
    value: float,
    *,
    dtype: Any = None,
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor that holds `value` everywhere."""
    number, on = np.asarray(value).item(), devices.device(device)
    if dtype is None:
        dtype = float32 if isinstance(number, float) else type(number)
    return wrap(on.full(as_shape(shape), number, as_dtype(dtype)), on).requires_grad_(requires_grad)


def zeros(*sizes: Any, **options: Any) -> Tensor:
    """`zeros(2, 3)` or `zeros((2, 3))`, float32 by default."""
    return full(as_shape(*sizes), 0.0, **options)


def ones(*sizes: Any, **options: Any) -> Tensor:
    """`ones(2, 3)` or `ones((2, 3))`, float32 by default."""
    return full(as_shape(*sizes), 1.0, **options)


def zeros_like(a: Operand, **options: Any) -> Tensor:
    """Zeros with the shape, dtype and device of `a`."""
    (a,) = as_tensors(a)
    return zeros(a.shape, **{"dtype": a.dtype, "device": a.device} | options)


def ones_like(a: Operand, **options: Any) -> Tensor:
    """Ones with the shape, dtype and device of `a`."""
    (a,) = as_tensors(a)
    return ones(a.shape, **{"dtype": a.dtype, "device": a.device} | options)


def arange(*bounds: float, dtype: Any = None, **options: Any) -> Tensor:
    """`arange(stop)` or `arange(start, stop, step)`: int64 from integers, else float32."""
    values = np.arange(*bounds)
    return tensor(values, dtype or (float32 if values.dtype.kind == "f" else int64), **options)


def linspace(start: float, end: float, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    """`steps` evenly spaced values, both ends included."""
    return tensor(np.linspace(start, end, steps), dtype or float32, **options)


def eye(n: int, m: int | None = None, *, dtype: Any = None, **options: Any) -> Tensor:
    """Ones on the diagonal of an (n, m) matrix."""
    return tensor(np.eye(n, m, dtype=bool), dtype or float32, **options)


def one_hot(
    n: int,
    labels: Operand,
    *,
    dtype: Any = None,
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Rows of `n` zeros, each with a one at its label: shape (...) gives (..., n)."""
    column = class_indices("one_hot", as_tensors(labels)[0], n)[..., None]
    on = devices.device(device or column.device)
    hot = on.apply("equal", column._array, np.arange(n), dtype=as_dtype(dtype or float32))
    return wrap(hot, on).requires_grad_(requires_grad)


def class_indices(op: str, labels: Tensor, n: int) -> Tensor:
    """`labels`, checked to lie in [0, n) now and in every replay. Indexing would wrap -1 round."""
    if labels.dtype.kind not in "iu":
        raise TypeError(f"{op}: indices must be integers, not {labels.dtype}")
    checked = labels.device.empty(labels.shape, int64)
    labels.device.call(partial(_copy_in_range, op, n), checked, labels._array)
    return wrap(checked, labels.device)


def _copy_in_range(op: str, n: int, out: Array, labels: Array) -> None:
    if (bad := labels[(labels < 0) | (labels >= n)]).size:
        raise IndexError(f"{op}: index {bad[0]} is out of range for {n} classes")
    out[...] = labels


def _fill(distribution: Callable[..., Any], parameters: tuple[float, ...], out: Array) -> None:
    out[...] = distribution(*parameters, size=out.shape)


def sample(
    distribution: Callable[..., Any],
    parameters: tuple[float, ...],
    shape: Shape,
    *,
    dtype: Any = None,
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """One draw from np.random, which a replay makes afresh."""
    on = devices.device(device)
    out = on.empty(shape, as_dtype(dtype or float32))
    on.call(partial(_fill, distribution, parameters), out)
    return wrap(out, on).requires_grad_(requires_grad)


def rand(*sizes: Any, **options: Any) -> Tensor:
    """Uniform on [0, 1]."""
    return sample(np.random.random_sample, (), as_shape(*sizes), **options)


def randn(*sizes: Any, **options: Any) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    return sample(np.random.standard_normal, (), as_shape(*sizes), **options)


def randint(low: int, high: Any = None, size: Any = None, **options: Any) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`: integers from low to high - 1."""
    if high is None or size is None:
        low, high, size = 0, low, high if size is None else size
    if not isinstance(size, list | tuple):
        raise TypeError("randint needs a size, as a tuple: randint(low, high, (3,))")
    options.setdefault("dtype", int64)
    return sample(np.random.randint, (low, high), as_shape(size), **options)


def manual_seed(seed: int) -> None:
    """Fix all randomness. This is `np.random.seed`."""
    np.random.seed(seed)


def get_rng_state() -> dict[str, Any]:
    """The state of all randomness, in a form that `save` takes."""
    return dict(np.random.get_state(legacy=False))


def set_rng_state(state: dict[str, Any]) -> None:
    """Return to a state from `get_rng_state`."""
    inner = state["state"]
    if not 0 <= inner["pos"] <= len(inner["key"]):
        raise ValueError(f"set_rng_state: position {inner['pos']} is outside the state")
    np.random.set_state(state | {"state": inner | {"key": np.asarray(inner["key"])}})
