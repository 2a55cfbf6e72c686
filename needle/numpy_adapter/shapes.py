"""numpy's functions that create, view, join and gather from arrays."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from needle import ops
from needle.autograd import Tensor
from needle.autograd.inplace import share_memory
from needle.autograd.primitives import Full
from needle.backend.shapes import as_shape
from needle.numpy_adapter.proxy import (
    PROXIES,
    ArrayProxy,
    Function,
    ScalarProxy,
    Unsupported,
    as_proxy,
    asarray,
    computed,
    concrete,
    dummy_like,
    is_contiguous,
    lifted,
    promoted,
    supported_dtype,
    tensors,
)
from needle.ops.shapes import along
from needle.utils import trees

# Creation


def _filled_like(value: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    dtype = supported_dtype(a.dtype if dtype is None else dtype)
    return ArrayProxy(Full(a.shape if shape is None else as_shape(shape), value, dtype, a.device)())


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    result = _filled_like(0, a, dtype, shape=shape)
    result[...] = fill_value
    return result


def _full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None
) -> Any:
    if order != "C" or device is not None:
        raise Unsupported
    return _full_like(fill_value := asarray(fill_value), fill_value, dtype, shape=shape)


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    if (dtype := supported_dtype(dtype)) == x.dtype:
        return x.__copy__() if copy else x
    return as_proxy(x.operand().to(dtype), type(x) is ScalarProxy)


def copy(a: Any) -> Any:
    """The method, which gives C order, where the function keeps the order."""
    return as_proxy(a.operand().clone(), type(a) is ScalarProxy)


def _array(object: Any, dtype: Any = None, *, copy: bool = True) -> Any:
    a = asarray(object)
    return a.astype(a.dtype if dtype is None else dtype, copy=copy)


# Views


def _permuting(function: Function) -> Function:
    """Axis i of the dummy has the length i, so the shape of numpy's result is the permutation."""

    def entry(a: Any, *args: Any, **kwargs: Any) -> Any:
        order = function(np.empty(range(a.ndim)), *args, **kwargs).shape
        return asarray(a).view_by(ops.shapes.Permute(order))

    return entry


def _reshaping(function: Function) -> Function:
    def entry(a: Any, *args: Any, **kwargs: Any) -> Any:
        shape = function(dummy_like(a), *args, **kwargs).shape
        return asarray(a).view_by(ops.shapes.Reshape(shape))

    return entry


def _for_each(function: Function) -> Function:
    entry = _reshaping(function)
    return lambda *arrays: entry(*arrays) if len(arrays) == 1 else tuple(map(function, arrays))


def _reshape(a: Any, shape: Any, order: str = "C") -> Any:
    a, shape = asarray(a), as_shape(shape)
    if order == "F":
        return _reshape(a.T, shape[::-1]).T
    if order != "C":
        raise Unsupported
    if a.ndim > 1 and not a.has_numpys_order():
        return a.possible_view(shape)
    view = a.view_by(ops.shapes.Reshape(shape))
    return view if share_memory(view.current(), a.current()) else ArrayProxy(view.current())


def reshape_method(a: Any, first: Any, *others: int, order: str = "C") -> Any:
    return _reshape(a, (first, *others) if others else first, order)


def flatten(a: Any, order: str = "C") -> Any:
    if order not in ("C", "F"):
        raise Unsupported
    return ArrayProxy((a if order == "C" else a.T).operand().clone().reshape(-1))


def _ravel(a: Any, order: str = "C") -> Any:
    a = asarray(a)
    if order == "F":
        return _ravel(a.T)
    if order == "C" and not a.has_numpys_order():
        return a.possible_view(-1)
    return _reshape(a, -1, order) if is_contiguous(a) else flatten(a, order)


def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, second), first, second)
    return m[...]


