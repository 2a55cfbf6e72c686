"""The update rules. They follow PyTorch's, and call kernels that write in place."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from needle.arrays import float64
from needle.autograd import Tensor
from needle.backend import Array
from needle.factories import zeros, zeros_like
from needle.optim.optimizer import Group, Optimizer, Setting


def _plus(p: Tensor, a: Array, factor: float, b: Array) -> Array:
    """a + factor * b"""
    out = p.device.empty(p.shape, p.dtype)
    p.device.map("descend", out, a, b, -factor)
    return out


class SGD(Optimizer):
    """g = grad + weight_decay * p;  v = momentum * v + g;  p -= lr * v

    With `nesterov`, p -= lr * (g + momentum * v).
    """

    momentum, weight_decay, nesterov = Setting(), Setting(), Setting()

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params, dict(lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
        )

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        return {"momentum_buffer": zeros_like(p)} if group["momentum"] else {}

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        w, g, settings = p._array, grad._array, group.entries
        if weight_decay := settings["weight_decay"]:
            g = _plus(p, g, weight_decay, w)
        if momentum := settings["momentum"]:
            if not self.state[p]:  # momentum was switched on later
                self.state[p] = self.new_state(p, group)
            v = self.state[p]["momentum_buffer"]._array
            p.device.map("decay", v, v, g, momentum, 1.0)
            g = _plus(p, g, momentum, v) if settings["nesterov"] else v
        p.device.map("descend", w, w, g, group.rate)


class Adam(Optimizer):
    """p -= lr * m / (sqrt(v) + eps), for bias-corrected running means m of g and v of g^2.

    Here g = grad + weight_decay * p.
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

    def decay(self, p: Tensor, g: Array, group: Group) -> Array:
        return _plus(p, g, group["weight_decay"], p._array)

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        device, w, (beta1, beta2) = p.device, p._array, group["betas"]
        t, m, v = (x._array for x in self.state[p].values())
        # The bias corrections fold into lr and eps. They are kernels so that a replay counts too.
        device.map("add", t, t, 1)
        corrections = device.apply("power", np.array([beta1, beta2]), t)
        device.map("subtract", corrections, 1, corrections)
        root = device.apply("sqrt", corrections[1, ...])
        rate = device.apply(
            "divide", device.apply("multiply", group.rate, root), corrections[0, ...], dtype=p.dtype
        )
        eps = device.apply("multiply", root, np.array(group["eps"]), dtype=p.dtype)

        g = self.decay(p, grad._array, group) if group["weight_decay"] else grad._array
        device.map("decay", m, m, g, beta1, 1 - beta1)
        device.map("decay_square", v, v, g, beta2, 1 - beta2)
        device.map("adam", w, w, m, v, rate, eps)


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

    def decay(self, p: Tensor, g: Array, group: Group) -> Array:
        shrink = p.device.apply("multiply", group.rate, np.array(group["weight_decay"]))
        p.device.map("descend", p._array, p._array, p._array, shrink)
        return g
