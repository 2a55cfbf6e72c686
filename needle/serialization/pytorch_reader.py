"""Reads the files of PyTorch's `torch.save`.

Such a file is a pickle in which each tensor is a view of a storage: a key, a dtype and a length.
In the zip format the pickle is the record data.pkl, and each storage the record data/KEY. The older
format has five pickles in a row, the fourth being the object and the fifth the keys, and then each
storage's length and values.
"""

import io
import math
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from needle.autograd.tensor import Tensor, wrap
from needle.backend import Array, Device, DType, Shape, devices
from needle.backend.dtypes import float32
from needle.serialization.unpickler import SafeUnpickler, UnsafePickleError
from needle.utils.safetensors_io import BFLOAT16, other_format, widened

MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of the older format
STORAGE_TYPES = {
    "torch.DoubleStorage": np.dtype("float64"), "torch.FloatStorage": np.dtype("float32"),
    "torch.HalfStorage": np.dtype("float16"), "torch.BFloat16Storage": BFLOAT16,
    "torch.LongStorage": np.dtype("int64"), "torch.IntStorage": np.dtype("int32"),
    "torch.ShortStorage": np.dtype("int16"), "torch.CharStorage": np.dtype("int8"),
    "torch.ByteStorage": np.dtype("uint8"), "torch.BoolStorage": np.dtype("bool"),
}  # fmt: skip
UNTYPED = "torch.storage.UntypedStorage"  # bytes, for the dtypes that have no storage type
DTYPES = {
    f"torch.{name}": np.dtype(name)
    for name in (
        "float64", "float32", "float16", "int64", "int32", "int16", "int8",
        "uint64", "uint32", "uint16", "uint8", "bool",
    )
} | {"torch.bfloat16": BFLOAT16}  # fmt: skip
# needle adds this record if an object is plain data in containers of a program's own classes.
PLAIN_PICKLE = "plain.pkl"
MAX_COMPRESSION = 10  # PyTorch compresses nothing, and weights shrink little if zipped again
MAX_REPEATS = 2**32
CHUNK_BYTES = 1 << 18


def is_pytorch_file(file: IO[bytes]) -> bool:
    """Whether it starts as either format does. The file's position stays."""
    start, head = file.tell(), file.read(32)
    file.seek(start)
    is_zip = head.startswith(b"PK\3\4") and head[8:9] != b"{"  # where a safetensors header begins
    return is_zip or MAGIC.to_bytes(10, "little") in head


@dataclass
class Storage:
    key: str
    dtype: DType  # in the file
    length: int
    location: str
    memory: Array | None = None  # which the first tensor that uses it allocates
    device: Device | None = None
    values_dtype: DType | None = None  # that tensor's, if the storage is untyped


def _are_counts(*numbers: Any) -> bool:
    return all(type(n) is int and n >= 0 for n in numbers)


