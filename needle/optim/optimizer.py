"""What all optimizers share: their parameters, their state and the step."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from needle.autograd import KernelOp, Tensor, grad_state
from needle.autograd.creation import tensor, zero_grad
from needle.autograd.inplace import note_write
from needle.autograd.modes import enable_grad, no_grad
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import float64
from needle.fusion import planned
from needle.ops.factories import zeros, zeros_like
from needle.optim.groups import SCHEDULES_NOTES, Group, Setting, listed
from needle.serialization import check_shapes
from needle.utils.arguments import with_settings

Tensors = Sequence[Tensor]

_NO_GRAD = no_grad()
_NOT_SETTINGS = ("params", "name", *SCHEDULES_NOTES)
# What a saved group means if it does not have these settings.
_OFF = {"amsgrad": False, "dampening": 0.0, "decoupled_weight_decay": False, "maximize": False}


def _once_each(params: Iterable[Tensor] | Tensor) -> list[Tensor]:
    return list(dict.fromkeys([params] if isinstance(params, Tensor) else listed(params)))


def as_number(loss: Any) -> float:
    """A loss's value. Nothing will be differentiated through it."""
    return float(loss.detach() if isinstance(loss, Tensor) else loss)


def step_counter(p: Tensor) -> Tensor:
    return zeros((), dtype=float64, device=p.device)


def _consuming(step: Callable[..., Any]) -> Callable[..., Any]:
    """Hold a subclass's own `step`, which reads each `.grad` itself, to the rules of the base's."""

    @functools.wraps(step)
    def consuming_step(self: "Optimizer", /, *args: Any, **kwargs: Any) -> Any:
        self._prepare()
        reads = grad_state.count_reads()
        result = step(self, *args, **kwargs)
        if grad_state.count_reads() > reads:  # it may act only on every few calls
            self._consume(self.params)
        return result

    return consuming_step


