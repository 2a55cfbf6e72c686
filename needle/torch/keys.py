"""PyTorch's rules for the key in `x[key]`, where they differ from numpy's."""

from typing import Any

import numpy as np

import needle as ndl

_LISTS = ndl.Tensor, np.ndarray, list, tuple, range
_ALL = slice(None)


def _as_index(part: Any) -> Any:
    """Normalize one index: uint8 is a mask, and a 0-d integer tensor is an int, giving a view."""
    if not isinstance(part, ndl.Tensor | np.ndarray):
        return np.asarray(part) if isinstance(part, _LISTS) and len(part) else part
    if part.dtype == np.uint8:
        return part != 0
    return int(part) if part.ndim == 0 and part.dtype.kind in "iu" else part


def _is_int(part: Any) -> bool:
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _axes_taken(part: Any) -> int:
    return part.ndim if getattr(part, "dtype", None) == np.bool_ else 1


def numpy_keys(key: Any) -> tuple[Any, Any]:
    """Two keys, such that numpy's `x[first][then]` is PyTorch's `x[key]`. The first may be None."""
    if isinstance(key, list) and len(key) < 32:  # PyTorch reads some short lists as tuples
        is_tuple = any(p is None or p is ... or isinstance(p, (*_LISTS, slice)) for p in key)
        key = tuple(key) if is_tuple else key
    parts = [_as_index(part) for part in (key if isinstance(key, tuple) else (key,))]
    listed = [i for i, part in enumerate(parts) if isinstance(part, _LISTS)]
    advanced = [i for i, part in enumerate(parts) if i in listed or _is_int(part)]
    if not listed or advanced[-1] - advanced[0] < len(advanced):
        return None, tuple(parts)

    # numpy treats an int as an advanced index, and so puts the last axis of x[0, :, index] first.
    # PyTorch applies the ints first.
    first: list[Any] = []
    for i, part in enumerate(parts):
        first += [_ALL] * _axes_taken(part) if i in listed else [part]
    then = [
        part if i in listed or part is ... else _ALL
        for i, part in enumerate(parts)
        if not _is_int(part)
    ]
    return tuple(first), tuple(then)
