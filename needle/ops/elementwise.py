"""Elementwise ops. Their operands broadcast, and may be arrays or numbers."""

import math
from typing import Any

import numpy as np

from needle.arrays import SCALAR_TYPES, bool_, floating, promote, promote_scalar
from needle.autograd import (
    Gradients,
    KernelOp,
    Operand,
    Tensor,
    as_tensors,
    needs,
    wrap,
    zero_gradient,
)
from needle.backend import Array, DType
from needle.devices import Device
from needle.ops.shapes import sum_to


class Elementwise(KernelOp):
    """One map kernel. Subclasses give the gradient for one input, at the result's shape."""

    kernel: str

    def compute(self, *arrays: Array) -> Array:
        return self.device.apply(self.kernel, *arrays)

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor | None:
        raise NotImplementedError

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor | Gradients:
        grads = []
        for i, x in enumerate(node.inputs):
            part = self.partial(i, grad, node) if needs(x) else None
            grads.append(None if part is None else sum_to(part, x._array.shape))
        return tuple(grads)


class Real(KernelOp):
    """A function of one tensor whose result is floating point."""

    kernel: str

    def compute(self, a: Array) -> Array:
        return self.device.apply(self.kernel, a, dtype=floating(a.dtype))


class WithScalar(KernelOp):
    kernel: str

    def __init__(self, scalar: Any) -> None:
        if type(scalar) is not float and type(scalar) is not int:
            if getattr(scalar, "requires_grad", False):
                raise TypeError(
                    f"{type(self).__name__}: a scalar gets no gradient; use an operator"
                )
            # An array goes by way of a tensor, so that jit refuses to bake its value in.
            scalar = (Tensor(scalar) if type(scalar) is np.ndarray else np.asarray(scalar)).item()
        self.scalar: float = scalar

    def result_dtype(self, a: Array) -> DType:
        return promote_scalar(a.dtype, self.scalar)

    def compute(self, a: Array) -> Array:
        device, dtype = self.device, self.result_dtype(a)
        out = device.empty(a.shape, dtype) if a.ndim < 4 else device.empty_like(a, dtype)
        device.map(self.kernel, out, a, self.scalar)
        return out


class Add(Elementwise):
    kernel = "add"

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        return grad


class AddScalar(WithScalar):
    kernel = "add"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad


def add(a: Operand, b: Operand) -> Tensor:
    """a + b"""
    if type(a) in SCALAR_TYPES:
        a, b = b, a
    return AddScalar(b)(a) if type(b) in SCALAR_TYPES else Add()(a, b)


def add_scalar(a: Operand, scalar: Any) -> Tensor:
    """a + scalar"""
    return AddScalar(scalar)(a)


class Subtract(Elementwise):
    kernel = "subtract"

    def compute(self, *arrays: Array) -> Array:
        if arrays[0].dtype == bool_ == arrays[1].dtype:
            raise TypeError("subtract: cannot subtract bools; use != or convert them first")
        return self.device.apply(self.kernel, *arrays)

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        return negate(grad) if i else grad


def subtract(a: Operand, b: Operand) -> Tensor:
    """a - b"""
    return Subtract()(a, b)


class Multiply(Elementwise):
    kernel = "multiply"

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        return Multiply()(grad, node.inputs[1 - i])


class MulScalar(WithScalar):
    kernel = "multiply"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return MulScalar(self.scalar)(grad)


def multiply(a: Operand, b: Operand) -> Tensor:
    """a * b"""
    if type(a) in SCALAR_TYPES:
        a, b = b, a
    return MulScalar(b)(a) if type(b) in SCALAR_TYPES else Multiply()(a, b)


def mul_scalar(a: Operand, scalar: Any) -> Tensor:
    """a * scalar"""
    return MulScalar(scalar)(a)


class Divide(Elementwise):
    def compute(self, a: Array, b: Array) -> Array:  # type: ignore[override]
        return self.device.apply("divide", a, b, dtype=floating(promote(a.dtype, b.dtype)))

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        # The textbook -a / b**2 overflows for large b.
        b = node.inputs[1]
        return -grad * (node / b) if i else grad / b


class DivScalar(WithScalar):
    kernel = "divide"

    def result_dtype(self, a: Array) -> DType:
        return floating(a.dtype)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return DivScalar(self.scalar)(grad)


def divide(a: Operand, b: Operand) -> Tensor:
    """a / b"""
    return DivScalar(b)(a) if type(b) in SCALAR_TYPES else Divide()(a, b)


def divide_scalar(a: Operand, scalar: Any) -> Tensor:
    """a / scalar"""
    return DivScalar(scalar)(a)


class Power(Elementwise):
    kernel = "power"

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        a, b = (x if x.dtype.kind == "f" else x.to(grad.dtype) for x in node.inputs)
        # Where the slope is 0 but its formula gives 0 * inf, a base of 1 gives 0.
        if i:
            return grad * node * log(where((a == 0) & (b >= 0), 1, a))
        return grad * b * power(where((a == 0) & (b == 0), 1, a), b - 1)


class PowerScalar(WithScalar):
    kernel = "power"

    def result_dtype(self, a: Array) -> DType:
        return floating(a.dtype) if self.scalar < 0 else super().result_dtype(a)

    def compute(self, a: Array) -> Array:
        if self.scalar == 2:  # the general power is twenty times slower
            return self.device.apply("multiply", a, a, dtype=self.result_dtype(a))
        return super().compute(a)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        a, n = node.inputs[0], self.scalar
        if n == 0:
            return zero_gradient(a)
        return Multiply()(MulScalar(n)(grad), a if n == 2 else PowerScalar(n - 1)(a))


