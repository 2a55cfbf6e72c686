"""Layers that standardise their input, then scale by `weight` and shift by `bias`."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor
from needle.autograd.modes import no_grad
from needle.backend.devices import DeviceLike
from needle.backend.shapes import as_shape
from needle.nn.functional import standardise
from needle.nn.layer import Layer
from needle.nn.module import Parameter
from needle.ops.factories import ones, zeros


class LayerNorm1d(Layer):
    """(x - mean) / sqrt(variance + eps), over the last axis, or the last few if given a shape."""

    def __init__(
        self,
        dim: int | Sequence[int],
        eps: float = 1e-5,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.dim, self.eps = dim, eps
        self.weight = Parameter(ones(as_shape(dim), device=device, dtype=dtype))
        self.bias = Parameter(zeros(as_shape(dim), device=device, dtype=dtype))

    def forward(self, input: Operand) -> Tensor:
        x, shape = as_tensor(input, beside=self.weight), self.weight.shape
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"LayerNorm: the input {x.shape} does not end in {shape}")
        return standardise(x, tuple(range(-len(shape), 0)), self.eps)[0] * self.weight + self.bias


class BatchNorm1d(Layer):
    """Standardises each channel of (n, channels) or (n, channels, length) over the batch.

    Training moves `running_mean` and the unbiased `running_var` by `momentum`; `eval()` uses them.
    Setting `track_running_stats` to False holds them still.
    """

    _ndims: tuple[int, ...] = (2, 3)
    _absent_from_needle = ("num_batches_tracked",)
    track_running_stats = True
    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if momentum is None:
            raise TypeError(f"{type(self).__name__} has no cumulative average; give a momentum")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = Parameter(ones(num_features, device=device, dtype=dtype))
        self.bias = Parameter(zeros(num_features, device=device, dtype=dtype))
        self.register_buffer("running_mean", zeros(num_features, device=device, dtype=dtype))
        self.register_buffer("running_var", ones(num_features, device=device, dtype=dtype))

    def forward(self, input: Operand) -> Tensor:
        x, name = as_tensor(input, beside=self.weight), type(self).__name__
        if x.ndim not in self._ndims or x.shape[1] != self.num_features:
            raise ValueError(
                f"{name}: expected {' or '.join(map(str, self._ndims))} axes, the second of "
                f"length {self.num_features}, not the shape {x.shape}"
            )
        channels = (-1,) + (1,) * (x.ndim - 2)
        if self.training:
            if (count := x.numel() // self.num_features) < 2:
                raise ValueError(
                    f"{name}: a batch size of {len(x)} has no variance to train on, in the shape "
                    f"{x.shape}; use drop_last=True, or eval()"
                )
            x, mean, variance = standardise(x, (0, *range(2, x.ndim)), self.eps)
            if self.track_running_stats:
                with no_grad():
                    self.running_mean.add_((mean.flatten() - self.running_mean) * self.momentum)
                    unbiased = variance.flatten() * (count / (count - 1))
                    self.running_var.add_((unbiased - self.running_var) * self.momentum)
        else:
            scale = 1 / ops.sqrt(self.running_var + self.eps)
            x = (x + (-self.running_mean).reshape(channels)) * scale.reshape(channels)
        return x * self.weight.reshape(channels) + self.bias.reshape(channels)


class BatchNorm2d(BatchNorm1d):
    """BatchNorm1d for (n, channels, height, width) images."""

    _ndims = (4,)
