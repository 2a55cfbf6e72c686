"""Stochastic gradient descent, as PyTorch defines it."""

from collections.abc import Iterable
from typing import Any

from needle.autograd import Tensor
from needle.fusion.updates import flush, fused
from needle.ops.factories import zeros_like
from needle.optim.groups import Group, Setting
from needle.optim.optimizer import Optimizer
from needle.utils.arguments import explains_arguments


@fused
def _sgd(
    p: Any, g: Any, lr: Any, v: Any = None, momentum: Any = None,
    *, weight_decay: float, nesterov: bool = False,
) -> None:  # fmt: skip
    if weight_decay:
        g = g + weight_decay * p
    if v is not None:
        v[...] = flush(momentum * v + g)
        g = g + momentum * v if nesterov else v
    p -= lr * g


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

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        lr, settings = group.lr.on(p.device), group.entries
        if group.momentum.is_zero:
            return _sgd(p, grad, lr, weight_decay=settings["weight_decay"])
        v, momentum = self._buffer(p, "momentum_buffer"), group.momentum.on(p.device)
        decay, nesterov = settings["weight_decay"], bool(settings["nesterov"])
        _sgd(p, grad, lr, v, momentum, weight_decay=decay, nesterov=nesterov)
