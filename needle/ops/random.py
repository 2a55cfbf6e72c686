"""Random draws. They come from np.random, whatever the device, unless the mode has a generator."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any, Self
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import KernelOp, Operand, Tensor, as_tensor
from needle.autograd.modes import mode
from needle.autograd.primitives import OnHost
from needle.backend import Array, Arrays, Device, DType, HostArray, Shape, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import as_dtype, float32, float64, floating, int64
from needle.backend.shapes import Sizes, as_shape
from needle.ops.sorting import top_indices

Distribution = Callable[..., Any]  # a generator's method, with all its arguments but `size`

VALUES_IN_A_DRAW = 1 << 17


class Generator:
    """Where draws come from. This one is np.random; `Using(generator=...)` sets another.

    A method returns a numpy array, which the caller converts to `dtype`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        generators.add(self := super().__new__(cls))  # here, so that copies count too
        return self

    def get_state(self) -> Any:
        return np.random.get_state()

    def set_state(self, new_state: Any) -> Any:
        np.random.set_state(new_state)

    def random(self, dtype: DType, size: Shape) -> HostArray:
        """The last doubles below 1 would round up to it as float32."""
        return np.minimum(np.random.random_sample(size), 1 - np.finfo(dtype).epsneg)

    def uniform(self, low: float, high: float, dtype: DType, size: Shape) -> HostArray:
        return np.random.uniform(low, high, size)

    def normal(self, mean: float, std: float, dtype: DType, size: Shape) -> HostArray:
        return np.random.normal(mean, std, size)

    def integers(self, low: int, high: int, size: Shape) -> HostArray:
        return np.random.randint(low, high, size, int64)  # the default has 32 bits on Windows

    def permutation(self, size: Shape) -> HostArray:
        return np.random.permutation(np.arange(size[0]))  # as int64, also on Windows

    def gumbel(self, size: Shape) -> HostArray:
        return np.random.gumbel(size=size)

    def dropout_noise(self, a: Tensor, p: float) -> Tensor:
        """For DropoutMask. Only a key is drawn, since numpy would be slow to draw a whole mask."""
        return Sample(partial(self.integers, 0, 2**63), (), int64, a.device)()


generators: WeakSet[Generator] = WeakSet()
_NUMPY = Generator()


def generator() -> Generator:
    return mode.generator or _NUMPY


def distribution(method: str, *settings: Any) -> Distribution:
    """A method of the current generator. jit trusts this, and so sets no guard on its state."""
    return partial(getattr(generator(), method), *settings)


class Sample(KernelOp):
    def __init__(self, draw: Distribution, shape: Shape, dtype: DType, device: Device) -> None:
        self.draw, self.shape, self.dtype, self.output_device = draw, shape, dtype, device

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.call(partial(_draw, self.draw, self.shape, self.dtype))


class IndependentSample(Sample):
    """Its values are drawn one after another. A few at a time, their float64s take no memory."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        if math.prod(self.shape) <= VALUES_IN_A_DRAW:
            return super().compute_on(device, arrays)
        out = device.empty(self.shape, as_dtype(self.dtype))
        for block in blocks(out.size):
            part = out.reshape(out.size)[block]
            device.map("copy", part, device.call(partial(_draw, self.draw, part.shape, self.dtype)))
        return out


def blocks(count: int) -> list[slice]:
    """None is shorter than 16, since PyTorch's generator draws fewer values in another way."""
    cuts = range(VALUES_IN_A_DRAW, count - 16, VALUES_IN_A_DRAW)
    return [slice(start, stop) for start, stop in pairwise([0, *cuts, count])]


def _draw(distribution: Distribution, shape: Shape, dtype: DType) -> HostArray:
    return np.asarray(distribution(size=shape)).astype(dtype, copy=False)


def float_dtype(dtype: DTypeLike | None) -> DType:
    if (dtype := as_dtype(dtype or float32)).kind != "f":
        raise TypeError(f"this draws floats, which {dtype} cannot hold; for integers, use randint")
    return dtype


def sample(
    draw: Callable[..., HostArray],
    shape: Shape,
    dtype: DTypeLike | None,
    device: DeviceLike,
    requires_grad: bool,
) -> Tensor:
    """A tensor of floats from a continuous distribution, `draw(dtype, size)`."""
    dtype = float_dtype(dtype)
    op = IndependentSample(partial(draw, dtype), shape, dtype, devices.device(device))
    return op().requires_grad_(requires_grad)


