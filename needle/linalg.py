"""Linear algebra with the signatures of `numpy.linalg`, on a matrix or a batch of them."""

from needle.ops.decompositions import (
    LinAlgError,
    cholesky,
    det,
    eigh,
    inv,
    norm,
    qr,
    slogdet,
    solve,
    svd,
)

__all__ = ["LinAlgError", "cholesky", "det", "eigh", "inv", "norm", "qr", "slogdet", "solve", "svd"]
