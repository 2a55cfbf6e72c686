"""Weight initialization. Each function returns new weights, by default (fan_in, fan_out)."""

import math
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Tensor
from needle.backend.devices import DeviceLike
from needle.backend.shapes import Sizes, as_shape
from needle.ops.random import Distribution, generator, sample

__all__ = ["kaiming_normal", "kaiming_uniform", "xavier_normal", "xavier_uniform"]

GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "sigmoid": 1.0, "linear": 1.0}


def uniform_bound(std: float) -> float:
    """The uniform distribution from -bound to bound has this standard deviation."""
    return math.sqrt(3) * std


def _uniform(std: float) -> Distribution:
    bound = uniform_bound(std)
    return partial(generator().uniform, -bound, bound)


def _normal(std: float) -> Distribution:
    return partial(generator().normal, 0, std)


def _check_fans(*fans: object) -> None:
    if any(isinstance(fan, Tensor | np.ndarray) and fan.ndim for fan in fans):
        raise TypeError(
            "an init function takes sizes and returns new weights; "
            "write layer.weight.data = init.xavier_uniform(fan_in, fan_out)"
        )


def xavier_std(fan_in: int, fan_out: int, gain: float) -> float:
    """Glorot and Bengio's standard deviation, which balances the forward and backward passes."""
    _check_fans(fan_in, fan_out)
    return gain * math.sqrt(2 / (fan_in + fan_out))


def kaiming_std(fan: int, gain: float) -> float:
    """He's standard deviation, which preserves the variance in one direction."""
    _check_fans(fan)
    if fan < 1:
        raise ValueError(f"a layer needs at least one input, not {fan}")
    return gain / math.sqrt(fan)


def _gain(nonlinearity: str) -> float:
    if nonlinearity not in GAINS:
        raise ValueError(f"unknown nonlinearity {nonlinearity!r}: choose from {', '.join(GAINS)}")
    return GAINS[nonlinearity]


def xavier_uniform(
    fan_in: int,
    fan_out: int,
    gain: float = 1.0,
    *,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Xavier (Glorot) initialization: uniform within ±gain * sqrt(6 / (fan_in + fan_out))."""
    draw = _uniform(xavier_std(fan_in, fan_out, gain))
    return sample(draw, as_shape(shape or (fan_in, fan_out)), dtype, device, requires_grad)


def xavier_normal(
    fan_in: int,
    fan_out: int,
    gain: float = 1.0,
    *,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Xavier (Glorot) initialization: normal, with std = gain * sqrt(2 / (fan_in + fan_out))."""
    draw = _normal(xavier_std(fan_in, fan_out, gain))
    return sample(draw, as_shape(shape or (fan_in, fan_out)), dtype, device, requires_grad)


def kaiming_uniform(
    fan_in: int,
    fan_out: int,
    nonlinearity: str = "relu",
    *,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Kaiming (He) initialization: uniform within ±gain * sqrt(3 / fan_in).

    The gain depends on `nonlinearity`: sqrt(2) for "relu", 5 / 3 for "tanh", and 1 for "sigmoid"
    and "linear".
    """
    draw = _uniform(kaiming_std(fan_in, _gain(nonlinearity)))
    return sample(draw, as_shape(shape or (fan_in, fan_out)), dtype, device, requires_grad)


def kaiming_normal(
    fan_in: int,
    fan_out: int,
    nonlinearity: str = "relu",
    *,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Kaiming (He) initialization: normal, with std = gain / sqrt(fan_in).

    The gain depends on `nonlinearity`, as in `kaiming_uniform`.
    """
    draw = _normal(kaiming_std(fan_in, _gain(nonlinearity)))
    return sample(draw, as_shape(shape or (fan_in, fan_out)), dtype, device, requires_grad)
