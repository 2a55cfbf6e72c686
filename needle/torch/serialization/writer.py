"""Writes PyTorch's zip format, which needle/serialization/pytorch_reader.py describes."""

import json
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import needle as ndl
from needle.backend import Device
from needle.backend.dtypes import as_host_array
from needle.serialization import ForeignTensor
from needle.serialization.pytorch_reader import DTYPES, PLAIN_PICKLE, STORAGE_TYPES, UNTYPED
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
from needle.utils import trees
from needle.utils.safetensors_io import pieces

ALIGNMENT = 64  # of each record, so that PyTorch can map the file into memory
_ATOMS = {bool, bytes, dict, float, int, list, str, tuple, type(None)}
_CLASS_NAMES = {kind: name for name, kind in (PORTABLE | DATASETS).items()}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_TYPES.items()}


class Global(NamedTuple):
    """One of PyTorch's functions or classes, which need not be installed."""

    path: str


class Call(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]
    state: Any = None


class Arguments(NamedTuple):
    """Those that rebuild a tensor. Its storage is known only once all tensors have been seen."""

    tensor: ndl.Tensor


def _number(n: int) -> bytes:
    return pickle.dumps(n, 2)[2:-1]


def _numbers(ns: Iterable[int]) -> bytes:
    return pickle.MARK + b"".join(map(_number, ns)) + pickle.TUPLE


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _numpy_call(x: Any) -> Call:
    """A numpy dtype is saved as PyTorch's, but inside an array it has to stay numpy's."""
    parts = x.__reduce__()
    return Call(
        *trees.map_leaves(lambda p: _numpy_call(p) if isinstance(p, np.dtype) else p, parts)
    )


def _tensor_call(x: ndl.Tensor) -> Call:
    version = 2 if x.dtype in _STORAGE_NAMES else 3
    call = Call(Global(f"torch._utils._rebuild_tensor_v{version}"), Arguments(x))
    state = {name: value for name, value in vars(x).items() if not is_internal(name)}
    if type(x) in (PORTABLE["torch.nn.parameter.Parameter"], ndl.nn.Parameter):
        arguments: tuple[Any, ...] = call, x.requires_grad, OrderedDict()
        if state:
            return Call(Global("torch._utils._rebuild_parameter_with_state"), (*arguments, state))
        return Call(Global("torch._utils._rebuild_parameter"), arguments)
    kind = Tensor if type(x) in (ndl.Tensor, ForeignTensor) else type(x)
    if kind is Tensor and not state:
        return call
    arguments = call.function, kind, call.arguments, state
    return Call(Global("torch._tensor._rebuild_from_type_v2"), arguments)


def _as_in_pytorch(x: Any) -> Call | Global | None:
    """How PyTorch pickles its counterpart of `x`, if that differs from how `x` pickles."""
    if isinstance(x, ndl.Tensor):
        return _tensor_call(x)
    if isinstance(x, type):
        is_version = (x.__module__, x.__name__) == ("needle.torch", "TorchVersion")
        name = "torch.torch_version.TorchVersion" if is_version else _CLASS_NAMES.get(x)
        return None if name is None else Global(name)
    if isinstance(x, np.ndarray | np.generic) and not x.dtype.hasobject:
        return _numpy_call(x)
    if isinstance(x, np.dtype | dtypes.dtype) and x in _DTYPE_NAMES:
        return Global(_DTYPE_NAMES[np.dtype(x)])
    if isinstance(x, devices.device):
        is_cpu = isinstance(x, Device) and x.type != "cuda"  # on whichever backend
        return Call(devices.device, ("cpu" if is_cpu else str(x),))
    return Call(Size, (tuple(x),)) if type(x) is Size else None


