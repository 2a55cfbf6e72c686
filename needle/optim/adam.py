"""Adam and AdamW, as PyTorch defines them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.backend import DType
from needle.fusion.updates import Symbol, flush, fused, sqrt
from needle.ops.factories import zeros_like
from needle.optim.groups import Group, Setting
from needle.optim.optimizer import Optimizer, Tensors, step_counter
from needle.optim.sgd import direction
from needle.utils.arguments import explains_arguments


@fused
def _adam(
    lr: Any, beta1: Any, p: Any, grad: Any, t: Any, m: Any, v: Any, v_max: Any = None,
    *, beta2: float, eps: float, weight_decay: float, decoupled: bool, maximize: bool, dtype: DType,
) -> None:  # fmt: skip
    # Correcting lr and eps for the bias gives the same step as correcting m and v, with less work.
    t += 1
    correction = sqrt(1 - beta2**t)
    step_size = lr * correction / (1 - beta1**t)

    if weight_decay and decoupled:
        p -= lr * weight_decay * p
    g = direction(p, grad, 0 if decoupled else weight_decay, maximize)
    m[...] = flush(beta1 * m + (1 - beta1) * g)
    v[...] = second_moment(beta2 * v + (1 - beta2) * g * g, g, eps * math.sqrt(1 - beta2), dtype)
    if v_max is not None:
        v_max[...] = Symbol("maximum", v_max, v)
        v = v_max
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


def _buffer_names(group: Group) -> tuple[str, ...]:
    names = "exp_avg", "exp_avg_sq"
    return (*names, "max_exp_avg_sq") if group.entries["amsgrad"] else names


@explains_arguments
class Adam(Optimizer):
    """The Adam optimizer, which scales each step by running moments of the gradient. At step t:

        g = grad + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p -= lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    With `amsgrad`, the last line uses the largest v so far. `maximize` negates the gradient, and
    `decoupled_weight_decay` gives `AdamW`.
    """

    betas, eps, weight_decay = Setting(), Setting(), Setting()
    amsgrad, maximize, decoupled_weight_decay = Setting(), Setting(), Setting()
    _made_when_needed = ("max_exp_avg_sq",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        settings.update(maximize=maximize, decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, settings)

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        return {"step": step_counter(p)} | {name: zeros_like(p) for name in _buffer_names(group)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device, settings = params[0].device, group.entries
        _adam(
            [group.lr.on(device), group.beta1.on(device)],
            params, grads, *self._buffers(params, "step", *_buffer_names(group)),
            beta2=group.beta2, eps=settings["eps"], weight_decay=settings["weight_decay"],
            decoupled=bool(settings["decoupled_weight_decay"]),
            maximize=bool(settings["maximize"]), dtype=params[0].dtype,
        )  # fmt: skip


@explains_arguments
class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the weights and stays out of the gradient.

    Each step first computes p -= lr * weight_decay * p, and then Adam's update.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *settings, maximize=maximize, decoupled_weight_decay=True)

    def _settings_to_load(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return super()._settings_to_load(saved) | {"decoupled_weight_decay": True}
