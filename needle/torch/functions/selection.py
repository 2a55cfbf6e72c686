"""The functions that read or write the elements that an index or a mask selects."""

# needle's ops are annotated with its base class, though they return the class of their inputs.
# mypy: disable-error-code="return-value"
from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import needle as ndl
from needle import ops
from needle.autograd import Operand, as_tensor
from needle.autograd.interop import values_for
from needle.autograd.modes import is_in_graph
from needle.backend import Arrays, Device
from needle.backend.shapes import as_axis, broadcast_shapes
from needle.fusion import Composite
from needle.ops import indexing
from needle.ops.inplace import Update
from needle.ops.shapes import along
from needle.torch import layouts
from needle.torch.dtypes import float32
from needle.torch.functions.elementwise import truth
from needle.torch.functions.promotion import narrowed
from needle.torch.functions.shapes import on_vectors
from needle.torch.random import Generator, drawing_from
from needle.torch.settings import defaults
from needle.torch.wrappers import retyped

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor

diag = retyped(ops.diag)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return layouts.set_layout(ops.tril(input, diagonal))


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return layouts.set_layout(ops.triu(input, diagonal))


def masked_fill(input: Tensor, mask: Operand, value: Operand) -> Tensor:
    return layouts.set_layout(ops.masked_fill(input, mask, value))


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes("masked_select", input.shape, mask.shape)
    input, mask = (x if x.shape == shape else x.broadcast_to(shape) for x in (input, mask))
    return input[mask]


def nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    if as_tuple and not input.ndim:
        input = input[None]
    mask = values_for("nonzero()", truth(input))
    columns = indexing.nonzero_indices(mask) if mask.ndim else np.argwhere(mask).T
    indices = input.new_tensor(np.asarray(columns), dtype=np.int64)
    return indices.unbind() if as_tuple else indices.T


def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    if defaults.dtype is not float32 and {type(input), type(other)} in ({float}, {float, int}):
        input = condition.new_full((), input, dtype=defaults.dtype)
    return ops.where(condition, *narrowed(input, other))


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if input._array.ndim and getattr(index, "ndim", 1):
        return ops.gather(input, dim, index)
    return on_vectors(ops.gather, input, dim, index).reshape(index.shape)


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    if not input._array.ndim:
        return on_vectors(scatter, input, dim, index, src, value=value)
    if not (isinstance(src, ndl.Tensor) and src.requires_grad and value is None):
        return ops.scatter(input, dim, index, src, value=value)
    return indexing.scattered("scatter", input, dim, index, src, last_only=False)


def scatter_add(input: Tensor, dim: int, index: Operand, src: Operand) -> Tensor:
    if not input._array.ndim:
        return on_vectors(ops.scatter_add, input, dim, index, src)
    return layouts.set_layout(ops.scatter_add(input, dim, index, src))


def _along(name: str, input: Tensor, dim: int, key: Any) -> Tensor:
    return input[along(as_axis(name, dim, input.ndim), key)]


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if not input._array.ndim:
        return on_vectors(index_select, input, dim, index)
    vector = index if index.ndim == 1 else index.flatten()
    return layouts.set_layout(_along("index_select", input, dim, vector.long()))


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    if not input.ndim:
        return on_vectors(index_add, input, dim, index, source, alpha=alpha)
    return layouts.set_layout(ops.index_add(input, dim, index, source, alpha=alpha))


class UpdateSlices(Update):
    """Changes the slices that a vector indexes along an axis. The values may be one number."""

    def __init__(self, kernel: str, axis: int) -> None:
        self.kernel, self.axis = kernel, axis

    def write(self, device: Device, arrays: Arrays) -> None:
        target, values, vector = arrays
        target = target.swapaxes(0, self.axis)
        if values.ndim:
            values = values.swapaxes(0, self.axis)
        else:
            values = device.storage.broadcast(values, (len(vector), *target.shape[1:]))
        super().write(device, (target, values, vector))


def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    if is_in_graph(input, source) or not input.ndim:
        return input.copy_(index_add(input.clone(), dim, index, source, alpha=alpha))
    axis, values, vector = indexing.index_add_operands(input, dim, index, source, alpha)
    UpdateSlices("add", axis)(input, values, vector)
    return input


class IndexFill(Composite):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def formula(self, a: ndl.Tensor, value: ndl.Tensor, vector: ndl.Tensor) -> ndl.Tensor:
        no, yes = (as_tensor(number, beside=vector) for number in (0, 1))
        marks = indexing.ScatterAlong("copy", 0, (a.shape[self.axis],))(no, vector, yes)
        return ops.where(marks.reshape(len(marks), *[1] * (a.ndim - self.axis - 1)), value, a)


def _filling(
    input: Tensor, dim: int, index: Tensor, value: Operand
) -> tuple[int, ndl.Tensor, ndl.Tensor]:
    """For `index_fill`: the axis, the value and the indices."""
    value = indexing.as_fill_value("index_fill", value, input)
    if value.ndim:
        raise ValueError(f"index_fill: takes one value, not the shape {value.shape}")
    vector = indexing.as_index_vector("index_fill", index).long()
    return as_axis("index_fill", dim, input.ndim), value, vector


def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    if not input.ndim:
        return index_fill(input[None], dim, index, value)[0]
    axis, value, vector = _filling(input, dim, index, value)
    return layouts.in_order_of(input, IndexFill(axis)(input, value, vector))


def index_fill_(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    if is_in_graph(input, value) or not input.ndim:
        return input.copy_(index_fill(input.clone(), dim, index, value))
    axis, value, vector = _filling(input, dim, index, value)
    UpdateSlices("copy", axis)(input, value, vector)
    return input


def repeat_interleave(
    input: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """`output_size` is only a hint, for speed."""
    if dim is None:
        input, dim = input.flatten(), 0
    counts = repeats.tolist() if isinstance(repeats, ndl.Tensor) else repeats
    sources = ndl.from_numpy(np.arange(input.size(dim)).repeat(counts), input.device)
    return layouts.set_layout(_along("repeat_interleave", input, dim, sources))


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    return drawing_from(generator).call(ops.multinomial, input, num_samples, replacement)
