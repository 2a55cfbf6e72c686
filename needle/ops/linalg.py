"""The matrix product, the linear layer's, the outer product and the covariance."""

import math
from collections.abc import Sequence

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor
from needle.autograd.backward import needed
from needle.autograd.lazy import LazyGradient
from needle.autograd.modes import mode
from needle.autograd.precision import autocast, precision
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import floating, int64, promote
from needle.backend.shapes import broadcast_shapes
from needle.fusion import Composite, planned_gradient
from needle.ops.shapes import Reshape, Transpose, cat_rows, sum_to

MAX_ROWS = 2048  # of a lazy product: more would hold memory, and run no faster


class MatMul(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        if a.ndim >= 2 == b.ndim and (dtype := a.dtype) is b.dtype and dtype.kind == "f":
            k, n = b.shape
            # The commonest case, and quick enough to feel the checks below.
            if k == a.shape[-1] > 0:
                rows = a if a.ndim == 2 else device.reshape(a, (a.size // k, k))
                out = device.empty((len(rows), n), dtype)
                device.matmul(out, rows, b, precision.bfloat16)
                return out if a.ndim == 2 else out.reshape(*a.shape[:-1], n)
        if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
            raise ValueError(f"matmul: cannot multiply {a.shape} by {b.shape}: inner sizes differ")
        dtype = promote(a.dtype, b.dtype)
        working = dtype if dtype.kind == "f" else int64
        product = _product(device, device.cast(a, working), device.cast(b, working))
        return device.cast(product, dtype)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        if mode.grad and a.ndim == b.ndim == 2:
            return grad @ b.T if needs_a else None, a.T @ grad if needs_b else None
        # The same rule follows in fewer ops and in the best layout.
        if b.ndim != 2:
            return self._for_vectors_and_batches(grad, node)
        if _is_transposed(b) and a.ndim >= 2:
            return _for_transposed(a, b, grad, needs_a, needs_b)
        return (
            _LINEAR[True](grad, b) if needs_a else None,
            _outer_products(a, grad, b) if needs_b else None,
        )

    @planned_gradient
    def _for_vectors_and_batches(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        if _is_transposed(b) and a.ndim >= 2:
            return _for_transposed(a, b, grad, needs_a, needs_b)
        if b.ndim == 1:
            return (
                grad[..., None] * b if needs_a else None,
                grad.flatten() @ _rows(a) if needs_b else None,
            )
        left, grad = (a[None], grad[..., None, :]) if a.ndim == 1 else (a, grad)
        return (
            Reshape(a.shape)(sum_to(grad @ _TRANSPOSE(b), left.shape)) if needs_a else None,
            _summed_products(left, grad, b.shape) if needs_b else None,
        )


def _for_transposed(a: Tensor, b: Tensor, grad: Tensor, needs_a: bool, needs_b: bool) -> Gradients:
    """The gradient of a transposed `b` is transposed too, which saves a copy later."""
    source = _TRANSPOSE(b)
    return (
        sum_to(grad @ source, a.shape) if needs_a else None,
        _TRANSPOSE(_summed_products(grad, a, source.shape)) if needs_b else None,
    )


_MATMUL, _TRANSPOSE = MatMul(), Transpose()  # ops have no state, so these serve every call


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else Reshape((math.prod(x.shape[:-1]), x.shape[-1]))(x)


def _is_transposed(x: Tensor) -> bool:
    a = x._array  # noqa: SLF001
    return a.ndim >= 2 and a.strides[-2] < a.strides[-1] and min(a.shape[-2:]) > 1


class TransposedMatMul(KernelOp):
    """a.T @ b for two matrices, as one op."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        return _MATMUL.compute_on(device, (a.swapaxes(0, 1), b))

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (a, b), (needs_a, needs_b) = node.inputs, needed(node)
        return b @ grad.T if needs_a else None, a @ grad if needs_b else None


_TRANSPOSED_MATMUL = TransposedMatMul()


def _summed_products(left: Tensor, right: Tensor, shape: Shape) -> Tensor:
    """left.T @ right, summed over the leading axes that `shape` lacks."""
    if len(shape) == 2:
        left, right = _rows(left), _rows(right)
    return sum_to(_TRANSPOSE(left) @ right, shape)


class OuterProducts(LazyGradient):
    """The sum of several left.T @ right, as one product of all their rows.

    This is the gradient of a weight that a recurrent network uses at every time step.
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        super().__init__((left, right), precision.bfloat16, len(left), MAX_ROWS)
        self.bfloat16 = precision.bfloat16

    def compute(self, *columns: Sequence[Tensor]) -> Tensor:
        left, right = map(cat_rows, columns)
        if self.bfloat16 is not precision.bfloat16:
            return autocast(self.bfloat16).call(_TRANSPOSED_MATMUL, left, right)
        return _TRANSPOSED_MATMUL(left, right)


def _outer_products(left: Tensor, right: Tensor, weight: Tensor) -> Tensor | LazyGradient:
    """left.T @ right, which is the gradient of `weight`."""
    left, right = _rows(left), _rows(right)
    (rows, m), n = left.shape, right.size(1)
    # With few rows, writing the result would cost more than reading them.
    if rows * (m + n) < m * n and left.dtype is right.dtype is weight.dtype:
        return OuterProducts(left, right).deferred()
    return _TRANSPOSED_MATMUL(left, right)


class MatMulAdd(MatMul):
    """x @ weight + bias, or x @ weight.T + bias. The bias may be absent, and never widens it."""

    def __init__(self, transposed: bool) -> None:
        self.transposed = transposed

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        x, weight, *bias = arrays
        weight = weight.swapaxes(0, 1) if self.transposed else weight
        out = _MATMUL.compute_on(device, (x, weight))
        if bias:
            device.map("add", out, out, bias[0])
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (x, weight, *others), (needs_x, needs_weight, *needs_others) = node.inputs, needed(node)
        left, right = (grad, x) if self.transposed else (x, grad)
        parts = [
            _LINEAR[not self.transposed](grad, weight) if needs_x else None,
            _outer_products(left, right, weight) if needs_weight else None,
        ]
        for bias, want in zip(others, needs_others, strict=True):
            parts.append(sum_to(grad, bias.shape) if want else None)
        return parts


_LINEAR = {transposed: MatMulAdd(transposed) for transposed in (False, True)}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """x @ weight + bias for an (in, out) weight, or x @ weight.T + bias for an (out, in) one."""
    if weight.ndim != 2:
        product = x @ (weight.T if transposed else weight)
        return product if bias is None else product + bias
    inputs = [x, weight]
    if bias is not None:
        width = weight.size(0 if transposed else 1)
        fits = bias.shape == (width,) or bias.shape == (*x.shape[:-1], width)
        if not (fits and bias.dtype is weight.dtype):
            return linear(x, weight, None, transposed) + bias
        inputs.append(bias)
    return _LINEAR[transposed](*inputs)


def _product(device: Device, a: Array, b: Array) -> Array:
    if a.ndim == 2 == b.ndim:
        out = device.empty((len(a), b.shape[1]), a.dtype)
    elif b.ndim <= 2:  # one large product in place of many small ones
        rows = device.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        product = _product(device, rows, b if b.ndim == 2 else b[:, None])
        return product.reshape(a.shape[:-1] + b.shape[1:])
    elif a.ndim == 1:
        return _product(device, a[None], b)[..., 0, :]
    else:
        if (batches := (a.shape[:-2], b.shape[:-2]))[0] != batches[1]:
            batch = broadcast_shapes(f"matmul of {a.shape} by {b.shape}", *batches)
            a, b = (device.storage.broadcast(x, batch + x.shape[-2:]) for x in (a, b))
        out = device.empty(a.shape[:-1] + b.shape[-1:], a.dtype)
    device.matmul(out, a, b, precision.bfloat16)
    return out


def matmul(a: Operand, b: Operand) -> Tensor:
    """The matrix product a @ b: (..., m, k) by (..., k, n) gives (..., m, n).

    As in numpy, leading axes broadcast, and a vector acts as a row on the left or a column on the
    right.

    >>> matmul([[1, 2]], [3, 4]).tolist()
    [11]
    """
    return _MATMUL(a, b)


class Outer(Composite):
    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        if (a.ndim, b.ndim) != (1, 1):
            raise ValueError(f"outer takes 1 and 1 axes, not the shapes {a.shape} and {b.shape}")
        return a[:, None] * b


def outer(a: Operand, b: Operand) -> Tensor:
    """The outer product of two vectors: out[i, j] = a[i] * b[j].

    >>> outer([1, 2], [3, 4]).tolist()
    [[3, 4], [6, 8]]
    """
    return Outer()(a, b)


class Covariance(Composite):
    def __init__(self, correction: float) -> None:
        self.correction = correction

    def formula(self, a: Tensor, fweights: Tensor, aweights: Tensor) -> Tensor:
        dtype = floating(promote(a.dtype, aweights.dtype))
        rows = a if a.ndim == 2 else a.reshape(1, a.numel())
        rows = rows if a.dtype.kind == "f" else rows.double()
        weights = (fweights.to(dtype) * aweights).broadcast_to(rows.shape[1])
        total = weights.sum()
        for _ in range(2):  # the second pass removes the rounding error of the first mean
            rows = rows - (rows * weights).sum(1, keepdims=True) / total
        degrees = total - self.correction * (weights * aweights).sum() / total
        return ((rows * weights) @ rows.T / degrees.relu()).to(dtype).squeeze()


def _weights(name: str, given: Operand | None, a: Tensor) -> Tensor:
    if given is None:
        return as_tensor(1, beside=a)
    weights = as_tensor(given, beside=a)
    if weights.shape != (a.shape[-1:] or (1,)):
        raise ValueError(
            f"cov: {name} of shape {weights.shape} do not fit the columns of {a.shape}"
        )
    if (weights < 0).any() or not weights.any():
        raise ValueError(f"cov: {name} cannot be negative, or all zero")
    return weights


def cov(
    a: Operand,
    *,
    correction: float = 1,
    fweights: Operand | None = None,
    aweights: Operand | None = None,
) -> Tensor:
    """The covariance matrix of the variables in the rows of `a`. One variable gives a scalar.

    Each column is an observation. The estimate is unbiased by default, and `correction=0` divides
    by the number of observations instead. `fweights` are their frequencies, and `aweights` their
    reliabilities. Weights are checked by value, so `jit` runs a call with weights eagerly.

    >>> cov([[1.0, 2.0, 3.0], [6.0, 4.0, 2.0]]).tolist()
    [[1.0, -2.0], [-2.0, 4.0]]
    """
    a = as_tensor(a)
    if a.ndim > 2:
        raise ValueError(f"cov: needs a vector or a matrix, not the shape {a.shape}")
    counts = _weights("fweights", fweights, a)
    if fweights is not None and counts.dtype.kind == "f":
        raise TypeError(f"cov: fweights must be integers, not {counts.dtype}")
    return Covariance(correction)(a, counts, _weights("aweights", aweights, a))
