"""Starting weights, each one draw from np.random.

The shape is (fan_in, fan_out) unless `shape` is given. All take `device`, `dtype` and
`requires_grad`.
"""

import math
from typing import Any

import numpy as np

from needle.arrays import as_shape
from needle.autograd import Tensor
from needle.factories import sample

_GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "sigmoid": 1.0, "linear": 1.0}


def _uniform(std: float, fans: tuple[int, int], shape: Any = None, **options: Any) -> Tensor:
    bound = math.sqrt(3) * std
    return sample(np.random.uniform, (-bound, bound), as_shape(shape or fans), **options)


def _normal(std: float, fans: tuple[int, int], shape: Any = None, **options: Any) -> Tensor:
    return sample(np.random.normal, (0, std), as_shape(shape or fans), **options)


def _kaiming_std(fan_in: int, nonlinearity: str) -> float:
    if nonlinearity not in _GAINS:
        raise ValueError(f"unknown nonlinearity {nonlinearity!r}: choose from {', '.join(_GAINS)}")
    if fan_in < 1:
        raise ValueError(f"a layer needs at least one input, not {fan_in}")
    return _GAINS[nonlinearity] / math.sqrt(fan_in)


def xavier_uniform(fan_in: int, fan_out: int, gain: float = 1.0, **options: Any) -> Tensor:
    """Uniform within gain * sqrt(6 / (fan_in + fan_out))."""
    return _uniform(gain * math.sqrt(2 / (fan_in + fan_out)), (fan_in, fan_out), **options)


def xavier_normal(fan_in: int, fan_out: int, gain: float = 1.0, **options: Any) -> Tensor:
    """Normal, with standard deviation gain * sqrt(2 / (fan_in + fan_out))."""
    return _normal(gain * math.sqrt(2 / (fan_in + fan_out)), (fan_in, fan_out), **options)


def kaiming_uniform(
    fan_in: int, fan_out: int, nonlinearity: str = "relu", **options: Any
) -> Tensor:
    """Uniform within sqrt(6 / fan_in), for relu."""
    return _uniform(_kaiming_std(fan_in, nonlinearity), (fan_in, fan_out), **options)


def kaiming_normal(fan_in: int, fan_out: int, nonlinearity: str = "relu", **options: Any) -> Tensor:
    """Normal, with standard deviation sqrt(2 / fan_in) for relu."""
    return _normal(_kaiming_std(fan_in, nonlinearity), (fan_in, fan_out), **options)
