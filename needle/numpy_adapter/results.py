"""What `jit` and the transforms return where the function has an array: an array again.

A tensor would change the caller's numpy code unseen. After `x = x - lr * grad(f)(x)`, for example,
`x.std()` would divide by n - 1.
"""

from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.autograd.modes import mode
from needle.backend import HostArray
from needle.numpy_adapter.proxy import PLAIN_ARRAYS, PROXIES, ScalarProxy, as_proxy
from needle.ops.factories import from_numpy
from needle.utils import trees


class _WithTensorMethods:
    """As inside the function, a name that only tensors have, such as `numpy`, is the tensor's."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(from_numpy(np.asarray(self)), name)


class ArrayResult(_WithTensorMethods, np.ndarray[Any, Any]):
    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array."""
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class _Float32Result(np.float32, _WithTensorMethods):
    pass


class _Float64Result(np.float64, _WithTensorMethods):  # type: ignore[misc]
    pass


PLAIN_ARRAYS.add(ArrayResult)
_SCALAR_RESULTS = {"f": _Float32Result, "d": _Float64Result}


def from_values(values: HostArray, is_scalar: bool) -> Any:
    if is_scalar:
        return _SCALAR_RESULTS.get(values.dtype.char, values.dtype.type)(values)
    return values.view(ArrayResult)


def as_result(x: Tensor, is_scalar: bool, copy: bool = True) -> Any:
    """An outer transform or recording gets a proxy. Outside those, only a tensor has a graph."""
    if mode.variables is not None or (mode.recorded and not x.requires_grad):
        return as_proxy(x, is_scalar)
    if x.requires_grad:
        return x
    return from_values(x.numpy() if copy or not x.device.on_host else x._array, is_scalar)


def returned(tree: Any) -> Any:
    """`tree`, with a result for each proxy. If it has none, it is returned as it is."""

    def convert(x: Any) -> Any:
        if type(x) not in PROXIES or mode.variables is not None:
            return x
        return as_result(x.tensor, type(x) is ScalarProxy, copy=False)

    has_proxy = any(type(x) in PROXIES for x in trees.leaves(tree))
    return trees.map_leaves(convert, tree) if has_proxy else tree
