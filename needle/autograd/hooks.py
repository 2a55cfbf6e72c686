"""Hooks: functions that a tensor calls on its gradient, and a module around its `forward`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from needle.autograd.modes import mode

if TYPE_CHECKING:
    from needle.autograd.tensor import Tensor


@dataclass(eq=False)
class Hook:
    function: Callable[..., Any] | None  # None once it is removed
    runs_before: bool = False
    with_kwargs: bool = False


class RemovableHandle:
    """Holds a hook in place until `remove()` is called, or until its `with` block ends."""

    _owner: Callable[[], Any]

    def __init__(self, *, owner: Any, hook: Hook, prepend: bool = False) -> None:
        if not callable(hook.function):
            raise TypeError(f"a hook is a function, not {hook.function!r:.60}")
        # The tuple is replaced and never changed, so that one guard of jit's covers it.
        owner._hooks = (hook, *owner._hooks) if prepend else (*owner._hooks, hook)
        self._owner, self._hook = weakref.ref(owner), hook

    def remove(self) -> None:
        self._hook.function = None  # a change in place may have moved it to the tensor's past
        if (owner := self._owner()) is not None:
            owner._hooks = tuple(x for x in owner._hooks if x is not self._hook)

    def __getstate__(self) -> tuple[Any, Hook]:
        """A copy of a model that keeps its handles gets handles to its own hooks."""
        return self._owner(), self._hook

    def __setstate__(self, state: tuple[Any, Hook]) -> None:
        owner, self._hook = state
        self._owner = type(None) if owner is None else weakref.ref(owner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _tell_listeners() -> None:
    for listener in mode.listeners:
        listener.leaving_ops("a tensor's hook")


def register(x: Tensor, function: Callable[[Any], Any]) -> RemovableHandle:
    if not x.requires_grad:
        raise RuntimeError("register_hook: this tensor does not require a gradient")
    _tell_listeners()
    return RemovableHandle(owner=x, hook=Hook(function))


def hooked_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Each hook gets a copy, which it may keep or change: rules and `.grad` share their memory."""
    _tell_listeners()
    for hook in x._hooks:
        if hook.function is not None:
            grad = grad.clone()
            grad.__class__ = x.result_class or type(grad)
            grad = grad if (result := hook.function(grad)) is None else result
            if getattr(grad, "device", None) is not x.device or grad.shape != x.shape:
                raise TypeError(f"a hook must return None, or a tensor of shape {x.shape}")
    return grad.to(x.dtype).clone()
