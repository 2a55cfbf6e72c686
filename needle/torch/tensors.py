"""Tensor, with PyTorch's methods. An op on such a tensor returns the same class."""

# The methods replace needle's, and needle's ops are annotated with its base class.
# mypy: disable-error-code="assignment, return-value"
from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NoReturn,
    ParamSpec,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np
from numpy.typing import DTypeLike

import needle as ndl
from needle import ops
from needle.autograd import Operand, backward, creation, grad_state, inplace, primitives
from needle.autograd.interop import array_for, has_gradient_to_lose, values_for
from needle.autograd.mirrors import exported
from needle.autograd.modes import is_in_graph, mode
from needle.autograd.tensor import wrap
from needle.backend.devices import device as default_device
from needle.backend.dtypes import as_dtype
from needle.backend.shapes import Axes, Sizes, as_shape
from needle.ops import indexing
from needle.ops.inplace import assign, overwrite, update
from needle.ops.shapes import Permute, Reshape, Slice
from needle.torch import devices, dtypes, functions, layouts, printing, random
from needle.torch.absent import lacks, meaningful
from needle.torch.graph import Node
from needle.torch.keys import numpy_keys
from needle.torch.layouts import memory_format as MemoryFormat
from needle.torch.settings import defaults
from needle.torch.wrappers import in_place, renamed, retyped, with_keywords
from needle.utils import trees

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
_DTYPES = dtypes.dtype, np.dtype, type
Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]


class NewOptions(TypedDict, total=False):
    """The keywords of a function that makes a tensor."""

    dtype: DTypeLike | None
    device: Any
    requires_grad: bool


class ToOptions(TypedDict, total=False):
    """The keywords of `to`. The last is ignored."""

    dtype: DTypeLike | None
    device: Any
    memory_format: Any
    non_blocking: bool


class Size(tuple[int, ...]):
    """A shape. `Tensor(x.shape[1:])` tells it from a tuple of values by this class."""

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> Size: ...
    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return Size(item) if type(key) is slice else item

    def __add__(self, other: Any) -> Size:
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: Any) -> Size:
        return Size(tuple.__add__(other, self))

    def numel(self) -> int:
        return math.prod(self)

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


class UntypedStorage:
    """Describes all of the memory that a tensor is a view of."""

    def __init__(self, x: Tensor) -> None:
        self._owner, self.device = x.device.owner(x._array), x.device

    def nbytes(self) -> int:
        return self._owner.size * self._owner.dtype.itemsize

    def data_ptr(self) -> int:
        return self.device.storage.address(self._owner)

    size = __len__ = __sizeof__ = nbytes


