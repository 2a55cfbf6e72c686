"""Learning-rate schedules. Call `step()` once an epoch."""

import math
from collections.abc import Mapping
from typing import Any

from needle.optim.optimizer import Optimizer
from needle.utils.arguments import explains_arguments
from needle.utils.reprs import with_settings


class LRScheduler:
    def __init__(self, optimizer: Optimizer) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"a schedule takes an optimizer, not {type(optimizer).__name__}")
        self.optimizer, self.last_epoch = optimizer, 0
        self.base_lrs = self.last_lrs = self.get_last_lr()

    def __repr__(self) -> str:
        return with_settings(self, self.state_dict())

    def next_lr(self, lr: float, base_lr: float) -> float:
        """A group's rate for `last_epoch`, from its rate so far and its first rate."""
        raise NotImplementedError

    def step(self) -> None:
        """Move on one epoch."""
        self.last_epoch += 1
        self._apply(
            [self.next_lr(*lrs) for lrs in zip(self.get_last_lr(), self.base_lrs, strict=True)]
        )

    def _apply(self, lrs: list[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr
        self.last_lrs = lrs

    def get_last_lr(self) -> list[float]:
        """Each group's current rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The settings and the position in the schedule."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Return to a `state_dict`, and set the optimizer's rates to match."""
        if odd := saved.keys() ^ self.state_dict().keys():
            raise ValueError(f"the state does not fit a {type(self).__name__}: see {sorted(odd)}")
        if len(saved["last_lrs"]) != len(self.base_lrs):
            raise ValueError(
                f"the state has {len(saved['last_lrs'])} groups, not {len(self.base_lrs)}"
            )
        vars(self).update(saved)
        self._apply(self.last_lrs)


def _positive(name: str, epochs: int) -> int:
    if epochs < 1:
        raise ValueError(f"{name} must be at least 1, not {epochs}")
    return epochs


@explains_arguments
class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer)
        self.step_size, self.gamma = _positive("step_size", step_size), gamma

    def next_lr(self, lr: float, base_lr: float) -> float:
        return lr if self.last_epoch % self.step_size else lr * self.gamma


@explains_arguments
class CosineAnnealingLR(LRScheduler):
    """Follows half a cosine from the first rate down to `eta_min`, over `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        super().__init__(optimizer)
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min

    def next_lr(self, lr: float, base_lr: float) -> float:
        height = (1 + math.cos(math.pi * self.last_epoch / self.T_max)) / 2
        return self.eta_min + (base_lr - self.eta_min) * height
