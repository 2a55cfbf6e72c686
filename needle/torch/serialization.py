"""`save` and `load`, on needle's safetensors checkpoints."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import needle as ndl
from needle.autograd.tensor import wrap
from needle.backend.steps import ref_to
from needle.fusion.ir import span
from needle.serialization import ForeignTensor, load_with_metadata, save_with_metadata
from needle.torch import devices, layouts
from needle.torch.nn.module import Parameter
from needle.torch.tensors import alias_as, as_tensor
from needle.utils import trees
from needle.utils.safetensors_io import is_pickle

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


def save(obj: Any, f: Any) -> None:
    """Write tensors, arrays, numbers and strings, in dicts and lists, to a path or an open file."""
    if isinstance(f, str | os.PathLike):
        obj = trees.map_leaves(_with_dicts, obj)
        shared = _describe_sharing(trees.leaves(obj))
        metadata = {_SHARING: json.dumps(shared)} if shared else {}
        return save_with_metadata(trees.map_leaves(_marked, obj), metadata, f)
    with tempfile.TemporaryDirectory() as folder:
        save(obj, copy := Path(folder, "checkpoint"))
        f.write(copy.read_bytes())
        f.flush()


def load(f: Any, map_location: Any = None, *, weights_only: Any = None, mmap: Any = None) -> Any:
    """Read what `save` wrote, or any safetensors file. No file can run code."""
    if not isinstance(f, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, "checkpoint")).write_bytes(f.read())
            return load(copy, map_location)
    # A checkpoint names no device, so a dict or a function has nothing to map.
    device = (
        devices.usable(map_location) if isinstance(map_location, str | devices.device) else None
    )
    with open(f, "rb") as file:
        pickled = is_pickle(file)
    if pickled:
        raise ValueError(
            f"{f} is a pickle, which can run code, and needle reads only safetensors. "
            "Convert it where PyTorch is installed:\n"
            "    import torch, safetensors.torch\n"
            f"    safetensors.torch.save_file({{k: v.clone().contiguous() for k, v in "
            f"torch.load({str(f)!r}).items()}}, 'weights.safetensors')"
        )
    state, metadata = load_with_metadata(f, device)
    obj = _restored(state)
    if _SHARING not in metadata:
        return obj
    try:
        shared = json.loads(metadata[_SHARING])
        return trees.with_leaves(obj, _restore_sharing(trees.leaves(obj), shared))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {f}: its entry {_SHARING} is damaged: {error}") from error


def _describe_sharing(leaves: list[Any]) -> dict[str, Any]:
    """Record which leaves share memory, so that they share it again after loading.

    "same" has pairs of positions that hold one object. "blocks" has each range of memory in which
    tensors overlap: its size, and each tensor's position, offset and strides, in bytes.
    """
    first: dict[int, int] = {}
    same, spans = [], []
    for i, x in enumerate(leaves):
        if isinstance(x, ndl.Tensor | np.ndarray) and first.setdefault(id(x), i) != i:
            same.append([i, first[id(x)]])
        elif isinstance(x, ndl.Tensor) and x.numel():  # CUDA's addresses are apart from the host's
            address = x.device.storage.address(x._array)
            spans.append((*span(ref_to(x._array, 0, address)), i, address, x._array.strides))
    blocks: list[dict[str, Any]] = []
    start = end = 0
    for low, high, i, address, strides in sorted(spans):
        if low >= end:
            start = low
            blocks.append({"views": []})
        end = max(end, high)
        blocks[-1]["size"] = end - start
        blocks[-1]["views"].append([i, address - start, strides])
    blocks = [block for block in blocks if len(block["views"]) > 1]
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
