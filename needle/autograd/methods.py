"""The ops as Tensor's methods. Most are the very functions in ops/: `x.exp()` is `exp(x)`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import DTypeLike

# The one import that points up. Ops are built on Tensor, and its methods are spelled in ops, so
# the methods look them up when they are called.
import needle as ndl
from needle.autograd.operators import Operators
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.backend.shapes import Axes, Sizes, as_shape


class _Names:
    """Stands for the ops until they exist: `ops.exp` is "exp". Editors see the real ones."""

    def __getattr__(self, name: str) -> str:
        return name


if TYPE_CHECKING:
    from needle import ops
    from needle.autograd.operands import Operand
    from needle.autograd.tensor import Tensor
else:
    ops = _Names()


def bind(functions: dict[str, Any]) -> None:
    """Once the ops exist, put each in the place of its name."""
    for method, name in list(vars(OpMethods).items()):
        if not method.startswith("_"):
            setattr(OpMethods, method, functions[name])


class OpMethods(Operators):
    abs = ops.abs
    add = ops.add
    all = ops.all
    allclose = ops.allclose
    any = ops.any
    argmax = ops.argmax
    argmin = ops.argmin
    argsort = ops.argsort
    bernoulli = ops.bernoulli
    chunk = ops.chunk
    clamp = ops.clip
    clip = ops.clip
    cos = ops.cos
    cumsum = ops.cumsum
    diag = ops.diag
    divide = ops.divide
    eq = ops.eq
    equal = ops.equal
    erf = ops.erf
    exp = ops.exp
    expm1 = ops.expm1
    flatten = ops.flatten
    flip = ops.flip
    floor = ops.floor
    floor_divide = ops.floor_divide
    gather = ops.gather
    isfinite = ops.isfinite
    isnan = ops.isnan
    log = ops.log
    log1p = ops.log1p
    log_softmax = ops.logsoftmax
    logsoftmax = ops.logsoftmax
    logsumexp = ops.logsumexp
    masked_fill = ops.masked_fill
    matmul = ops.matmul
    max = ops.max
    maximum = ops.maximum
    mean = ops.mean
    min = ops.min
    minimum = ops.minimum
    multinomial = ops.multinomial
    multiply = ops.multiply
    negate = ops.negate
    norm = ops.norm
    pad = ops.pad
    pow = ops.power
    power = ops.power
    prod = ops.prod
    relu = ops.relu
    remainder = ops.remainder
    repeat = ops.repeat
    roll = ops.roll
    round = ops.round
    rsqrt = ops.rsqrt
    scatter = ops.scatter
    scatter_add = ops.scatter_add
    sigmoid = ops.sigmoid
    sign = ops.sign
    sin = ops.sin
    softmax = ops.softmax
    sort = ops.sort
    split = ops.split
    sqrt = ops.sqrt
    squeeze = ops.squeeze
    std = ops.std
    subtract = ops.subtract
    sum = ops.summation
    summation = ops.summation
    tanh = ops.tanh
    topk = ops.topk
    transpose = ops.transpose
    tril = ops.tril
    triu = ops.triu
    unbind = ops.unbind
    unsqueeze = ops.unsqueeze
    var = ops.var


class Methods(OpMethods):
    """Those whose arguments differ from a function's, or that have no function."""

    def reshape(self, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
        """The same values in another shape, as a view if there is one. One size may be -1."""
        return ndl.ops.reshape(self, as_shape(*sizes) if shape is None else shape)

    view = reshape

    def broadcast_to(self, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
        """A read-only view that repeats this tensor, by numpy's rules."""
        return ndl.ops.broadcast_to(self, as_shape(*sizes) if shape is None else shape)

    def permute(self, *order: Sizes, axes: Axes = None) -> Tensor:
        """Axis i of the result is axis `order[i]` of this tensor."""
        return ndl.ops.permute(self, as_shape(*order) if axes is None else axes)

    @property
    def T(self) -> Tensor:
        """All axes reversed."""
        return ndl.ops.shapes.Permute(tuple(range(self._array.ndim))[::-1])(self)

    def add_(self, b: Operand) -> Tensor:
        """self += b, in place."""
        return ndl.ops.inplace.update(ndl.ops.add, self._tensor, b)

    def sub_(self, b: Operand) -> Tensor:
        """self -= b, in place."""
        return ndl.ops.inplace.update(ndl.ops.subtract, self._tensor, b)

    def mul_(self, b: Operand) -> Tensor:
        """self *= b, in place."""
        return ndl.ops.inplace.update(ndl.ops.multiply, self._tensor, b)

    def div_(self, b: Operand) -> Tensor:
        """self /= b, in place."""
        return ndl.ops.inplace.update(ndl.ops.divide, self._tensor, b)

    def copy_(self, value: Operand) -> Tensor:
        """self[...] = value, in place."""
        return ndl.ops.inplace.assign(self._tensor, ..., value)

    fill_ = copy_

    def masked_fill_(self, mask: Operand, value: Operand) -> Tensor:
        """`masked_fill`, in place."""
        return self.copy_(self._tensor.masked_fill(mask, value))

    def scatter_(
        self, dim: int, index: Operand, src: Operand | None = None, *, value: Operand | None = None
    ) -> Tensor:
        """`scatter`, in place."""
        return self.copy_(self._tensor.scatter(dim, index, src, value=value))

    def scatter_add_(self, dim: int, index: Operand, src: Operand) -> Tensor:
        """`scatter_add`, in place."""
        return self.copy_(self._tensor.scatter_add(dim, index, src))

    def zero_(self) -> Tensor:
        """Fill with zeros, in place."""
        return self.copy_(0)

    def to(
        self,
        *targets: DeviceLike | DTypeLike,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """This tensor on a device, in a dtype, or both. It is returned as it is if it fits."""
        return ndl.autograd.primitives.to(self._tensor, targets, device, dtype)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """`to(dtype)`, by numpy's name."""
        return self.to(dtype=dtype)

    def clone(self) -> Tensor:
        """A copy that stays in the graph."""
        return ndl.autograd.primitives.clone(self._tensor)

    def cpu(self) -> Tensor:
        """This tensor in the host's memory: as it is, on either CPU backend."""
        return self._tensor if self.device.on_host else self.to("cpu")

    def cuda(self) -> Tensor:
        """`to("cuda")`"""
        return self.to("cuda")

    def float(self) -> Tensor:
        """This tensor as float32."""
        return self.to(dtype=np.float32)

    def double(self) -> Tensor:
        """This tensor as float64."""
        return self.to(dtype=np.float64)

    def long(self) -> Tensor:
        """This tensor as int64."""
        return self.to(dtype=np.int64)

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        """The shape, or the length of one axis."""
        return self._array.shape if dim is None else self._array.shape[dim]

    def numel(self) -> int:
        """The number of elements."""
        return self._array.size

    def dim(self) -> int:
        """The number of axes."""
        return self._array.ndim
