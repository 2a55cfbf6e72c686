"""The update rules, which follow PyTorch's."""

from collections.abc import Iterable
from typing import Any

from needle.autograd import Tensor, as_tensor
from needle.backend.dtypes import float64
from needle.ops.factories import zeros, zeros_like
from needle.optim.groups import Group, Setting
from needle.optim.moves import (
    adam_step_,
    average_square_beside_eps_,
    blend_,
    count_,
    descend_,
    plus,
    scale_and_add_,
    unbias,
)
from needle.optim.optimizer import Optimizer
from needle.utils.arguments import explains_arguments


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
        settings = group.entries
        if weight_decay := settings["weight_decay"]:
            grad = plus(grad, weight_decay, p)
        if not group.momentum.is_zero:
            if "momentum_buffer" not in self.state[p]:  # it was switched on later
                self.state[p].update(self.new_state(p, group))
            v, momentum = self.state_beside(p)["momentum_buffer"], group.momentum.on(p.device)
            scale_and_add_(v, momentum, grad)
            grad = plus(grad, momentum, v) if settings["nesterov"] else v
        descend_(p, group.rate.on(p.device), grad)


@explains_arguments
class Adam(Optimizer):
    """Steps along the mean of the gradients, in units of their root mean square. At step t:

    g = grad + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2
    p -= lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)
    """

    betas, eps, weight_decay = Setting(), Setting(), Setting()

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

    def decay(self, p: Tensor, grad: Tensor, group: Group) -> Tensor:
        """Apply weight decay, and return the gradient to follow."""
        return plus(grad, group["weight_decay"], p)

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        state, beta1, beta2 = self.state_beside(p), group.beta1.on(p.device), group.beta2
        t, m, v = state["step"], state["exp_avg"], state["exp_avg_sq"]
        count_(t)
        # m and v start at zero, and so are too small at first. Correcting lr and eps for that
        # gives the same step as correcting m and v, and takes no pass over them.
        lr = unbias(group.rate.on(p.device), t, beta1, beta2)
        eps = unbias(as_tensor(group["eps"], beside=t), t, as_tensor(0, beside=t), beta2)

        g = self.decay(p, grad, group) if group["weight_decay"] else grad
        blend_(m, beta1, group.one_minus_beta1.on(p.device), g)
        average_square_beside_eps_(v, beta2, g, group["eps"] * (1 - beta2) ** 0.5)
        adam_step_(p, lr, m, v, eps)


@explains_arguments
class AdamW(Adam):
    """Adam that keeps weight decay out of the gradient: first, p -= lr * weight_decay * p."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def decay(self, p: Tensor, grad: Tensor, group: Group) -> Tensor:
        descend_(p, group.rate.on(p.device) * group["weight_decay"], p)
        return grad