def _split(function: Function, ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if type(ary) not in PROXIES:
        raise Unsupported
    axis = normalize_axis_index(axis, ary.ndim)
    pieces = function(np.arange(ary.shape[axis]), concrete(indices_or_sections))
    return [ary[along(axis, slice(x[0], x[-1] + 1) if len(x) else slice(0))] for x in pieces]


def _broadcast_to(array: Any, shape: Any) -> Any:
    return asarray(array).view_by(ops.shapes.BroadcastTo(as_shape(shape)), is_writable=False)


def _all_lifted(arrays: Any) -> list[Any]:
    like = next(x for x in arrays if type(x) in PROXIES)
    return [lifted(x, like) for x in arrays]


def _broadcast_arrays(*args: Any) -> Any:
    arrays = _all_lifted(args)
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    vectors = _all_lifted(xi)
    dummies = np.meshgrid(*map(dummy_like, vectors), sparse=True, indexing=indexing)
    grids = [x.reshape(y.shape) for x, y in zip(vectors, dummies, strict=True)]
    return tuple(x.copy() if copy else x for x in (grids if sparse else _broadcast_arrays(*grids)))


# Joining


def _joining(join: Function) -> Function:
    def entry(arrays: Any, axis: Any = 0) -> Any:
        parts = promoted(*arrays)
        if axis is None and join is ops.cat:
            parts, axis = [x.reshape(-1) for x in parts], 0
        if len({x.ndim for x in parts}) > 1:
            raise ValueError(f"cannot join arrays of the shapes {[x.shape for x in parts]}")
        return ArrayProxy(join(parts, axis))

    return entry


def _hstack(tup: Any) -> Any:
    arrays = [np.atleast_1d(asarray(x)) for x in tup]
    return np.concatenate(arrays, 0 if arrays[0].ndim == 1 else 1)


def _column_stack(tup: Any) -> Any:
    return np.concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(asarray, tup)], 1)


# Gathering


def _gathered(function: Function, *values: Tensor) -> Tensor:
    """numpy runs `function` on the values' positions. Those count from 1, and 0 stands for 0."""
    starts = accumulate((x.numel() for x in values), initial=1)
    positions = [
        np.arange(start, start + x.numel()).reshape(x.shape)
        for x, start in zip(values, starts, strict=False)
    ]
    zero = Full((1,), 0, values[0].dtype, values[0].device)()
    return ops.cat([zero, *(x.reshape(-1) for x in values)])[np.asarray(function(*positions))]


