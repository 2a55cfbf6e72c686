"""Linear, and the layers that only pass values on."""

# A mixin's members take only tensors, where those of needle's layer also take arrays.
# needle's functions are annotated with its base class, though they return that of their inputs.
# mypy: disable-error-code="misc, return-value"
from typing import Any

from needle import nn
from needle.nn.linear import project
from needle.torch.factories import empty
from needle.torch.nn.module import Module, Parameter
from needle.torch.nn.modules.layer import Layer, describe, reset_weight_and_bias
from needle.torch.tensors import Tensor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, for an (out, in) weight."""
    return project(input, weight, bias)


class Linear(Module):
    """x @ weight.T + bias. The weight is (out, in)."""

    _optional_parameters = ("bias",)
    reset_parameters = reset_weight_and_bias

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = Parameter(empty(out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return describe(self, "in_features", "out_features", "bias")


class NonDynamicallyQuantizableLinear(Linear):
    """Attention's `out_proj`. As in PyTorch, a test of `type(m) == nn.Linear` passes it over."""


class Flatten(Layer, nn.Flatten):
    """Merges axes: by default, all but the first."""

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return describe(self, "start_dim", "end_dim")


class Identity(Layer, nn.Identity):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes any arguments, so that it can stand in for any layer."""
