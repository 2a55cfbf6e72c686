"""Streams arrays to and from a safetensors file.

The file is the header's length, a JSON header, and the arrays' bytes. The safetensors library
checks a file here, but moves no data: it would copy them, and abort if memory ran out.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

# How each dtype is stored. numpy lacks BF16, which is the upper half of a float32.
_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "|b1",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "|i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "|u1",
}  # fmt: skip
_NAMES = {code: name for name, code in _DTYPES.items() if name != "BF16"}
MAX_HEADER_BYTES = 100_000_000  # the format's limit
CHUNK_ELEMENTS = 1 << 18


def chunks(
    arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """The file's bytes. Each chunk is valid until the next is taken."""
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so all are aligned
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, a in widest_first:
        span = offset, offset + a.nbytes
        entries[name] = {"dtype": _NAMES[a.dtype.str], "shape": a.shape, "data_offsets": span}
        offset += a.nbytes
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError("save: the state has over 100 MB of lists and strings; store arrays")
    yield len(header).to_bytes(8, "little") + header
    for _, a in widest_first:
        pieces: Any = np.nditer(
            a, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=CHUNK_ELEMENTS
        )
        for piece in pieces:
            yield np.ascontiguousarray(piece).data


def read(
    path: str | os.PathLike[str], allocate: Allocator
) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata. Half precision widens to float32, which is exact."""
    import safetensors

    with open(path, "rb") as file:
        try:
            with safetensors.safe_open(path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise ValueError(_other_format(file) or error) from error
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata, start = entries.pop("__metadata__", None) or {}, file.tell()
        arrays = {}
        for name, entry in sorted(entries.items()):
            if (dtype := entry["dtype"]) not in _DTYPES:
                raise ValueError(
                    f"the tensor {name!r} has the dtype {dtype}; convert it to float32"
                )
            stored = np.dtype(_DTYPES[dtype])
            a = (np.empty if dtype == "F16" else allocate)(tuple(entry["shape"]), stored)
            file.seek(start + entry["data_offsets"][0])
            if file.readinto(a.reshape(-1).data) != a.nbytes:
                raise ValueError("it changed while it was being read")
            arrays[name] = _widened(a, dtype)
        return arrays, metadata


def _widened(a: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype == "BF16":
        bits = a.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return a.astype(np.float32) if dtype == "F16" else a


def _start_and_members(file: BinaryIO) -> tuple[bytes, list[str]]:
    """A file's first bytes, and the names in it if it is a zip archive."""
    file.seek(0)
    start, members = file.read(9), []
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        members = archive.namelist()
    return start, members


def is_pickle(file: BinaryIO) -> bool:
    """Whether it is a pickle, or a zip archive around one, as PyTorch writes."""
    start, members = _start_and_members(file)
    if start.endswith(b"{"):  # where a safetensors header begins
        return False
    return start.startswith(b"\x80") or any(name.endswith("data.pkl") for name in members)


def _other_format(file: BinaryIO) -> str | None:
    """What a file that is not a safetensors file is instead, and what to do with it."""
    start, members = _start_and_members(file)
    if start.startswith(b"\x93NUMPY"):
        return "it is a numpy .npy file; read it with numpy.load"
    if members and all(name.endswith(".npy") for name in members):
        return "it is a numpy .npz archive; read it with dict(numpy.load(path))"
    if start.startswith(b"\x89HDF"):
        return "it is an HDF5 file; read it with h5py"
    if is_pickle(file):
        return (
            "it is a pickle, which can run code. If PyTorch wrote it, convert it there with "
            "safetensors.torch.save_file"
        )
    return "it is a zip archive" if members else None
