"""Writes PyTorch's zip format, which needle/serialization/pytorch_reader.py describes."""

import io
import json
import os
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

import needle as ndl
from needle.backend import Device
from needle.backend.dtypes import as_host_array
from needle.serialization import ForeignTensor
from needle.serialization.pytorch_reader import PLAIN_PICKLE, STORAGE_TYPES, UNTYPED
from needle.serialization.unpickler import PLAIN_DATA, full_name
from needle.torch import devices, dtypes
from needle.torch.serialization import storages
from needle.torch.serialization.reader import (
    DATASETS,
    NEEDLE_ONLY,
    PORTABLE,
    UNPORTABLE,
    is_internal,
)
from needle.torch.tensors import Size, Tensor
from needle.utils.safetensors_io import pieces

ALIGNMENT = 64  # of each record, so that PyTorch can map the file into memory
_ATOMS = {bool, bytes, dict, float, int, list, str, tuple, type(None)}
_CLASS_NAMES = {kind: name for name, kind in (PORTABLE | DATASETS).items()}
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_TYPES.items()}


@dataclass
class Global:
    """One of PyTorch's functions or classes, which need not be installed."""

    path: str

    def __call__(self) -> NoReturn:
        raise NotImplementedError("pickle wants a callable, but only its name is used")

    def opcodes(self) -> bytes:
        module, _, name = self.path.rpartition(".")
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()


@dataclass
class Call:
    """Pickles as the call of a function, `parts[0]`, with the arguments `parts[1]`."""

    parts: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.parts


@dataclass
class Placed:
    """A tensor's storage, offset, shape and strides, known only once all tensors have been seen."""

    tensor: ndl.Tensor

    def opcodes(self, view: storages.View, length: int) -> bytes:
        array = self.tensor._array
        kind = _STORAGE_NAMES.get(array.dtype, UNTYPED)
        length *= array.dtype.itemsize if kind == UNTYPED else 1
        key, where = _text(str(view.storage)), _text("cpu")
        storage = _tuple(_text("storage"), Global(kind).opcodes(), key, where, _number(length))
        shape, strides = (_tuple(*map(_number, sizes)) for sizes in (array.shape, view.strides))
        return storage + pickle.BINPERSID + _number(view.offset) + shape + strides


def _number(n: int) -> bytes:
    return pickle.dumps(n, 2)[2:-1]


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


# A gap that stays empty. pickle counts the items of a tuple of up to three, and `Placed` is four.
_NOTHING = Global("")


def _reduce_tensor(x: ndl.Tensor) -> tuple[Any, ...]:
    is_typed = x._array.dtype in _STORAGE_NAMES
    rebuild = Global(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}")
    hooks: Any = OrderedDict()  # which are never saved
    arguments = Placed(x), _NOTHING, bool(x.requires_grad), hooks
    plain = rebuild, arguments if is_typed else (*arguments, Global(f"torch.{x.dtype.name}"))
    state = {name: value for name, value in vars(x).items() if not is_internal(name)}
    if isinstance(x, ndl.nn.Parameter):  # whose subclass PyTorch drops too
        parts = Call(plain), x.requires_grad, hooks
        if state:
            return Global("torch._utils._rebuild_parameter_with_state"), (*parts, state)
        return Global("torch._utils._rebuild_parameter"), parts
    kind = Tensor if type(x) in (ndl.Tensor, ForeignTensor) else type(x)
    if kind is Tensor and not state:
        return plain
    return Global("torch._tensor._rebuild_from_type_v2"), (rebuild, kind, plain[1], state)


