"""What numpy's functions do with a tensor: stay in the graph, or refuse to drop its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.autograd.leaks import check_array, has_gradient_to_lose
from needle.autograd.readers import values_for
from needle.ops import choices, comparisons, elementwise, functions, linalg, rounding
from needle.utils import trees

UFUNCS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: elementwise.add,
    np.subtract: elementwise.subtract,
    np.multiply: elementwise.multiply,
    np.divide: elementwise.divide,
    np.power: elementwise.power,
    np.floor_divide: rounding.floor_divide,
    np.remainder: rounding.remainder,
    np.exp: functions.exp,
    np.log: functions.log,
    np.sqrt: functions.sqrt,
    np.sin: functions.sin,
    np.cos: functions.cos,
    np.tanh: functions.tanh,
    np.maximum: choices.maximum,
    np.minimum: choices.minimum,
    np.negative: elementwise.negate,
    np.absolute: choices.abs,
    np.square: lambda a: a**2,
    np.matmul: linalg.matmul,
    np.less: comparisons.less,
    np.less_equal: comparisons.less_equal,
    np.greater: lambda a, b: comparisons.less(b, a),
    np.greater_equal: lambda a, b: comparisons.less_equal(b, a),
    np.equal: comparisons.eq,
    np.not_equal: comparisons.not_equal,
}

_WITHOUT_SLOPE = {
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
    tracked = [x for x in tensors if has_gradient_to_lose(x) and name not in _WITHOUT_SLOPE]
    if not (tracked and ("out" in kwargs or function.__name__ in _WRITERS)):
        args, kwargs = trees.map_leaves(
            lambda x: values_for(f"np.{name}()", x) if isinstance(x, Tensor) else x,
            (args, kwargs),
        )
        result = function(*args, **kwargs)
        if not tracked:
            return result
        kinds = {np.asarray(x).dtype.kind for x in trees.leaves(result)}
        if kinds <= set("biuU"):
            for x in tracked:
                if x.dtype.kind != "f" and not kinds.isdisjoint("iu"):  # as for a sum of integers
                    check_array(x)
            return result
    raise TypeError(
        f"np.{name} would drop this tensor's gradient; use needle's ops, or pass tensor.numpy()"
    )
