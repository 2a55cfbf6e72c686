"""What PyTorch has and needle lacks: each such name or option says so."""

import difflib
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NoReturn

# Options that tune PyTorch's speed or memory, and cannot change a result.
_HINTS = {
    "foreach", "in_order", "memory_format", "non_blocking", "pin_memory",
    "pin_memory_device",
}  # fmt: skip
# Options that needle may support only at their default. Any other value is passed on, and raises.
_DEFAULTS = {
    "max_norm": None, "scale_grad_by_freq": False, "sparse": False,
}  # fmt: skip

_OUT_OF_SCOPE = {
    "sparse tensors": ("sparse", "spmm"),
    "complex numbers": ("complex", "fft", "polar"),
    "half-precision arithmetic": ("half", "float16"),
}


def meaningful(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments, without hints and without unsupported options at their default."""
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
    hint = f"; the nearest it has: {', '.join(nearest)}" if nearest else ""
    return f"needle lacks {path}{hint}"


def explain_missing_names(module: str) -> None:
    """Give the module of this name a `__getattr__` that raises with `lacks`.

    If the module defined it itself, a type checker would accept every misspelled name.
    """
    names = vars(sys.modules[module])

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(lacks(f"{module}.{name}", names.get("__all__", names)), name=name)

    names["__getattr__"] = __getattr__


def placeholder(module: str, name: str) -> type:
    """A name that programs import, or pass to `isinstance`, without using it. A call raises."""

    class Placeholder:
        def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(lacks(f"{module}.{name}"))

    Placeholder.__module__, Placeholder.__name__, Placeholder.__qualname__ = module, name, name
    return Placeholder


def namespace(path: str, /, *placeholders: str, **members: Any) -> Any:
    """A module that is too small for a file of its own, such as "backends.mps"."""
    module = sys.modules[f"needle.torch.{path}"] = ModuleType(f"needle.torch.{path}")
    members |= {name: placeholder(module.__name__, name) for name in placeholders}
    vars(module).update(members, __all__=list(members), __path__=[])
    explain_missing_names(module.__name__)
    return module
