"""The matrix product."""

import math

from needle.arrays import broadcast, broadcast_shapes, int64, promote
from needle.autograd import Gradients, KernelOp, Operand, Tensor, needs, wrap
from needle.backend import Array
from needle.modes import mode
from needle.ops.shapes import Reshape, Transpose, sum_to


class MatMul(KernelOp):
    def compute(self, a: Array, b: Array) -> Array:
        device = self.device
        if a.ndim == 2 == b.ndim and a.dtype is b.dtype and a.dtype.kind == "f":
            (m, k), (inner, n) = a.shape, b.shape
            if k == inner:  # the commonest case, which is quick enough to feel the rest
                device.matmul(out := device.empty((m, n), a.dtype), a, b)
                return out
        if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
            raise ValueError(f"matmul: cannot multiply {a.shape} by {b.shape}: inner sizes differ")
        dtype = promote(a.dtype, b.dtype)
        working = dtype if dtype.kind == "f" else int64
        return device.cast(self.multiply(device.cast(a, working), device.cast(b, working)), dtype)

    def multiply(self, a: Array, b: Array) -> Array:
        device = self.device
        if a.ndim == 2 == b.ndim:
            out = device.empty((a.shape[0], b.shape[1]), a.dtype)
        elif b.ndim <= 2:  # one large product in place of many small ones
            rows = device.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
            product = self.multiply(rows, b if b.ndim == 2 else b[:, None])
            return product.reshape(a.shape[:-1] + b.shape[1:])
        elif a.ndim == 1:
            return self.multiply(a[None], b)[..., 0, :]
        else:
            batch = broadcast_shapes(
                f"matmul of {a.shape} by {b.shape}", a.shape[:-2], b.shape[:-2]
            )
            a, b = broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])
            out = device.empty(a.shape[:-1] + b.shape[-1:], a.dtype)
        device.matmul(out, a, b)
        return out

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        a, b = node.inputs
        if a._array.ndim == 2 == b._array.ndim:
            return _matrix_gradients(grad, a, b, needs(a), needs(b))
        left, right = a, b
        if b.ndim <= 2:
            rows, cols = math.prod(a.shape[:-1]), math.prod(b.shape[1:])
            left, right = Reshape((rows, len(b)))(a), Reshape((len(b), cols))(b)
            grad = Reshape((rows, cols))(grad)
        elif a.ndim == 1:
            left, grad = a[None], grad[..., None, :]
        parts = _matrix_gradients(grad, left, right, needs(a), needs(b))
        return [
            None if part is None else Reshape(x.shape)(sum_to(part, matrix.shape))
            for part, matrix, x in zip(parts, (left, right), (a, b), strict=True)
        ]


def _matrix_gradients(grad: Tensor, a: Tensor, b: Tensor, for_a: bool, for_b: bool) -> Gradients:
    return (
        MatMul()(grad, _transposed(b)) if for_a else None,
        MatMul()(_transposed(a), grad) if for_b else None,
    )


def _transposed(a: Tensor) -> Tensor:
    return Transpose()(a) if mode.grad else wrap(a._array.mT, a.device)


def matmul(a: Operand, b: Operand) -> Tensor:
    """a @ b by numpy's rules: (..., m, k) by (..., k, n) gives (..., m, n).

    >>> matmul([[1, 2]], [3, 4]).tolist()
    [11]
    """
    return MatMul()(a, b)
