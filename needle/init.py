"""Starting weights, each one draw from np.random. The shape is (fan_in, fan_out) by default."""

import math
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Tensor
from needle.backend.devices import DeviceLike
from needle.backend.shapes import Sizes, as_shape
from needle.ops.random import Distribution, current_stream, sample

_GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "sigmoid": 1.0, "linear": 1.0}


def _uniform(std: float) -> Distribution:
    return partial(current_stream().uniform, -math.sqrt(3) * std, math.sqrt(3) * std)


def _normal(std: float) -> Distribution:
    return partial(current_stream().normal, 0, std)


def _check_fans(*fans: object) -> None:
    if any(isinstance(fan, Tensor | np.ndarray) and fan.ndim for fan in fans):
        raise TypeError(
            "an init function takes sizes and returns new weights; "
            "write layer.weight.data = init.xavier_uniform(fan_in, fan_out)"
        )


def _xavier_std(fan_in: int, fan_out: int, gain: float) -> float:
    _check_fans(fan_in, fan_out)
    return gain * math.sqrt(2 / (fan_in + fan_out))


def _kaiming_std(fan_in: int, nonlinearity: str) -> float:
    _check_fans(fan_in)
    if nonlinearity not in _GAINS:
        raise ValueError(f"unknown nonlinearity {nonlinearity!r}: choose from {', '.join(_GAINS)}")
    if fan_in < 1:
        raise ValueError(f"a layer needs at least one input, not {fan_in}")
    return _GAINS[nonlinearity] / math.sqrt(fan_in)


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
    """Uniform within gain * sqrt(6 / (fan_in + fan_out))."""
    draw = _uniform(_xavier_std(fan_in, fan_out, gain))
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
    """Normal, with standard deviation gain * sqrt(2 / (fan_in + fan_out))."""
    draw = _normal(_xavier_std(fan_in, fan_out, gain))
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
    """Uniform within sqrt(6 / fan_in), for relu."""
    draw = _uniform(_kaiming_std(fan_in, nonlinearity))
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
    """Normal, with standard deviation sqrt(2 / fan_in) for relu."""
    draw = _normal(_kaiming_std(fan_in, nonlinearity))
    return sample(draw, as_shape(shape or (fan_in, fan_out)), dtype, device, requires_grad)
