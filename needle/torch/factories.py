"""Ways to make a tensor, random ones among them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import needle as ndl
from needle.torch import devices, functions
from needle.torch.absent import meaningful
from needle.torch.functions import Function
from needle.torch.layouts import keeps_order
from needle.torch.random import with_generator
from needle.torch.tensors import Tensor, adopt, as_tensor

__all__ = [
    "arange", "bernoulli", "cartesian_prod", "empty", "empty_like", "eye", "from_numpy", "full",
    "full_like", "linspace", "meshgrid", "multinomial", "normal", "ones", "ones_like", "rand",
    "rand_like", "randint", "randn", "randn_like", "randperm", "where", "zeros", "zeros_like",
]  # fmt: skip


def _factory(make: Any) -> Function:
    @functools.wraps(make)
    def making(*args: Any, device: Any = None, **options: Any) -> Tensor:
        if "size" in options and not args and "high" not in options:
            args = (options.pop("size"),)
        return adopt(make(*args, device=devices.usable(device), **meaningful(options)))

    return making


def _full(size: Any, fill_value: Any, **options: Any) -> Any:
    return ndl.full(size, fill_value, **options)


def _full_like(input: Tensor, fill_value: Any, *, dtype: Any = None, **options: Any) -> Any:
    return ndl.full(input.shape, fill_value, dtype=dtype or input.dtype, **options)


def _randint(*args: Any, **options: Any) -> Any:
    return ndl.randint(*args or [options.pop("low", 0)], **options)


arange, eye, linspace = map(_factory, (ndl.arange, ndl.eye, ndl.linspace))
zeros, ones, full = map(_factory, (ndl.zeros, ndl.ones, _full))
zeros_like, ones_like, full_like = (
    keeps_order(_factory(make)) for make in (ndl.zeros_like, ndl.ones_like, _full_like)
)
empty, empty_like = zeros, zeros_like
rand, randn, randint, randperm = (
    with_generator(_factory(draw)) for draw in (ndl.rand, ndl.randn, _randint, ndl.randperm)
)
rand_like, randn_like = (
    keeps_order(with_generator(_factory(draw))) for draw in (ndl.rand_like, ndl.randn_like)
)
bernoulli, multinomial = with_generator(ndl.bernoulli), with_generator(ndl.multinomial)


def from_numpy(ndarray: Any) -> Tensor:
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy takes an ndarray, not {type(ndarray).__name__}")
    return as_tensor(ndarray)


def normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    """As in PyTorch, no gradient passes through the draw."""
    with ndl.no_grad():
        noise = randn(size, **options) if size is not None else randn_like(mean + std, **options)
        return (noise * std + mean).requires_grad_(noise.requires_grad)


def meshgrid(*tensors: Any, indexing: Any = "ij") -> tuple[Tensor, ...]:
    vectors = tensors[0] if isinstance(tensors[0], Sequence) else tensors
    lines = np.meshgrid(*(np.zeros(x.numel()) for x in vectors), indexing=indexing, sparse=True)
    shape = np.broadcast_shapes(*(line.shape for line in lines))
    return tuple(x.reshape(y.shape).expand(shape) for x, y in zip(vectors, lines, strict=True))


def cartesian_prod(*tensors: Tensor) -> Any:
    columns = [x.flatten() for x in meshgrid(*tensors)]
    return ndl.stack(columns, 1) if len(columns) > 1 else columns[0]


def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return functions.nonzero(condition, as_tuple=True)
    return ndl.where(condition, *functions.narrowed(input, other))


def _uniform_(self: Tensor, low: float = 0, high: float = 1, /, **source: Any) -> Tensor:
    return self.copy_(rand_like(self, **source) * (high - low) + low)


def _normal_(self: Tensor, mean: float = 0, std: float = 1, **source: Any) -> Tensor:
    return self.copy_(randn_like(self, **source) * std + mean)


def _bernoulli_(self: Tensor, p: Any = 0.5, **source: Any) -> Tensor:
    return self.copy_(rand(self.shape, **source) < p)


for _method in _uniform_, _normal_, _bernoulli_, bernoulli, multinomial:
    _method.__name__ = _method.__name__.lstrip("_")
    setattr(Tensor, _method.__name__, _method)
