"""Products of vectors and matrices, and the two names of `linalg` that `torch` has too."""

# needle's ops are annotated with its base class, though they return the class of their inputs.
# mypy: disable-error-code="return-value"
from __future__ import annotations

from typing import TYPE_CHECKING, Any

import needle as ndl
from needle import ops
from needle.ops import indexing
from needle.torch import layouts
from needle.torch.functions.promotion import floats
from needle.torch.wrappers import retyped

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor


matmul = retyped(ops.matmul)


def _wrong_ndims(name: str, ndims: tuple[int, int], a: Tensor, b: Tensor) -> ValueError:
    shapes = f"{a.shape} and {b.shape}"
    return ValueError(f"{name} takes {ndims[0]} and {ndims[1]} axes, not the shapes {shapes}")


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    if (input.ndim, mat2.ndim) != (2, 2):
        raise _wrong_ndims("mm", (2, 2), input, mat2)
    return input @ mat2


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    if (input.ndim, mat2.ndim) != (3, 3):
        raise _wrong_ndims("bmm", (3, 3), input, mat2)
    return input @ mat2


def mv(input: Tensor, vec: Tensor) -> Tensor:
    if (input.ndim, vec.ndim) != (2, 1):
        raise _wrong_ndims("mv", (2, 1), input, vec)
    return input @ vec


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    if (input.ndim, tensor.ndim) != (1, 1):
        raise _wrong_ndims("dot", (1, 1), input, tensor)
    return input @ tensor


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return ops.outer(input, vec2)


def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    return ops.cov(floats(input), correction=correction, fweights=fweights, aweights=aweights)


def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise ValueError(f"trace takes a matrix, not the shape {input.shape}")
    return input.diag().sum()


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """beta * input + alpha * mat1 @ mat2. With beta=0, not even a NaN in `input` counts."""
    if (mat1.ndim, mat2.ndim) != (2, 2):
        raise _wrong_ndims("addmm", (2, 2), mat1, mat2)
    if beta != 1:
        scale = indexing.as_fill_value("addmm", beta, input)
        input = retyped(ops.where)(scale != 0, input * scale, scale)
    if alpha != 1:
        mat1 = mat1 * indexing.as_fill_value("addmm", alpha, mat1)
    return ops.linalg.linear(mat1, mat2, input, transposed=False)


def einsum(equation: str, *operands: Any) -> Tensor:
    result = ops.einsum(equation, *operands)
    given, _, kept = equation.replace(" ", "").partition("->")
    if len(operands) == 1 and set(given) == set(kept) and isinstance(operands[0], ndl.Tensor):
        return layouts.as_diagonal(result, operands[0], equation)
    return layouts.strided(result)


def det(input: Tensor) -> Tensor:
    return ndl.linalg.det(input)


def inverse(input: Tensor) -> Tensor:
    return ndl.linalg.inv(input)
