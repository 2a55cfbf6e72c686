"""What PyTorch has both as `torch.f(x)` and as `x.f()`, where needle lacks it or spells it apart.

needle's own code calls these methods too, so one that replaces needle's also takes its keywords.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Gradients, Tensor
from needle.autograd.interop import values_for
from needle.autograd.modes import mode
from needle.autograd.primitives import zero_gradient
from needle.backend.dtypes import floating, promote
from needle.backend.shapes import Axes, Sizes, as_axis, as_shape
from needle.ops import indexing
from needle.ops.indexing import Gather
from needle.ops.shapes import Reshape
from needle.torch import layouts

Function = Callable[..., Any]

_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2}

__all__ = [
    "add", "addcdiv", "addcmul", "addmm", "all", "amax", "amin", "any", "argsort", "bmm", "ceil",
    "clamp", "clamp_max", "clamp_min", "clip", "cumprod", "cumsum", "div", "dot", "eq", "flatten",
    "ge", "gt", "index_select", "isinf", "le", "lerp", "log2", "log10", "log_softmax",
    "logical_and", "logical_not", "logical_or", "lt", "masked_fill", "masked_select", "max",
    "maximum", "mean", "min", "minimum", "mm", "mul", "mv", "narrow", "ne", "neg", "nonzero",
    "outer", "permute", "pow", "prod", "reciprocal", "repeat_interleave", "reshape", "scatter",
    "scatter_add", "softmax", "sort", "square", "std", "sub", "sum", "t", "tan", "transpose",
    "tril", "triu", "unflatten", "var",
]  # fmt: skip


def in_place(function: Function) -> Function:
    """`function`, but it writes its result to its first argument."""

    @functools.wraps(function)
    def changing(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old = input.clone() if mode.grad else input  # which the gradient may need
        return input.copy_(function(old, *args, **kwargs))

    return changing


def _wrapped(number: Any, beside: Tensor) -> Any:
    is_narrow = beside.dtype.kind in "iu" and beside.dtype.itemsize < 8
    if is_narrow and isinstance(number, int | np.integer):
        return np.int64(number).astype(beside.dtype).item()
    return number


def narrowed(a: Any, b: Any) -> tuple[Any, Any]:
    """A number, or a tensor with no axes, leaves the other's dtype as wide as it is.

    So an integer that is too large for that dtype wraps around.
    """
    if isinstance(a, Tensor) != isinstance(b, Tensor):
        return (a, _wrapped(b, a)) if isinstance(a, Tensor) else (_wrapped(a, b), b)
    is_one_a_number = (
        isinstance(a, Tensor) and isinstance(b, Tensor) and (a.ndim > 0) != (b.ndim > 0)
    )
    if is_one_a_number and _RANKS[a.dtype.kind] == _RANKS[b.dtype.kind]:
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


def _with_dtype(reduce: Any) -> Function:
    def reducing(input: Tensor, dim: Axes = None, *args: Any, dtype: Any = None, **kw: Any) -> Any:
        dim = kw.pop("axis", None) if dim is None else dim
        if isinstance(dim, tuple | list) and not dim:  # needle reads no axis, and PyTorch all
            raise ValueError(f"dim={dim} is ambiguous; omit it for all axes")
        if dtype is None:
            return reduce(input, dim, *args, **kw)
        return reduce(input.to(dtype), dim, *args, **kw).to(dtype)

    return reducing


sum, mean, cumsum = map(_with_dtype, (ops.sum, ops.mean, ops.cumsum))
prod = layouts.gives_contiguous(_with_dtype(ops.prod))
softmax, log_softmax = _with_dtype(ops.softmax), _with_dtype(ops.log_softmax)
masked_fill, scatter_add, tril, triu = map(
    layouts.gives_contiguous, (ops.masked_fill, ops.scatter_add, ops.tril, ops.triu)
)
sort, argsort = layouts.keeps_order(ops.sort), layouts.keeps_order(ops.argsort)


def _with_pair_for_axis(extreme: Function) -> Function:
    """To PyTorch, `axis` is `dim`, and gives the indices too."""

    def choosing(input: Tensor, *args: Any, axis: Any = None, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tensor):
            return extreme(*narrowed(input, args[0]), **kwargs)
        return extreme(input, *args, **kwargs, **({} if axis is None else {"dim": axis}))

    return choosing


max, min = _with_pair_for_axis(ops.max), _with_pair_for_axis(ops.min)


def _keeping_bytes(reduce: Function) -> Function:
    def reducing(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = reduce(input, *args, **kwargs)
        return result.to(np.uint8) if input.dtype == np.uint8 else result

    return reducing


all, any = _keeping_bytes(ops.all), _keeping_bytes(ops.any)


def _with_flags(spread: Function) -> Function:
    def spreading(
        input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **kwargs: Any
    ) -> Tensor:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        return spread(input, dim=dim, unbiased=unbiased, keepdim=keepdim, **kwargs)

    return spreading


var, std = _with_flags(ops.var), _with_flags(ops.std)


def amax(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.max(input, axes=None if dim in ((), []) else dim, keepdim=keepdim)


def amin(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.min(input, axes=None if dim in ((), []) else dim, keepdim=keepdim)


def add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return input + (other if alpha == 1 else other * alpha)


def sub(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return input - (other if alpha == 1 else other * alpha)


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


def _logarithm(base: int, max_exponent: int) -> Function:
    def logarithm(input: Tensor) -> Tensor:
        """It takes the nearest power of the base out first, which makes the result exact there."""
        x, scale = input.double(), math.log(base)
        exponent = ops.clip(ops.round(ops.log(x.detach()) / scale), -max_exponent, max_exponent)
        exponent = ops.where(ops.isnan(exponent), 0, exponent)
        return (exponent + ops.log(x / base**exponent) / scale).to(floating(input.dtype))

    return logarithm


log2, log10 = _logarithm(2, 1023), _logarithm(10, 307)


def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """It starts from the nearer end, so that it is exact at both."""
    span, is_near_start = end - input, abs(weight) < 0.5
    if isinstance(weight, Tensor):
        return ops.where(is_near_start, input + weight * span, end - (1 - weight) * span)
    return input + weight * span if is_near_start else end - (1 - weight) * span


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input + value * _promoted(tensor1, input) * tensor2


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input + value * _promoted(tensor1, input) / tensor2


def _promoted(x: Tensor, beside: Tensor) -> Tensor:
    return x if x.dtype == beside.dtype else x.to(promote(x.dtype, beside.dtype))


class _Scatter(indexing.Scatter):
    """As in PyTorch, a value that another overwrites gets a gradient too."""

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        _, values, positions = node.inputs
        return self(grad, zero_gradient(values), positions), Gather()(grad, positions), None


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    if not (isinstance(src, Tensor) and src.requires_grad and value is None):
        return ops.scatter(input, dim, index, src, value=value)
    values, positions = indexing.values_and_positions("scatter", input, dim, index, src)
    return _Scatter()(ops.flatten(input), values, positions).reshape(input.shape)


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    input, min = narrowed(input, min)
    input, max = narrowed(input, max)
    return ops.clip(input, min, max)


clip = clamp


def einsum(equation: str, *operands: Any) -> Tensor:
    result = ops.einsum(equation, *operands)
    given, _, kept = equation.replace(" ", "").partition("->")
    if set(given) == set(kept) and isinstance(operands[0], Tensor):
        return layouts.as_diagonal(result, operands[0], equation)
    return layouts.strided(result)


def _product(name: str, *ndims: int) -> Function:
    def multiply(input: Tensor, other: Tensor, /) -> Tensor:
        if (input.ndim, other.ndim) != ndims:
            shapes = f"{input.shape} and {other.shape}"
            raise ValueError(
                f"{name} takes {ndims[0]} and {ndims[1]} axes, not the shapes {shapes}"
            )
        return input @ other

    return multiply


mm, bmm = _product("mm", 2, 2), _product("bmm", 3, 3)
mv, dot = _product("mv", 2, 1), _product("dot", 1, 1)

# Each of these is its formula.
mul: Function = lambda input, other: input * other
pow: Function = lambda input, exponent: input**exponent
eq: Function = lambda input, other: input == other
ne: Function = lambda input, other: input != other
lt: Function = lambda input, other: input < other
le: Function = lambda input, other: input <= other
gt: Function = lambda input, other: input > other
ge: Function = lambda input, other: input >= other
logical_and: Function = lambda input, other: (input != 0) & (other != 0)
logical_or: Function = lambda input, other: (input != 0) | (other != 0)
logical_not: Function = lambda input: input == 0
isinf: Function = lambda input: abs(input) == math.inf
neg: Function = lambda input: -input
square: Function = lambda input: input**2
reciprocal: Function = lambda input: 1 / input
ceil: Function = lambda input: -ops.floor(-input)
tan: Function = lambda input: ops.sin(input) / ops.cos(input)
clamp_min: Function = lambda input, min: clamp(input, min=min)
clamp_max: Function = lambda input, max: clamp(input, max=max)
maximum: Function = lambda input, other: ops.maximum(*narrowed(input, other))
minimum: Function = lambda input, other: ops.minimum(*narrowed(input, other))
outer: Function = lambda input, vec2: mm(input[:, None], vec2[None])
addmm: Function = lambda input, mat1, mat2: input + mm(mat1, mat2)


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ValueError(f"t takes at most 2 axes, not the shape {input.shape}; use transpose")
    return input.T


def _along(name: str, input: Tensor, dim: int, key: Any) -> Tensor:
    return input[(*[slice(None)] * as_axis(name, dim, input.ndim), key)]


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    first = start + input.shape[dim] if start < 0 else start
    if not 0 <= first <= first + length <= input.shape[dim]:
        raise IndexError(f"narrow: {length} from {start} do not fit axis {dim} of {input.shape}")
    return _along("narrow", input, dim, slice(first, first + length))


@layouts.gives_contiguous
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return _along("index_select", input, dim, index.flatten().long())


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = np.broadcast_shapes(input.shape, mask.shape)
    return input.broadcast_to(shape)[mask.broadcast_to(shape)]


def nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    places = input.new_tensor(np.argwhere(values_for("nonzero()", input)), dtype=np.int64)
    return places.unbind(1) if as_tuple else places


@layouts.gives_contiguous
def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    if dim is None:
        input, dim = input.flatten(), 0
    counts = repeats.tolist() if isinstance(repeats, Tensor) else repeats
    return _along("repeat_interleave", input, dim, np.arange(input.shape[dim]).repeat(counts))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = as_axis("unflatten", dim, input.ndim)
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


@layouts.gives_contiguous
@_with_dtype
def cumprod(input: Tensor, dim: int) -> Tensor:
    """Each round doubles the number of factors that every element holds."""
    is_float = input.dtype.kind == "f"  # a part of a product may overflow where the whole does not
    x = (input.double() if is_float else input.long()).clone()
    n, step = x.shape[dim], 1
    while step < n:
        later = narrow(x, dim, step, n - step) * narrow(x, dim, 0, n - step)
        x, step = ops.cat([narrow(x, dim, 0, step), later], dim), step * 2
    return x.to(input.dtype) if is_float else x


def expand(input: Tensor, *sizes: Sizes) -> Tensor:
    wanted = as_shape(*sizes)
    own = (1,) * (len(wanted) - input.ndim) + input.shape
    shape = tuple(old if n == -1 else n for n, old in zip(wanted, own, strict=False))
    # A broadcast is read-only, and one that repeats nothing need not be.
    return input.reshape(shape) if shape == own else input.broadcast_to(shape)