class Reader:
    """Gives each tensor as a `kind` on `device`. A subclass can give more of PyTorch's objects."""

    allowed: Mapping[str, Any] = {}  # further classes, which the program trusts
    advice = "; needle.torch.load can read more"
    damage: Any = Exception  # the errors that mean a damaged file

    def __init__(self, file: IO[bytes], kind: type[Tensor], device: Device) -> None:
        self.file, self.kind, self.device = file, kind, device
        self.start, self.size = file.tell(), file.seek(0, os.SEEK_END)
        self.storages: dict[str, Storage] = {}
        self.unclaimed = self.size  # the bytes that no storage has claimed yet
        self.archive: zipfile.ZipFile | None = None
        self.options: dict[str, Any] = {"encoding": "utf-8"}  # of Python 2's strings
        self.names: dict[str, Any] = {
            **STORAGE_TYPES,
            **DTYPES,
            UNTYPED: np.dtype(np.uint8),
            "torch.Size": tuple,
            "torch.device": lambda *parts: ":".join(map(str, parts)),
            "torch.torch_version.TorchVersion": str,
            "torch._utils._rebuild_tensor": self.tensor,
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_tensor_v3": self.untyped_tensor,
            "torch._utils._rebuild_parameter": lambda data, *others: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *others: data,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, _: rebuild(*args),
            "torch.Tensor": None,  # which is only passed to the one above
        }

    def read(self, name: Any) -> Any:
        """The saved object. `name` stands for the file in errors."""
        self.file.seek(self.start)
        is_zip = self.file.read(2) == b"PK"
        self.file.seek(self.start)
        try:
            return self._read_zip() if is_zip else self._read_older_format()
        except UnsafePickleError as error:
            raise UnsafePickleError(f"cannot load {name}: {error}{self.advice}") from None
        except ValueError as error:
            raise ValueError(f"cannot load {name}: {error}") from error
        except (MemoryError, OSError):
            raise
        except (pickle.UnpicklingError, EOFError, zipfile.BadZipFile, zlib.error, self.damage) as e:
            raise ValueError(f"cannot load {name}: it is damaged or cut short: {e!r}") from e
        finally:
            vars(self).clear()  # or its cycles would keep the tensors alive

    def _read_zip(self) -> Any:
        self.archive = zipfile.ZipFile(self.file)
        records, names = self.archive.infolist(), self.archive.namelist()
        self.folder = next((x[:-8] for x in names if x.endswith("/data.pkl")), "")
        if not self.folder:
            raise ValueError(other_format(self.file) or "it is an empty zip archive")
        if f"{self.folder}constants.pkl" in names:
            raise ValueError("it is TorchScript, which needle lacks; save the model's state_dict()")
        offsets = [record.header_offset for record in records]
        if min(offsets) != self.start or max(offsets) > self.size:
            raise ValueError("it is damaged, or has several archives in a row")
        self.unclaimed = sum(record.file_size for record in records)
        if self.unclaimed > MAX_COMPRESSION * self.size:
            raise ValueError(f"its {self.size:,} bytes claim to unpack to {self.unclaimed:,}")
        if f"{self.folder}byteorder" in names and self._bytes("byteorder") != b"little":
            raise ValueError("its values are not little-endian")
        try:
            obj = self._unpickle_record("data.pkl")
        except UnsafePickleError:
            if self.folder + PLAIN_PICKLE not in names:
                raise
            obj = self._unpickle_record(PLAIN_PICKLE)
        self._check_all_are_used()
        return obj

    def _open(self, name: str, size: int | None = None) -> IO[bytes]:
        assert self.archive is not None
        record = self.archive.NameToInfo.get(self.folder + name)
        if record is None or size not in (None, record.file_size):
            raise ValueError(f"its record {name!r:.60} is missing, or does not have {size:,} bytes")
        if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"its record {name!r:.60} has an unknown compression")
        if getattr(record, "CRC", None) == 0:  # PyTorch can be told to compute no checksums
            del record.CRC
        return self.archive.open(record)

    def _bytes(self, name: str) -> bytes:
        with self._open(name) as record:  # `read()` would not stop at the declared size
            return b"".join(iter(lambda: record.read(CHUNK_BYTES), b""))

    def _unpickle_record(self, name: str) -> Any:
        data = self._bytes(name)
        return self.unpickle(io.BytesIO(data), len(data))

    def _read_older_format(self) -> Any:
        magic, version, system = (self.unpickle(self.file, self.size) for _ in range(3))
        if (magic, version, system["little_endian"]) != (MAGIC, 1001, True):
            raise ValueError("its header is not that of a little-endian PyTorch file")
        obj, keys = (self.unpickle(self.file, self.size) for _ in range(2))
        if sorted(keys) != sorted(self.storages):
            raise ValueError("its storages are not those that its tensors name")
        self._check_all_are_used()
        for storage in map(self.storages.__getitem__, keys):
            if self.file.read(8) != storage.length.to_bytes(8, "little"):
                raise ValueError(f"its storage {storage.key!r:.60} is damaged or cut short")
            self._fill(storage, self.file)
        return obj

    def _check_all_are_used(self) -> None:
        if any(storage.memory is None for storage in self.storages.values()):
            raise ValueError("it holds a storage outside any tensor, which needle lacks")

    def unpickle(self, file: IO[bytes], size: int) -> Any:
        unpickler: Any = SafeUnpickler(file, size, self.find_class, self.allowed, **self.options)
        unpickler.persistent_load = self.persistent_load
        return unpickler.load()

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("torch.cuda.", "torch.")
        if path in self.names:
            return self.names[path]
        if path in self.allowed:
            return self.allowed[path]
        raise UnsafePickleError(f"it needs {path!r:.200}, and loading that could run code")

    def persistent_load(self, entry: Any) -> Storage:
        match entry:
            case ("storage", np.dtype() as dtype, str(key), str(location), length, *rest) if (
                _are_counts(length) and not any(rest)
            ):
                if key not in self.storages:
                    self.unclaimed -= length * dtype.itemsize
                    self.storages[key] = Storage(key, dtype, length, location)
                if self.unclaimed < 0:
                    raise ValueError(f"it is too short for its storage of {length:,} elements")
                return self.storages[key]
        raise ValueError("it describes a storage in a way that needle does not know")

    def device_for(self, storage: Storage) -> Device:
        return self.device

    def _allocate(self, storage: Storage, dtype: DType) -> None:
        if dtype not in DTYPES.values():
            raise ValueError(f"it holds a tensor of dtype {dtype}, which needle lacks")
        size = storage.length * storage.dtype.itemsize
        storage.values_dtype, storage.device = dtype, self.device_for(storage)
        is_half = dtype in (np.float16, BFLOAT16)
        storage.memory = storage.device.empty(
            (size // dtype.itemsize,), float32 if is_half else dtype
        )
        if self.archive is not None:  # in the older format, the values come last
            with self._open(f"data/{storage.key}", size) as record:
                self._fill(storage, record)

    def _fill(self, storage: Storage, source: IO[bytes]) -> None:
        memory, device, dtype = storage.memory, storage.device, storage.values_dtype
        assert memory is not None and device is not None and dtype is not None
        size = storage.length * storage.dtype.itemsize
        values = memory if device.on_host else devices.cpu().empty(memory.shape, memory.dtype)
        for start in range(0, size, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, size - start)
            if len(chunk := source.read(wanted)) != wanted:
                raise ValueError(f"its storage {storage.key!r:.60} is cut short")
            part = widened(np.frombuffer(chunk, dtype, wanted // dtype.itemsize))
            values[start // dtype.itemsize :][: len(part)] = part
        if values is not memory:
            device.storage.upload(memory, values)

    def untyped_tensor(self, storage: Storage, *arguments: Any) -> Tensor:
        offset, shape, strides, requires_grad, _hooks, dtype, *flags = arguments
        dtype = np.dtype(dtype)
        if storage.memory is None:
            self._allocate(storage, dtype)
        return self.tensor(storage, offset, shape, strides, requires_grad, *flags, dtype=dtype)

    def tensor(
        self,
        storage: Storage,
        offset: int,
        shape: Shape,
        strides: Shape,
        requires_grad: bool = False,
        *extras: Any,
        dtype: DType | None = None,
    ) -> Tensor:
        if type(storage) is not Storage or not _are_counts(offset, *shape, *strides):
            raise ValueError("a tensor has no storage, or a bad size, stride or offset")
        if any(extras):  # its hooks, which are never saved, and such flags as "negated"
            raise ValueError("a tensor has flags that needle lacks; save its clone()")
        if storage.memory is None:
            self._allocate(storage, storage.dtype)
        memory, device = storage.memory, storage.device
        assert memory is not None and device is not None
        if 0 in shape:
            return self.wrap(device.empty(tuple(shape), memory.dtype), device, requires_grad)
        if storage.values_dtype != (storage.dtype if dtype is None else dtype):
            raise ValueError("it has tensors of two dtypes in one storage")
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if last >= memory.size or math.prod(shape) > max(memory.size, MAX_REPEATS):
            raise ValueError(
                f"a tensor of shape {shape}, strides {strides} and offset {offset} does not fit "
                f"its storage of {memory.size:,} elements"
            )
        step = memory.dtype.itemsize
        in_bytes = tuple(min(stride, memory.size) * step for stride in strides)
        array = device.storage.view(memory, tuple(shape), in_bytes, offset * step)
        return self.wrap(array, device, requires_grad)

    def wrap(self, array: Array, device: Device, requires_grad: bool) -> Tensor:
        return wrap(array, device, self.kind)
