"""Padding."""

import operator
from collections.abc import Sequence

import numpy as np

import needle as ndl
from needle.autograd import Gradients, KernelOp
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.shapes import as_shape
from needle.fusion import Composite
from needle.ops.indexing import as_fill_value
from needle.ops.shapes import Key, along
from needle.torch import layouts
from needle.torch.layouts import in_format_of
from needle.torch.nn.modules.layer import Layer, describe
from needle.torch.tensors import Tensor

_PAD_MODES = "constant", "reflect", "replicate", "circular"


class Surround(KernelOp):
    """The first input, with margins of these widths that are filled with the second."""

    def __init__(self, widths: Sequence[Sequence[int]], shape: Shape) -> None:
        sides = list(zip(widths, shape, strict=True))
        self.shape = tuple(before + n + after for (before, after), n in sides)
        self.inside: Key = (*(slice(before, before + n) for (before, _), n in sides), ...)

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        x, value = arrays
        out = device.empty_like(x, x.dtype, self.shape)
        device.map("copy", out, value)
        device.map("copy", out[self.inside], x)
        return out

    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> Gradients:
        return grad[self.inside], None


def _repeated(edge: ndl.Tensor, axis: int, count: int) -> list[ndl.Tensor]:
    """The first copy is no broadcast, since `cat` orders memory as in its first input."""
    shape = *edge.shape[:axis], count - 1, *edge.shape[axis + 1 :]
    return [edge, edge.broadcast_to(shape)] if count else []


class Pad(Composite):
    """A negative width crops."""

    def __init__(self, widths: tuple[tuple[int, int], ...], mode: str) -> None:
        self.widths, self.mode = widths, mode

    def formula(self, x: ndl.Tensor, value: ndl.Tensor) -> ndl.Tensor:
        if self.mode in ("constant", "circular"):
            return self._extended(self._cropped(x), value)
        return self._cropped(self._extended(x, value))  # whose margins may copy what is cropped

    def _cropped(self, x: ndl.Tensor) -> ndl.Tensor:
        if np.min(self.widths, initial=0) == 0:  # a slice's gradient would be a copy
            return x
        cuts = zip(np.maximum(np.negative(self.widths), 0).tolist(), x.shape, strict=True)
        return x[tuple(slice(before, max(n - after, 0)) for (before, after), n in cuts)]

    def _extended(self, x: ndl.Tensor, value: ndl.Tensor) -> ndl.Tensor:
        widths = np.maximum(self.widths, 0)
        if self.mode == "constant" or not widths.any():
            return Surround(widths.tolist(), x.shape)(x, value)
        for axis in np.flatnonzero(widths.any(1)).tolist():
            parts = self._parts(x, axis, *widths[axis].tolist())
            x = ndl.cat([part for part in parts if part.shape[axis]], axis)
        return x

    def _parts(self, x: ndl.Tensor, axis: int, before: int, after: int) -> list[ndl.Tensor]:
        """`x` between its margins along one axis."""
        n = x.shape[axis]
        reach = 1 if self.mode == "replicate" else max(before, after) + (self.mode == "reflect")
        if reach > n:
            raise ValueError(
                f"pad: an axis of size {n} is too short for {self.mode!r} to pad so far"
            )
        if self.mode == "replicate":
            first, last = x[along(axis, slice(1))], x[along(axis, slice(-1, None))]
            return [*_repeated(first, axis, before), x, *_repeated(last, axis, after)]
        if self.mode == "circular":
            return [x[along(axis, slice(n - before, n))], x, x[along(axis, slice(after))]]
        end = n - 2 - after
        left, right = slice(before, 0, -1), slice(n - 2, end if end >= 0 else None, -1)
        return [x[along(axis, left)], x, x[along(axis, right)]]


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` holds the widths before and after the last axis, then the one before, and so on."""
    if len(pad) % 2 or len(pad) > 2 * input.ndim or mode not in _PAD_MODES:
        raise ValueError(f"pad: cannot pad the shape {input.shape} by {pad} in the mode {mode!r}")
    sides = [operator.index(width) for width in pad] + [0] * (2 * input.ndim - len(pad))
    widths = tuple(zip(sides[-2::-2], sides[::-2], strict=True))
    padded = Pad(widths, mode)(input, as_fill_value("pad", 0 if value is None else value, input))
    return layouts.set_layout(padded) if mode == "circular" else in_format_of(input, padded)


class _Padding(Layer):
    _mode: str
    _axes: int
    value: float | None = None

    def __init__(self, padding: int | Sequence[int]) -> None:
        is_one = not isinstance(padding, Sequence)
        self.padding = as_shape(padding) * (2 * self._axes if is_one else 1)

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadding(_Padding):
    _mode = "constant"

    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return describe(self, "padding", "value")


class ConstantPad1d(_ConstantPadding):
    """Pads the last axis with a value. `padding` is one width, or (left, right)."""

    _axes = 1


class ConstantPad2d(_ConstantPadding):
    """Pads two axes with a value. `padding` is one width, or (left, right, top, bottom)."""

    _axes = 2


class ZeroPad1d(_Padding):
    """ConstantPad1d with zeros."""

    _mode, _axes = "constant", 1


class ZeroPad2d(_Padding):
    """ConstantPad2d with zeros."""

    _mode, _axes = "constant", 2


class ReflectionPad1d(_Padding):
    """Pads a sequence with its mirror image, without repeating the edge."""

    _mode, _axes = "reflect", 1


class ReflectionPad2d(_Padding):
    """ReflectionPad1d for images."""

    _mode, _axes = "reflect", 2


class ReplicationPad1d(_Padding):
    """Pads a sequence with copies of its edge."""

    _mode, _axes = "replicate", 1


class ReplicationPad2d(_Padding):
    """ReplicationPad1d for images."""

    _mode, _axes = "replicate", 2


class CircularPad1d(_Padding):
    """Pads each end of a sequence with values from the other end."""

    _mode, _axes = "circular", 1


class CircularPad2d(_Padding):
    """CircularPad1d for images."""

    _mode, _axes = "circular", 2