class Pickler(pickle._Pickler):
    """The base is the pickler written in Python: the one in C names only what it can import."""

    memo: Any
    write: Any

    def __init__(self, obj: Any, protocol: int) -> None:
        self.parts: list[Any] = []  # bytes, and a tensor where its view of a storage will go
        super().__init__(SimpleNamespace(write=self.parts.append), max(protocol, 2))
        self.globals: dict[str, Global] = {}
        self.is_plain = True  # whether `torch.load` allows all that is here by default
        self.write(pickle.PROTO + bytes([self.proto]))  # type: ignore[attr-defined]
        self.save(obj)  # `dump` would group the bytes in frames, whose sizes are not yet known
        self.write(pickle.STOP)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if type(obj) in _ATOMS or id(obj) in self.memo:
            super().save(obj)  # type: ignore[misc]
        elif type(obj) is Arguments:
            self._save_arguments(obj.tensor)
        elif type(form := obj if type(obj) in (Call, Global) else _as_in_pytorch(obj)) is Global:
            self._save_global(form.path)
        elif type(form) is Call:
            self.is_plain &= not isinstance(obj, np.ndarray) or obj.dtype.isnative
            self._save_call(form, obj)
        else:
            if isinstance(obj, type | FunctionType):
                self._note_global(obj)
            super().save(obj)  # type: ignore[misc]

    def _save_global(self, path: str) -> None:
        if path in self.globals:
            self.save(self.globals[path])
            return
        module, _, name = path.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        self.memoize(self.globals.setdefault(path, Global(path)))  # type: ignore[attr-defined]

    def _save_call(self, call: Call, obj: Any) -> None:
        self.save(call.function)
        self.save(call.arguments)
        self.write(pickle.REDUCE)
        self.memoize(obj)  # type: ignore[attr-defined]
        if call.state is not None:
            self.save(call.state)
            self.write(pickle.BUILD)

    def _save_arguments(self, x: ndl.Tensor) -> None:
        self.write(pickle.MARK + pickle.MARK + _text("storage"))
        self._save_global(_STORAGE_NAMES.get(x.dtype, UNTYPED))
        self.parts.append(x)
        self.save(bool(x.requires_grad))
        self.save(OrderedDict())  # its hooks
        if x.dtype not in _STORAGE_NAMES:
            self.save(x.dtype)
        self.write(pickle.TUPLE)

    def _note_global(self, obj: Any) -> None:
        self.is_plain &= full_name(obj.__module__, obj.__qualname__) in PLAIN_DATA
        is_unportable = isinstance(obj, type) and issubclass(obj, UNPORTABLE)
        if is_unportable or str(obj.__module__).startswith("needle."):
            self._save_global(NEEDLE_ONLY)
            self.write(pickle.POP)

    def tensors(self) -> list[ndl.Tensor]:
        return [part for part in self.parts if isinstance(part, ndl.Tensor)]

    def finish(self, stored: list[storages.Storage], views: dict[int, storages.View]) -> bytes:
        def described(x: ndl.Tensor) -> bytes:
            key, offset, strides = views[id(x)]
            length = stored[key].values.size * (
                1 if x.dtype in _STORAGE_NAMES else x.dtype.itemsize
            )
            storage = _text(str(key)) + _text("cpu") + _number(length) + pickle.TUPLE
            return (
                storage + pickle.BINPERSID + _number(offset) + _numbers(x.shape) + _numbers(strides)
            )

        return b"".join(described(x) if isinstance(x, ndl.Tensor) else x for x in self.parts)


def _plain(x: Any) -> Any:
    """Plain data, with built-in types in the place of their subclasses and of other mappings."""
    if isinstance(x, Mapping):
        items = {_plain(key): _plain(value) for key, value in x.items()}
        return Counter(items) if isinstance(x, Counter) else items
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(_plain, x))
    if type(x) in _ATOMS or isinstance(x, ndl.Tensor | np.generic):
        return x
    if isinstance(x, np.ndarray):
        return as_host_array(x)
    return json.loads(json.dumps(x))  # which gives an IntEnum's number, or raises TypeError


def _pickles(obj: Any, protocol: int) -> dict[str, Pickler]:
    """The object's pickle, and that of its plain form, if that alone would load by default."""
    try:
        pickles = {"data.pkl": Pickler(obj, protocol)}
    except (pickle.PicklingError, TypeError):  # as for a defaultdict with a lambda
        with suppress(TypeError, RecursionError):
            return {"data.pkl": Pickler(_plain(obj), protocol)}
        raise
    if not pickles["data.pkl"].is_plain:
        with suppress(TypeError, RecursionError):
            pickles[PLAIN_PICKLE] = Pickler(_plain(obj), protocol)
    return pickles


def chunks(obj: Any, protocol: int) -> Iterator[bytes | memoryview]:
    """The file's bytes. Each chunk is valid until the next is taken."""
    pickles = _pickles(obj, protocol)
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
