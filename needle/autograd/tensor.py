"""Tensor: an array, and a node of the computational graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from needle import autograd
from needle.autograd import grad_state, hooks
from needle.autograd.inplace import next_sequence_number
from needle.backend import Array, Device, DType
from needle.backend.devices import DeviceLike

if TYPE_CHECKING:
    from needle.autograd.op import TensorOp
    from needle.ops.methods import Methods
else:
    Methods = object  # ops/methods.py adds x * y, x.sum(), x.numpy() and the like to Tensor


class Tensor(Methods):
    """A multidimensional array that is also a node of the computational graph.

    `op` is the `TensorOp` that computed the tensor, and `inputs` are that op's inputs. A tensor
    with no op is a leaf. `device` is where the values are, and `requires_grad` says whether ops
    record the tensor in the graph.

    This constructor copies `array` to a leaf by the course's convention: each `backward()` replaces
    its `.grad`. `ndl.tensor` follows PyTorch's convention, in which gradients accumulate.

    >>> x = Tensor(3.0)
    >>> y = x * x
    >>> y.op, y.inputs == (x, x)
    (Multiply(), True)
    >>> y.backward()
    >>> x.grad.item()
    6.0
    """

    _array: Array
    device: Device  # holds the values, and computes on them
    requires_grad: bool  # whether the ops that use this tensor record it in the graph
    sequence_number: int  # counts up as tensors are made, so it is higher than those of the inputs

    op: TensorOp | None  # the op that computed this tensor, or None for a leaf
    inputs: tuple[Tensor, ...]  # the tensors that `op` computed it from
    needs_input_grad: Sequence[bool]  # which inputs required a gradient when the op ran
    retains_grad = False
    _grad_state = grad_state.EMPTY  # holds .grad

    result_class: ClassVar[type[Tensor] | None] = None  # lets a subclass pass on to ops' results

    # These belong to special cases, and the file beside each explains it.
    _accumulates = True  # course.py
    _proxy: Tensor | None = None  # course.py
    _previous: Tensor | None = None  # inplace.py
    _detached_at = 0  # inplace.py
    _zeroed = False  # grad_state.py
    _leftover_read = 0  # grad_state.py
    _op_state: Any = None  # custom.py
    _hooks: tuple[hooks.Hook, ...] = ()  # hooks.py
    _bfloat16 = False  # precision.py
    _layout: Any = None  # needle/torch/layouts.py

    def __init__(
        self,
        array: Any,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool = True,
    ) -> None:
        self._adopt(autograd.creation.copy_of(array, device, dtype))
        self.requires_grad, self._accumulates = requires_grad, False

    def _adopt(self, source: Tensor) -> None:
        """Take over the values of a tensor that has just been made."""
        self._array, self.device = source._array, source.device
        self.sequence_number = source.sequence_number
        self.op, self.inputs, self.needs_input_grad = None, (), ()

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

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """All the outputs of this node's op. For most ops, that is this tensor alone."""
        return (self,)

    def backward(self, out_grad: Operand | None = None, retain_graph: bool | None = None) -> None:
        """Run backpropagation from this tensor, and store each leaf's gradient in its `.grad`.

        It differentiates `(self * out_grad).sum()`, or by default `self.sum()`. It frees the graph
        as it goes, unless `retain_graph` is True, all the leaves were made by `Tensor(...)`, or a
        node has called `retain_grad()`.
        """
        autograd.backward.backward(self, out_grad, retain_graph)

    @property
    def grad(self) -> Tensor | None:
        """The gradient from `backward()`, or None. A non-leaf has one after `retain_grad()`."""
        grad = grad_state.latest_grad(self)
        if grad is None and self.op is not None and not self.retains_grad:
            warnings.warn(
                "this tensor is the result of an op, so its .grad is None. If it is a weight, "
                "`w = w - lr * w.grad` has replaced the leaf: write `with ndl.no_grad(): "
                "w -= lr * w.grad`. Otherwise call retain_grad() on it before backward()",
                stacklevel=2,
            )
        return grad

    @grad.setter
    def grad(self, value: Operand | None) -> None:
        autograd.creation.assign_grad(self, value)

    def retain_grad(self) -> None:
        """Make `backward()` store a `.grad` on this non-leaf, which must require a gradient."""
        if not self.requires_grad:
            raise RuntimeError("retain_grad: this tensor does not require a gradient")
        self.retains_grad = self.op is not None

    def register_hook(self, hook: Callable[[Any], Any]) -> hooks.RemovableHandle:
        """Call `hook(grad)` in each backward pass. A result other than None replaces `grad`."""
        return hooks.register(self, hook)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set whether the ops that use this tensor from now on record it in the graph."""
        self.requires_grad = requires_grad
        return self

    def detach(self) -> Tensor:
        """Return a tensor that shares this one's memory, but through which no gradient flows."""
        alias: Tensor = autograd.primitives.Detach()(self)
        alias._detached_at = alias.sequence_number
        return alias


Operand: TypeAlias = Tensor | ArrayLike  # a tensor, an array, a list or a number
_allocate = object.__new__


def wrap(array: Array, device: Device, kind: type[Tensor] = Tensor) -> Tensor:
    """A leaf that shares `array`'s memory, and requires no gradient."""
    x = _allocate(kind)
    x._array, x.device = array, device
    x.sequence_number, x.requires_grad = next_sequence_number(), False
    x.op, x.inputs, x.needs_input_grad = None, (), ()
    return x
