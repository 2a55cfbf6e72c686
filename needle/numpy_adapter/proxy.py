"""What a function gets for a numpy array when its work must be done in ops, as in a transform.

A proxy keeps numpy's meaning, and so does whatever is computed from proxies, arrays and numbers
alone. With a tensor, or given to an op, it acts as the array would: as a copy that is a tensor.

**Assignment.** A gradient rule needs the values that its op saw, and numpy programs overwrite them
freely. So an array copies on write: it changes its tensor in place only while that is *private*,
which it is until an op reads the whole of it. An op that reads a part of a private tensor gets a
copy of that part. A view remembers how it was taken, and is taken again after each write.

**Order in memory** decides whether a reshape is a view. numpy keeps the order of a transpose in
what it computes from one, and needle does not, so such a result has an *unknown order*. A reshape
of it is a copy, and a write to either makes the other unreadable.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Tensor, interop
from needle.autograd.creation import copy_of
from needle.autograd.interop import Proxy, unwrapped
from needle.autograd.modes import enable_grad, mode
from needle.autograd.primitives import CloneInOrder
from needle.backend import DType
from needle.backend.dtypes import as_dtype
from needle.ops.indexing import index
from needle.utils import trees

Function = Callable[..., Any]
NUMBERS = int, float, bool  # Python's own, which do not widen an array's dtype
PLAIN_ARRAYS: set[type] = {np.ndarray, np.memmap}  # and results.py adds its own
_BASIC_INDICES = {int, slice, type(None), type(...)}
UNKNOWN_ORDER = (
    "this array's values depend on whether a reshape or ravel gave a view, since it or its base "
    "was written to, and needle does not know the base's order in memory. For a view, first write "
    "`a = a.copy()`. For a copy, write `a.flatten()` or `a.reshape(...).copy()`"
)


class Unsupported(Exception):
    """An entry of a table cannot take these arguments, so numpy itself gets them.

    Its arguments are the keywords at fault, if those are known.
    """


class Numpylike(Proxy, np.lib.mixins.NDArrayOperatorsMixin):
    """dispatch.py adds numpy's protocols, and methods.py its methods and the faster operators."""

    __array_function__: Any
    __array_ufunc__: Any
    _tensor: Tensor

    def operand(self) -> Tensor:
        """The values, for an op to read."""
        return self._tensor

    tensor = property(operand)
    shape = property(lambda self: self._tensor._array.shape)
    ndim = property(lambda self: self._tensor._array.ndim)
    dtype = property(lambda self: self._tensor._array.dtype)
    size = property(lambda self: self._tensor._array.size)
    device = property(lambda self: self._tensor.device)
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    def _values(self) -> Any:
        return self.operand().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.dtype.kind != "f":  # numpy does not say what it wants the array for
            interop.array_for(
                "np.asarray(), or indexing an array that is no argument,", self.tensor
            )
        return self.tensor.__array__(dtype, copy)

    def __bool__(self) -> bool:
        return bool(self.operand())

    def __int__(self) -> int:
        return int(self.operand())

    def __index__(self) -> int:
        return self.operand().__index__()

    def __float__(self) -> float:
        interop.check_float(x := self.operand())
        return float(x.detach())

    def __repr__(self) -> str:
        return repr(self._values())

    def __str__(self) -> str:
        return str(self._values())

    def __format__(self, spec: str) -> str:
        return format(self._values(), spec)

    def __copy__(self) -> Any:
        return ordered_as(as_proxy(self.operand().clone(), type(self) is ScalarProxy), self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        interop.check_array(self.operand())
        return self._values().__reduce_ex__(protocol)


class ScalarProxy(Numpylike):
    """Such as `x.sum()` or `x[0]`. It cannot change, so `s += 1` makes another."""

    __class__ = property(lambda self: self.dtype.type)
    __iter__ = None

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def _values(self) -> Any:
        return self._tensor.numpy()[()]

    def __getitem__(self, key: Any) -> Any:
        return asarray(self)[key]

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._values()) if digits is None else np.round(self, digits)

    def __hash__(self) -> int:
        return hash(self._values())


