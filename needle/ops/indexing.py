"""Indexing by numpy's rules, gather and scatter, and masks."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.creation import copy_of
from needle.autograd.interop import Proxy, values_for
from needle.autograd.lazy import LazyGradient
from needle.autograd.modes import is_in_graph
from needle.autograd.primitives import Copy
from needle.backend import Array, Arrays, Device, HostArray, Shape
from needle.backend.dtypes import SCALARS, as_host_array, bool_, int64, promote, uint64
from needle.backend.shapes import as_axis, broadcast_shapes
from needle.fusion import Composite, planned_gradient
from needle.ops.comparisons import Where, where
from needle.ops.factories import AboveDiagonal, arange, from_numpy
from needle.ops.shapes import (
    BroadcastTo,
    Cat,
    Key,
    Permute,
    Reshape,
    Slice,
    Unslice,
    cat_rows,
    sum_to,
)

_BOUNDS = {int, type(None)}


def _to_front(a: Array, axis: int, count: int) -> Array:
    """A view in which `count` axes, from `axis` on, come first."""
    end = axis + count
    return a.transpose(*range(axis, end), *range(axis), *range(end, a.ndim)) if axis else a


class Gather(KernelOp):
    """a[indices], with one int64 vector of indices for each of the adjacent axes from `axis` on."""

    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a, *indices), axis = arrays, self.axis
        shape = *a.shape[:axis], len(indices[0]), *a.shape[axis + len(indices) :]
        out = device.empty_like(a, a.dtype, shape)
        device.gather(_to_front(out, axis, 1), _to_front(a, axis, len(indices)), *indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, *indices = node.inputs
        return GatherGradients(a.shape, self.axis, indices, grad).deferred(), *[None] * len(indices)


class ScatterAdd(KernelOp):
    """`base`, broadcast to a shape, with the values added where Gather would read them."""

    def __init__(self, shape: Shape, axis: int) -> None:
        self.shape, self.axis = shape, axis

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (base, values, *indices), axis = arrays, self.axis
        out = device.empty_like(values, promote(base.dtype, values.dtype), self.shape)
        device.map("copy", out, base)
        values = _to_front(device.cast(values, out.dtype), axis, 1)
        device.scatter("add", _to_front(out, axis, len(indices)), values, *indices)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        base, _, *indices = node.inputs
        dbase = sum_to(grad, base.shape) if needed(node)[0] else None
        return dbase, Gather(self.axis)(grad, *indices), *[None] * len(indices)


class GatherGradients(LazyGradient):
    """The gradients of gathers. However many there were, one scatter serves."""

    def __init__(self, shape: Shape, axis: int, indices: Sequence[Tensor], grad: Tensor) -> None:
        kind = axis, grad.dtype, *[x.dtype for x in indices]
        super().__init__((grad, *indices), kind, grad.numel(), math.prod(shape))
        self.shape, self.axis = shape, axis

    def compute(self, *columns: Sequence[Tensor]) -> Tensor:
        return self.added_to(as_tensor(0, beside=columns[0][0]), *columns)

    def added_to(self, rest: Tensor, *columns: Sequence[Tensor]) -> Tensor:
        grads, *indices = columns
        values = Cat(self.axis)(*grads) if len(grads) > 1 else grads[0]
        return ScatterAdd(self.shape, self.axis)(rest, values, *map(cat_rows, indices))


class Selection(NamedTuple):
    """A key, taken apart: slice, bring the indexed axes to the front, gather, and put them back."""

    slices: Key
    indices: Sequence[Tensor] = ()
    to_front: Shape = ()
    gathered: Shape = ()
    put_back: Shape = ()
    are_adjacent: bool = True  # the indexed axes


def _bound(value: Any) -> int | None:
    value = value.item() if isinstance(value, Tensor) else value
    return None if value is None else operator.index(value)


def _key_part(part: Any) -> Any:
    """None, an Ellipsis, an int, a slice of ints, integers in an array or a tensor, or a mask."""
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        return slice(_bound(part.start), _bound(part.stop), _bound(part.step))
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    if isinstance(part, Proxy):
        part = part.tensor
    if isinstance(part, Tensor) and part.dtype == bool:
        return values_for("indexing by a mask", part)
    listed = part if isinstance(part, Tensor) else as_host_array(part)
    if listed.dtype.kind == "f" and (0 not in listed.shape or hasattr(part, "dtype")):
        raise IndexError(f"an index must hold integers or bools, not {listed.dtype}")
    return listed


def _index_vector(values: Tensor | HostArray, shape: Shape, device: Device) -> Tensor:
    """A copy, so that the caller is free to change the indices before the backward pass."""
    indices = copy_of(values, device, int64)
    if indices.shape != shape:
        indices = BroadcastTo(shape)(indices)
    return indices if indices.ndim == 1 else Reshape((-1,))(indices)


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def nonzero_indices(mask: HostArray) -> list[HostArray]:
    """`mask.nonzero()`, which numpy does several times as quickly on a vector of bools."""
    positions, indices = mask.ravel().nonzero()[0], []
    for n in mask.shape[:0:-1]:
        indices.append(positions - (positions := positions // max(n, 1)) * n)
    return [positions, *reversed(indices)]


def select(a: Tensor, key: Any) -> Selection:
    parts = [_key_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    if not any(part is ... for part in parts):
        parts.append(...)  # which also keeps a 0-d result an array
    if not any(isinstance(part, np.ndarray | Tensor) for part in parts):
        return Selection(tuple(parts))

    advanced = [i for i, part in enumerate(parts) if isinstance(part, np.ndarray | Tensor | int)]
    taken = sum(p.ndim if _is_mask(p) else p is not None and p is not ... for p in parts)
    slices: list[Any] = []
    lists: dict[int, Tensor | HostArray] = {}  # by axis of the sliced view
    masks: dict[int, Shape] = {}
    axis = 0
    for part in parts:
        if _is_mask(part):
            slices += [slice(None)] * part.ndim or [None]
            masks[axis] = np.atleast_1d(part).shape
            lists |= enumerate(nonzero_indices(np.atleast_1d(part)), axis)
            axis += max(part.ndim, 1)
        elif isinstance(part, np.ndarray | Tensor | int):
            slices.append(slice(None))
            lists[axis] = np.asarray(part) if isinstance(part, int) else part
            axis += 1
        else:
            slices.append(part)
            axis += a.ndim - taken if part is ... else 1

    sliced = Slice(tuple(slices))(a).shape
    for axis, shape in masks.items():
        if (covered := sliced[axis : axis + len(shape)]) != shape:
            raise IndexError(f"a mask of shape {shape} cannot index axes of sizes {covered}")
    shape = broadcast_shapes("index", *(values.shape for values in lists.values()))
    indices = [_index_vector(values, shape, a.device) for values in lists.values()]
    others = [axis for axis in range(len(sliced)) if axis not in lists]
    # The chosen elements stay where their axes were if those were adjacent, and else go first.
    are_adjacent = advanced[-1] - advanced[0] < len(advanced)
    before = min(lists) if are_adjacent else 0
    order = list(range(len(shape), len(shape) + len(others)))
    order[before:before] = range(len(shape))
    gathered = (*shape, *(sliced[axis] for axis in others))
    return Selection(
        tuple(slices), indices, (*lists, *others), gathered, tuple(order), are_adjacent
    )


def basic_key(key: Any) -> Key | None:
    """The key for `Slice`, if this one has only Python's ints, slices of those, None and `...`."""
    parts, has_ellipsis = key if type(key) is tuple else (key,), False
    for part in parts:
        if type(part) is slice:
            if not {type(part.start), type(part.stop), type(part.step)} <= _BOUNDS:
                return None
        elif part is ...:
            has_ellipsis = True
        elif type(part) not in _BOUNDS:
            return None
    return parts if has_ellipsis else (*parts, ...)


