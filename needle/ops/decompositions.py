"""The ops of `needle.linalg`. numpy's LAPACK computes them, on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors
from needle.autograd.backward import needed
from needle.autograd.precision import autocast
from needle.autograd.primitives import OnHost
from needle.autograd.tuples import with_zeros
from needle.backend import Arrays, Device, HostArray
from needle.backend.device import Pure
from needle.backend.dtypes import float32, float64, floating, promote
from needle.backend.shapes import Axes, as_axes
from needle.ops import reductions
from needle.ops.comparisons import where
from needle.ops.factories import eye
from needle.ops.indexing import tril
from needle.ops.shapes import cat, permute, reshape, sum_to, transpose

# Eigenvalues or singular values that differ by less than this, relative to the largest, are tied.
RESOLUTION = {float32: 1e-6, float64: 1e-13}
MAX_SIZE_TO_INVERT, MAX_SIZE_TO_SOLVE = 32, 64  # of a triangular matrix; a larger one is split

_TIED = (
    "the vectors of repeated eigenvalues or singular values have no derivative, nor have those of "
    "a singular value of 0. Perturb the matrix, or use the values alone"
)
_EXTRA_COLUMNS = (
    "the extra vectors of a full svd or a complete qr have no derivative; "
    "pass full_matrices=False, or mode='reduced'"
)
_DEPENDENT = "qr has no derivative if the leading columns of the matrix are linearly dependent"


class LinAlgError(np.linalg.LinAlgError, RuntimeError):
    """The error for an unsuitable matrix, or for a factor that has no derivative.

    The matrix may be singular, not square or not positive definite, or hold an inf or NaN in `eigh`
    or `svd`. This is a subclass of numpy's `LinAlgError`, and of `RuntimeError`.
    """


def _run(name: str, routine: Callable[..., Any], *arrays: HostArray) -> Any:
    try:
        with np.errstate(all="ignore"):
            return routine(*arrays)
    except ValueError as error:
        shapes = " and ".join(str(a.shape) for a in arrays)
        raise LinAlgError(f"{name} of {shapes}: {error}") from None


def _of_finite(routine: Callable[..., Any], a: HostArray, **options: Any) -> Any:
    """Given an infinity, LAPACK's SVD may never return. Given a NaN, eigh may ignore it."""
    if not np.isfinite(a).all():
        raise ValueError("the matrix holds an infinity or NaN")
    return routine(a, **options)


class Lapack(KernelOp):
    """routine(*inputs, **settings), in floats of one dtype."""

    routine: Callable[..., Any]

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)

    def compute_on(self, device: Device, arrays: Arrays) -> Any:
        routine = partial(type(self).routine, **vars(self))
        return device.call(Pure(_run, type(self).__name__, routine), *arrays)

    def __call__(self, *operands: Operand) -> Any:
        inputs = as_tensors(*operands)
        dtype = floating(promote(*[x.dtype for x in inputs]))
        with autocast(False):  # so that the products in the gradient rule keep full precision
            return super().__call__(*[x.to(dtype) for x in inputs])


def _check_zero(reason: str, x: HostArray, mask: HostArray) -> HostArray:
    if (mask & (abs(x) > 0)).any():
        raise LinAlgError(f"backward: {reason}")
    return x


class ZeroWhere(OnHost):
    """Its first input. It raises unless that is 0 under a mask, and so does its gradient."""

    differentiable = True
    transposable = False  # nor is an op whose rule uses it: forward mode would fail more checks

    def __init__(self, reason: str) -> None:
        super().__init__(_check_zero, reason)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return self(grad, node.inputs[1]), None


class UnusedColumns(ZeroWhere):
    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        raise LinAlgError(f"backward: {_EXTRA_COLUMNS}")  # or jvp would give them a derivative of 0


def _leading_columns(grad: Tensor, count: int) -> Tensor:
    if grad.shape[-1] == count:
        return grad
    is_extra = as_tensor(np.arange(grad.shape[-1]) >= count, beside=grad)
    return UnusedColumns(_EXTRA_COLUMNS)(grad, is_extra)[..., :count]


def _diagonal_mask(a: Tensor) -> Tensor:
    return eye(a.shape[-1], dtype=bool, device=a.device)


