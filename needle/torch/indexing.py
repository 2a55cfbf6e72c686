"""Turns a key with PyTorch's meaning into one with numpy's, which needle follows."""

from typing import Any

import numpy as np

from needle.autograd import Tensor

_LISTS = Tensor, np.ndarray, list, tuple, range
_ALL = slice(None)


def _part(part: Any) -> Any:
    """uint8 is a mask, and an integer tensor with no axes is an int, which gives a view."""
    if not isinstance(part, Tensor | np.ndarray):
        return np.asarray(part) if isinstance(part, _LISTS) and len(part) else part
    if part.dtype == np.uint8:
        return part != 0
    return int(part) if part.ndim == 0 and part.dtype.kind in "iu" else part


def _is_int(part: Any) -> bool:
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _axes_taken(part: Any) -> int:
    return part.ndim if getattr(part, "dtype", None) == np.bool_ else 1


def as_numpy_would(x: Tensor, key: Any) -> tuple[Tensor, Any]:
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
