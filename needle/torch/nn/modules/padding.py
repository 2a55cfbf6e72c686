"""Padding."""

import operator
from collections.abc import Sequence

import numpy as np

import needle as ndl
from needle.backend.shapes import as_shape
from needle.fusion import Composite
from needle.ops.shapes import along
from needle.torch import layouts
from needle.torch.layouts import in_format_of
from needle.torch.nn.modules.layer import Layer, describe
from needle.torch.tensors import Tensor

_PAD_MODES = "constant", "reflect", "replicate", "circular"


class Pad(Composite):
    """A negative width crops."""

    def __init__(self, widths: tuple[tuple[int, int], ...], mode: str) -> None:
        self.widths, self.mode = widths, mode

    def formula(self, x: ndl.Tensor, value: ndl.Tensor | None = None) -> ndl.Tensor:
        if self.mode in ("constant", "circular"):
            return self._extended(self._cropped(x), value)
        return self._cropped(self._extended(x, value))  # whose margins may copy what is cropped

    def _cropped(self, x: ndl.Tensor) -> ndl.Tensor:
        cuts = zip(np.maximum(np.negative(self.widths), 0).tolist(), x.shape, strict=True)
        return x[tuple(slice(before, max(n - after, 0)) for (before, after), n in cuts)]

    def _extended(self, x: ndl.Tensor, value: ndl.Tensor | None) -> ndl.Tensor:
        widths = np.maximum(self.widths, 0)
        if self.mode == "constant" or not widths.any():
            padded = ndl.pad(x, widths)
            if value is None:
                return padded
            inside = ndl.ones(
                [n if w.any() else 1 for n, w in zip(x.shape, widths, strict=True)],
                dtype=bool,
                device=x.device,
            )
            return padded.masked_fill(~ndl.pad(inside, widths), value.to(x.dtype))
        for axis in np.flatnonzero(widths.any(1)).tolist():
            left, right = self._margins(x, axis, *widths[axis].tolist())
            x = ndl.cat([left, x, right], axis)
        return x

    def _margins(self, x: ndl.Tensor, axis: int, before: int, after: int) -> list[ndl.Tensor]:
        n = x.shape[axis]
        if self.mode == "replicate":
            return [x[along(axis, [edge] * count)] for edge, count in ((0, before), (-1, after))]
        if max(before, after) > n - (self.mode == "reflect"):
            raise ValueError(
                f"pad: an axis of size {n} is too short for {self.mode!r} to pad so far"
            )
        if self.mode == "circular":
            return [x[along(axis, slice(n - before, n))], x[along(axis, slice(after))]]
        end = n - 2 - after
        parts = slice(before, 0, -1), slice(n - 2, end if end >= 0 else None, -1)
        return [x[along(axis, part)] for part in parts]


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` holds the widths before and after the last axis, then the one before, and so on."""
    if len(pad) % 2 or len(pad) > 2 * input.ndim or mode not in _PAD_MODES:
        raise ValueError(f"pad: cannot pad the shape {input.shape} by {pad} in the mode {mode!r}")
    sides = [operator.index(width) for width in pad] + [0] * (2 * input.ndim - len(pad))
    widths = tuple(zip(sides[-2::-2], sides[::-2], strict=True))
    padded = Pad(widths, mode)(input, value) if value else Pad(widths, mode)(input)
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