def _symmetric_part(a: Tensor) -> Tensor:
    return (a + transpose(a)) / 2


def _mirrored(a: Tensor) -> Tensor:
    """The symmetric matrix that has the lower triangle of `a`."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"a symmetric matrix must be square, but the shape is {a.shape}")
    return tril(a) + transpose(tril(a, -1))


def _is_negligible(x: Tensor, beside: Tensor, axis: int) -> Tensor:
    if not beside.numel():
        return x == 0
    largest = reductions.max(abs(beside.detach()), axes=axis, keepdims=True)
    return abs(x) <= largest * RESOLUTION[x.dtype]


def _solve(a: HostArray, b: HostArray) -> HostArray:
    """By substitution if `a` is block triangular, where numpy would factor it all the same."""
    if a.ndim > 1 < b.ndim and a.shape[-2] == a.shape[-1] == b.shape[-2] > MAX_SIZE_TO_SOLVE:
        top, bottom = slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)
        for first, second in (top, bottom), (bottom, top):
            if not a[..., first, second].any():
                x = _solve(a[..., first, first], b[..., first, :])
                y = _solve(a[..., second, second], b[..., second, :] - a[..., second, first] @ x)
                return np.concatenate((x, y) if first is top else (y, x), -2)
    return np.linalg.solve(a, b)


class Solve(Lapack):
    routine = _solve

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        db = self(transpose(a), grad)
        return (
            sum_to(-db @ transpose(node), a.shape) if needs_a else None,
            sum_to(db, b.shape) if needs_b else None,
        )


def solve(a: Operand, b: Operand) -> Tensor:
    """Solve the linear system a @ x = b for x.

    `b` is a vector only if it has one axis. Otherwise it holds matrices, and leading axes
    broadcast.

    >>> solve([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0]).tolist()
    [2.0, 3.0]
    """
    a, b = as_tensors(a, b)
    if a.ndim == 2 < b.ndim:  # as more columns, so that `a` is factored once
        rows = transpose(b)
        return transpose(transpose(Solve()(a, transpose(rows.flatten(0, -2)))).reshape(rows.shape))
    return Solve()(a, b[:, None])[..., 0] if b.ndim == 1 else Solve()(a, b)


class Inv(Lapack):
    routine = np.linalg.inv

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return -transpose(node) @ grad @ transpose(node)


def inv(a: Operand) -> Tensor:
    """The inverse of each matrix. To multiply by it, `solve` is faster and more accurate."""
    return Inv()(a)


def _lower_inverse(a: HostArray) -> HostArray:
    """By halves, in matrix products. numpy has no triangular solver, and `inv` would factor `a`."""
    if a.shape[-1] <= MAX_SIZE_TO_INVERT:
        return np.linalg.inv(np.tril(a))
    k, result = a.shape[-1] // 2, np.zeros(a.shape, a.dtype)
    result[..., :k, :k] = first = _lower_inverse(a[..., :k, :k])
    result[..., k:, k:] = second = _lower_inverse(a[..., k:, k:])
    result[..., k:, :k] = -second @ (a[..., k:, :k] @ first)
    return result


class LowerInverse(Inv):
    """The inverse of the lower triangle of each square matrix."""

    routine = _lower_inverse

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return tril(super().gradient(grad, node))


def _products_of_the_others(s: HostArray) -> HostArray:
    """Along the last axis, and with no division, since some may be 0."""
    before, after = (
        np.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1] for x in (s, s[..., ::-1])
    )
    return before * after[..., ::-1]


def _cofactors(a: HostArray) -> HostArray:
    """det(a) inv(a).T, or the same from the SVD where there is no inverse, or it overflows."""
    wide = a.astype(float64)
    sign, log_size = (np.asarray(x)[..., None, None] for x in np.linalg.slogdet(wide))
    inverse = np.linalg.inv(np.where(sign, wide, np.eye(a.shape[-1])) if 0 in sign else wide)
    is_hard = (np.isinf(log_size) | ~np.isfinite(inverse)).any((-2, -1))
    is_hard &= ~np.isnan(log_size[..., 0, 0])  # a NaN just spreads
    # In two factors, since a cofactor may be in range though the determinant is not.
    root = np.minimum(np.exp(log_size / 2), np.finfo(float64).max)
    result = (inverse * root * (sign * root)).mT
    if is_hard.any():
        u, s, vh = _of_finite(np.linalg.svd, wide[is_hard])
        result[is_hard] = (u * _products_of_the_others(s)[:, None]) @ vh * _orientation(u, vh)
    return result.astype(a.dtype, copy=False)


def _orientation(u: HostArray, vh: HostArray) -> HostArray:
    return np.sign(np.linalg.det(u @ vh))[..., None, None]


def _det_hessian_times(a: HostArray, direction: HostArray) -> HostArray:
    """From the SVD. The formula in inv(a) cancels where `a` is nearly singular."""
    u, s, vh = _of_finite(np.linalg.svd, a.astype(float64))
    h, diagonal = u.mT @ direction @ vh.mT, np.eye(a.shape[-1], dtype=bool)
    minors = np.where(diagonal, 0, _products_of_the_others(np.where(diagonal, 1, s[..., None, :])))
    inner = np.where(diagonal, minors @ np.linalg.diagonal(h)[..., None], -minors * h.mT)
    return (u @ inner @ vh * _orientation(u, vh)).astype(a.dtype)


class Det(Lapack):
    routine = np.linalg.det

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return grad[..., None, None] * Cofactors()(node.inputs[0])


class Cofactors(Lapack):
    routine = _cofactors

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return DetHessianTimes()(node.inputs[0], grad)


class DetHessianTimes(Lapack):
    routine = _det_hessian_times

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        if needed(node)[0]:
            raise NotImplementedError("det has only two derivatives; slogdet has all")
        return None, self(node.inputs[0], grad)


def det(a: Operand) -> Tensor:
    """The determinant of each matrix.

    Its first and second derivatives are correct even at a singular matrix. A third one raises.
    """
    return Det()(a)


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Slogdet(Lapack):
    routine = np.linalg.slogdet

    def gradient(self, grads: Any, node: Tensor) -> Gradients:
        _, grad = grads
        return [None if grad is None else grad[..., None, None] * transpose(inv(node.inputs[0]))]


def slogdet(a: Operand) -> SlogdetResult:
    """Return (sign, logabsdet): each determinant's sign, and the log of its absolute value."""
    return SlogdetResult(*Slogdet()(a))


