"""The life of a `.grad`. An optimizer's step spends it: it can then be read, but counts as none."""

from typing import NamedTuple

from needle.autograd.modes import mode
from needle.autograd.tensor import Tensor


class Lost(NamedTuple):
    """Stands for a spent gradient whose values are gone."""

    reason: str


def unspent_grad(x: Tensor) -> Tensor | None:
    for listener in mode.listeners:
        listener.touching(x, "_grad")
    return x._grad


def stored_grad(x: Tensor) -> Tensor | Lost | None:
    """The latest gradient, spent or not."""
    grad = unspent_grad(x)
    return x._spent_grad if grad is None else grad


def readable_grad(x: Tensor) -> Tensor | None:
    grad = stored_grad(x)
    if isinstance(grad, Lost):
        raise RuntimeError(grad.reason)
    return grad


def store_grad(x: Tensor, grad: Tensor | None) -> None:
    for listener in mode.listeners:
        listener.touching(x, "_grad")
    x._grad, x._spent_grad = grad, None


def spend_grad(x: Tensor) -> None:
    """Use up the gradient that `unspent_grad` has just returned."""
    x._grad, x._spent_grad = None, x._grad