def rand(
    *sizes: Sizes,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw a tensor of the given shape from the uniform distribution on [0, 1)."""
    return sample(generator().random, as_shape(*sizes), dtype, device, requires_grad)


def randn(
    *sizes: Sizes,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw a tensor of the given shape from the normal distribution of mean 0 and variance 1."""
    return sample(partial(generator().normal, 0, 1), as_shape(*sizes), dtype, device, requires_grad)


def rand_like(
    a: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`rand` with the shape of `a`, and by default its dtype and device."""
    a = as_tensor(a)
    dtype, device = dtype or a.dtype, device or a.device
    return rand(a.shape, dtype=dtype, device=device, requires_grad=requires_grad)


def randn_like(
    a: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`randn` with the shape of `a`, and by default its dtype and device."""
    a = as_tensor(a)
    dtype, device = dtype or a.dtype, device or a.device
    return randn(a.shape, dtype=dtype, device=device, requires_grad=requires_grad)


@cache
def representable_integers(dtype: DType) -> range:
    """Those that a dtype holds without a gap."""
    if dtype.kind == "f":
        largest = 2 ** (np.finfo(dtype).nmant + 1)
        return range(-largest, largest + 1)
    return range(2) if dtype.kind == "b" else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def check_holds(op: str, dtype: DType, low: int, high: int) -> None:
    held = representable_integers(dtype)
    if low < held.start or high > held.stop:
        raise ValueError(f"{op}: {dtype} cannot hold every integer from {low} to {high - 1}")


def randint(
    low: int,
    high: Any = None,
    size: Sizes | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw integers from low to high - 1: `randint(high, size)` or `randint(low, high, size)`."""
    if high is None or size is None:
        low, high, size = 0, low, high if size is None else size
    if not isinstance(size, list | tuple):
        raise TypeError("randint needs a size, as a tuple: randint(low, high, (3,))")
    check_holds("randint", dtype := as_dtype(dtype or int64), low, high)
    draw = partial(generator().integers, operator.index(low), operator.index(high))
    op = Sample(draw, as_shape(size), dtype, devices.device(device))
    return op().requires_grad_(requires_grad)


class DropoutMask(KernelOp):
    """Shaped like `a`: 0 with probability p, and else 1 / (1 - p).

    `noise` decides which: it is a key for the `random` kernel, or else True for each value to keep.
    """

    differentiable = False

    def __init__(self, p: float) -> None:
        self.p = p

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, noise = arrays
        mask = device.empty_like(a, floating(a.dtype))
        if noise.dtype == int64:
            device.random(device.owner(mask), noise)
            device.map("less_equal", mask, self.p, mask)
            noise = mask
        device.map("multiply", mask, noise, 1 / (1 - self.p) if self.p < 1 else 0)
        return mask


def dropout_mask(a: Tensor, p: float) -> Tensor:
    return DropoutMask(p)(a, generator().dropout_noise(a, p))


def manual_seed(seed: int) -> None:
    """Seed the random number generator, to make a run repeatable. This is `np.random.seed`."""
    np.random.seed(seed)


def get_rng_state() -> dict[str, Any]:
    """Return the state of the random number generator, in a form that `save` can write."""
    return dict(np.random.get_state(legacy=False))


def set_rng_state(state: dict[str, Any]) -> None:
    """Restore the random number generator to a state from `get_rng_state`."""
    inner = state["state"]
    if not 0 <= inner["pos"] <= len(inner["key"]):
        raise ValueError(f"set_rng_state: position {inner['pos']} is outside the state")
    np.random.set_state(state | {"state": inner | {"key": np.asarray(inner["key"])}})


def randperm(
    n: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The integers from 0 to n - 1, in a random order."""
    if n < 0:
        raise ValueError(f"randperm: n cannot be negative, and is {n}")
    check_holds("randperm", dtype := as_dtype(dtype or int64), 0, n)
    op = Sample(generator().permutation, (operator.index(n),), dtype, devices.device(device))
    return op().requires_grad_(requires_grad)


class DrawOnHost(OnHost):
    callback = partial  # and not Pure, since it advances a generator


def _multinomial(source: Generator, count: int, replacement: bool, weights: HostArray) -> HostArray:
    rows = np.atleast_2d(weights).astype(floating(weights.dtype), copy=False)
    lowest, fewest = rows.min(initial=np.inf), 1 if replacement else count
    if not (lowest >= 0 and rows.max(initial=0) < np.inf):
        bad = rows[~np.isfinite(rows) | (rows < 0)][0]
        raise ValueError(f"multinomial: a weight must be finite and not negative, but is {bad}")
    if (lowest == 0 or rows.shape[1] < fewest) and (np.count_nonzero(rows, axis=1) < fewest).any():
        raise ValueError(f"multinomial: each row needs at least {fewest} of its weights above 0")
    if replacement and count > 1:
        # Only float64 weights can overflow their sum.
        totals = np.cumsum(rows / rows.max(1)[:, None] if rows.itemsize == 8 else rows, 1, float64)
        drawn = np.empty((len(rows), count), int64)
        points = source.random(float64, drawn.shape) * totals[:, -1:]
        for i, row in enumerate(totals):
            drawn[i] = row.searchsorted(points[i], "right")
    else:
        # With Gumbel noise added, the log-weights rank as draws without replacement would.
        with np.errstate(divide="ignore"):
            keys = np.log(rows, dtype=float64) + source.gumbel(rows.shape)
        drawn = top_indices(count, 1, True, keys)
    return drawn.reshape(*weights.shape[:-1], count)


def multinomial(a: Operand, num_samples: int, replacement: bool = False) -> Tensor:
    """Draw `num_samples` indices, in proportion to the weights in a vector or in each row."""
    a = as_tensor(a)
    if a.ndim not in (1, 2):
        raise ValueError(f"multinomial: needs a vector or a matrix, not the shape {a.shape}")
    if num_samples < 1:
        raise ValueError(f"multinomial: cannot draw {num_samples} samples")
    return DrawOnHost(_multinomial, generator(), operator.index(num_samples), replacement)(a)


def _bernoulli(source: Generator, probabilities: HostArray) -> HostArray:
    if (bad := probabilities[~((probabilities >= 0) & (probabilities <= 1))]).size:
        raise ValueError(f"bernoulli: a probability must be from 0 to 1, but is {bad[0]}")
    points = source.random(floating(probabilities.dtype), probabilities.shape)
    return np.asarray(points < probabilities, probabilities.dtype)


def bernoulli(a: Operand) -> Tensor:
    """Draw 1 with each probability in `a`, and 0 otherwise. The result has the dtype of `a`."""
    return DrawOnHost(_bernoulli, generator())(a)
