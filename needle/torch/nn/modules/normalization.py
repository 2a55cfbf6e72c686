"""Normalization."""

# A mixin's members take only tensors, where those of needle's layer also take arrays.
# mypy: disable-error-code="misc"
import math
from collections.abc import Callable, Sequence
from typing import Any

import needle as ndl
from needle import nn
from needle.backend.shapes import as_shape
from needle.nn import functional as F
from needle.nn.normalization import RunningNormalization
from needle.torch import layouts
from needle.torch.factories import zeros
from needle.torch.functions import retyped
from needle.torch.layouts import in_format_of
from needle.torch.nn import init
from needle.torch.nn.modules.layer import StatefulLayer, describe
from needle.torch.tensors import Tensor

# These are the same in needle and in PyTorch.
layer_norm = retyped(F.layer_norm)
normalize = retyped(F.normalize)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    y = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return in_format_of(input, y)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each example. The running statistics follow the batch's average."""
    if not use_input_stats:
        y = F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        return layouts.set_layout(y)
    if math.prod(input.shape[2:]) < 2:
        raise ValueError(f"instance_norm: a channel of {input.shape} has no variance")
    y = F.group_norm(input, input.shape[1], weight, bias, eps)
    for running, statistic in (running_mean, ndl.mean), (running_var, ndl.var):
        if running is not None and len(input):
            with ndl.no_grad():
                batch = statistic(input, tuple(range(2, input.ndim))).mean(0)
                running += (batch.reshape(running.shape) - running) * momentum
    return layouts.set_layout(y)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return in_format_of(input, F.group_norm(input, num_groups, weight, bias, eps))


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    return in_format_of(input, F.rms_norm(input, normalized_shape, weight, eps))


class _Normalization(StatefulLayer):
    weight: Any

    def reset_parameters(self) -> None:
        for name, x in [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]:
            if name in ("weight", "running_var"):
                init.ones_(x)
            elif name in ("bias", "running_mean", "num_batches_tracked"):
                init.zeros_(x)


class _NormBase(_Normalization):
    num_features: int
    track_running_stats: bool
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_features, eps, momentum or 0.0, affine, track_running_stats
        super().__init__(*settings, bias=bias, device=device, dtype=dtype)
        self.momentum: Any = momentum
        self.affine = affine
        count = zeros((), dtype=ndl.int64, device=device) if track_running_stats else None
        self.register_buffer("num_batches_tracked", count)

    def extra_repr(self) -> str:
        names = "eps", "momentum", "affine", "bias", "track_running_stats"
        return describe(self, *names, leading=[self.num_features])


class _BatchNorm(_NormBase):
    """With a `momentum` of None, the running statistics are the mean of all the batches' so far."""

    _normalize: Callable[..., Tensor]

    def forward(self, input: Tensor) -> Tensor:
        momentum = self.momentum
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            if momentum is None:
                momentum = 1 / int(self.num_batches_tracked)
        return in_format_of(input, self._normalize(input, momentum))


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """Batch normalization of (batch, channels) or (batch, channels, length)."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """Batch normalization of (batch, channels, height, width)."""


class _InstanceNorm(_NormBase, RunningNormalization):
    _ndim: int  # of a batch

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (self._ndim - 1, self._ndim):
            raise ValueError(
                f"{type(self).__name__}: expected {self._ndim} axes, or one less for a single "
                f"example, not the shape {input.shape}"
            )
        batch = input if input.ndim == self._ndim else input[None]
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        from_input = self.training or not self.track_running_stats
        y = instance_norm(batch, *tensors, from_input, self.momentum or 0.0, self.eps)
        return y if batch is input else y[0]


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each (channels, length) sequence."""

    _ndim = 3


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each (channels, height, width) image."""

    _ndim = 4


class LayerNorm(_Normalization, nn.LayerNorm1d):
    """Normalizes over the last axes, whose shape is `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = normalized_shape, eps, elementwise_affine, bias
        super().__init__(*settings, device=device, dtype=dtype)
        self.elementwise_affine = elementwise_affine

    @property
    def normalized_shape(self) -> tuple[int, ...]:
        return as_shape(self.dim)

    def extra_repr(self) -> str:
        return describe(self, "eps", "elementwise_affine", "bias", leading=[self.normalized_shape])


class GroupNorm(_Normalization, nn.GroupNorm):
    """Normalizes over each group of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_groups, num_channels, eps, affine
        super().__init__(*settings, bias=bias, device=device, dtype=dtype)
        self.affine = affine

    def forward(self, input: Tensor) -> Tensor:
        return in_format_of(input, super().forward(input))

    def extra_repr(self) -> str:
        return describe(self, "eps", "affine", "bias", leading=(self.num_groups, self.num_channels))


class RMSNorm(_Normalization, nn.RMSNorm):
    """Divides by the root mean square over the last axes."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device=device, dtype=dtype)
        self.elementwise_affine = elementwise_affine

    def forward(self, x: Tensor) -> Tensor:
        return in_format_of(x, super().forward(x))

    def extra_repr(self) -> str:
        return describe(self, "eps", "elementwise_affine", leading=[self.normalized_shape])
