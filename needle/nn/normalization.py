"""Layers that normalize their input, then scale by `weight` and shift by `bias`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Operand, Tensor, as_tensor
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import floating
from needle.backend.shapes import Sizes, as_shape
from needle.fusion.updates import fused
from needle.nn.module import Layer, Parameter
from needle.ops import normalization as norms
from needle.ops.factories import ones, ones_like, zeros


def _affine(weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """Both, the weight alone, or neither."""
    if bias is None:
        return [] if weight is None else [weight]
    return [ones_like(bias) if weight is None else weight, bias]


def _input(input: Operand, weight: Operand | None) -> Tensor:
    return as_tensor(input, beside=weight if isinstance(weight, Tensor) else None)


def _fitted(op: str, x: Tensor, shape: Shape, **given: Operand | None) -> list[Any]:
    """Check that each tensor given has this shape."""
    results = []
    for name, value in given.items():
        tensor = None if value is None else as_tensor(value, beside=x)
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{op}: for the input {x.shape}, {name} must be {shape}, not {tensor.shape}"
            )
        results.append(tensor)
    return results


def _last_axes(op: str, x: Tensor, shape: Shape) -> Shape:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{op}: the input {x.shape} does not end in {shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


def layer_norm(
    input: Operand,
    normalized_shape: int | Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Layer normalization: (x - mean) / sqrt(variance + eps) * weight + bias.

    The mean and the biased variance are over the last axes, whose sizes are `normalized_shape`.
    """
    x, shape = _input(input, weight), as_shape(normalized_shape)
    axes = _last_axes("LayerNorm", x, shape)
    scale, shift = _fitted("LayerNorm", x, shape, weight=weight, bias=bias)
    return norms.LayerNorm(axes, float(eps))(x, *_affine(scale, shift))


