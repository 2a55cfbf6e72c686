"""The life of a `.grad`.

An optimizer's step spends a gradient. It can still be read, and used by other optimizers, but the
next `backward()` starts afresh, so a loop needs no `zero_grad()`. Writing to it makes it new again.
"""

import threading
from typing import NamedTuple

from needle.autograd.modes import mode
from needle.autograd.primitives import zero_gradient
from needle.autograd.tensor import Tensor
from needle.autograd.writes import tick, written_since

LARGE = 1 << 18  # elements


class Use(NamedTuple):
    """Which optimizers have spent a gradient, and when the last of them did."""

    users: tuple[object, ...]
    time: int


class Lost(NamedTuple):
    """Stands for a spent gradient whose values are gone."""

    reason: str
    use: Use


class _Steps(threading.local):
    latest = 0  # when an optimizer last stepped in this thread


steps = _Steps()


def unspent_grad(x: Tensor) -> Tensor | None:
    spent = x._spent_grad
    if spent is not None and isinstance(spent, Tensor) and written_since(spent, spent._use.time):
        x._grad, x._spent_grad = spent, None
    for listener in mode.listeners:
        listener.touching(x, "_grad")
    return x._grad


def spenders(x: Tensor) -> tuple[object, ...]:
    """The optimizers that have spent the gradient of `x`, which has no unspent one."""
    for listener in mode.listeners:
        listener.touching(x, "_spent_grad")
    spent = x._spent_grad
    return () if spent is None else spent.use.users if isinstance(spent, Lost) else spent._use.users


def stored_grad(x: Tensor) -> Tensor | Lost | None:
    """The latest gradient, spent or not."""
    if (grad := unspent_grad(x)) is not None:
        return grad
    for listener in mode.listeners:
        listener.reading_spent(x)
    return x._spent_grad


def readable_grad(x: Tensor) -> Tensor | None:
    grad = stored_grad(x)
    if isinstance(grad, Lost):
        raise RuntimeError(grad.reason)
    return grad


def store_grad(x: Tensor, grad: Tensor | None) -> None:
    for listener in mode.listeners:
        listener.touching(x, "_grad")
    x._grad, x._spent_grad = grad, None


def is_interrupted(grad: Tensor) -> bool:
    """Whether an optimizer has stepped since this gradient was made, or last changed by hand."""
    return steps.latest > grad.born and not written_since(grad, grad.born)


def add_to_grad(x: Tensor, part: Tensor) -> None:
    total, held = part, unspent_grad(x)
    if held is not None:
        total = held + part
        total._mixed = held._mixed or is_interrupted(held)
    x._grad, x._spent_grad = total, None


def may_have_leaked(x: Tensor, grad: Tensor) -> bool:
    """Whether `grad` sums passes from both sides of a step, and nobody has taken charge of that."""
    return grad._mixed and not x._zeroed


def new_step(user: object) -> Use:
    steps.latest = now = tick()
    return Use((user,), now)


def spend_grad(x: Tensor, grad: Tensor, use: Use) -> None:
    """Note a use of `grad`, which is what `x.grad` has just given."""
    if grad is x._spent_grad:
        use = Use(tuple({*grad._use.users, *use.users}), use.time)
    x._grad, x._spent_grad, grad._use = None, grad, use


def pass_over(x: Tensor, user: object) -> None:
    """Count a gradient that is spent already as spent by `user` too."""
    if unspent_grad(x) is None and (users := spenders(x)):
        if isinstance(spent := x._spent_grad, Lost):
            x._spent_grad = Lost(spent.reason, Use((*users, user), spent.use.time))
        elif spent is not None:
            spent._use = Use((*users, user), spent._use.time)


def keep_spent(x: Tensor) -> None:
    """Do not count a write that has just been made to a spent gradient as making it new."""
    if isinstance(spent := x._spent_grad, Tensor):
        spent._use = Use(spent._use.users, tick())


def release_spent(x: Tensor) -> None:
    """Free a large spent gradient whose successor has come, lest a model hold two sets of them."""
    if x._array.size > LARGE and unspent_grad(x) is None and isinstance(x._spent_grad, Tensor):
        reason = "grad: an optimizer used this gradient, and the next backward() did not finish"
        x._spent_grad = Lost(reason, x._spent_grad._use)


def zero_grad(x: Tensor, set_to_none: bool) -> None:
    has_one = not set_to_none and (unspent_grad(x) is not None or spenders(x))
    store_grad(x, zero_gradient(x) if has_one else None)
    x._zeroed = True


def is_zeroed_by_hand(x: Tensor) -> bool:
    """Whether the program calls `zero_grad()` for `x`, and so expects PyTorch's rules."""
    return x._zeroed
