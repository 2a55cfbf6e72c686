"""Which tensors of a checkpoint share memory, so that they share it again once it is loaded."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

import needle as ndl
from needle.backend.shapes import repeats
from needle.torch.tensors import as_tensor


def describe(leaves: list[Any]) -> dict[str, Any]:
    """Under "same", pairs of positions that hold one object. Under "blocks", each range of memory
    that tensors overlap in: its size, and each one's position, offset and strides, in bytes.
    """
    first: dict[int, int] = {}
    same, spans = [], []
    for i, x in enumerate(leaves):
        if isinstance(x, ndl.Tensor | np.ndarray) and first.setdefault(id(x), i) != i:
            same.append([i, first[id(x)]])
        elif isinstance(x, ndl.Tensor) and x.device.on_host and x.numel():
            spans.append((*byte_bounds(x._array), i, x._array))
    blocks: list[dict[str, Any]] = []
    start = end = 0
    for low, high, i, array in sorted(spans):
        if low >= end:
            start = low
            blocks.append({"views": []})
        end = max(end, high)
        blocks[-1]["size"] = end - start
        blocks[-1]["views"].append([i, array.ctypes.data - start, array.strides])
    blocks = [block for block in blocks if len(block["views"]) > 1]
    return {"same": same, "blocks": blocks} if same or blocks else {}


def restore(leaves: list[Any], sharing: dict[str, Any]) -> list[Any]:
    """`leaves`, which have a copy each, with the sharing that `describe` found."""
    for block in sharing["blocks"]:
        dtype = leaves[block["views"][0][0]].dtype
        memory = np.zeros(-(-block["size"] // dtype.itemsize), dtype)
        for i, offset, strides in block["views"]:
            x = leaves[i]
            view: Any = np.ndarray(x.shape, x.dtype, memory, offset, strides)  # which checks bounds
            view[...] = x.detach().numpy()
            view.setflags(write=not repeats(x.shape, strides))
            x.data = as_tensor(view)
    same = dict(sharing["same"])
    return [leaves[same.get(i, i)] for i in range(len(leaves))]
