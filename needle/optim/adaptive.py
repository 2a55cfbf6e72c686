"""RMSprop and Adadelta: Adam's forerunners, which also scale each step by recent gradients."""

from collections.abc import Iterable
from typing import Any

from needle import ops
from needle.autograd import Tensor, as_tensor
from needle.ops.factories import zeros_like
from needle.optim.groups import Group, Setting
from needle.optim.moves import (
    average_square_,
    average_square_beside_eps_,
    blend_,
    descend_,
    plus,
    scale_and_add_,
)
from needle.optim.optimizer import Optimizer
from needle.utils.arguments import explains_arguments


def _fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return float(value)


def _slope(p: Tensor, grad: Tensor, group: Group) -> Tensor:
    g = -grad if group["maximize"] else grad
    return plus(g, group["weight_decay"], p) if group["weight_decay"] else g


@explains_arguments
class RMSprop(Optimizer):
    """Steps along the gradient, in units of its recent root mean square.

    g = grad + weight_decay * p
    v = alpha * v + (1 - alpha) * g^2
    b = momentum * b + g / (sqrt(v) + eps)
    p -= lr * b

    With `centered`, the root is of v less the square of g's running mean: of its variance.
    """

    alpha, eps, weight_decay, momentum = Setting(), Setting(), Setting(), Setting()
    centered, maximize = Setting(), Setting()
    _made_when_needed = ("grad_avg", "momentum_buffer")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,  # PyTorch has `capturable` here
        maximize: bool = False,
    ) -> None:
        settings = dict(lr=lr, alpha=_fraction("alpha", alpha), eps=eps, weight_decay=weight_decay)
        settings.update(momentum=momentum, centered=centered, maximize=maximize)
        super().__init__(params, settings)

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        state = {"square_avg": zeros_like(p)}
        if group["centered"]:
            state["grad_avg"] = zeros_like(p)
        if not group.momentum.is_zero:
            state["momentum_buffer"] = zeros_like(p)
        return state

    def _kept(self, p: Tensor, name: str) -> Tensor:
        state = self.state_beside(p)
        if name not in state:  # its setting was switched on later
            state[name] = zeros_like(p)
        return state[name]

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        alpha, eps = float(group["alpha"]), group["eps"]
        g, v = _slope(p, grad, group), self._kept(p, "square_avg")
        average_square_beside_eps_(v, alpha, g, eps)
        if group["centered"]:
            mean = self._kept(p, "grad_avg")
            blend_(mean, as_tensor(alpha, beside=p), as_tensor(1 - alpha, beside=p), g)
            v = ops.relu(v - mean * mean)  # rounding can take it below 0
        step = g / (ops.sqrt(v) + eps)
        if not group.momentum.is_zero:
            b = self._kept(p, "momentum_buffer")
            scale_and_add_(b, group.momentum.on(p.device), step)
            step = b
        descend_(p, group.rate.on(p.device), step)


@explains_arguments
class Adadelta(Optimizer):
    """RMSprop whose steps are in units of the recent steps, so that `lr` can stay at 1.

    g = grad + weight_decay * p
    v = rho * v + (1 - rho) * g^2
    delta = sqrt((u + eps) / (v + eps)) * g
    u = rho * u + (1 - rho) * delta^2
    p -= lr * delta
    """

    rho, eps, weight_decay, maximize = Setting(), Setting(), Setting(), Setting()

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,  # PyTorch has `foreach` here
        maximize: bool = False,
    ) -> None:
        settings = dict(lr=lr, rho=_fraction("rho", rho), eps=eps, weight_decay=weight_decay)
        super().__init__(params, settings | {"maximize": maximize})

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        return {"square_avg": zeros_like(p), "acc_delta": zeros_like(p)}

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        state, rho, eps = self.state_beside(p), float(group["rho"]), group["eps"]
        g, v, u = _slope(p, grad, group), state["square_avg"], state["acc_delta"]
        average_square_(v, rho, g)
        delta = ops.sqrt((u + eps) / (v + eps)) * g
        average_square_(u, rho, delta)
        descend_(p, group.rate.on(p.device), delta)
