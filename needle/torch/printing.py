"""A tensor's text, which is PyTorch's to the character, but for the name of its `grad_fn`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import needle as ndl
from needle.autograd.interop import values_for
from needle.backend import HostArray
from needle.torch.settings import defaults, get_default_device

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor


@dataclass
class Options:
    precision: int = 4
    threshold: float = 1000  # of more elements than this, only the edges are shown
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None  # None chooses by the values


_options = Options()
_PROFILES = {
    "default": Options(),
    "short": Options(precision=2, edgeitems=2),
    "full": Options(threshold=math.inf),
}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """An option that is None stays as it is, except `sci_mode`, which becomes automatic again."""
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"the profile is 'default', 'short' or 'full', not {profile!r}")
    given = dict(precision=precision, threshold=threshold, edgeitems=edgeitems, linewidth=linewidth)
    vars(_options).update(vars(_PROFILES[profile]) if profile else {}, sci_mode=sci_mode)
    vars(_options).update({name: value for name, value in given.items() if value is not None})


def _notation(values: HostArray) -> tuple[Callable[[Any], str], int]:
    """How to write each value, and a column's width. Zero, inf and NaN have no say in either."""
    write: Callable[[Any], str] = str
    if values.dtype.kind == "f":
        values = values[np.isfinite(values) & (values != 0)]
        sizes, is_scientific = np.abs(values).tolist(), _options.sci_mode
        if sizes and is_scientific is None:
            smallest, largest = min(sizes), max(sizes)
            is_scientific = smallest < 1e-4 or largest > 1e8 or largest / smallest > 1000
        if sizes and is_scientific:
            write = f"{{:.{_options.precision}e}}".format
        elif (values == np.floor(values)).all():
            write = "{:#.0f}".format
        else:
            write = f"{{:.{_options.precision}f}}".format
    return write, max(map(len, map(write, values.ravel().tolist())), default=1)


def _body(values: HostArray, indent: int) -> str:
    """The nested brackets, for text that starts in the column `indent`."""
    edge, is_summary = _options.edgeitems, values.size > _options.threshold
    is_cut = [is_summary and n > 2 * edge for n in values.shape]
    for axis, n in enumerate(values.shape):
        if is_cut[axis]:
            values = values.take([*range(edge), *range(n - edge, n)], axis)
    write, width = _notation(values)

    def nested(items: Any, axis: int) -> str:
        if axis == values.ndim:
            return write(items).rjust(width)
        parts, inner_axes = [nested(item, axis + 1) for item in items], values.ndim - axis - 1
        if is_cut[axis]:
            parts.insert(edge, " ..." if edge and not inner_axes else "...")
        if not inner_axes:
            count = max((_options.linewidth - indent - axis) // (width + 2), 1)
            parts = [", ".join(parts[i : i + count]) for i in range(0, len(parts), count)]
        separator = "," + "\n" * max(inner_axes, 1) + " " * (indent + axis + 1)
        return f"[{separator.join(parts)}]"

    return nested(values.tolist(), 0)


def _suffixes(x: Tensor) -> Iterator[str]:
    """What the values do not show."""
    if x.is_cuda and get_default_device().type != "cuda":
        yield f"device='{x.device}'"
    if x.ndim != 1 if x.numel() == 0 else _options.edgeitems == 0:
        yield f"size={tuple(x.shape)}"
    if x.dtype != defaults.dtype and not (x.numel() and x.dtype in (ndl.int64, ndl.bool)):
        yield f"dtype={x.dtype}"
    if x.requires_grad:
        yield f"grad_fn=<{x.grad_fn.name()}>" if x.grad_fn else "requires_grad=True"


def text_of(x: Tensor) -> str:
    is_parameter, kind = isinstance(x, ndl.nn.Parameter), type(x).__name__
    prefix = "tensor(" if is_parameter or kind == "Tensor" else f"{kind}("
    values = values_for("print() or repr()", x)
    text = prefix + (_body(values, len(prefix)) if values.size else "[]")
    room = _options.linewidth - 2  # until the first break, PyTorch keeps two columns free
    for suffix in _suffixes(x):
        if len(f"{text}, {suffix}".rpartition("\n")[2]) <= room:
            text += f", {suffix}"
        else:
            text, room = f"{text},\n{' ' * len(prefix)}{suffix}", _options.linewidth
    return f"Parameter containing:\n{text})" if is_parameter else f"{text})"