def _cholesky_gradient(lower: Tensor, grad: Tensor, inverse: Tensor | None = None) -> Tensor:
    """L^-T S L^-1 / 2, where S mirrors L.T @ grad. By halves, it takes a sixth of the arithmetic.

    The forward steps are L11 = chol(A11), L21 = A21 L11^-T and L22 = chol(A22 - L21 L21.T).
    """
    if lower.shape[-1] <= MAX_SIZE_TO_SOLVE:
        inverse = LowerInverse()(lower) if inverse is None else inverse
        return transpose(inverse) @ (_mirrored(transpose(lower) @ grad) / 2) @ inverse
    k = lower.shape[-1] // 2
    l11, l21, l22 = lower[..., :k, :k], lower[..., k:, :k], lower[..., k:, k:]
    first = LowerInverse()(l11) if inverse is None else inverse[..., :k, :k]
    second = None if inverse is None else inverse[..., k:, k:]
    d22 = _cholesky_gradient(l22, grad[..., k:, k:], second)
    d21 = (grad[..., k:, :k] / 2 - d22 @ l21) @ first
    d11 = _cholesky_gradient(l11, grad[..., :k, :k] - 2 * (transpose(d21) @ l21), first)
    return cat([cat([d11, transpose(d21)], -1), cat([d21, d22], -1)], -2)


class Cholesky(Lapack):
    """It reads the lower triangle. Like Eigh's, its gradient is for symmetric changes alone."""

    routine = np.linalg.cholesky

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        return _cholesky_gradient(node, grad)


