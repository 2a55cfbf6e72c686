"""Parameter groups, and their settings."""

import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, SupportsFloat

from needle.autograd import Tensor
from needle.backend import Device
from needle.backend.dtypes import float64
from needle.ops.factories import full
from needle.ops.mutation import Write

_ONLY_IN_TORCH = ("amsgrad", "dampening", "decoupled_weight_decay", "maximize")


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
    if name == "betas":
        if (
            isinstance(value, int | float)
            or len(value) != 2
            or not all(0 <= beta < 1 for beta in value)
        ):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {value}")
        return tuple(map(float, value))
    if name in ("lr", "momentum", "weight_decay", "eps"):
        if not isinstance(value, SupportsFloat) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number from 0 up, not {value!r}")
        return float(value)
    return value


class Group(MutableMapping[str, Any]):
    """A dict of "params" and their settings.

    Kernels read the learning rate from a tensor, so that changing it changes no kernel call.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries: dict[str, Any] = dict.fromkeys(entries)
        self._rates: dict[Device, Tensor] = {}
        self.update(entries)
        if "lr" in self.entries:
            for p in self["params"]:
                self.rate(p.device)

    def rate(self, device: Device) -> Tensor:
        """The learning rate, as a tensor on this device."""
        if device not in self._rates:
            self._rates[device] = full((), self._lr, dtype=float64, device=device)
        return self._rates[device]

    def __getitem__(self, name: str) -> Any:
        if name != "lr" or name not in self.entries:
            return self.entries[name]
        return self._lr

    def __setitem__(self, name: str, value: Any) -> None:
        if name in _ONLY_IN_TORCH and name not in self.entries:
            raise ValueError(f"this optimizer has no setting {name!r}, and would ignore it")
        value = _checked(name, value)
        if name == "lr":
            self._lr, self.entries[name] = value, None
            for rate in self._rates.values():
                Write("copy", self["lr"])(rate)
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