def as_index_vectors(a: Tensor, key: Any) -> tuple[int, list[Tensor]] | None:
    """For the usual keys, such as `[:, i]` and `[i, j]`: the first indexed axis, and the indices.

    Those have whole axes, and then a mask, or tensors that are integer vectors of one length.
    """
    axis, parts = 0, key if type(key) is tuple else (key,)
    for part in parts:
        if not (type(part) is slice and part.start is part.stop is part.step is None):
            break
        axis += 1
    vectors = list(parts[axis:])
    for x in vectors:
        if not isinstance(x, Tensor) or x.device is not a.device:
            return None
        if x.dtype == bool_ and len(vectors) == 1 and () != x.shape == a.shape[axis:][: x.ndim]:
            positions = nonzero_indices(values_for("indexing by a mask", x))
            return axis, [from_numpy(values, a.device) for values in positions]
        if x.ndim != 1 or x.dtype != int64 or len(x) != len(vectors[0]):
            return None
    return (axis, vectors) if vectors and len(parts) <= a.ndim else None


def index(a: Tensor, key: Any) -> Tensor:
    if slices := basic_key(key):
        return Slice(slices)(a)
    if found := as_index_vectors(a, key):
        return gather_vectors(a, *found)
    return take(a, select(a, key))


def gather_vectors(a: Tensor, axis: int, vectors: list[Tensor]) -> Tensor:
    if is_in_graph(a):  # the caller is free to change its indices before the backward pass
        vectors = [Copy(x.device, x.device, int64)(x) for x in vectors]
    return Gather(axis)(a, *vectors)