def power(a: Operand, b: Operand) -> Tensor:
    """a ** b. The slope of x ** 0 is 0, also at 0, and so is that of 0 ** p for p >= 0."""
    return PowerScalar(b)(a) if type(b) in SCALAR_TYPES else Power()(a, b)


def power_scalar(a: Operand, scalar: Any) -> Tensor:
    """a ** scalar"""
    return PowerScalar(scalar)(a)


class Negate(Elementwise):
    kernel = "negate"

    def compute(self, *arrays: Array) -> Array:
        if arrays[0].dtype == bool_:
            raise TypeError("negate: cannot negate bools; use ~ or convert them first")
        return self.device.apply(self.kernel, *arrays)

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        return negate(grad)


def negate(a: Operand) -> Tensor:
    """-a"""
    return Negate()(a)


class Abs(Elementwise):
    kernel = "abs"

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        return grad * wrap(grad.device.apply("sign", node.inputs[0]._array), grad.device)


def abs(a: Operand) -> Tensor:
    """|a|, with slope 0 at 0."""
    return Abs()(a)


class Exp(Real):
    kernel = "exp"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * node


def exp(a: Operand) -> Tensor:
    """e ** a"""
    return Exp()(a)


class Log(Real):
    kernel = "log"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / node.inputs[0]


def log(a: Operand) -> Tensor:
    """The natural logarithm."""
    return Log()(a)


class Sqrt(Real):
    kernel = "sqrt"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad / (node * 2)


def sqrt(a: Operand) -> Tensor:
    """The square root."""
    return Sqrt()(a)


class Sin(Real):
    kernel = "sin"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * cos(node.inputs[0])


def sin(a: Operand) -> Tensor:
    """The sine, of radians."""
    return Sin()(a)


class Cos(Real):
    kernel = "cos"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -grad * sin(node.inputs[0])


def cos(a: Operand) -> Tensor:
    """The cosine, of radians."""
    return Cos()(a)


class Tanh(Real):
    kernel = "tanh"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * (1 - node * node)


def tanh(a: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return Tanh()(a)


class Sigmoid(Real):
    kernel = "sigmoid"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * (node * (1 - node))


def sigmoid(a: Operand) -> Tensor:
    """1 / (1 + exp(-a)), without overflow."""
    return Sigmoid()(a)


class Softplus(Real):
    kernel = "softplus"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad * sigmoid(node.inputs[0])


def softplus(a: Operand) -> Tensor:
    """log(1 + exp(a)), without overflow."""
    return Softplus()(a)


class Erf(Real):
    kernel = "erf"

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        return grad * exp(a * -1.0 * a) * (2 / math.sqrt(math.pi))


def erf(a: Operand) -> Tensor:
    """The error function."""
    return Erf()(a)


class Relu(KernelOp):
    def compute(self, a: Array) -> Array:
        return self.device.apply("relu", a)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        # Gating by the result, not the input, lets a replay skip storing the input.
        return Gate()(grad, node)


class Gate(Elementwise):
    """The first input, but 0 where the second is not positive."""

    kernel = "gate"

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor | None:
        return None if i else Gate()(grad, node.inputs[1])


def relu(a: Operand) -> Tensor:
    """max(a, 0), with slope 0 at 0. NaN stays NaN."""
    return Relu()(a)


class Match(Elementwise):
    """The first input where the other two are equal, and 0 elsewhere."""

    kernel = "match"

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor | None:
        return None if i else Match()(grad, *node.inputs[1:])


class Maximum(Elementwise):
    kernel = "maximum"

    def loses(self, a: Tensor, b: Tensor) -> Tensor:
        return a < b

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor:
        a, b = node.inputs[i], node.inputs[1 - i]
        return where(self.loses(a, b), 0, where(a == b, grad / 2, grad))


class Minimum(Maximum):
    kernel = "minimum"

    def loses(self, a: Tensor, b: Tensor) -> Tensor:
        return a > b


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair. A tie splits the gradient evenly."""
    return Maximum()(a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair. A tie splits the gradient evenly."""
    return Minimum()(a, b)


class Where(Elementwise):
    kernel = "where"

    def partial(self, i: int, grad: Tensor, node: Tensor) -> Tensor | None:
        condition = node.inputs[0]
        return None if i == 0 else where(condition, *((grad, 0) if i == 1 else (0, grad)))


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, else `b`.

    A NaN that is not chosen does not reach the value, but the op that made it may still send NaN
    to the gradient: mask that op's input too.
    """
    if not isinstance(condition, Tensor):
        condition = np.asarray(condition)
    return Where()(condition if condition.dtype == bool_ else condition != 0, a, b)


def clip(a: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit to [min, max]. The slope is 1 inside and on the limits."""
    (result,) = as_tensors(a)
    if min is None and max is None:
        raise ValueError("clip: give min, max or both")
    if min is not None:
        result = where(result < min, min, result)
    return result if max is None else where(result > max, max, result)


class Convert(KernelOp):
    """A copy, on this device and in this dtype."""

    def __init__(self, target: Device, dtype: DType) -> None:
        self.target, self.dtype = target, dtype

    def compute(self, a: Array) -> Array:
        self.device = self.target
        return self.device.copy(a, self.dtype)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad.to(node.inputs[0].device)


def convert(a: Tensor, device: Device, dtype: DType) -> Tensor:
    """Rounding to integers has no slope, so it leaves the graph."""
    return Convert(device, dtype)(a if dtype.kind == "f" or dtype == a.dtype else a.detach())
