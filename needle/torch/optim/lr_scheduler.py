"""needle's schedules, with the `state_dict` that each has in PyTorch."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from needle import optim
from needle.torch.absent import explain_missing_names

__all__ = [
    "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ExponentialLR", "LRScheduler", "LambdaLR",
    "LinearLR", "MultiStepLR", "OneCycleLR", "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip
explain_missing_names(__name__)


class LRScheduler(optim.LRScheduler):
    """Unlike needle's, it changes the optimizer's learning rates only in `step`."""

    def get_last_lr(self) -> list[float]:
        return list(self._last_lr)

    def _bookkeeping(self) -> dict[str, Any]:
        """What PyTorch saves for its warnings."""
        if "base_lrs" not in vars(self):
            return {}
        flags = {"_is_initial": False, "_get_lr_called_within_step": False}
        return {"_step_count": max(self.last_epoch, 0) + 1, **flags}

    def state_dict(self) -> dict[str, Any]:
        return self._bookkeeping() | self._attributes()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = {"_last_lr" if name == "last_lrs" else name: x for name, x in state_dict.items()}
        if missing := (vars(self).keys() & self.state_dict().keys()) - state.keys():
            raise ValueError(
                f"the state does not fit a {type(self).__name__}: it lacks {sorted(missing)}"
            )
        for name in self._bookkeeping().keys() - vars(self).keys():
            state.pop(name, None)
        vars(self).update(state)


_LRScheduler = LRScheduler


class StepLR(optim.StepLR, LRScheduler):
    """Multiplies the learning rate by `gamma` every `step_size` epochs."""


class MultiStepLR(optim.MultiStepLR, LRScheduler):
    """Multiplies the learning rate by `gamma` at each milestone."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"milestones": Counter(self.milestones)}


class ExponentialLR(optim.ExponentialLR, LRScheduler):
    """Multiplies the learning rate by `gamma` every epoch."""


class LinearLR(optim.LinearLR, LRScheduler):
    """Scales the learning rate by a factor that goes from `start_factor` to `end_factor`."""


class LambdaLR(optim.LambdaLR, LRScheduler):
    """The initial learning rate times `lr_lambda(epoch)`."""


class CosineAnnealingLR(optim.CosineAnnealingLR, LRScheduler):
    """The recursive form of the schedule, so that a learning rate set between steps persists."""

    def _start(self) -> None:
        self.last_epoch, self._last_lr = self.last_epoch + 1, self._rates()

    def get_lr(self) -> list[float]:
        t, period, floor = self.last_epoch, self.T_max, self.eta_min
        before, now = ((1 + math.cos(math.pi * epoch / period)) / 2 for epoch in (t - 1, t))
        pairs = zip(self._rates(), self.base_lrs, strict=True)
        if (t - 1) % (2 * period) == period:  # it rises from the floor
            return [lr + (first - floor) * now for lr, first in pairs]
        return [floor + (lr - floor) * now / before for lr, _ in pairs]


class CosineAnnealingWarmRestarts(optim.CosineAnnealingWarmRestarts, LRScheduler):
    """Half a cosine, again and again. Given `last_epoch`, it counts at most one restart."""

    def _start(self) -> None:
        if self.last_epoch < 0:
            super()._start()
        else:
            self.step()


class OneCycleLR(optim.OneCycleLR, LRScheduler):
    """Raises the learning rate to `max_lr`, and then anneals it. Step it once a batch."""

    def _phases(self) -> list[dict[str, Any]]:
        start, peak = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum")
        top = self.pct_start * self.total_steps - 1
        back = [(2 * top, *start)] if self.three_phase else []
        corners = [(0, *start), (top, *peak), *back, (self.total_steps - 1, "min_lr", start[1])]
        return [
            dict(end_step=step, start_lr=a, end_lr=b, start_momentum=m, end_momentum=n)
            for (_, a, m), (step, b, n) in pairwise(corners)
        ]

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"_schedule_phases": self._phases()}
        state["_anneal_func_type"] = state.pop("anneal_strategy")
        del state["pct_start"], state["three_phase"]
        if self.cycle_momentum:
            state["use_beta1"] = "betas" in self.optimizer.defaults
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        state.pop("use_beta1", None)
        if phases := state.pop("_schedule_phases", None):
            state["pct_start"] = (phases[0]["end_step"] + 1) / state["total_steps"]
            state["three_phase"] = len(phases) == 3
            state["anneal_strategy"] = state.pop("_anneal_func_type", self.anneal_strategy)
        super().load_state_dict(state)


class ReduceLROnPlateau(optim.ReduceLROnPlateau, LRScheduler):
    """The relative threshold scales the best metric, so it loosens if that is negative."""

    def _relative_goal(self, margin: float) -> float:
        return self.best * (1 + margin)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"mode_worse": math.inf if self.mode == "min" else -math.inf}
        if isinstance(floor := state.pop("min_lr"), list | tuple):
            return state | {"default_min_lr": None, "min_lrs": list(floor)}
        count = len(self.optimizer.param_groups)
        return state | {"default_min_lr": floor, "min_lrs": [floor] * count}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        state.pop("mode_worse", None)
        if floors := state.pop("min_lrs", None):
            shared = state.pop("default_min_lr", None)
            state["min_lr"] = shared if set(floors) == {shared} else floors
        super().load_state_dict(state)


class SequentialLR(optim.SequentialLR, LRScheduler):
    """Runs schedules in turn. Only one with a closed form starts from its initial rates."""

    def _lrs_at_milestone(self) -> list[float]:
        schedule = self._current()
        kinds = StepLR | MultiStepLR | ExponentialLR | LinearLR | CosineAnnealingLR
        if isinstance(schedule, kinds) or hasattr(schedule, "_get_closed_form_lr"):
            return schedule.base_lrs
        return self._rates()
