"""The length of a vector."""

import math

from needle.autograd import Operand, Tensor
from needle.backend.dtypes import floating
from needle.backend.shapes import Axes
from needle.ops.choices import where
from needle.ops.reductions import Max, Min, Reduction, Summation, summation, with_axes


class EuclideanNorm(Reduction):
    """Of floats. Their squares may be out of range."""

    kernel = "norm"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        length = self.restore_axes(where(node == 0, math.inf, node), a)
        return a / length * self.restore_axes(grad, a)


def _power(a: Tensor, p: float) -> Tensor:
    """a ** p for a >= 0, with slope 0 at 0, where the true one may be infinite."""
    zero = a == 0
    base = where(zero, 1, a)
    return where(zero, 0 if p > 0 else math.inf, base**p)


def norm(a: Operand, p: float | str | None = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """sum(|a| ** p) ** (1 / p) over `dim`, by default all axes. Its slope is 0 where it is 0.

    p may also be inf or -inf for the largest or smallest |a|, 0 to count what is not zero, or
    "fro", which is 2.

    >>> norm([3.0, -4.0]).item()
    5.0
    """
    a, axes = with_axes("norm", a, None, None, dim)
    a = a.to(floating(a.dtype))
    if p is None or p in (2, "fro"):
        return EuclideanNorm(axes, keepdim)(a)
    if isinstance(p, str):
        raise ValueError(f"norm: p must be a number or 'fro', not {p!r}")
    if p == 0:
        return summation(a != 0, axes, keepdim).to(a.dtype)
    if p == 1:
        return summation(abs(a), axes, keepdim)
    sizes, extreme = abs(a), Max if p > 0 else Min
    if math.isinf(p):
        return extreme(axes, keepdim)(sizes)
    # In units of the value that dominates, no power overflows and the sum is at least 1.
    unit = (extreme if a.numel() else Summation)(axes, keepdims=True)(sizes.detach())
    unit = where((unit > 0) & (unit < math.inf), unit, 1)
    length = _power(summation(_power(sizes / unit, p), axes, keepdim), 1 / p)
    return length * unit.reshape(length.shape)
