"""What `jit` and the transforms return in the place of an array.

It is a tensor. But if `x = x - lr * grad(f)(x)` made `x` a tensor, then `x.std()` in `f` would
change its meaning after the first step. So beside an array, or passed back in, it is an array.
"""

from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.autograd.interop import Proxy
from needle.autograd.modes import is_in_graph, mode
from needle.autograd.primitives import Depends
from needle.autograd.tensor import wrap
from needle.numpy_adapter.proxy import PROXIES, Function, computed
from needle.utils import trees


class ArrayResult(Tensor):
    """Arithmetic on these and numbers gives another. With an array, it gives an array."""

    def __getitem__(self, key: Any) -> Tensor:
        return as_result(super().__getitem__(key))

    def reshape(self, *sizes: Any, **options: Any) -> Tensor:
        return as_result(super().reshape(*sizes, **options))

    @property
    def T(self) -> Tensor:
        return as_result(super().T)


def as_result(x: Tensor) -> Tensor:
    """The same memory, and the same place in the graph."""
    if type(x) is not Tensor:
        return x
    result = wrap(x._array, x.device, ArrayResult)
    if is_in_graph(x):
        result.op, result.inputs, result.needs_input_grad = Depends(), (x,), [True]
        result.requires_grad = True
    return result


def returned(tree: Any) -> Any:
    """`tree`, with a result for each proxy. If it has none, it is returned as it is."""
    if not any(type(x) in PROXIES for x in trees.leaves(tree)):
        return tree
    return trees.map_leaves(lambda x: as_result(x.tensor) if isinstance(x, Proxy) else x, tree)


def _arithmetic(name: str) -> Function:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = getattr(Tensor, name)(self, *args, **kwargs)
        has_tensor = any(isinstance(x, Tensor) and type(x) is not ArrayResult for x in args)
        if has_tensor or type(result) is not Tensor:
            return result
        arrays = [x for x in args if isinstance(x, np.ndarray)]
        if arrays and (mode.every_op or any(isinstance(x, Proxy) for x in arrays)):
            return computed(result)
        return result.numpy()[()] if arrays and not result.requires_grad else as_result(result)

    return method


for _operator in "add", "sub", "mul", "truediv", "pow", "matmul":
    for _name in f"__{_operator}__", f"__r{_operator}__":
        setattr(ArrayResult, _name, _arithmetic(_name))
for _name in "__neg__", "__array_ufunc__":
    setattr(ArrayResult, _name, _arithmetic(_name))
