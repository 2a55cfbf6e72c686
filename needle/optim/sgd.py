"""Stochastic gradient descent, as PyTorch defines it."""

from collections.abc import Iterable
from typing import Any

from needle.autograd import Tensor
from needle.fusion.updates import flush, fused
from needle.ops.factories import zeros_like
from needle.optim.groups import Group, Setting
from needle.optim.optimizer import Optimizer, Tensors
from needle.utils.arguments import explains_arguments


@fused
def _sgd(lr: Any, p: Any, g: Any, *, weight_decay: float) -> None:
    if weight_decay:
        g = g + weight_decay * p
    p -= lr * g


@fused
def _sgd_with_momentum(
    lr: Any, momentum: Any, p: Any, g: Any, v: Any, *, weight_decay: float, nesterov: bool
) -> None:
    if weight_decay:
        g = g + weight_decay * p
    v[...] = flush(momentum * v + g)
    p -= lr * (g + momentum * v if nesterov else v)


@explains_arguments
class SGD(Optimizer):
    """g = grad + weight_decay * p;  v = momentum * v + g;  p -= lr * v

    With `nesterov`, p -= lr * (g + momentum * v).
    """

    momentum, weight_decay, nesterov = Setting(), Setting(), Setting()
    _made_when_needed = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,  # PyTorch has `dampening` here
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        settings = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, settings)

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        return {} if group.momentum.is_zero else {"momentum_buffer": zeros_like(p)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device, settings = params[0].device, group.entries
        if group.momentum.is_zero:
            return _sgd([group.lr.on(device)], params, grads, weight_decay=settings["weight_decay"])
        _sgd_with_momentum(
            [group.lr.on(device), group.momentum.on(device)],
            params, grads, *self._buffers(params, "momentum_buffer"),
            weight_decay=settings["weight_decay"], nesterov=bool(settings["nesterov"]),
        )  # fmt: skip