def cholesky(a: Operand, /, *, upper: bool = False) -> Tensor:
    """The Cholesky factor of a positive definite matrix: lower triangular L with L @ L.T = a.

    Only the lower triangle of `a` is read, and only it gets a gradient. With `upper`, the upper
    triangle is read instead, and the result is L.T.
    """
    return transpose(cholesky(transpose(a))) if upper else Cholesky()(_mirrored(as_tensor(a)))


def _over_gaps(values: Tensor, grad: Tensor, mixing: Tensor, zero_is_tied: bool) -> Tensor:
    """The symmetric part of mixing[i, j] / (values[j] - values[i]), with `grad` on the diagonal.

    Where values tie, that is 0 / 0 and the limit is lost, so no gradient may reach them or their
    vectors. A rectangular matrix has further singular values of 0, which `values` leaves out.
    """
    row, diagonal = values[..., None, :], _diagonal_mask(values)
    gaps = where(diagonal, row if zero_is_tied else np.inf, row - transpose(row))
    tied = _is_negligible(gaps, row, -1)
    tied = tied | (diagonal & reductions.any(tied, axes=-2, keepdims=True))
    # An exact tie always raises. There even vectors that are in use may get a gradient of 0, as in
    # v * log(w) @ v.T for the identity.
    numerators = where(gaps == 0, 1, where(diagonal, grad[..., None], mixing))
    return _symmetric_part(ZeroWhere(_TIED)(numerators, tied) / where(tied | diagonal, 1, gaps))


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Eigh(Lapack):
    routine = partial(_of_finite, np.linalg.eigh)
    transposable = False

    def gradient(self, grads: Any, node: Tensor) -> Tensor:
        (w, v), (dw, dv) = node.outputs, grads
        if dv is None:
            return v * dw[..., None, :] @ transpose(v)
        dw, dv = with_zeros(grads, node)
        return v @ _over_gaps(w, dw, transpose(v) @ dv, zero_is_tied=False) @ transpose(v)


class Eigvalsh(Lapack):
    routine = partial(_of_finite, np.linalg.eigvalsh)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        _, v = Eigh()(node.inputs[0])
        return v * grad[..., None, :] @ transpose(v)


def as_lower(a: Operand, UPLO: str) -> Tensor:
    """`a`, with the triangle that "L" or "U" names below the diagonal."""
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    return as_tensor(a) if UPLO.upper() == "L" else transpose(a)


def eigh(a: Operand, UPLO: str = "L") -> EighResult:
    """Return (eigenvalues, eigenvectors) of each symmetric matrix, in ascending order.

    The eigenvectors are the columns. `UPLO` is "L" to read only the lower triangle, or "U" for the
    upper. Only that triangle gets a gradient.
    """
    return EighResult(*Eigh(UPLO=UPLO)(_mirrored(as_lower(a, UPLO))))


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class Qr(Lapack):
    routine = np.linalg.qr
    transposable = False

    def gradient(self, grads: Any, node: Tensor) -> Tensor:
        (a,), (q, r), (dq, dr) = node.inputs, node.outputs, with_zeros(grads, node)
        k = min(a.shape[-2:])
        q, r, dq = q[..., :k], r[..., :k, :k], _leading_columns(dq, k)
        if a.shape[-1] == k:
            return self._for_square_r(q, r, dq, dr[..., :k, :])
        # The columns of a wide matrix beyond the first k are only multiplied by q.T.
        dq = dq + a[..., k:] @ transpose(rest := dr[..., k:])
        return cat([self._for_square_r(q, r, dq, dr[..., :k]), q @ rest], -1)

    @staticmethod
    def _for_square_r(q: Tensor, r: Tensor, dq: Tensor, dr: Tensor) -> Tensor:
        total = dq + q @ _mirrored(r @ transpose(dr) - transpose(dq) @ q)
        pivots = reductions.summation(tril(r), -2, keepdims=True)
        total = ZeroWhere(_DEPENDENT)(total, _is_negligible(pivots, r, -2))
        return total @ LowerInverse()(transpose(r))


