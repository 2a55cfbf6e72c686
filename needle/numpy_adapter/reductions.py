"""numpy's reductions, running totals, differences, sorting and statistics."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from needle import ops
from needle.autograd import Tensor
from needle.autograd.primitives import OnHost
from needle.numpy_adapter.proxy import (
    ArrayProxy,
    Function,
    Unsupported,
    asarray,
    computed,
    concrete,
    dummy_like,
    one_element,
    supported_dtype,
    tensors,
)
from needle.numpy_adapter.shapes import flattened_unless
from needle.ops.shapes import along


def _accumulator(function: Function, a: Any, dtype: Any) -> Tensor:
    """`a`, in the dtype of the function's result."""
    (x,) = tensors(a)
    if dtype is None and x.dtype.kind == "f":
        return x
    return x.to(supported_dtype(function(one_element(x), dtype=dtype).dtype))


def _accumulating(function: Function, reduce: Function) -> Function:
    def entry(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        x = _accumulator(function, a, dtype)
        return computed(reduce(x, axis=axis, keepdims=keepdims).to(x.dtype))

    return entry


def _dispersion(reduce: Function) -> Function:
    def entry(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
        x = _accumulator(np.var, a, None)
        return computed(reduce(x, axis=axis, keepdims=keepdims, correction=ddof))

    return entry


def _selecting(reduce: Function) -> Function:
    def entry(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return computed(reduce(*tensors(a), axis=axis, keepdims=keepdims))

    return entry


def _on_host(function: Function, count: int = 1) -> Function:
    """For indices and bools, which numpy computes from the first arguments, also in a replay."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        if len(args) < count:
            raise Unsupported
        settings, options = concrete((args[count:], kwargs))
        op = OnHost(lambda *arrays: function(*arrays, *settings, **options))
        return computed(op(*tensors(*args[:count])))

    return entry


def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(np.where(np.isnan(a), False, a), axis, keepdims=keepdims)


def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _nansum(a, axis, keepdims=keepdims)
    return total / np.sum(~np.isnan(a), axis, total.dtype, keepdims=keepdims)


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = asarray(a), asarray(weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            raise Unsupported
        weights = weights.reshape([n if i == axis % a.ndim else 1 for i, n in enumerate(a.shape)])
    weights = weights.astype(np.average(one_element(a), weights=one_element(weights)).dtype)
    return np.sum(a * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims)


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1)


def _logsumexp(a: Any, axis: Any, *, keepdims: bool = False) -> Any:
    return computed(ops.logsumexp(_accumulator(np.mean, a, None), axis, keepdims=keepdims))


# Running totals and differences


def _cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    a, axis = flattened_unless(axis, a)
    x = _accumulator(np.cumsum, a, dtype)
    return ArrayProxy(ops.cumsum(x, axis).to(x.dtype))


def _scan(ufunc: np.ufunc, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """`ufunc.accumulate` for an associative ufunc."""
    a, axis = flattened_unless(axis, a)
    x = a.astype(ufunc.accumulate(one_element(a), dtype=dtype).dtype).operand()
    if ufunc is np.multiply and x.dtype.kind == "f":
        return ArrayProxy(ops.reductions.CumulativeProduct(axis)(x))

    def combine(earlier: Tensor, later: Tensor) -> Any:
        return ufunc(ArrayProxy(earlier), ArrayProxy(later)).operand()

    return ArrayProxy(ops.reductions.associative_scan(combine, x, axis))


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n <= 0:
        return a if n == 0 else np.diff(dummy_like(a), n)
    a = asarray(a)
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = *a.shape[:axis], 1, *a.shape[axis + 1 :]
        parts = [asarray(x) for x in (prepend, a, append) if x is not None]
        a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    subtract = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = subtract(a[along(axis, slice(1, None))], a[along(axis, slice(-1))])
    return a


def _slopes(f: Any, spacing: Any, axis: int) -> Any:
    """Central differences, and one-sided ones at the ends. `spacing` may give coordinates."""
    f = np.moveaxis(f, axis, -1)
    if f.shape[-1] < 2 or np.shape(spacing) not in ((), f.shape[-1:]):
        raise ValueError("np.gradient needs two points or more, and one spacing or all coordinates")
    if np.ndim(spacing):
        steps = np.diff(asarray(spacing) * 1.0)
        slopes, before, after = np.diff(f) / steps, steps[:-1], steps[1:]
        inner = (slopes[..., :-1] * after + slopes[..., 1:] * before) / (before + after)
    else:
        slopes, inner = np.diff(f) / spacing, (f[..., 2:] - f[..., :-2]) / (2 * spacing)
    joined = np.concatenate([slopes[..., :1], inner, slopes[..., -1:]], -1)
    return np.moveaxis(joined.astype(f.dtype, copy=False), -1, axis)


def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = asarray(f) * 1.0
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(spacings) <= 1 and not any(map(np.ndim, spacings)):
        spacings = (spacings or (1.0,)) * len(axes)
    results = tuple(_slopes(f, *pair) for pair in zip(spacings, axes, strict=True))
    return results[0] if len(results) == 1 else results


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(asarray(y), axis, -1)
    if x is not None:
        x = asarray(x)
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    elif np.ndim(dx):
        raise Unsupported
    return np.sum(dx * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


# Order and statistics


def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return np.take_along_axis(a, np.argsort(a, axis, kind, stable=stable), axis)


def _partition(a: Any, kth: Any, axis: int | None = -1) -> Any:
    """It sorts, which meets the definition. numpy promises no order within the parts."""
    np.partition(dummy_like(a), concrete(kth), axis)
    return _sort(a, axis)


def _sorted_first(a: Any, axis: Any) -> Any:
    """The values over `axis`, in order along the first axis. One NaN among them makes all NaN."""
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    a = np.moveaxis(a, axes, range(len(axes)))
    if not a.size:
        raise Unsupported
    ordered = np.sort(a.reshape(-1, *a.shape[len(axes) :]), 0)
    return np.where(np.isnan(ordered[-1]), ordered[-1], ordered)


def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    ordered = _sorted_first(asarray(a), axis)
    middle = np.mean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], 0)
    return middle.reshape(np.any(dummy_like(a), axis, keepdims=True).shape) if keepdims else middle


def _quantile(function: Function, whole: int, a: Any, q: Any, axis: Any = None) -> Any:
    a, q = asarray(a), concrete(q)
    dtype = function(one_element(a), q).dtype
    ordered = _sorted_first(a, axis).astype(float)
    position = np.asarray(q) / whole * (len(ordered) - 1)
    below, above = (ordered[f(position).astype(int)] for f in (np.floor, np.ceil))
    fraction = np.reshape(position % 1, position.shape + (1,) * (ordered.ndim - 1))
    return (below + (above - below) * fraction).astype(dtype)


def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [asarray(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 or (x.ndim == 2 and len(x) == 1 and not rowvar) for x in parts):
        raise Unsupported  # numpy's releases differ on a single row
    rows = np.vstack([x if rowvar else x.T for x in parts]).astype(float, copy=False)
    return ArrayProxy(ops.cov(*tensors(rows), correction=int(not bias) if ddof is None else ddof))


def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    if not (c := _cov(x, y, rowvar)).ndim:
        return c / c
    deviations = np.sqrt(np.diag(c))
    ratios = c / deviations[:, None] / deviations
    return ratios + (np.clip(ratios, -1, 1) - ratios).detach()  # it only corrects rounding


FUNCTIONS: dict[Any, Function] = {
    np.sum: _accumulating(np.sum, ops.sum),
    np.mean: _accumulating(np.mean, ops.mean),
    np.prod: _accumulating(np.prod, ops.prod),
    np.var: _dispersion(ops.var),
    np.std: _dispersion(ops.std),
    **dict.fromkeys([np.max, np.amax], _selecting(ops.max)),
    **dict.fromkeys([np.min, np.amin], _selecting(ops.min)),
    np.argmax: _selecting(ops.argmax),
    np.argmin: _selecting(ops.argmin),
    np.any: _selecting(ops.any),
    np.all: _selecting(ops.all),
    np.ptp: _ptp,
    np.nansum: _nansum,
    np.nanmean: _nanmean,
    np.average: _average,
    np.trace: _trace,
    np.cumsum: _cumsum,
    np.cumprod: partial(_scan, np.multiply),
    np.diff: _diff,
    np.gradient: _gradient,
    np.trapezoid: _trapezoid,
    **{f: _on_host(f) for f in (np.argsort, np.argpartition, np.count_nonzero)},
    **{f: _on_host(f, 2) for f in (np.searchsorted, np.digitize, np.isclose)},
    np.sort: _sort,
    np.partition: _partition,
    np.median: _median,
    np.quantile: partial(_quantile, np.quantile, 1),
    np.percentile: partial(_quantile, np.percentile, 100),
    np.cov: _cov,
    np.corrcoef: _corrcoef,
}

# The methods of ufuncs. Each takes the axis as its second argument.
REDUCE: dict[np.ufunc, Function] = {
    np.add: FUNCTIONS[np.sum],
    np.multiply: FUNCTIONS[np.prod],
    np.maximum: FUNCTIONS[np.max],
    np.minimum: FUNCTIONS[np.min],
    np.logical_and: FUNCTIONS[np.all],
    np.logical_or: FUNCTIONS[np.any],
    np.logaddexp: _logsumexp,
}
ACCUMULATE = {ufunc: partial(_scan, ufunc) for ufunc in REDUCE} | {np.add: _cumsum}
