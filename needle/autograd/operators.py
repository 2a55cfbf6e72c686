"""Tensor's operators. Each calls an op's function in ops/."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import needle as ndl  # see methods.py
from needle.autograd.leaf_methods import LeafMethods

if TYPE_CHECKING:
    from needle.autograd.operands import Operand
    from needle.autograd.tensor import Tensor

# What an operator takes. For anything else, Python asks the other operand.
_OPERANDS = (LeafMethods, float, int, np.ndarray, np.generic, list, tuple)


class Operators(LeafMethods):
    def __add__(self, b: Operand) -> Tensor:
        """self + b, elementwise and with broadcasting."""
        return ndl.ops.add(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __radd__(self, b: Operand) -> Tensor:
        return ndl.ops.add(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __sub__(self, b: Operand) -> Tensor:
        """self - b, elementwise and with broadcasting."""
        return ndl.ops.subtract(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rsub__(self, b: Operand) -> Tensor:
        return ndl.ops.subtract(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __mul__(self, b: Operand) -> Tensor:
        """self * b, elementwise and with broadcasting."""
        return ndl.ops.multiply(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rmul__(self, b: Operand) -> Tensor:
        return ndl.ops.multiply(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __truediv__(self, b: Operand) -> Tensor:
        """self / b, elementwise and with broadcasting."""
        return ndl.ops.divide(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rtruediv__(self, b: Operand) -> Tensor:
        return ndl.ops.divide(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __floordiv__(self, b: Operand) -> Tensor:
        return ndl.ops.floor_divide(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rfloordiv__(self, b: Operand) -> Tensor:
        return ndl.ops.floor_divide(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __mod__(self, b: Operand) -> Tensor:
        return ndl.ops.remainder(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rmod__(self, b: Operand) -> Tensor:
        return ndl.ops.remainder(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __pow__(self, b: Operand) -> Tensor:
        """self ** b, elementwise and with broadcasting."""
        return ndl.ops.power(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rpow__(self, b: Operand) -> Tensor:
        return ndl.ops.power(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __matmul__(self, b: Operand) -> Tensor:
        """The matrix product self @ b, by numpy's rules."""
        return ndl.ops.matmul(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __rmatmul__(self, b: Operand) -> Tensor:
        return ndl.ops.matmul(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __lt__(self, b: Operand) -> Tensor:
        return ndl.ops.less(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __gt__(self, b: Operand) -> Tensor:
        return ndl.ops.less(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __le__(self, b: Operand) -> Tensor:
        return ndl.ops.less_equal(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __ge__(self, b: Operand) -> Tensor:
        return ndl.ops.less_equal(b, self) if isinstance(b, _OPERANDS) else NotImplemented

    def __eq__(self, b: Operand) -> Tensor:  # type: ignore[override]
        """self == b, elementwise, as bools."""
        return ndl.ops.eq(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __ne__(self, b: Operand) -> Tensor:  # type: ignore[override]
        return ndl.ops.not_equal(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __and__(self, b: Operand) -> Tensor:
        return ndl.ops.logical_and(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    def __or__(self, b: Operand) -> Tensor:
        return ndl.ops.logical_or(self, b) if isinstance(b, _OPERANDS) else NotImplemented

    __rand__, __ror__ = __and__, __or__
    __hash__ = object.__hash__  # so that a tensor can be a key, by its identity

    def __neg__(self) -> Tensor:
        """-self"""
        return ndl.ops.negate(self)

    def __abs__(self) -> Tensor:
        """|self|, with slope 0 at 0."""
        return ndl.ops.abs(self)

    def __invert__(self) -> Tensor:
        return ndl.ops.logical_not(self)

    def __iadd__(self, b: Operand) -> Tensor:
        return ndl.ops.inplace.update(ndl.ops.add, self._tensor, b)

    def __isub__(self, b: Operand) -> Tensor:
        return ndl.ops.inplace.update(ndl.ops.subtract, self._tensor, b)

    def __imul__(self, b: Operand) -> Tensor:
        return ndl.ops.inplace.update(ndl.ops.multiply, self._tensor, b)

    def __itruediv__(self, b: Operand) -> Tensor:
        return ndl.ops.inplace.update(ndl.ops.divide, self._tensor, b)

    def __ifloordiv__(self, b: Operand) -> Tensor:
        divisor = ndl.ops.binary.checked_divisor(self, b)
        return ndl.ops.inplace.update(ndl.ops.floor_divide, self._tensor, divisor)

    def __imod__(self, b: Operand) -> Tensor:
        divisor = ndl.ops.binary.checked_divisor(self, b)
        return ndl.ops.inplace.update(ndl.ops.remainder, self._tensor, divisor)

    def __ipow__(self, b: Operand) -> Tensor:
        return ndl.ops.inplace.update(ndl.ops.power, self._tensor, b)

    def __getitem__(self, key: Any) -> Tensor:
        return ndl.ops.indexing.index(self._tensor, key)

    def __setitem__(self, key: Any, value: Operand) -> None:
        ndl.ops.inplace.assign(self._tensor, key, value)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))
