"""`save` and `load` for safetensors files, as needle's checkpoints."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import needle as ndl
from needle.autograd.tensor import wrap
from needle.backend import Device
from needle.serialization import ForeignTensor, load_with_metadata, save_with_metadata
from needle.torch import layouts
from needle.torch.nn.module import Parameter
from needle.torch.serialization.storages import address, bounds, overlapping
from needle.torch.tensors import alias_as, as_tensor
from needle.utils import trees

# An array, a Parameter or a tensor that requires a gradient is stored as {marker: values}.
# This maps each marker to the function that restores it.
_MARKERS: dict[str, Any] = {
    "__ndarray__": lambda x: x.numpy(),
    "__parameter__": Parameter,
    "__frozen_parameter__": lambda x: Parameter(x, requires_grad=False),
    "__requires_grad__": lambda x: x.requires_grad_(),
}
# Every tensor is stored whole. If some share memory, this entry of the metadata says how.
_SHARING = "needle_sharing"


def _with_dicts(x: Any) -> Any:
    """Convert every mapping to a dict, as loading does, so that the leaves are numbered alike."""
    return trees.map_leaves(_with_dicts, dict(x)) if isinstance(x, Mapping) else x


def _marked(x: Any) -> Any:
    if not isinstance(x, ndl.Tensor):
        return {"__ndarray__": x} if isinstance(x, np.ndarray) else x
    values = alias_as(ForeignTensor, x)  # so that needle's own modules ask for the layout
    if isinstance(x, Parameter):
        return {"__parameter__" if x.requires_grad else "__frozen_parameter__": values}
    return {"__requires_grad__": values} if x.requires_grad else values


def _restored(x: Any) -> Any:
    if isinstance(x, dict):
        items = {key: _restored(value) for key, value in x.items()}
        marker = next(iter(x)) if len(x) == 1 else None
        return _MARKERS[marker](items[marker]) if marker in _MARKERS else type(x)(items)
    if isinstance(x, list | tuple):
        return type(x)(map(_restored, x))
    return as_tensor(x.detach()) if isinstance(x, ndl.Tensor) else x


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    obj = trees.map_leaves(_with_dicts, obj)
    shared = _describe_sharing(trees.leaves(obj))
    metadata = {_SHARING: json.dumps(shared)} if shared else {}
    save_with_metadata(trees.map_leaves(_marked, obj), metadata, path)


def load(path: str | os.PathLike[str], device: Device) -> Any:
    state, metadata = load_with_metadata(path, device)
    obj = _restored(state)
    if _SHARING not in metadata:
        return obj
    try:
        shared = json.loads(metadata[_SHARING])
        return trees.with_leaves(obj, _restore_sharing(trees.leaves(obj), shared))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {path}: its {_SHARING} is damaged: {error}") from error


def _describe_sharing(leaves: list[Any]) -> dict[str, Any]:
    """Record which leaves share memory, so that they share it again after loading.

    "same" has pairs of positions that hold one object. "blocks" has each range of memory in which
    tensors overlap: its size, and each tensor's position, offset and strides, in bytes.
    """
    first: dict[int, int] = {}
    same, tensors, blocks = [], [], []
    for i, x in enumerate(leaves):
        if isinstance(x, ndl.Tensor | np.ndarray) and first.setdefault(id(x), i) != i:
            same.append([i, first[id(x)]])
        elif isinstance(x, ndl.Tensor) and x.numel():
            tensors.append(x)
    for group in overlapping(tensors):
        if len(group) > 1:
            start, end = bounds(group[0])[0], max(bounds(x)[1] for x in group)
            views = [[first[id(x)], address(x) - start, x._array.strides] for x in group]
            blocks.append({"views": views, "size": end - start})
    return {"same": same, "blocks": blocks} if same or blocks else {}


def _restore_sharing(leaves: list[Any], sharing: dict[str, Any]) -> list[Any]:
    """Make the loaded leaves, which are separate copies, share memory as described."""
    for block in sharing["blocks"]:
        memory, views = np.zeros(-(-block["size"] // 8), np.int64), []
        for i, offset, strides in block["views"]:
            x = leaves[i]
            view: Any = np.ndarray(x.shape, x.dtype, memory, offset, strides)  # which checks bounds
            view[...] = x.detach().numpy()
            if view.flags.aligned:
                views.append((x, view.strides, offset))
        kinds = {(x.dtype, x.device) for x, _, _ in views}
        placed = {dtype: ndl.from_numpy(memory.view(dtype), on)._array for dtype, on in kinds}
        for x, strides, offset in views:
            array = x.device.storage.view(placed[x.dtype], x.shape, strides, offset)
            x.data = as_tensor(layouts.strided(wrap(array, x.device)))
    same = dict(sharing["same"])
    return [leaves[same.get(i, i)] for i in range(len(leaves))]
