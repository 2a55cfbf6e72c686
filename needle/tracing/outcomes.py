"""How a recording describes the tensors that a call takes, changes and returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from needle.autograd import Tensor
from needle.autograd.grad_state import EMPTY, GradState
from needle.backend.steps import Ref, ref_to
from needle.utils import trees

Owner = int | Tensor  # a position among the tensor arguments, or a tensor from outside


def tensor_of(owner: Owner, arguments: Sequence[Any]) -> Any:
    return arguments[owner] if isinstance(owner, int) else owner


class Made(NamedTuple):
    """A tensor that a replay must make."""

    ref: Ref
    requires_grad: bool = False
    accumulates: bool = True
    had_graph: bool = False
    grad_state: "GradState | MadeGrad" = EMPTY
    kind: type[Tensor] = Tensor
    layout: Any = None


class Given(NamedTuple):
    """A tensor that was there before the call."""

    owner: Owner


class MadeGrad(NamedTuple):
    """A GradState that a replay must make, since it holds a gradient."""

    grad: Made | Given
    consumers: frozenset[object]
    mixed: bool
    modified: bool
    interrupted: bool


class Input(NamedTuple):
    """An array that each call takes anew: that of a tensor, or of the tensor's gradient."""

    owner: Owner
    of_grad: bool
    layout: Ref


class Effect(NamedTuple):
    owner: Owner
    field: str
    value: Any


def grad_status(state: GradState, pending_only: bool, last_step: int) -> tuple[Any, ...] | None:
    """All that can decide what a call does with a gradient, but its values."""
    if state is EMPTY or (pending_only and state.consumers):
        return None
    grad = state.grad
    layout = None if grad is None else (ref_to(grad._array, 0), grad.requires_grad)
    flags = state.mixed, state.is_modified(), state.is_interrupted(last_step)
    return layout, state.consumers, flags


def descriptions(tree: Any) -> list[Any]:
    """The leaves of a described result. They are tuples, which `trees` would take apart."""
    found: list[Any] = []
    rebuild(found.append, tree)
    return found


def rebuild(function: Callable[[Any], Any], tree: Any) -> Any:
    return trees.map_leaves(function, tree, leaf_types=(Made, Given))
