"""What numpy's functions do with a tensor: stay in the graph, or refuse to drop its gradient."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.autograd.interop import check_array, has_gradient_to_lose, values_for
from needle.autograd.primitives import OnHost
from needle.backend import DType, Shape
from needle.backend.dtypes import as_dtype, bool_
from needle.ops import binary, comparisons, linalg, reductions, unary
from needle.ops.indexing import gather
from needle.ops.shapes import along, reshape
from needle.utils import trees

UFUNCS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: binary.add,
    np.subtract: binary.subtract,
    np.multiply: binary.multiply,
    np.divide: binary.divide,
    np.power: binary.power,
    np.floor_divide: binary.floor_divide,
    np.remainder: binary.remainder,
    np.exp: unary.exp,
    np.log: unary.log,
    np.sqrt: unary.sqrt,
    np.sin: unary.sin,
    np.cos: unary.cos,
    np.tanh: unary.tanh,
    np.maximum: binary.maximum,
    np.minimum: binary.minimum,
    np.negative: unary.negate,
    np.absolute: unary.abs,
    np.square: lambda a: a**2,
    np.matmul: linalg.matmul,
    np.less: comparisons.less,
    np.less_equal: comparisons.less_equal,
    np.greater: lambda a, b: comparisons.less(b, a),
    np.greater_equal: lambda a, b: comparisons.less_equal(b, a),
    np.equal: comparisons.eq,
    np.not_equal: comparisons.not_equal,
}

_NOT_DIFFERENTIABLE = {
    "zeros_like", "ones_like", "empty_like", "size", "result_type",
    "argmax", "argmin", "argsort", "nonzero", "count_nonzero",
}  # fmt: skip
_WRITERS = {"at", "copyto", "put", "place", "putmask", "put_along_axis"}


def call_ufunc(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if ufunc in UFUNCS and method == "__call__" and not kwargs:
        return UFUNCS[ufunc](*args)
    if method == "at" and isinstance(args[0], Tensor):  # numpy lets it write to read-only arrays
        raise TypeError(f"np.{ufunc.__name__}.at cannot write to a tensor")
    return call_on_arrays(getattr(ufunc, method), ufunc.__name__, args, kwargs)


def call_on_arrays(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Run numpy on read-only views. Bools, indices and shapes have no gradient to lose."""
    tensors = [x for x in trees.leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not tensors:
        return NotImplemented
    if function in (np.shape, np.ndim):  # they read no values
        return getattr(tensors[0], name)
    in_graph = [x for x in tensors if has_gradient_to_lose(x) and name not in _NOT_DIFFERENTIABLE]
    if not (in_graph and ("out" in kwargs or function.__name__ in _WRITERS)):
        args, kwargs = trees.map_leaves(
            lambda x: values_for(f"np.{name}()", x) if isinstance(x, Tensor) else x,
            (args, kwargs),
        )
        result = function(*args, **kwargs)
        if not in_graph:
            return result
        kinds = {np.asarray(x).dtype.kind for x in trees.leaves(result)}
        if kinds <= set("biuU"):
            for x in in_graph:
                if x.dtype.kind != "f" and not kinds.isdisjoint("iu"):  # as for a sum of integers
                    check_array(x)
            return result
    raise TypeError(
        f"np.{name} would drop this tensor's gradient; use needle's ops, or pass tensor.numpy()"
    )


Function = Callable[..., Any]

_NUMBERS = int, float, bool
_ON_BOOLS: dict[np.ufunc, Function] = {
    np.bitwise_and: comparisons.logical_and,
    np.bitwise_or: comparisons.logical_or,
    np.bitwise_xor: comparisons.not_equal,
    np.invert: comparisons.logical_not,
}
IN_PLACE: dict[np.ufunc, Function] = {
    np.add: operator.iadd,
    np.subtract: operator.isub,
    np.multiply: operator.imul,
    np.divide: operator.itruediv,
    np.floor_divide: operator.ifloordiv,
    np.remainder: operator.imod,
    np.power: operator.ipow,
}


def _can_hold(dtype: DType) -> bool:
    try:
        return as_dtype(dtype) == dtype
    except TypeError:
        return False


def _as_operand(x: Any) -> Any:
    """A tensor, an array, or one of Python's numbers, which numpy promotes by other rules."""
    if isinstance(x, Tensor) or x is None or type(x) in _NUMBERS:
        return x
    return np.asanyarray(x)


def _dummy(x: Any) -> Any:
    """One element of the same dtype, from which numpy works out dtypes, and raises its errors."""
    return np.ones(1, x.dtype) if hasattr(x, "dtype") else x


def _promoted(numpys: Function, ours: Function, *operands: Any) -> Any:
    """`ours`, in the dtypes that numpy chooses. Python's numbers do not widen them."""
    with np.errstate(all="ignore"):
        dummies = list(map(_dummy, operands))
        result = numpys(*dummies).dtype
    working = np.result_type(*dummies) if result == bool_ else result
    if not (_can_hold(result) and _can_hold(working)):
        return NotImplemented
    return ours(*(_cast(x, working) for x in operands)).to(result)


def _cast(x: Any, dtype: DType) -> Any:
    return x.astype(dtype) if hasattr(x, "dtype") and x.dtype != dtype else x


def apply_ufunc(ufunc: np.ufunc, *given: Any) -> Any:
    operands = list(map(_as_operand, given))
    if not all(isinstance(x, Tensor) or type(x) in (np.ndarray, *_NUMBERS) for x in operands):
        return NotImplemented
    if ufunc in UFUNCS:
        dtypes = {x.dtype for x in operands if type(x) not in _NUMBERS}
        if len(dtypes) == 1 and dtypes.pop().kind == "f":  # nothing to promote
            return UFUNCS[ufunc](*operands)
        return _promoted(ufunc, UFUNCS[ufunc], *operands)
    if ufunc in _ON_BOOLS and np.result_type(*map(_dummy, operands)) == bool_:
        return _ON_BOOLS[ufunc](*operands)
    return operands[0].clone() if ufunc is np.positive else NotImplemented


def apply_in_place(ufunc: np.ufunc, target: Tensor, given: Any) -> None:
    operand = _as_operand(given)
    with np.errstate(all="ignore"):  # this raises if numpy would not cast the result
        ufunc(_dummy(target), _dummy(operand), out=_dummy(target))
    IN_PLACE[ufunc](target, operand)


def _accumulator(name: str, a: Tensor, dtype: Any) -> DType:
    return as_dtype(getattr(_dummy(a), name)(dtype=dtype).dtype)


def _accumulating(name: str, reduce: Function) -> Function:
    def method(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        dtype = _accumulator(name, a, dtype)
        return reduce(a.to(dtype), axis=axis, keepdims=keepdims).to(dtype)

    return method


def _dispersion(name: str, reduce: Function) -> Function:
    def method(a: Tensor, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        floats = a.to(_accumulator(name, a, None))
        return reduce(floats, axis=axis, keepdims=keepdims, correction=ddof)

    return method


def _selecting(reduce: Function) -> Function:
    return lambda a, axis=None, *, keepdims=False: reduce(a, axis=axis, keepdims=keepdims)


def _along(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, numpy works on the flattened array."""
    if axis is None:
        return reshape(a, -1), 0
    return a, np.lib.array_utils.normalize_axis_index(axis, a.ndim)


def _cumsum(a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    dtype = _accumulator("cumsum", a, dtype)
    return reductions.cumsum(*_along(a.to(dtype), axis)).to(dtype)


def _repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Any:
    if isinstance(repeats, Tensor):  # the result's shape depends on its values
        return NotImplemented
    a, axis = _along(a, axis)
    return a[along(axis, np.arange(a.shape[axis]).repeat(repeats))]


def _argsort(a: Tensor, axis: int | None = -1, kind: Any = None) -> Tensor:
    """By numpy itself, whose order of equal values is its own."""
    return OnHost(partial(np.argsort, axis=axis, kind=kind))(a)


def _sort(a: Tensor, axis: int = -1, kind: Any = None) -> None:
    a.copy_(gather(a.clone(), axis, _argsort(a, axis, kind)))


def _fill(a: Tensor, value: Any) -> None:
    a.copy_(value)


def _astype(a: Tensor, dtype: Any, *, copy: bool = True) -> Any:
    if not _can_hold(dtype := np.dtype(dtype)):
        return NotImplemented
    return a.clone() if copy and a.dtype == dtype else a.to(dtype)


def _flatten(a: Tensor, order: Any = "C") -> Any:
    if order not in ("C", "F"):
        return NotImplemented
    return reshape((a if order == "C" else a.T).clone(), -1)


def _ravel(a: Tensor) -> Tensor:
    return reshape(a, -1) if a._array.flags.c_contiguous else _flatten(a)  # noqa: SLF001


def _transpose(a: Tensor, *axes: Any) -> Tensor:
    return a.T if not axes or axes[0] is None else a.permute(*axes)


def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    shape: Shape = np.broadcast_to(0, a.shape).squeeze(axis).shape
    return reshape(a, shape)


def _clip(a: Tensor, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        return NotImplemented
    return _promoted(np.clip, binary.clip, a, _as_operand(min), _as_operand(max))


def _round(a: Tensor, decimals: int = 0) -> Any:
    return a.round(decimals=decimals) if a.dtype.kind == "f" else NotImplemented


def _dot(a: Tensor, b: Any) -> Any:
    b = b if isinstance(b, Tensor) else np.asanyarray(b)
    if max(a.ndim, b.ndim) > 2:
        return NotImplemented
    return apply_ufunc(np.matmul if a.ndim and b.ndim else np.multiply, a, b)


METHODS: dict[str, Function] = {
    "sum": _accumulating("sum", reductions.summation),
    "mean": _accumulating("mean", reductions.mean),
    "prod": _accumulating("prod", reductions.prod),
    "var": _dispersion("var", reductions.var),
    "std": _dispersion("std", reductions.std),
    "max": _selecting(reductions.max),
    "min": _selecting(reductions.min),
    "argmax": _selecting(reductions.argmax),
    "argmin": _selecting(reductions.argmin),
    "any": _selecting(reductions.any),
    "all": _selecting(reductions.all),
    "cumsum": _cumsum,
    "repeat": _repeat,
    "argsort": _argsort,
    "sort": _sort,
    "fill": _fill,
    "astype": _astype,
    "copy": lambda a: a.clone(),
    "flatten": _flatten,
    "ravel": _ravel,
    "reshape": lambda a, *shape: a.reshape(*shape),
    "transpose": _transpose,
    "swapaxes": lambda a, axis1, axis2: a.transpose(axis1, axis2),
    "squeeze": _squeeze,
    "clip": _clip,
    "round": _round,
    "dot": _dot,
}


def _array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    return call_ufunc(ufunc, method, args, kwargs)


def _array_function(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return call_on_arrays(function, function.__name__, args, kwargs)


Tensor.__array_ufunc__ = _array_ufunc  # type: ignore[attr-defined]
Tensor.__array_function__ = _array_function  # type: ignore[attr-defined]