def take(a: Tensor, chosen: Selection) -> Tensor:
    if not chosen.indices:
        return Slice(chosen.slices)(a)
    if any(part is not ... and part != slice(None) for part in chosen.slices):
        a = Slice(chosen.slices)(a)
    if not chosen.are_adjacent:
        a = Permute(chosen.to_front)(a)
    picked = Gather(chosen.to_front[0] if chosen.are_adjacent else 0)(a, *chosen.indices)
    shape = tuple([chosen.gathered[axis] for axis in chosen.put_back])
    return picked if picked.shape == shape else Reshape(shape)(picked)


def as_fill_value(op: str, values: Operand, a: Tensor) -> Tensor:
    """Values to put into `a`, in its dtype. As in PyTorch, only a number may lose its fraction."""
    if type(values) in (int, float) and a.dtype.kind == "f":
        return as_tensor(values, beside=a)
    if issubclass(type(values), SCALARS):  # and no proxy for one
        try:
            values = a.dtype.type(values)
        except (OverflowError, ValueError):
            raise ValueError(f"{op}: a tensor of {a.dtype} cannot hold {values!s}") from None
    if a.dtype == (filling := as_tensor(values, beside=a)).dtype:
        return filling
    if not np.can_cast(filling.dtype, a.dtype, "same_kind"):
        raise TypeError(f"{op}: a tensor of {a.dtype} cannot hold values of {filling.dtype}")
    return filling.to(a.dtype)


def masked_fill(a: Operand, mask: Operand, value: Operand) -> Tensor:
    """Return a copy of `a` with `value` wherever the mask is True. The shapes broadcast."""
    a = as_tensor(a)
    mask = as_tensor(mask, beside=a)
    if mask.dtype != bool_:
        raise TypeError(f"masked_fill: the mask must hold bools, not {mask.dtype}")
    return where(mask, as_fill_value("masked_fill", value, a), a)


class Triangle(Composite):
    """Each matrix, with zeros on one side of the line just above a diagonal."""

    def __init__(self, diagonal: int, is_upper: bool) -> None:
        self.diagonal, self.is_upper = operator.index(diagonal), is_upper

    def formula(self, a: Tensor) -> Tensor:
        if a.ndim < 2:
            op = "triu" if self.is_upper else "tril"
            raise ValueError(f"{op}: needs a matrix or a batch of them, not the shape {a.shape}")
        above = AboveDiagonal(a.shape[-2:], 1, a.dtype, a.device, self.diagonal)()
        zero = as_fill_value("tril", 0, a)
        return Where()(above, a, zero) if self.is_upper else Where()(above, zero, a)


def tril(a: Operand, diagonal: int = 0) -> Tensor:
    """Keep the lower triangle of each matrix, up to `diagonal`, and zero the rest.

    `diagonal` is 0 for the main diagonal, positive above it, and negative below it.
    """
    return Triangle(diagonal, is_upper=False)(a)


def triu(a: Operand, diagonal: int = 0) -> Tensor:
    """Keep the upper triangle of each matrix, from `diagonal` up, and zero the rest. See `tril`."""
    return Triangle(diagonal - 1, is_upper=True)(a)


def _flat_diagonal(rows: int, columns: int, diagonal: int) -> slice:
    """Where a diagonal lies in a flattened matrix."""
    row, column = max(-diagonal, 0), max(diagonal, 0)
    start, length = row * columns + column, max(min(rows - row, columns - column), 0)
    return slice(start, start + length * (columns + 1), columns + 1)


