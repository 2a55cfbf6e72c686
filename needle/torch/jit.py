"""TorchScript cannot change a result, so `script` and `trace` return what they are given."""

from typing import Any, TypeVar

from needle.torch.absent import explain_missing_names

__all__ = ["ScriptModule", "export", "is_scripting", "is_tracing", "script", "trace", "unused"]
explain_missing_names(__name__)

T = TypeVar("T")


class ScriptModule:
    """Nothing is one. Libraries test for it."""

    def __init__(self) -> None:
        raise NotImplementedError("needle has no TorchScript; subclass nn.Module")


def script(obj: T) -> T:
    return obj


def trace(func: T, example_inputs: Any = None, **options: Any) -> T:
    return func


def unused(fn: T) -> T:
    return fn


def is_scripting() -> bool:
    return False


export = unused
is_tracing = is_scripting