class Pickler(pickle.Pickler):
    """Pickles an object as PyTorch would, with gaps that `finish` fills.

    pickle can name only what it can import, and cannot put off a value. So each of those is written
    as a random persistent id, at which the bytes are split.
    """

    def __init__(self, obj: Any) -> None:
        super().__init__(file := io.BytesIO(), protocol=2)
        self.token = int.from_bytes(os.urandom(16))
        self.gaps: list[Global | Placed] = []
        self.is_plain = True  # whether `torch.load` allows all that is here by default
        self.is_portable = True
        self.dump(obj)
        self.parts = file.getvalue()[2:].split(_number(self.token) + pickle.BINPERSID)

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in _ATOMS:
            return None
        if isinstance(obj, dtypes.dtype):
            obj = Global(repr(obj))
        elif isinstance(obj, type) and obj in _CLASS_NAMES:
            obj = Global(_CLASS_NAMES[obj])
        if type(obj) not in (Global, Placed):
            return None
        self.gaps.append(obj)
        return self.token

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ndl.Tensor) and type(obj).__reduce_ex__ is object.__reduce_ex__:
            return _reduce_tensor(obj)
        if type(obj) in (OrderedDict, Call):
            return NotImplemented
        if type(obj) is Size:
            return Size, (tuple(obj),)
        if isinstance(obj, devices.device):
            is_cpu = isinstance(obj, Device) and obj.type != "cuda"  # on whichever backend
            return devices.device, ("cpu" if is_cpu else str(obj),)
        if isinstance(obj, np.dtype):
            self.is_plain &= obj.isnative
        if isinstance(obj, type | FunctionType):
            self.is_plain &= full_name(obj.__module__, obj.__qualname__) in PLAIN_DATA
            self.is_portable &= not str(obj.__module__).startswith("needle.")
            self.is_portable &= not (isinstance(obj, type) and issubclass(obj, UNPORTABLE))
        return NotImplemented

    def tensors(self) -> list[ndl.Tensor]:
        return [gap.tensor for gap in self.gaps if isinstance(gap, Placed)]

    def finish(self, stored: list[storages.Storage], views: dict[int, storages.View]) -> bytes:
        data = [pickle.PROTO, b"\2"]
        if not self.is_portable:
            data += Global(NEEDLE_ONLY).opcodes(), pickle.POP
        for part, gap in zip(self.parts, [*self.gaps, _NOTHING], strict=True):
            data.append(part)
            if isinstance(gap, Placed):
                view = views[id(gap.tensor)]
                data.append(gap.opcodes(view, stored[view.storage].values.size))
            elif gap is not _NOTHING:
                data.append(gap.opcodes())
        return b"".join(data)


def _plain(x: Any) -> Any:
    """Plain data, with built-in types in the place of their subclasses and of other mappings."""
    if isinstance(x, dict | list | tuple):
        public = {name for name in getattr(x, "__dict__", ()) if not name.startswith("_")}
        if public - (x.keys() if isinstance(x, dict) else set()):
            raise TypeError("its attributes would be lost")
    if isinstance(x, Mapping):
        items = {_plain(key): _plain(value) for key, value in x.items()}
        return Counter(items) if isinstance(x, Counter) else items
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(_plain, x))
    if type(x) in _ATOMS or isinstance(x, ndl.Tensor | np.generic | dtypes.dtype | devices.device):
        return x
    if isinstance(x, np.ndarray):
        return as_host_array(x)
    return json.loads(json.dumps(x))  # which gives an IntEnum's number, or raises TypeError


def _pickles(obj: Any) -> dict[str, Pickler]:
    """The object's pickle, and that of its plain form, if that alone would load by default."""
    try:
        pickles = {"data.pkl": Pickler(obj)}
    except (pickle.PicklingError, AttributeError, TypeError):  # as for a defaultdict with a lambda
        with suppress(TypeError, RecursionError):
            return {"data.pkl": Pickler(_plain(obj))}
        raise
    if not pickles["data.pkl"].is_plain:
        with suppress(TypeError, RecursionError):
            pickles[PLAIN_PICKLE] = Pickler(_plain(obj))
    return pickles


def chunks(obj: Any) -> Iterator[bytes | memoryview]:
    """The file's bytes. Each chunk is valid until the next is taken."""
    pickles = _pickles(obj)
    stored, views = storages.assign([x for p in pickles.values() for x in p.tensors()])

    def records() -> Iterator[tuple[str, Any]]:
        for name, pickler in pickles.items():
            yield name, np.frombuffer(pickler.finish(stored, views), np.uint8)
        for name, text in ("byteorder", b"little"), ("version", b"3\n"):
            yield name, np.frombuffer(text, np.uint8)
        for key, (values, device) in enumerate(stored):
            yield f"data/{key}", device.storage.download(values)

    return _zipped(records())


def _zipped(records: Iterable[tuple[str, Any]]) -> Iterator[bytes | memoryview]:
    written: list[Any] = []

    def write(data: Any) -> int:
        written.append(data)
        return len(data)

    stream: Any = SimpleNamespace(write=write, flush=lambda: None)
    with zipfile.ZipFile(stream, "w") as archive:
        for name, values in records:
            record, is_large = zipfile.ZipInfo(f"archive/{name}"), values.nbytes > 2**30
            header = 30 + len(record.filename) + 20 * is_large + 4
            padding = -(archive.start_dir + header) % ALIGNMENT
            record.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(record, "w", force_zip64=is_large) as file:
                for piece in pieces(values):
                    file.write(piece)
                    yield from written
                    written.clear()
            record.extra = b""  # the directory needs no padding
    yield from written
