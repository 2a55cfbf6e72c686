"""What PyTorch has both as `torch.f(x)` and as `x.f()`, where needle lacks it or spells it apart.

needle's own code calls these methods too, so one that replaces needle's also takes its keywords.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Tensor
from needle.autograd.modes import mode
from needle.autograd.readers import values_for
from needle.autograd.versions import share_memory
from needle.backend.shapes import Axes, Sizes, as_axis, as_shape

Function = Callable[..., Any]

_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2}

__all__ = [
    "add", "addcdiv", "addcmul", "addmm", "amax", "amin", "bmm", "ceil", "clamp", "clamp_max",
    "clamp_min", "clip", "cumprod", "cumsum", "div", "dot", "eq", "ge", "gt", "index_select",
    "isinf", "le", "lerp", "log2", "log10", "log_softmax", "logical_and", "logical_not",
    "logical_or", "lt", "masked_select", "max", "maximum", "mean", "min", "minimum", "mm", "mul",
    "mv", "narrow", "ne", "neg", "nonzero", "outer", "pow", "prod", "reciprocal",
    "repeat_interleave", "softmax", "square", "std", "sub", "sum", "t", "tan", "unflatten", "var",
]  # fmt: skip


def in_place(function: Function) -> Function:
    """`function`, but it writes its result to its first argument."""

    @functools.wraps(function)
    def changing(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old = input.clone() if mode.grad else input  # which the gradient may need
        return input.copy_(function(old, *args, **kwargs))

    return changing


def narrowed(a: Any, b: Any) -> tuple[Any, Any]:
    """A tensor with no axes acts as a number does: it leaves the other's dtype as wide as it is."""
    is_one_a_number = (
        isinstance(a, Tensor) and isinstance(b, Tensor) and (a.ndim > 0) != (b.ndim > 0)
    )
    if is_one_a_number and _RANKS[a.dtype.kind] == _RANKS[b.dtype.kind]:
        return (a, b.to(a.dtype)) if a.ndim else (a.to(b.dtype), b)
    return a, b


def shared_or_read_only(view: Tensor, base: Tensor) -> Tensor:
    """Where PyTorch promises a view and needle has made a copy, a write to it would be lost."""
    return view if share_memory(view, base) else ops.broadcast_to(view, view.shape)


def _with_dtype(reduce: Any) -> Function:
    def reducing(input: Tensor, dim: Axes = None, *args: Any, dtype: Any = None, **kw: Any) -> Any:
        dim = kw.pop("axis", None) if dim is None else dim
        if isinstance(dim, tuple | list) and not dim:  # needle reads no axis, and PyTorch all
            raise ValueError(f"dim={dim} is ambiguous; omit it for all axes")
        if dtype is None:
            return reduce(input, dim, *args, **kw)
        return reduce(input.to(dtype), dim, *args, **kw).to(dtype)

    return reducing


sum, mean, prod, cumsum = map(_with_dtype, (ops.sum, ops.mean, ops.prod, ops.cumsum))
softmax, log_softmax = _with_dtype(ops.softmax), _with_dtype(ops.log_softmax)


def _with_pair_for_axis(extreme: Function) -> Function:
    """To PyTorch, `axis` is `dim`, and gives the indices too."""
    return lambda input, *args, axis=None, **kwargs: extreme(
        input, *args, **kwargs, **({} if axis is None else {"dim": axis})
    )


max, min = _with_pair_for_axis(ops.max), _with_pair_for_axis(ops.min)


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
    size = abs(input) // abs(other)
    return ops.where((input < 0) != (other < 0), -size, size)


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    input, min = narrowed(input, min)
    input, max = narrowed(input, max)
    return ops.clip(input, min, max)


clip = clamp


def einsum(equation: str, *operands: Any) -> Tensor:
    result = ops.einsum(equation, *operands)
    given, _, kept = equation.replace(" ", "").partition("->")
    is_view = set(given) == set(kept) and isinstance(operands[0], Tensor)  # as "ii->i" is
    return shared_or_read_only(result, operands[0]) if is_view else result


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
log2: Function = lambda input: ops.log(input) / math.log(2)
log10: Function = lambda input: ops.log(input) / math.log(10)
clamp_min: Function = lambda input, min: clamp(input, min=min)
clamp_max: Function = lambda input, max: clamp(input, max=max)
maximum: Function = lambda input, other: ops.maximum(*narrowed(input, other))
minimum: Function = lambda input, other: ops.minimum(*narrowed(input, other))
lerp: Function = lambda input, end, weight: input + weight * (end - input)
outer: Function = lambda input, vec2: mm(input[:, None], vec2[None])
addcmul: Function = lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 * tensor2
addcdiv: Function = lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 / tensor2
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


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return _along("index_select", input, dim, index.flatten().long())


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = np.broadcast_shapes(input.shape, mask.shape)
    return input.broadcast_to(shape)[mask.broadcast_to(shape)]


def nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    places = input.new_tensor(np.argwhere(values_for("nonzero()", input)), dtype=np.int64)
    return places.unbind(1) if as_tuple else places


def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    if dim is None:
        input, dim = input.flatten(), 0
    counts = repeats.tolist() if isinstance(repeats, Tensor) else repeats
    return _along("repeat_interleave", input, dim, np.arange(input.shape[dim]).repeat(counts))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = as_axis("unflatten", dim, input.ndim)
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


@_with_dtype
def cumprod(input: Tensor, dim: int) -> Tensor:
    """Each round doubles the number of factors that every element holds."""
    x = (input if input.dtype.kind == "f" else input.long()).clone()
    n, step = x.shape[dim], 1
    while step < n:
        later = narrow(x, dim, step, n - step) * narrow(x, dim, 0, n - step)
        x, step = ops.cat([narrow(x, dim, 0, step), later], dim), step * 2
    return x


def expand(input: Tensor, *sizes: Sizes) -> Tensor:
    wanted = as_shape(*sizes)
    own = (1,) * (len(wanted) - input.ndim) + input.shape
    shape = tuple(old if n == -1 else n for n, old in zip(wanted, own, strict=False))
    # A broadcast is read-only, and one that repeats nothing need not be.
    return input.reshape(shape) if shape == own else input.broadcast_to(shape)
