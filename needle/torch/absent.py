"""What PyTorch has and needle lacks: each such name or option says so."""

import difflib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

# Options that steer PyTorch's speed or memory, and cannot change a result.
_HINTS = {
    "capturable", "foreach", "fused", "in_order", "memory_format", "non_blocking", "pin_memory",
    "pin_memory_device",
}  # fmt: skip
# Options for which needle may have only the default. Its own functions refuse any other value.
_DEFAULTS = {
    "amsgrad": False, "ceil_mode": False, "count_include_pad": True, "dampening": 0,
    "differentiable": False, "divisor_override": None, "max_norm": None, "maximize": False,
    "padding_mode": "zeros", "return_indices": False, "scale_grad_by_freq": False, "sparse": False,
}  # fmt: skip

_OUT_OF_SCOPE = {
    "sparse tensors": ("sparse", "spmm"),
    "complex numbers": ("complex", "fft", "polar"),
    "half-precision arithmetic": ("half", "float16"),
    "GPU backend": ("cuda",),
}


def meaningful(options: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments, less those that ask for nothing."""
    return {
        name: value
        for name, value in options.items()
        if name not in _HINTS and not (name in _DEFAULTS and value == _DEFAULTS[name])
    }


def lacks(path: str, present: Iterable[str] = ()) -> str:
    """The message for a name such as "torch.nn.Conv3d". `present` has the names beside it."""
    path = path.replace("needle.torch.vision", "torchvision").replace("needle.torch", "torch")
    for subject, words in _OUT_OF_SCOPE.items():
        if any(word in path.lower() for word in words):
            return f"needle lacks {path}: it has no {subject}"
    public = [name for name in present if not name.startswith("_")]
    nearest = difflib.get_close_matches(path.rpartition(".")[2], public)
    return f"needle lacks {path}" + (f"; the nearest it has: {', '.join(nearest)}" * bool(nearest))


def explaining_absence(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module of this name."""

    def __getattr__(name: str) -> NoReturn:
        names = vars(sys.modules[module])
        raise AttributeError(lacks(f"{module}.{name}", names.get("__all__", names)), name=name)

    return __getattr__


def unusable(path: str) -> Any:
    """A name that programs import, or test for, whether or not they use it. A call raises."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(lacks(path))

    return type(path.rpartition(".")[2], (), {"__new__": refuse})


def namespace(path: str, /, *unusable_names: str, **members: Any) -> Any:
    """A module that is too small for a file of its own, such as "backends.mps"."""
    module = sys.modules[f"needle.torch.{path}"] = ModuleType(f"needle.torch.{path}")
    members |= {name: unusable(f"torch.{path}.{name}") for name in unusable_names}
    vars(module).update(members, __all__=list(members), __path__=[])
    vars(module)["__getattr__"] = explaining_absence(module.__name__)
    return module
