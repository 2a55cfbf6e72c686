"""The strides that a tensor would have in PyTorch, where they decide between a view and a copy.

needle orders memory for its own kernels: images are channels-last, and `x.t() * 2` is contiguous.
So a tensor whose axes are permuted in either library carries a Layout, which ops propagate to their
results. All other tensors have the same strides in both, and carry none.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from needle.autograd import Elementwise, Tensor, TensorOp, primitives
from needle.autograd.inplace import share_memory
from needle.autograd.mirrors import Mirror
from needle.backend import Array, HostArray, Shape
from needle.backend.shapes import as_axes, broadcast_strides, inverse, repeats
from needle.fusion import ElementwiseComposite
from needle.ops import shapes
from needle.ops.indexing import Selection
from needle.ops.shapes import Slice

_ALIASES = primitives.Detach, primitives.Depends, primitives.Variable
_VIEWS = Slice, shapes.Permute, shapes.Transpose
_ELEMENTWISE = Elementwise, ElementwiseComposite, primitives.Convert
_CHANNELS_LAST = (0, 2, 3, 1)
_cached = functools.lru_cache(maxsize=1024)


class memory_format(Enum):
    contiguous_format = auto()
    channels_last = auto()
    preserve_format = auto()

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    __str__ = __repr__


contiguous_format, channels_last, preserve_format = memory_format


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # in elements

    def propagate(self, op: TensorOp, inputs: Sequence[Tensor], result: Any) -> None:
        """Give `result` its layout. `self` is the layout of one of the op's inputs."""
        if type(result) is tuple:
            for output in result:
                self.propagate(op, inputs, output)
            return
        kind, shape, layout = type(op), result._array.shape, None
        if kind in _VIEWS:
            view = op.compute(_without_values(self))
            layout = Layout(shape, view.strides)
        elif kind is shapes.Reshape:
            layout = _reshaped(self, shape)
        elif kind is shapes.BroadcastTo:
            layout = Layout(shape, broadcast_strides(*self, shape))
        elif isinstance(op, _ELEMENTWISE) and shape:
            layout = _elementwise(shape, *map(layout_of, inputs))
        elif kind in _ALIASES:
            layout = inputs[0]._layout
        elif isinstance(op, shapes.Cat) and all(map(_is_channels_last, map(layout_of, inputs))):
            joined = list(self.shape)  # a stack is a view of a concatenation, if there is one
            if op.axis < len(joined):
                joined[op.axis] = sum([x.size(op.axis) for x in inputs])
                layout = _reshaped(dense(tuple(joined), _CHANNELS_LAST), shape)
        set_layout(result, layout)


@_cached
def _without_values(layout: Layout) -> HostArray:
    """An array whose elements take no bytes, on which numpy works out the strides of a view."""
    return as_strided(np.empty(1, np.dtype([])), *layout)


@_cached
def dense(shape: Shape, order: Shape | None = None) -> Layout:
    """The layout with no gaps that has its axes in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return Layout(shape, tuple(strides))


@_cached
def is_contiguous(layout: Layout) -> bool:
    axes = zip(layout.shape, layout.strides, dense(layout.shape).strides, strict=True)
    return 0 in layout.shape or all(n == 1 or stride == step for n, stride, step in axes)


@_cached
def _is_channels_last(layout: Layout) -> bool:
    if len(layout.shape) != 4 or repeats(*layout):
        return False
    strides = [layout.strides[axis] for axis in _CHANNELS_LAST if layout.shape[axis] > 1]
    return strides == sorted(strides, reverse=True) and not is_contiguous(layout)


@_cached
def _reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The layout of a view of this shape, if there is one."""
    try:
        return Layout(shape, _without_values(layout).reshape(shape, copy=False).strides)
    except ValueError:
        return None


@_cached
def _elementwise(shape: Shape, *operands: Layout) -> Layout:
    """The result's layout. The first operand with strides along both of two axes orders them."""
    steps = [broadcast_strides(*x, shape) for x in operands]
    order = list(range(len(shape)))
    for moving in reversed(order[:-1]):  # an insertion sort, which skips pairs that have no order
        for i in range(moving + 1, len(order)):
            pairs = ((abs(x[order[moving]]), abs(x[order[i]])) for x in steps)
            outer, inner = next(((a, b) for a, b in pairs if a and b and a != b), (0, 0))
            if outer > inner:
                break
            if outer < inner:
                order[moving], order[i], moving = order[i], order[moving], i
    return dense(shape, tuple(order))


