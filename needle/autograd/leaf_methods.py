"""The methods that make a leaf, and reach its values and its gradient. leaves.py does the work."""

from __future__ import annotations

import copy
import warnings
import weakref
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import DTypeLike

import needle as ndl  # see methods.py
from needle.autograd import grad_state
from needle.autograd.leaks import has_gradient_to_lose
from needle.autograd.modes import mode
from needle.autograd.readers import Readers
from needle.backend.devices import DeviceLike

if TYPE_CHECKING:
    from needle.autograd.operands import Operand
    from needle.autograd.tensor import Tensor

_NO_LEAF = (
    "this tensor is the result of an op, so its .grad is None. If it is a weight, "
    "`w = w - lr * w.grad` has replaced the leaf: write `with ndl.no_grad(): w -= lr * w.grad`. "
    "Otherwise call retain_grad() on it before backward()"
)
_GRAPH_FIELDS = {
    "op",
    "inputs",
    "needs_input_grad",
    "saved",
    "retains_grad",
    "_grad_state",
    "_former",
    "_detached_at",
    "_twin",
    "_original",
}


class LeafMethods(Readers):
    requires_grad: bool
    retains_grad = False
    _accumulates = True  # PyTorch's spelling
    _grad_state = grad_state.EMPTY
    _zeroed = False  # whether zero_grad() has ever been called for it
    _former: Tensor | None = None  # itself, before its last change in place
    _detached_at = 0  # no older tensor is a view of this one, as far as the graph goes
    _layout: Any = None  # its strides in PyTorch; see needle/torch/layouts.py
    _twin: Tensor | None = None  # twins.py explains these two
    _original: weakref.ref[Tensor] | None = None

    def _become_leaf(
        self, data: Any, device: DeviceLike, dtype: DTypeLike | None, requires_grad: bool
    ) -> None:
        self._adopt(ndl.autograd.leaves.copy_of(data, device, dtype))
        self.requires_grad, self._accumulates = requires_grad, False

    def _adopt(self, fresh: Tensor) -> None:
        self._array, self.device, self.sequence_number = (
            fresh._array,
            fresh.device,
            fresh.sequence_number,
        )

    def backward(self, out_grad: Operand | None = None, retain_graph: bool | None = None) -> None:
        """Leave on each leaf the gradient of `(self * out_grad).sum()`, or of `self.sum()`.

        It frees the graph as it goes, unless `retain_graph` is True, all the leaves are the
        course's `Tensor`s, or a node has asked for `retain_grad()`.
        """
        ndl.autograd.leaves.backward(self._tensor, out_grad, retain_graph)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward()` left here: on a leaf, or after `retain_grad()`."""
        grad = grad_state.latest_grad(self._tensor)
        if grad is None and self._tensor.op is not None and not self.retains_grad:
            warnings.warn(_NO_LEAF, stacklevel=2)
        return grad

    @grad.setter
    def grad(self, value: Operand | None) -> None:
        ndl.autograd.leaves.assign_grad(self._tensor, value)

    def retain_grad(self) -> None:
        """Have `backward()` leave a `.grad` here too, though this is no leaf."""
        if not self.requires_grad:
            raise RuntimeError("retain_grad: this tensor does not require a gradient")
        self.retains_grad = self._tensor.op is not None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set whether the ops that use this tensor from now on track it."""
        self.requires_grad = requires_grad
        return self

    def detach(self) -> Tensor:
        """The same memory, without the graph."""
        alias = ndl.autograd.primitives.Detach()(self._tensor)
        alias._detached_at = alias.sequence_number
        return alias

    @property
    def data(self) -> Tensor:
        """Reading detaches. Assigning gives this tensor a copy of new values."""
        return self.detach()

    @data.setter
    def data(self, value: Operand) -> None:
        ndl.autograd.leaves.assign_data(self._tensor, value)

    def __copy__(self) -> Tensor:
        return self.__deepcopy__({})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A copy of a leaf is a new leaf. Any other stays in the graph, as a `clone()` does."""
        x = self._tensor
        is_in_graph = x.inputs or x in (mode.variables or ())
        if is_in_graph and has_gradient_to_lose(x):
            return x.clone()
        result = memo[id(x)] = object.__new__(type(x))
        state = x.__getstate__()
        result.__setstate__({"_array": state.pop("_array")} | copy.deepcopy(state, memo))
        return result

    def __getstate__(self) -> dict[str, Any]:
        """The values and a pending gradient, but not the graph."""
        state = {name: value for name, value in vars(self).items() if name not in _GRAPH_FIELDS}
        if self._tensor.op is not None:
            state["requires_grad"] = False
        if (grad := grad_state.pending_grad(self._tensor)) is not None:
            state["_grad"] = grad.detach()
        return state | {"_array": self._values("pickle or copy")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(ndl.autograd.leaves.copy_of(state["_array"], self.device))
        grad_state.store(self._tensor, vars(self).pop("_grad", None))
