"""The library's `safetensors.torch`, whose own code reaches into PyTorch's storages."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

import needle as ndl
from needle.autograd.interop import values_for
from needle.backend import Device, HostArray
from needle.serialization import write_file
from needle.torch.absent import explain_missing_names
from needle.torch.serialization.reader import device_for
from needle.torch.serialization.storages import bounds, overlapping
from needle.torch.tensors import Tensor, adopt, tensor
from needle.utils import safetensors_io

__all__ = ["load", "load_file", "load_model", "save", "save_file", "save_model"]
explain_missing_names(__name__)

Filename = str | os.PathLike[str]
Metadata = dict[str, str] | None


@dataclass
class Slice:
    """A tensor in a mapped file. Indexing reads only that part."""

    values: HostArray
    dtype: str
    device: Device

    def get_shape(self) -> list[int]:
        return list(self.values.shape)

    def get_dtype(self) -> str:
        return self.dtype

    def __getitem__(self, key: Any) -> Tensor:
        part = np.asarray(self.values[key])
        return tensor(safetensors_io.widened(part), device=self.device)


class OpenFile:
    """What `safe_open` gives for "pt". The file is mapped, so forked workers can share it."""

    def __init__(self, filename: Filename, device: Any = "cpu", *, backend: str = "mmap") -> None:
        self._device = device_for("cpu", device)
        with open(filename, "rb") as file, _naming(filename):
            self._entries, self._metadata = safetensors_io.read_header(file)
            start = file.tell()
            self._data = np.memmap(file, np.uint8, "r")[start:]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        del self._data

    def keys(self) -> list[str]:
        return sorted(self._entries)

    def offset_keys(self) -> list[str]:
        return sorted(self.keys(), key=lambda name: self._entries[name]["data_offsets"])

    def metadata(self) -> Metadata:
        return self._metadata or None

    def get_tensor(self, name: str) -> Tensor:
        return self.get_slice(name)[...]

    def get_slice(self, name: str) -> Slice:
        entry = self._entries[name]
        data = self._data[slice(*entry["data_offsets"])]
        values = np.frombuffer(data, safetensors_io.stored_dtype(name, entry))
        return Slice(values.reshape(entry["shape"]), entry["dtype"], self._device)


@contextmanager
def _naming(filename: Filename) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {filename} as safetensors: {error}") from error


def _chunks(tensors: Mapping[str, Any], metadata: Metadata) -> Iterator[bytes | memoryview]:
    for name, x in tensors.items():
        if not isinstance(name, str) or not isinstance(x, ndl.Tensor) or name == "__metadata__":
            raise ValueError(f"safetensors holds tensors by name, not {name!r}: {x!r:.60}")
    if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
        raise TypeError(f"the metadata must map strings to strings, not be {metadata!r:.60}")
    arrays = {name: values_for("save", tensors[name]) for name in sorted(tensors)}
    return safetensors_io.chunks(arrays, metadata or {})


def save(tensors: Mapping[str, Tensor], metadata: Metadata = None) -> bytes:
    return b"".join(map(bytes, _chunks(tensors, metadata)))


def save_file(tensors: Mapping[str, Tensor], filename: Filename, metadata: Metadata = None) -> None:
    write_file(filename, _chunks(tensors, metadata))


def load(data: bytes) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data")).write_bytes(data)
        return load_file(path)


def load_file(filename: Filename, device: Any = "cpu", *, backend: str = "mmap") -> dict[str, Any]:
    target = device_for("cpu", device)
    with _naming(filename):
        arrays, _ = safetensors_io.read(filename, ndl.cpu().empty)
    return {name: adopt(ndl.from_numpy(a, target)) for name, a in arrays.items()}


def _tied(state: Mapping[str, Tensor], preferred: Any = ()) -> dict[str, str]:
    """Maps each name whose values all lie within another tensor to the name of that one."""
    tensors = {name: x.detach() for name, x in state.items() if x.numel()}
    names = {id(x): name for name, x in tensors.items()}
    tied: dict[str, str] = {}
    for group in overlapping(tensors.values()):
        size = max(bounds(x)[1] for x in group) - bounds(group[0])[0]
        whole = [names[id(x)] for x in group if x.numel() * x.dtype.itemsize == size]
        if kept := min(whole, key=lambda name: (name not in preferred, name), default=None):
            tied |= {names[id(x)]: kept for x in group if names[id(x)] != kept}
    return tied


def save_model(
    model: Any, filename: Filename, metadata: Metadata = None, force_contiguous: bool = True
) -> None:
    """Save the state, with tied weights once. The metadata says which name each other one has."""
    tied = _tied(state := model.state_dict())
    kept = {name: x for name, x in state.items() if name not in tied}
    save_file(kept, filename, tied | (metadata or {}))


def load_model(
    model: Any,
    filename: Filename,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Load what `save_model` wrote. Returns the missing names and the unexpected ones."""
    state = load_file(filename, device)
    tied = _tied(model.state_dict(), state)
    missing, unexpected = model.load_state_dict(state, strict=False)
    missing, unexpected = set(missing) - tied.keys(), unexpected + sorted(tied.keys() & state)
    if strict and (missing or unexpected):
        raise RuntimeError(
            f"{filename} does not fit this model: it lacks {sorted(missing)}, "
            f"and has the unexpected {unexpected}"
        )
    return missing, unexpected
