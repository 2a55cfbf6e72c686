"""needle's optimizers, with PyTorch's rule for gradients: they accumulate until `zero_grad()`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from needle import optim
from needle.autograd import grad_state
from needle.backend import DType
from needle.fusion.updates import Symbol, flush, fused, sqrt
from needle.ops.factories import zeros_like
from needle.optim.adam import second_moment
from needle.optim.groups import Group, listed
from needle.optim.optimizer import Tensors, step_counter
from needle.optim.sgd import direction
from needle.torch.absent import explain_missing_names, lacks, namespace
from needle.torch.optim import lr_scheduler
from needle.torch.tensors import Tensor, adopt, zero_grads
from needle.utils import trees

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "Optimizer",
    "RMSprop", "lr_scheduler",
]  # fmt: skip
explain_missing_names(__name__)


class Optimizer(optim.Optimizer):
    """A subclass of your own defines `step`, and keeps what it likes in `self.state[p]`."""

    # In needle these are views of the groups' settings. Here they are ordinary attributes.
    lr: Any = None
    momentum = nesterov = betas = eps = weight_decay = alpha = rho = centered = lr
    dampening = amsgrad = maximize = decoupled_weight_decay = lr
    lr_decay = initial_accumulator_value = lr
    _hints: Mapping[str, Any] = {}

    def _keep_hints(self, **hints: Any) -> None:
        """Options that change nothing here, and that a group has in PyTorch."""
        if hints["differentiable"]:
            raise NotImplementedError(lacks("an optimizer with differentiable=True"))
        self._hints = hints
        self.defaults.update(hints)
        for group in self.param_groups:
            group.update({name: hint for name, hint in hints.items() if name not in group})

    def _check_names(self, entries: Mapping[str, Any]) -> None:
        """A group may have keys of the program's own."""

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
        number: dict[Any, int] = {p: i for i, p in enumerate(self.params)}
        state = {number.get(key, key): held for key, held in self.state.items()}
        return trees.map_leaves(adopt, {"state": state, "param_groups": self._groups_to_save()})

    def _settings_to_load(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._hints, **super()._settings_to_load(deepcopy(saved))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        others = dict(state_dict["state"])
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        given = [others.pop(key, {}) for key in keys]
        # Some versions of PyTorch write None for a buffer that has not been made.
        made = [{name: x for name, x in held.items() if x is not None} for held in given]
        super().load_state_dict({**state_dict, "state": dict(enumerate(made))})
        checked, self.state = self.state, defaultdict(dict, deepcopy(others))
        for p, held in zip(self.params, given, strict=True):
            known = {*checked[p], *self._made_when_needed}
            own = {name: x for name, x in held.items() if name not in known}  # a subclass's
            if state := checked[p] | deepcopy(own):
                self.state[p] = state


class SGD(Optimizer, optim.SGD):
    """Stochastic gradient descent."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params, lr, momentum,
            dampening=dampening, weight_decay=weight_decay, nesterov=nesterov, maximize=maximize,
        )  # fmt: skip
        self._keep_hints(foreach=foreach, differentiable=differentiable, fused=fused)


class Adam(Optimizer, optim.Adam):
    """Adam, with weight decay added to the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        optim.Adam.__init__(
            self, params, lr, betas, eps, weight_decay, amsgrad,
            maximize=maximize, decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip
        self._keep_hints(
            foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused
        )


class AdamW(Adam, optim.AdamW):
    """Adam, with decoupled weight decay."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, foreach=foreach,
            capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=True,
        )  # fmt: skip


class Adagrad(Optimizer, optim.Adagrad):
    """Divides the gradient by the root of the sum of its squares so far."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings = lr, lr_decay, weight_decay, initial_accumulator_value, eps
        super().__init__(params, *settings, maximize=maximize)
        self._keep_hints(foreach=foreach, differentiable=differentiable, fused=fused)
        for p in self.params:  # unlike the others, it has its state from the start
            self._init_state(p, self.param_groups[0])

    def new_state(self, p: Any, group: Group) -> dict[str, Any]:
        """PyTorch ignores a group's own `initial_accumulator_value`."""
        return super().new_state(p, Group({**self.defaults, "params": []}))


@fused
def _adamax(
    lr: Any, beta1: Any, p: Any, grad: Any, t: Any, m: Any, u: Any,
    *, beta2: float, eps: float, weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    t += 1
    step_size = lr / (1 - beta1**t)
    g = direction(p, grad, weight_decay, maximize)
    m[...] = flush(beta1 * m + (1 - beta1) * g)
    u[...] = Symbol("maximum", beta2 * u, Symbol("abs", g) + eps)
    p -= step_size * (m / u)


class Adamax(Optimizer):
    """Adam with a decaying maximum of the gradients in the place of their root mean square."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, settings)
        self._keep_hints(foreach=foreach, differentiable=differentiable, capturable=capturable)

    def new_state(self, p: Any, group: Group) -> dict[str, Any]:
        return {"step": adopt(step_counter(p)), "exp_avg": zeros_like(p), "exp_inf": zeros_like(p)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device, settings = params[0].device, group.entries
        _adamax(
            [group.lr.on(device), group.beta1.on(device)],
            params, grads, *self._buffers(params, "step", "exp_avg", "exp_inf"),
            beta2=group.beta2, eps=settings["eps"], weight_decay=settings["weight_decay"],
            maximize=bool(settings["maximize"]),
        )  # fmt: skip


@fused
def _nadam(
    lr: Any, beta1: Any, p: Any, grad: Any, t: Any, product: Any, m: Any, v: Any,
    *, beta2: float, eps: float, weight_decay: float, momentum_decay: float,
    decoupled_weight_decay: bool, maximize: bool, dtype: DType,
) -> None:  # fmt: skip
    t += 1
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (i * momentum_decay)) for i in (t, t + 1))
    product[...] = product * mu
    now, ahead = (1 - mu) / (1 - product), next_mu / (1 - product * next_mu)
    correction = sqrt(1 - beta2**t)
    if weight_decay and decoupled_weight_decay:
        p -= lr * weight_decay * p
    g = direction(p, grad, 0 if decoupled_weight_decay else weight_decay, maximize)
    m[...] = flush(beta1 * m + (1 - beta1) * g)
    v[...] = second_moment(beta2 * v + (1 - beta2) * g * g, g, eps * math.sqrt(1 - beta2), dtype)
    p -= lr * correction * (flush(ahead * m + now * g) / (sqrt(v) + eps * correction))


class NAdam(Optimizer):
    """Adam with Nesterov's momentum, which warms up (Dozat, 2016)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        settings.update(
            momentum_decay=momentum_decay, decoupled_weight_decay=decoupled_weight_decay
        )
        super().__init__(params, settings)
        self._keep_hints(foreach=foreach, differentiable=differentiable, capturable=capturable)

    def new_state(self, p: Any, group: Group) -> dict[str, Any]:
        counters = {"step": adopt(step_counter(p)), "mu_product": adopt(step_counter(p) + 1)}
        return counters | {"exp_avg": zeros_like(p), "exp_avg_sq": zeros_like(p)}

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        device = params[0].device
        names = "eps", "weight_decay", "momentum_decay", "decoupled_weight_decay", "maximize"
        _nadam(
            [group.lr.on(device), group.beta1.on(device)],
            params, grads, *self._buffers(params, "step", "mu_product", "exp_avg", "exp_avg_sq"),
            beta2=group.beta2, dtype=params[0].dtype,
            **{name: group.entries[name] for name in names},
        )  # fmt: skip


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
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = lr, alpha, eps, weight_decay, momentum, centered
        super().__init__(params, *settings, maximize=maximize)
        self._keep_hints(capturable=capturable, foreach=foreach, differentiable=differentiable)


class Adadelta(Optimizer, optim.Adadelta):
    """Scales the gradient by the ratio of the running RMS of the updates to its own."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, lr, rho, eps, weight_decay, maximize=maximize)
        self._keep_hints(capturable=capturable, foreach=foreach, differentiable=differentiable)


class LBFGS(Optimizer, optim.LBFGS):
    """Limited-memory BFGS. `step` needs a closure that computes the loss."""

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if counts := saved["state"].get(0):
            saved["state"][0] = {name: int(count) for name, count in counts.items()}
        if self._latest is not None:
            (step, grad), history = self._latest, self._history
            scales = [s @ y / (y @ y) for s, y in history[-1:]]
            saved["state"][0].update(
                d=step, t=1.0, prev_flat_grad=grad, H_diag=scales[0] if scales else 1,
                old_stps=[s for s, _ in history], old_dirs=[y for _, y in history],
                ro=[1 / (s @ y) for s, y in history],
                al=[None] * self.param_groups[0]["history_size"], prev_loss=None,  # its scratch
            )  # fmt: skip
        return trees.map_leaves(adopt, saved)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        held: Mapping[str, Any] = next(iter(state_dict["state"].values()), {})
        memory = []
        if "d" in held:
            memory = list(zip(held["old_stps"], held["old_dirs"], strict=True))
            memory.append((held["d"] * held["t"], held["prev_flat_grad"]))
        counts = {name: held[name] for name in ("func_evals", "n_iter") if name in held}
        state = dict.fromkeys(list(state_dict["state"])[:1], counts)
        super().load_state_dict({"memory": memory, **state_dict, "state": state})


optimizer = namespace("optim.optimizer", Optimizer=Optimizer)
