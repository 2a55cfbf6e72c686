"""CIFAR's batch files, in the binary version and in the Python version, which is pickled."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from needle.backend import HostArray

PLANES = 3, 32, 32
_CONSTRUCTORS = "_frombuffer", "_reconstruct", "dtype", "ndarray"


class _Inert:
    """Stands in for numpy's constructors, and only keeps what a pickle gives them."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """It imports nothing, so no file can run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name in _CONSTRUCTORS:
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, encoding: text
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")


def _images(array: _Inert) -> HostArray:
    if array.state is None:  # protocol 5
        data, dtype, _, order = array.args
    else:
        *_, dtype, is_fortran, data = array.state
        order = "F" if is_fortran else "C"
    if (dtype.args[0], order) != ("u1", "C"):
        raise ValueError("its pixels are not rows of uint8")
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, np.uint8).reshape(-1, *PLANES)


def read_entries(path: Path, *keys: str) -> list[Any]:
    """These entries of a pickled dict. "data" is (n, 3, 32, 32) uint8 images."""
    with open(path, "rb") as file:
        try:
            entries = _Unpickler(file, encoding="latin1").load()
            entries.setdefault("labels", entries.get("fine_labels"))  # CIFAR-100's name
            return [_images(entries[key]) if key == "data" else list(entries[key]) for key in keys]
        except Exception as error:  # a damaged pickle can raise almost any
            raise ValueError(
                f"{path} is damaged, or not a CIFAR file ({error!r}); delete it and download again"
            ) from error


def read_batch(path: Path) -> tuple[HostArray, list[int]]:
    """(n, 3, 32, 32) uint8 images, and their labels."""
    if path.suffix == ".bin":
        rows = np.fromfile(path, [("label", np.uint8), ("image", np.uint8, PLANES)])
        if not 0 < rows.nbytes == path.stat().st_size:
            raise ValueError(
                f"{path} is truncated: it must hold whole rows of {rows.itemsize} bytes"
            )
        return rows["image"], rows["label"].tolist()
    images, labels = read_entries(path, "data", "labels")
    if len(images) != len(labels):
        raise ValueError(f"{path} has {len(images)} images, but {len(labels)} labels")
    return images, labels
