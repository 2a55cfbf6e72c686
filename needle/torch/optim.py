"""needle's optimizers, with PyTorch's rule for gradients: they add up until `zero_grad()`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from needle import optim
from needle.autograd import grad_state
from needle.optim.groups import Group, listed, set_lr
from needle.torch.absent import explaining_absence, meaningful, namespace
from needle.torch.tensors import Tensor, adopt, zero_grads
from needle.utils import trees

__all__ = ["LBFGS", "SGD", "Adadelta", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
__getattr__ = explaining_absence(__name__)


class Optimizer(optim.Optimizer):
    """A subclass of your own defines `step`, and keeps what it likes in `self.state[p]`."""

    # In needle these reach into the groups. Here they are attributes like any other.
    lr = momentum = nesterov = betas = eps = weight_decay = alpha = rho = centered = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **meaningful(options))

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else listed(given)
        if len(set(map(id, params))) < len(params):
            raise ValueError(
                "a parameter is listed twice, and PyTorch would move it twice a step; list it once"
            )
        if not set(map(id, params)).isdisjoint(map(id, self.params)):
            raise ValueError("a parameter is in two groups")
        state = dict(self.state)
        super().add_param_group({**param_group, "params": params})
        self.state = defaultdict(dict, state)  # a parameter has none until its first step

    def new_state(self, p: Any, group: Group) -> dict[str, Any]:
        return trees.map_leaves(adopt, super().new_state(p, group))

    def _gradients(self) -> list[dict[Any, Any]]:
        return [
            {p: grad for p in group["params"] if (grad := grad_state.latest_grad(p)) is not None}
            for group in self.param_groups
        ]

    def _prepare(self) -> None:
        pass

    def _consume(self, params: Iterable[Any]) -> None:
        pass

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grads(self.params, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        state = {i: dict(held) for i, p in enumerate(self.params) if (held := self.state.get(p))}
        return trees.map_leaves(adopt, super().state_dict() | {"state": state})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        given = {i: held for i, held in state_dict["state"].items() if held}
        blank: dict[int, Any] = {i: {} for i in range(len(self.params))}
        super().load_state_dict({**state_dict, "state": blank | given})
        checked, self.state = self.state, defaultdict(dict)
        for i, p in enumerate(self.params):
            for name, value in given.get(i, {}).items():  # also what needle's rules do not know of
                self.state[p][name] = checked[p][name] if name in checked[p] else deepcopy(value)


SGD, Adam, AdamW, RMSprop, Adadelta, LBFGS = (
    type(base.__name__, (Optimizer, base), {"__module__": __name__})
    for base in (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adadelta, optim.LBFGS)
)


class LRScheduler(optim.LRScheduler):
    """It keeps its own record of the rates, and changes the optimizer's only when it steps."""

    def get_last_lr(self) -> list[float]:
        return list(self.last_lrs)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        held = [(group, dict(group)) for group in self.optimizer.param_groups]
        super().load_state_dict(state_dict)
        for group, settings in held:
            set_lr(group, settings.pop("lr"))
            group.update(settings)


class CosineAnnealingLR(LRScheduler, optim.CosineAnnealingLR):
    """Each rate follows from the one before, so that a rate set in between carries on."""

    def _start(self) -> None:
        self.last_epoch, self.last_lrs = self.last_epoch + 1, self._rates()

    def get_lr(self) -> list[float]:
        t, period, floor = self.last_epoch, self.T_max, self.eta_min
        before, now = ((1 + math.cos(math.pi * epoch / period)) / 2 for epoch in (t - 1, t))
        pairs = zip(self._rates(), self.base_lrs, strict=True)
        if (t - 1) % (2 * period) == period:  # it rises from the floor
            return [lr + (first - floor) * now for lr, first in pairs]
        return [floor + (lr - floor) * now / before for lr, _ in pairs]


class ReduceLROnPlateau(LRScheduler, optim.ReduceLROnPlateau):
    """The relative threshold scales the best metric, so it loosens if that is negative."""

    def _relative_goal(self, margin: float) -> float:
        return self.best * (1 + margin)


_SAME = "ExponentialLR LambdaLR MultiStepLR OneCycleLR StepLR"
lr_scheduler = namespace(
    "optim.lr_scheduler",
    CosineAnnealingLR=CosineAnnealingLR,
    LRScheduler=LRScheduler,
    ReduceLROnPlateau=ReduceLROnPlateau,
    _LRScheduler=LRScheduler,
    **{
        name: type(
            name, (LRScheduler, getattr(optim, name)), {"__module__": f"{__name__}.lr_scheduler"}
        )
        for name in _SAME.split()
    },
)
optimizer = namespace("optim.optimizer", Optimizer=Optimizer)
__path__: list[str] = []  # which lets those two be imported
