"""einsum, as a series of matrix products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from needle.autograd import Operand, Tensor, as_tensors
from needle.fusion import Composite

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Labeled(NamedTuple):
    tensor: Tensor
    labels: list[str]  # one for each axis


def _labels(term: str, spare: int) -> list[str]:
    """An ellipsis stands for `spare` axes, numbered from the last so that they broadcast."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"einsum: {term!r} is not a list of letters with at most one '...'")
    before, ellipsis, after = match.groups()
    return [*before, *(f"...{-i}" for i in range(spare if ellipsis else 0, 0, -1)), *after]


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Labeled], list[str]]:
    """The operands with their labels, and the result's labels."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(tensors):
        raise ValueError(f"einsum: {equation!r} has {len(terms)} operands, not {len(tensors)}")
    operands = []
    for term, x in zip(terms, tensors, strict=True):
        labels = _labels(term, x.ndim - len(term.replace("...", "")))
        if len(labels) != x.ndim:
            raise ValueError(f"einsum: {term!r} does not name each axis of the shape {x.shape}")
        operands.append(Labeled(x, labels))
    uses = Counter(label for x in operands for label in x.labels)
    if not arrow:
        output = "..." + "".join(sorted(x for x in uses if x.isalpha() and uses[x] == 1))
    result = _labels(output, sum(not label.isalpha() for label in uses))
    if len(set(result)) < len(result) or not all(label in uses for label in result):
        raise ValueError(f"einsum: {output!r} must name axes of the operands, each at most once")
    return operands, result


def _diagonal(x: Labeled) -> Labeled:
    """Where a label is repeated, keep the elements whose indices along those axes are equal."""
    sizes = dict(zip(x.labels, x.tensor.shape, strict=True))
    if len(sizes) == len(x.labels):
        return x
    if x.tensor.shape != tuple(sizes[label] for label in x.labels):
        raise ValueError(f"einsum: axes with one label differ in size, in {x.tensor.shape}")
    indices = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True), strict=True))
    return Labeled(x.tensor[tuple(indices[label] for label in x.labels)], list(sizes))


def _sizes(operands: list[Labeled]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x in operands:
        for label, n in zip(x.labels, x.tensor.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = n
            elif n not in (1, sizes[label]):
                raise ValueError(f"einsum: {label!r} has the sizes {sizes[label]} and {n}")
    return sizes


def _squeezed(x: Labeled, sizes: dict[str, int], result: list[str]) -> Labeled:
    """An axis of length 1 is as good as absent if it meets a longer one, or is summed over."""
    kept = [
        label
        for label, n in zip(x.labels, x.tensor.shape, strict=True)
        if n != 1 or (sizes[label] == 1 and label in result)
    ]
    return x if kept == x.labels else Labeled(x.tensor.reshape([sizes[k] for k in kept]), kept)


def _arranged(x: Labeled, labels: Sequence[str]) -> Tensor:
    """Put these axes in this order, and sum over the others."""
    others = [i for i, label in enumerate(x.labels) if label not in labels]
    ordered = x.tensor.permute(*others, *map(x.labels.index, labels))
    return ordered.sum(tuple(range(len(others)))) if others else ordered


def _product(a: Labeled, b: Labeled, wanted: Collection[str], sizes: dict[str, int]) -> Labeled:
    """(batch, rows, inner) @ (batch, inner, columns), where each stands for a group of labels."""
    batch = [x for x in a.labels if x in b.labels and x in wanted]
    inner = [x for x in a.labels if x in b.labels and x not in wanted]
    rows = [x for x in a.labels if x not in b.labels and x in wanted]
    columns = [x for x in b.labels if x not in a.labels and x in wanted]
    m, k, n = (math.prod(sizes[x] for x in group) for group in (rows, inner, columns))
    leading = [sizes[x] for x in batch]
    left = _arranged(a, batch + rows + inner).reshape(*leading, m, k)
    right = _arranged(b, batch + inner + columns).reshape(*leading, k, n)
    product, labels = left @ right if inner else left * right, batch + rows + columns
    return Labeled(product.reshape([sizes[x] for x in labels]), labels)


def _contract_a_pair(
    operands: list[Labeled], result: list[str], sizes: dict[str, int]
) -> list[Labeled]:
    """Replace two operands by their product: the two for which that is smallest."""
    choices = []
    for i, j in combinations(range(len(operands)), 2):
        others = [x for k, x in enumerate(operands) if k not in (i, j)]
        wanted = set(result).union(*(x.labels for x in others))
        size = math.prod(sizes[x] for x in wanted & {*operands[i].labels, *operands[j].labels})
        choices.append((size, i, j, wanted, others))
    _, i, j, wanted, others = min(choices)
    return [_product(operands[i], operands[j], wanted, sizes), *others]


class Einsum(Composite):
    def __init__(self, equation: str) -> None:
        self.equation = equation

    def formula(self, *tensors: Tensor) -> Tensor:
        labeled, result = _parse(self.equation, tensors)
        sizes = _sizes(labeled := [_diagonal(x) for x in labeled])
        if len(labeled) > 1:
            labeled = [_squeezed(x, sizes, result) for x in labeled]
        while len(labeled) > 1:
            labeled = _contract_a_pair(labeled, result, sizes)
        return _arranged(labeled[0], result)


def einsum(equation: str, *operands: Operand | Sequence[Operand]) -> Tensor:
    """Einstein summation: multiply the operands, and sum over the letters not in the result.

    "ij,jk->ik" is a matrix product, and "ii->i" a diagonal. "..." stands for any other axes, which
    broadcast. Without "->", the result has those axes, and then the letters that occur once, in
    sorted order. Operands are multiplied two at a time, the smallest product first.

    >>> einsum("ij,j->i", np.array([[1, 2], [3, 4]]), np.array([1, 10])).tolist()
    [21, 43]
    """
    given: Sequence[Any] = operands
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = given[0]
    op, tensors = Einsum(equation), as_tensors(*given)
    return op(*tensors) if len(tensors) > 1 else op.formula(*tensors)  # which may be a view