@overload
def qr(a: Operand, mode: Literal["r"]) -> Tensor: ...
@overload
def qr(a: Operand, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
def qr(a: Operand, mode: str = "reduced") -> QRResult | Tensor:
    """The QR decomposition (Q, R) of each (m, n) matrix, with Q @ R = a.

    R is upper triangular. Q has min(m, n) orthonormal columns, or m if `mode` is "complete". The
    mode "r" returns R alone.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    return qr(a).R if mode == "r" else QRResult(*Qr(mode=mode)(a))


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class Svd(Lapack):
    routine = partial(_of_finite, np.linalg.svd)
    transposable = False

    def gradient(self, grads: Any, node: Tensor) -> Tensor:
        (u, s, vh), (du, ds, dvh) = node.outputs, grads
        k, row = s.shape[-1], s[..., None, :]
        u, v = u[..., :k], transpose(vh)[..., :k]
        if du is None and dvh is None:
            return u * ds[..., None, :] @ transpose(v)
        du, ds, dvh = with_zeros(grads, node)
        du, dv = _leading_columns(du, k), _leading_columns(transpose(dvh), k)
        if is_wide := u.shape[-2] < v.shape[-2]:  # then take the rule for the transpose
            u, du, v, dv = v, dv, u, du
        left, right = transpose(u) @ du, transpose(v) @ dv
        is_tall, is_zero = u.shape[-2] > k, _is_negligible(row, row, -1)
        inner = _over_gaps(s, ds, left + right, zero_is_tied=is_tall)
        are_zero = is_zero & transpose(is_zero)
        twist = ZeroWhere(_TIED)(left - right, are_zero & ~_diagonal_mask(s))
        sums = where(are_zero, 1, row + transpose(row))
        da = u @ (inner + (twist - transpose(twist)) / (2 * sums))
        if is_tall:  # u can also turn out of the space that it spans
            da = da + ZeroWhere(_TIED)(du - u @ left, is_zero) / where(is_zero, 1, row)
        return v @ transpose(da) if is_wide else da @ transpose(v)


class Svdvals(Lapack):
    routine = partial(_of_finite, np.linalg.svdvals)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        u, _, vh = svd(node.inputs[0], full_matrices=False)
        return u * grad[..., None, :] @ vh


def svd(
    a: Operand, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The singular value decomposition (U, S, Vh) of each (m, n) matrix, with U * S @ Vh = a.

    The singular values S are in descending order. With `full_matrices`, U and Vh are square, and
    only their first min(m, n) vectors enter that product. With `compute_uv=False`, the result is S
    alone. With `hermitian`, only the lower triangle is read.
    """
    a = _mirrored(as_tensor(a)) if hermitian else a
    return SVDResult(*Svd(full_matrices=full_matrices)(a)) if compute_uv else Svdvals()(a)


def _matrix_norm(x: Tensor, ord: float | str, rows: int, columns: int) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    x = permute(x, (*others, rows, columns))
    if ord in (2, -2, "nuc"):
        sizes = Svdvals()(x)
    elif ord in (1, -1, np.inf, -np.inf):
        sizes = reductions.norm(x, 1, -2 if ord in (1, -1) else -1)
    else:
        raise ValueError(f"norm: ord must be 'fro', 'nuc', or +- 1, 2 or inf, not {ord!r}")
    if isinstance(ord, str):
        return reductions.summation(sizes, -1)
    return reductions.max(sizes, axes=-1) if ord > 0 else reductions.min(sizes, axes=-1)


def norm(
    x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """The vector norm along one axis, or the matrix norm over two. By default, the Euclidean.

    For a vector, `ord` is the p of `ndl.norm`. For a matrix it is "fro", "nuc" for the sum of the
    singular values, 2 for the largest of them, or 1 or inf for the largest sum of a column's or a
    row's absolute values. -2, -1 and -inf take the smallest.
    """
    x = as_tensor(x)
    axes = as_axes("norm", axis, x.ndim)
    if ord is None and axis is None:
        return reductions.norm(x, 2, None, keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return reductions.norm(x, ord, axes, keepdims)
    if len(axes) != 2:
        raise ValueError(f"norm: there is no norm {ord!r} over the axes {axes} of shape {x.shape}")
    if ord is None or ord == "fro":
        return reductions.norm(x, 2, axes, keepdims)
    result = _matrix_norm(x, ord, *axes)
    return reshape(result, reductions.reduced_sizes(x.shape, axes).kept) if keepdims else result