def _in_place(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    return renamed(in_place(function), __name__, f"Tensor.{function.__name__}_")


def _with_axis(function: F) -> F:
    """For a function that has a `dim`, and no `axis` of its own."""
    return renamed(with_keywords(function), __name__, f"Tensor.{function.__name__}")


def _conversion(name: str, kind: DTypeLike) -> Callable[..., Tensor]:
    dtype = np.dtype(kind)

    def method(self: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
        result = primitives.to(self, None, dtype)
        return result if memory_format is None else layouts.in_format(result, memory_format)

    return renamed(method, __name__, f"Tensor.{name}")


def _operator(operator: Callable[[Any, Any], Any], divides: bool = False) -> Operator:
    """One of needle's operators, which first promotes as PyTorch does if the dtypes need it."""

    @functools.wraps(operator)
    def method(a: Tensor, b: Any) -> Any:
        dtype = a._array.dtype
        if dtype.kind != "f" or (isinstance(b, Tensor) and dtype is not b._array.dtype):
            a, b = (functions.narrowed_if_floats if divides else functions.narrowed)(a, b)
        return operator(a, b)

    return renamed(method, __name__, f"Tensor.{operator.__name__}")


class Tensor(ndl.Tensor):
    """`Tensor(2, 3)` has that shape, and `Tensor([2, 3])` those values. Both hold floats."""

    is_mps = is_xpu = is_sparse = False
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = property(lambda self: not self.is_cuda)

    def __init__(self, *args: Any, device: Any = None) -> None:
        given = args[0] if len(args) == 1 and isinstance(args[0], Tensor) else None
        if given is not None and given.requires_grad:
            raise TypeError("Tensor(x) of a tensor that requires a gradient: use x, or x.detach()")
        kind = FloatTensor if defaults.dtype is dtypes.float32 else DoubleTensor
        values = kind(*args) if given is None else given.detach()
        self._adopt(values if device is None else values.to(device))
        self.requires_grad = False

    def _adopt(self, fresh: ndl.Tensor) -> None:
        super()._adopt(fresh)
        if fresh._layout:
            self._layout = fresh._layout

    def __getitem__(self, key: Any) -> Tensor:
        if slices := indexing.basic_key(key):
            return Slice(slices)(self)
        if not self._layout and (found := indexing.as_index_vectors(self, key)):
            return indexing.gather_vectors(self, *found)
        first, key = numpy_keys(key)
        x = self if first is None else self[first]
        result = indexing.take(x, selection := indexing.select(x, key))
        if not selection.indices:
            return result
        if not result._array.flags.c_contiguous:  # so that a reshape can be a view
            result = result.clone()
        return layouts.indexed(x, selection, result) if x._layout else result

    def __setitem__(self, key: Any, value: Any) -> None:
        first, key = (None, key) if indexing.basic_key(key) else numpy_keys(key)
        key = key[0] if type(key) is tuple and len(key) == 1 else key
        if first is None:
            assign(self, key, value, last_only=False)
        elif is_in_graph(self, value):
            # The graph does not follow a write through a view back to its base.
            assign(self, first, assign(self[first].clone(), key, value, last_only=False))
        else:
            assign(self[first], key, value)

    def __index__(self) -> builtins.int:
        return super().__index__() if self.numel() != 1 else ndl.Tensor.__index__(self.reshape(()))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else str(self)

    def __copy__(self) -> Any:
        return alias_as(type(self), self).requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """Tensors that share memory share one copy of it, but a Parameter gets its own copy."""
        result = super().__deepcopy__(memo)
        if result.op is None and result.numel() and not isinstance(self, ndl.nn.Parameter):
            result._array = _in_copied_memory(self, result, memo)
        return result

    def numpy(self, *, force: builtins.bool = False) -> Any:
        """The same memory, as an array."""
        if has_gradient_to_lose(self) and not force:
            raise RuntimeError("numpy: this tensor requires a gradient; use x.detach().numpy()")
        return self._shared("numpy()")

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Any:
        values = super().__array__(dtype, copy)
        return values if values.flags.writeable else self._shared("np.asarray()")

    def _shared(self, call: str) -> Any:
        """The values, read-only if numpy's writes would not reach every view of them."""
        if self.device.on_host:
            return exported(array_for(call, self), self.device, self._layout is not None)
        values = values_for(call, self)
        values.setflags(write=False)
        return values

    def __repr__(self) -> str:
        return printing.text_of(self)

    def backward(
        self,
        gradient: Any = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
    ) -> None:
        if create_graph:
            raise NotImplementedError(lacks("backward(create_graph=True)") + "; use autograd.grad")
        if gradient is None and self.numel() != 1:
            raise RuntimeError(
                f"backward: the shape {self.shape} is not a scalar; pass its gradient"
            )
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
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        inplace.check_current("data", [self])
        if inplace.place(value) != inplace.place(self):  # as it is after `x.data -= y`
            creation.replace_values(self, value.detach())
        if value._layout != self._layout:
            self._layout = value._layout

    @property
    def shape(self) -> Size:
        return Size(self._array.shape)

    @property
    def dtype(self) -> Any:
        return dtypes.BY_NUMPYS[self._array.dtype]

    @property
    def grad_fn(self) -> Node | None:
        return None if self.op is None else Node(self)

    @property
    def is_leaf(self) -> builtins.bool:
        return self.op is None

    @property
    def T(self) -> Tensor:
        return layouts.strided(Permute(tuple(range(self._array.ndim))[::-1])(self))

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Size | builtins.int:
        return self.shape if dim is None else self._array.shape[dim]

    def to(
        self, *targets: Any, copy: builtins.bool = False, **options: Unpack[ToOptions]
    ) -> Tensor:
        if len(targets) == 1 and not (copy or options):  # the usual calls, in fewer steps
            if targets[0] is self.device:
                return self
            if type(targets[0]) is dtypes.dtype:
                return primitives.to(self, None, as_dtype(targets[0].dtype))
            if isinstance(targets[0], (np.dtype, type)):
                return primitives.to(self, None, as_dtype(targets[0]))
        moved = ndl.Tensor.to(self, **destination(targets, options))
        moved = layouts.in_format(moved, options.get("memory_format"))
        if len(targets) > 2:  # `copy` may follow `non_blocking`
            copy = copy or [x for x in targets if type(x) is bool][1:] == [True]
        return moved.clone() if copy and moved is self else moved

    def type(self, dtype: Any = None) -> Any:
        if dtype is None:
            module = "torch.cuda" if self.is_cuda else "torch"
            return next(f"{module}.{x.__name__}" for x in TENSOR_TYPES if isinstance(self, x))
        kind = FloatTensor if dtype is Tensor else dtype
        return self.to(kind.dtype if isinstance(kind, TensorType) else kind)

    def is_contiguous(self, *, memory_format: MemoryFormat | None = None) -> builtins.bool:
        if memory_format is layouts.channels_last:
            return layouts.has_channels_last(self)
        layout = self._layout
        return layouts.is_contiguous(layout) if layout else bool(self._array.flags.c_contiguous)

    def contiguous(self, *, memory_format: MemoryFormat | None = None) -> Tensor:
        if memory_format is layouts.channels_last:
            return layouts.in_format(self, memory_format)
        return self if self.is_contiguous() else layouts.set_layout(self.clone())

    def clone(self, *, memory_format: MemoryFormat | None = None) -> Tensor:
        copy = primitives.clone(self)
        return copy if memory_format is None else layouts.in_format(copy, memory_format)

    def stride(self, dim: builtins.int | None = None) -> Any:
        """The strides that it has in PyTorch, in elements."""
        strides = layouts.strides_of(self)
        return strides if dim is None else strides[dim]

    def untyped_storage(self) -> UntypedStorage:
        return UntypedStorage(self)

    def view(self, *sizes: Sizes, size: Sizes | None = None) -> Tensor:
        result = Reshape(as_shape(*sizes) if size is None else as_shape(size))(self)
        return result if self._array.flags.c_contiguous else layouts.as_view(result, self)

    def flip(self, *axes: Sizes, dims: Axes = None, axis: Axes = None) -> Tensor:
        return ndl.flip(self, as_shape(*axes) if axes else None, dims=dims, axis=axis)

    def new_tensor(
        self,
        data: Any,
        *,
        dtype: DTypeLike | None = None,
        device: Any = None,
        requires_grad: builtins.bool = False,
    ) -> Tensor:
        device = self.device if device is None else device
        return tensor(data, dtype=dtype or self.dtype, device=device, requires_grad=requires_grad)

    def new_full(self, size: Sizes, fill_value: Any, **options: Unpack[NewOptions]) -> Tensor:
        dtype, device = options.get("dtype") or self.dtype, options.get("device")
        device = self.device if device is None else devices.usable(device)
        full = ndl.full(size, fill_value, dtype=dtype, device=device)
        return adopt(full).requires_grad_(options.get("requires_grad", False))

    def new_zeros(self, *size: Sizes, **options: Unpack[NewOptions]) -> Tensor:
        return self.new_full(as_shape(*size), 0, **options)

    def new_ones(self, *size: Sizes, **options: Unpack[NewOptions]) -> Tensor:
        return self.new_full(as_shape(*size), 1, **options)

    new_empty = new_zeros

    def repeat(self, *sizes: Sizes) -> Tensor:
        return layouts.set_layout(ops.repeat(self, *sizes))

    def expand_as(self, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def view_as(self, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def is_floating_point(self) -> builtins.bool:
        return self._array.dtype.kind == "f"

    def element_size(self) -> builtins.int:
        return self.dtype.itemsize

    nelement = ndl.Tensor.numel
    ndimension = ndl.Tensor.dim

    # Conversions

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other)

    def cuda(self, device: Any = None, non_blocking: builtins.bool = False) -> Tensor:
        return self.to("cuda" if device is None else device)

    bool = _conversion("bool", np.bool_)
    byte = _conversion("byte", np.uint8)
    int = _conversion("int", np.int32)

    def half(self) -> NoReturn:
        raise NotImplementedError(lacks("Tensor.half"))

    def bfloat16(self) -> NoReturn:
        raise NotImplementedError(lacks("Tensor.bfloat16"))

    def to_sparse(self) -> NoReturn:
        raise NotImplementedError(lacks("Tensor.to_sparse"))

    # In-place ops

    def add_(self, other: Any, *, alpha: Any = 1) -> Tensor:
        if alpha == 1:
            return update(ops.add, self, other)
        return overwrite(functions.AddMultiple(ops.add), self, other, alpha)

    def sub_(self, other: Any, *, alpha: Any = 1) -> Tensor:
        if alpha == 1:
            return update(ops.subtract, self, other)
        return overwrite(functions.AddMultiple(ops.subtract), self, other, alpha)

    def div_(self, other: Any, *, rounding_mode: str | None = None) -> Tensor:
        if rounding_mode is None:
            return update(ops.divide, self, other)
        return in_place(functions.div)(self, other, rounding_mode=rounding_mode)

    def copy_(self, src: Operand, non_blocking: builtins.bool = False) -> Tensor:
        return assign(self, ..., src)

    def addcmul_(self, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
        return overwrite(functions.AddScaled(ops.multiply), self, tensor1, tensor2, value)

    def addcdiv_(self, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
        return overwrite(functions.AddScaled(ops.divide), self, tensor1, tensor2, value)

    def lerp_(self, end: Tensor, weight: Any) -> Tensor:
        return overwrite(functions.Lerp(), self, end, weight)

    def clamp_(self, min: Any = None, max: Any = None) -> Tensor:
        op, limits = ops.binary.clipping(min, max)
        return overwrite(op, self, *limits)

    def clamp_min_(self, min: Operand) -> Tensor:
        return self.clamp_(min=min)

    def clamp_max_(self, max: Operand) -> Tensor:
        return self.clamp_(max=max)

    def __iand__(self, other: Operand) -> Tensor:
        return self.copy_(self & other)

    def __ior__(self, other: Operand) -> Tensor:
        return self.copy_(self | other)

    uniform_, normal_ = random.uniform_, random.normal_
    bernoulli_, random_ = random.bernoulli_, random.random_

    def detach_(self) -> Tensor:
        """Make this a leaf. The nodes that were computed from it keep their path through it."""
        if self.op is not None:
            for listener in mode.listeners:
                listener.touching(self, "op")
            previous = inplace.as_previous(self, self.detach())
            self._adopt(self.detach())
            self._previous, self._detached_at = previous, self.sequence_number
            inplace.last_rebase.bump()
        return self.requires_grad_(False)

    def squeeze_(self, dim: Axes = None) -> Tensor:
        return self._become_view("squeeze", self.squeeze(dim))

    def unsqueeze_(self, dim: builtins.int) -> Tensor:
        return self._become_view("unsqueeze", self.unsqueeze(dim))

    def t_(self) -> Tensor:
        return self._become_view("t", self.t())

    def transpose_(self, dim0: builtins.int, dim1: builtins.int) -> Tensor:
        return self._become_view("transpose", self.transpose(dim0, dim1))

    def _become_view(self, name: str, view: Tensor) -> Tensor:
        if self.op is not None:
            raise NotImplementedError(lacks(f"{name}_ within a graph") + f"; assign x.{name}(...)")
        self.data = view
        return self

    abs_ = _in_place(functions.abs)
    ceil_ = _in_place(functions.ceil)
    cos_ = _in_place(functions.cos)
    exp_ = _in_place(functions.exp)
    floor_ = _in_place(functions.floor)
    fmod_ = _in_place(functions.fmod)
    log_ = _in_place(functions.log)
    neg_ = _in_place(functions.neg)
    pow_ = _in_place(functions.pow)
    reciprocal_ = _in_place(functions.reciprocal)
    round_ = _in_place(functions.round)
    sigmoid_ = _in_place(functions.sigmoid)
    sign_ = _in_place(functions.sign)
    sin_ = _in_place(functions.sin)
    sqrt_ = _in_place(functions.sqrt)
    square_ = _in_place(functions.square)
    tanh_ = _in_place(functions.tanh)
    tril_ = _in_place(functions.tril)
    triu_ = _in_place(functions.triu)
    index_add_ = _with_axis(functions.index_add_)
    index_fill_ = _with_axis(functions.index_fill_)
    clip_ = clamp_
    relu_ = retyped(ops.inplace.relu_)

    # Operators that follow PyTorch's type promotion

    __add__: ClassVar[Operator] = _operator(ndl.Tensor.__add__)
    __sub__: ClassVar[Operator] = _operator(ndl.Tensor.__sub__)
    __mul__: ClassVar[Operator] = _operator(ndl.Tensor.__mul__)
    __truediv__: ClassVar[Operator] = _operator(ndl.Tensor.__truediv__, divides=True)
    __floordiv__: ClassVar[Operator] = _operator(ndl.Tensor.__floordiv__)
    __mod__: ClassVar[Operator] = _operator(ndl.Tensor.__mod__)
    __pow__: ClassVar[Operator] = _operator(ndl.Tensor.__pow__)
    __eq__: ClassVar[Operator] = _operator(ndl.Tensor.__eq__)
    __ne__: ClassVar[Operator] = _operator(ndl.Tensor.__ne__)
    __lt__: ClassVar[Operator] = _operator(ndl.Tensor.__lt__)
    __le__: ClassVar[Operator] = _operator(ndl.Tensor.__le__)
    __gt__: ClassVar[Operator] = _operator(ndl.Tensor.__gt__)
    __ge__: ClassVar[Operator] = _operator(ndl.Tensor.__ge__)
    __radd__: ClassVar[Operator] = _operator(ndl.Tensor.__radd__)
    __rsub__: ClassVar[Operator] = _operator(ndl.Tensor.__rsub__)
    __rmul__: ClassVar[Operator] = _operator(ndl.Tensor.__rmul__)
    __rtruediv__: ClassVar[Operator] = _operator(ndl.Tensor.__rtruediv__, divides=True)
    __rfloordiv__: ClassVar[Operator] = _operator(ndl.Tensor.__rfloordiv__)
    __rmod__: ClassVar[Operator] = _operator(ndl.Tensor.__rmod__)
    __rpow__: ClassVar[Operator] = _operator(ndl.Tensor.__rpow__)
    __ifloordiv__: ClassVar[Operator] = _operator(ndl.Tensor.__ifloordiv__)
    __imod__: ClassVar[Operator] = _operator(ndl.Tensor.__imod__)
    __hash__ = object.__hash__  # defining __eq__ would remove it

    # The functions of `torch`: x.exp() is exp(x)

    abs = functions.abs
    acos = functions.acos
    acosh = functions.acosh
    add = functions.add
    addcdiv = functions.addcdiv
    addcmul = functions.addcmul
    addmm = functions.addmm
    all = functions.all
    amax = _with_axis(functions.amax)
    amin = _with_axis(functions.amin)
    any = functions.any
    argmax = functions.argmax
    argmin = functions.argmin
    argsort = _with_axis(functions.argsort)
    asin = functions.asin
    asinh = functions.asinh
    atan = functions.atan
    atan2 = functions.atan2
    atanh = functions.atanh
    bernoulli = functions.bernoulli
    bincount = functions.bincount
    bmm = functions.bmm
    ceil = functions.ceil
    chunk = _with_axis(functions.chunk)
    clamp = functions.clamp
    clamp_max = functions.clamp_max
    clamp_min = functions.clamp_min
    clip = functions.clip
    cos = functions.cos
    cosh = functions.cosh
    cov = functions.cov
    cumprod = _with_axis(functions.cumprod)
    cumsum = functions.cumsum
    det = functions.det
    diag = functions.diag
    div = functions.div
    dot = functions.dot
    eq = functions.eq
    erf = functions.erf
    exp = functions.exp
    expand = functions.expand
    expm1 = functions.expm1
    flatten = functions.flatten
    floor = functions.floor
    floor_divide = functions.floor_divide
    fmod = functions.fmod
    gather = _with_axis(functions.gather)
    ge = functions.ge
    gt = functions.gt
    histc = functions.histc
    histogram = functions.histogram
    index_add = _with_axis(functions.index_add)
    index_fill = _with_axis(functions.index_fill)
    index_select = _with_axis(functions.index_select)
    inverse = functions.inverse
    isclose = functions.isclose
    isfinite = functions.isfinite
    isinf = functions.isinf
    isnan = functions.isnan
    le = functions.le
    lerp = functions.lerp
    lgamma = functions.lgamma
    log = functions.log
    log10 = functions.log10
    log1p = functions.log1p
    log2 = functions.log2
    log_softmax = functions.log_softmax
    logaddexp = functions.logaddexp
    logical_and = functions.logical_and
    logical_not = functions.logical_not
    logical_or = functions.logical_or
    logsumexp = functions.logsumexp
    lt = functions.lt
    masked_fill = functions.masked_fill
    masked_select = functions.masked_select
    matmul = functions.matmul
    max = functions.max
    maximum = functions.maximum
    mean = functions.mean
    min = functions.min
    minimum = functions.minimum
    mm = functions.mm
    movedim = functions.movedim
    mul = functions.mul
    multinomial = functions.multinomial
    mv = functions.mv
    narrow = _with_axis(functions.narrow)
    ne = functions.ne
    neg = functions.neg
    nonzero = functions.nonzero
    norm = functions.norm
    outer = functions.outer
    pow = functions.pow
    prod = functions.prod
    reciprocal = functions.reciprocal
    relu = functions.relu
    remainder = functions.remainder
    repeat_interleave = _with_axis(functions.repeat_interleave)
    roll = functions.roll
    round = functions.round
    rsqrt = functions.rsqrt
    scatter = _with_axis(functions.scatter)
    scatter_add = _with_axis(functions.scatter_add)
    sigmoid = functions.sigmoid
    sign = functions.sign
    sin = functions.sin
    sinh = functions.sinh
    softmax = functions.softmax
    sort = _with_axis(functions.sort)
    split = functions.split
    sqrt = functions.sqrt
    square = functions.square
    squeeze = functions.squeeze
    std = functions.std
    sub = functions.sub
    sum = functions.sum
    t = functions.t
    tan = functions.tan
    tanh = functions.tanh
    topk = _with_axis(functions.topk)
    transpose = functions.transpose
    swapaxes = functions.swapaxes
    nan_to_num = functions.nan_to_num
    trace = functions.trace
    tril = functions.tril
    triu = functions.triu
    true_divide = functions.true_divide
    unbind = _with_axis(functions.unbind)
    unflatten = _with_axis(functions.unflatten)
    unfold = functions.unfold
    unique = functions.unique
    unsqueeze = functions.unsqueeze
    var = functions.var
    multiply, divide, subtract = mul, div, sub

    # needle defines these with `def`. Only a `def` tells pyright that they return this class.

    if TYPE_CHECKING:

        def __and__(self, b: Operand) -> Tensor: ...
        def __or__(self, b: Operand) -> Tensor: ...
        def __matmul__(self, b: Operand) -> Tensor: ...
        def __rmatmul__(self, b: Operand) -> Tensor: ...
        def __iadd__(self, b: Operand) -> Tensor: ...
        def __isub__(self, b: Operand) -> Tensor: ...
        def __imul__(self, b: Operand) -> Tensor: ...
        def __itruediv__(self, b: Operand) -> Tensor: ...
        def __ipow__(self, b: Operand) -> Tensor: ...
        def __abs__(self) -> Tensor: ...
        def __invert__(self) -> Tensor: ...
        def __neg__(self) -> Tensor: ...
        def __iter__(self) -> Iterator[Tensor]: ...
        def cpu(self) -> Tensor: ...
        def detach(self) -> Tensor: ...
        def double(self, *, memory_format: MemoryFormat | None = None) -> Tensor: ...
        def float(self, *, memory_format: MemoryFormat | None = None) -> Tensor: ...
        def long(self, *, memory_format: MemoryFormat | None = None) -> Tensor: ...
        def zero_(self) -> Tensor: ...
        def mul_(self, b: Operand) -> Tensor: ...
        def fill_(self, value: Operand) -> Tensor: ...
        def masked_fill_(self, mask: Operand, value: Operand) -> Tensor: ...
        def scatter_(
            self, dim: builtins.int, index: Operand, src: Any = ..., *, value: Any = ...
        ) -> Tensor: ...
        def scatter_add_(self, dim: builtins.int, index: Operand, src: Operand) -> Tensor: ...
        def broadcast_to(self, *sizes: Sizes, shape: Sizes | None = None) -> Tensor: ...
        def reshape(self, *sizes: Sizes, shape: Sizes | None = None) -> Tensor: ...
        def permute(self, *order: Sizes, dims: Axes = None) -> Tensor: ...
    else:  # the others are inherited
        reshape, permute = functions.reshape, functions.permute
        double = _conversion("double", np.float64)
        float = _conversion("float", np.float32)
        long = _conversion("long", np.int64)


Tensor.result_class = Tensor


def adopt(x: Any) -> Any:
    """Give PyTorch's methods to a tensor that needle made with no Tensor among its inputs.

    The class is changed in place. A copy would slow every factory, and lose a gradient's identity.
    """
    if type(x) is ndl.Tensor:
        x.__class__ = Tensor
    return x


def alias_as(kind: type[ndl.Tensor], x: ndl.Tensor) -> Any:
    """`x.detach()`, as an instance of `kind`."""
    alias = object.__new__(kind)
    vars(alias).update(vars(x.detach()))
    return alias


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


def destination(targets: tuple[Any, ...], given: Mapping[str, Any]) -> dict[str, Any]:
    """Read the arguments of `to`: a device, a dtype, or a tensor that has both."""
    options = meaningful(given) if given else {}
    for target in targets:
        if isinstance(target, ndl.Tensor):
            options |= {"device": target.device, "dtype": target.dtype}
        elif target is not None and type(target) is not bool:  # which is non_blocking, or copy
            options["dtype" if isinstance(target, _DTYPES) else "device"] = target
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
    if dtype is None and defaults.dtype is dtypes.float64 and not hasattr(data, "dtype"):
        data = np.asarray(data)
    device = devices.usable(device) or defaults.device
    made = adopt(ndl.tensor(data, dtype, device, requires_grad))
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


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Share the memory of a tensor or an array, if it has this dtype."""
    if isinstance(data, np.ndarray):
        data = layouts.strided(ndl.from_numpy(data, default_device()))
    if isinstance(data, ndl.Tensor):
        return adopt(data) if dtype is device is None else adopt(data).to(device, dtype)
    return tensor(data, dtype=dtype, device=device)


class TensorType(type):
    """The metaclass of `LongTensor` and the like, whose instances are the tensors of a dtype."""

    dtype: dtypes.dtype

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype == cls.dtype


class _TypedTensor(metaclass=TensorType):
    def __new__(cls, *args: Any) -> Tensor:  # type: ignore[misc]
        if len(args) == 1 and not isinstance(args[0], Size | int | np.integer):
            return as_tensor(args[0], cls.dtype)
        return adopt(ndl.zeros(*args or [0], dtype=cls.dtype))


class FloatTensor(_TypedTensor):
    dtype = dtypes.float32


class DoubleTensor(_TypedTensor):
    dtype = dtypes.float64


class LongTensor(_TypedTensor):
    dtype = dtypes.int64


class IntTensor(_TypedTensor):
    dtype = dtypes.int32


class ByteTensor(_TypedTensor):
    dtype = dtypes.uint8


class BoolTensor(_TypedTensor):
    dtype = dtypes.bool


TENSOR_TYPES = FloatTensor, DoubleTensor, LongTensor, IntTensor, ByteTensor, BoolTensor
