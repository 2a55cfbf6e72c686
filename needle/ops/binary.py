"""Elementwise ops of two inputs. Operands broadcast, and may be arrays or numbers."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from needle.autograd import Elementwise, Gradients, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.primitives import OnHost, zero_gradient
from needle.backend import Array, Arrays, Device, HostArray
from needle.backend.dtypes import SCALAR_TYPES
from needle.fusion import ElementwiseComposite, planned, planned_gradient
from needle.ops.comparisons import isfinite, where
from needle.ops.shapes import sum_to
from needle.ops.unary import PiecewiseConstant, log, sigmoid


class Add(Elementwise):
    kernel = "add"
    needs_only_shapes = True

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return (
            sum_to(grad, a.shape) if needs_a else None,
            sum_to(grad, b.shape) if needs_b else None,
        )


def add(a: Operand, b: Operand) -> Tensor:
    """Add elementwise, a + b. Shapes broadcast: (n, d) with (d,) gives (n, d)."""
    if type(b) in SCALAR_TYPES:
        return AddScalar(b)(a)
    return AddScalar(a)(b) if type(a) in SCALAR_TYPES else Add()(a, b)


class Subtract(Elementwise):
    kernel = "subtract"
    needs_only_shapes = True

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return (
            sum_to(grad, a.shape) if needs_a else None,
            sum_to(-grad, b.shape) if needs_b else None,
        )


def subtract(a: Operand, b: Operand) -> Tensor:
    """Subtract elementwise, a - b, with broadcasting."""
    if type(b) in SCALAR_TYPES:
        return SubScalar(b)(a)
    return SubFromScalar(a)(b) if type(a) in SCALAR_TYPES else Subtract()(a, b)


class Multiply(Elementwise):
    kernel = "multiply"

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return (
            sum_to(grad * b, a.shape) if needs_a else None,
            sum_to(grad * a, b.shape) if needs_b else None,
        )


def multiply(a: Operand, b: Operand) -> Tensor:
    """Multiply elementwise, a * b, with broadcasting."""
    if type(b) in SCALAR_TYPES:
        return MulScalar(b)(a)
    return MulScalar(a)(b) if type(a) in SCALAR_TYPES else Multiply()(a, b)


class MultiplyNoNan(Elementwise):
    """a * b, but 0 wherever b is 0, even if a is infinite or NaN. So a weight of 0 masks a term."""

    kernel = "multiply_no_nan"

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        da = db = None
        if needs_a:
            da = sum_to(self(b, grad), a.shape)
        if needs_b:
            db = sum_to(self(where((b == 0) & ~isfinite(a), 0, a), grad), b.shape)
        return da, db


def multiply_no_nan(a: Operand, b: Operand) -> Tensor:
    return MultiplyNoNan()(a, b)


class Divide(Elementwise):
    kernel = "divide"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        # Reuse node = a / b: the textbook -a / b**2 overflows for large b.
        return (
            sum_to(grad / b, a.shape) if needs_a else None,
            sum_to(-grad * (node / b), b.shape) if needs_b else None,
        )


def divide(a: Operand, b: Operand) -> Tensor:
    """Divide elementwise, a / b, with broadcasting. Integers give floats."""
    return DivScalar(b)(a) if type(b) in SCALAR_TYPES else Divide()(a, b)


class Power(Elementwise):
    kernel = "power"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, b = (x if x.dtype.kind == "f" else x.to(grad.dtype) for x in node.inputs)
        needs_a, needs_b = needed(node)
        da = db = None
        # Where a derivative is 0 but its formula gives 0 * inf, a base of 1 gives 0.
        if needs_a:
            base = where((a == 0) & (b == 0), 1, a)
            da = sum_to(grad * b * base ** (b - 1), a.shape)
        if needs_b:
            base = where((a == 0) & (b >= 0), 1, a)
            db = sum_to(grad * node * log(base), b.shape)
        return da, db


def _check_not_negative(exponent: HostArray) -> HostArray:
    if (exponent < 0).any():
        raise ValueError("power: a negative power of an integer is no integer; make either a float")
    return exponent


def checked_exponent(a: Operand, b: Operand) -> list[Tensor]:
    """The operands as tensors, unless they are integers and their power would be a fraction."""
    base, exponent = operands = as_tensors(a, b)
    if exponent.dtype.kind == "i" and base.dtype.kind != "f":
        OnHost(_check_not_negative)(exponent)
    return operands


def power(a: Operand, b: Operand) -> Tensor:
    """Raise to a power elementwise, a ** b, with broadcasting.

    The derivative of x ** 0 is 0, even at x = 0. The derivative of 0 ** p is 0 for p >= 0.
    Integers cannot be raised to a tensor of negative integers.
    """
    return PowerScalar(b)(a) if type(b) in SCALAR_TYPES else Power()(*checked_exponent(a, b))


class Atan2(Elementwise):
    kernel = "atan2"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = (x.to(grad.dtype) for x in node.inputs), needed(node)
        # (b, -a) / (a^2 + b^2), in units of the larger, in which no square overflows or underflows.
        unit = maximum(abs(a), abs(b)).detach()
        unit = where(unit == 0, math.inf, unit)
        y, x = (where(unit == math.inf, 1, z / unit) for z in (a, b))
        scaled = grad / (x * x + y * y)
        return (
            sum_to(scaled * x / unit, a.shape) if needs_a else None,
            sum_to(-scaled * y / unit, b.shape) if needs_b else None,
        )


def atan2(a: Operand, b: Operand) -> Tensor:
    """The angle of the point (x, y) = (b, a), in [-pi, pi]. Its gradient at the origin is 0."""
    return Atan2()(a, b)


class LogAddExp(Elementwise):
    kernel = "logaddexp"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = (x.to(grad.dtype) for x in node.inputs), needed(node)
        gap = where((a == b) & ~isfinite(a), 0, a - b)
        return (
            sum_to(grad * sigmoid(gap), a.shape) if needs_a else None,
            sum_to(grad * sigmoid(-gap), b.shape) if needs_b else None,
        )


def logaddexp(a: Operand, b: Operand) -> Tensor:
    """Compute log(exp(a) + exp(b)) without overflow. Equal infinities split the gradient."""
    return LogAddExp()(a, b)


class WithScalar(Elementwise):
    """An op on one tensor and a number, which is a setting and so gets no gradient."""

    def __init__(self, scalar: Any) -> None:
        if type(scalar) is not float and type(scalar) is not int:
            name = type(self).__name__
            if getattr(scalar, "requires_grad", False):
                raise TypeError(f"{name}: a scalar gets no gradient; use an operator")
            # An array can change later, so it is read as a tensor, which listeners observe.
            scalar = (as_tensor if type(scalar) is np.ndarray else np.asarray)(scalar).item()
            if not isinstance(scalar, int | float):
                raise TypeError(f"{name}: the scalar must be an int or a float, not {scalar!r}")
        self.scalar: float = scalar

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.apply(self.kernel, arrays[0], self.scalar)


class AddScalar(WithScalar):
    kernel = "add"
    needs_only_shapes = True

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad


def add_scalar(a: Operand, scalar: Operand) -> Tensor:
    """Add a number, a + scalar. The graph gets one node with one input."""
    return AddScalar(scalar)(a)


class SubScalar(AddScalar):
    kernel = "subtract"


class SubFromScalar(WithScalar):
    needs_only_shapes = True

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.apply("subtract", self.scalar, arrays[0])

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad


class MulScalar(WithScalar):
    kernel = "multiply"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return self(grad)


def mul_scalar(a: Operand, scalar: Operand) -> Tensor:
    """Multiply by a number, a * scalar. The graph gets one node with one input."""
    return MulScalar(scalar)(a)


class DivScalar(WithScalar):
    kernel = "divide"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return self(grad)


def divide_scalar(a: Operand, scalar: Operand) -> Tensor:
    """Divide by a number, a / scalar. The graph gets one node with one input."""
    return DivScalar(scalar)(a)


_SIMPLE_POWERS = frozenset({-1, -0.5, 0.5, 1, 2, 3})  # the general power is much slower


class PowerScalar(WithScalar):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        if a.dtype.kind == "f" and self.scalar in _SIMPLE_POWERS:
            return (
                device.apply("multiply", a, a) if self.scalar == 2 else self._simple(device, arrays)
            )
        # A negative power of an integer is a fraction.
        return device.apply("power", a, float(self.scalar) if self.scalar < 0 else self.scalar)

    @planned
    def _simple(self, device: Device, arrays: Arrays) -> Array:
        (a,), n = arrays, abs(self.scalar)
        result = device.apply("sqrt" if n == 0.5 else "copy", a)
        for _ in range(1, int(n)):
            result = device.apply("multiply", result, a)
        return result if self.scalar > 0 else device.apply("divide", 1, result)

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,), n = node.inputs, self.scalar
        if n == 0:
            return zero_gradient(a)
        return grad * n * (a if n == 2 else a ** (n - 1))


def power_scalar(a: Operand, scalar: Operand) -> Tensor:
    """Raise to a constant power, a ** scalar. The graph gets one node with one input."""
    return PowerScalar(scalar)(a)


def _share_of_gradient(grad: Tensor, loses: Tensor, tied: Tensor) -> Tensor:
    return where(loses, 0, where(tied, grad / 2, grad))


class Maximum(Elementwise):
    kernel = "maximum"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return (
            sum_to(_share_of_gradient(grad, a < b, a == b), a.shape) if needs_a else None,
            sum_to(_share_of_gradient(grad, b < a, a == b), b.shape) if needs_b else None,
        )


def maximum(a: Operand, b: Operand) -> Tensor:
    """The elementwise maximum of `a` and `b`. A tie splits the gradient evenly."""
    return Maximum()(a, b)


class Minimum(Elementwise):
    kernel = "minimum"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return (
            sum_to(_share_of_gradient(grad, a > b, a == b), a.shape) if needs_a else None,
            sum_to(_share_of_gradient(grad, b > a, a == b), b.shape) if needs_b else None,
        )


def minimum(a: Operand, b: Operand) -> Tensor:
    """The elementwise minimum of `a` and `b`. A tie splits the gradient evenly."""
    return Minimum()(a, b)


class Clip(ElementwiseComposite):
    """Its inputs are the values, and a limit for each of `beyond`, which are < and >."""

    def __init__(self, *beyond: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.beyond = beyond

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        """The same values as the formula, whose masks only the gradient needs."""
        if len(self.beyond) == 2:
            return device.apply("clip", *arrays)
        return device.apply("maximum" if self.beyond[0] is operator.lt else "minimum", *arrays)

    def formula(self, a: Tensor, *limits: Tensor) -> Tensor:
        for beyond, limit in zip(self.beyond, limits, strict=True):
            a = where(beyond(a, limit) | (limit != limit), limit, a)
        return where(a == a, a, a.detach())


def clipping(min: Operand | None, max: Operand | None) -> tuple[Clip, tuple[Operand, ...]]:
    """The op for these limits, and its inputs after the first."""
    if min is not None and max is not None:
        return Clip(operator.lt, operator.gt), (min, max)
    if min is not None:
        return Clip(operator.lt), (min,)
    if max is not None:
        return Clip(operator.gt), (max,)
    raise ValueError("clip: give min, max or both")


def clip(a: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit each value to the range [min, max]. The derivative is 1 at the limits themselves.

    A value or a limit of NaN gives NaN, with the derivative 0.
    """
    op, limits = clipping(min, max)
    return op(*as_tensors(a, *limits))


def _check_nonzero(divisor: HostArray) -> HostArray:
    if not divisor.all():
        raise ZeroDivisionError("an integer was divided by zero")
    return divisor


def checked_divisor(a: Operand, b: Operand) -> Operand:
    """`b`, unless it would divide integers by zero, for which they have no inf or NaN."""
    dividend, divisor = as_tensors(a, b)
    if "f" in (dividend.dtype.kind, divisor.dtype.kind) or (isinstance(b, int) and b != 0):
        return b
    OnHost(_check_nonzero)(divisor)
    return b


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """Divide and round down, a // b, as Python does. Dividing an integer by zero raises."""
    return PiecewiseConstant("floor_divide")(a, checked_divisor(a, b))


class Remainder(Elementwise):
    kernel = "remainder"

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return (
            sum_to(grad, a.shape) if needs_a else None,
            sum_to(-grad * (a // b), b.shape) if needs_b else None,
        )


def remainder(a: Operand, b: Operand) -> Tensor:
    """The remainder a % b, with the sign of `b` as in Python. An integer divisor of 0 raises."""
    return Remainder()(a, checked_divisor(a, b))