class Diagonal(Composite):
    needs_only_shapes = True

    def __init__(self, diagonal: int) -> None:
        self.diagonal = operator.index(diagonal)

    def formula(self, a: Tensor) -> Tensor:
        if a.ndim == 2:
            return a.flatten()[_flat_diagonal(len(a), a.shape[1], self.diagonal)].clone()
        if a.ndim != 1:
            raise ValueError(f"diag: needs a vector or a matrix, not the shape {a.shape}")
        n = len(a) + abs(self.diagonal)
        return Unslice((n * n,), [(_flat_diagonal(n, n, self.diagonal),)])(a).reshape(n, n)


def diag(a: Operand, diagonal: int = 0) -> Tensor:
    """Extract a matrix's diagonal, or build a square matrix with a vector as its diagonal.

    `diagonal` is 0 for the main diagonal, positive above it, and negative below it.
    """
    return Diagonal(diagonal)(a)


@functools.lru_cache(maxsize=1024)
def _check_index_fits(op: str, axis: int, sizes: Shape, limits: Shape) -> None:
    if len(sizes) != len(limits) or any(sizes[i] > n for i, n in enumerate(limits) if i != axis):
        raise ValueError(
            f"{op}: an index of shape {tuple(sizes)} does not fit the shape {tuple(limits)}: it "
            f"needs as many axes, and only axis {axis} may be longer"
        )


def _checked_index(
    op: str, a: Tensor, dim: int, index: Operand, *src: Tensor
) -> tuple[int, Tensor]:
    """The axis, and the indices along it."""
    axis, index = as_axis(op, dim, a.ndim), as_tensor(index, beside=a)
    if (dtype := index.dtype).kind not in "iu":
        raise TypeError(f"{op}: the index must hold integers, not {dtype}")
    _check_index_fits(op, axis, index.shape, a.shape)
    # A vector would count from the end if it were signed, and the graph needs indices of its own.
    if dtype != int64 or index.ndim == 1 or is_in_graph(a, *src):
        index = Copy(index.device, index.device, uint64)(index)
    return axis, index


def _within_reach(a: Array, axis: int, index: Array) -> Array:
    """The part of `a` that `index` can point into, with the axis first."""
    if a.shape != index.shape:
        a = a[tuple([slice(None if i == axis else n) for i, n in enumerate(index.shape)])]
    return a.swapaxes(0, axis)


