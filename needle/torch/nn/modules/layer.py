"""What the layers share."""

from collections.abc import Callable, Sequence
from typing import Any

import needle as ndl
from needle import nn
from needle.torch.absent import lacks, meaningful
from needle.torch.nn import init
from needle.torch.nn.module import Module, Parameter
from needle.torch.random import without_drawing
from needle.torch.settings import defaults
from needle.torch.tensors import Tensor, adopt

# Private methods that subclasses of PyTorch's layers override, each with its caller in PyTorch.
_PRIVATE_METHODS = {
    "_sa_block": "forward", "_mha_block": "forward", "_ff_block": "forward",
    "_reset_parameters": "__init__", "reset_running_stats": "reset_parameters",
}  # fmt: skip


class Layer(Module):
    """Goes before one of needle's layers among a class's bases."""

    forward: Callable[..., Tensor]

    def __init_subclass__(cls) -> None:
        for method, caller in _PRIVATE_METHODS.items():
            if method in vars(cls) and caller not in vars(cls):
                ignored = f"and would ignore {cls.__name__}'s; override {caller}"
                raise NotImplementedError(f"{lacks(method)}, {ignored}")

    def extra_repr(self) -> str:
        return ""


class StatefulLayer(Layer):
    """A layer with parameters or buffers, which needle's constructor makes and this converts."""

    def __init__(self, *args: Any, device: Any = None, **options: Any) -> None:
        if "dtype" in options:
            options["dtype"] = options["dtype"] or defaults.dtype
        device = defaults.device if device is None else device
        with without_drawing:
            super().__init__(*args, **meaningful(options))
        for name, x in list(vars(self).items()):
            if isinstance(x, ndl.Tensor) or name in self._optional_parameters:
                setattr(self, name, Parameter(x) if type(x) is nn.Parameter else adopt(x))
        if device is not None:
            self.to(device)
        if hasattr(self, "reset_parameters"):  # a subclass may have replaced it
            self.reset_parameters()


def reset_weight_and_bias(self: Any) -> None:
    """A `reset_parameters` that draws both uniformly within 1 / sqrt(fan-in)."""
    bound = (init._calculate_fan_in_and_fan_out(self.weight)[0] or 1) ** -0.5
    for x in self.weight, self.bias:
        if x is not None:
            init.uniform_(x, -bound, bound)


def describe(layer: Module, *names: str, leading: Sequence[Any] = (), **defaults: Any) -> str:
    """For `extra_repr`: the leading values, the named settings, and those not at their default."""
    changed = [name for name, value in defaults.items() if _setting(layer, name) != value]
    named = [f"{name}={_setting(layer, name)}" for name in (*names, *changed)]
    return ", ".join([*map(str, leading), *named])


def _setting(layer: Module, name: str) -> Any:
    value = getattr(layer, name)
    return value is not None if name in layer._optional_parameters else value
