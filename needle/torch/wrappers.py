"""What turns one of needle's functions into PyTorch's: a type, a form in place, and keywords."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, overload

import needle as ndl
from needle.autograd.modes import is_in_graph
from needle.autograd.tuples import as_tuple
from needle.ops.inplace import Update
from needle.torch.dtypes import KINDS

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor

P = ParamSpec("P")

# Keywords that PyTorch takes, each with the name that a function here may have for it.
_SYNONYMS = {
    "axis": "dim", "keepdims": "keepdim", "input": "a", "other": "b", "size": "shape",
    "split_size": "sizes", "split_size_or_sections": "sizes",
}  # fmt: skip


@overload
def retyped(function: Callable[P, ndl.Tensor]) -> Callable[P, Tensor]: ...
@overload
def retyped(function: Callable[P, object]) -> Callable[P, Any]: ...
def retyped(function: Any) -> Any:
    """`function` itself. A type checker learns that it returns this package's Tensor."""
    return function


def renamed(function: Any, module: str, qualname: str) -> Any:
    """Give a closure the name by which pickle looks it up."""
    function.__module__, function.__qualname__ = module, qualname
    function.__name__ = qualname.rpartition(".")[2]
    return function


def _check_holds(target: ndl.Tensor, result: ndl.Tensor) -> None:
    old, new = target._array.dtype.kind, result._array.dtype.kind
    if KINDS[new] > KINDS[old]:
        raise TypeError(f"the result is {result.dtype}, and its destination holds {target.dtype}")


def in_place(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`function`, but it writes its result to its first argument."""

    @functools.wraps(function)
    def wrapper(input: Any, *args: Any, **kwargs: Any) -> Any:
        in_graph = is_in_graph(input, *args, *kwargs.values())
        old = input.clone() if in_graph else input  # the gradient may need the old values
        result = function(old, *args, **kwargs)
        _check_holds(input, result)
        return input.copy_(result)

    return wrapper  # type: ignore[return-value]


def with_keywords(function: Callable[..., Any], is_factory: bool = False) -> Callable[..., Any]:
    """`function`, which also takes `out=`, and the synonyms of its keywords."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    synonyms = {a: b for a, b in _SYNONYMS.items() if b in names and a not in names}
    unusual, takes_dtype = frozenset({"out", *synonyms}), is_factory or "dtype" in names

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        if unusual.isdisjoint(kwargs):
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        if takes_dtype and isinstance(out, ndl.Tensor) and kwargs.get("dtype") is None:
            kwargs["dtype"] = out.dtype
        translated = {synonyms[name]: kwargs.pop(name) for name in synonyms if name in kwargs}
        result = function(*args, **kwargs, **translated)
        return result if out is None else _written_to(out, result)

    return wrapper


def _written_to(out: Any, result: Any) -> Any:
    """Copy a result, or each of a tuple of them. An `out` with no elements takes its shape."""
    if isinstance(result, tuple):
        written = [_written_to(*pair) for pair in zip(as_tuple(out), result, strict=True)]
        return getattr(result, "_make", tuple)(written)
    if is_in_graph(out, result):
        raise RuntimeError("out= takes no part in the graph; assign the result, or use no_grad")
    _check_holds(out, result)
    if out._array.shape == result._array.shape:
        Update("copy")(out, result)
    elif out.numel():
        raise ValueError(f"out= has the shape {out.shape}, and the result {result.shape}")
    else:
        out.data = result.to(out, copy=True)
    return out
