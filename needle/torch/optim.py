"""needle's optimizers, with PyTorch's rule for gradients: they accumulate until `zero_grad()`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, TypedDict, Unpack

from needle import optim
from needle.autograd import grad_state
from needle.optim.groups import Group, listed, set_lr
from needle.torch.absent import explain_missing_names, meaningful, namespace
from needle.torch.tensors import Tensor, adopt, zero_grads
from needle.utils import trees

__all__ = ["LBFGS", "SGD", "Adadelta", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
explain_missing_names(__name__)


class _Options(TypedDict, total=False):
    """The first three are ignored. The others raise unless they are False or needle has them."""

    capturable: bool
    foreach: bool | None
    fused: bool | None
    differentiable: bool
    maximize: bool


class Optimizer(optim.Optimizer):
    """A subclass of your own defines `step`, and keeps what it likes in `self.state[p]`."""

    # In needle these are views of the groups' settings. Here they are ordinary attributes.
    lr: Any = None
    momentum = nesterov = betas = eps = weight_decay = alpha = rho = centered = lr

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
            for name, value in given.get(i, {}).items():  # including a subclass's own state
                self.state[p][name] = checked[p][name] if name in checked[p] else deepcopy(value)


class SGD(Optimizer, optim.SGD):
    """Stochastic gradient descent. `dampening` must be 0."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        others = meaningful({"dampening": dampening, **options})
        super().__init__(
            params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, **others
        )


class Adam(Optimizer, optim.Adam):
    """Adam, with weight decay added to the gradient. `amsgrad` must be False."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        others = meaningful({"amsgrad": amsgrad, **options})
        super().__init__(params, lr, betas, eps, weight_decay, **others)


class AdamW(Adam, optim.AdamW):
    """Adam, with decoupled weight decay. `amsgrad` must be False."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class RMSprop(Optimizer, optim.RMSprop):
    """Divides the gradient by its running root mean square."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        settings = lr, alpha, eps, weight_decay, momentum, centered
        super().__init__(params, *settings, **meaningful(options))


class Adadelta(Optimizer, optim.Adadelta):
    """Scales the gradient by the ratio of the running RMS of the updates to its own."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(params, lr, rho, eps, weight_decay, **meaningful(options))


class LBFGS(Optimizer, optim.LBFGS):
    """Limited-memory BFGS. `step` needs a closure that computes the loss."""


class LRScheduler(optim.LRScheduler):
    """Unlike needle's, it changes the optimizer's learning rates only in `step`."""

    def get_last_lr(self) -> list[float]:
        return list(self.last_lrs)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        held = [(group, dict(group)) for group in self.optimizer.param_groups]
        super().load_state_dict(state_dict)
        for group, settings in held:
            set_lr(group, settings.pop("lr"))
            group.update(settings)


class CosineAnnealingLR(LRScheduler, optim.CosineAnnealingLR):
    """The recursive form of the schedule, so that a learning rate set between steps persists."""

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


class ExponentialLR(LRScheduler, optim.ExponentialLR):
    """Multiplies the learning rate by `gamma` every epoch."""


class LambdaLR(LRScheduler, optim.LambdaLR):
    """The initial learning rate times `lr_lambda(epoch)`."""


class MultiStepLR(LRScheduler, optim.MultiStepLR):
    """Multiplies the learning rate by `gamma` at each milestone."""


class OneCycleLR(LRScheduler, optim.OneCycleLR):
    """Raises the learning rate to `max_lr`, and then anneals it. Step it once a batch."""


class StepLR(LRScheduler, optim.StepLR):
    """Multiplies the learning rate by `gamma` every `step_size` epochs."""


lr_scheduler = namespace(
    "optim.lr_scheduler",
    CosineAnnealingLR=CosineAnnealingLR,
    ExponentialLR=ExponentialLR,
    LambdaLR=LambdaLR,
    LRScheduler=LRScheduler,
    MultiStepLR=MultiStepLR,
    OneCycleLR=OneCycleLR,
    ReduceLROnPlateau=ReduceLROnPlateau,
    StepLR=StepLR,
    _LRScheduler=LRScheduler,
)
optimizer = namespace("optim.optimizer", Optimizer=Optimizer)
__path__: list[str] = []  # makes this a package, so that those can be imported
