"""Arithmetic, comparisons and the other functions that treat each element alone."""

# needle's ops are annotated with its base class, though they return the class of their inputs.
# mypy: disable-error-code="return-value"
from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import needle as ndl
from needle import ops
from needle.autograd import Gradients, Operand
from needle.autograd.backward import needed
from needle.autograd.modes import is_in_graph
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import promote
from needle.fusion import ElementwiseComposite, planned_gradient
from needle.ops import comparisons, unary
from needle.ops.binary import Remainder, checked_divisor
from needle.ops.comparisons import Compare
from needle.ops.shapes import sum_to
from needle.torch.dtypes import float32
from needle.torch.functions.promotion import floats, narrowed, narrowed_if_floats, narrowed_together
from needle.torch.random import Generator, drawing_from
from needle.torch.settings import defaults
from needle.torch.wrappers import renamed, retyped

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor


def _of_floats(name: str, op: Callable[[Any], ndl.Tensor]) -> Callable[[Tensor], Tensor]:
    """A function that turns integers into the default dtype."""

    def function(input: Tensor) -> Tensor:
        return op(input if defaults.dtype is float32 else floats(input))

    function.__doc__ = getattr(ops, name).__doc__
    return renamed(function, __name__, name)


acos = _of_floats("acos", unary.Acos())
acosh = _of_floats("acosh", unary.Acosh())
asin = _of_floats("asin", unary.Asin())
asinh = _of_floats("asinh", unary.Asinh())
atan = _of_floats("atan", unary.Atan())
atanh = _of_floats("atanh", unary.Atanh())
cos = _of_floats("cos", unary.Cos())
cosh = _of_floats("cosh", unary.Cosh())
erf = _of_floats("erf", unary.Erf())
exp = _of_floats("exp", unary.Exp())
expm1 = _of_floats("expm1", unary.Expm1())
lgamma = _of_floats("lgamma", unary.Lgamma())
log = _of_floats("log", unary.Log())
log10 = _of_floats("log10", unary.Log10())
log1p = _of_floats("log1p", unary.Log1p())
log2 = _of_floats("log2", unary.Log2())
rsqrt = _of_floats("rsqrt", unary.Rsqrt())
sigmoid = _of_floats("sigmoid", unary.Sigmoid())
sin = _of_floats("sin", unary.Sin())
sinh = _of_floats("sinh", unary.Sinh())
sqrt = _of_floats("sqrt", unary.Sqrt())
tan = _of_floats("tan", unary.Tan())
tanh = _of_floats("tanh", unary.Tanh())

# These are the same in needle and in PyTorch.
abs = retyped(ops.abs)
allclose = ops.allclose
equal = ops.equal
floor = retyped(ops.floor)
isfinite = retyped(ops.isfinite)
isnan = retyped(ops.isnan)
relu = retyped(ops.relu)
round = retyped(ops.round)
sign = retyped(ops.sign)


def _as_factor(factor: ndl.Tensor, *operands: ndl.Tensor) -> ndl.Tensor:
    """`alpha` or `value`, in the operands' dtype, which it never widens."""
    dtype = promote(*[x.dtype for x in operands])
    if factor.dtype.kind == "f" and dtype.kind != "f":
        raise TypeError(f"alpha or value is a float, and the tensors hold {dtype}; use float()")
    return factor.to(dtype)


class AddMultiple(ElementwiseComposite):
    """combine(a, b * alpha)"""

    def __init__(self, combine: Callable[..., ndl.Tensor]) -> None:
        self.combine = combine

    def formula(self, a: ndl.Tensor, b: ndl.Tensor, alpha: ndl.Tensor) -> ndl.Tensor:
        return self.combine(a, b * _as_factor(alpha, a, b))


class ZeroGradient(unary.PiecewiseConstant):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return arrays[0]


def with_zero_gradient(result: ndl.Tensor, *inputs: Any) -> Tensor:
    """`result`, which was computed outside the graph. As in PyTorch, its inputs get zeros."""
    return ZeroGradient("copy")(result, *inputs) if is_in_graph(*inputs) else result


def _first_operand(number: Any, other: Any) -> Any:
    """Python's operators would give a number for two numbers, where PyTorch gives a tensor."""
    from needle.torch.tensors import tensor  # late, since Tensor's methods come from here

    return number if isinstance(other, ndl.Tensor) else tensor(number)


def add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    if not isinstance(input, ndl.Tensor):
        input = _first_operand(input, other)
    return input + other if alpha == 1 else AddMultiple(ops.add)(*narrowed(input, other), alpha)


