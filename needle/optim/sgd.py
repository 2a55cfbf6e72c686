"""Stochastic gradient descent, as PyTorch defines it."""

from collections.abc import Iterable
from typing import Any

from needle.autograd import Tensor
from needle.fusion.updates import flush, fused
from needle.ops.factories import zeros_like
from needle.optim.groups import Group, Setting
from needle.optim.optimizer import Optimizer, Tensors
from needle.utils.arguments import explains_arguments


def direction(p: Any, grad: Any, weight_decay: float, maximize: bool) -> Any:
    """The g of an update's formula: the gradient of what is minimized, with its L2 penalty."""
    g = -1 * grad if maximize else grad
    return g + weight_decay * p if weight_decay else g


@fused
def _sgd(lr: Any, p: Any, grad: Any, *, weight_decay: float, maximize: bool) -> None:
    p -= lr * direction(p, grad, weight_decay, maximize)


@fused
def _sgd_with_momentum(
    lr: Any, momentum: Any, p: Any, grad: Any, v: Any,
    *, dampening: float, weight_decay: float, nesterov: bool, maximize: bool,
) -> None:  # fmt: skip
    g = direction(p, grad, weight_decay, maximize)
    v[...] = flush(momentum * v + ((1 - dampening) * g if dampening else g))
    p -= lr * (g + momentum * v if nesterov else v)


@explains_arguments
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and weight decay.

        g = grad + weight_decay * p
        v = momentum * v + (1 - dampening) * g
        p -= lr * v

    At the first step, v = g. With `nesterov`, the last line is p -= lr * (g + momentum * v).
    `maximize` negates the gradient, for gradient ascent.
    """

    momentum, dampening, weight_decay = Setting(), Setting(), Setting()
    nesterov, maximize = Setting(), Setting()
    _made_when_needed = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,  # PyTorch has `dampening` here, and the course `weight_decay`
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
    ) -> None:
        settings = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, settings | {"nesterov": nesterov, "maximize": maximize})

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        if group.momentum.is_zero or group["dampening"]:  # having no buffer marks the first step
            return {}
        return {"momentum_buffer": zeros_like(p)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device, settings = params[0].device, group.entries
        decay, maximize = settings["weight_decay"], bool(settings["maximize"])
        if group.momentum.is_zero:
            return _sgd([group.lr.on(device)], params, grads, weight_decay=decay, maximize=maximize)

        def update(params: Tensors, grads: Tensors, dampening: float) -> None:
            _sgd_with_momentum(
                [group.lr.on(device), group.momentum.on(device)],
                params, grads, *self._buffers(params, "momentum_buffer"), dampening=dampening,
                weight_decay=decay, nesterov=bool(settings["nesterov"]), maximize=maximize,
            )  # fmt: skip

        dampening = float(settings["dampening"])
        if not dampening or all(map(self._has_momentum, params)):
            return update(params, grads, dampening)
        for p, grad in zip(params, grads, strict=True):
            update([p], [grad], dampening if self._has_momentum(p) else 0.0)

    def _has_momentum(self, p: Tensor) -> bool:
        return "momentum_buffer" in self.state.get(p, ())
