"""Tensor's operators and methods. Nearly all of them call an op, and so are defined after the ops.

The last lines add them to Tensor. To a type checker, `Methods` is its base class.
"""

# mypy: disable-error-code="misc"
from __future__ import annotations

import builtins
import copy
import operator
from collections.abc import Iterator
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Operand, Tensor, creation, grad_state, interop, primitives
from needle.autograd.interop import array_for, value_for, values_for
from needle.autograd.modes import mode
from needle.backend import Array, HostArray, Shape, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import float32, float64, int64
from needle.backend.shapes import Axes, Sizes, as_shape
from needle.ops import (
    binary,
    comparisons,
    indexing,
    inplace,
    linalg,
    random,
    reductions,
    shapes,
    sorting,
    unary,
)
from needle.ops.softmax import logsoftmax, logsumexp, softmax

# What an operator takes. For anything else, Python asks the other operand.
_OPERANDS = (Tensor, float, int, np.ndarray, np.generic, list, tuple)
_GRAPH_FIELDS = {
    "op", "inputs", "needs_input_grad", "retains_grad", "_grad_state", "_op_state", "_previous",
    "_detached_at", "_leftover_read", "_proxy", "_bfloat16", "_hooks", "leaf",
}  # fmt: skip


class Methods:
    # Operators

    def __add__(self: Tensor, b: Operand) -> Tensor:
        """self + b, elementwise and with broadcasting."""
        return binary.add(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __radd__(self: Tensor, b: Operand) -> Tensor:
        return binary.add(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __sub__(self: Tensor, b: Operand) -> Tensor:
        """self - b, elementwise and with broadcasting."""
        return binary.subtract(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rsub__(self: Tensor, b: Operand) -> Tensor:
        return binary.subtract(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __mul__(self: Tensor, b: Operand) -> Tensor:
        """self * b, elementwise and with broadcasting."""
        return binary.multiply(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rmul__(self: Tensor, b: Operand) -> Tensor:
        return binary.multiply(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __truediv__(self: Tensor, b: Operand) -> Tensor:
        """self / b, elementwise and with broadcasting."""
        return binary.divide(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rtruediv__(self: Tensor, b: Operand) -> Tensor:
        return binary.divide(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __floordiv__(self: Tensor, b: Operand) -> Tensor:
        return binary.floor_divide(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rfloordiv__(self: Tensor, b: Operand) -> Tensor:
        return binary.floor_divide(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __mod__(self: Tensor, b: Operand) -> Tensor:
        return binary.remainder(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rmod__(self: Tensor, b: Operand) -> Tensor:
        return binary.remainder(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __pow__(self: Tensor, b: Operand) -> Tensor:
        """self ** b, elementwise and with broadcasting."""
        return binary.power(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rpow__(self: Tensor, b: Operand) -> Tensor:
        return binary.power(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __matmul__(self: Tensor, b: Operand) -> Tensor:
        """The matrix product self @ b, by numpy's rules."""
        return linalg.matmul(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rmatmul__(self: Tensor, b: Operand) -> Tensor:
        return linalg.matmul(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __lt__(self: Tensor, b: Operand) -> Tensor:
        return comparisons.less(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __gt__(self: Tensor, b: Operand) -> Tensor:
        return comparisons.less(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __le__(self: Tensor, b: Operand) -> Tensor:
        return comparisons.less_equal(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __ge__(self: Tensor, b: Operand) -> Tensor:
        return comparisons.less_equal(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __eq__(self: Tensor, b: Operand) -> Tensor:  # type: ignore[override]
        """self == b, elementwise, as bools."""
        return comparisons.eq(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __ne__(self: Tensor, b: Operand) -> Tensor:  # type: ignore[override]
        return comparisons.not_equal(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __and__(self: Tensor, b: Operand) -> Tensor:
        return comparisons.logical_and(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __or__(self: Tensor, b: Operand) -> Tensor:
        return comparisons.logical_or(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    __rand__, __ror__ = __and__, __or__

    def __neg__(self: Tensor) -> Tensor:
        """-self"""
        return unary.negate(self)

    def __abs__(self: Tensor) -> Tensor:
        """|self|, with derivative 0 at 0."""
        return unary.abs(self)

    def __invert__(self: Tensor) -> Tensor:
        return comparisons.logical_not(self)

    def __iadd__(self: Tensor, b: Operand) -> Tensor:
        return inplace.update(binary.add, self, b)

    def __isub__(self: Tensor, b: Operand) -> Tensor:
        return inplace.update(binary.subtract, self, b)

    def __imul__(self: Tensor, b: Operand) -> Tensor:
        return inplace.update(binary.multiply, self, b)

    def __itruediv__(self: Tensor, b: Operand) -> Tensor:
        return inplace.update(binary.divide, self, b)

    def __ifloordiv__(self: Tensor, b: Operand) -> Tensor:
        divisor = binary.checked_divisor(self, b)
        return inplace.update(binary.floor_divide, self, divisor)

    def __imod__(self: Tensor, b: Operand) -> Tensor:
        divisor = binary.checked_divisor(self, b)
        return inplace.update(binary.remainder, self, divisor)

    def __ipow__(self: Tensor, b: Operand) -> Tensor:
        return inplace.update(binary.power, *binary.checked_exponent(self, b))

    def __getitem__(self: Tensor, key: Any) -> Tensor:
        return indexing.index(self, key)

    def __setitem__(self: Tensor, key: Any, value: Operand) -> None:
        inplace.assign(self, key, value)

    def __len__(self: Tensor) -> int:
        return len(self._array)

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    # The ops' own functions: x.exp() is exp(x)

    abs = unary.abs
    acos = unary.acos
    acosh = unary.acosh
    add = binary.add
    all = reductions.all
    allclose = comparisons.allclose
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    argsort = sorting.argsort
    asin = unary.asin
    asinh = unary.asinh
    atan = unary.atan
    atan2 = binary.atan2
    atanh = unary.atanh
    bernoulli = random.bernoulli
    chunk = shapes.chunk
    clamp = binary.clip
    clip = binary.clip
    cos = unary.cos
    cosh = unary.cosh
    cov = linalg.cov
    cumsum = reductions.cumsum
    diag = indexing.diag
    divide = binary.divide
    eq = comparisons.eq
    equal = comparisons.equal
    erf = unary.erf
    exp = unary.exp
    expm1 = unary.expm1
    flatten = shapes.flatten
    flip = shapes.flip
    floor = unary.floor
    floor_divide = binary.floor_divide
    gather = indexing.gather
    index_add = indexing.index_add
    isfinite = comparisons.isfinite
    isnan = comparisons.isnan
    lgamma = unary.lgamma
    log = unary.log
    log1p = unary.log1p
    log2 = unary.log2
    log10 = unary.log10
    log_softmax = logsoftmax
    logaddexp = binary.logaddexp
    logsoftmax = logsoftmax
    logsumexp = logsumexp
    masked_fill = indexing.masked_fill
    matmul = linalg.matmul
    max = reductions.max
    maximum = binary.maximum
    mean = reductions.mean
    min = reductions.min
    minimum = binary.minimum
    multinomial = random.multinomial
    multiply = binary.multiply
    negate = unary.negate
    norm = reductions.norm
    outer = linalg.outer
    pad = shapes.pad
    pow = binary.power
    power = binary.power
    prod = reductions.prod
    relu = unary.relu
    remainder = binary.remainder
    repeat = shapes.repeat
    roll = shapes.roll
    round = unary.round
    rsqrt = unary.rsqrt
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    sigmoid = unary.sigmoid
    sign = unary.sign
    sin = unary.sin
    sinh = unary.sinh
    softmax = softmax
    sort = sorting.sort
    split = shapes.split
    sqrt = unary.sqrt
    squeeze = shapes.squeeze
    std = reductions.std
    subtract = binary.subtract
    sum = reductions.summation
    summation = reductions.summation
    tan = unary.tan
    tanh = unary.tanh
    topk = sorting.topk
    transpose = shapes.transpose
    tril = indexing.tril
    triu = indexing.triu
    unbind = shapes.unbind
    unsqueeze = shapes.unsqueeze
    var = reductions.var

    # Those whose arguments differ from a function's, or that have no function

    def reshape(self: Tensor, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
        """Give the values another shape, as a view if possible. One size may be -1."""
        return shapes.reshape(self, as_shape(*sizes) if shape is None else shape)

    view = reshape

    def broadcast_to(self: Tensor, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
        """Broadcast to a shape by numpy's rules. The result is a read-only view."""
        return shapes.broadcast_to(self, as_shape(*sizes) if shape is None else shape)

    def permute(self: Tensor, *order: Sizes, axes: Axes = None) -> Tensor:
        """Reorder the axes: axis i of the result is axis `order[i]` of this tensor."""
        return shapes.permute(self, as_shape(*order) if axes is None else axes)

    @property
    def T(self: Tensor) -> Tensor:
        """The transpose: a view with all the axes in reverse order."""
        return shapes.Permute(tuple(range(self._array.ndim))[::-1])(self)

    def add_(self: Tensor, b: Operand) -> Tensor:
        """Add `b` in place, as `self += b` does, and return this tensor."""
        return inplace.update(binary.add, self, b)

    def sub_(self: Tensor, b: Operand) -> Tensor:
        """Subtract `b` in place, as `self -= b` does, and return this tensor."""
        return inplace.update(binary.subtract, self, b)

    def mul_(self: Tensor, b: Operand) -> Tensor:
        """Multiply by `b` in place, as `self *= b` does, and return this tensor."""
        return inplace.update(binary.multiply, self, b)

    def div_(self: Tensor, b: Operand) -> Tensor:
        """Divide by `b` in place, as `self /= b` does, and return this tensor."""
        return inplace.update(binary.divide, self, b)

    def copy_(self: Tensor, value: Operand) -> Tensor:
        """Overwrite the values, as `self[...] = value` does, and return this tensor."""
        return inplace.assign(self, ..., value)

    fill_ = copy_

    def masked_fill_(self: Tensor, mask: Operand, value: Operand) -> Tensor:
        """`masked_fill`, in place."""
        return inplace.assign(self, ..., self.masked_fill(mask, value))

    def scatter_(
        self: Tensor,
        dim: int,
        index: Operand,
        src: Operand | None = None,
        *,
        value: Operand | None = None,
    ) -> Tensor:
        """`scatter`, in place."""
        return inplace.scatter_("scatter", self, dim, index, indexing.scatter_source(src, value))

    def scatter_add_(self: Tensor, dim: int, index: Operand, src: Operand) -> Tensor:
        """`scatter_add`, in place."""
        return inplace.scatter_("scatter_add", self, dim, index, src)

    def zero_(self: Tensor) -> Tensor:
        """Fill with zeros, in place."""
        return inplace.assign(self, ..., 0)

    def to(
        self: Tensor,
        *targets: DeviceLike | DTypeLike,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """Convert to a device, a dtype or both. If nothing changes, return this tensor itself."""
        return primitives.to(self, *primitives.destination(targets, device, dtype))

    def astype(self: Tensor, dtype: DTypeLike) -> Tensor:
        """Convert to a dtype. This is numpy's name for `to(dtype)`."""
        return self.to(dtype=dtype)

    def clone(self: Tensor) -> Tensor:
        """Return a copy with its own memory. Gradients flow through it to this tensor."""
        return primitives.clone(self)

    def cpu(self: Tensor) -> Tensor:
        """Copy to the CPU. A tensor on either CPU backend is returned as it is."""
        return self if self.device.on_host else self.to("cpu")

    def cuda(self: Tensor, device: int | None = None) -> Tensor:
        """Move to the GPU with the index `device`, by default the first."""
        return self.to(f"cuda:{device or 0}")

    def float(self: Tensor) -> Tensor:
        """Convert to float32."""
        return primitives.to(self, None, float32)

    def double(self: Tensor) -> Tensor:
        """Convert to float64."""
        return primitives.to(self, None, float64)

    def long(self: Tensor) -> Tensor:
        """Convert to int64."""
        return primitives.to(self, None, int64)

    @overload
    def size(self: Tensor, dim: None = None) -> Shape: ...
    @overload
    def size(self: Tensor, dim: int) -> int: ...
    def size(self: Tensor, dim: int | None = None) -> Shape | int:
        """The shape, or the length of one axis."""
        return self._array.shape if dim is None else self._array.shape[dim]

    def numel(self: Tensor) -> int:
        """The number of elements."""
        return self._array.size

    def dim(self: Tensor) -> int:
        """The number of axes."""
        return self._array.ndim

    # Values, for Python, numpy and other libraries

    def realize_cached_data(self: Tensor) -> Array:
        """Return `cached_data`. This is the course's name for reading it."""
        return array_for("cached_data", self)

    @property
    def cached_data(self: Tensor) -> Array:
        """The underlying array, not a copy. The backward pass cannot detect writes to it."""
        return array_for("cached_data", self)

    def numpy(self: Tensor) -> HostArray:
        """A copy of the values, as a numpy array."""
        return np.array(values_for("numpy()", self), order="C")

    def tolist(self: Tensor) -> Any:
        """The values, as nested lists of Python numbers."""
        return values_for("tolist()", self).tolist()

    def item(self: Tensor) -> Any:
        """The value of a one-element tensor, as a Python number."""
        return value_for("item()", self)

    def __bool__(self: Tensor) -> bool:
        return bool(value_for("bool(), or a branch on a tensor,", self))

    def __float__(self: Tensor) -> builtins.float:
        value = value_for("float()", self)
        interop.check_float(self)
        return float(value)

    def __int__(self: Tensor) -> int:
        return int(value_for("int()", self))

    def __index__(self: Tensor) -> int:
        # numpy tries this first, and would take an index of shape (1,), or a mask, for a number.
        if self._array.ndim or self._array.dtype.kind not in "iu":
            raise TypeError(
                "only an integer tensor with no axes can stand for a Python integer, not one of "
                f"{self._array.dtype} and shape {self._array.shape}; use int(tensor)"
            )
        return operator.index(value_for("using a tensor as a Python integer", self))

    def __format__(self: Tensor, spec: str) -> str:
        return format(value_for("format()", self), spec) if spec else str(self)

    def __repr__(self: Tensor) -> str:
        prefix = f"{type(self).__name__}("
        parts = [
            np.array2string(values_for("print() or repr()", self), separator=", ", prefix=prefix)
        ]
        if self.numel() == 0:
            parts.append(f"shape={self.shape}")
        parts.append(f"dtype={self.dtype}")
        if self.device is not devices.device():
            parts.append(f"device={self.device}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        if self.op is not None:
            parts.append(f"op={type(self.op).__name__}")
        return f"{prefix}{', '.join(parts)})"

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False and not self.device.on_host:
            raise ValueError(f"numpy can only get a copy of a tensor on {self.device}")
        interop.check_array(self, dtype)
        return np.array(values_for("np.asarray()", self), dtype, copy=copy)

    def __dlpack__(self: Tensor, **options: Any) -> Any:
        interop.check_array(self)
        array = array_for("DLPack", self)
        # PyTorch aborts on negative strides, and JAX refuses read-only memory.
        if not self.device.storage.is_writable(array) or min(array.strides, default=0) < 0:
            if options.get("copy") is False:
                raise BufferError("a flipped or read-only tensor can only be exported as a copy")
            array = self.detach().clone().cached_data
        return array.__dlpack__(**options)

    def __dlpack_device__(self: Tensor) -> Any:
        return self._array.__dlpack_device__()

    # Copies

    @property
    def data(self: Tensor) -> Tensor:
        """The same as `detach()`. Assigning to it gives this tensor a copy of new values."""
        return self.detach()

    @data.setter
    def data(self: Tensor, value: Operand) -> None:
        creation.assign_data(self, value)

    def __copy__(self: Tensor) -> Tensor:
        return self.__deepcopy__({})

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        """A copy of a leaf is a new leaf. Any other stays in the graph, as a `clone()` does."""
        is_in_graph = self.inputs or self in (mode.variables or ())
        if is_in_graph and interop.has_gradient_to_lose(self):
            return self.clone()
        result = memo[id(self)] = object.__new__(type(self))
        state = self.__getstate__()
        result.__setstate__({"_array": state.pop("_array")} | copy.deepcopy(state, memo))
        return result

    def __getstate__(self: Tensor) -> dict[str, Any]:
        """The values and a pending gradient, but not the graph."""
        state = {name: value for name, value in vars(self).items() if name not in _GRAPH_FIELDS}
        if self.op is not None:
            state["requires_grad"] = False
        if (grad := grad_state.pending_grad(self)) is not None:
            state["_grad"] = grad.detach()
        return state | {"_array": values_for("pickle or copy", self)}

    def __setstate__(self: Tensor, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(creation.copy_of(state["_array"], self.device))
        grad_state.store(self, vars(self).pop("_grad", None))


for _name, _member in vars(Methods).items():
    if callable(_member) or isinstance(_member, property):
        setattr(Tensor, _name, _member)
