"""Checkpoints, as safetensors files. PyTorch's files load too. Loading never runs code.

Format 1: each array is stored under its path in the state, joined with "/". The metadata holds
"needle_format": "1", and in "needle_state" the nesting as JSON, where a container or an array is
one of {"dict": [[key, value], ...]}, {"list": [...]}, {"tuple": [...]} and {"tensor": name}, or
{"foreign": name} for an array that may not have needle's layout. A Counter has "counter" in the
place of "dict".
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.autograd.tensor import wrap
from needle.backend import HostArray, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import as_host_array
from needle.ops.factories import from_numpy
from needle.serialization import pytorch_reader
from needle.utils import safetensors_io
from needle.utils.files import replace_file

FORMAT = "1"


class ForeignTensor(Tensor):
    """A tensor that may not have needle's layout, as one from a file that needle did not write."""


def _foreign(x: Tensor) -> Tensor:
    return wrap(x.cached_data, x.device, ForeignTensor)


def _encode(value: Any, name: str, arrays: dict[str, HostArray]) -> Any:
    def child(key: Any, item: Any) -> Any:
        if not isinstance(key, str | int):
            raise TypeError(f"save: a key must be a string or an integer, not {key!r}")
        return _encode(item, f"{name}/{key}" if name else str(key), arrays)

    if isinstance(value, Tensor | np.ndarray):
        while name in arrays or name in ("", "__metadata__"):
            name += "_"
        values = value.detach() if isinstance(value, Tensor) else value
        arrays[name] = as_host_array(values)
        # Saving a numpy matrix does not make it one of needle's Linear weights.
        is_matrix = isinstance(value, np.ndarray) and value.ndim == 2
        return {"foreign" if is_matrix or isinstance(value, ForeignTensor) else "tensor": name}
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, Counter) else "dict"  # whose `update` differs
        return {kind: [[key, child(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [child(*pair) for pair in enumerate(value)]}
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    hint = "; save its state_dict()" if hasattr(value, "state_dict") else ""
    raise TypeError(f"save: cannot store the {type(value).__name__} at {name or 'the top'}{hint}")


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"tensor": str(name)} if name in tensors:
            return tensors[name]
        case {"foreign": str(name)} if name in tensors:
            return _foreign(tensors[name])
        case {"dict": list(items)}:
            return {key: _decode(item, tensors) for key, item in items}
        case {"counter": list(items)}:
            return Counter(_decode({"dict": items}, tensors))
        case {"list": list(items)}:
            return [_decode(item, tensors) for item in items]
        case {"tuple": list(items)}:
            return tuple(_decode(item, tensors) for item in items)
        case None | str() | int() | float():
            return value
    raise ValueError(f"its metadata has the bad entry {value!r:.60}")


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write a checkpoint to `path`, as a safetensors file.

    `state` holds tensors, arrays, numbers and strings, nested in dicts, lists and tuples. The file
    is replaced atomically: if saving fails or is killed, the old file is still whole.
    """
    save_with_metadata(state, {}, path)


def save_with_metadata(state: Any, extra: dict[str, str], path: str | os.PathLike[str]) -> None:
    arrays: dict[str, HostArray] = {}
    nesting = json.dumps(_encode(state, "", arrays))
    metadata = extra | {"needle_format": FORMAT, "needle_state": nesting}
    write_file(path, safetensors_io.chunks(arrays, metadata))


def write_file(path: str | os.PathLike[str], chunks: Iterable[bytes | memoryview]) -> None:
    """Replace the file, or the one that it links to, in one step."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    try:
        replace_file(target, chunks)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def load(path: str | os.PathLike[str], device: DeviceLike = None) -> Any:
    """Read a checkpoint that `save` or `torch.save` wrote. Arrays come back as tensors on `device`.

    Any other safetensors file gives a flat dict, and half precision becomes float32. Loading never
    runs code from the file.
    """
    with open(path, "rb") as file:
        if pytorch_reader.is_pytorch_file(file):
            return pytorch_reader.Reader(file, ForeignTensor, devices.device(device)).read(path)
    return load_with_metadata(path, device)[0]


def load_with_metadata(
    path: str | os.PathLike[str], device: DeviceLike = None
) -> tuple[Any, dict[str, str]]:
    device = devices.device(device)
    try:
        arrays, metadata = safetensors_io.read(path, devices.cpu().empty)
        tensors = {name: from_numpy(a, device) for name, a in arrays.items()}
        if (version := metadata.get("needle_format")) is None:
            return {name: _foreign(x) for name, x in tensors.items()}, metadata
        if version != FORMAT:
            raise ValueError(f"it has format {version!r}, and this needle reads format {FORMAT}")
        return _decode(json.loads(metadata.get("needle_state", "")), tensors), metadata
    except (ValueError, TypeError, AttributeError, RecursionError) as e:
        raise ValueError(f"cannot load {path} as a safetensors checkpoint: {e}") from e


def _shape(value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(value, Tensor) else np.shape(value)


def check_shapes(what: str, expected: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raise unless `given` has exactly the keys of `expected`, with values of the same shapes."""
    problems = [f"{key} is missing" for key in expected if key not in given]
    problems += [f"{key} is not expected" for key in given if key not in expected]
    problems += [
        f"{key} has shape {tuple(shape)}, not {value.shape}"
        for key, value in expected.items()
        if key in given and (shape := _shape(given[key])) != value.shape
    ]
    if problems:
        raise ValueError(f"the state does not fit this {what}: {'; '.join(problems)}")
