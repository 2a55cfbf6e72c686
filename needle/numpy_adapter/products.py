"""numpy's products, polynomials and interpolation, and `np.linalg`."""

import math
import string
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from needle import ops
from needle.autograd import Gradients, Tensor
from needle.autograd.backward import needed
from needle.autograd.primitives import OnHost
from needle.numpy_adapter.proxy import (
    ArrayProxy,
    Function,
    Unsupported,
    asarray,
    computed,
    dummy_like,
    lifted,
    one_element,
    promoted,
    tensors,
)
from needle.ops import decompositions
from needle.utils import trees


def _dot(a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


def _inner(a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    return _tensordot(a, b, (-1, -1))[()] if a.ndim and b.ndim else a * b


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = asarray(a), asarray(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    if (summed := [a.shape[i] for i in left]) != [b.shape[i] for i in right]:
        raise ValueError(f"tensordot: the axes {left} of {a.shape} and {right} of {b.shape} differ")
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    rows, columns, k = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product = a.reshape(math.prod(rows), k) @ b.reshape(k, math.prod(columns))
    return product.reshape(rows + columns)


def _subscripts(labels: Any) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if label is ... else letters[label] for label in labels)


def _einsum(*args: Any, optimize: Any = False) -> Any:
    """`optimize` only concerns the order of the products, which the op chooses itself."""
    if isinstance(args[0], str):
        equation, operands = args[0], args[1:]
    else:
        equation, operands = ",".join(map(_subscripts, args[1::2])), args[:-1:2]
        equation += f"->{_subscripts(args[-1])}" if len(args) % 2 else ""
    if len(operands) == 1:
        dummy = dummy_like(operands[0])
        if np.may_share_memory(dummy, np.einsum(equation, dummy)):
            return operands[0].view_by(partial(ops.einsum, equation))
    parts = promoted(*operands)
    return computed(ops.einsum(equation, *parts).to(parts[0].dtype))


def outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


def _kron(a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    n = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (n - x.ndim) + x.shape) for x in (a, b))
    blocks = np.expand_dims(a, (*range(1, 2 * n, 2),)) * np.expand_dims(b, (*range(0, 2 * n, 2),))
    return blocks.reshape([i * j for i, j in zip(a.shape, b.shape, strict=True)])


def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(asarray(a), axisa, -1), np.moveaxis(asarray(b), axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        raise Unsupported
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axisc if parts[0].ndim else 0)


class Convolve(OnHost):
    """`np.convolve` in the mode "full", or in "valid" with the longer vector first."""

    differentiable = True

    def __init__(self, mode: str) -> None:
        super().__init__(partial(np.convolve, mode=mode))
        self.mode = mode

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, v), (needs_a, needs_v) = node.inputs, needed(node)
        full, valid = Convolve("full"), Convolve("valid")
        da = dv = None
        if needs_a:
            da = (valid if self.mode == "full" else full)(grad, v[::-1])
        if needs_v:
            dv = valid(grad, a[::-1]) if self.mode == "full" else valid(a[::-1], grad)
        return da, dv


