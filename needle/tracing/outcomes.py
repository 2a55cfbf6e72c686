"""How a recording describes the tensors that a call takes, changes and returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from needle.autograd import Tensor, spent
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
    grad: Any = None
    kind: type[Tensor] = Tensor
    mixed: bool = False  # this and the next are for a gradient; see spent.py
    interrupted: bool = False


class Given(NamedTuple):
    """A tensor that was there before the call."""

    owner: Owner


class Input(NamedTuple):
    """An array that each call takes anew: that of a tensor, or of the tensor's gradient."""

    owner: Owner
    of_grad: bool
    layout: Ref


class Effect(NamedTuple):
    owner: Owner
    field: str
    value: Any


def grad_status(x: Tensor) -> tuple[Any, ...] | None:
    """All that can decide what a call does with the gradient that `x` holds, but its values."""
    if (grad := spent.unspent_grad(x)) is None:
        return None
    return ref_to(grad._array, 0), grad.requires_grad, grad._mixed, spent.is_interrupted(grad)


def descriptions(tree: Any) -> list[Any]:
    """The leaves of a described result. They are tuples, which `trees` would take apart."""
    found: list[Any] = []
    rebuild(found.append, tree)
    return found


def rebuild(function: Callable[[Any], Any], tree: Any) -> Any:
    return trees.map_leaves(function, tree, leaf_types=(Made, Given))
