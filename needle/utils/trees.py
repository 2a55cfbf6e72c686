"""Values nested in lists, tuples and dicts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any, leaf_types: tuple[type, ...] = ()) -> Any:
    if isinstance(tree, dict):
        mapped = {key: map_leaves(function, value, leaf_types) for key, value in tree.items()}
        return Counter(mapped) if type(tree) is Counter else mapped
    if isinstance(tree, list | tuple) and not isinstance(tree, leaf_types):
        items = [map_leaves(function, item, leaf_types) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def branches(tree: Any) -> Iterator[Any]:
    """The lists, tuples and dicts themselves."""
    if isinstance(tree, dict | list | tuple):
        yield tree
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from branches(item)


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """`tree`, with `values` in place of its leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def leaves_like(template: Any, tree: Any) -> list[Any]:
    """The parts of `tree` that lie where `template` has its leaves."""
    if isinstance(template, dict):
        if isinstance(tree, dict) and tree.keys() == template.keys():
            return [x for key in template for x in leaves_like(template[key], tree[key])]
    elif isinstance(template, list | tuple):
        if isinstance(tree, list | tuple) and len(tree) == len(template):
            return [x for pair in zip(template, tree, strict=True) for x in leaves_like(*pair)]
    else:
        return [tree]
    raise ValueError(f"expected a value nested like {map_leaves(lambda _: ..., template)}")
