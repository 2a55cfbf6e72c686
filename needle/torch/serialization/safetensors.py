"""The library's `safetensors.torch`, whose own code reaches into PyTorch's storages."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import needle as ndl
from needle.autograd.interop import values_for
from needle.serialization import write_file
from needle.torch.absent import explain_missing_names
from needle.torch.serialization.reader import device_for
from needle.torch.serialization.storages import bounds, overlapping
from needle.torch.tensors import Tensor, adopt
from needle.utils import safetensors_io

__all__ = ["load", "load_file", "load_model", "save", "save_file", "save_model"]
explain_missing_names(__name__)

Filename = str | os.PathLike[str]
Metadata = dict[str, str] | None


class Slice:
    """A tensor that has not been read yet. Indexing reads all of it, and keeps the part."""

    def __init__(self, file: "OpenFile", name: str) -> None:
        self.file, self.name, self.entry = file, name, file.reader.entries[name]

    def get_shape(self) -> list[int]:
        return list(self.entry["shape"])

    def get_dtype(self) -> str:
        return str(self.entry["dtype"])

    def __getitem__(self, key: Any) -> Tensor:
        return self.file.get_tensor(self.name)[key].clone()


class OpenFile:
    """What `safe_open` gives for the framework "pt"."""

    def __init__(self, filename: Filename, device: Any = "cpu", *, backend: str = "mmap") -> None:
        self.device = device_for("cpu", device)
        try:
            self.reader = safetensors_io.Reader(filename)
        except ValueError as error:
            raise ValueError(f"cannot load {filename} as safetensors: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.reader.close()

    def keys(self) -> list[str]:
        return sorted(self.reader.entries)

    def offset_keys(self) -> list[str]:
        return sorted(self.keys(), key=lambda name: self.reader.entries[name]["data_offsets"])

    def metadata(self) -> Metadata:
        return self.reader.metadata or None

    def get_tensor(self, name: str) -> Tensor:
        x: Tensor = adopt(ndl.from_numpy(self.reader.array(name, ndl.cpu().empty), self.device))
        return x

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def get_slice(self, name: str) -> Slice:
        return Slice(self, name)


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
    with OpenFile(filename, device) as file:
        return file.get_tensors()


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
