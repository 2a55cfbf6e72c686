"""Adagrad, RMSprop and Adadelta: Adam's forerunners, which scale a step by past gradients."""

from collections.abc import Iterable
from typing import Any

from needle.autograd import Tensor
from needle.backend import DType
from needle.fusion.updates import Symbol, flush, fused, sqrt
from needle.ops.factories import full, zeros_like
from needle.optim.adam import second_moment
from needle.optim.groups import Group, Setting
from needle.optim.optimizer import Optimizer, Tensors, step_counter
from needle.optim.sgd import direction
from needle.utils.arguments import explains_arguments

_NO_STEPS = {"step": 0}


def _fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return float(value)


@fused
def _adagrad(
    lr: Any, p: Any, grad: Any, t: Any, s: Any,
    *, lr_decay: float, eps: float, weight_decay: float, maximize: bool, dtype: DType,
) -> None:  # fmt: skip
    t += 1
    step_size = lr / (1 + (t - 1) * lr_decay) if lr_decay else lr
    g = direction(p, grad, weight_decay, maximize)
    s[...] = second_moment(s + g * g, g, eps, dtype)
    p -= step_size * (g / (sqrt(s) + eps))


@fused
def _rmsprop(
    lr: Any, momentum: Any, p: Any, grad: Any, t: Any, v: Any, *buffers: Any, has_momentum: bool,
    centered: bool, alpha: float, eps: float, weight_decay: float, maximize: bool, dtype: DType,
) -> None:  # fmt: skip
    t += 1  # only for PyTorch, which needs the count in a checkpoint
    g = direction(p, grad, weight_decay, maximize)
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
    lr: Any, p: Any, grad: Any, t: Any, v: Any, u: Any,
    *, rho: float, eps: float, weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    t += 1
    g = direction(p, grad, weight_decay, maximize)
    v[...] = flush(rho * v + (1 - rho) * g * g)
    delta = sqrt((u + eps) / (v + eps)) * g
    u[...] = flush(rho * u + (1 - rho) * delta * delta)
    p -= lr * delta


@explains_arguments
class Adagrad(Optimizer):
    """The Adagrad optimizer, which scales each step by all past squared gradients. At step t:

        g = grad + weight_decay * p
        s = s + g^2
        p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    The sum s starts at `initial_accumulator_value`.
    """

    lr_decay, weight_decay, initial_accumulator_value = Setting(), Setting(), Setting()
    eps, maximize = Setting(), Setting()

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,  # PyTorch has `foreach` here
        maximize: bool = False,
    ) -> None:
        settings = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        settings.update(initial_accumulator_value=initial_accumulator_value, maximize=maximize)
        super().__init__(params, settings)

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        start = full(p.shape, group["initial_accumulator_value"], dtype=p.dtype, device=p.device)
        return {"step": step_counter(p), "sum": start}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        _adagrad(
            [group.lr.on(params[0].device)],
            params, grads, *self._buffers(params, "step", "sum"),
            lr_decay=group["lr_decay"], eps=group["eps"], weight_decay=group["weight_decay"],
            maximize=bool(group["maximize"]), dtype=params[0].dtype,
        )  # fmt: skip


def _buffer_names(group: Group) -> list[str]:
    names = ["square_avg"]
    if group["centered"]:
        names.append("grad_avg")
    if not group.momentum.is_zero:
        names.append("momentum_buffer")
    return names


@explains_arguments
class RMSprop(Optimizer):
    """The RMSprop optimizer, which scales each step by a moving average of squared gradients.

        g = grad + weight_decay * p
        v = alpha * v + (1 - alpha) * g^2
        b = momentum * b + g / (sqrt(v) + eps)
        p -= lr * b

    With `centered`, the root is of the gradient's variance: v minus the squared moving average of
    g.
    """

    alpha, eps, weight_decay, momentum = Setting(), Setting(), Setting(), Setting()
    centered, maximize = Setting(), Setting()
    _made_when_needed = ("grad_avg", "momentum_buffer")
    _if_not_saved = _NO_STEPS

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
        return {"step": step_counter(p)} | {name: zeros_like(p) for name in _buffer_names(group)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device = params[0].device
        _rmsprop(
            [group.lr.on(device), group.momentum.on(device)],
            params, grads, *self._buffers(params, "step", *_buffer_names(group)),
            has_momentum=not group.momentum.is_zero, centered=bool(group["centered"]),
            alpha=float(group["alpha"]), eps=group["eps"], weight_decay=group["weight_decay"],
            maximize=bool(group["maximize"]), dtype=params[0].dtype,
        )  # fmt: skip


@explains_arguments
class Adadelta(Optimizer):
    """The Adadelta optimizer, which is like RMSprop, but also scales by the size of recent steps.

        g = grad + weight_decay * p
        v = rho * v + (1 - rho) * g^2
        delta = sqrt((u + eps) / (v + eps)) * g
        u = rho * u + (1 - rho) * delta^2
        p -= lr * delta

    The learning rate can therefore usually stay at 1.
    """

    rho, eps, weight_decay, maximize = Setting(), Setting(), Setting(), Setting()
    _if_not_saved = _NO_STEPS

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
        return {"step": step_counter(p), "square_avg": zeros_like(p), "acc_delta": zeros_like(p)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        _adadelta(
            [group.lr.on(params[0].device)],
            params, grads, *self._buffers(params, "step", "square_avg", "acc_delta"),
            rho=float(group["rho"]), eps=group["eps"], weight_decay=group["weight_decay"],
            maximize=bool(group["maximize"]),
        )  # fmt: skip