class GatherAlong(KernelOp):
    """For axis 1, out[i, j] = a[i, index[i, j]]."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        (a, index), axis = arrays, self.axis
        out = device.empty(index.shape, a.dtype)
        device.gather(out.swapaxes(0, axis), _within_reach(a, axis, index), index.swapaxes(0, axis))
        return out

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, index = node.inputs
        return ScatterAlong("add", self.axis, a.shape)(as_tensor(0, grad), index, grad), None


def gather(a: Operand, dim: int, index: Operand) -> Tensor:
    """Select values along an axis: for dim=1, out[i, j] = a[i, index[i, j]].

    The result has the shape of `index`. A negative index is an error.

    >>> gather([[1, 2], [3, 4]], 1, [[1], [0]]).tolist()
    [[2], [3]]
    """
    a = as_tensor(a)
    axis, index = _checked_index("gather", a, dim, index)
    try:
        return GatherAlong(axis)(a, index)
    except IndexError as error:
        raise IndexError(f"gather: {error}") from None


class ScatterAlong(KernelOp):
    """`base`, broadcast to a shape, with values assigned or added where GatherAlong would read.

    Of several that are assigned to one place, the last stays. Unless `last_only`, the others get a
    gradient too, as in PyTorch.
    """

    def __init__(self, kernel: str, axis: int, shape: Shape, last_only: bool = True) -> None:
        self.kernel, self.axis, self.shape, self.last_only = kernel, axis, shape, last_only

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        base, index, values = arrays
        out = device.full(self.shape, base, values.dtype)
        scatter_along(device, self.kernel, out, self.axis, index, values)
        return out

    @planned_gradient
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (base, index, values), (needs_base, _, needs_values) = node.inputs, needed(node)
        assigns, gather = self.kernel == "copy", GatherAlong(self.axis)
        dbase = dvalues = None
        if needs_base:
            dbase = sum_to(self(grad, index, as_tensor(0, grad)) if assigns else grad, base.shape)
        if needs_values:
            dvalues = gather(grad, index)
            if assigns and self.last_only:
                order = arange(index.shape[self.axis], device=grad.device)
                order = order.reshape(len(order), *[1] * (index.ndim - self.axis - 1))
                last_writes = self(as_tensor(0, order), index, order)
                dvalues = where(gather(last_writes, index) == order, dvalues, 0)
            dvalues = sum_to(dvalues, values.shape)
        return dbase, None, dvalues


def scatter_along(
    device: Device, kernel: str, out: Array, axis: int, index: Array, values: Array
) -> None:
    if values.shape != index.shape:
        values = device.storage.broadcast(values, index.shape)
    target = _within_reach(out, axis, index)
    device.scatter(kernel, target, values.swapaxes(0, axis), index.swapaxes(0, axis))


def scatter_operands(
    op: str, a: Tensor, dim: int, index: Operand, src: Operand
) -> tuple[str, int, Tensor, Tensor]:
    """For `scatter` or `scatter_add`: the kernel, the axis, the indices and the values."""
    src = as_fill_value(op, src, a)
    axis, index = _checked_index(op, a, dim, index, src)
    if src.ndim and (given := src.shape) != (wanted := index.shape):
        if len(given) != len(wanted) or any(map(operator.lt, given, wanted)):
            raise ValueError(f"{op}: the values, {given}, do not cover the index, {wanted}")
        src = Slice(tuple(map(slice, wanted)))(src)
    return "copy" if op == "scatter" else "add", axis, index, src


def scattered(
    op: str, a: Tensor, dim: int, index: Operand, src: Operand, last_only: bool = True
) -> Tensor:
    """`scatter` or `scatter_add`, as `op` says."""
    kernel, axis, index, src = scatter_operands(op, a, dim, index, src)
    try:
        return ScatterAlong(kernel, axis, a.shape, last_only)(a, index, src)
    except IndexError as error:
        raise IndexError(f"{op}: {error}") from None


def scatter(
    a: Operand,
    dim: int,
    index: Operand,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
) -> Tensor:
    """Write values into a copy of `a`: for dim=1, out[i, index[i, j]] = src[i, j].

    Give `value` in place of `src` to write one number everywhere. If an index is repeated, the last
    value stays, and only that value gets a gradient.
    """
    return scattered("scatter", as_tensor(a), dim, index, scatter_source(src, value))


def scatter_source(src: Operand | None, value: Operand | None) -> Operand:
    source = src if value is None else value
    if source is None or not (src is None or value is None):
        raise TypeError("scatter: give either src or value")
    return source


def scatter_add(a: Operand, dim: int, index: Operand, src: Operand) -> Tensor:
    """Add values into a copy of `a`: for dim=1, out[i, index[i, j]] += src[i, j]."""
    return scattered("scatter_add", as_tensor(a), dim, index, src)


def as_index_vector(op: str, index: Tensor) -> Tensor:
    if index.ndim > 1 or index.dtype.kind not in "iu":
        given = f"{index.dtype} of the shape {index.shape}"
        raise IndexError(f"{op}: the index must be a vector of integers, not {given}")
    return index if index.ndim else index[None]


def index_add_operands(
    a: Tensor, dim: int, index: Operand, source: Operand, alpha: float
) -> tuple[int, Tensor, Tensor]:
    """The axis, the values, and a copy of the indices, which cannot count from the end."""
    axis, shape = as_axis("index_add", dim, a.ndim), list(a.shape)
    vector = as_index_vector("index_add", as_tensor(index, beside=a))
    values = as_fill_value("index_add", source, a)
    shape[axis] = len(vector)
    if list(values.shape) != shape:
        raise ValueError(f"index_add: the source has the shape {values.shape}, and needs {shape}")
    if alpha != 1:
        values = values * as_fill_value("index_add", alpha, a)
    return axis, values, Copy(vector.device, vector.device, uint64)(vector)


def index_add(a: Operand, dim: int, index: Operand, source: Operand, *, alpha: float = 1) -> Tensor:
    """Add slices into a copy of `a`: for dim=0, out[index[i]] += alpha * source[i].

    An index may be repeated. A negative index is an error.

    >>> index_add([0, 0, 0], 0, [2, 0, 2], [1, 10, 100]).tolist()
    [10, 0, 101]
    """
    a = a if isinstance(a, Tensor) else as_tensors(a, source)[0]
    axis, values, vector = index_add_operands(a, dim, index, source, alpha)
    return ScatterAdd(tuple(a.shape), axis)(a, values, vector)
