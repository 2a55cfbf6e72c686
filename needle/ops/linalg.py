"""The matrix product."""

import math
from collections.abc import Sequence

from needle.autograd import Gradients, KernelOp, Operand, Tensor
from needle.autograd.backward import needed
from needle.backend import Array, Arrays, Device
from needle.backend.dtypes import int64, promote
from needle.backend.shapes import broadcast_shapes
from needle.ops.shapes import Reshape, Transpose, sum_to


class MatMul(KernelOp):
    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        a, b = arrays
        if a.ndim == 2 == b.ndim and (dtype := a.dtype) is b.dtype and dtype.kind == "f":
            (m, k), (inner, n) = a.shape, b.shape
            if k == inner:  # the commonest case, and quick enough to feel the checks below
                out = device.empty((m, n), dtype)
                device.matmul(out, a, b)
                return out
        if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
            raise ValueError(f"matmul: cannot multiply {a.shape} by {b.shape}: inner sizes differ")
        dtype = promote(a.dtype, b.dtype)
        working = dtype if dtype.kind == "f" else int64
        product = _product(device, device.cast(a, working), device.cast(b, working))
        return device.cast(product, dtype)

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, b = node.inputs
        if a.ndim == 2 == b.ndim:
            return _matrix_gradients(grad, a, b, needed(node))
        # View vectors as matrices, and a batch against one matrix as one tall matrix.
        left, right = a, b
        if b.ndim <= 2:
            rows, cols = math.prod(a.shape[:-1]), math.prod(b.shape[1:])
            left, right = Reshape((rows, len(b)))(a), Reshape((len(b), cols))(b)
            grad = Reshape((rows, cols))(grad)
        elif a.ndim == 1:
            left, grad = a[None], grad[..., None, :]
        da, db = _matrix_gradients(grad, left, right, needed(node))
        return (
            None if da is None else Reshape(a.shape)(sum_to(da, left.shape)),
            None if db is None else Reshape(b.shape)(sum_to(db, right.shape)),
        )


_MATMUL, _TRANSPOSE = MatMul(), Transpose()  # ops have no state, so these serve every call


def _matrix_gradients(grad: Tensor, a: Tensor, b: Tensor, wanted: Sequence[bool]) -> Gradients:
    for_a, for_b = wanted
    return (
        _MATMUL(grad, _TRANSPOSE(b)) if for_a else None,
        _MATMUL(_TRANSPOSE(a), grad) if for_b else None,
    )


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
        batch = broadcast_shapes(f"matmul of {a.shape} by {b.shape}", a.shape[:-2], b.shape[:-2])
        a, b = (device.storage.broadcast(x, batch + x.shape[-2:]) for x in (a, b))
        out = device.empty(a.shape[:-1] + b.shape[-1:], a.dtype)
    device.matmul(out, a, b)
    return out


def matmul(a: Operand, b: Operand) -> Tensor:
    """a @ b by numpy's rules: (..., m, k) by (..., k, n) gives (..., m, n).

    >>> matmul([[1, 2]], [3, 4]).tolist()
    [11]
    """
    return _MATMUL(a, b)
