"""The distributions that policies, autoencoders and flows use."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import needle as ndl
from needle.autograd.primitives import OnHost
from needle.backend import HostArray
from needle.ops.decompositions import LowerInverse
from needle.torch import linalg
from needle.torch.absent import explain_missing_names, namespace
from needle.torch.factories import randn
from needle.torch.functions import multinomial
from needle.torch.settings import defaults
from needle.torch.tensors import Size, Tensor, as_tensor

__all__ = [
    "Categorical", "MultivariateNormal", "Normal",
]  # fmt: skip
explain_missing_names(__name__)


def _refuse_invalid(
    requirement: str, is_valid: Callable[[Any], Any], values: HostArray
) -> HostArray:
    if not (valid := is_valid(values)).all():
        raise ValueError(f"{requirement}, not {values[~valid][0]}")
    return np.empty(0)


class _Distribution:
    batch_shape: Size

    def __init__(self, validate_args: bool | None) -> None:
        self._validate_args = validate_args is None or validate_args

    def _require(self, requirement: str, is_valid: Callable[[Any], Any], values: Any) -> None:
        """`is_valid` tests an array's elements. It runs as an op, which `compile` can replay."""
        if self._validate_args:
            OnHost(_refuse_invalid, f"{type(self).__name__}: {requirement}", is_valid)(values)


class Categorical(_Distribution):
    """Over the last axis of `probs` or of `logits`, which need not be normalized."""

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        if (probs is None) == (logits is None):
            raise ValueError("Categorical takes either probs or logits")
        if probs is None:
            self.probs, self.logits = logits.softmax(-1), logits.log_softmax(-1)
            self._require("logits must give probabilities", lambda x: x <= 0, self.logits)
        else:
            self.probs, tiny = probs / probs.sum(-1, True), float(np.finfo(probs.dtype).eps)
            self.logits = self.probs.clamp(tiny, 1 - tiny).log()
            self._require("probs / probs.sum() must be from 0 up", lambda x: x >= 0, self.probs)
        self.batch_shape = Size(self.probs.shape[:-1])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        rows = self.probs if self.probs.ndim <= 2 else self.probs.flatten(0, -2)
        drawn = multinomial(rows, math.prod(sample_shape), replacement=True)
        return (drawn.T if sample_shape else drawn).reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Any) -> Tensor:
        last = self.probs.shape[-1] - 1
        self._require(
            f"a value must be an integer from 0 to {last}",
            lambda x: (x >= 0) & (x <= last) & (np.floor(x) == x),
            value,
        )
        logits, indices = self.logits, value.long()
        if indices.shape != self.batch_shape:
            shape = np.broadcast_shapes(indices.shape, self.batch_shape)
            logits, indices = logits.expand(*shape, -1), indices.broadcast_to(shape)
        return logits.gather(-1, indices.unsqueeze(-1)).view(indices.shape)

    def entropy(self) -> Tensor:
        finite = self.logits.clamp(min=float(np.finfo(self.logits.dtype).min))
        return -(finite * self.probs).sum(-1)


class _Reparameterized(_Distribution):
    rsample: Callable[..., Tensor]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with ndl.no_grad():
            return self.rsample(sample_shape)


class Normal(_Reparameterized):
    """With the mean `loc` and the standard deviation `scale`."""

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        dtype = next((x.dtype for x in (loc, scale) if isinstance(x, ndl.Tensor)), defaults.dtype)
        pair: Any = [x if isinstance(x, ndl.Tensor) else as_tensor(x, dtype) for x in (loc, scale)]
        self.batch_shape = Size(np.broadcast_shapes(*(x.shape for x in pair)))
        self.loc, self.scale = (x.expand(self.batch_shape) for x in pair)
        self._require("loc must be a number", lambda x: ~np.isnan(x), self.loc)
        self._require("scale must be above 0", lambda x: x > 0, self.scale)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale**2

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """A differentiable sample, by the reparameterization trick."""
        noise = randn((*sample_shape, *self.batch_shape), dtype=self.loc.dtype)
        return self.loc + noise * self.scale

    def log_prob(self, value: Any) -> Tensor:
        if isinstance(value, ndl.Tensor):
            self._require("a value must be a number", lambda x: ~np.isnan(x), value)
        z = (value - self.loc) / self.scale
        return -(z**2 + math.log(2 * math.pi)) / 2 - self.scale.log()

    def entropy(self) -> Tensor:
        return (1 + math.log(2 * math.pi)) / 2 + self.scale.log()


class MultivariateNormal(_Reparameterized):
    """Over the last axis. Give a covariance, or its Cholesky factor."""

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        *,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(validate_args)
        if (covariance_matrix is None) == (scale_tril is None):
            raise ValueError("MultivariateNormal takes either covariance_matrix or scale_tril")
        if scale_tril is None:
            asymmetry = (covariance_matrix - covariance_matrix.mT) / covariance_matrix.abs().max()
            self._require("covariance_matrix must be symmetric", lambda x: x < 1e-5, asymmetry)
            scale_tril = linalg.cholesky(covariance_matrix)
        self._require("scale_tril must be 0 above its diagonal", np.logical_not, scale_tril.triu(1))
        self._diagonal = ndl.einsum("...ii->...i", scale_tril)
        self._require("scale_tril's diagonal must be above 0", lambda x: x > 0, self._diagonal)
        self.batch_shape = Size(np.broadcast_shapes(loc.shape[:-1], scale_tril.shape[:-2]))
        self.loc = self.mean = loc.expand(*self.batch_shape, -1)
        self.scale_tril = scale_tril

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype)
        return self.loc + ndl.einsum("...ij,...j->...i", self.scale_tril, noise)

    def log_prob(self, value: Any) -> Tensor:
        if value.shape[-1:] != self.loc.shape[-1:]:
            raise ValueError(f"MultivariateNormal: {value.shape} does not fit {self.loc.shape}")
        z = ndl.einsum("...ij,...j->...i", LowerInverse()(self.scale_tril), value - self.loc)
        return as_tensor(-(z**2 + math.log(2 * math.pi)) / 2 - self._diagonal.log()).sum(-1)


categorical = namespace("distributions.categorical", Categorical=Categorical)
normal = namespace("distributions.normal", Normal=Normal)
__path__: list[str] = []  # makes this a package, so that those can be imported
