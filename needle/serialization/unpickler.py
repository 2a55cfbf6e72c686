"""The standard unpickler, with an allow-list, so that no file can run code.

A pickle acts by calling the globals that it names, and by setting the state of objects. Both are
restricted here. The base is the unpickler written in Python: the one in C has no hook for state,
and allocates whatever sizes a file declares.
"""

import os
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from pickle import _Unpickler
from types import SimpleNamespace
from typing import IO, Any

import numpy as np


class UnsafePickleError(pickle.UnpicklingError, ValueError):
    """The file needs something that is not on the allow-list."""


def _dtype(code: str, align: bool, copy: bool) -> np.dtype[Any]:
    if not isinstance(code, str) or (dtype := np.dtype(code)).kind not in "biufcSU":
        raise UnsafePickleError(f"it holds numpy values of dtype {code!r:.20}")
    return dtype


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype, 1)[0] if dtype.itemsize else dtype.type()


# Functions stand in for the callables that could allocate any size, or read any address.
PLAIN_DATA: dict[str, Any] = {
    "argparse.Namespace": Namespace,
    "builtins.bytearray": lambda data=b"": bytearray(b"" + data),
    "builtins.bytes": lambda: b"",
    "builtins.complex": complex,
    "builtins.set": set,
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _dtype,
    "numpy.ndarray": None,  # which is only passed to the next
    "numpy._core.multiarray._reconstruct": lambda kind, shape, code: np.empty(0),
    "numpy._core.multiarray.scalar": _scalar,
    "pathlib.PosixPath": PurePosixPath if os.name == "nt" else Path,
    "pathlib.WindowsPath": Path if os.name == "nt" else PureWindowsPath,
}
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "pathlib._local": "pathlib",
}


def full_name(module: str, name: str) -> str:
    """The name of a global, whichever Python or numpy wrote it."""
    return f"{_RENAMED_MODULES.get(module, module)}.{name}"


class SafeUnpickler(_Unpickler):
    """Knows `PLAIN_DATA`, and asks `find` for any other global.

    It sets the state of plain data, and of instances of the classes in `stateful`.
    """

    stack: list[Any]

    def __init__(
        self,
        file: IO[bytes],
        size: int,
        find: Callable[[str, str], Any],
        stateful: Mapping[str, Any],
        **options: Any,
    ) -> None:
        bounded = SimpleNamespace(read=lambda n: file.read(min(n, size)), readline=file.readline)
        super().__init__(bounded, **options)
        self.find, self.stateful = find, stateful

    def find_class(self, module: str, name: str) -> Any:
        path = full_name(module, name)
        return PLAIN_DATA[path] if path in PLAIN_DATA else self.find(module, name)

    def load_build(self) -> None:
        target = self.stack[-2]
        if isinstance(target, np.dtype):  # numpy would take its flags on trust
            if self.stack.pop()[1] != target.str[0]:
                raise UnsafePickleError("it holds numpy values in another byte order")
        elif type(target) in (OrderedDict, Namespace):
            vars(target).update(self.stack.pop())
        elif type(target) is np.ndarray and target.size == 0:
            target.__setstate__(self.stack.pop())
        elif type(target) in self.stateful.values():
            super().load_build()  # type: ignore[misc]
        else:
            raise UnsafePickleError(f"it sets the state of a {type(target).__name__}")

    def refuse_opcode(self) -> None:
        raise UnsafePickleError("it uses a pickle opcode that PyTorch's files do not")

    # The first allocates before it reads, and the others find globals without `find_class`.
    dispatch: Any = (  # type: ignore[misc]
        _Unpickler.dispatch
        | dict.fromkeys(pickle.BYTEARRAY8 + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, refuse_opcode)
        | {pickle.BUILD[0]: load_build}
    )
