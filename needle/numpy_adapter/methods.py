"""A proxy's operators and methods: numpy's, and then those that only tensors have."""

from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Tensor
from needle.autograd.inplace import share_memory
from needle.autograd.interop import Proxy, unwrapped
from needle.numpy_adapter import shapes
from needle.numpy_adapter.dispatch import FUNCTIONS, call_entry, call_on_arrays, errors_raise
from needle.numpy_adapter.proxy import (
    PROXIES,
    UNKNOWN_ORDER,
    ArrayProxy,
    Function,
    Numpylike,
    ScalarProxy,
    Unsupported,
    computed,
    ordered_as,
)
from needle.numpy_adapter.ufuncs import OF_TENSORS
from needle.utils import trees

_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
}


def _operator(name: str, op: Function, is_reflected: bool) -> Function:
    """Floats of one dtype go straight to the op, since numpy's dispatch would cost as much."""
    general, can_fail = getattr(Numpylike, name), op in (ops.divide, ops.power)

    def method(self: Any, other: Any) -> Any:
        dtype, kind = self._tensor._array.dtype, type(other)
        if dtype.kind != "f" or (can_fail and errors_raise()):
            return general(self, other)
        if kind in PROXIES and other._tensor._array.dtype == dtype:
            b = other.operand()
        elif kind is float or kind is int or kind is dtype.type:
            b = other
        else:
            return general(self, other)
        y = op(b, self.operand()) if is_reflected else op(self.operand(), b)
        return ordered_as(ArrayProxy(y), self, other) if y._array.ndim > 1 else computed(y)

    return method


def _in_place(operator: Function) -> Function:
    return lambda self, other: self.store(operator(self, other))


for _name, _ufunc in _OPERATORS.items():
    _forward = _operator(f"__{_name}__", OF_TENSORS[_ufunc], False)
    setattr(Numpylike, f"__{_name}__", _forward)
    setattr(Numpylike, f"__r{_name}__", _operator(f"__r{_name}__", OF_TENSORS[_ufunc], True))
    setattr(ScalarProxy, f"__i{_name}__", _forward)
    setattr(ArrayProxy, f"__i{_name}__", _in_place(_forward))


def _sort(a: Any, axis: int = -1, kind: Any = None) -> None:
    a[...] = np.sort(a, axis, kind)


_AS_FUNCTIONS = (
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "astype", "clip", "cumprod",
    "cumsum", "diagonal", "dot", "max", "mean", "min", "prod", "ravel", "repeat", "round",
    "searchsorted", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
)  # fmt: skip
METHODS: dict[str, Function] = {name: FUNCTIONS[getattr(np, name)] for name in _AS_FUNCTIONS} | {
    "copy": shapes.copy,
    "conj": lambda a: a,
    "fill": lambda a, value: a.__setitem__(..., value),
    "flatten": shapes.flatten,
    "reshape": shapes.reshape_method,
    "sort": _sort,
    "transpose": lambda a, *axes: np.transpose(a, axes[0] if len(axes) == 1 else axes or None),
}
ATTRIBUTES: dict[str, Function] = {
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
}
_OF_THE_TENSOR = {"item", "tolist"}


def _attribute(self: Any, name: str) -> Any:
    if name == "_tensor":
        raise RuntimeError(UNKNOWN_ORDER)
    if name in ATTRIBUTES:
        return ATTRIBUTES[name](self)
    if name in _OF_THE_TENSOR:
        return getattr(self.tensor, name)
    if name.startswith("_") or not (hasattr(np.ndarray, name) or hasattr(self._tensor, name)):
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
    if not hasattr(np.ndarray, name):
        is_method = callable(getattr(Tensor, name, None))
        return partial(_call_tensors, self, name) if is_method else getattr(self.tensor, name)
    if callable(getattr(np.ndarray, name)):
        return partial(_call_numpys, self, name)
    return call_on_arrays(lambda array: getattr(array, name), f"np.ndarray.{name}", (self,), {})


def _has_tensor(values: Any) -> bool:
    return any(isinstance(x, Tensor) for x in trees.leaves(values))


def _numpy_accepts(name: str, x: Any, args: Any, kwargs: Any) -> bool:
    """False for arguments that mean nothing to numpy, as in `x.sum(dim=1)` and `x.flatten(1)`."""
    if any(isinstance(y, Proxy) for y in trees.leaves((args, kwargs))) or "out" in kwargs:
        return True
    try:
        getattr(np.ones(x.shape, x.dtype), name)(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _call_numpys(self: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if _has_tensor((args, kwargs)):
            raise Unsupported
        return call_entry(METHODS.get(name), (self, *args), kwargs)
    except (Unsupported, TypeError) as error:
        if hasattr(Tensor, name) and not _numpy_accepts(name, self, args, kwargs):
            return _call_tensors(self, name, *args, **kwargs)
        if isinstance(error, TypeError):
            raise
        keywords = error.args

    def method(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    return call_on_arrays(method, f"np.ndarray.{name}", (self, *args), kwargs, keywords)


def _call_tensors(self: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A method, or a form of one, that only tensors have."""
    changes_values = name.endswith("_") and name != "requires_grad_"
    if _has_tensor((args, kwargs)) and not changes_values:
        return getattr(self.tensor.clone(), name)(*args, **kwargs)
    args, kwargs = unwrapped((args, kwargs))

    def call(x: Tensor) -> Any:
        return getattr(x, name)(*args, **kwargs)

    if changes_values:
        changed = computed(call(self.tensor.clone()))
        return changed if type(self) is ScalarProxy else self.store(changed)
    if (result := call(self.tensor)) is self.tensor:
        return self

    def as_array(i: int, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.ndim and self.ndim and share_memory(x, self.tensor) and name != "detach":
            return self.view_by(lambda whole: trees.leaves(call(whole))[i])
        return computed(x)

    return trees.with_leaves(result, starmap(as_array, enumerate(trees.leaves(result))))


def _of_the_tensor(name: str) -> property:
    return property(
        lambda self: getattr(self.tensor, name),
        lambda self, value: setattr(self.tensor, name, value),
    )


Numpylike.__getattr__ = _attribute  # type: ignore[attr-defined]
for _name in "requires_grad", "grad", "data":
    setattr(Numpylike, _name, _of_the_tensor(_name))
