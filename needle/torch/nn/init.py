"""Weight initialization, in place. A weight's axes are (out, in, ...)."""

import math
from typing import Any

import numpy as np

import needle as ndl
from needle.init import GAINS, kaiming_std, uniform_bound, xavier_std
from needle.torch.absent import explain_missing_names
from needle.torch.factories import eye, randn, zeros_like
from needle.torch.functions import where
from needle.torch.random import Generator
from needle.torch.tensors import Tensor

__all__ = [
    "calculate_gain", "constant_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_",
    "ones_", "orthogonal_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_",
    "zeros_",
]  # fmt: skip
explain_missing_names(__name__)

_GAINS = GAINS | {"selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS and not nonlinearity.startswith("conv"):
        raise ValueError(f"unknown nonlinearity {nonlinearity!r}")
    return _GAINS.get(nonlinearity, 1)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Private in PyTorch too, but programs call it."""
    if tensor.ndim < 2:
        raise ValueError(f"a weight of shape {tensor.shape} has no fan-in and fan-out")
    receptive_field = math.prod(tensor.shape[2:])
    return tensor.shape[1] * receptive_field, tensor.shape[0] * receptive_field


@ndl.no_grad()
def constant_(tensor: Tensor, val: Any) -> Tensor:
    return tensor.copy_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    return constant_(tensor, eye(*tensor.shape, device=tensor.device))


@ndl.no_grad()
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


@ndl.no_grad()
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """A normal distribution truncated to [a, b], by rejection sampling."""
    mass = (math.erf((b - mean) / std / 2**0.5) - math.erf((a - mean) / std / 2**0.5)) / 2
    if mass < 0.005:
        raise ValueError(f"trunc_normal_: almost none of the distribution lies from {a} to {b}")

    def propose() -> tuple[Tensor, Tensor]:
        """Values, and which of them to reject. Where few normal ones would do, they are uniform."""
        x = zeros_like(tensor)
        if mass > 0.3:
            return normal_(x, mean, std, generator), (x < a) | (x > b)
        peak = min(max(mean, a), b)
        log_ratio = ((peak - mean) ** 2 - (uniform_(x, a, b, generator) - mean) ** 2) / 2 / std**2
        return x, uniform_(zeros_like(x), generator=generator).log() > log_ratio

    values, pending = propose()
    while pending.any():
        others, rejected = propose()
        values, pending = where(pending, others, values), pending & rejected
    return constant_(tensor, values)


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    bound = uniform_bound(xavier_std(*_calculate_fan_in_and_fan_out(tensor), gain))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    std = xavier_std(*_calculate_fan_in_and_fan_out(tensor), gain)
    return normal_(tensor, 0, std, generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor)
    return kaiming_std(fan_in if mode == "fan_in" else fan_out, calculate_gain(nonlinearity, a))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = uniform_bound(_kaiming_std(tensor, a, mode, nonlinearity))
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    sizes = len(tensor), math.prod(tensor.shape[1:])
    values = randn(sizes, dtype=tensor.dtype, generator=generator).double().numpy()
    q, r = np.linalg.qr(values if sizes[0] >= sizes[1] else values.T)
    q *= np.sign(np.diag(r)) * gain  # the signs make the distribution uniform
    return constant_(tensor, (q if q.shape == sizes else q.T).reshape(tensor.shape))