class ArrayProxy(Numpylike):
    """If it `is_shared`, others see its tensor's memory, which therefore changes in place."""

    __class__ = np.ndarray  # type: ignore[assignment]  # which isinstance accepts too

    _is_private = False
    _is_writable = True
    _has_unknown_order = False
    _possible_aliases: Any = ()  # weak references to the arrays whose memory numpy's might share
    _version = 0  # how many writes to the base `_tensor` has seen
    # For a view: the array at the root, and what it is `_take` of, or else the item at `_key` of.
    _base: Any = None
    _parent: Any = None
    _take: Any = None
    _key: Any = None

    def __init__(self, tensor: Tensor, is_shared: bool = False) -> None:
        self._tensor, self._is_shared, self._listeners = tensor, is_shared, mode.listeners

    def _root(self) -> "ArrayProxy":
        return self if self._base is None else self._base

    def current(self) -> Tensor:
        """The tensor as it is now. No op may keep its values, since the next write changes them."""
        if self._base is not None and self._version != self._base._version:
            with enable_grad():
                whole = self._parent.current()
                self._tensor = self._take(whole) if self._take else index(whole, self._key)
            self._version = self._base._version
        return self._tensor

    @property
    def tensor(self) -> Tensor:
        self._root()._is_private = False
        return self.current()

    def operand(self) -> Tensor:
        if self._base is None:
            self._is_private = False
            return self._tensor
        return self.current().clone() if self._base._is_private else self.current()

    def _view(self, tensor: Tensor) -> "ArrayProxy":
        view, base = ArrayProxy(tensor), self._root()
        view._base, view._parent, view._version = base, self, base._version
        view._is_writable = self._is_writable
        return view

    def view_by(self, take: Callable[[Tensor], Tensor], is_writable: bool = True) -> Any:
        """A view. `take` picks its values, in ops whose gradient rules read only shapes."""
        view = self._view(take(self.current()))
        view._take, view._is_writable = take, is_writable and self._is_writable
        return view

    def has_numpys_order(self) -> bool:
        """Whether the strides of its tensor are those that numpy's array would have."""
        base = self._root()
        is_as_made = base._is_shared or base._tensor._array.flags.c_contiguous
        return is_as_made and self._is_writable and not base._has_unknown_order

    def with_unknown_order(self) -> "ArrayProxy":
        self._root()._has_unknown_order = True
        return self

    def possible_view(self, shape: Any) -> "ArrayProxy":
        """A reshape for which numpy might give a view or a copy."""
        result, base = ArrayProxy(self.operand().reshape(shape)), self._root()
        result._possible_aliases = base._possible_aliases = base._possible_aliases or []
        result._possible_aliases += weakref.ref(base), weakref.ref(result)
        return result.with_unknown_order()

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        is_basic = _BASIC_INDICES.issuperset(map(type, parts))
        picked = index(self.current(), key if is_basic else _as_key(key))
        if not picked._array.ndim and not any(part is ... for part in parts):
            base = self._root()
            return ScalarProxy(picked.clone() if base._is_private or base._is_shared else picked)
        if not (is_basic or all(type(x) in _BASIC_INDICES or _is_integer(x) for x in parts)):
            result = ordered_as(ArrayProxy(picked), self, *parts)
            is_transposed = type(parts[0]) in _BASIC_INDICES and picked.ndim > 1
            return result.with_unknown_order() if is_transposed else result
        view = self._view(picked)
        view._key = key
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._is_writable:
            raise ValueError("assignment destination is read-only")
        if type(value) is ArrayProxy and value._parent is self:  # noqa: SIM102
            if value._key is key and not value._take:  # as at the end of `x[key] += y`
                return
        key, value = _as_key(key), _stored(value)
        if self._base is None:
            self._count_write()
            if not (self._is_private or self._is_shared):
                self._tensor = enable_grad().call(CloneInOrder(), self._tensor)
                self._is_private = True
            self._tensor[key] = value
            return
        changed = self.current().clone()
        changed[key] = value
        if not self._take:
            self._parent[self._key] = ArrayProxy(changed)
            return
        whole = self._parent.current().clone().reshape(-1)
        positions = ops.factories.arange(len(whole), device=self.device)
        whole[self._take(positions.reshape(self._parent.shape))] = changed
        self._parent[...] = ArrayProxy(whole.reshape(self._parent.shape))

    def _count_write(self) -> None:
        self._version += 1
        while self._possible_aliases:
            if (other := self._possible_aliases.pop()()) is not None and other is not self:
                other._version += 1
                vars(other).pop("_tensor", None)  # so that to read it raises UNKNOWN_ORDER
        for listener in mode.listeners:
            if listener not in self._listeners:  # a replay would not change this proxy
                listener.leaving_ops("writing to an array that its caller computed")

    def store(self, result: Any) -> Any:
        """Take a result that has just been computed, as `out=` and `+=` do."""
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"Cannot cast a result of {result.dtype} to an array of {self.dtype}")
        if result.ndim > self.ndim:
            raise ValueError(f"cannot store the shape {result.shape} in the shape {self.shape}")
        is_alone = self._base is None and not self._is_shared and mode.grad
        fits = result.shape == self.shape and result.dtype == self.dtype
        if is_alone and fits and type(result) is ArrayProxy and result._base is None:
            self._count_write()
            self._tensor, self._is_private = result.operand(), False
        else:
            self[...] = result
        return self

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())


PROXIES = ArrayProxy, ScalarProxy  # for `type(x) in`, since their `__class__` slows isinstance


def _is_integer(x: Any) -> bool:
    return isinstance(x, np.integer)


def _as_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_as_key, key))
    if type(key) is list and any(type(x) in PROXIES for x in trees.leaves(key)):
        key = asarray(key)
    return key.operand() if type(key) in PROXIES else key


