"""`save` and `load`, on needle's safetensors checkpoints."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import needle as ndl
from needle.serialization import ForeignTensor, load_with_metadata, save_with_metadata
from needle.torch import hardware, sharing
from needle.torch.nn.module import Parameter
from needle.torch.tensors import as_tensor
from needle.utils import trees
from needle.utils.safetensors_io import is_pickle

# What is more than a plain tensor is stored as {marker: values}, and restored by this function.
_MARKERS: dict[str, Any] = {
    "__ndarray__": lambda x: x.numpy(),
    "__parameter__": Parameter,
    "__frozen_parameter__": lambda x: Parameter(x, requires_grad=False),
    "__requires_grad__": lambda x: x.requires_grad_(),
}
# Every tensor is stored whole. If some share memory, this entry of the metadata says how.
_SHARING = "needle_sharing"


def _with_dicts(x: Any) -> Any:
    """Any other mapping is loaded as a dict, and its leaves must be counted as a dict's are."""
    return trees.map_leaves(_with_dicts, dict(x)) if isinstance(x, Mapping) else x


def _marked(x: Any) -> Any:
    if not isinstance(x, ndl.Tensor):
        return {"__ndarray__": x} if isinstance(x, np.ndarray) else x
    values = x.detach()
    values.__class__ = ForeignTensor  # which tells needle's own modules to ask for the layout
    if isinstance(x, Parameter):
        return {"__parameter__" if x.requires_grad else "__frozen_parameter__": values}
    return {"__requires_grad__": values} if x.requires_grad else values


def _restored(x: Any) -> Any:
    if isinstance(x, dict):
        items = {key: _restored(value) for key, value in x.items()}
        marker = next(iter(x)) if len(x) == 1 else None
        return _MARKERS[marker](items[marker]) if marker in _MARKERS else items
    if isinstance(x, list | tuple):
        return type(x)(map(_restored, x))
    return as_tensor(x.detach()) if isinstance(x, ndl.Tensor) else x


def save(obj: Any, f: Any) -> None:
    """Write tensors, arrays, numbers and strings, in dicts and lists, to a path or an open file."""
    if isinstance(f, str | os.PathLike):
        obj = trees.map_leaves(_with_dicts, obj)
        shared = sharing.describe(trees.leaves(obj))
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
    if isinstance(map_location, str | hardware.device):  # a dict or a function moves from a GPU
        hardware.usable(map_location)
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
    state, metadata = load_with_metadata(f)
    obj = _restored(state)
    if _SHARING not in metadata:
        return obj
    try:
        shared = json.loads(metadata[_SHARING])
        return trees.with_leaves(obj, sharing.restore(trees.leaves(obj), shared))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {f}: its entry {_SHARING} is damaged: {error}") from error
