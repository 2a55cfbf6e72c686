"""Tensor, TensorOp and the backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any, cast

import numpy as np

from needle import devices, trees, writes
from needle.arrays import (
    SCALARS,
    as_array,
    as_dtype,
    float32,
    float64,
    promote,
    promote_scalar,
    read_only,
)
from needle.backend import Array, DType, Shape
from needle.devices import Device
from needle.methods import TensorMethods
from needle.modes import Using, mode
from needle.writes import tick

Operand = Any  # a Tensor, or an array, list or number that will become one
Gradients = Sequence["Tensor | None"]

# Stands in for a gradient that a jitted step used up, and may never have stored.
UNSTORED: Any = object()


class Tensor(TensorMethods):
    """An array that remembers how it was computed. The constructor copies `array`.

    This is the course's spelling of a leaf: it requires a gradient by default, `backward()`
    replaces its `.grad`, and that `.grad` can be differentiated. `ndl.tensor` is PyTorch's.

    >>> x = Tensor(3.0)
    >>> (x * x * x).backward()
    >>> x.grad.backward()
    >>> x.grad.item()
    18.0
    """

    op: TensorOp | None = None
    inputs: tuple[Tensor, ...] = ()
    requires_grad = False
    _accumulates = True  # PyTorch's spelling
    _grad: Tensor | None = None
    _spent_grad: Tensor | None = None  # used up by an optimizer: readable, but counts as none

    def __init__(
        self,
        array: Any,
        *,
        device: Device | str | None = None,
        dtype: Any = None,
        requires_grad: bool = True,
    ) -> None:
        if isinstance(array, Tensor):
            array, device = array._array, device or array.device
        self.device: Device = devices.device(device)
        dtype = None if dtype is None else as_dtype(dtype)
        if dtype is not None and not (isinstance(array, np.ndarray) and array.dtype.char != "e"):
            array = np.asarray(array, dtype)
        self._array: Array = self.device.copy(as_array(array), dtype)
        self._born: int = tick()
        self.requires_grad = requires_grad
        self._accumulates = False

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    def _read(self, call: str) -> Array:
        """The way out for values, which a recording could not follow."""
        if mode.recording:
            mode.recording.refuse(call)
        return self._array

    def realize_cached_data(self) -> Array:
        """The backend's live array. Writes to it go unnoticed by the backward pass."""
        return self._read("cached_data")

    cached_data = property(realize_cached_data)

    def detach(self) -> Tensor:
        """The same memory, without the graph."""
        return wrap(self._array.view(), self.device)

    def _touch(self, field: str) -> None:
        if mode.recording:
            mode.recording.touch(self, field)

    @property
    def data(self) -> Tensor:
        """Reading detaches. Assigning gives this tensor a copy of new values."""
        return self.detach()

    @data.setter
    def data(self, value: Operand) -> None:
        array = as_tensors(self, value)[1]._array
        # `x.data -= y` has done its work in place, and now assigns x's own memory back.
        if array.__array_interface__ != self._array.__array_interface__:
            self._touch("_array")
            self._array = self.device.copy(array)
            writes.note_write(self._array)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward()` left on this leaf."""
        grad = self._unspent_grad()
        if grad is None and self._spent_grad is UNSTORED:
            raise RuntimeError(
                ".grad was used up by step() inside a jitted function, which does not store it; "
                "to see a gradient, return it from the step"
            )
        return self._spent_grad if grad is None else grad

    @grad.setter
    def grad(self, value: Operand | None) -> None:
        if value is not self._unspent_grad() and value is not None:
            dtype = self.dtype if self.dtype.kind == "f" else None
            value = wrap(self.device.copy(as_tensors(self, value)[1]._array, dtype), self.device)
            if value.shape != self.shape:
                raise ValueError(f"grad: a tensor of shape {self.shape} was given {value.shape}")
        self._grad, self._spent_grad = value, None

    def _unspent_grad(self) -> Tensor | None:
        self._touch("_grad")
        return self._grad

    def _spend_grad(self) -> None:
        self._grad, self._spent_grad = None, self._grad

    def backward(self, out_grad: Operand | None = None) -> None:
        """Leave on each leaf the gradient of `(self * out_grad).sum()`, or of `self.sum()`."""
        if not self.requires_grad:
            raise RuntimeError(
                "backward: this tensor depends on nothing that requires a gradient; it was "
                "computed under no_grad, or from leaves made without requires_grad=True"
            )
        if mode.recording:
            mode.recording.ran_backward = True
        leaves = [node for node in ancestors(self) if node.op is None]
        keep_graph = mode.grad and not any(leaf._accumulates for leaf in leaves)
        Using(grad=keep_graph, wanted=None).call(_leave_gradients, self, out_grad, leaves)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold the values and the gradient, but not the graph."""
        dropped = {"op", "inputs", "_spent_grad"}
        state = {name: value for name, value in vars(self).items() if name not in dropped}
        if self.op is not None:
            state["requires_grad"] = False
        return state | {"_array": self._read("pickle or copy")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _born=tick())
        self._array = self.device.copy(as_array(self._array))


_blank = object.__new__


def wrap(array: Array, device: Device) -> Tensor:
    """A leaf that shares `array`'s memory and requires no gradient."""
    result = _blank(Tensor)
    result._array, result.device, result._born = array, device, tick()
    return result


def as_tensors(*operands: Operand) -> list[Tensor]:
    """Copy arrays to the tensors' device. Numbers and lists also take the tensors' precision."""
    if all([isinstance(x, Tensor) for x in operands]):
        return list(operands)
    device = next((x.device for x in operands if isinstance(x, Tensor)), None) or devices.device()
    typed = [x.dtype for x in operands if isinstance(x, Tensor | np.ndarray)]
    dtype = promote(*typed) if typed else None

    def convert(x: Operand) -> Tensor:
        if isinstance(x, SCALARS) and dtype is not None:
            x = x.item() if isinstance(x, np.generic) else x
            return wrap(device.full((), x, promote_scalar(dtype, x)), device)
        if any(isinstance(item, Tensor) and item.requires_grad for item in trees.leaves(x)):
            raise TypeError("a list of tensors would lose their gradients; join them with stack")
        array = as_array(x)
        if array.dtype == float64 and not hasattr(x, "dtype") and dtype is not float64:
            return wrap(device.copy(array, float32), device)
        return wrap(device.copy(array), device)

    return [x if isinstance(x, Tensor) else convert(x) for x in operands]


class TensorOp:
    """An operation on tensors. Subclass it to add your own, and apply it as `Op()(x)`.

    >>> class Cube(TensorOp):
    ...     def compute(self, x):
    ...         return x**3
    ...
    ...     def gradient(self, out_grad, node):
    ...         return out_grad * 3 * node.inputs[0] ** 2
    >>> Cube()(Tensor([2.0])).tolist()
    [8.0]
    """

    device: Device
    uses_kernels = False  # True if `compute` touches values only through `self.device`

    def compute(self, *arrays: Any, **unused: Any) -> Array:
        """Return the result, from the inputs' numpy arrays."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute")

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor | Gradients:
        """Return the gradient for each of `node.inputs`, written in tensor ops."""
        raise NotImplementedError(f"{type(self).__name__} does not define gradient")

    def gradient_as_tuple(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor | None, ...]:
        grads = self.gradient(out_grad, node)
        if isinstance(grads, Tensor) or not isinstance(grads, (tuple, list)):
            return (cast(Tensor, grads),)
        return tuple(grads)

    def __call__(self, *inputs: Operand) -> Tensor:
        arrays, tracked, device = [], False, None
        for x in inputs:
            if not isinstance(x, Tensor):
                return self(*as_tensors(*inputs))
            if device is None:
                self.device = device = x.device
            elif x.device is not device:
                raise ValueError(
                    f"{type(self).__name__}: the inputs are on different devices, "
                    f"{device} and {x.device}; move one with .to()"
                )
            arrays.append(x._array)
            tracked = tracked or x.requires_grad
        array = self.compute(*arrays) if self.uses_kernels else _compute_in_python(self, arrays)
        node = wrap(array, self.device)
        if tracked and mode.grad:
            node.op, node.inputs, node.requires_grad = self, inputs, True
        if mode.observer:
            mode.observer.computed(self, inputs, node)
        return node


def _compute_in_python(op: TensorOp, arrays: list[Array]) -> Array:
    """Run a user's `compute` as a call that a recording can repeat."""
    settings = dict(vars(op))
    compute = partial(op.compute, *map(read_only, arrays))
    first = [as_array(mode.recording.unrecorded(compute) if mode.recording else compute())]
    if mode.recording and any(settings.get(k, first) is not v for k, v in vars(op).items()):
        mode.recording.replayable = False  # its gradient may read what `compute` stored
    out = op.device.empty(first[0].shape, first[0].dtype)
    op.device.call(partial(_recompute, op, first), out, *arrays)
    return out


def _recompute(op: TensorOp, first: list[Array], out: Array, *arrays: Array) -> None:
    result = first.pop() if first else as_array(op.compute(*map(read_only, arrays)))
    if (result.shape, result.dtype) != (out.shape, out.dtype):
        raise RuntimeError(
            f"jit: {type(op).__name__} gave {out.dtype} {out.shape} when it was recorded, and "
            f"now gives {result.dtype} {result.shape}"
        )
    out[...] = result


class KernelOp(TensorOp):
    uses_kernels = True


class Tie(KernelOp):
    """Its first input, in the graph with the others: they get a gradient, and it is zero."""

    def compute(self, a: Array, *others: Array) -> Array:
        return a

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return grad, *(None for _ in node.inputs[1:])


class DeadEnd(KernelOp):
    """Marks where a graph was not kept, so that differentiating there fails and is not zero."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        raise RuntimeError(self.reason)


_NO_GRAPH_KEPT = (
    "this .grad has no graph: backward() keeps one only if every leaf is an ndl.Tensor, outside "
    "no_grad. Use ndl.grad for higher derivatives"
)


def dead_end(array: Array, device: Device, reason: str) -> Tensor:
    node = wrap(array, device)
    node.op, node.requires_grad = DeadEnd(reason), True
    return node


def needs(x: Tensor) -> bool:
    """Whether the backward pass under way needs a gradient for `x`."""
    return x.requires_grad and (mode.wanted is None or id(x) in mode.wanted)


def ancestors(root: Tensor) -> Iterator[Tensor]:
    """`root`, and once each all that it was computed from that requires a gradient."""
    seen, stack = {id(root)}, [root]
    while stack:
        node = stack.pop()
        yield node
        for x in node.inputs:
            if x.requires_grad and id(x) not in seen:
                seen.add(id(x))
                stack.append(x)


def zero_gradient(x: Tensor) -> Tensor:
    return wrap(x.device.full(x.shape, 0, x.dtype if x.dtype.kind == "f" else float64), x.device)


def changed_in_place(node: Tensor) -> Tensor | None:
    """An input of `node`, or `node` itself, if it has been written since `node` was computed."""
    suspects = () if isinstance(node.op, Tie | DeadEnd) else (*node.inputs, node)
    return next((x for x in suspects if writes.written_since(x._array, node._born)), None)


def _leave_gradients(root: Tensor, out_grad: Operand | None, leaves: list[Tensor]) -> None:
    grads = backpropagate(root, out_grad)
    # Through this anchor, differentiating a .grad resets the .grad of every leaf, also of those
    # that it does not depend on.
    anchor = Tie()(*leaves) if mode.grad else None
    for leaf in leaves:
        grad, held = grads.get(id(leaf)), leaf._unspent_grad()
        if not leaf._accumulates:
            grad = zero_gradient(leaf) if grad is None else grad
            grad = (
                dead_end(grad._array, grad.device, _NO_GRAPH_KEPT)
                if anchor is None
                else Tie()(grad, anchor)
            )
        elif grad is None:
            continue
        elif held is not None:
            grad = held + grad
        leaf._grad, leaf._spent_grad = grad, None


def backpropagate(
    root: Tensor, out_grad: Operand | None, stop: Sequence[Tensor] = ()
) -> dict[int, Tensor]:
    """Return the gradients of the leaves, and of the nodes in `stop`, by their ids.

    A node is younger than its inputs. So when nodes are taken youngest first, each has heard from
    all of its consumers by the time its own rule runs, and its gradient can then be dropped.
    """
    start, stops, observer = tick(), set(map(id, stop)), mode.observer
    pending, queue = {id(root): _seed(root, out_grad)}, [(-root._born, root)]
    results: dict[int, Tensor] = {}
    given_away: set[int] = set()
    while queue:
        node = heappop(queue)[1]
        grad = pending.pop(id(node))
        if node.op is None or id(node) in stops:
            # A rule may pass on a view, or one tensor twice. Each result must own its memory.
            array = grad._array
            if grad._born < start or type(array.base) is np.ndarray or id(array) in given_away:
                grad = grad.clone()
            given_away.add(id(grad._array))
            results[id(node)] = grad
            continue
        if node._born < writes.latest.time:
            _check_unchanged(node)
        parts = observer.gradient(node, grad) if observer else node.op.gradient_as_tuple(grad, node)
        if not node.op.uses_kernels:
            parts = _checked(node, parts)
        for i, part in enumerate(parts):
            x = node.inputs[i]
            if part is None or not needs(x):
                continue
            if part._array.dtype is not x._array.dtype and x.dtype.kind == "f":
                part = part.to(x.dtype)
            if id(x) in pending:
                part = pending[id(x)] + part
            else:
                heappush(queue, (-x._born, x))
            pending[id(x)] = part
    return results


def _seed(root: Tensor, out_grad: Operand | None) -> Tensor:
    dtype = root.dtype if root.dtype.kind == "f" else float64
    if out_grad is None:
        return wrap(root.device.full(root.shape, 1, dtype), root.device)
    seed = as_tensors(root, out_grad)[1]
    if seed.shape != root.shape or seed.device is not root.device:
        raise ValueError(
            f"backward: the tensor is {root.shape} on {root.device}, "
            f"but its gradient is {seed.shape} on {seed.device}"
        )
    return seed.to(dtype).reshape(seed.shape)


def _check_unchanged(node: Tensor) -> None:
    if mode.recording and node._born < mode.recording.start:
        mode.recording.replayable = False  # a replay would skip this check
    if (changed := changed_in_place(node)) is not None:
        raise RuntimeError(
            f"backward: the {'result' if changed is node else 'input'} of shape {changed.shape} of "
            f"{type(node.op).__name__} was changed in place after the forward pass; compute the "
            "result again, or change a clone"
        )


def _checked(node: Tensor, parts: Gradients) -> Gradients:
    """Hold a user's rule to what the built-in ones promise."""
    rule = f"{type(node.op).__name__}.gradient"
    if len(parts) != len(node.inputs):
        raise ValueError(f"{rule} returned {len(parts)} gradients for {len(node.inputs)} inputs")
    if all(part is None for part in parts):
        raise TypeError(f"{rule} returned no gradient")
    for x, part in zip(node.inputs, parts, strict=True):
        if part is not None and not isinstance(part, Tensor):
            raise TypeError(f"{rule} must return Tensors, not {type(part).__name__}")
        if part is not None and needs(x) and part.shape != x.shape:
            raise ValueError(f"{rule} returned shape {part.shape} for an input of shape {x.shape}")
    return parts