def sub(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    if not isinstance(input, ndl.Tensor):
        input = _first_operand(input, other)
    if alpha == 1:
        return input - other
    return AddMultiple(ops.subtract)(*narrowed(input, other), alpha)


def mul(input: Any, other: Operand) -> Tensor:
    if not isinstance(input, ndl.Tensor):
        input = _first_operand(input, other)
    return input * other


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if not isinstance(input, ndl.Tensor):
        input = _first_operand(input, other)
    if rounding_mode is None:
        return input / other
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode must be 'floor', 'trunc' or None, not {rounding_mode!r}")
    if rounding_mode == "floor":
        return input // other
    floor = input // other
    if floor.dtype.kind == "f":
        return with_zero_gradient(_truncated((input / other).detach()), input, other)
    return floor + ((floor < 0) & (input % other != 0))


def pow(input: Any, exponent: Operand) -> Tensor:
    return input**exponent


def true_divide(input: Any, other: Any) -> Tensor:
    return div(input, other)


def floor_divide(input: Any, other: Any) -> Tensor:
    return div(input, other, rounding_mode="floor")


def remainder(input: Any, other: Any) -> Tensor:
    return input % other


class Fmod(ElementwiseComposite):
    def formula(self, a: ndl.Tensor, b: ndl.Tensor) -> ndl.Tensor:
        """A remainder of magnitudes is exact, but an integer's magnitude may not fit its dtype."""
        if "f" in (a.dtype.kind, b.dtype.kind):
            rest = Remainder()(ops.abs(a), ops.abs(b))
            return ops.where(a < 0, -rest, rest)
        rest = Remainder()(a, b)
        return ops.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)

    @planned_gradient
    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return (
            sum_to(grad, a.shape) if needs_a else None,
            sum_to(-grad * _truncated(a / b), b.shape) if needs_b else None,
        )


def fmod(input: Tensor, other: Operand) -> Tensor:
    """The remainder with the sign of `input`, as in C."""
    input, other = narrowed(input, other)
    return Fmod()(input, checked_divisor(input, other))


def _truncated(x: ndl.Tensor) -> ndl.Tensor:
    return ops.where(x < 0, Ceil()(x), ops.floor(x))


class Lerp(ElementwiseComposite):
    def formula(self, start: ndl.Tensor, end: ndl.Tensor, weight: ndl.Tensor) -> ndl.Tensor:
        """It interpolates from the nearer end, so that the result is exact at both ends."""
        is_near_start = ops.abs(weight) < 0.5
        nearer, step = (
            ops.where(is_near_start, start, end),
            ops.where(is_near_start, weight, weight - 1),
        )
        return nearer + step * (end - start)


def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    if isinstance(weight, ndl.Tensor):
        return Lerp()(*narrowed_together(input, end, weight))
    return Lerp()(*narrowed_together(input, end), weight)


class AddScaled(ElementwiseComposite):
    """a + combine(value * b, c)"""

    def __init__(self, combine: Callable[..., ndl.Tensor]) -> None:
        self.combine = combine

    def formula(self, a: ndl.Tensor, b: ndl.Tensor, c: ndl.Tensor, value: ndl.Tensor) -> ndl.Tensor:
        return a + self.combine(_as_factor(value, a, b, c) * b, c)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return AddScaled(ops.multiply)(*narrowed_together(input, tensor1, tensor2), value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return AddScaled(ops.divide)(*narrowed_together(input, tensor1, tensor2), value)


def neg(input: Tensor) -> Tensor:
    return -input


def square(input: Tensor) -> Tensor:
    return ops.power(input, 2)


def reciprocal(input: Tensor) -> Tensor:
    return ops.divide(1, floats(input))


class Ceil(ElementwiseComposite):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return -ops.floor(-x)


def ceil(input: Tensor) -> Tensor:
    return Ceil()(input)


def atan2(input: Tensor, other: Tensor) -> Tensor:
    return ops.atan2(*narrowed_if_floats(input, other))


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    return ops.logaddexp(*narrowed_if_floats(input, other))


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        input, min = narrowed(input, min)
    if max is not None:
        input, max = narrowed(input, max)
    return ops.clip(input, min, max)


clip = clamp


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return clamp(input, max=max)


def maximum(input: Tensor, other: Operand) -> Tensor:
    return ops.maximum(*narrowed(input, other))


def minimum(input: Tensor, other: Operand) -> Tensor:
    return ops.minimum(*narrowed(input, other))


def eq(input: Tensor, other: Operand) -> Tensor:
    return input == other


def ne(input: Tensor, other: Operand) -> Tensor:
    return input != other


def lt(input: Tensor, other: Operand) -> Tensor:
    return input < other


def le(input: Tensor, other: Operand) -> Tensor:
    return input <= other


def gt(input: Tensor, other: Operand) -> Tensor:
    return input > other


def ge(input: Tensor, other: Operand) -> Tensor:
    return input >= other


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return comparisons.IsClose(float(rtol), float(atol), bool(equal_nan))(input, other)


def isinf(input: Tensor) -> Tensor:
    return ops.abs(input) == math.inf


def truth(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "b" else x != 0


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return Compare("minimum")(truth(input), truth(other))


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return Compare("maximum")(truth(input), truth(other))


def logical_not(input: Tensor) -> Tensor:
    return ops.logical_not(input) if input.dtype.kind == "b" else input == 0


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    return with_zero_gradient(drawing_from(generator).call(ops.bernoulli, input), input)


def nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """By default an infinity becomes the dtype's largest or lowest number."""
    if not input.is_floating_point():
        return input.clone()
    largest = float(np.finfo(input.dtype).max)
    x = ops.masked_fill(input, input == math.inf, largest if posinf is None else posinf)
    x = ops.masked_fill(x, input == -math.inf, -largest if neginf is None else neginf)
    return ops.masked_fill(x, input != input, nan or 0.0)
