"""Sequences as images of one row, so that the 1d layers can use the 2d ops."""

from needle.autograd import Operand, Tensor, as_tensor
from needle.backend import Shape
from needle.backend.shapes import as_shape
from needle.ops.windows import Pair


def as_row(op: str, input: Operand) -> Tensor:
    x = as_tensor(input)
    if x.ndim not in (2, 3):
        raise ValueError(f"{op}: expected (batch, channels, length), not the shape {x.shape}")
    return x.unsqueeze(-2)


def along_row(op: str, name: str, value: Pair, down: int = 1) -> Shape:
    """A setting for the length, as a pair whose setting for the height changes nothing."""
    if len(across := as_shape(value)) != 1 or across[0] < down:
        raise ValueError(f"{op}: {name} must be one integer from {down} up, not {value}")
    return down, across[0]
