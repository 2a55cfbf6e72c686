"""Ops whose results move in steps, and so have slope 0, and what a division leaves over."""

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.primitives import zero_gradient
from needle.backend import Array, Arrays, Device, HostArray
from needle.ops.choices import where
from needle.ops.comparisons import isfinite
from needle.ops.on_host import OnHost
from needle.ops.shapes import sum_to


class Stepwise(KernelOp):
    reads_values = False

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.apply(self.kernel, *arrays)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        pairs = zip(node.inputs, needed(node), strict=True)
        return [zero_gradient(x) if wanted else None for x, wanted in pairs]


def sign(a: Operand) -> Tensor:
    """1 above zero, -1 below it, and else 0, also for NaN."""
    return Stepwise("sign")(a)


def floor(a: Operand) -> Tensor:
    """The whole number at or below each value, in the same dtype."""
    a = as_tensor(a)
    return Stepwise("floor" if a.dtype.kind == "f" else "copy")(a)


def round(a: Operand, *, decimals: int = 0) -> Tensor:
    """Round to so many decimal places, in the same dtype. A half goes to the even neighbour."""
    a = as_tensor(a)
    if decimals == 0:
        return Stepwise("round" if a.dtype.kind == "f" else "copy")(a)
    if a.dtype.kind != "f":
        raise TypeError(f"round: decimals= needs floats, not {a.dtype}")
    scale = 10.0 ** abs(decimals)
    rounded = round(a * scale) / scale if decimals > 0 else round(a / scale) * scale
    return where(isfinite(rounded), rounded, Stepwise("copy")(a))  # too large to have decimals


def _not_zero(divisor: HostArray) -> HostArray:
    if not divisor.all():
        raise ZeroDivisionError("an integer was divided by zero")
    return divisor


def checked_divisor(a: Operand, b: Operand) -> Operand:
    """`b`, unless it would divide integers by zero, for which they have no inf or NaN."""
    dividend, divisor = as_tensors(a, b)
    if "f" in (dividend.dtype.kind, divisor.dtype.kind) or (isinstance(b, int) and b != 0):
        return b
    OnHost(_not_zero)(divisor)
    return b


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """a // b, rounded down as in Python. An integer divided by zero raises."""
    return Stepwise("floor_divide")(a, checked_divisor(a, b))


class Remainder(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return device.apply("remainder", a, b)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (for_a, for_b) = node.inputs, needed(node)
        return (
            sum_to(grad, a.shape) if for_a else None,
            sum_to(-grad * (a // b), b.shape) if for_b else None,
        )


def remainder(a: Operand, b: Operand) -> Tensor:
    """a % b, with the sign of `b` as in Python. An integer divided by zero raises."""
    return Remainder()(a, checked_divisor(a, b))
