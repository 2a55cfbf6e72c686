"""Comparisons and logic. Their results are bools, outside the graph."""

from needle.autograd import KernelOp, Operand, Tensor, as_tensors
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import bool_


class Compare(KernelOp):
    differentiable = False

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply_as(bool_, self.kernel, a, b)


def less(a: Operand, b: Operand) -> Tensor:
    return Compare("less")(a, b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    return Compare("less_equal")(a, b)


def eq(a: Operand, b: Operand) -> Tensor:
    """a == b, elementwise, as bools."""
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
    return eq(_flags("~", a)[0], False)
