"""The arguments of a jitted call: their signature, which is the cache's key, and their device."""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from needle.autograd import Tensor, inplace
from needle.autograd.interop import Proxy
from needle.backend import Device, HostArray, devices
from needle.backend.dtypes import as_host_array
from needle.backend_cpu import native
from needle.numpy_adapter.proxy import ArrayProxy, check_plain
from needle.numpy_adapter.results import returned
from needle.ops.factories import from_numpy
from needle.tracing.guards.builder import TENSOR_FIELDS

Signature = tuple[Any, ...]


def _is_plain_container(value: Any) -> bool:
    """A list, a tuple or a dict, of any class, that holds nothing but its items."""
    return isinstance(value, list | tuple | dict) and not getattr(value, "__dict__", None)


def added_attributes(x: Tensor) -> frozenset[str]:
    """The names of what a program has stored on this tensor."""
    return frozenset(vars(x)) - TENSOR_FIELDS


def _as_argument(array: HostArray) -> HostArray:
    """A byte-swapped or unaligned array has to be copied, and a write to that would be lost."""
    check_plain("jit", array)
    if (usable := as_host_array(array)) is not array and not np.may_share_memory(usable, array):
        usable.setflags(write=False)
    return usable


class Arguments:
    """`tensors` lists the tensors and arrays, and `others` the objects that only their identity
    describes. `signature` is all that must be the same for a cache entry to match.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Any] = []
        self.others: list[Any] = []
        self.containers: dict[int, Any] = {}
        self._first: dict[Any, int] = {}  # where each tensor, and each array, first appears
        by_position = tuple(map(self._describe, args))
        self.signature: Signature = by_position, self._describe(kwargs) if kwargs else None

    @property
    def repeats_an_array(self) -> bool:
        """Whether two of the tensors have the very same array."""
        arrays = [id(x._array) for x in self.tensors if isinstance(x, Tensor)]
        return len(set(arrays)) < len(arrays)

    def descriptions(self) -> dict[int | str, Any]:
        """The signature's part for each argument, by its position or its keyword."""
        by_position, keywords = self.signature
        by_keyword = {key: part for _, key, part in keywords[1:]} if keywords else {}
        return dict(enumerate(by_position)) | by_keyword

    def _describe(self, value: Any) -> Any:
        position = len(self.tensors)
        if isinstance(value, Tensor):
            array, first = value._array, self._first.setdefault
            self.tensors.append(value)
            flags = value.requires_grad, value._accumulates, value.op is None, type(value)
            repeats = first(id(value), position), first(id(array), position)
            added = added_attributes(value)
            layout = array.shape, array.strides, value._layout
            return layout, array.dtype, value.device, flags, repeats, added, bool(value._hooks)
        if isinstance(value, Proxy):  # from a jitted caller, or a transform
            return type(value), self._describe(value.tensor)
        if isinstance(value, np.ndarray):
            first_at = self._first.setdefault(("array", id(value)), position)
            array = _as_argument(value) if first_at == position else self.tensors[first_at]
            self.tensors.append(array)
            return array.shape, array.strides, array.dtype, first_at
        if value is None or isinstance(value, int | float | str | slice | range | np.generic):
            return type(value), repr(value)  # which tells 0.0 from -0.0
        if not _is_plain_container(value):
            self.others.append(value)
            return id(value)
        self.containers[id(value)] = value
        if type(value) not in (list, tuple, dict):
            self.others.append(type(value))
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), *[(type(key), key, self._describe(item)) for key, item in items]

    def as_tensors(self, device: Device) -> list[Tensor]:
        """Arrays become tensors on the host, which share their memory."""
        home = device if device.on_host else devices.cpu()
        made = {id(x): from_numpy(x, home) for x in self.tensors if not isinstance(x, Tensor)}
        return [made.get(id(x), x) for x in self.tensors]

    def run(self, function: Callable[..., Any], tensors: list[Tensor], device: Device) -> Any:
        """Call `function`, with proxies for `tensors` in the places of the arrays."""
        arrays = [x for x, given in zip(tensors, self.tensors, strict=True) if x is not given]
        if not arrays:
            return returned(function(*self.args, **self.kwargs))
        proxies = {x: ArrayProxy(x.to(device), is_shared=True) for x in arrays}
        for x in arrays:
            if not (device.on_host or x._array.flags.c_contiguous):  # its copy there is contiguous
                proxies[x].with_unknown_order()
        args, kwargs = _with_proxies((self.args, self.kwargs), map(proxies.get, arrays))
        moved = [proxy.tensor for proxy in proxies.values()]
        before = Arguments(args, kwargs).guard_containers() if self.containers else None
        result = function(*args, **kwargs)
        if before and before.containers_changed():
            raise RuntimeError(
                "jit: the function changed a list or dict of arrays that it was passed, of which "
                "it had a copy; return the new value, or pass tensors"
            )
        if not device.on_host and any(inplace.written_since(x, x.sequence_number) for x in moved):
            raise RuntimeError(
                f"jit: the function changed an array that it was passed, but had a copy on "
                f"{device}; pass a tensor that is there"
            )
        return returned(result)

    def containers_changed(self) -> bool:
        """Whether the call has changed a list or a dict among them."""
        return not native.check_guards(self._contents)

    def guard_containers(self) -> "Arguments":
        """Remember what the lists and dicts hold, for `containers_changed`."""
        self._contents = tuple(native.make_guard(x, None) for x in self.containers.values())
        return self


def _with_proxies(value: Any, proxies: Any) -> Any:
    """`value`, with the next of `proxies` for each array. Only what holds an array is copied."""
    if isinstance(value, np.ndarray) and not isinstance(value, Proxy):
        return next(proxies)
    if not _is_plain_container(value):
        return value
    keys = list(value) if isinstance(value, dict) else range(len(value))
    items = [_with_proxies(value[key], proxies) for key in keys]
    if all(item is value[key] for key, item in zip(keys, items, strict=True)):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(items)
    result = copy.copy(value)
    for key, item in zip(keys, items, strict=True):
        result[key] = item
    return result


MAX_VALUES, MAX_ITEMS = 2000, 16  # to look at, in all and in one container
_EMPTY = CellType()


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        names = value.__code__.co_names
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY]
        return [*cells, *(value.__globals__[x] for x in names if x in value.__globals__)]
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return *value.args, *value.keywords.values(), value.func
    if isinstance(value, list | tuple | dict):
        return itertools.islice(value.values() if isinstance(value, dict) else value, MAX_ITEMS)
    return () if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {}).values()


def infer_device(roots: list[Any]) -> Device | None:
    """The device of the nearest reachable tensor. A wrong guess is safe: mixing devices raises."""
    queue = deque(roots)
    for _ in range(MAX_VALUES):
        if not queue:
            break
        if isinstance(value := queue.popleft(), Tensor):
            return value.device
        queue.extend(_referents(value))
    return None
