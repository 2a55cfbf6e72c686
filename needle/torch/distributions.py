"""The two distributions that policies and autoencoders use."""

import math
from typing import Any

import numpy as np

import needle as ndl
from needle.torch.absent import explaining_absence, namespace
from needle.torch.factories import multinomial, randn
from needle.torch.tensors import Size, as_tensor

__all__ = ["Categorical", "Normal"]
__getattr__ = explaining_absence(__name__)


class Categorical:
    """Over the last axis of `probs` or of `logits`, which need not be normalised."""

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("Categorical takes either probs or logits")
        if probs is None:
            self.probs, self.logits = logits.softmax(-1), logits.log_softmax(-1)
        else:
            self.probs, tiny = probs / probs.sum(-1, True), float(np.finfo(probs.dtype).eps)
            self.logits = self.probs.clamp(tiny, 1 - tiny).log()
        self.batch_shape = Size(self.probs.shape[:-1])

    def sample(self, sample_shape: Any = ()) -> Any:
        rows = self.probs.reshape(-1, self.probs.shape[-1])
        drawn = multinomial(rows, math.prod(sample_shape), replacement=True)
        return drawn.T.reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Any) -> Any:
        shape = np.broadcast_shapes(value.shape, self.batch_shape)
        logits = self.logits.expand(*shape, -1)
        return logits.gather(-1, value.long().broadcast_to(shape)[..., None])[..., 0]

    def entropy(self) -> Any:
        finite = self.logits.clamp(min=float(np.finfo(self.logits.dtype).min))
        return -(finite * self.probs).sum(-1)


class Normal:
    mean = property(lambda self: self.loc)
    stddev = property(lambda self: self.scale)
    variance = property(lambda self: self.scale**2)

    def __init__(self, loc: Any, scale: Any) -> None:
        dtype = next((x.dtype for x in (loc, scale) if isinstance(x, ndl.Tensor)), ndl.float32)
        pair: Any = [x if isinstance(x, ndl.Tensor) else as_tensor(x, dtype) for x in (loc, scale)]
        self.batch_shape = Size(np.broadcast_shapes(*(x.shape for x in pair)))
        self.loc, self.scale = (x.expand(self.batch_shape) for x in pair)

    def rsample(self, sample_shape: Any = ()) -> Any:
        """A draw through which gradients pass."""
        noise = randn((*sample_shape, *self.batch_shape), dtype=self.loc.dtype)
        return self.loc + noise * self.scale

    def sample(self, sample_shape: Any = ()) -> Any:
        with ndl.no_grad():
            return self.rsample(sample_shape)

    def log_prob(self, value: Any) -> Any:
        z = (value - self.loc) / self.scale
        return -(z**2 + math.log(2 * math.pi)) / 2 - self.scale.log()

    def entropy(self) -> Any:
        return (1 + math.log(2 * math.pi)) / 2 + self.scale.log()


categorical = namespace("distributions.categorical", Categorical=Categorical)
normal = namespace("distributions.normal", Normal=Normal)
__path__: list[str] = []  # which lets those two be imported
