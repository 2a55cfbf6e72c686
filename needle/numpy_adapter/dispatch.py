"""What numpy's functions do with a proxy or a tensor: stay in the graph, or refuse to leave it."""

import inspect
import sys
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
    ordered_as,
)
from needle.utils import trees

FUNCTIONS = ufuncs.FUNCTIONS | shapes.FUNCTIONS | reductions.FUNCTIONS | products.FUNCTIONS

_NOT_DIFFERENTIABLE = {
    "zeros_like", "ones_like", "empty_like", "size", "result_type",
    "argmax", "argmin", "argsort", "nonzero", "count_nonzero",
}  # fmt: skip
_IN_PLACE = {"at", "copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal"}
_CREATION_FUNCTIONS = {
    np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.arange, np.array, np.asarray
}  # fmt: skip
_KEEP_TRACK_OF_ORDER = {shapes.copy, shapes.reshape_method, FUNCTIONS[np.reshape]}
_MATRIX_PRODUCTS = {FUNCTIONS[np.matmul], FUNCTIONS[np.dot]}  # which give a matrix in C order
_MAY_TRANSPOSE = {FUNCTIONS[f] for f in (np.einsum, np.delete, np.cross)}  # even in C order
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
            raise Unsupported("out")
    try:
        result = entry(*args, **kwargs)
    except TypeError:
        signature = inspect.signature(entry)
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            raise Unsupported(*(x for x in kwargs if x not in signature.parameters)) from None
        raise
    for y in result if isinstance(result, list | tuple) else (result,):
        if type(y) is ArrayProxy and y.ndim > 1 and entry not in _KEEP_TRACK_OF_ORDER:
            if entry in _MAY_TRANSPOSE and y._base is None:
                y.with_unknown_order()
            elif y.ndim > 2 or entry not in _MATRIX_PRODUCTS:
                ordered_as(y, *trees.leaves((args, kwargs)))
    return result


def _values(call: str, tree: Any) -> Any:
    return trees.map_leaves(
        lambda x: values_for(call, x) if isinstance(x, Tensor) else x, unwrapped(tree)
    )


def call_on_arrays(
    function: Function, name: str, args: Any, kwargs: Any, keywords: Any = ()
) -> Any:
    """Run numpy on read-only views. Bools, indices and shapes have no gradient to lose.

    `name` is the function's full name, and `keywords` are those that its entry lacks.
    """
    args, kwargs = unwrapped((args, kwargs))
    tensors = [x for x in trees.leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not tensors:
        return NotImplemented
    if function in (np.shape, np.ndim):  # they read no values
        return getattr(tensors[0], function.__name__)
    if function.__name__ == "at" and isinstance(args[0], Tensor):  # it ignores the read-only flag
        raise TypeError(f"{name} cannot write to a tensor")
    is_differentiable = function.__name__ not in _NOT_DIFFERENTIABLE
    in_graph = [x for x in tensors if has_gradient_to_lose(x) and is_differentiable]
    if in_graph and (kwargs.get("out") is not None or function.__name__ in _IN_PLACE):
        raise TypeError(
            f"{name} would drop this tensor's gradient by writing it to a plain array. Write "
            "`a = a + x` for `a += x`, or make the array with np.zeros_like(x) or like=x"
        )
    args, kwargs = _values(f"{name}()", (args, kwargs))
    result = function(*args, **kwargs)
    if not in_graph:
        return result
    kinds = {np.asarray(x).dtype.kind for x in trees.leaves(result)}
    if not kinds <= set("biuU"):
        lacking = "complex numbers" if "c" in kinds else "the function or one of these arguments"
        lacking = " and ".join(f"its argument {x}=" for x in keywords) or lacking
        raise TypeError(
            f"{name} would drop this tensor's gradient, since needle lacks {lacking}; "
            "use other functions or needle's ops, or pass tensor.numpy()"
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
    target = args[0] if function.__name__ in _IN_PLACE else kwargs.get("out")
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
        if function in _CREATION_FUNCTIONS:  # called with like=self
            return _made_like(self, function, args, kwargs)
        if _OWN_TYPES.issuperset(types):
            return call_entry(entry, args, kwargs)
        return _with_tensors(entry, function, args, kwargs)
    except Unsupported as error:
        keywords = error.args
    name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
    return call_on_arrays(function, name, args, kwargs, keywords)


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


def _ufunc_name(ufunc: np.ufunc, method: str) -> str:
    name = ufunc.__name__
    for module, prefix in (np, "np"), (sys.modules.get("scipy.special"), "scipy.special"):
        if getattr(module, name, None) is ufunc:
            name = f"{prefix}.{name}"
    return name if method == "__call__" else f"{name}.{method}"


def errors_raise() -> bool:
    """Whether `np.errstate` asks for a FloatingPointError, which only numpy itself can raise."""
    return "raise" in np.geterr().values()


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if type(self) in PROXIES and method == "__call__" and errors_raise():
        operands, options = _values("np.errstate", (args, {**kwargs, "out": (None,) * ufunc.nout}))
        ufunc(*operands, **options)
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
    except Unsupported as error:
        keywords = error.args
    return call_on_arrays(function, _ufunc_name(ufunc, method), args, kwargs, keywords)


for _kind in Tensor, Numpylike:
    _kind.__array_function__ = _array_function  # type: ignore[union-attr]
    _kind.__array_ufunc__ = _array_ufunc  # type: ignore[union-attr]
