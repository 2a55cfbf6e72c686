"""The state of a `.grad`, which has one rule: after `step()`, the next `backward()` starts afresh.

A gradient is pending until an optimizer's step consumes it. It can then still be read, and each of
the other optimizers of its weight can use it once. A tensor's `_zeroed` says whether the
program has ever called `zero_grad()` for it, and so expects PyTorch's results. Its
`_leftover_read` is the time of a consumed gradient that the program has read after a later pass.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from needle.autograd.inplace import next_sequence_number, written_since
from needle.autograd.modes import mode, no_grad

if TYPE_CHECKING:
    from needle.autograd.tensor import Tensor


class GradState(NamedTuple):
    grad: Tensor | None = None
    time: int = 0  # the sequence number at which it was stored, or last consumed
    consumers: frozenset[object] = frozenset()  # optimizers
    mixed: bool = False  # whether it sums passes from both sides of another optimizer's step
    lost: str = ""  # why a consumed gradient cannot be read, if it cannot

    def is_modified(self) -> bool:
        """Whether the gradient has been changed in place since `time`."""
        return self.grad is not None and written_since(self.grad, self.time)

    def is_interrupted(self, last_step: int) -> bool:
        """Whether a step has left it pending, and the program has not, say, zeroed it by hand."""
        is_pending = self.grad is not None and not self.consumers
        return is_pending and last_step > self.time and not self.is_modified()


class _History(threading.local):
    last_step = 0  # when an optimizer last stepped in this thread
    last_pass = 0  # when a backward pass last left gradients
    reads = 0  # of any .grad


EMPTY, history = GradState(), _History()
lock = threading.RLock()  # held while a gradient is added to, since threads may share a model


def read(x: Tensor, pending_only: bool = False) -> GradState:
    state = x._grad_state
    for listener in mode.listeners:
        listener.reading_grad(x, state, pending_only)
    return EMPTY if pending_only and state.consumers else state


def write(x: Tensor, state: GradState) -> None:
    x._grad_state = state
    for listener in mode.listeners:
        listener.wrote_grad(x, state)


def pending_grad(x: Tensor) -> Tensor | None:
    return read(x, pending_only=True).grad


def latest_grad(x: Tensor) -> Tensor | None:
    """What `.grad` gives: the gradient, consumed or not."""
    history.reads += 1
    if (state := read(x)).lost:
        raise RuntimeError(state.lost)
    if state.consumers and state.time < history.last_pass:
        x._leftover_read = state.time
    return state.grad


def is_leftover_reused(x: Tensor) -> bool:
    """Whether a new `.grad` may come from a consumed one that the last pass did not replace."""
    return x._leftover_read > 0 and x._leftover_read == read(x).time and not x._zeroed


def count_reads() -> int:
    return history.reads


def store(x: Tensor, grad: Tensor | None) -> None:
    write(x, EMPTY if grad is None else GradState(grad, next_sequence_number()))


def drop_consumed(leaves: Iterable[Tensor]) -> None:
    """Before a backward pass, so that a model never holds two sets of gradients."""
    with lock:
        for x in leaves:
            if read(x, pending_only=True).grad is None:
                write(x, EMPTY)


def accumulate(grads: Mapping[Tensor, Tensor], in_place: bool) -> None:
    history.last_pass = next_sequence_number()
    with lock:
        for x, grad in grads.items():
            held, mixed = read(x, pending_only=True), False
            if held.grad is not None:
                mixed = held.mixed or held.is_interrupted(history.last_step)
                grad = no_grad().call(operator.iadd if in_place else operator.add, held.grad, grad)
            write(x, GradState(grad, next_sequence_number(), EMPTY.consumers, mixed))


def consume(params: Iterable[Tensor], optimizer: object) -> None:
    now = history.last_step = next_sequence_number()
    consumer = frozenset([optimizer])
    for x in params:
        if (state := read(x)).grad is not None:
            consumers = state.consumers | consumer if state.consumers else consumer
            write(x, GradState(state.grad, now, consumers))


def withhold(x: Tensor, optimizer: object) -> None:
    """Keep a gradient that is already consumed from this optimizer too."""
    if (state := read(x)).consumers:
        write(x, state._replace(consumers=state.consumers | {optimizer}))


def excuse_write(x: Tensor) -> None:
    """Do not take a consumed gradient that has just been clipped for an attempt to reuse it."""
    if (state := read(x)).consumers:
        write(x, state._replace(time=next_sequence_number()))


def is_interrupted(x: Tensor) -> bool:
    return read(x, pending_only=True).is_interrupted(history.last_step)


def grads_for(
    params: Iterable[Tensor], optimizer: object, again: bool = False
) -> dict[Tensor, Tensor]:
    """The gradients that this optimizer has yet to use.

    A program that calls `zero_grad()` gets PyTorch's results, and so may use a gradient `again`.
    """
    return {x: grad for x in params if (grad := _grad_for(x, optimizer, again)) is not None}


def _grad_for(x: Tensor, optimizer: object, again: bool) -> Tensor | None:
    state = read(x)
    if not state.consumers:
        if state.mixed and not x._zeroed:
            raise RuntimeError(
                f"step: the gradient of a parameter of shape {x.shape} sums backward passes from "
                "before and after another optimizer's step, as when a generator's loss leaks into "
                "its critic. Call zero_grad() where this optimizer's gradients should start afresh"
            )
        return state.grad
    is_new = optimizer not in state.consumers and x.requires_grad
    if is_new or (x._zeroed and (again or state.is_modified())):
        return latest_grad(x)
    if x.requires_grad and state.is_modified():
        raise RuntimeError(
            f"step: the gradient of a parameter of shape {x.shape} was changed in place after a "
            "step consumed it. Call zero_grad() after each step"
        )
    return None