@_cached
def order_after_move(ndim: int, source: Shape, destination: Shape) -> Shape:
    moved, places = (as_axes("movedim", x, ndim or 1) for x in (source, destination))
    order = [axis for axis in range(ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return tuple(order[:ndim])


def layout_of(x: Tensor) -> Layout:
    a = x._array
    return x._layout or _in_elements(a.shape, a.strides, a.dtype.itemsize)


@_cached
def _in_elements(shape: Shape, strides: Shape, itemsize: int) -> Layout:
    return Layout(shape, tuple(stride // itemsize for stride in strides))


def strides_of(x: Tensor) -> Shape:
    """numpy gives the stride 0 to an empty array, and to a new axis. PyTorch does not."""
    shape, given = layout_of(x)
    strides, step = list(given), 1
    for axis, n in reversed(list(enumerate(shape))):
        if strides[axis] == 0 and (n == 1 or 0 in shape):
            strides[axis] = step
        step = strides[axis] * max(n, 1)
    return tuple(strides)


def set_layout(x: Tensor, layout: Layout | None = None) -> Any:
    """Declare the layout that `x` has in PyTorch, by default a contiguous one."""
    if not x._array.flags.c_contiguous:
        x._layout = layout or dense(x._array.shape)
    elif layout is not None and not is_contiguous(layout):
        x._layout = layout
    elif x._layout is not None:
        x._layout = None
    return x


def strided(x: Tensor) -> Any:
    """Have ops propagate the order of the axes of `x`, which has just been permuted."""
    return x if x._layout else set_layout(x, layout_of(x))


def in_order_of(source: Tensor, x: Tensor) -> Any:
    """Declare that `x` is dense, with its axes in the same order in memory as `source`."""
    return set_layout(x, source._layout and _elementwise(x._array.shape, source._layout))


def in_format_of(images: Tensor, x: Tensor) -> Any:
    """Declare that `x` is channels-last if `images` is, and else contiguous."""
    if x is images:
        return x
    is_channels_last = images._layout and _is_channels_last(images._layout)
    return set_layout(x, dense(x._array.shape, _CHANNELS_LAST) if is_channels_last else None)


def has_channels_last(x: Tensor) -> bool:
    """Whether `x` is images with no gaps, in which the channels of each pixel are adjacent."""
    if x.ndim != 4:
        return False
    return is_contiguous(Layout(*(tuple(each[i] for i in _CHANNELS_LAST) for each in layout_of(x))))


def in_format(x: Any, wanted: memory_format | None) -> Any:
    """`x`, or a copy if it does not have this format."""
    if wanted is not channels_last:
        return x.contiguous() if wanted is contiguous_format else x
    if x.ndim != 4:
        raise ValueError(f"channels_last is for images, with 4 axes, not the shape {x.shape}")
    if has_channels_last(x):
        return x
    return x.permute(_CHANNELS_LAST).contiguous().permute(inverse(_CHANNELS_LAST))


def indexed(x: Tensor, selection: Selection, result: Tensor) -> Any:
    """Declare the layout after advanced indexing. The axes not indexed keep their order."""
    sliced = _without_values(layout_of(x))[selection.slices].strides
    others = [sliced[axis] for axis in selection.to_front[len(selection.indices) :]]
    listed = dense(selection.gathered[: len(selection.gathered) - len(others)]).strides
    operands = (
        Layout(result._array.shape, tuple(strides[axis] for axis in selection.put_back))
        for strides in ([*[0] * len(listed), *others], [*listed, *[0] * len(others)])
    )
    return set_layout(result, _elementwise(result._array.shape, *operands))


def as_view(copy: Tensor, base: Tensor, part: Array | None = None) -> Any:
    """Make `copy` act as a view of `base`, or of this part of its array, unless it is one."""
    if share_memory(copy, base) or not copy.numel():
        return copy
    if not base.device.storage.is_writable(base._array):
        return shapes.broadcast_to(copy, copy.shape)  # which is read-only too
    part = base._array if part is None else part
    Mirror(part, copy._array.reshape(part.shape), base.device)
    return copy


def as_view_or_copy(reshaped: Tensor, base: Tensor) -> Any:
    """Make a reshape of `base` a view if it is one in PyTorch, and a copy otherwise."""
    if base._layout is None:
        return reshaped
    if _reshaped(base._layout, reshaped._array.shape):
        return as_view(reshaped, base)
    return set_layout(reshaped.clone()) if share_memory(reshaped, base) else reshaped


def as_diagonal(result: Tensor, x: Tensor, equation: str) -> Any:
    """Make the result of an einsum that sums nothing, such as "ii->i", a view of `x`."""
    in_bytes, in_pytorch = (
        np.einsum(equation, _without_values(layout)).strides
        for layout in (Layout(x._array.shape, x._array.strides), layout_of(x))
    )
    view = as_view(result, x, x.device.storage.view(x._array, result._array.shape, in_bytes))
    return set_layout(view, Layout(view._array.shape, in_pytorch))