def _copying(function: Function) -> Function:
    def entry(a: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = concrete((args, kwargs))
        return ArrayProxy(_gathered(lambda x: function(x, *args, **kwargs), *tensors(a)))

    return entry


def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    sizes = sliding_window_view(dummy_like(x), window_shape, axis).shape[x.ndim :]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    for i, size in zip(axes, sizes, strict=True):
        x = x.view_by(ops.shapes.Windows(i, size, 1), is_writable=False)
    return x


def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    if (a.ndim, axis1, axis2) == (2, 0, 1):
        return a.view_by(ops.indexing.Diagonal(offset).formula, is_writable=False)
    take = partial(_gathered, lambda x: x.diagonal(offset, axis1, axis2))
    return a.view_by(take, is_writable=False)


def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    parts = tensors(arr, values, dtype=asarray(arr).dtype)
    return ArrayProxy(_gathered(lambda x, y: np.insert(x, concrete(obj), y, axis), *parts))


def _block(arrays: Any) -> Any:
    parts = promoted(*trees.leaves(arrays))
    return ArrayProxy(_gathered(lambda *xs: np.block(trees.with_leaves(arrays, xs)), *parts))


def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise Unsupported
    if constant_values is None:
        return _copying(np.pad)(array, pad_width, mode)
    parts, widths = tensors(array, constant_values, dtype=array.dtype), concrete(pad_width)
    return ArrayProxy(_gathered(lambda x, y: np.pad(x, widths, mode, constant_values=y), *parts))


def flattened_unless(axis: int | None, a: Any) -> tuple[Any, int]:
    """With no axis, numpy works on the flattened array."""
    return (np.ravel(a), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    a, axis = flattened_unless(axis, asarray(a))
    if (indices := asarray(indices)).dtype.kind == "b":
        indices = indices.astype(int)
    a, indices = tensors(a, indices)
    return computed(a[along(axis, indices)])


def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, axis = flattened_unless(axis, arr)
    if arr.ndim != indices.ndim or indices.dtype.kind not in "iu":
        raise Unsupported
    key: list[Any] = list(np.indices(arr.shape, sparse=True))
    arr, key[axis] = tensors(arr, indices)
    return ArrayProxy(arr[tuple(key)])


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(np.ravel(a), shift, 0).reshape(a.shape)
    shifts, axes = (x.ravel().tolist() for x in np.broadcast_arrays(concrete(shift), axis))
    return ArrayProxy(ops.roll(a.operand(), shifts, axes))


def _triangle(op: Function, m: Any, k: int = 0) -> Any:
    return ArrayProxy(op(*tensors(np.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m), k))


def _diag(v: Any, k: int = 0) -> Any:
    return _diagonal(v, k) if v.ndim == 2 else ArrayProxy(ops.diag(v.operand(), k))


def _fill_diagonal(a: Any, val: Any) -> None:
    if type(a) is not ArrayProxy or a.ndim != 2:
        raise Unsupported
    a[np.diag_indices(min(a.shape))] = np.resize(asarray(val), min(a.shape))


def _copyto(dst: Any, src: Any) -> None:
    if type(dst) is not ArrayProxy:
        raise Unsupported
    dst.store(lifted(src, dst).copy())


def add_at(a: Any, indices: Any, b: Any) -> None:
    """`np.add.at`, which adds a value for each time that an index is repeated."""
    if type(a) is not ArrayProxy:
        raise Unsupported
    positions = asarray(lifted(np.arange(a.size).reshape(a.shape), a)[indices])
    values = np.broadcast_to(lifted(b, a), positions.shape).astype(a.dtype, copy=False)
    flat, *others = (x.reshape(-1) for x in tensors(a, positions, values))
    a[...] = ArrayProxy(ops.index_add(flat, 0, *others).reshape(a.shape))


def _bincount(x: Any, weights: Any, minlength: int = 0) -> Any:
    if weights is None:
        raise Unsupported
    length = len(np.bincount(x := concrete(x), minlength=minlength))
    add_at(totals := lifted(np.zeros(length), weights), x, weights)
    return totals


def _on_dummies(function: Function) -> Function:
    return lambda *args, **kwargs: function(*map(dummy_like, args), **kwargs)


_METADATA_FUNCTIONS: Sequence[Any] = (
    np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj,
    np.diag_indices_from, np.triu_indices_from, np.tril_indices_from,
)  # fmt: skip
_PERMUTING = np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose

FUNCTIONS: dict[Any, Function] = {
    **{f: _on_dummies(f) for f in _METADATA_FUNCTIONS},
    np.zeros_like: partial(_filled_like, 0),
    np.empty_like: partial(_filled_like, 0),
    np.ones_like: partial(_filled_like, 1),
    np.full_like: _full_like,
    np.full: _full,
    np.array: _array,
    np.asarray: lambda a, dtype=None: _array(a, dtype, copy=False),
    np.copy: lambda a: _array(a),
    np.astype: _astype,
    **{f: _permuting(f) for f in _PERMUTING},
    **{f: _reshaping(f) for f in (np.squeeze, np.expand_dims)},
    **{f: _for_each(f) for f in (np.atleast_1d, np.atleast_2d, np.atleast_3d)},
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.flip: _flip,
    np.flipud: lambda m: _flip(m, 0),
    np.fliplr: lambda m: _flip(m, 1),
    np.rot90: _rot90,
    np.split: partial(_split, np.split),
    np.array_split: partial(_split, np.array_split),
    np.vsplit: lambda ary, sections: np.split(ary, sections, 0),
    np.hsplit: lambda ary, sections: np.split(ary, sections, min(ary.ndim - 1, 1)),
    np.dsplit: lambda ary, sections: np.split(ary, sections, 2),
    np.unstack: lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)),
    np.broadcast_to: _broadcast_to,
    np.broadcast_arrays: _broadcast_arrays,
    np.meshgrid: _meshgrid,
    np.concatenate: _joining(ops.cat),
    np.stack: _joining(ops.stack),
    np.hstack: _hstack,
    np.vstack: lambda tup: np.concatenate([np.atleast_2d(asarray(x)) for x in tup], 0),
    np.dstack: lambda tup: np.concatenate([np.atleast_3d(asarray(x)) for x in tup], 2),
    np.column_stack: _column_stack,
    np.append: lambda arr, values, axis=None: np.concatenate([asarray(arr), asarray(values)], axis),
    np.block: _block,
    **{f: _copying(f) for f in (np.tile, np.repeat, np.delete, np.resize, np.diagflat)},
    np.diagonal: _diagonal,
    sliding_window_view: _windows,
    np.insert: _insert,
    np.pad: _pad,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.roll: _roll,
    np.tril: partial(_triangle, ops.tril),
    np.triu: partial(_triangle, ops.triu),
    np.diag: _diag,
    np.fill_diagonal: _fill_diagonal,
    np.copyto: _copyto,
    np.bincount: _bincount,
}
