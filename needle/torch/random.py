"""Generators, which give PyTorch's numbers for a seed. No draw reads or advances np.random."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import needle as ndl
from needle.autograd.modes import Using, is_in_graph
from needle.backend import DType, HostArray, Shape
from needle.backend.dtypes import bool_, float64, int64
from needle.backend.shapes import inverse
from needle.backend_cpu import native
from needle.ops import random
from needle.ops.random import Distribution, IndependentSample
from needle.torch import devices, layouts, mersenne_twister
from needle.torch.absent import explain_missing_names
from needle.torch.mersenne_twister import WORDS

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]
explain_missing_names(__name__)

_twister: Any = native or mersenne_twister
# The bytes of PyTorch's `get_state()`, so that its checkpoints resume here.
_STATE = np.dtype({
    "names": ["seed", "left", "is_seeded", "next", "key", "spare", "has_spare"],
    "formats": ["<u8", "<i4", "<i4", "<u8", ("<u8", WORDS), "<f8", "<i4"],
    "offsets": [0, 8, 12, 16, 24, 5024, 5040],
    "itemsize": 5056,
})  # fmt: skip


class Generator(random.Generator):
    """A Mersenne Twister. A new one has a fixed seed, as in PyTorch."""

    _spare: float | None  # the second of a pair of normal values

    def __init__(self, device: Any = "cpu") -> None:
        devices.usable(device)
        self.manual_seed(67280421310721)

    def manual_seed(self, seed: int) -> Self:
        self._seed = int(seed) % 2**64
        self._state, self._spare = mersenne_twister.seeded(self._seed), None
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        from needle.torch.tensors import as_tensor  # late, since Tensor's methods draw from here

        state, key, position = np.zeros(1, _STATE), self._state[:-1], int(self._state[-1])
        spare = self._spare or 0, self._spare is not None
        state[0] = self._seed, WORDS + 1 - position, True, position % WORDS, key, *spare
        return as_tensor(state.view(np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        data = new_state.numpy().tobytes()
        if len(data) != _STATE.itemsize or not 0 < np.frombuffer(data, _STATE)["left"] <= WORDS:
            raise ValueError("set_state takes a state from get_state or get_rng_state")
        self._seed, left, _, _, key, spare, has_spare = np.frombuffer(data, _STATE).tolist()[0]
        self._state = np.array([*key, WORDS + 1 - left]).astype(np.uint32)
        self._spare = spare if has_spare else None
        return self

    def _new(self, draw: Callable[..., None], dtype: DType, size: Shape, *settings: Any) -> Any:
        draw(out := np.empty(math.prod(size), dtype), self._state, *settings)
        return out.reshape(size)

    def random(self, dtype: DType, size: Shape) -> HostArray:
        return self._new(_twister.draw_uniform, dtype, size, 0, 1)

    def uniform(self, low: float, high: float, dtype: DType, size: Shape) -> HostArray:
        return self._new(_twister.draw_uniform, dtype, size, low, high)

    def normal(self, mean: float, std: float, dtype: DType, size: Shape) -> HostArray:
        if math.prod(size) < 16:
            return self.normal_in_pairs(mean, std, dtype, size)
        return self._new(_twister.draw_normal, dtype, size, mean, std)

    def normal_in_pairs(self, mean: float, std: float, dtype: DType, size: Shape) -> HostArray:
        """PyTorch's way for a few values, and for a tensor that is not contiguous."""
        count, spare = math.prod(size), [] if self._spare is None else [self._spare]
        v, u = self.random(float64, ((count - len(spare) + 1) // 2, 2)).T
        pairs = np.sqrt(-2 * np.log1p(-u)) * np.exp(2j * np.pi * v)
        values = np.concatenate([spare, pairs.view(float64)])
        self._spare = values[count] if len(values) > count else None
        return (values[:count] * std + mean).reshape(size)

    def integers(self, low: int, high: int, size: Shape) -> HostArray:
        if low >= high:
            raise ValueError(f"randint: low must be below high, but they are {low} and {high}")
        return self._new(_twister.draw_integers, int64, size, low, high - low)

    def permutation(self, size: Shape) -> HostArray:
        return self._new(_twister.draw_permutation, int64, size)

    def gumbel(self, size: Shape) -> HostArray:
        return -np.log(-np.log1p(-self.random(float64, size)))

    def bernoulli(self, p: float, size: Shape) -> HostArray:
        return self._new(_twister.draw_bernoulli, bool_, size, p)

    def dropout_noise(self, a: ndl.Tensor, p: float) -> ndl.Tensor:
        if p == 1:
            return ndl.zeros((), dtype=bool_, device=a.device)
        return draw_like(a, partial(self.bernoulli, 1 - p), bool_)


class _Zeros(random.Generator):
    """For needle's constructors, whose weights `reset_parameters` then draws in PyTorch's order."""

    def uniform(self, low: float, high: float, dtype: DType, size: Shape) -> HostArray:
        return np.zeros(size, dtype)

    normal = uniform  # type: ignore[assignment]


default_generator = Generator()
default_generator.seed()


def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(seed)


def seed() -> int:
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


with_default_generator = Using(generator=default_generator)
without_drawing = Using(generator=_Zeros())


def drawing_from(generator: Generator | None) -> Using:
    """The mode in which needle's random ops use this generator, or else the default one."""
    return with_default_generator if generator is None else Using(generator=generator)


def draw_like(x: ndl.Tensor, draw: Distribution, dtype: DType) -> ndl.Tensor:
    """Values in the shape of `x`, drawn in the order in which PyTorch would hold it in memory."""
    if x._layout is None or layouts.is_contiguous(x._layout):
        return IndependentSample(draw, x._array.shape, dtype, x.device)()
    shape, strides = x._layout
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    values = IndependentSample(draw, tuple(shape[axis] for axis in order), dtype, x.device)()
    return values.permute(inverse(order))


def _fill(x: Tensor, generator: Generator | None, method: str, *settings: Any) -> Tensor:
    """A large weight is filled a block at a time, so that it is never held twice."""
    draw = drawing_from(generator).call(random.distribution, method, *settings)
    if x.numel() <= random.VALUES_IN_A_DRAW or x._layout or not x.is_contiguous() or is_in_graph(x):
        return x.copy_(draw_like(x, draw, x.dtype))
    for block in random.blocks(x.numel()):
        part = x.view(-1)[block]
        part.copy_(draw_like(part, draw, x.dtype))
    return x


def uniform_(x: Tensor, low: Any = 0, high: Any = 1, /, *, generator: Any = None) -> Tensor:
    if not (low := float(low)) <= (high := float(high)):
        raise ValueError(f"uniform_: the range from {low} to {high} is empty")
    return _fill(x, generator, "uniform", low, high, random.float_dtype(x.dtype))


def normal_(x: Tensor, mean: Any = 0, std: Any = 1, *, generator: Any = None) -> Tensor:
    if not (std := float(std)) >= 0:
        raise ValueError(f"normal_: std must be from 0 up, not {std}")
    method = "normal" if x.is_contiguous() else "normal_in_pairs"
    return _fill(x, generator, method, float(mean), std, random.float_dtype(x.dtype))


def bernoulli_(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if isinstance(p, ndl.Tensor):
        return x.copy_(drawing_from(generator).call(ndl.bernoulli, p.broadcast_to(x.shape)))
    return _fill(x, generator, "bernoulli", float(p))


def random_(x: Tensor, low: Any = None, to: Any = None, *, generator: Any = None) -> Tensor:
    """`random_(to)` or `random_(low, to)`. By default, from 0 to the most that the dtype holds."""
    low, to = (0, low) if to is None else (low or 0, to)
    to = random.representable_integers(x.dtype).stop if to is None else to
    random.check_holds("random_", x.dtype, low, to)
    return _fill(x, generator, "integers", low, to)
