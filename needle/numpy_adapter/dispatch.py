"""What numpy's functions do with a proxy or a tensor: stay in the graph, or refuse to leave it."""

import inspect
from functools import partial
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.autograd.interop import check_array, has_gradient_to_lose, unwrapped, values_for
from needle.autograd.modes import mode
from needle.numpy_adapter import products, reductions, shapes, ufuncs
from needle.numpy_adapter.proxy import (
    PROXIES,
    ArrayProxy,
    Function,
    Numpylike,
    ScalarProxy,
    Unsupported,
    asarray,
    lifted,
)
from needle.utils import trees

FUNCTIONS = ufuncs.FUNCTIONS | shapes.FUNCTIONS | reductions.FUNCTIONS | products.FUNCTIONS

_NOT_DIFFERENTIABLE = {
    "zeros_like", "ones_like", "empty_like", "size", "result_type",
    "argmax", "argmin", "argsort", "nonzero", "count_nonzero",
}  # fmt: skip
_WRITERS = {"at", "copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal"}
_MAKERS = {
    np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.arange, np.array, np.asarray
}  # fmt: skip
_OWN_TYPES = frozenset({*PROXIES, np.ndarray})


def call_entry(entry: Function | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an entry of a table. It raises `Unsupported` for an argument that the entry lacks."""
    if entry is None:
        raise Unsupported
    if "out" in kwargs:
        kwargs = dict(kwargs)
        if type(out := kwargs.pop("out")) is ArrayProxy:
            return out.store(call_entry(entry, args, kwargs))
        if out is not None:
            raise Unsupported
    try:
        return entry(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(entry).bind(*args, **kwargs)
        except TypeError:
            raise Unsupported from None
        raise


def call_on_arrays(function: Function, name: str, args: Any, kwargs: Any) -> Any:
    """Run numpy on read-only views. Bools, indices and shapes have no gradient to lose."""
    args, kwargs = unwrapped((args, kwargs))
    tensors = [x for x in trees.leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not tensors:
        return NotImplemented
    if function in (np.shape, np.ndim):  # they read no values
        return getattr(tensors[0], name)
    if function.__name__ == "at" and isinstance(args[0], Tensor):  # it ignores the read-only flag
        raise TypeError(f"np.{name}.at cannot write to a tensor")
    in_graph = [x for x in tensors if has_gradient_to_lose(x) and name not in _NOT_DIFFERENTIABLE]
    if in_graph and (kwargs.get("out") is not None or function.__name__ in _WRITERS):
        raise TypeError(
            f"np.{name} would drop this tensor's gradient by writing it to a plain array. Write "
            "`a = a + x` for `a += x`, or make the array with np.zeros_like(x) or like=x"
        )
    args, kwargs = trees.map_leaves(
        lambda x: values_for(f"np.{name}()", x) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    result = function(*args, **kwargs)
    if not in_graph:
        return result
    kinds = {np.asarray(x).dtype.kind for x in trees.leaves(result)}
    if not kinds <= set("biuU"):
        raise TypeError(
            f"np.{name} would drop this tensor's gradient, since needle lacks the function or one "
            "of these arguments; use other functions or needle's ops, or pass tensor.numpy()"
        )
    for x in in_graph:
        if x.dtype.kind != "f" and not kinds.isdisjoint("iu"):  # as for a sum of integers
            check_array(x)
    return result


def _with_tensors(entry: Function | None, function: Function, args: Any, kwargs: Any) -> Any:
    """A tensor if a gradient flows. Otherwise an array: numpy's own, unless ops are recorded."""
    leaves = trees.leaves((args, kwargs))
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    is_tracked = any(map(has_gradient_to_lose, tensors))
    is_tracked &= function.__name__ not in _NOT_DIFFERENTIABLE
    stays_in_ops = mode.recorded or mode.variables is not None
    stays_in_ops |= any(type(x) in PROXIES for x in leaves)
    target = args[0] if function.__name__ in _WRITERS else kwargs.get("out")
    if any(x.result_class or x is target for x in tensors) or not (is_tracked or stays_in_ops):
        raise Unsupported  # needle.torch's tensors behave as PyTorch's
    args, kwargs = trees.map_leaves(
        lambda x: asarray(x) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    result = call_entry(entry, args, kwargs)
    has_floats = any(type(x) in PROXIES and x.dtype.kind == "f" for x in trees.leaves(result))
    if is_tracked and has_floats and target is None:
        return unwrapped(result)
    if not stays_in_ops:
        raise Unsupported
    return result


def _array_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    entry = FUNCTIONS.get(function)
    try:
        if function in _MAKERS:  # called with like=self
            return _made_like(self, function, args, kwargs)
        if _OWN_TYPES.issuperset(types):
            return call_entry(entry, args, kwargs)
        return _with_tensors(entry, function, args, kwargs)
    except Unsupported:
        pass
    return call_on_arrays(function, function.__name__, args, kwargs)


def _made_like(like: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if function in FUNCTIONS and any(
        isinstance(x, Tensor | Numpylike) for x in trees.leaves((args, kwargs))
    ):
        result = call_entry(FUNCTIONS[function], args, kwargs)
    else:
        result = lifted((np.zeros if function is np.empty else function)(*args, **kwargs), like)
    return result if type(like) in PROXIES else unwrapped(result)


def _masked(ufunc: np.ufunc, where: Any, old: Any, *operands: Any) -> Any:
    """What is left out is computed from ones, so that no NaN reaches the gradient."""
    operands = tuple(np.where(where, x, True) if type(x) in PROXIES else x for x in operands)
    return np.where(where, ufunc(*operands), old)


def _ufunc_entry(ufunc: np.ufunc, method: str) -> Function | None:
    if method == "__call__":
        return FUNCTIONS.get(ufunc) or partial(ufuncs.apply, ufunc)
    if method == "outer":
        return partial(products.outer, ufunc)
    if method == "at":
        return shapes.add_at if ufunc is np.add else None
    if method == "accumulate":
        return reductions.ACCUMULATE.get(ufunc)
    return reductions.REDUCE.get(ufunc) if method == "reduce" else None


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    has_tensor = any(type(x) not in PROXIES and isinstance(x, Tensor) for x in args)
    if has_tensor and ufunc in ufuncs.OF_TENSORS and method == "__call__" and not kwargs:
        return ufuncs.OF_TENSORS[ufunc](*args)
    function, entry, options = getattr(ufunc, method), _ufunc_entry(ufunc, method), dict(kwargs)
    if method in ("reduce", "accumulate"):
        options.setdefault("axis", 0)
    if "out" in kwargs and ufunc.nout == 1:
        (options["out"],) = kwargs["out"]
        if type(options["out"]) is ScalarProxy:  # as in `s += x`, which makes another
            del options["out"]
        elif method == "__call__" and "where" in kwargs:
            entry = partial(_masked, ufunc, options.pop("where"), options["out"])
    try:
        if has_tensor or isinstance(self, Tensor):
            return _with_tensors(entry, function, args, options)
        return call_entry(entry, args, options)
    except Unsupported:
        pass
    return call_on_arrays(function, ufunc.__name__, args, kwargs)


for _kind in Tensor, Numpylike:
    _kind.__array_function__ = _array_function  # type: ignore[union-attr]
    _kind.__array_ufunc__ = _array_ufunc  # type: ignore[union-attr]
