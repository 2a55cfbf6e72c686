"""What a function gets for a numpy array when its work must be done in ops, as in a transform.

A proxy keeps numpy's meaning, and so does whatever is computed from proxies, arrays and numbers
alone. A call that array_methods.py lacks goes to numpy itself, which refuses to drop a gradient.
With a tensor, or given to an op, a proxy acts as the array would: as a copy that is a tensor.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from needle.autograd import Tensor, interop
from needle.autograd.interop import Proxy, unwrapped
from needle.numpy_adapter import dispatch
from needle.numpy_adapter.dispatch import IN_PLACE, METHODS, UFUNCS, call_on_arrays, call_ufunc
from needle.utils import trees

_NEVER_SCALAR = {"reshape", "squeeze", "transpose", "astype", "copy"}  # even with no axes
_OF_THE_TENSOR = {"shape", "ndim", "dtype", "device", "data", "item", "tolist"}


def as_proxy(x: Tensor, is_scalar: bool) -> Proxy:
    return (ScalarProxy if is_scalar else ArrayProxy)(x)


def check_plain(user: str, array: Any) -> None:
    """A subclass such as np.matrix has meanings of its own, which a proxy would lose."""
    if array.__class__ not in (np.ndarray, np.memmap):
        raise TypeError(f"{user}: pass a plain array, not a {type(array).__name__}: np.asarray(x)")


def _result(value: Any) -> Any:
    """As in numpy, a computed value with no axes is a scalar."""
    return as_proxy(value, value.ndim == 0) if isinstance(value, Tensor) else value


def _has_tensor(values: Any) -> bool:
    return any(isinstance(x, Tensor) for x in trees.leaves(values))


def _stored(value: Any) -> Any:
    """As an array does, a proxy refuses to be given a tensor's gradient."""
    if isinstance(value, Tensor):
        interop.check_array(value)
    return np.asarray(value) if isinstance(value, list | tuple) else unwrapped(value)


def _by_numpy(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    return call_on_arrays(function, name, *unwrapped((args, kwargs)))


class _Numpylike(Proxy, np.lib.mixins.NDArrayOperatorsMixin):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() == {"out"} and isinstance(target := kwargs["out"][0], _Numpylike):
            return target._store(ufunc, method, args)  # noqa: SLF001
        if method == "__call__" and not kwargs:
            if not any(isinstance(x, Tensor) for x in args):
                operands = (x.tensor if isinstance(x, Proxy) else x for x in args)
                if (result := dispatch.apply_ufunc(ufunc, *operands)) is not NotImplemented:
                    return _result(result)
            elif ufunc in UFUNCS:
                return UFUNCS[ufunc](*args)
        args, kwargs = unwrapped((args, kwargs))
        if method == "at":
            return call_ufunc(ufunc, method, args, kwargs)
        return call_on_arrays(getattr(ufunc, method), ufunc.__name__, args, kwargs)

    def _viewable(self) -> Tensor:
        """The tensor whose memory a view would share."""
        return self.tensor

    def _store(self, ufunc: np.ufunc, method: str, args: Any) -> Any:
        """`ufunc(*args, out=self)`, as `self += x` calls it."""
        raise NotImplementedError

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _by_numpy(function, function.__name__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_TENSOR:
            return getattr(self.tensor, name)
        if name.startswith("_") or not (hasattr(np.ndarray, name) or hasattr(self.tensor, name)):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if not hasattr(np.ndarray, name):
            member = getattr(self.tensor, name)
            return functools.partial(self._call_tensors, name) if callable(member) else member
        if callable(getattr(np.ndarray, name)):
            return functools.partial(self._call_numpys, name)
        return _by_numpy(lambda array: getattr(array, name), f"ndarray.{name}", (self,), {})

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.tensor, name, value)

    def _call_numpys(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in METHODS and not _has_tensor((args, kwargs)):
            result = NotImplemented
            with contextlib.suppress(TypeError):  # as for an argument that it lacks
                result = METHODS[name](self._viewable(), *unwrapped(args), **unwrapped(kwargs))
            if isinstance(result, Tensor) and name in _NEVER_SCALAR and type(self) is ArrayProxy:
                return self if result is self.tensor else ArrayProxy(result)
            if result is not NotImplemented:
                return _result(result)
        if hasattr(Tensor, name) and not _numpy_accepts(name, self.tensor, args, kwargs):
            return self._call_tensors(name, *args, **kwargs)

        def method(array: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        return _by_numpy(method, f"ndarray.{name}", (self, *args), kwargs)

    def _call_tensors(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method, or a form of one, that only tensors have."""
        if _has_tensor((args, kwargs)) and not name.endswith("_"):
            return getattr(self.tensor.clone(), name)(*args, **kwargs)
        result = getattr(self.tensor, name)(*unwrapped(args), **unwrapped(kwargs))
        return self if result is self.tensor else trees.map_leaves(_result, result)

    size = property(lambda self: self.tensor.numel())
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(lambda self: type(self)(self.tensor.T))

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        picked = self._viewable()[key]
        if picked.ndim or any(part is ... for part in parts):
            return ArrayProxy(picked)
        return ScalarProxy(picked.clone())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.tensor.__array__(dtype, copy)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __index__(self) -> int:
        return operator.index(self.tensor)

    def __float__(self) -> float:
        interop.check_float(self.tensor)
        return float(self.tensor.detach())

    def _values(self) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._values())

    def __str__(self) -> str:
        return str(self._values())

    def __format__(self, spec: str) -> str:
        return format(self._values(), spec)

    def __copy__(self) -> Any:
        return type(self)(self.tensor.clone())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        interop.check_array(self.tensor)
        return self._values().__reduce_ex__(protocol)


def _numpy_accepts(name: str, x: Tensor, args: Any, kwargs: Any) -> bool:
    """False for arguments that mean nothing to numpy, as in `x.sum(dim=1)` and `x.flatten(1)`."""
    if any(isinstance(y, Proxy) for y in trees.leaves((args, kwargs))) or "out" in kwargs:
        return True
    try:
        getattr(np.ones(x.shape, x.dtype), name)(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


class ArrayProxy(_Numpylike):
    __class__ = np.ndarray  # type: ignore[assignment]  # which isinstance accepts too

    def _values(self) -> Any:
        return self.tensor.numpy()

    def _store(self, ufunc: np.ufunc, method: str, args: Any) -> Any:
        if method == "__call__" and args[0] is self and ufunc in IN_PLACE:
            dispatch.apply_in_place(ufunc, self.tensor, _stored(args[1]))
            return self
        result = getattr(ufunc, method)(*(x.copy() if x is self else x for x in args))
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"np.{ufunc.__name__}: cannot store {result.dtype} in {self.dtype}")
        self[...] = result
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[key] = _stored(value)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())


class ScalarProxy(_Numpylike):
    """Such as `x.sum()` or `x[0]`. It cannot change, so `s += 1` makes another."""

    __class__ = property(lambda self: self.dtype.type)
    __iter__ = None

    def _values(self) -> Any:
        return self.tensor.numpy()[()]

    def _viewable(self) -> Tensor:
        return self.tensor.clone()

    def _store(self, ufunc: np.ufunc, method: str, args: Any) -> Any:
        return getattr(ufunc, method)(*args)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._values()) if digits is None else self.round(digits)

    def __hash__(self) -> int:
        return hash(self._values())
