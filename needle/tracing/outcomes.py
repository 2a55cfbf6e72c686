"""How a recording describes the tensors that a call takes, changes and returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

from needle.autograd import Tensor
from needle.backend.steps import Ref
from needle.utils import trees

Owner = int | Tensor  # a position among the tensor arguments, or a tensor from outside


class Made(NamedTuple):
    """A tensor that a replay must make."""

    ref: Ref
    requires_grad: bool
    accumulates: bool
    had_graph: bool
    grad: Any


class Given(NamedTuple):
    """A tensor that was there before the call."""

    owner: Owner


class Input(NamedTuple):
    """A field that each call reads anew: "_array", or "_grad", whose layout is None if absent."""

    owner: Owner
    field: str
    layout: Ref | None


class Effect(NamedTuple):
    owner: Owner
    field: str
    value: Any


def descriptions(tree: Any) -> list[Any]:
    """The leaves of a described result. They are tuples, which `trees` would take apart."""
    found: list[Any] = []
    rebuild(found.append, tree)
    return found


def rebuild(function: Callable[[Any], Any], tree: Any) -> Any:
    return trees.map_leaves(function, tree, leaf_types=(Made, Given))
