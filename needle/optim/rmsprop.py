"""RMSprop and Adadelta: Adam's forerunners, which also scale each step by recent gradients."""

from collections.abc import Iterable
from typing import Any

from needle.autograd import Tensor
from needle.backend import DType
from needle.fusion.updates import Symbol, flush, fused, sqrt
from needle.ops.factories import zeros_like
from needle.optim.adam import second_moment
from needle.optim.groups import Group, Setting
from needle.optim.optimizer import Optimizer, Tensors
from needle.utils.arguments import explains_arguments


def _fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return float(value)


def _direction(p: Any, grad: Any, weight_decay: float, maximize: bool) -> Any:
    g = -1 * grad if maximize else grad
    return g + weight_decay * p if weight_decay else g


@fused
def _rmsprop(
    lr: Any, momentum: Any, p: Any, grad: Any, v: Any, *buffers: Any, has_momentum: bool,
    centered: bool, alpha: float, eps: float, weight_decay: float, maximize: bool, dtype: DType,
) -> None:  # fmt: skip
    g = _direction(p, grad, weight_decay, maximize)
    v[...] = second_moment(alpha * v + (1 - alpha) * g * g, g, eps, dtype)
    if centered:
        mean = buffers[0]
        mean[...] = flush(alpha * mean + (1 - alpha) * g)
        v = Symbol("relu", v - mean * mean)  # rounding can take it below 0
    step = g / (sqrt(v) + eps)
    if has_momentum:
        b = buffers[-1]
        b[...] = flush(momentum * b + step)
        step = b
    p -= lr * step


@fused
def _adadelta(
    lr: Any, p: Any, grad: Any, v: Any, u: Any,
    *, rho: float, eps: float, weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    g = _direction(p, grad, weight_decay, maximize)
    v[...] = flush(rho * v + (1 - rho) * g * g)
    delta = sqrt((u + eps) / (v + eps)) * g
    u[...] = flush(rho * u + (1 - rho) * delta * delta)
    p -= lr * delta


def _buffer_names(group: Group) -> list[str]:
    names = ["square_avg"]
    if group["centered"]:
        names.append("grad_avg")
    if not group.momentum.is_zero:
        names.append("momentum_buffer")
    return names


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
        return {name: zeros_like(p) for name in _buffer_names(group)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device = params[0].device
        _rmsprop(
            [group.lr.on(device), group.momentum.on(device)],
            params, grads, *self._buffers(params, *_buffer_names(group)),
            has_momentum=not group.momentum.is_zero, centered=bool(group["centered"]),
            alpha=float(group["alpha"]), eps=group["eps"], weight_decay=group["weight_decay"],
            maximize=bool(group["maximize"]), dtype=params[0].dtype,
        )  # fmt: skip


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

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        _adadelta(
            [group.lr.on(params[0].device)],
            params, grads, *self._buffers(params, "square_avg", "acc_delta"),
            rho=float(group["rho"]), eps=group["eps"], weight_decay=group["weight_decay"],
            maximize=bool(group["maximize"]),
        )  # fmt: skip