def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = sorted((np.atleast_1d(asarray(x)) for x in (a, v)), key=len, reverse=True)
    if mode not in ("full", "same", "valid") or not a.ndim == v.ndim == 1 or not len(v):
        raise Unsupported
    y = Convolve("valid" if mode == "valid" else "full")(*promoted(a, v))
    return ArrayProxy(y[(len(v) - 1) // 2 :][: len(a)] if mode == "same" else y)


def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = asarray(a), asarray(v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _correlate(v, a, mode)[::-1]


def _polyval(p: Any, x: Any) -> Any:
    if isinstance(x, np.poly1d):
        raise Unsupported
    x = asarray(x)
    return reduce(lambda y, coefficient: y * x + coefficient, asarray(p), np.zeros_like(x))


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = map(ArrayProxy, tensors(x, xp, fp, dtype=float))
    if xp.ndim != 1 or xp.shape != fp.shape or len(xp) < 2:
        raise Unsupported
    within = np.clip(x, xp[0], xp[-1])
    i = np.clip(np.searchsorted(xp, within, "right"), 1, len(xp) - 1)
    width = xp[i] - xp[i - 1]
    fraction = np.where(width == 0, 1, (within - xp[i - 1]) / np.where(width == 0, 1, width))
    y = fp[i - 1] + fraction * (fp[i] - fp[i - 1])
    y = np.where(x < xp[0], fp[0] if left is None else left, y)
    return np.where(x > xp[-1], fp[-1] if right is None else right, y)[()]


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    start, stop = (x if type(x) in (int, float) else asarray(x) for x in (start, stop))
    dtype = np.linspace(one_element(start), one_element(stop), 2).dtype
    steps = np.linspace(0, 1, int(num), endpoint, dtype=dtype)
    steps = steps.reshape(-1, *[1] * max(np.ndim(start), np.ndim(stop)))
    return (1 - steps) * start + steps * stop


# np.linalg


def _floats(*arrays: Any) -> list[Tensor]:
    arrays = tuple(map(asarray, arrays))
    dtype = np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in arrays))
    return tensors(*arrays, dtype=dtype)


def _linalg(op: Function, count: int = 1) -> Function:
    def entry(*args: Any, **kwargs: Any) -> Any:
        if len(args) < count:
            raise Unsupported
        return trees.map_leaves(computed, op(*_floats(*args[:count]), *args[count:], **kwargs))

    return entry


def _eigvalsh(a: Tensor, UPLO: str = "L") -> Tensor:
    return decompositions.Eigvalsh()(decompositions._mirrored(decompositions.as_lower(a, UPLO)))


class PseudoInverse(decompositions.Lapack):
    """Its gradient is for changes that keep the rank."""

    routine = partial(decompositions._of_finite, np.linalg.pinv)

    def gradient(self, grad: Tensor, node: Tensor) -> Tensor:
        a, p, g = node.inputs[0], ops.transpose(node), ops.transpose(grad)
        return -p @ grad @ p + (g - a @ (node @ g)) @ (node @ p) + p @ (node @ (g - g @ (node @ a)))


def _pinv(a: Tensor, rcond: float | None = None) -> Tensor:
    return PseudoInverse(rcond=rcond)(a)


def _residuals_and_rank(rcond: float | None, a: Any, b: Any) -> Any:
    return np.linalg.lstsq(a, b, rcond)[1:3]


def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    a, b = _floats(a, b)
    # numpy gives no residuals unless the rank is full, so a replay checks their shape.
    shaped, rank = OnHost(_residuals_and_rank, rcond)(a, b)
    if rcond is None or rcond < 0:
        rcond = np.finfo(float).eps * (max(a.shape) if rcond is None else 1)
    x = (_pinv(a.double(), rcond) @ b.double()).to(a.dtype)
    residuals = ((a @ x - b) ** 2).sum(0).reshape(-1) if len(shaped) else shaped
    return tuple(map(computed, (x, residuals, rank, decompositions.Svdvals()(a))))


def _matrix_power(a: Any, n: int) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not isinstance(n, int | np.integer):
        raise Unsupported
    if n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n == 0:
        return lifted(np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape), a)
    if n == 1:
        return a
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


FUNCTIONS: dict[Any, Function] = {
    np.dot: _dot,
    np.inner: _inner,
    np.vdot: lambda a, b: np.ravel(asarray(a)) @ np.ravel(asarray(b)),
    np.outer: lambda a, b: outer(np.multiply, np.ravel(asarray(a)), np.ravel(asarray(b))),
    np.tensordot: _tensordot,
    np.einsum: _einsum,
    np.vecdot: lambda a, b: (asarray(a)[..., None, :] @ asarray(b)[..., None])[..., 0, 0][()],
    np.kron: _kron,
    np.cross: _cross,
    np.convolve: _convolve,
    np.correlate: _correlate,
    np.polyval: _polyval,
    np.interp: _interp,
    np.linspace: _linspace,
    np.linalg.solve: _linalg(decompositions.solve, 2),
    np.linalg.inv: _linalg(decompositions.inv),
    np.linalg.det: _linalg(decompositions.det),
    np.linalg.slogdet: _linalg(decompositions.slogdet),
    np.linalg.cholesky: _linalg(decompositions.cholesky),
    np.linalg.eigh: _linalg(decompositions.eigh),
    np.linalg.eigvalsh: _linalg(_eigvalsh),
    np.linalg.qr: _linalg(decompositions.qr),
    np.linalg.svd: _linalg(decompositions.svd),
    np.linalg.svdvals: _linalg(decompositions.Svdvals()),
    np.linalg.norm: _linalg(decompositions.norm),
    np.linalg.pinv: _linalg(_pinv),
    np.linalg.lstsq: _lstsq,
    np.linalg.matrix_power: _matrix_power,
    np.linalg.multi_dot: lambda arrays: reduce(np.dot, map(asarray, arrays)),
}
