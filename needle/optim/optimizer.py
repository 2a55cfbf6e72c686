"""What all optimizers share: parameter groups, state and the life of a gradient."""

import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from needle import devices, ops
from needle.arrays import float64
from needle.autograd import Tensor
from needle.factories import tensor, zeros
from needle.modes import mode, no_grad
from needle.serialization import check_shapes
from needle.writes import note_write


def _checked(name: str, value: Any) -> Any:
    """Settings are kept as Python numbers, which every backend reads alike."""
    if name == "betas":
        if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {value}")
        return tuple(map(float, value))
    if name in ("lr", "momentum", "weight_decay", "eps"):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number from 0 up, not {value}")
        return float(value)
    return value


class Group(MutableMapping[str, Any]):
    """A dict of "params" and their settings.

    Kernels read the learning rate from an array, so a schedule needs no new recording.
    """

    __slots__ = ("__dict__", "_lr")  # jit watches __dict__, and _lr only if the step uses it

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries: dict[str, Any] = {}
        self.rate = np.zeros((), float64)
        self.update(entries)

    def __getitem__(self, name: str) -> Any:
        if name != "lr" or name not in self.entries:
            return self.entries[name]
        if mode.recording:
            mode.recording.watch(self, "_lr")
        return self._lr

    def __setitem__(self, name: str, value: Any) -> None:
        value = _checked(name, value)
        if name == "lr":
            self._lr, self.entries[name] = value, None
            devices.device().map("copy", self.rate, self[name])
        else:
            self.entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return repr(dict(self))


class Setting:
    """An optimizer's attribute that reads from its first group, and writes to all."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer.param_groups[0][self.name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        for group in optimizer.param_groups:
            group[self.name] = value


class Optimizer:
    """`params` lists tensors, or groups: dicts of "params" and the settings that differ.

    A subclass defines `update`, and `new_state` if it keeps any.
    """

    lr = Setting()

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any] | None = None) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of tensors, not one tensor")
        self.defaults = dict(defaults or {})
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        given = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)
        if not self.params:
            raise ValueError("the optimizer was given no parameters")

    @property
    def params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def add_param_group(self, entries: Mapping[str, Any]) -> None:
        """Add a dict of "params" and the settings that differ from the defaults."""
        if unknown := entries.keys() - {"params", "name", *self.defaults}:
            raise ValueError(f"{type(self).__name__} has no setting {sorted(unknown)[0]!r}")
        given = entries["params"]
        params = list(dict.fromkeys([given] if isinstance(given, Tensor) else given))
        for p in params:
            if not isinstance(p, Tensor) or p.op is not None or p.dtype.kind != "f":
                raise TypeError(
                    f"only a floating-point leaf tensor can be optimized, not {p!r:.200}"
                )
            if p in self.state:
                raise ValueError(f"a parameter of shape {p.shape} is in two groups")
        group = Group({**self.defaults, **entries, "params": params})
        self.param_groups.append(group)
        self.state.update({p: self.new_state(p, group) for p in params})

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        """The tensors to keep for one parameter."""
        return {}

    def update(self, p: Tensor, grad: Tensor, group: Group) -> None:
        """Change one parameter in place. This runs under `no_grad`."""
        raise NotImplementedError

    @no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient, and use that gradient up."""
        stepped = False
        for group in self.param_groups:
            for p in group["params"]:
                if (grad := p._unspent_grad()) is not None:
                    self.update(p, grad, group)
                    note_write(p._array)
                    p._spend_grad()
                    stepped = True
        if not stepped:
            raise RuntimeError(
                "step: no parameter has a gradient. Call backward() before each step(), with no "
                "zero_grad() between them, and give the optimizer this model's parameters"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients. It is not needed after `step`."""
        for p in self.params:
            p.grad = None if set_to_none or p._unspent_grad() is None else zeros(p.shape)

    reset_grad = zero_grad

    def state_dict(self) -> dict[str, Any]:
        """Copies of the settings and the state, with parameters numbered in order."""
        number = {p: i for i, p in enumerate(self.params)}
        return {
            "state": {
                number[p]: {name: tensor(value) for name, value in state.items()}
                for p, state in self.state.items()
            },
            "param_groups": [
                {**group, "params": [number[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    @no_grad()
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Copy a `state_dict` in. If it does not fit, raise and change nothing."""

        def outline(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
            return [(len(g["params"]), sorted(g.keys() - {"params", "name"})) for g in groups]

        if (theirs := outline(saved.get("param_groups", ()))) != (
            ours := outline(self.param_groups)
        ):
            raise ValueError(
                "the state does not fit this optimizer: its groups have the sizes and settings "
                f"{theirs}, not {ours}"
            )
        pairs = zip(saved["param_groups"], self.param_groups, strict=True)
        groups = [Group({**entries, "params": group["params"]}) for entries, group in pairs]
        state = {p: self.new_state(p, group) for group in groups for p in group["params"]}
        for i, fresh in enumerate(state.values()):
            given = {name: x for name, x in saved["state"].get(i, {}).items() if name in fresh}
            check_shapes(f"optimizer's parameter {i}", fresh, given)
            for name, x in fresh.items():
                x.copy_(tensor(given[name], device=x.device))
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state = state


@no_grad()
def clip_grad_norm(params: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Scale the gradients to a joint L2 norm of at most `max_norm`. Return the old norm."""
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm: max_norm must be from 0 up, not {max_norm}")
    params = dict.fromkeys([params] if isinstance(params, Tensor) else params)
    grads = [grad for p in params if (grad := p._unspent_grad()) is not None]
    if not grads:
        return zeros(())
    # In float64, since it is the exploding gradients whose squares would overflow.
    norm = ops.sqrt(sum((grad.double() ** 2).sum() for grad in grads))
    scale = (max_norm / (norm + 1e-6)).clip(max=1)
    for grad in grads:
        grad.mul_(scale)
    return norm.to(grads[0].dtype)
