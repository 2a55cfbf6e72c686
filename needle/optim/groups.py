"""Parameter groups, and their settings."""

import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, SupportsFloat

from needle.autograd import Tensor
from needle.backend import Device
from needle.backend.dtypes import float64
from needle.ops.factories import full
from needle.ops.inplace import Write

_FROM_ZERO_UP = (
    "lr", "momentum", "weight_decay", "eps", "lr_decay", "momentum_decay",
    "initial_accumulator_value",
)  # fmt: skip
_SCHEDULED = ("lr", "momentum", "betas")
SCHEDULES_NOTES = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}


def listed(params: Iterable[Any]) -> list[Any]:
    """The tensors or the groups that an optimizer is given, in a list."""
    if isinstance(params, Tensor):
        raise TypeError("expected a list of tensors, not one tensor")
    if callable(params) or isinstance(params, Mapping) or not isinstance(params, Iterable):
        given = getattr(params, "__name__", type(params).__name__)
        raise TypeError(
            f"expected a list of tensors or of groups, not `{given}` itself; "
            "pass model.parameters(), with the brackets"
        )
    return list(params)


def _checked(name: str, value: Any) -> Any:
    """Settings are kept as Python numbers, which every backend reads alike."""
    if type(value) is float and name != "betas" and 0 <= value < math.inf:
        return value  # as at each step of a schedule
    if (
        name in ("betas", *_FROM_ZERO_UP)
        and name != "lr"
        and any(
            isinstance(x, Tensor) for x in (value if isinstance(value, list | tuple) else [value])
        )
    ):
        raise TypeError(f"{name} would not follow a tensor's changes, as lr does; use float()")
    if name == "betas":
        if (
            isinstance(value, int | float)
            or len(value) != 2
            or not all(0 <= beta < 1 for beta in value)
        ):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {value}")
        return tuple(map(float, value))
    if name in _FROM_ZERO_UP:
        if not isinstance(value, SupportsFloat) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number from 0 up, not {value!r}")
        return float(value)
    return value


class DeviceScalar:
    """A number that kernels read from a tensor, so that changing it changes no kernel call."""

    source: Tensor | None = None  # the program's own tensor, if it gave one

    def __init__(self) -> None:
        self._value, self.is_zero = 0.0, True
        self._tensors: dict[Device, Tensor] = {}

    def on(self, device: Device) -> Tensor:
        """The number, as a tensor on this device."""
        if self.source is not None:
            return self.source.to(device, float64).reshape(())
        if device not in self._tensors:
            self._tensors[device] = full((), self._value, dtype=float64, device=device)
        return self._tensors[device]

    def set(self, value: float) -> None:
        self._value, self.is_zero = value, value == 0
        for x in self._tensors.values():
            Write("copy", value)(x)


class Group(MutableMapping[str, Any]):
    """A dict of "params" and their settings.

    Schedules change lr, the momentum and beta1 at every step, so those are also device scalars.
    A learning rate that is given as a tensor follows that tensor's changes in place.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries: dict[str, Any] = dict.fromkeys(entries)
        self._scheduled: dict[str, Any] = {}  # kept apart, so that `entries` stays as it is
        self.lr, self.momentum = DeviceScalar(), DeviceScalar()
        self.beta1, self.beta2 = DeviceScalar(), 0.0
        self.update(entries)
        for device in {p.device for p in self["params"]}:
            for scalar in self.lr, self.momentum, self.beta1:
                scalar.on(device)

    def __getitem__(self, name: str) -> Any:
        if name in _SCHEDULED and name in self.entries:
            if name == "lr" and self.lr.source is not None:
                return float(self.lr.source)
            return self._scheduled[name]
        return self.entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        source = value.detach() if name == "lr" and isinstance(value, Tensor) else None
        value = _checked(name, value if source is None else source)
        if name in _SCHEDULED:
            self._scheduled[name], self.entries[name] = value, None
        else:
            self.entries[name] = value
        if name == "lr":
            self.lr.source = source
            self.lr.set(value)
        elif name == "momentum":
            self.momentum.set(value)
        elif name == "betas":
            beta1, self.beta2 = value
            self.beta1.set(beta1)

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return repr(dict(self))


def set_lr(group: MutableMapping[str, Any], lr: float) -> None:
    """As a schedule does: a learning rate that is a tensor changes in place."""
    if isinstance(group, Group) and group.lr.source is not None:
        Write("copy", _checked("lr", lr))(group.lr.source)
    else:
        group["lr"] = lr


class Setting:
    """An optimizer's attribute that reads from its first group, and writes to all."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer.param_groups[0][self.name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        for group in optimizer.param_groups:
            group[self.name] = value
