"""`save` and `load`. See docs/pytorch-files.md."""

import io
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from needle.serialization import write_file
from needle.serialization.pytorch_reader import is_pytorch_file
from needle.torch.absent import explain_missing_names, lacks
from needle.torch.serialization import checkpoints, reader, writer

__all__ = ["add_safe_globals", "load", "safe_globals", "save"]
explain_missing_names(__name__)


def _check_module(pickle_module: Any) -> None:
    if pickle_module not in (None, pickle):
        raise NotImplementedError(lacks("a pickle_module other than pickle"))


def save(
    obj: Any,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write PyTorch's zip format, or safetensors if the path ends in ".safetensors".

    A path is replaced in one step: if this fails or is killed, the old file is still there.
    """
    _check_module(pickle_module)
    if not isinstance(f, str | os.PathLike):
        for chunk in writer.chunks(obj):
            f.write(bytes(chunk))  # the file may keep it
        f.flush()
    elif Path(f).suffix == ".safetensors":
        checkpoints.save(obj, f)
    else:
        write_file(f, writer.chunks(obj))


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Read PyTorch's formats or safetensors. Unless `weights_only=False`, no file can run code."""
    _check_module(pickle_module)
    kind = reader.Reader if weights_only is None or weights_only else reader.TrustingReader
    if isinstance(f, str | os.PathLike):
        with open(f, "rb") as file:
            if is_pytorch_file(file):
                return kind(file, map_location, pickle_load_args).read(f)
        return checkpoints.load(f, reader.device_for("cpu", map_location))
    if isinstance(f, io.TextIOBase):
        raise TypeError("torch.load reads bytes: open the file with the mode 'rb'")
    stream = f if hasattr(f, "seekable") and f.seekable() else io.BytesIO(f.read())
    if is_pytorch_file(stream):
        return kind(stream, map_location, pickle_load_args).read(getattr(f, "name", "the file"))
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "checkpoint"), "wb") as copy:
            shutil.copyfileobj(stream, copy)
        if not path.stat().st_size:
            raise ValueError("cannot load the file: it is empty, or needs a seek(0) after saving")
        return load(path, map_location)


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` call these classes and functions by default. An item may be (class, its name)."""
    for item in safe_globals:
        found, name = item if isinstance(item, tuple) else (item, None)
        reader.safe_classes[name or f"{found.__module__}.{found.__qualname__}"] = found


@contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, within a `with` block."""
    before = dict(reader.safe_classes)
    add_safe_globals(safe_globals)
    try:
        yield
    finally:
        reader.safe_classes.clear()
        reader.safe_classes.update(before)
