"""The matrix product."""

import math

from needle.arrays import broadcast, broadcast_shapes, int64, promote
from needle.autograd import Gradients, KernelOp, Operand, Tensor, needs
from needle.backend import Array
from needle.ops.shapes import Reshape, Transpose, sum_to


class MatMul(KernelOp):
    def compute(self, a: Array, b: Array) -> Array:
        device = self.device
        if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise ValueError(f"matmul: cannot multiply {a.shape} by {b.shape}: inner sizes differ")
        if a.dtype is not b.dtype or a.dtype.kind != "f":
            dtype = promote(a.dtype, b.dtype)
            working = dtype if dtype.kind == "f" else int64
            return device.cast(
                self.multiply(device.cast(a, working), device.cast(b, working)), dtype
            )
        return self.multiply(a, b)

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
        left, right = a, b
        if b.ndim <= 2 and (a.ndim, b.ndim) != (2, 2):
            rows, cols = math.prod(a.shape[:-1]), math.prod(b.shape[1:])
            left, right = Reshape((rows, len(b)))(a), Reshape((len(b), cols))(b)
            grad = Reshape((rows, cols))(grad)
        elif a.ndim == 1:
            left, grad = a[None], grad[..., None, :]
        return (
            _restored(MatMul()(grad, Transpose()(right)), left, a) if needs(a) else None,
            _restored(MatMul()(Transpose()(left), grad), right, b) if needs(b) else None,
        )


def _restored(grad: Tensor, matrix: Tensor, original: Tensor) -> Tensor:
    grad = sum_to(grad, matrix.shape)
    return grad if matrix is original else Reshape(original.shape)(grad)


def matmul(a: Operand, b: Operand) -> Tensor:
    """a @ b by numpy's rules: (..., m, k) by (..., k, n) gives (..., m, n).

    >>> matmul([[1, 2]], [3, 4]).tolist()
    [11]
    """
    return MatMul()(a, b)
