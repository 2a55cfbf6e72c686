"""The functions that create a tensor, including the random ones."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

import needle as ndl
from needle.backend.dtypes import as_dtype
from needle.backend.shapes import Sizes
from needle.torch import devices, functions
from needle.torch.absent import meaningful
from needle.torch.dtypes import float32
from needle.torch.layouts import channels_last, in_format, in_order_of, preserve_format
from needle.torch.random import Generator, drawing_from
from needle.torch.settings import defaults
from needle.torch.tensors import NewOptions, Tensor, adopt, as_tensor, tensor

__all__ = [
    "arange", "cartesian_prod", "empty", "empty_like", "eye", "from_numpy", "full", "full_like",
    "linspace", "meshgrid", "normal", "ones", "ones_like", "rand", "rand_like", "randint", "randn",
    "randn_like", "randperm", "zeros", "zeros_like",
]  # fmt: skip

_OF_FLOATS = ndl.zeros, ndl.ones, ndl.eye, ndl.rand, ndl.randn


class Options(NewOptions, total=False):
    memory_format: Any
    pin_memory: bool  # which is ignored


class RandomOptions(Options, total=False):
    generator: Generator | None


def _create(
    factory: Callable[..., Any],
    *args: Any,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    memory_format: Any = None,
    **hints: Any,
) -> Tensor:
    options = meaningful(hints) if hints else {}
    if dtype is None and defaults.dtype is not float32:
        makes_floats = factory in _OF_FLOATS or any(isinstance(x, float) for x in args)
        dtype = defaults.dtype if makes_floats else None
    x = adopt(
        factory(*args, dtype=dtype, device=devices.usable(device) or defaults.device, **options)
    )
    if memory_format is not None:
        x = in_format(x, memory_format)
    return x.requires_grad_() if requires_grad else x


def _like(factory: Callable[..., Any], input: Tensor, *args: Any, **options: Any) -> Tensor:
    options["dtype"] = options.get("dtype") or input._array.dtype
    if options.get("device") is None:
        options["device"] = input.device
    x = _create(factory, input._array.shape, *args, **options)
    return in_order_of(input, x) if options.get("memory_format") in (None, preserve_format) else x


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, ndl.Tensor | np.generic) else x


def _draw(
    factory: Callable[..., Any], *args: Any, generator: Generator | None = None, **options: Any
) -> Tensor:
    return drawing_from(generator).call(_create, factory, *args, **options)


def arange(start: Any = None, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    numbers = [_number(x) for x in (start, end, step)]
    if options.get("dtype") == ndl.int64:  # PyTorch drops their fractions first
        numbers = [x and int(x) for x in numbers]
    return _create(ndl.arange, *numbers, **options)


def _linspace(start: float, end: float, steps: int, dtype: Any, device: Any) -> Tensor:
    if operator.index(steps) < 0:
        raise ValueError(f"linspace: steps must be from 0 up, not {steps}")
    values = functions.evenly_spaced(start, end, steps, as_dtype(dtype or defaults.dtype))
    return tensor(values, device=device)


def linspace(start: Any, end: Any, steps: int, **options: Unpack[Options]) -> Tensor:
    return _create(_linspace, _number(start), _number(end), steps, **options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    return _create(ndl.eye, n, m, **options)


def zeros(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    return _create(ndl.zeros, *sizes if size is None else [size, *sizes], **options)


def ones(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    return _create(ndl.ones, *sizes if size is None else [size, *sizes], **options)


def full(size: Sizes, fill_value: Any, **options: Unpack[Options]) -> Tensor:
    return _create(ndl.full, size, _number(fill_value), **options)


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return _like(ndl.zeros, input, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return _like(ndl.ones, input, **options)


def full_like(input: Tensor, fill_value: Any, **options: Unpack[Options]) -> Tensor:
    return _like(ndl.full, input, fill_value, **options)


empty, empty_like = zeros, zeros_like


def rand(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[RandomOptions]) -> Tensor:
    return _draw(ndl.rand, *sizes if size is None else [size, *sizes], **options)


def randn(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[RandomOptions]) -> Tensor:
    return _draw(ndl.randn, *sizes if size is None else [size, *sizes], **options)


def _draw_like(
    factory: Callable[..., Any], method: str, input: Tensor, generator: Any = None, **options: Any
) -> Tensor:
    if input.is_contiguous() and options.get("memory_format") is not channels_last:
        return drawing_from(generator).call(_like, factory, input, **options)
    x = zeros_like(input, **options)
    getattr(x.detach(), method)(generator=generator)
    return x


def rand_like(input: Tensor, **options: Unpack[RandomOptions]) -> Tensor:
    return _draw_like(ndl.rand, "uniform_", input, **options)


def randn_like(input: Tensor, **options: Unpack[RandomOptions]) -> Tensor:
    return _draw_like(ndl.randn, "normal_", input, **options)


def randint(
    low: int = 0, high: Any = None, size: Sizes | None = None, **options: Unpack[RandomOptions]
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    return _draw(ndl.randint, low, high, size, **options)


def randperm(n: int, **options: Unpack[RandomOptions]) -> Tensor:
    return _draw(ndl.randperm, n, **options)


def from_numpy(ndarray: Any) -> Tensor:
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy takes an ndarray, not {type(ndarray).__name__}")
    return as_tensor(ndarray)


def normal(
    mean: Any, std: Any = 1.0, size: Sizes | None = None, **options: Unpack[RandomOptions]
) -> Tensor:
    """As in PyTorch, the gradients of `mean` and `std` are zero."""
    with ndl.no_grad():
        noise = (
            randn(size, **options)
            if size is not None
            else randn_like((mean + std).contiguous(), **options)
        )
        draws = (noise * std + mean).requires_grad_(noise.requires_grad)
    return functions.with_zero_gradient(draws, mean, std)


def meshgrid(*tensors: Any, indexing: Any = "ij") -> tuple[Tensor, ...]:
    vectors = tensors[0] if isinstance(tensors[0], Sequence) else tensors
    lines = np.meshgrid(*(np.zeros(x.numel()) for x in vectors), indexing=indexing, sparse=True)
    shape = np.broadcast_shapes(*(line.shape for line in lines))
    return tuple(x.reshape(y.shape).expand(shape) for x, y in zip(vectors, lines, strict=True))


def cartesian_prod(*tensors: Tensor) -> Tensor:
    columns = [x.flatten() for x in meshgrid(*tensors)]
    return functions.stack(columns, 1) if len(columns) > 1 else columns[0]