class Optimizer:
    """The base class of optimizers, which update parameters from their gradients.

    `params` lists tensors, or parameter groups: dicts with "params" and any settings that differ
    from `defaults`. `param_groups` holds the groups. Assigning a setting, as in
    `optimizer.lr = 0.1`, changes every group.

    A subclass defines `update`, and `new_state` if it keeps state. It may define `step` instead.
    """

    lr = Setting()
    _made_when_needed: tuple[str, ...] = ()  # the state of settings that can be switched on later
    _if_not_saved: Mapping[str, float] = {}  # the state that a checkpoint need not have

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        definer = next(base for base in cls.__mro__ if "step" in vars(base))
        if definer is cls or not issubclass(definer, Optimizer):
            cls.step = _consuming(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any] | None = None) -> None:
        self._mark = object()  # left on the gradients that it has consumed
        self.defaults = dict(defaults or {})
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        given = listed(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)
        if not self.params:
            raise ValueError("the optimizer was given no parameters")

    @property
    def params(self) -> list[Tensor]:
        """The parameters of every group."""
        return [p for group in self.param_groups for p in group["params"]]

    def add_param_group(self, entries: Mapping[str, Any]) -> None:
        """Add a parameter group: a dict with "params" and any settings that differ."""
        self._check_names(entries)
        params = _once_each(entries["params"])
        for p in params:
            if not isinstance(p, Tensor) or p.op is not None or p.dtype.kind != "f":
                raise TypeError(
                    f"only a floating-point leaf tensor can be optimized, not {p!r:.200}"
                )
            if p in self.state:
                raise ValueError(f"a parameter of shape {p.shape} is in two groups")
        group = Group({**self.defaults, **entries, "params": params})
        self.param_groups.append(group)
        for p in params:
            self.state[p] = {}
            grad_state.withhold(p, self._mark)

    def _check_names(self, entries: Mapping[str, Any]) -> None:
        if unknown := entries.keys() - {*_NOT_SETTINGS, *self.defaults}:
            raise ValueError(f"{type(self).__name__} has no setting {sorted(unknown)[0]!r}")

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        """Create the state of one parameter, such as its momentum, before its first update."""
        return {}

    def _init_state(self, p: Tensor, group: Group) -> None:
        if not self.state.get(p) and (state := self.new_state(p, group)):
            self.state[p] = state

    def state_beside(self, p: Tensor) -> dict[str, Tensor]:
        """Return the state of the parameter `p`, moved to the device that `p` is now on."""
        state = self.state[p]
        for name, x in state.items():
            if x.device is not p.device:
                state[name] = x.to(p.device)
        return state

    def _buffers(self, params: Tensors, *names: str) -> list[Tensors]:
        """For each name, a tensor for each parameter. It is zeros if its setting has been off."""
        buffers: list[Any] = [[] for _ in names]
        for p in params:
            state = self.state.setdefault(p, {})
            for name, tensors in zip(names, buffers, strict=True):
                if name not in state:
                    state[name] = zeros_like(p)
                if (x := state[name]).device is not p.device:
                    x = self.state_beside(p)[name]
                tensors.append(x)
        return buffers

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        """Update the parameter `p` in place, by its group's settings. Runs under `no_grad`."""
        self._update_together([p], [grad], group if isinstance(group, Group) else Group(group))

    _inherited_update = update

    def _update_together(self, params: Tensors, grads: Tensors, group: Group) -> None:
        """What needle's own optimizers define: `update`, for parameters of one device and dtype."""
        raise NotImplementedError(f"{type(self).__name__} defines neither update nor step")

    def _gradients(self) -> list[dict[Tensor, Tensor]]:
        """For each group: the parameters to update, with their gradients."""
        # With nothing new, a program that calls zero_grad() steps again, as it would in PyTorch.
        for again in False, True:
            found = [
                grad_state.grads_for(x["params"], self._mark, again) for x in self.param_groups
            ]
            if any(found):
                return found
        raise RuntimeError(
            "step: no parameter has a gradient. Call backward() before each step(), with no "
            "zero_grad() between them, and give the optimizer this model's parameters"
        )

    def _prepare(self) -> None:
        """Before a subclass's own `step`: make the state, and drop gradients that are left over."""
        for group in self.param_groups:
            for p in group["params"]:
                if p.requires_grad:
                    self._init_state(p, group)
        if grads := grad_state.grads_for(self.params, self._mark):
            for p in self.params:
                if p not in grads:
                    p.grad = None

    def _consume(self, params: Iterable[Tensor]) -> None:
        grad_state.consume(params, self._mark)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a new gradient, and consume that gradient.

        The next `backward()` then starts from zero, even without `zero_grad()`. A `closure` is
        called first, to compute the gradients, and its result is returned.
        """
        loss = None if closure is None else enable_grad()(closure)()
        _NO_GRAD.call(self._update_all)
        return loss

    def _update_all(self) -> None:
        found = self._gradients()
        for group, grads in zip(self.param_groups, found, strict=True):
            alike = defaultdict(list)
            for p in grads:
                if not self.state.get(p):
                    self._init_state(p, group)
                alike[p.device, p.dtype].append(p)
            if self.update == self._inherited_update:
                for params in alike.values():
                    self._update_together(params, [grads[p] for p in params], group)
            else:
                for p, grad in grads.items():
                    self.update(p, grad, group)
        self._consume(chain(*found))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the gradients to None, or to zeros. Unlike in PyTorch, `step` makes it optional."""
        for p in self.params:
            zero_grad(p, set_to_none)

    reset_grad = zero_grad

    def __repr__(self) -> str:
        lines = []
        for i, group in enumerate(self.param_groups):
            where = f" in group {i}" if len(self.param_groups) > 1 else ""
            settings = {k: v for k, v in group.items() if k not in ("params", *SCHEDULES_NOTES)}
            count = sum(p.numel() for p in group["params"])
            lines.append(f"{with_settings(self, settings)}  # {count:,} parameters{where}")
        return "\n".join(lines)

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the settings and the state, with the parameters numbered in order."""
        state = {
            i: {name: tensor(value) for name, value in self.state.get(p, {}).items()}
            for i, p in enumerate(self.params)
        }
        return {"state": state, "param_groups": self._groups_to_save()}

    def _groups_to_save(self) -> list[dict[str, Any]]:
        number = {p: i for i, p in enumerate(self.params)}
        return [{**g, "params": [number[p] for p in g["params"]]} for g in self.param_groups]

    def _settings_to_load(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _OFF[name] for name in self.defaults if name in _OFF} | dict(saved)

    def _groups_to_load(self, saved: Sequence[Mapping[str, Any]]) -> list[Group]:
        theirs, ours = ([len(g["params"]) for g in groups] for groups in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"the state does not fit this optimizer: its groups' sizes are {theirs}, not {ours}"
            )
        groups = []
        for entries, group in zip(
            map(self._settings_to_load, saved), self.param_groups, strict=True
        ):
            if missing := self.defaults.keys() - entries.keys():
                raise ValueError(
                    f"the state does not fit this optimizer: it has no {sorted(missing)}"
                )
            groups.append(Group(entries | {"params": group["params"]}))
        return groups

    @no_grad()
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore a `state_dict`. If it does not fit, raise and change nothing."""
        groups = self._groups_to_load(saved.get("param_groups", ()))
        state: dict[Tensor, dict[str, Tensor]] = {}
        group_of = {p: group for group in groups for p in group["params"]}
        for i, (p, group) in enumerate(group_of.items()):
            if (held := saved["state"].get(i)) == {}:  # it has not been updated yet
                state[p] = {}
                continue
            held = {**self._if_not_saved, **(held or {})}
            fresh = state[p] = self.new_state(p, group)
            for name in self._made_when_needed:
                if name in held:
                    fresh[name] = zeros_like(p)
                else:
                    fresh.pop(name, None)
            given = {name: x for name, x in held.items() if name in fresh}
            check_shapes(f"optimizer's parameter {i}", fresh, given)
            for name, x in fresh.items():
                x.copy_(tensor(given[name], device=x.device))
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state = state


