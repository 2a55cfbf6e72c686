"""The functions of `torch` that compute on tensors. Most are also methods of Tensor.

needle's own code calls those methods too, so one that replaces needle's also takes its keywords.
"""

# needle's ops are annotated with its base class, though they return the class of their inputs.
# mypy: disable-error-code="return-value"
from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

import needle as ndl
from needle import ops
from needle.autograd import Operand
from needle.autograd.interop import values_for
from needle.autograd.modes import is_in_graph, mode
from needle.autograd.primitives import Depends
from needle.autograd.vjp import vjp
from needle.backend.dtypes import floating, promote
from needle.backend.shapes import Axes, Sizes, as_axis, as_shape, broadcast_shapes
from needle.fusion import Composite, ElementwiseComposite, planned_gradient
from needle.ops import indexing
from needle.ops.comparisons import Compare
from needle.ops.reductions import Cumsum
from needle.ops.shapes import BroadcastTo, Reshape, along
from needle.torch import layouts
from needle.torch.random import Generator, drawing_from

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "addmm", "all", "allclose", "amax", "amin", "any", "argmax",
    "argmin", "argsort", "bernoulli", "bmm", "broadcast_to", "cat", "ceil", "chunk", "clamp",
    "clamp_max", "clamp_min", "clip", "cos", "cumprod", "cumsum", "diag", "div", "dot", "einsum",
    "eq", "equal", "erf", "exp", "expm1", "flatten", "flip", "floor", "floor_divide", "gather",
    "ge", "gt", "index_select", "isfinite", "isinf", "isnan", "le", "lerp", "log", "log1p", "log2",
    "log10", "log_softmax", "logical_and", "logical_not", "logical_or", "logsumexp", "lt",
    "masked_fill", "masked_select", "matmul", "max", "maximum", "mean", "min", "minimum", "mm",
    "mul", "multinomial", "mv", "narrow", "ne", "neg", "nonzero", "norm", "outer", "permute", "pow",
    "prod", "reciprocal", "relu", "remainder", "repeat_interleave", "reshape", "roll", "round",
    "rsqrt", "scatter", "scatter_add", "sigmoid", "sign", "sin", "softmax", "sort", "split", "sqrt",
    "square", "squeeze", "stack", "std", "sub", "sum", "t", "tan", "tanh", "topk", "transpose",
    "tril", "triu", "unbind", "unflatten", "unsqueeze", "var", "where",
]  # fmt: skip

P = ParamSpec("P")

_CATEGORIES = {"b": 0, "u": 1, "i": 1, "f": 2}  # of dtypes, in the order of type promotion


class _Aliases(TypedDict, total=False):
    """needle's other names for `dim` and `keepdim`."""

    axis: Axes
    keepdims: bool


@overload
def retyped(function: Callable[P, ndl.Tensor]) -> Callable[P, Tensor]: ...
@overload
def retyped(function: Callable[P, object]) -> Callable[P, Any]: ...
def retyped(function: Any) -> Any:
    """`function` itself. A type checker learns that it returns this package's Tensor."""
    return function


