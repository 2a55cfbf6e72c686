"""Constructors' arguments: refusing those that needle lacks, and printing the others."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def explains_arguments(cls: type[T]) -> type[T]:
    """If a call does not fit the constructor, the error lists the arguments that it takes."""
    init = inspect.unwrap(cls.__init__)

    @functools.wraps(init)
    def explaining(self: T, /, *args: Any, **kwargs: Any) -> None:
        try:
            init(self, *args, **kwargs)
        except TypeError:
            _, *taken = inspect.signature(init).parameters.values()
            signature = inspect.Signature([p.replace(annotation=p.empty) for p in taken])
            try:
                signature.bind(*args, **kwargs)
            except TypeError as misfit:
                name = cls.__name__
                raise TypeError(f"{name}: {misfit}; call it as {name}{signature}") from None
            raise

    cls.__init__ = explaining  # type: ignore[method-assign, assignment]
    return cls


class Fixed:
    """A setting that PyTorch reads on each use, and for which needle has only the default.

    Assigning another value raises, unless a subclass has its own `reader`, which may follow it.
    """

    def __init__(self, default: object, reader: str = "forward") -> None:
        self.default, self.reader = default, reader

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        if self.name not in vars(instance):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        return vars(instance)[self.name]

    def __set__(self, instance: object, value: object) -> None:
        is_default = isinstance(value, int | float | str | None) and value == self.default
        is_ours = getattr(type(instance), self.reader) is getattr(self.owner, self.reader)
        if is_ours and not is_default:
            raise TypeError(
                f"{type(instance).__name__} has only {self.name}={self.default!r}, "
                f"not {value!r:.60}; leave {self.name} out"
            )
        vars(instance)[self.name] = value


def with_settings(thing: object, settings: Mapping[str, Any]) -> str:
    """Like the call that would make it: `StepLR(step_size=5, gamma=0.1)`."""
    shown = (f"{name}={value!r}" for name, value in settings.items() if not name.startswith("_"))
    return f"{type(thing).__name__}({', '.join(shown)})"