def _stored(value: Any) -> Any:
    """As an array does, a proxy refuses to be given a tensor's gradient, but in a transform."""
    if type(value) in NUMBERS:
        return value
    if type(value) not in PROXIES:
        if isinstance(value, Tensor) and mode.variables is None:
            interop.check_array(value)
        value = asarray(value)
    return value.operand() if type(value) in PROXIES else value


def as_proxy(x: Tensor, is_scalar: bool) -> Any:
    return ScalarProxy(x) if is_scalar else ArrayProxy(x)


def computed(x: Tensor) -> Any:
    """As in numpy, a computed value with no axes is a scalar."""
    return ArrayProxy(x) if x._array.ndim else ScalarProxy(x)


def is_contiguous(x: Any) -> bool:
    """Whether numpy's array is known to be C-contiguous."""
    if type(x) is ArrayProxy:
        return x.has_numpys_order() and x._tensor._array.flags.c_contiguous
    return not issubclass(type(x), np.ndarray) or x.flags.c_contiguous


def _gives_c_order(x: Any) -> bool:
    if is_contiguous(x) or x.ndim < 2:
        return True
    if type(x) is ArrayProxy and not x.has_numpys_order():
        return False
    array = x._tensor._array if type(x) is ArrayProxy else x
    strides = [abs(s) for s, n in zip(array.strides, array.shape, strict=True) if n > 1]
    return strides == sorted(strides, reverse=True)


def ordered_as(result: Any, *operands: Any) -> Any:
    """Note if the order of a result is unknown. It may be one of the operands, or a view of one."""
    if type(result) is not ArrayProxy or result._tensor._array.ndim < 2:
        return result
    if result._tensor._array.flags.c_contiguous and all(map(_gives_c_order, operands)):
        return result
    is_view = any(type(x) is ArrayProxy and x._root() is result._root() for x in operands)
    return result if is_view else result.with_unknown_order()


def check_plain(user: str, array: Any) -> None:
    """A subclass such as np.matrix has meanings of its own, which a proxy would lose."""
    if array.__class__ not in PLAIN_ARRAYS:
        raise TypeError(f"{user}: pass a plain array, not a {type(array).__name__}: np.asarray(x)")


# Helpers for the tables of functions


def asarray(x: Any) -> Any:
    """`np.asarray`, but it gives an ArrayProxy if `x` is or holds a proxy or a tensor."""
    if type(x) is ArrayProxy or type(x) is np.ndarray:
        return x
    if type(x) is ScalarProxy:
        return ArrayProxy(x.operand())
    if isinstance(x, Tensor):
        return ArrayProxy(x, is_shared=True)
    if isinstance(x, list | tuple) and any(isinstance(y, Proxy | Tensor) for y in trees.leaves(x)):
        return np.stack([asarray(item) for item in x])
    if type(array := np.asanyarray(x)) not in PLAIN_ARRAYS:
        raise Unsupported
    return np.asarray(array)


def supported_dtype(dtype: Any) -> DType:
    """The dtype, if a tensor can hold it."""
    dtype = np.dtype(dtype)
    try:
        return as_dtype(dtype)
    except TypeError:
        raise Unsupported from None


def tensors(*operands: Any, dtype: Any = None) -> list[Tensor]:
    """The operands as tensors on the proxies' device, each in its own dtype or all in this one."""
    arrays = [x if type(x) in PROXIES else asarray(x) for x in operands]
    if (device := next((x.device for x in arrays if type(x) in PROXIES), None)) is None:
        raise Unsupported
    if dtype is not None:
        dtype = supported_dtype(dtype)
    found = [
        x.operand() if type(x) in PROXIES else copy_of(x, device, dtype or supported_dtype(x.dtype))
        for x in arrays
    ]
    return found if dtype is None else [x if x.dtype == dtype else x.to(dtype) for x in found]


def promoted(*operands: Any) -> list[Tensor]:
    """The operands as tensors, in the dtype that numpy gives to arrays of theirs."""
    arrays = [x if type(x) in PROXIES else asarray(x) for x in operands]
    dtypes = {x.dtype for x in arrays}
    return tensors(*arrays, dtype=np.result_type(*dtypes) if len(dtypes) > 1 else None)


def lifted(x: Any, like: Any) -> Any:
    """`x` as an ArrayProxy, on the device of `like`."""
    x = asarray(x)
    if type(x) is ArrayProxy:
        return x
    return ordered_as(ArrayProxy(copy_of(x, like.device, supported_dtype(x.dtype))), x)


def concrete(tree: Any) -> Any:
    """The values of settings, such as counts, that decide a shape. `jit` cannot replay this."""
    return trees.map_leaves(
        lambda x: np.asarray(x) if isinstance(x, Tensor) else x, unwrapped(tree)
    )


def one_element(x: Any) -> Any:
    """A dummy of the same dtype, from which numpy works out dtypes, and raises its errors."""
    return x if x is None or type(x) in NUMBERS else np.ones(1, x.dtype)


def dummy_like(x: Any) -> Any:
    """A dummy of the same shape and dtype, which takes no memory."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if type(x) in PROXIES else x
