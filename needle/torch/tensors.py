"""Tensor, with PyTorch's methods. Whatever an op computes from one is one too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

import needle as ndl
from needle.autograd import backward, creation, grad_state, inplace
from needle.autograd.interop import array_for, has_gradient_to_lose, values_for
from needle.autograd.mirrors import mirrored
from needle.autograd.tensor import wrap
from needle.backend.devices import device as default_device
from needle.backend.shapes import Sizes, as_shape
from needle.ops import indexing
from needle.ops.inplace import assign, relu_
from needle.torch import devices, functions, layouts
from needle.torch.absent import lacks, meaningful, unusable
from needle.torch.functions import Function, in_place
from needle.utils import trees

_BASIC_KEYS = {int, slice, type(None), type(...)}


class Size(tuple[int, ...]):
    """A shape. `Tensor(x.shape[1:])` tells it from a tuple of values by this class."""

    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return Size(item) if type(key) is slice else item

    def __add__(self, other: Any) -> Size:
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: Any) -> Size:
        return Size(tuple.__add__(other, self))

    def numel(self) -> int:
        return int(np.prod(self))

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


class Tensor(ndl.Tensor):
    """`Tensor(2, 3)` has that shape, and `Tensor([2, 3])` those values. Both are float32."""

    is_cuda = is_mps = is_xpu = is_sparse = False
    is_cpu = True

    def __init__(self, *args: Any, device: Any = None) -> None:
        devices.usable(device)
        given = args[0] if len(args) == 1 and isinstance(args[0], Tensor) else None
        if given is not None and given.requires_grad:
            raise TypeError("Tensor(x) of a tensor that requires a gradient: use x, or x.detach()")
        self._adopt(FloatTensor(*args) if given is None else given.detach())
        self.requires_grad = False

    def _adopt(self, fresh: ndl.Tensor) -> None:
        super()._adopt(fresh)
        if fresh._layout:
            self._layout = fresh._layout

    def _finalize(self, op: ndl.TensorOp, inputs: Sequence[ndl.Tensor]) -> None:
        for x in inputs:
            if x._layout:
                return x._layout.pass_on(op, inputs, self)

    def __getitem__(self, key: Any) -> Any:
        if type(key) in _BASIC_KEYS or (
            type(key) is tuple and _BASIC_KEYS.issuperset(map(type, key))
        ):
            return indexing.index(self, key)
        x, key = _numpy_index(self, key)
        picked = indexing.take(x, chosen := indexing.select(x, key))
        if not chosen.indices:
            return picked
        if not picked._array.flags.c_contiguous:  # so that a reshape can be a view
            picked = picked.clone()
        return layouts.indexed(x, chosen, picked) if x._layout else picked

    def __setitem__(self, key: Any, value: Any) -> None:
        assign(*_numpy_index(self, key), value, last_only=False)

    def __index__(self) -> int:
        return super().__index__() if self.numel() != 1 else ndl.Tensor.__index__(self.reshape(()))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else str(self)

    def __copy__(self) -> Any:
        alias = self.detach().requires_grad_(self.requires_grad)
        alias.__class__ = type(self)
        return alias

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """Views of one memory become views of one copy, but a Parameter gets its own."""
        result = super().__deepcopy__(memo)
        if result.op is None and result.numel() and not isinstance(self, ndl.nn.Parameter):
            result._array = _in_copied_memory(self, result, memo)
        return result

    def numpy(self, *, force: bool = False) -> Any:
        """The same memory, as an array."""
        if has_gradient_to_lose(self) and not force:
            raise RuntimeError("numpy: this tensor requires a gradient; use x.detach().numpy()")
        return self._shared("numpy()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        values = super().__array__(dtype, copy)
        return values if values.flags.writeable else self._shared("np.asarray()")

    def _shared(self, call: str) -> Any:
        """The values, read-only if numpy's writes would not reach every view of them."""
        if self.device.on_host and id(self.device.owner(self._array)) not in mirrored:
            return array_for(call, self).view()
        values = values_for(call, self)
        values.setflags(write=False)
        return values

    def __repr__(self) -> str:
        values = values_for("print() or repr()", self)
        parts = [np.array2string(values, precision=4, separator=", ", prefix="tensor(")]
        if self.dtype not in (ndl.float32, ndl.int64, ndl.bool):
            parts.append(f"dtype=torch.{self.dtype}")
        if self.requires_grad:
            parts.append(f"grad_fn=<{type(self.op).__name__}>" if self.op else "requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def backward(
        self, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        if create_graph:
            raise NotImplementedError(lacks("backward(create_graph=True)") + "; use autograd.grad")
        if gradient is None and self.numel() != 1:
            raise RuntimeError(f"backward: the shape {self.shape} is no scalar; pass its gradient")
        backward.backward(self, gradient, bool(retain_graph), in_place=True)

    @property
    def grad(self) -> Any:
        grad = adopt(grad_state.latest_grad(self))
        return grad if grad is None else layouts.in_order_of(self, grad)

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None and value.shape != self.shape:
            raise ValueError(f"grad: a tensor of shape {self.shape} was given {value.shape}")
        grad_state.store(self, None if value is None else value.to(self.device, self.dtype))

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        inplace.check_current("data", [self])
        if inplace.place(value) != inplace.place(self):  # as it is after `x.data -= y`
            creation.replace_values(self, value.detach())
        if value._layout != self._layout:
            self._layout = value._layout

    shape = property(lambda self: Size(self._array.shape))
    grad_fn = property(lambda self: self.op)
    is_leaf = property(lambda self: self.op is None)
    T = property(lambda self: self.permute(*range(self.ndim)[::-1]))
    mT = property(lambda self: self.transpose(-2, -1))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self._array.shape[dim]

    def to(self, *targets: Any, copy: bool = False, **options: Any) -> Any:
        if len(targets) == 1 and targets[0] is self.device and not (copy or options):
            return self
        moved = ndl.Tensor.to(self, **destination(targets, options))
        return moved.clone() if copy and moved is self else moved

    def type(self, dtype: Any = None) -> Any:
        if dtype is None:
            return next(f"torch.{x.__name__}" for x in TENSOR_TYPES if isinstance(self, x))
        kind = FloatTensor if dtype is Tensor else dtype
        return self.to(kind.dtype if isinstance(kind, TensorType) else kind)

    def is_contiguous(self) -> bool:
        layout = self._layout
        return layouts.is_contiguous(layout) if layout else bool(self._array.flags.c_contiguous)

    def contiguous(self) -> Any:
        return self if self.is_contiguous() else layouts.set_layout(self.clone())

    def view(self, *sizes: Sizes, size: Sizes | None = None) -> Any:
        return layouts.as_view(ndl.reshape(self, as_shape(*sizes) if size is None else size), self)

    def flip(self, *dims: Sizes, **options: Any) -> Any:
        return ndl.flip(self, as_shape(*dims) if dims else None, **options)

    def add_(self, other: Any, *, alpha: Any = 1) -> Any:
        return self.__iadd__(other if alpha == 1 else other * alpha)

    def sub_(self, other: Any, *, alpha: Any = 1) -> Any:
        return self.__isub__(other if alpha == 1 else other * alpha)

    def copy_(self, src: Any, non_blocking: bool = False) -> Any:
        return assign(self, ..., src)

    def new_tensor(self, data: Any, *, dtype: Any = None, **options: Any) -> Any:
        return tensor(data, dtype=dtype or self.dtype, **options)

    def new_full(self, size: Sizes, fill_value: Any, *, dtype: Any = None, **options: Any) -> Any:
        return self.new_tensor(np.full(as_shape(size), fill_value), dtype=dtype, **options)

    def new_zeros(self, *size: Sizes, **options: Any) -> Any:
        return self.new_full(as_shape(*size), 0, **options)

    def new_ones(self, *size: Sizes, **options: Any) -> Any:
        return self.new_full(as_shape(*size), 1, **options)

    new_empty, nelement, ndimension = new_zeros, ndl.Tensor.numel, ndl.Tensor.dim
    repeat = layouts.gives_contiguous(ndl.Tensor.repeat)
    expand, relu_ = functions.expand, relu_
    expand_as: Function = lambda self, other: self.expand(other.shape)
    view_as: Function = lambda self, other: self.view(other.shape)
    reshape_as: Function = lambda self, other: self.reshape(other.shape)
    type_as: Function = lambda self, other: self.to(other.dtype)
    is_floating_point: Function = lambda self: self.dtype.kind == "f"
    element_size: Function = lambda self: self.dtype.itemsize
    cuda: Function = lambda self, *args, **kwargs: self.to("cuda")
    byte: Function = lambda self: self.to(np.uint8)
    int: Function = lambda self: self.to(np.int32)
    bool: Function = lambda self: self.to(np.bool_)


Tensor.result_class = Tensor


def adopt(x: Any) -> Any:
    """Give PyTorch's methods to a tensor that needle has just made from none of ours."""
    if type(x) is ndl.Tensor:
        x.__class__ = Tensor
    return x


def _in_copied_memory(x: Tensor, copy: ndl.Tensor, memo: dict[Any, Any]) -> Any:
    """The array of `x`, within the one copy that a `deepcopy` makes of all its memory."""
    array, storage = x._array, x.device.storage
    owner = x.device.owner(array)
    reaches = [(n - 1) * stride for n, stride in zip(owner.shape, owner.strides, strict=True)]
    start, step = sum(min(reach, 0) for reach in reaches), array.dtype.itemsize
    if (key := ("memory", id(owner))) not in memo:
        memory = storage.view(owner, (sum(map(abs, reaches)) // step + 1,), (step,), start)
        is_whole = array.flags.c_contiguous and array.size == memory.size
        memo[key] = owner, copy if is_whole else creation.copy_of(wrap(memory, x.device))
        if is_whole:
            return copy._array
    offset = storage.address(array) - storage.address(owner) - start
    return storage.view(memo[key][1]._array, array.shape, array.strides, offset)


def zero_grads(params: Iterable[ndl.Tensor], set_to_none: bool) -> None:
    for p in params:
        old = None if set_to_none else grad_state.pending_grad(p)
        creation.zero_grad(p, set_to_none or old is not None)
        if old is not None:  # PyTorch zeroes it in place
            grad_state.store(p, ndl.no_grad().call(old.zero_))


def destination(targets: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Read the arguments of `to`: a device, a dtype, or a tensor that has both."""
    options = meaningful(options) if options else {}
    for target in targets:
        if isinstance(target, ndl.Tensor):
            options |= {"device": target.device, "dtype": target.dtype}
        elif target is not None:
            options["dtype" if isinstance(target, np.dtype | type) else "device"] = target
    return options | {"device": devices.usable(options.get("device"))}


def tensor(
    data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Copy `data`, without its graph. In a list, a tensor of one element counts as a number."""
    if isinstance(data, list | tuple):
        if any(issubclass(kind, ndl.Tensor) for kind in _kinds_in(data)):
            data = trees.map_leaves(_as_number, data)
        if dtype is None and _kinds_in(data) & {np.float64, np.ndarray}:
            data = np.asarray(data)  # which keeps their precision
    made = adopt(ndl.tensor(data, dtype, devices.usable(device), requires_grad))
    if isinstance(data, np.ndarray) and not data.flags.c_contiguous:
        layouts.in_order_of(layouts.strided(wrap(data, made.device)), made)
    return made


def _kinds_in(items: Any) -> set[type]:
    """The types of the innermost items."""
    while (kinds := set(map(type, items))) and kinds <= {list, tuple}:
        items = list(chain.from_iterable(items))
    return kinds


def _as_number(x: Any) -> Any:
    return x.dtype.type(x.item()) if isinstance(x, ndl.Tensor) else x


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    """Share the memory of a tensor or an array, if it has this dtype."""
    if isinstance(data, np.ndarray):
        data = layouts.strided(ndl.from_numpy(data, default_device()))
    if isinstance(data, ndl.Tensor):
        return adopt(data).to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


class TensorType(type):
    """`LongTensor` and its kin: each makes tensors of one dtype, and tells them by isinstance."""

    dtype: np.dtype[Any]

    def __call__(cls, *args: Any) -> Tensor:
        if len(args) == 1 and not isinstance(args[0], Size | int | np.integer):
            return as_tensor(args[0], cls.dtype)
        return adopt(ndl.zeros(*args or [0], dtype=cls.dtype))

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype == cls.dtype


TENSOR_TYPES = FloatTensor, DoubleTensor, LongTensor, IntTensor, ByteTensor, BoolTensor = [
    TensorType(f"{name}Tensor", (), {"dtype": np.dtype(dtype)})
    for name, dtype in dict(
        Float="f4", Double="f8", Long="i8", Int="i4", Byte="u1", Bool="?"
    ).items()
]


def _without_widening(name: str) -> Function:
    operator = getattr(ndl.Tensor, f"__{name}__")
    narrow = functions.narrowed_if_floats if name == "truediv" else functions.narrowed

    def method(a: Tensor, b: Any) -> Any:
        if isinstance(b, Tensor):
            if a._array.dtype is not b._array.dtype:
                a, b = narrow(a, b)
        elif type(b) is not float and a._array.dtype.kind != "f":
            a, b = narrow(a, b)
        return operator(a, b)

    return method


def _reshaping_in_place(name: str) -> Function:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.op is not None:
            raise NotImplementedError(lacks(f"{name}_ within a graph") + f"; assign x.{name}(...)")
        self.data = getattr(self, name)(*args, **kwargs)
        return self

    return method


def _add_methods(names: str, spelling: str, make: Callable[[str], Any]) -> None:
    for name in names.split():
        setattr(Tensor, spelling.format(name), make(name))


_add_methods(" ".join(functions.__all__), "{}", lambda name: getattr(functions, name))
_add_methods(
    "add sub mul truediv floordiv mod pow eq ne lt le gt ge "
    "radd rsub rmul rfloordiv rmod rpow ifloordiv imod",
    "__{}__",
    _without_widening,
)
_add_methods("and or", "__i{}__", lambda name: in_place(getattr(Tensor, f"__{name}__")))
_add_methods(
    "abs addcdiv addcmul ceil clamp clamp_max clamp_min clip cos exp floor lerp log neg pow "
    "reciprocal round sigmoid sign sin sqrt square tanh tril triu",
    "{}_",
    lambda name: in_place(getattr(Tensor, name)),
)
_add_methods("squeeze t transpose unsqueeze", "{}_", _reshaping_in_place)
_add_methods("bfloat16 half to_sparse", "{}", lambda name: unusable(f"Tensor.{name}"))


_LISTS = ndl.Tensor, np.ndarray, list, tuple, range
_ALL = slice(None)


def _part(part: Any) -> Any:
    """uint8 is a mask, and an integer tensor with no axes is an int, which gives a view."""
    if not isinstance(part, ndl.Tensor | np.ndarray):
        return np.asarray(part) if isinstance(part, _LISTS) and len(part) else part
    if part.dtype == np.uint8:
        return part != 0
    return int(part) if part.ndim == 0 and part.dtype.kind in "iu" else part


def _is_int(part: Any) -> bool:
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _axes_taken(part: Any) -> int:
    return part.ndim if getattr(part, "dtype", None) == np.bool_ else 1


def _numpy_index(x: ndl.Tensor, key: Any) -> tuple[ndl.Tensor, Any]:
    """A view of `x` and a key, which by numpy's rules pick what `x[key]` does by PyTorch's."""
    if isinstance(key, list) and len(key) < 32:  # PyTorch reads some short lists as tuples
        is_tuple = any(p is None or p is ... or isinstance(p, (*_LISTS, slice)) for p in key)
        key = tuple(key) if is_tuple else key
    parts = [_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    listed = [i for i, part in enumerate(parts) if isinstance(part, _LISTS)]
    picked = [i for i, part in enumerate(parts) if i in listed or _is_int(part)]
    if not listed or picked[-1] - picked[0] < len(picked):
        return x, tuple(parts)

    # numpy counts an int as a list, and so puts the last axis of x[0, :, index] first. PyTorch
    # applies the ints before it looks at the lists.
    first: list[Any] = []
    for i, part in enumerate(parts):
        first += [_ALL] * _axes_taken(part) if i in listed else [part]
    then = [
        part if i in listed or part is ... else _ALL
        for i, part in enumerate(parts)
        if not _is_int(part)
    ]
    return x[tuple(first)], tuple(then)
