"""Streams arrays to and from a safetensors file.

The file is the header's length, a JSON header, and the arrays' bytes. The safetensors library
checks a file here, but moves no data: it would copy them, and abort if memory ran out.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

BFLOAT16 = np.dtype([("bfloat16", "V2")])  # which numpy lacks: the upper half of a float32
_DTYPES: dict[str, Any] = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": BFLOAT16, "BOOL": "|b1",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "|i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "|u1",
}  # fmt: skip
_NAMES = {code: name for name, code in _DTYPES.items()}
MAX_HEADER_BYTES = 100_000_000  # the format's limit
CHUNK_ELEMENTS = 1 << 18


def chunks(
    arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """The file's bytes. Each chunk is valid until the next is taken."""
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so all are aligned
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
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
        yield from pieces(a)


def pieces(a: NDArray[Any]) -> Iterator[memoryview]:
    """The bytes of `a` in C order, a few at a time. Each piece is valid until the next is taken."""
    if a.flags.c_contiguous and 0 < a.size <= CHUNK_ELEMENTS:
        yield a.data.cast("B")
        return
    parts: Any = np.nditer(
        a, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=CHUNK_ELEMENTS
    )
    for part in parts:
        yield np.ascontiguousarray(part).data.cast("B")


def read_header(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, str]]:
    """Check the file. Return each array's entry and the metadata, and leave it at the values."""
    import safetensors

    try:
        with safetensors.safe_open(file.name, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(other_format(file) or error) from error
    entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return entries, entries.pop("__metadata__", None) or {}


def stored_dtype(name: str, entry: Mapping[str, Any]) -> np.dtype[Any]:
    if (code := entry["dtype"]) not in _DTYPES:
        raise ValueError(f"the tensor {name!r} has the dtype {code}; convert it to float32")
    return np.dtype(_DTYPES[code])


def read(
    path: str | os.PathLike[str], allocate: Allocator
) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata."""
    with open(path, "rb") as file:
        entries, metadata = read_header(file)
        start, arrays = file.tell(), {}
        for name, entry in sorted(entries.items()):
            is_half = (dtype := stored_dtype(name, entry)) in (np.float16, BFLOAT16)
            a = (np.empty if is_half else allocate)(tuple(entry["shape"]), dtype)
            file.seek(start + entry["data_offsets"][0])
            if file.readinto(a.reshape(-1).view(np.uint8).data) != a.nbytes:
                raise ValueError("it changed while it was being read")
            arrays[name] = widened(a)
        return arrays, metadata


def widened(a: NDArray[Any]) -> NDArray[Any]:
    """Half precision as float32, which is exact, and any other array as it is."""
    if a.dtype == BFLOAT16:
        bits = a.view(np.uint16).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return a.astype(np.float32) if a.dtype == np.float16 else a


def other_format(file: IO[bytes]) -> str | None:
    """What a file that is not a safetensors file is instead, and what to do with it."""
    file.seek(0)
    start, members = file.read(512), []
    with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(file) as archive:
        members = archive.namelist()
    if start[8:9] == b"{":  # where a safetensors header begins
        return None
    if start.startswith(b"\x93NUMPY"):
        return "it is a numpy .npy file; read it with numpy.load"
    if members and all(name.endswith(".npy") for name in members):
        return "it is a numpy .npz archive; read it with dict(numpy.load(path))"
    if start.startswith(b"\x89HDF"):
        return "it is an HDF5 file; read it with h5py"
    if start.startswith(b"\x80"):
        return "it is a pickle that torch.save did not write; if you trust it, use pickle.load"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the file itself with `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page; download the file itself"
    if start[257:262] == b"ustar":
        return "it is a tar archive; unpack it, or if PyTorch 0.1 wrote it, save it again there"
    return "it is a zip archive" if members else None
