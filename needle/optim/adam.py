"""Adam and AdamW, as PyTorch defines them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.backend import DType
from needle.backend.dtypes import float64
from needle.fusion.updates import Symbol, flush, fused, sqrt
from needle.ops.factories import zeros, zeros_like
from needle.optim.groups import Group, Setting
from needle.optim.optimizer import Optimizer, Tensors
from needle.utils.arguments import explains_arguments


@fused
def _adam(
    lr: Any, beta1: Any, p: Any, g: Any, m: Any, v: Any, t: Any,
    *, beta2: float, eps: float, weight_decay: float, decoupled: bool, dtype: DType,
) -> None:  # fmt: skip
    # Correcting lr and eps for the bias gives the same step as correcting m and v, with less work.
    t += 1
    correction = sqrt(1 - beta2**t)
    step_size = lr * correction / (1 - beta1**t)

    if weight_decay and decoupled:
        p -= lr * weight_decay * p
    elif weight_decay:
        g = g + weight_decay * p
    m[...] = flush(beta1 * m + (1 - beta1) * g)
    v[...] = second_moment(beta2 * v + (1 - beta2) * g * g, g, eps * math.sqrt(1 - beta2), dtype)
    p -= step_size * (m / (sqrt(v) + eps * correction))


def second_moment(v: Any, g: Any, eps: float, dtype: DType) -> Symbol:
    """The value of `v` to keep, for a step that divides by sqrt(v) + eps.

    It is flushed to 0 if eps hides that. Otherwise it stays above 0 wherever g is not 0, so that
    an underflow cannot make the step m / eps.
    """
    limits = np.finfo(dtype)
    if eps * float(limits.eps) > math.sqrt(limits.tiny):
        return flush(v)
    return Symbol(
        "maximum", v, Symbol("minimum", Symbol("abs", g), float(limits.smallest_subnormal))
    )


@explains_arguments
class Adam(Optimizer):
    """Steps along the mean of the gradients, in units of their root mean square. At step t:

    g = grad + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2
    p -= lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)
    """

    betas, eps, weight_decay = Setting(), Setting(), Setting()
    _decouples_decay = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        step = zeros((), dtype=float64, device=p.device)
        return {"step": step, "exp_avg": zeros_like(p), "exp_avg_sq": zeros_like(p)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device, settings = params[0].device, group.entries
        _adam(
            [group.lr.on(device), group.beta1.on(device)],
            params, grads, *self._buffers(params, "exp_avg", "exp_avg_sq", "step"),
            beta2=group.beta2, eps=settings["eps"], weight_decay=settings["weight_decay"],
            decoupled=self._decouples_decay, dtype=params[0].dtype,
        )  # fmt: skip


@explains_arguments
class AdamW(Adam):
    """Adam that keeps weight decay out of the gradient: first, p -= lr * weight_decay * p."""

    _decouples_decay = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
