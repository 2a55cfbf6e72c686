"""Learning-rate schedules. Call `step()` once an epoch, or for OneCycleLR once a batch."""

import copy
import inspect
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from needle.optim.groups import Group, set_lr
from needle.optim.optimizer import Optimizer, as_number
from needle.utils.arguments import explains_arguments, with_settings


def _groups(optimizer: Optimizer) -> list[Group]:
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"a schedule takes an optimizer, not {type(optimizer).__name__}")
    return optimizer.param_groups


def _for_each_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    count = len(_groups(optimizer))
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} values, and the optimizer {count} groups")
    return values


def _positive(name: str, epochs: int) -> int:
    if epochs < 1:
        raise ValueError(f"{name} must be at least 1, not {epochs}")
    return epochs


def _one_of(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


class LRScheduler:
    """The base class of learning-rate schedules.

    A subclass defines `get_lr`, and sets its own attributes before it calls `__init__`. The
    schedule starts at the epoch after `last_epoch`, which lets it continue from an optimizer whose
    state was loaded. An optimizer's first schedule stores each group's learning rate as its
    "initial_lr", and `base_lrs` lists those.
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if last_epoch != -1 and any("initial_lr" not in group for group in _groups(optimizer)):
            raise ValueError(
                f"to resume at last_epoch={last_epoch}, each group needs its 'initial_lr'; "
                "load the optimizer's state first"
            )
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [g.setdefault("initial_lr", g["lr"]) for g in _groups(optimizer)]
        self._start()

    def _start(self) -> None:
        self.step()

    def __repr__(self) -> str:
        return with_settings(self, self.state_dict())

    def get_lr(self) -> list[float]:
        """Compute each parameter group's learning rate for the epoch `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def step(self) -> None:
        """Advance one epoch, and set the learning rates. Call it after the optimizer's `step`."""
        self.last_epoch += 1
        try:
            self._apply(self.get_lr())
        except Exception:
            self.last_epoch -= 1
            raise

    def _apply(self, lrs: list[float]) -> None:
        groups = self.optimizer.param_groups
        if len(lrs) != len(groups):
            raise ValueError(
                f"{type(self).__name__} has rates for {len(lrs)} groups, and the optimizer has "
                f"{len(groups)}. Make the schedule after the last add_param_group, or make it anew"
            )
        for group, lr in zip(groups, lrs, strict=True):
            set_lr(group, lr)
        self._last_lr = self._rates()

    def get_last_lr(self) -> list[float]:
        """Each group's current learning rate."""
        return self._rates()

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The settings, the position in the schedule, and the learning rates as they are now."""
        state = self._attributes()
        state.pop("_last_lr", None)
        return state | {"last_lrs": self.get_last_lr()}

    def _attributes(self) -> dict[str, Any]:
        return {name: copy.copy(x) for name, x in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore a `state_dict`, and set the optimizer's learning rates to match."""
        if odd := saved.keys() ^ self.state_dict().keys():
            raise ValueError(f"the state does not fit a {type(self).__name__}: see {sorted(odd)}")
        if len(saved["last_lrs"]) != (count := len(self.optimizer.param_groups)):
            raise ValueError(f"the state has {len(saved['last_lrs'])} groups, not {count}")
        vars(self).update(saved)
        self._apply(vars(self).pop("last_lrs"))


@explains_arguments
class StepLR(LRScheduler):
    """Multiplies the learning rate by `gamma` every `step_size` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = _positive("step_size", step_size), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return [lr * self.gamma if is_due else lr for lr in self._rates()]


@explains_arguments
class MultiStepLR(LRScheduler):
    """Multiplies the learning rate by `gamma` at each of the epochs in `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        factor = self.gamma ** Counter(self.milestones)[self.last_epoch]
        return [lr * factor for lr in self._rates()]


@explains_arguments
class ExponentialLR(LRScheduler):
    """Multiplies the learning rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _start(self) -> None:
        self.last_epoch += 1
        self._last_lr = self._rates()

    def get_lr(self) -> list[float]:
        return [lr * self.gamma for lr in self._rates()]


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * ((1 + math.cos(math.pi * progress)) / 2)


def _line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress if progress < 1 else end


@explains_arguments
class LinearLR(LRScheduler):
    """Scales the learning rate by a factor that changes linearly, as in a warm-up.

    The factor goes from `start_factor` to `end_factor` over `total_iters` epochs, and then stays.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "start_factor must be above 0, end_factor from 0, and both at most 1, "
                f"not {start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _start(self) -> None:
        self.last_epoch += 1
        self._apply(self.get_lr() if self.last_epoch == 0 else self._rates())

    def _factor(self, epoch: int) -> float:
        return _line(self.start_factor, self.end_factor, epoch / self.total_iters)

    def get_lr(self) -> list[float]:
        if (t := self.last_epoch) == 0:
            change = self.start_factor
        else:
            change = self._factor(t) / self._factor(t - 1) if t <= self.total_iters else 1
        return [lr * change for lr in self._rates()]


@explains_arguments
class CosineAnnealingLR(LRScheduler):
    """Lowers the learning rate to `eta_min` along half a cosine, over `T_max` epochs.

    At epoch t, it is eta_min + (initial_lr - eta_min) * (1 + cos(pi * t / T_max)) / 2.
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min
        super().__init__(optimizer, last_epoch)

    def _start(self) -> None:
        self.last_epoch += 1
        self._last_lr = self._rates()
        if self.last_epoch == 0:  # it goes on from where an earlier schedule left the learning rate
            self.base_lrs = self._rates()

    def get_lr(self) -> list[float]:
        return [_cosine(lr, self.eta_min, self.last_epoch / self.T_max) for lr in self.base_lrs]


@explains_arguments
class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing down to `eta_min` that restarts from the initial learning rate.

    The first period has `T_0` epochs, and each later one is `T_mult` times as long as the last.
    `T_i` is the length of the current period, and `T_cur` the position in it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0, self.T_mult = _positive("T_0", T_0), _positive("T_mult", T_mult)
        self.eta_min = eta_min
        self.T_i = T_0
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def _start(self) -> None:
        self._seek(self.last_epoch + 1)
        super().step()

    def _seek(self, epoch: float) -> None:
        if not 0 <= epoch < math.inf:
            raise ValueError(f"epoch must be a finite number from 0 up, not {epoch}")
        self.last_epoch = math.floor(epoch) - 1  # the base's `step` adds 1
        self.T_i, self.T_cur = self.T_0, epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_i, self.T_cur = self.T_i * self.T_mult, self.T_cur - self.T_i

    def step(self, epoch: float | None = None) -> None:
        """Advance one epoch, or go to `epoch`, which may be fractional."""
        if epoch is not None:
            self._seek(epoch)
        elif self.T_cur + 1 < self.T_i:
            self.T_cur += 1
        else:
            self.T_i, self.T_cur = self.T_i * self.T_mult, (self.T_cur + 1) % self.T_i
        super().step()

    def get_lr(self) -> list[float]:
        return [_cosine(lr, self.eta_min, self.T_cur / self.T_i) for lr in self.base_lrs]


@explains_arguments
class LambdaLR(LRScheduler):
    """Sets the learning rate to its initial value times `lr_lambda(epoch)`.

    `lr_lambda` may be a list, with a function for each parameter group. `state_dict` does not save
    functions, but it does save the attributes of a callable object.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _for_each_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [lr * factor(self.last_epoch) for lr, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        held = [
            None if inspect.isroutine(f) else dict(getattr(f, "__dict__", {}))
            for f in self.lr_lambdas
        ]
        return super().state_dict() | {"lr_lambdas": held}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        functions = self.lr_lambdas
        super().load_state_dict(saved)
        self.lr_lambdas = functions
        for function, attributes in zip(functions, saved["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(attributes)


@explains_arguments
class OneCycleLR(LRScheduler):
    """The one-cycle policy: the learning rate rises to `max_lr`, and then falls.

    Call `step` after each batch. The cycle has `total_steps` steps, or `epochs * steps_per_epoch`.
    The rise starts at `max_lr / div_factor`, and takes the fraction `pct_start` of them. The fall
    ends at the starting value divided by `final_div_factor`. With `three_phase`, it first returns
    to the starting value as fast as it rose. `anneal_strategy` is "cos" or "linear". With
    `cycle_momentum`, the momentum or Adam's beta1 moves the opposite way, between `max_momentum`
    and `base_momentum`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
            total_steps = epochs * _positive("steps_per_epoch", steps_per_epoch)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, not {pct_start}")
        self.total_steps, self.pct_start = _positive("total_steps", total_steps), pct_start
        self.anneal_strategy = _one_of("anneal_strategy", anneal_strategy, "cos", "linear")
        self.cycle_momentum, self.three_phase = cycle_momentum, three_phase
        peaks = _for_each_group(optimizer, "max_lr", max_lr)
        lows = _for_each_group(optimizer, "base_momentum", base_momentum)
        highs = _for_each_group(optimizer, "max_momentum", max_momentum)
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError("this optimizer has no momentum to cycle; pass cycle_momentum=False")
        if last_epoch == -1:
            for group, peak, low, high in zip(_groups(optimizer), peaks, lows, highs, strict=True):
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
                if cycle_momentum:
                    group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)

    def _along(self, start: float, peak: float, end: float) -> float:
        """The value at `last_epoch` of a curve that passes through these three."""
        top = self.pct_start * self.total_steps - 1
        back = [(2 * top, start)] if self.three_phase else []
        corners = [(0, start), (top, peak), *back, (self.total_steps - 1, end)]
        while len(corners) > 2 and self.last_epoch > corners[1][0]:
            del corners[0]
        (first, a), (last, b) = corners[:2]
        progress = (self.last_epoch - first) / (last - first) if last != first else 1
        return (_cosine if self.anneal_strategy == "cos" else _line)(a, b, progress)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR has taken all its {self.total_steps} steps")
        groups = self.optimizer.param_groups[: len(self.base_lrs)]
        return [self._along(g["initial_lr"], g["max_lr"], g["min_lr"]) for g in groups]

    def _apply(self, lrs: list[float]) -> None:
        super()._apply(lrs)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            high = group["max_momentum"]
            momentum = self._along(high, group["base_momentum"], high)
            if "betas" in group:
                group["betas"] = momentum, group["betas"][1]
            else:
                group["momentum"] = momentum


@explains_arguments
class ReduceLROnPlateau(LRScheduler):
    """Multiplies the learning rate by `factor` when a metric has stopped improving.

    Pass the metric to `step`. `mode` is "min" if lower is better, or "max". The learning rate is
    cut after more than `patience` epochs without beating the best value by `threshold`, which is
    relative to that value's magnitude if `threshold_mode` is "rel", or absolute if it is "abs". The
    `cooldown` epochs after a cut do not count. No cut goes below `min_lr`, and a cut of `eps` or
    less is skipped.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if not 0 <= factor < 1:
            raise ValueError(f"factor must be from 0 to below 1, not {factor}")
        _for_each_group(optimizer, "min_lr", min_lr)
        self.mode = _one_of("mode", mode, "min", "max")
        self.threshold_mode = _one_of("threshold_mode", threshold_mode, "rel", "abs")
        self.factor, self.patience, self.threshold = factor, patience, threshold
        self.cooldown, self.min_lr, self.eps = cooldown, min_lr, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        self.optimizer, self.last_epoch = optimizer, 0
        self._last_lr = self._rates()

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        goal = self.best + margin if self.threshold_mode == "abs" else self._relative_goal(margin)
        return value < goal if self.mode == "min" else value > goal

    def _relative_goal(self, margin: float) -> float:
        return self.best * (1 + margin if self.best >= 0 else 1 - margin)

    def _cut(self, lr: float, floor: float) -> float:
        lower = max(lr * self.factor, floor)
        return lower if lr - lower > self.eps else lr

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Advance one epoch, given its metric as a number or a tensor."""
        value, floors = as_number(metrics), _for_each_group(self.optimizer, "min_lr", self.min_lr)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            self._apply(list(map(self._cut, self._rates(), floors)))
        self._last_lr = self._rates()


@explains_arguments
class SequentialLR(LRScheduler):
    """Runs schedules one after another, and switches at the epochs in `milestones`.

    Each starts from the initial learning rates. None may be a `ReduceLROnPlateau` or another
    `SequentialLR`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        if len(milestones) != len(schedulers) - 1 or self._milestones != sorted(milestones):
            raise ValueError(
                f"SequentialLR needs a milestone between each two of its {len(schedulers)} "
                f"schedules, in rising order, not {milestones}"
            )
        for schedule in schedulers:
            if isinstance(schedule, ReduceLROnPlateau | SequentialLR):
                raise ValueError(f"SequentialLR cannot run a {type(schedule).__name__}")
            if getattr(schedule, "optimizer", None) is not optimizer:
                raise ValueError("SequentialLR takes only schedules of its own optimizer")
            if last_epoch != -1 or schedule.last_epoch > 0:
                raise ValueError("SequentialLR starts at epoch 0; to resume, use load_state_dict")
        self.optimizer, self.last_epoch = optimizer, 0
        self._begin(self._initial_lrs())

    def _current(self) -> LRScheduler:
        return self._schedulers[bisect_right(self._milestones, self.last_epoch)]

    def _initial_lrs(self) -> list[float]:
        return [group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups]

    def _lrs_at_milestone(self) -> list[float]:
        return self._initial_lrs()

    def _begin(self, lrs: list[float]) -> None:
        self._apply(lrs)
        schedule = self._current()
        schedule.last_epoch = -1
        schedule._start()  # noqa: SLF001
        self._last_lr = self._rates()

    def step(self) -> None:
        self.last_epoch += 1
        if self.last_epoch in self._milestones:
            return self._begin(self._lrs_at_milestone())
        self._current().step()
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [x.state_dict() for x in self._schedulers]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if (count := len(saved.get("_schedulers", ()))) != len(self._schedulers):
            raise ValueError(f"the state has {count} schedules, not {len(self._schedulers)}")
        super().load_state_dict({**saved, "_schedulers": self._schedulers})
        pairs = zip(self._schedulers, saved["_schedulers"], strict=True)
        # Each may set the momentum, so the current one goes last.
        for schedule, state in sorted(pairs, key=lambda pair: pair[0] is self._current()):
            schedule.load_state_dict(state)
