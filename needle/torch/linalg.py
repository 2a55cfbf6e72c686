"""`torch.linalg`. The signs of eigenvectors and singular vectors are LAPACK's to choose."""

from collections.abc import Sequence
from typing import Any

import needle as ndl
from needle.linalg import LinAlgError
from needle.ops import decompositions
from needle.ops.decompositions import EighResult, QRResult, as_lower
from needle.torch.absent import explain_missing_names
from needle.torch.tensors import Tensor

__all__ = [
    "LinAlgError", "cholesky", "det", "eigh", "eigvalsh", "inv", "matrix_norm", "norm", "qr",
    "slogdet", "solve", "svd", "svdvals", "vector_norm",
]  # fmt: skip

Dims = int | Sequence[int] | None


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Any:
    """X, for which A @ X is B, or else X @ A. `B` may also be a vector for each matrix."""
    are_vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    if are_vectors and not left:
        raise RuntimeError("linalg.solve: left=False needs matrices; pass B.unsqueeze(-2)")
    if are_vectors:
        return ndl.linalg.solve(A, B[..., None])[..., 0]
    if left:
        return ndl.linalg.solve(A, B)
    return ndl.transpose(ndl.linalg.solve(ndl.transpose(A), ndl.transpose(B)))


def inv(A: Tensor) -> Any:
    return ndl.linalg.inv(A)


def det(A: Tensor) -> Any:
    return ndl.linalg.det(A)


def slogdet(A: Tensor) -> Any:
    return ndl.linalg.slogdet(A)


# These three read one triangle, as needle's do, but their gradients are symmetric.
def cholesky(input: Tensor, *, upper: bool = False) -> Any:
    if upper:
        return ndl.transpose(decompositions.Cholesky()(ndl.transpose(input)))
    return decompositions.Cholesky()(input)


def eigh(input: Tensor, UPLO: str = "L") -> Any:
    return EighResult(*decompositions.Eigh()(as_lower(input, UPLO)))


def eigvalsh(input: Tensor, UPLO: str = "L") -> Any:
    return decompositions.Eigvalsh()(as_lower(input, UPLO))


def qr(A: Tensor, mode: Any = "reduced") -> Any:
    result = ndl.linalg.qr(A, mode)
    return QRResult(A.new_zeros(0), result) if mode == "r" else result


def svd(A: Tensor, full_matrices: bool = True) -> Any:
    return ndl.linalg.svd(A, full_matrices)


def svdvals(A: Tensor) -> Any:
    return ndl.linalg.svd(A, compute_uv=False)


def norm(
    input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return ndl.linalg.norm(input if dtype is None else input.to(dtype), ord, dim, keepdim)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    x = x if dtype is None else x.to(dtype)
    return ndl.norm(x, ord, None if dim in ((), []) else dim, keepdim)


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    if len(dim) != 2:
        raise RuntimeError(f"linalg.matrix_norm: dim must name two axes, not {dim}")
    if ord == "fro":
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    return norm(input, ord, dim, keepdim, dtype=dtype)


explain_missing_names(__name__)