class ClipNorm(KernelOp):
    """Scales all its inputs in place. Its result is the joint norm that they had."""

    differentiable = False

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        norm = self._clip(device, arrays)
        for grad in arrays:
            note_write(grad, device)
        return norm

    @planned
    def _clip(self, device: Device, grads: Arrays) -> Array:
        # In float64, since it is the exploding gradients whose squares would overflow.
        norms, norm = device.empty((len(grads),), float64), device.empty((), float64)
        for i, grad in enumerate(grads):
            device.reduce("norm", norms[i : i + 1].reshape((1,) * grad.ndim), grad)
        device.reduce("norm", norm.reshape(1), norms)
        scale = device.apply("divide", self.max_norm, device.apply("add", norm, 1e-6))
        scale = device.apply("minimum", scale, 1)
        for grad in grads:
            device.map("multiply", grad, grad, scale)
        return norm


@no_grad()
def clip_grad_norm(params: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Clip the gradients: scale them so that their joint L2 norm is at most `max_norm`.

    It returns the norm before clipping. Call it between `backward()` and `step()`.
    """
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm: max_norm must be from 0 up, not {max_norm}")
    params = _once_each(params)
    if not params:
        raise ValueError("clip_grad_norm: got no parameters; a generator can be used only once")
    # A gradient that was consumed before the new ones were made is left over from an earlier step.
    new = [p for p in params if grad_state.pending_grad(p) is not None]
    if new and not any(map(grad_state.is_interrupted, new)):
        params = new
    grads = {p: grad for p in params if (grad := p.grad) is not None}
    if not grads:
        return zeros(())
    norm = ClipNorm(float(max_norm))(*grads.values())
    for p in grads:
        grad_state.excuse_write(p)
    return norm.to(params[-1].dtype)
