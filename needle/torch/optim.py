"""needle's optimizers, with PyTorch's rule for gradients: they add up until `zero_grad()`."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from needle import optim
from needle.autograd import spent
from needle.optim.groups import Group, listed
from needle.optim.optimizer import Work
from needle.torch.absent import explaining_absence, meaningful, namespace
from needle.torch.tensors import Tensor, adopt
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
        super().add_param_group({**param_group, "params": params})

    def new_state(self, p: Any, group: Group) -> dict[str, Any]:
        return trees.map_leaves(adopt, super().new_state(p, group))

    def _work(self) -> Work:
        return [
            (p, grad, group)
            for group in self.param_groups
            for p in group["params"]
            if (grad := spent.readable_grad(p)) is not None
        ]

    def _spend(self, work: Work) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        state = {i: dict(self.state[p]) for i, p in enumerate(self.params)}
        return trees.map_leaves(adopt, super().state_dict() | {"state": state})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for i, p in enumerate(self.params):  # and what needle's rules do not know of
            for name, value in state_dict["state"].get(i, {}).items():
                if name not in self.state[p]:
                    self.state[p][name] = copy.deepcopy(value)


SGD, Adam, AdamW, RMSprop, Adadelta, LBFGS = (
    type(base.__name__, (Optimizer, base), {"__module__": __name__})
    for base in (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adadelta, optim.LBFGS)
)


class CosineAnnealingLR(optim.CosineAnnealingLR):
    """Each rate follows from the one before, so that a rate set in between carries on."""

    def get_lr(self) -> list[float]:
        t, period, floor = self.last_epoch, self.T_max, self.eta_min
        before, now = ((1 + math.cos(math.pi * epoch / period)) / 2 for epoch in (t - 1, t))
        pairs = zip(self.get_last_lr(), self.base_lrs, strict=True)
        if (t - 1) % (2 * period) == period:  # it rises from the floor
            return [lr + (first - floor) * now for lr, first in pairs]
        return [floor + (lr - floor) * now / before for lr, _ in pairs]


_SAME = "ExponentialLR LambdaLR LRScheduler MultiStepLR OneCycleLR ReduceLROnPlateau StepLR"
lr_scheduler = namespace(
    "optim.lr_scheduler",
    CosineAnnealingLR=CosineAnnealingLR,
    _LRScheduler=optim.LRScheduler,
    **{name: getattr(optim, name) for name in _SAME.split()},
)
optimizer = namespace("optim.optimizer", Optimizer=Optimizer)
__path__: list[str] = []  # which lets those two be imported
