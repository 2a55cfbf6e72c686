"""Comparisons and logic, whose results are bools outside the graph, and `where`."""

import numpy as np

from needle.autograd import Elementwise, Gradients, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import bool_
from needle.fusion import Composite, ElementwiseComposite
from needle.ops.shapes import sum_to


class Compare(Elementwise):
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
    (flags,) = _flags("~", a)
    return eq(flags, as_tensor(False, beside=flags))


def isnan(a: Operand) -> Tensor:
    """Whether each value is NaN."""
    return not_equal(a, a)


class IsFinite(ElementwiseComposite):
    differentiable = False

    def formula(self, a: Tensor) -> Tensor:
        return a - a == 0 if a.dtype.kind == "f" else a == a


def isfinite(a: Operand) -> Tensor:
    """Whether each value is neither infinite nor NaN."""
    return IsFinite()(a)


class AllEqual(Composite):
    differentiable = False

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        return (a == b).all()


def equal(a: Operand, b: Operand) -> bool:
    """Return True if the shapes and all values are equal. To compare elementwise, use `==`."""
    a, b = as_tensors(a, b)
    return a.shape == b.shape and bool(AllEqual()(a, b))


class IsClose(ElementwiseComposite):
    differentiable = False

    def __init__(self, rtol: float, atol: float, equal_nan: bool) -> None:
        self.rtol, self.atol, self.equal_nan = rtol, atol, equal_nan

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = a.double(), b.double()
        close = (a == b) | (isfinite(a - b) & (abs(a - b) <= self.atol + self.rtol * abs(b)))
        return close | (isnan(a) & isnan(b)) if self.equal_nan else close


class AllClose(IsClose):
    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        return super().formula(a, b).all()


def allclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Return True if |a - b| <= atol + rtol * |b| everywhere. An inf is close only to itself."""
    return bool(AllClose(float(rtol), float(atol), bool(equal_nan))(a, b))


class Where(Elementwise):
    kernel = "where"

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (condition, a, b), (_, needs_a, needs_b) = node.inputs, needed(node)
        return (
            None,
            sum_to(where(condition, grad, 0), a.shape) if needs_a else None,
            sum_to(where(condition, 0, grad), b.shape) if needs_b else None,
        )


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Choose elementwise: `a` where the condition is True, and `b` elsewhere.

    A NaN that is not chosen does not reach the result, but the op that produced it may still make
    the gradient NaN. To prevent that, mask that op's input too.
    """
    if not hasattr(condition, "dtype"):
        condition = np.asarray(condition)
    return Where()(condition if condition.dtype == bool_ else condition != 0, a, b)
