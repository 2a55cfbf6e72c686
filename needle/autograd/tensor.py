"""Tensor: an array that remembers how it was computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import DTypeLike

from needle.autograd.methods import Methods
from needle.autograd.writes import next_sequence_number
from needle.backend import Array, Device, DType
from needle.backend.devices import DeviceLike

if TYPE_CHECKING:
    from needle.autograd.op import TensorOp


class Tensor(Methods):
    """An array, and a node of the graph: it knows the `op` that made it, and that op's `inputs`.

    A tensor with no op is a leaf. This constructor makes one from a copy of `array`, in the
    course's spelling; `ndl.tensor` is PyTorch's, and leaves.py tells the two apart.

    >>> x = Tensor(3.0)
    >>> y = x * x
    >>> y.op, y.inputs == (x, x)
    (Multiply(), True)
    >>> y.backward()
    >>> x.grad.item()
    6.0
    """

    _array: Array
    device: Device
    sequence_number: int  # when it was made, so always later than its inputs
    requires_grad: bool

    op: TensorOp | None = None
    inputs: tuple[Tensor, ...] = ()
    needs_input_grad: Sequence[bool] = ()  # which inputs required a gradient when the op ran
    saved: Any = None  # whatever else the op's gradient needs from that run

    result_class: ClassVar[type[Tensor] | None] = None  # lets a subclass pass on to ops' results

    def __init__(
        self,
        array: Any,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool = True,
    ) -> None:
        self._become_leaf(array, device, dtype, requires_grad)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._array.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def dtype(self) -> DType:
        """The type of the values, as a numpy dtype."""
        return self._array.dtype


_blank = object.__new__


def wrap(array: Array, device: Device, kind: type[Tensor] = Tensor) -> Tensor:
    """A leaf that shares `array`'s memory, and requires no gradient."""
    x = _blank(kind)
    x._array, x.device = array, device
    x.sequence_number, x.requires_grad = next_sequence_number(), False
    return x