def rms_norm(
    input: Operand,
    normalized_shape: int | Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Tensor:
    """Root mean square normalization: x / sqrt(mean(x^2) + eps) * weight.

    The mean is over the last axes, whose sizes are `normalized_shape`. `eps` defaults to the
    machine epsilon of the dtype.
    """
    x, shape = _input(input, weight), as_shape(normalized_shape)
    axes = _last_axes("RMSNorm", x, shape)
    (scale,) = _fitted("RMSNorm", x, shape, weight=weight)
    x = x.to(floating(x.dtype))
    if eps is None:
        eps = float(np.finfo(x.dtype).eps)
    return norms.RMSNorm(axes, float(eps))(x, *_affine(scale, None))


def group_norm(
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each group of channels in each example of (n, channels, ...)."""
    x = _input(input, weight)
    if x.ndim < 2 or num_groups < 1 or x.size(1) % num_groups:
        raise ValueError(f"GroupNorm: the channels of {x.shape} do not form {num_groups} groups")
    affine = _affine(*_fitted("GroupNorm", x, (x.size(1),), weight=weight, bias=bias))
    settings = num_groups, float(eps)
    return norms.NormalizeGroups(*settings)(x, *norms.GroupMoments(*settings)(x), *affine)


@fused
def _track(momentum: Any, running: Any, batch: Any) -> None:
    running += (batch - running) * momentum


def batch_norm(
    input: Operand,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Batch normalization of (n, channels, ...): (x - mean) / sqrt(variance + eps) * weight + bias.

    The statistics of each channel are the running ones, or with `training` those of the batch.
    Training also updates any running statistics in place, with the unbiased variance:

        running = (1 - momentum) * running + momentum * batch_statistic
    """
    x = _input(input, weight)
    if x.ndim < 2:
        raise ValueError(f"batch_norm: expected (n, channels, ...), not the shape {x.shape}")
    untracked = training and running_mean is None and running_var is None
    if not (untracked or (isinstance(running_mean, Tensor) and isinstance(running_var, Tensor))):
        raise TypeError(
            "batch_norm: running_mean and running_var must be tensors, or in training both None"
        )
    scale, shift, mean, var = _fitted(
        "batch_norm", x, (x.size(1),),
        weight=weight, bias=bias, running_mean=running_mean, running_var=running_var,
    )  # fmt: skip
    if not training:
        mean, var = norms.snapshot(mean), norms.snapshot(var)
        return norms.NormalizeChannels(float(eps))(x, mean, var, *_affine(scale, shift))

    if len(x) * math.prod(x.shape[2:]) < 2:
        raise ValueError(
            f"batch_norm: a batch size of {len(x)} has no variance to train on, in the shape "
            f"{x.shape}; use drop_last=True, or eval()"
        )
    mean, var, divisor = norms.BatchMoments(float(eps))(x)
    if running_mean is not None and running_var is not None:
        share = as_tensor(float(momentum), beside=running_mean)  # so that one plan serves any
        _track([share], [running_mean, running_var], [mean, var])
    return norms.NormalizeBatch(float(eps))(x, mean, divisor, *_affine(scale, shift))


class Normalization(Layer):
    """Holds a `weight` that starts as ones and a `bias` that starts as zeros, or None for each."""

    _optional_parameters = ("weight", "bias")
    weight: Any
    bias: Any

    def _add_parameters(
        self, shape: Sizes, affine: bool, bias: bool, device: DeviceLike, dtype: DTypeLike | None
    ) -> None:
        self.weight = self.bias = None
        if affine:
            self.weight = Parameter(ones(shape, device=device, dtype=dtype))
        if affine and bias:
            self.bias = Parameter(zeros(shape, device=device, dtype=dtype))


class LayerNorm1d(Normalization):
    """Layer normalization: (x - mean) / sqrt(variance + eps) * weight + bias.

    It normalizes over the last axis, of length `dim`, or over the last few if `dim` is a shape.
    `elementwise_affine=False` leaves out the weight and the bias, and `bias=False` only the bias.
    """

    def __init__(
        self,
        dim: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.dim, self.eps = dim, eps
        self._add_parameters(dim, elementwise_affine, bias, device, dtype)

    def forward(self, input: Operand) -> Tensor:
        return layer_norm(input, self.dim, self.weight, self.bias, self.eps)


class RMSNorm(Normalization):
    """Like `LayerNorm1d`, but subtracts no mean and has no bias. See `rms_norm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self._add_parameters(normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Operand) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Normalization):
    """Group normalization of (n, num_channels, ...) inputs, in `num_groups` groups of channels.

    It standardizes each group in each example. With `affine`, each channel has a weight and a bias.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not form {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._add_parameters(num_channels, affine, bias, device, dtype)

    def forward(self, input: Operand) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class RunningNormalization(Normalization):
    """Also holds a `running_mean` and a `running_var` for each channel, or None for each."""

    _absent_from_needle = ("num_batches_tracked",)
    running_mean: Any
    running_var: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if momentum is None:
            raise TypeError(f"{type(self).__name__} has no cumulative average; give a momentum")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.track_running_stats = track_running_stats
        self._add_parameters(num_features, affine, bias, device, dtype)
        for name, start in ("running_mean", zeros), ("running_var", ones):
            values = start(num_features, device=device, dtype=dtype)
            self.register_buffer(name, values if track_running_stats else None)


class BatchNorm1d(RunningNormalization):
    """Batch normalization of (n, channels) or (n, channels, length). `batch_norm` has the formulas.

    Training normalizes each channel by the batch's statistics, and updates `running_mean` and
    `running_var`, which are used instead after `eval()`. A layer made with
    `track_running_stats=False` has neither, and always uses the batch's statistics. Setting that
    attribute to False later freezes them. `affine=False` leaves out the weight and the bias.
    """

    _ndims: tuple[int, ...] = (2, 3)

    def forward(self, input: Operand) -> Tensor:
        return self._normalize(input, self.momentum)

    def _normalize(self, input: Operand, momentum: float) -> Tensor:
        x = _input(input, self.weight)
        if x.ndim not in self._ndims or x.size(1) != self.num_features:
            raise ValueError(
                f"{type(self).__name__}: expected {' or '.join(map(str, self._ndims))} axes, the "
                f"second of length {self.num_features}, not the shape {x.shape}"
            )
        mean, var = self.running_mean, self.running_var
        if self.training and not self.track_running_stats:
            mean = var = None
        from_batch = self.training or mean is None
        return batch_norm(x, mean, var, self.weight, self.bias, from_batch, momentum, self.eps)


class BatchNorm2d(BatchNorm1d):
    """Batch normalization of (n, channels, height, width) images. See `BatchNorm1d`."""

    _ndims = (4,)