def in_place(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`function`, but it writes its result to its first argument."""

    @functools.wraps(function)
    def wrapper(input: Any, *args: Any, **kwargs: Any) -> Any:
        in_graph = is_in_graph(input, *args, *kwargs.values())
        old = input.clone() if in_graph else input  # the gradient may need the old values
        return input.copy_(function(old, *args, **kwargs))

    return wrapper


# These are the same in needle and in PyTorch.
abs = retyped(ops.abs)
allclose = ops.allclose
argmax = retyped(ops.argmax)
argmin = retyped(ops.argmin)
broadcast_to = retyped(ops.broadcast_to)
cat = retyped(ops.cat)
chunk = retyped(ops.chunk)
cos = retyped(ops.cos)
diag = retyped(ops.diag)
equal = ops.equal
erf = retyped(ops.erf)
exp = retyped(ops.exp)
expm1 = retyped(ops.expm1)
flip = retyped(ops.flip)
floor = retyped(ops.floor)
floor_divide = retyped(ops.floor_divide)
gather = retyped(ops.gather)
isfinite = retyped(ops.isfinite)
isnan = retyped(ops.isnan)
log = retyped(ops.log)
log1p = retyped(ops.log1p)
logsumexp = retyped(ops.logsumexp)
matmul = retyped(ops.matmul)
norm = retyped(ops.norm)
relu = retyped(ops.relu)
remainder = retyped(ops.remainder)
roll = retyped(ops.roll)
round = retyped(ops.round)
rsqrt = retyped(ops.rsqrt)
sigmoid = retyped(ops.sigmoid)
sign = retyped(ops.sign)
sin = retyped(ops.sin)
split = retyped(ops.split)
sqrt = retyped(ops.sqrt)
squeeze = retyped(ops.squeeze)
stack = retyped(ops.stack)
tanh = retyped(ops.tanh)
topk = retyped(ops.topk)
unbind = retyped(ops.unbind)
unsqueeze = retyped(ops.unsqueeze)


def _wrapped(number: Any, beside: ndl.Tensor) -> Any:
    dtype = beside._array.dtype
    if dtype.kind in "iu" and dtype.itemsize < 8 and isinstance(number, int | np.integer):
        return np.int64(number).astype(dtype).item()
    return number


def narrowed(a: Any, b: Any) -> tuple[Any, Any]:
    """PyTorch's type promotion: a scalar or a 0-d tensor does not widen the other operand's dtype.

    An integer that is too large for that dtype wraps around.
    """
    if not isinstance(a, ndl.Tensor):
        return _wrapped(a, b) if isinstance(b, ndl.Tensor) else a, b
    if not isinstance(b, ndl.Tensor):
        return a, _wrapped(b, a)
    is_one_scalar = (a._array.ndim > 0) != (b._array.ndim > 0)
    if is_one_scalar and _CATEGORIES[a.dtype.kind] == _CATEGORIES[b.dtype.kind]:
        return (a, b.to(a.dtype)) if a.ndim else (a.to(b.dtype), b)
    return a, b


def narrowed_if_floats(a: Tensor, b: Any) -> tuple[Any, Any]:
    """For a true division, which turns integers into floats first."""
    return narrowed(a, b) if a.dtype.kind == "f" else (a, b)


def reshape(input: Tensor, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
    wanted = as_shape(*sizes) if shape is None else as_shape(shape)
    return layouts.as_view_or_copy(Reshape(wanted)(input), input)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return layouts.as_view_or_copy(ops.flatten(input, start_dim, end_dim), input)


def permute(input: Tensor, *order: Sizes, dims: Axes = None) -> Tensor:
    return layouts.strided(ops.permute(input, as_shape(*order) if dims is None else dims))


def transpose(input: Tensor, dim0: int = -2, dim1: int = -1, *, axes: Any = None) -> Tensor:
    return layouts.strided(ops.transpose(input, axes=axes or (dim0, dim1)))


def _ambiguous(dim: Axes) -> ValueError:
    """An empty `dim` means no axis to needle's own code, and all axes to PyTorch."""
    return ValueError(f"dim={dim} is ambiguous; omit it for all axes")


def sum(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    dim = aliases.pop("axis", None) if dim is None else dim
    if isinstance(dim, tuple | list) and not dim:
        raise _ambiguous(dim)
    if dtype is None:
        return ops.sum(input, dim, keepdim=keepdim, **aliases)
    return sum(input.to(dtype), dim, keepdim, **aliases).to(dtype)


def mean(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    dim = aliases.pop("axis", None) if dim is None else dim
    if isinstance(dim, tuple | list) and not dim:
        raise _ambiguous(dim)
    if dtype is None:
        return ops.mean(input, dim, keepdim=keepdim, **aliases)
    return mean(input.to(dtype), dim, keepdim, **aliases).to(dtype)


def prod(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    if isinstance(dim, tuple | list) and not dim:
        raise _ambiguous(dim)
    if dtype is None:
        return layouts.set_layout(ops.prod(input, dim, keepdim=keepdim, **aliases))
    return prod(input.to(dtype), dim, keepdim, **aliases).to(dtype)


def cumsum(
    input: Tensor, dim: Any = None, *, dtype: DTypeLike | None = None, axis: int | None = None
) -> Tensor:
    dim = axis if dim is None else dim
    return ops.cumsum(input, dim) if dtype is None else ops.cumsum(input.to(dtype), dim).to(dtype)


def softmax(
    input: Tensor, dim: int | None = None, dtype: DTypeLike | None = None, *, axis: Axes = None
) -> Tensor:
    return ops.softmax(input if dtype is None else input.to(dtype), dim, axis=axis)


def log_softmax(
    input: Tensor, dim: int | None = None, dtype: DTypeLike | None = None, *, axis: Axes = None
) -> Tensor:
    return ops.log_softmax(input if dtype is None else input.to(dtype), dim, axis=axis)


def masked_fill(input: Tensor, mask: Operand, value: Operand) -> Tensor:
    return layouts.set_layout(ops.masked_fill(input, mask, value))


def scatter_add(input: Tensor, dim: int, index: Operand, src: Operand) -> Tensor:
    return layouts.set_layout(ops.scatter_add(input, dim, index, src))


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return layouts.set_layout(ops.tril(input, diagonal))


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return layouts.set_layout(ops.triu(input, diagonal))


def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    """The pair (values, indices)."""
    result = ops.sort(input, dim, descending, stable=stable)
    for x in result:
        layouts.in_order_of(input, x)
    return result


def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> Tensor:
    return layouts.in_order_of(input, ops.argsort(input, dim, descending, stable=stable))


def max(input: Tensor, dim: Any = None, keepdim: bool = False, **aliases: Unpack[_Aliases]) -> Any:
    """With a `dim` or an `axis`, the pair (values, indices). With a second tensor, `maximum`."""
    if isinstance(dim, ndl.Tensor):
        input, dim = narrowed(input, dim)
    elif dim is None:
        dim = aliases.pop("axis", None)
    return ops.max(input, dim, keepdim, **aliases)  # type: ignore[call-overload]


def min(input: Tensor, dim: Any = None, keepdim: bool = False, **aliases: Unpack[_Aliases]) -> Any:
    """With a `dim` or an `axis`, the pair (values, indices). With a second tensor, `minimum`."""
    if isinstance(dim, ndl.Tensor):
        input, dim = narrowed(input, dim)
    elif dim is None:
        dim = aliases.pop("axis", None)
    return ops.min(input, dim, keepdim, **aliases)  # type: ignore[call-overload]


def all(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    axes: Axes = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    result = ops.all(input, dim if axes is None else axes, keepdim=keepdim, **aliases)
    return result.to(np.uint8) if input.dtype == np.uint8 else result


def any(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    axes: Axes = None,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    result = ops.any(input, dim if axes is None else axes, keepdim=keepdim, **aliases)
    return result.to(np.uint8) if input.dtype == np.uint8 else result


def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float = 1,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return ops.var(
        input, dim=dim, unbiased=unbiased, keepdim=keepdim, correction=correction, **aliases
    )


def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float = 1,
    **aliases: Unpack[_Aliases],
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return ops.std(
        input, dim=dim, unbiased=unbiased, keepdim=keepdim, correction=correction, **aliases
    )


def amax(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.max(input, axes=None if dim in ((), []) else dim, keepdim=keepdim)


def amin(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.min(input, axes=None if dim in ((), []) else dim, keepdim=keepdim)


class AddMultiple(ElementwiseComposite):
    """combine(a, b * alpha)"""

    def __init__(self, combine: Callable[..., ndl.Tensor]) -> None:
        self.combine = combine

    def formula(self, a: ndl.Tensor, b: ndl.Tensor, alpha: ndl.Tensor) -> ndl.Tensor:
        return self.combine(a, b * alpha)


def add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return input + other if alpha == 1 else AddMultiple(ops.add)(*narrowed(input, other), alpha)


def sub(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    if alpha == 1:
        return input - other
    return AddMultiple(ops.subtract)(*narrowed(input, other), alpha)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return input / other
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode must be 'floor', 'trunc' or None, not {rounding_mode!r}")
    if rounding_mode == "floor":
        return input // other
    floor = input // other
    if floor.dtype.kind == "f":
        quotient = input / other
        return ops.where(quotient < 0, ceil(quotient), ops.floor(quotient))
    return floor + ((floor < 0) & (input % other != 0))


class Logarithm(ElementwiseComposite):
    def __init__(self, base: int) -> None:
        self.base = base

    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        """The result is exact at the powers of the base."""
        scale = math.log(self.base)
        if (dtype := floating(x.dtype)) == np.float32:  # which rounds float64's error away
            return (ops.log(x.double()) / scale).float()
        limit = int(math.log(np.finfo(dtype).max / 2, self.base))
        exponent = ops.clip(ops.round(ops.log(x.detach()) / scale), -limit, limit)
        exponent = ops.where(ops.isnan(exponent), 0, exponent)
        return exponent + ops.log(x / self.base**exponent) / scale

    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> ndl.Tensor:
        return grad / node.inputs[0] / math.log(self.base)


def log2(input: Tensor) -> Tensor:
    return Logarithm(2)(input)


def log10(input: Tensor) -> Tensor:
    return Logarithm(10)(input)


class Lerp(ElementwiseComposite):
    def formula(self, start: ndl.Tensor, end: ndl.Tensor, weight: ndl.Tensor) -> ndl.Tensor:
        """It interpolates from the nearer end, so that the result is exact at both ends."""
        is_near_start = ops.abs(weight) < 0.5
        nearer, step = (
            ops.where(is_near_start, start, end),
            ops.where(is_near_start, weight, weight - 1),
        )
        return nearer + step * (end - start)


def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    if isinstance(weight, ndl.Tensor):
        return Lerp()(*_narrowed_to(input, end, weight))
    return Lerp()(*_narrowed_to(input, end), weight)


class AddScaled(ElementwiseComposite):
    """a + combine(value * b, c)"""

    def __init__(self, combine: Callable[..., ndl.Tensor]) -> None:
        self.combine = combine

    def formula(self, a: ndl.Tensor, b: ndl.Tensor, c: ndl.Tensor, value: ndl.Tensor) -> ndl.Tensor:
        return a + self.combine(value * b.to(promote(a.dtype, b.dtype)), c)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return AddScaled(ops.multiply)(*_narrowed_to(input, tensor1, tensor2), value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return AddScaled(ops.divide)(*_narrowed_to(input, tensor1, tensor2), value)


def _narrowed_to(*tensors: Any) -> Sequence[Any]:
    """`narrowed`, for any number of tensors."""
    if len({x._array.dtype for x in tensors}) == 1:
        return tensors
    with_axes = [x for x in tensors if x.ndim]
    widest = builtins.max(
        with_axes or tensors, key=lambda x: (x.dtype.kind == "f", x.dtype.itemsize)
    )
    return [narrowed(widest, x)[1] for x in tensors]


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    if not (isinstance(src, ndl.Tensor) and src.requires_grad and value is None):
        return ops.scatter(input, dim, index, src, value=value)
    return indexing.scattered("scatter", input, dim, index, src, last_only=False)


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        input, min = narrowed(input, min)
    if max is not None:
        input, max = narrowed(input, max)
    return ops.clip(input, min, max)


clip = clamp


def einsum(equation: str, *operands: Any) -> Tensor:
    result = ops.einsum(equation, *operands)
    given, _, kept = equation.replace(" ", "").partition("->")
    if len(operands) == 1 and set(given) == set(kept) and isinstance(operands[0], ndl.Tensor):
        return layouts.as_diagonal(result, operands[0], equation)
    return layouts.strided(result)


def _wrong_ndims(name: str, ndims: tuple[int, int], a: Tensor, b: Tensor) -> ValueError:
    shapes = f"{a.shape} and {b.shape}"
    return ValueError(f"{name} takes {ndims[0]} and {ndims[1]} axes, not the shapes {shapes}")


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    if (input.ndim, mat2.ndim) != (2, 2):
        raise _wrong_ndims("mm", (2, 2), input, mat2)
    return input @ mat2


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    if (input.ndim, mat2.ndim) != (3, 3):
        raise _wrong_ndims("bmm", (3, 3), input, mat2)
    return input @ mat2


def mv(input: Tensor, vec: Tensor) -> Tensor:
    if (input.ndim, vec.ndim) != (2, 1):
        raise _wrong_ndims("mv", (2, 1), input, vec)
    return input @ vec


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    if (input.ndim, tensor.ndim) != (1, 1):
        raise _wrong_ndims("dot", (1, 1), input, tensor)
    return input @ tensor


def mul(input: Any, other: Operand) -> Tensor:
    return input * other


def pow(input: Any, exponent: Operand) -> Tensor:
    return input**exponent


def eq(input: Tensor, other: Operand) -> Tensor:
    return input == other


def ne(input: Tensor, other: Operand) -> Tensor:
    return input != other


def lt(input: Tensor, other: Operand) -> Tensor:
    return input < other


def le(input: Tensor, other: Operand) -> Tensor:
    return input <= other


def gt(input: Tensor, other: Operand) -> Tensor:
    return input > other


def ge(input: Tensor, other: Operand) -> Tensor:
    return input >= other


def _truth(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "b" else x != 0


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return Compare("minimum")(_truth(input), _truth(other))


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return Compare("maximum")(_truth(input), _truth(other))


def logical_not(input: Tensor) -> Tensor:
    return ops.logical_not(input) if input.dtype.kind == "b" else input == 0


def isinf(input: Tensor) -> Tensor:
    return ops.abs(input) == math.inf


def neg(input: Tensor) -> Tensor:
    return -input


def square(input: Tensor) -> Tensor:
    return ops.power(input, 2)


def reciprocal(input: Tensor) -> Tensor:
    return ops.divide(1, input)


class Ceil(ElementwiseComposite):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return -ops.floor(-x)


def ceil(input: Tensor) -> Tensor:
    return Ceil()(input)


class Tan(ElementwiseComposite):
    def formula(self, x: ndl.Tensor) -> ndl.Tensor:
        return ops.sin(x) / ops.cos(x)

    @planned_gradient
    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> ndl.Tensor:
        return grad * (1 + node * node)


def tan(input: Tensor) -> Tensor:
    return Tan()(input)


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return clamp(input, max=max)


def maximum(input: Tensor, other: Operand) -> Tensor:
    return ops.maximum(*narrowed(input, other))


def minimum(input: Tensor, other: Operand) -> Tensor:
    return ops.minimum(*narrowed(input, other))


class Outer(Composite):
    def formula(self, a: ndl.Tensor, b: ndl.Tensor) -> ndl.Tensor:
        return a[:, None] * b


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if (input.ndim, vec2.ndim) != (1, 1):
        raise _wrong_ndims("outer", (1, 1), input, vec2)
    return Outer()(input, vec2)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    if (mat1.ndim, mat2.ndim) != (2, 2):
        raise _wrong_ndims("addmm", (2, 2), mat1, mat2)
    return ops.linalg.linear(mat1, mat2, input, transposed=False)


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ValueError(f"t takes at most 2 axes, not the shape {input.shape}; use transpose")
    return input.T


def _along(name: str, input: Tensor, dim: int, key: Any) -> Tensor:
    return input[along(as_axis(name, dim, input.ndim), key)]


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    first = start + input.size(dim) if start < 0 else start
    if not 0 <= first <= first + length <= input.size(dim):
        raise IndexError(f"narrow: {length} from {start} do not fit axis {dim} of {input.shape}")
    return _along("narrow", input, dim, slice(first, first + length))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    vector = index if index.ndim == 1 else index.flatten()
    return layouts.set_layout(_along("index_select", input, dim, vector.long()))


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes("masked_select", input.shape, mask.shape)
    input, mask = (x if x.shape == shape else x.broadcast_to(shape) for x in (input, mask))
    return input[mask]


def nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    mask = values_for("nonzero()", _truth(input))
    columns = indexing.nonzero_indices(mask) if mask.ndim else np.argwhere(mask).T
    indices = input.new_tensor(np.asarray(columns), dtype=np.int64)
    return indices.unbind() if as_tuple else indices.T


def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    if dim is None:
        input, dim = input.flatten(), 0
    counts = repeats.tolist() if isinstance(repeats, ndl.Tensor) else repeats
    sources = ndl.from_numpy(np.arange(input.size(dim)).repeat(counts), input.device)
    return layouts.set_layout(_along("repeat_interleave", input, dim, sources))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = as_axis("unflatten", dim, input.ndim)
    shape = input._array.shape
    return reshape(input, *shape[:axis], *sizes, *shape[axis + 1 :])


class CumulativeProduct(Cumsum):
    kernel = "cumprod"

    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> ndl.Tensor:
        (x,) = node.inputs
        if mode.grad:
            return vjp([_products_by_doubling(y := Depends()(x), self.axis)], [grad], [y])[y]
        return CumulativeProductGradient(self.axis)(x, grad)


class CumulativeProductGradient(Composite):
    """Dividing a product by a factor gives the others' product. After a zero, that is zero too."""

    differentiable = False

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def formula(self, x: ndl.Tensor, grad: ndl.Tensor) -> ndl.Tensor:
        is_zero, x = x == 0, x.double()
        zeros = Cumsum(self.axis)(is_zero.float())
        factors = ops.where(is_zero & (zeros == 1), 1, x)
        terms = CumulativeProduct(self.axis)(factors) * grad
        later = Cumsum(self.axis, reverse=True)
        before_zero = later(ops.where(zeros == 0, terms, 0)) / factors
        at_zero = ops.where(is_zero & (zeros == 1), later(terms), 0)
        return ops.where(zeros == 0, before_zero, at_zero).to(grad.dtype)


def _products_by_doubling(x: ndl.Tensor, axis: int) -> ndl.Tensor:
    """A parallel scan, for integers and for higher derivatives. Each round doubles the factors."""
    dtype, step = x.dtype, 1
    x = (x.double() if dtype.kind == "f" else x.long()).clone()
    while step < x.shape[axis]:
        later = x[along(axis, slice(step, None))] * x[along(axis, slice(-step))]
        x, step = ops.cat([x[along(axis, slice(step))], later], axis), step * 2
    return x.to(dtype) if dtype.kind == "f" else x


def cumprod(
    input: Tensor, dim: Any = None, *, dtype: DTypeLike | None = None, axis: int | None = None
) -> Tensor:
    axis = as_axis("cumprod", axis if dim is None else dim, input.ndim)  # type: ignore[arg-type]
    if dtype is not None:
        return cumprod(input.to(dtype), axis).to(dtype)
    if input.dtype.kind == "f":
        return CumulativeProduct(axis)(input)
    return layouts.set_layout(_products_by_doubling(input, axis))


def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    return ops.where(condition, *narrowed(input, other))


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    return drawing_from(generator).call(ops.bernoulli, input)


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    return drawing_from(generator).call(ops.multinomial, input, num_samples, replacement)


def expand(input: Tensor, *sizes: Sizes) -> Tensor:
    shape = as_shape(*sizes)
    own = (1,) * (len(shape) - input.ndim) + input._array.shape
    if -1 in shape:
        shape = tuple(old if n == -1 else n for n, old in zip(shape, own, strict=False))
    # A broadcast view is read-only, so reshape instead if no axis is repeated.
    return input.reshape(shape) if shape == own else BroadcastTo(shape)(input)
