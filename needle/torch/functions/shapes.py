"""The functions that rearrange values, most of them as views."""

# needle's ops are annotated with its base class, though they return the class of their inputs.
# mypy: disable-error-code="return-value"
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import needle as ndl
from needle import ops
from needle.backend.shapes import Axes, Sizes, as_axis, as_shape
from needle.ops.shapes import BroadcastTo, Permute, Reshape, Windows, along
from needle.torch import layouts
from needle.torch.wrappers import retyped
from needle.utils import trees

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor


# These are the same in needle and in PyTorch.
broadcast_to = retyped(ops.broadcast_to)
cat = retyped(ops.cat)
chunk = retyped(ops.chunk)
roll = retyped(ops.roll)
split = retyped(ops.split)
stack = retyped(ops.stack)
unbind = retyped(ops.unbind)
unsqueeze = retyped(ops.unsqueeze)
flip = retyped(ops.flip)
squeeze = retyped(ops.squeeze)


def on_vectors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch lets a tensor with no axes have dim=0. So call `function` as if it had that axis."""
    result = function(
        *[x[None] if isinstance(x, ndl.Tensor) and not x.ndim else x for x in args], **kwargs
    )
    return trees.map_leaves(ops.squeeze, result)


def reshape(input: Tensor, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
    wanted = as_shape(*sizes) if shape is None else as_shape(shape)
    return layouts.as_view_or_copy(Reshape(wanted)(input), input)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return layouts.as_view_or_copy(ops.flatten(input, start_dim, end_dim), input)


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = as_axis("unflatten", dim, input.ndim)
    shape = input._array.shape
    return reshape(input, *shape[:axis], *sizes, *shape[axis + 1 :])


def permute(input: Tensor, *order: Sizes, dims: Axes = None) -> Tensor:
    return layouts.strided(ops.permute(input, as_shape(*order) if dims is None else dims))


def transpose(input: Tensor, dim0: int = -2, dim1: int = -1, *, axes: Any = None) -> Tensor:
    if not input._array.ndim:
        return on_vectors(ops.transpose, input, dim0, dim1)
    return layouts.strided(ops.transpose(input, axes=axes or (dim0, dim1)))


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ValueError(f"t takes at most 2 axes, not the shape {input.shape}; use transpose")
    return input.T


def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    order = layouts.order_after_move(input._array.ndim, as_shape(source), as_shape(destination))
    return layouts.strided(Permute(order)(input))


def expand(input: Tensor, *sizes: Sizes) -> Tensor:
    shape = as_shape(*sizes)
    own = (1,) * (len(shape) - input.ndim) + input._array.shape
    if -1 in shape:
        shape = tuple(old if n == -1 else n for n, old in zip(shape, own, strict=False))
    # A broadcast view is read-only, so reshape instead if no axis is repeated.
    return input.reshape(shape) if shape == own else BroadcastTo(shape)(input)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    first = start + input.size(dim) if start < 0 else start
    if not 0 <= first <= first + length <= input.size(dim):
        raise IndexError(f"narrow: {length} from {start} do not fit axis {dim} of {input.shape}")
    return input[along(as_axis("narrow", dim, input.ndim), slice(first, first + length))]


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not input.ndim:
        return unfold(input[None], dimension, size, step)[0]
    axis = as_axis("unfold", dimension, input.ndim)
    if not 0 <= size <= input.size(axis) or step < 1:
        raise ValueError(
            f"unfold: windows of {size}, {step} apart, do not fit axis {axis} of {input.shape}"
        )
    op = Windows(axis, *as_shape(size, step))
    return layouts.set_layout(op(input), layouts.Layout(*op.windows(*layouts.layout_of(input))))
