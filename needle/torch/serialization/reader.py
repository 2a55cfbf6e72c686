"""Gives the objects in PyTorch's files as those of `needle.torch`."""

import functools
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import needle as ndl
from needle.backend import Array, Device
from needle.serialization import pytorch_reader
from needle.torch import devices, dtypes, layouts
from needle.torch.absent import lacks
from needle.torch.nn.module import Parameter
from needle.torch.tensors import Size, Tensor, alias_as
from needle.torch.torch_version import TorchVersion
from needle.torch.utils.data import Subset, TensorDataset

# The classes that pickle alike in both libraries, under PyTorch's names.
PORTABLE = {
    "torch.Size": Size,
    "torch.Tensor": Tensor,
    "torch.device": devices.device,
    "torch.nn.parameter.Parameter": Parameter,
    "torch.torch_version.TorchVersion": TorchVersion,
}
DATASETS = {
    "torch.utils.data.dataset.Subset": Subset,
    "torch.utils.data.dataset.TensorDataset": TensorDataset,
}
# Objects of these classes have other attributes in the two libraries. So needle writes a global of
# this name before the first, and PyTorch, which cannot find it, shows the name in its error.
UNPORTABLE = ndl.nn.Module, ndl.optim.Optimizer, ndl.optim.LRScheduler
NEEDLE_ONLY = "torch.<only needle can load this file: for PyTorch, save a state_dict()>"

safe_classes: dict[str, Any] = {}  # what `add_safe_globals` has added


@functools.cache
def is_internal(attribute: str) -> bool:
    """Whether needle keeps this attribute on tensors, rather than a program."""
    return hasattr(Tensor, attribute) or attribute in (*ndl.Tensor.__annotations__, "leaf")


def _with_attributes(x: Tensor, attributes: Mapping[str, Any]) -> Tensor:
    if taken := list(filter(is_internal, attributes)):
        raise ValueError(f"a tensor has the attribute {taken[0]!r}, which needle uses itself")
    vars(x).update(attributes)
    return x


def _parameter(data: Tensor, requires_grad: bool, hooks: Any, state: Any = None) -> Tensor:
    return _with_attributes(Parameter(data, bool(requires_grad)), state or {})


def _subclass(rebuild: Any, kind: type[Tensor], arguments: Any, state: Any) -> Tensor:
    if not isinstance(x := rebuild(*arguments), Tensor) or not issubclass(kind, Tensor):
        raise ValueError("it holds a kind of tensor that needle lacks")
    return _with_attributes(alias_as(kind, x).requires_grad_(x.requires_grad), state or {})


@dataclass
class Placement:
    """What a `map_location` function is given for a storage, and returns."""

    device: Any

    def to(self, device: Any, non_blocking: bool = False) -> "Placement":
        return Placement(device)

    def cpu(self) -> "Placement":
        return Placement("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "Placement":
        return Placement("cuda" if device is None else device)


def device_for(location: str, map_location: Any) -> Device:
    """Where the values go that were saved from the device `location`."""
    if callable(map_location):
        target = getattr(map_location(Placement("cpu"), location), "device", None)
    else:
        target = map_location.get(location) if isinstance(map_location, dict) else map_location
    if target is None and location != "cpu":
        raise ValueError(f"it was saved from the device {location!r:.20}; pass map_location='cpu'")
    return ndl.device(devices.usable(devices.device("cpu" if target is None else target)))


class Reader(pytorch_reader.Reader):
    """Loads tensors and plain data, as `weights_only=True` asks."""

    allowed = safe_classes
    advice = ". If you trust the file, pass weights_only=False to torch.load"

    def __init__(self, file: IO[bytes], map_location: Any, options: dict[str, Any]) -> None:
        super().__init__(file, Tensor, ndl.device())
        self.map_location, self.is_needles = map_location, False
        self.options |= options
        self.names |= {str(x): x for x in dtypes.BY_NUMPYS.values()}
        self.names |= PORTABLE | {
            "torch._tensor._rebuild_from_type_v2": _subclass,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
        }

    def device_for(self, storage: pytorch_reader.Storage) -> Device:
        return device_for(storage.location, self.map_location)

    def wrap(self, array: Array, device: Device, requires_grad: bool) -> Any:
        x = super().wrap(array, device, requires_grad)
        return layouts.strided(x).requires_grad_(bool(requires_grad))

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("torch.cuda.", "torch.")
        if path == NEEDLE_ONLY:
            self.is_needles = True
            return None
        if path in self.names:
            return self.names[path]
        if path in DATASETS:
            return self.find_other(DATASETS[path].__module__, name)
        if path.startswith(("torch.nn.", "torch.optim.", "torchvision.")):
            raise _whole_object(path)
        if path.startswith("torch."):
            raise ValueError(lacks(path))
        found = self.find_other(module, name)
        if isinstance(found, type) and issubclass(found, UNPORTABLE) and not self.is_needles:
            raise _whole_object(path)
        return found

    def find_other(self, module: str, name: str) -> Any:
        return super().find_class(module, name)


class TrustingReader(Reader):
    """Imports and calls whatever the file names, as `weights_only=False` asks."""

    damage = EOFError  # any other error may be that of the program's own code

    def unpickle(self, file: IO[bytes], size: int) -> Any:
        class Unpickler(pickle.Unpickler):
            find_class = staticmethod(self.find_class)
            persistent_load = staticmethod(self.persistent_load)

        self.unpickler = Unpickler(file, **self.options)
        return self.unpickler.load()

    def find_other(self, module: str, name: str) -> Any:
        return pickle.Unpickler.find_class(self.unpickler, module, name)


def _whole_object(path: str) -> ValueError:
    return ValueError(
        f"it holds {path!r:.200} as PyTorch pickled it, and needle's has other attributes. "
        "In PyTorch, save its state_dict() instead"
    )
