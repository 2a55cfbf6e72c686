"""Comparisons and logic. Their results are bools, outside the graph."""

from needle.arrays import bool_
from needle.autograd import KernelOp, Operand, Tensor, as_tensors
from needle.backend import Array
from needle.modes import no_grad


class Compare(KernelOp):
    def __init__(self, kernel: str) -> None:
        self.kernel = kernel

    @no_grad()
    def __call__(self, *inputs: Operand) -> Tensor:
        return super().__call__(*inputs)

    def compute(self, a: Array, b: Array) -> Array:
        return self.device.apply(self.kernel, a, b, dtype=bool_)


def less(a: Operand, b: Operand) -> Tensor:
    return Compare("less")(a, b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    return Compare("less_equal")(a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return Compare("equal")(a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return Compare("not_equal")(a, b)


def _flags(symbol: str, *operands: Operand) -> list[Tensor]:
    tensors = as_tensors(*operands)
    for x in tensors:
        if x.dtype != bool_:
            raise TypeError(f"{symbol} takes bools, not {x.dtype}")
    return tensors


def logical_and(a: Operand, b: Operand) -> Tensor:
    return Compare("minimum")(*_flags("&", a, b))


def logical_or(a: Operand, b: Operand) -> Tensor:
    return Compare("maximum")(*_flags("|", a, b))


def logical_not(a: Operand) -> Tensor:
    return equal(_flags("~", a)[0], False)
