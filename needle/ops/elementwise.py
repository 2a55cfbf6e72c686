"""Arithmetic, element by element. Operands broadcast, and may be arrays or numbers."""

from typing import Any

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.autograd.primitives import zero_gradient
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import (
    SCALAR_TYPES,
)
from needle.ops.choices import where
from needle.ops.comparisons import isfinite
from needle.ops.functions import log
from needle.ops.shapes import sum_to


class Add(KernelOp):
    needs_only_shapes = True

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("add", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        return (
            sum_to(grad, a.shape) if for_a else None,
            sum_to(grad, b.shape) if for_b else None,
        )


def add(a: Operand, b: Operand) -> Tensor:
    """a + b. Shapes broadcast: (n, d) with (d,) gives (n, d)."""
    if type(b) in SCALAR_TYPES:
        return AddScalar(b)(a)
    return AddScalar(a)(b) if type(a) in SCALAR_TYPES else Add()(a, b)


class Subtract(KernelOp):
    needs_only_shapes = True

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("subtract", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        return (
            sum_to(grad, a.shape) if for_a else None,
            sum_to(-grad, b.shape) if for_b else None,
        )


def subtract(a: Operand, b: Operand) -> Tensor:
    """a - b, with broadcasting."""
    if type(b) in SCALAR_TYPES:
        return SubScalar(b)(a)
    return SubFromScalar(a)(b) if type(a) in SCALAR_TYPES else Subtract()(a, b)


class Multiply(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("multiply", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        return (
            sum_to(grad * b, a.shape) if for_a else None,
            sum_to(grad * a, b.shape) if for_b else None,
        )


def multiply(a: Operand, b: Operand) -> Tensor:
    """a * b, with broadcasting."""
    if type(b) in SCALAR_TYPES:
        return MulScalar(b)(a)
    return MulScalar(a)(b) if type(a) in SCALAR_TYPES else Multiply()(a, b)


class MultiplyNoNan(KernelOp):
    """a * b, but 0 wherever b is 0, even if a is infinite or NaN. So a weight of 0 masks a term."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("multiply_no_nan", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        da = db = None
        if for_a:
            da = sum_to(self(b, grad), a.shape)
        if for_b:
            db = sum_to(self(where((b == 0) & ~isfinite(a), 0, a), grad), b.shape)
        return da, db


def multiply_no_nan(a: Operand, b: Operand) -> Tensor:
    return MultiplyNoNan()(a, b)


class Divide(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("divide", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        # Reuse node = a / b: the textbook -a / b**2 overflows for large b.
        return (
            sum_to(grad / b, a.shape) if for_a else None,
            sum_to(-grad * (node / b), b.shape) if for_b else None,
        )


def divide(a: Operand, b: Operand) -> Tensor:
    """a / b, with broadcasting. Integers give float32."""
    return DivScalar(b)(a) if type(b) in SCALAR_TYPES else Divide()(a, b)


class Power(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("power", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, b = (x if x.dtype.kind == "f" else x.to(grad.dtype) for x in node.inputs)
        for_a, for_b = needed(node)
        da = db = None
        # Where a slope is 0 but its formula gives 0 * inf, a base of 1 gives 0.
        if for_a:
            base = where((a == 0) & (b == 0), 1, a)
            da = sum_to(grad * b * base ** (b - 1), a.shape)
        if for_b:
            base = where((a == 0) & (b >= 0), 1, a)
            db = sum_to(grad * node * log(base), b.shape)
        return da, db


def power(a: Operand, b: Operand) -> Tensor:
    """a ** b. The slope of x ** 0 is 0, also at 0, and so is that of 0 ** p for p >= 0."""
    return PowerScalar(b)(a) if type(b) in SCALAR_TYPES else Power()(a, b)


class Negate(KernelOp):
    needs_only_shapes = True

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        return device.apply("negate", a)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad


def negate(a: Operand) -> Tensor:
    """-a, elementwise."""
    return Negate()(a)


class WithScalar(KernelOp):
    """An op on one tensor and a number, which is a setting and so gets no gradient."""

    kernel: str

    def __init__(self, scalar: Any) -> None:
        if type(scalar) is not float and type(scalar) is not int:
            name = type(self).__name__
            if getattr(scalar, "requires_grad", False):
                raise TypeError(f"{name}: a scalar gets no gradient; use an operator")
            # An array can change later, so it is read as a tensor, which listeners hear.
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
    """a + scalar, as one node with one input."""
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
        return grad * self.scalar


def mul_scalar(a: Operand, scalar: Operand) -> Tensor:
    """a * scalar, as one node with one input."""
    return MulScalar(scalar)(a)


class DivScalar(WithScalar):
    kernel = "divide"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / self.scalar


def divide_scalar(a: Operand, scalar: Operand) -> Tensor:
    """a / scalar, as one node with one input."""
    return DivScalar(scalar)(a)


class PowerScalar(WithScalar):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a,) = arrays
        if self.scalar in (2, 3) and a.dtype.kind == "f":  # the general power is much slower
            square = device.apply("multiply", a, a)
            return square if self.scalar == 2 else device.apply("multiply", square, a)
        # A negative power of an integer is a fraction.
        return device.apply("power", a, float(self.scalar) if self.scalar < 0 else self.scalar)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,), n = node.inputs, self.scalar
        if n == 0:
            return zero_gradient(a)
        return grad * n * (a if n == 2 else a ** (n - 1))


def power_scalar(a: Operand, scalar: Operand) -> Tensor:
    """a ** scalar, as one node with one input."""
    return PowerScalar(scalar)(a)
