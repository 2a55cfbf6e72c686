"""In-place ops. One is part of the graph if a side requires a gradient: see autograd/inplace.py."""

from collections.abc import Callable
from typing import Any

from needle.autograd import Gradients, KernelOp, Operand, Tensor, as_tensor, as_tensors, inplace
from needle.autograd.backward import needed
from needle.autograd.inplace import note_write
from needle.autograd.lazy import LazyGradient
from needle.autograd.mirrors import mirrored, repeat_write
from needle.autograd.modes import is_in_graph, mode
from needle.autograd.primitives import CloneInOrder, Detach
from needle.backend import Array, Arrays, Device, Shape
from needle.backend.dtypes import int64
from needle.backend.shapes import broadcast_shapes, inverse
from needle.fusion import plans
from needle.ops import indexing
from needle.ops.comparisons import Where, where
from needle.ops.factories import arange, zeros
from needle.ops.indexing import Gather, Selection, as_index_vectors, basic_key, select, take
from needle.ops.shapes import BroadcastTo, Permute, Reshape, Slice, SliceGradients, sum_to
from needle.ops.unary import Relu, ReluBackward


class Write(KernelOp):
    """Given (target, *inputs), writes target = kernel(*inputs, *numbers), with no checks."""

    differentiable = False

    def __init__(self, kernel: str, *numbers: float) -> None:
        self.kernel, self.numbers = kernel, numbers

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        device.map(self.kernel, *arrays, *self.numbers)
        note_write(arrays[0], device)
        return arrays[0]


class Mutation(KernelOp):
    """Changes its first input, as a subclass's `write` says."""

    differentiable = in_graph = False

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        target = arrays[0]
        if not device.storage.is_writable(target):
            raise ValueError(
                "cannot write to a broadcast, or to a tensor that shares a read-only array; "
                "change the base, or a clone()"
            )
        self.write(device, arrays)
        if not self.in_graph:
            note_write(target, device)
        elif mirrored:
            repeat_write(device.owner(target), device)
        return target

    def write(self, device: Device, arrays: Arrays) -> None:
        raise NotImplementedError


def _apart(device: Device, a: Array, target: Array) -> Array:
    """`a`, or a copy if writing to `target` could change it on the way."""
    return device.copy(a) if device.storage.may_overlap(a, target) else a


class Update(Mutation):
    """target = kernel(target, values), or for "copy" just values. Any other inputs index it."""

    def __init__(self, kernel: str, in_graph: bool = False) -> None:
        self.kernel, self.in_graph = kernel, in_graph

    def write(self, device: Device, arrays: Arrays) -> None:
        target, values = arrays[0], _apart(device, arrays[1], arrays[0])
        if len(arrays) > 2:
            indices = [_apart(device, x, target) for x in arrays[2:]]
            device.scatter(self.kernel, target, device.cast(values, target.dtype), *indices)
        elif self.kernel == "copy":
            device.map("copy", target, values)
        else:
            device.map(self.kernel, target, target, values)


_COPY, _ADD = Update("copy"), Update("add")


class UpdateAlong(Mutation):
    """ScatterAlong, in place."""

    def __init__(self, kernel: str, axis: int) -> None:
        self.kernel, self.axis = kernel, axis

    def write(self, device: Device, arrays: Arrays) -> None:
        target, index, values = arrays
        index, values = _apart(device, index, target), _apart(device, values, target)
        indexing.scatter_along(device, self.kernel, target, self.axis, index, values)


class Overwrite(Mutation):
    """target = op(target, *others), as one plan, so that the result is stored only once."""

    def __init__(self, op: KernelOp, in_graph: bool = False) -> None:
        self.op, self.in_graph = op, in_graph

    def write(self, device: Device, arrays: Arrays) -> None:
        plans.run(
            self._copy_back, device, arrays, Overwrite, type(self.op), *vars(self.op).values()
        )

    def _copy_back(self, device: Device, arrays: Arrays) -> Arrays:
        target, result = arrays[0], self.op.compute_on(device, arrays)
        _check_holds(type(self.op).__name__, target, result.dtype.kind == "f")
        if result.shape != target.shape:
            raise _misfit(type(self.op).__name__, result.shape, target.shape)
        device.map("copy", target, result)
        return ()


def _check_holds(op: str, target: Array | Tensor, is_float: bool) -> None:
    if is_float and target.dtype.kind != "f":
        raise TypeError(f"{op}: the result is floating point, and the tensor holds {target.dtype}")


def _misfit(op: str, given: Shape, shape: Shape) -> ValueError:
    return ValueError(f"{op}: cannot write the shape {given} into the shape {shape}")


class OwnedGradient(LazyGradient):
    """A buffer that each assignment's rule hands to the one before, and that changes in place.

    A loop that fills T rows would otherwise copy the whole gradient T times.
    """

    def __init__(self, buffer: Tensor) -> None:
        super().__init__((), None, 0, 0)
        self.buffer = buffer

    @classmethod
    def passed_to(cls, node: Tensor, buffer: Tensor) -> Tensor | LazyGradient:
        """The buffer itself, if anything but the node's rule might see or keep it."""
        is_seen = mode.grad or not mode.in_backward or node.retains_grad or node._hooks  # noqa: SLF001
        if is_seen or type(node.op) is not IndexPut:
            return buffer
        node._op_state = {"buffer": buffer}  # noqa: SLF001
        return cls(buffer)

    def __add__(self, other: Tensor | LazyGradient) -> Tensor | LazyGradient:
        if type(other) is SliceGradients:
            ((key, grad),) = other.terms
            _ADD(Slice(key)(self.buffer), grad)
        else:
            _ADD(self.buffer, other if isinstance(other, Tensor) else other.materialize())
        return self

    def __radd__(self, other: Tensor | LazyGradient) -> Tensor | LazyGradient:
        return self + other

    def materialize(self) -> Tensor:
        return self.buffer


class IndexPut(KernelOp):
    """The node of `a[key] = values`. Its inputs are the previous `a`, the values and indices."""

    reads_values = False

    def __init__(self, chosen: Selection, last_only: bool = True) -> None:
        self.chosen, self.last_only = chosen._replace(indices=()), last_only

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return arrays[0]  # it has been written already

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        previous, values, *indices = node.inputs
        needs_previous, needs_values, *_ = needed(node)
        chosen = self.chosen._replace(indices=indices)
        is_owned = bool(node._op_state) and node._op_state.pop("buffer") is grad  # noqa: SLF001
        da = dvalues = None
        if needs_values:
            dvalues = take(grad, chosen)
            if chosen.indices and self.last_only:
                dvalues = where(_is_last_write(grad, chosen), dvalues, 0)
            elif needs_previous and not chosen.indices:
                dvalues = dvalues.clone()  # `grad` may be about to change
            dvalues = sum_to(dvalues, values.shape)
        if needs_previous:
            zeroed = _put(grad if is_owned else grad.clone(), chosen, as_tensor(0, beside=grad))
            da = OwnedGradient.passed_to(previous, zeroed)
        return da, dvalues, *(None for _ in indices)

    def __repr__(self) -> str:
        return "IndexPut()"


class InPlaceActivation(KernelOp):
    """The node of `activate_`."""

    def __init__(self, backward: KernelOp) -> None:
        self.backward = backward

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return arrays[0]  # it has been written already

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        _, *numbers = node.inputs
        return self.backward(grad, node, *numbers), *[None] * len(numbers)


def _is_last_write(a: Tensor, chosen: Selection) -> Tensor:
    """Of the values for an index that is repeated, only the last stays, and gets a gradient."""
    sliced, count = Slice(chosen.slices)(a).shape, len(chosen.indices)
    order = arange(len(chosen.indices[0]), device=a.device)
    last = zeros([sliced[axis] for axis in chosen.to_front[:count]], dtype=int64, device=a.device)
    _COPY(last, order, *chosen.indices)
    listed = len(chosen.gathered) - (len(sliced) - count)
    shape = chosen.gathered[:listed] + (1,) * (len(sliced) - count)
    return Permute(chosen.put_back)(Reshape(shape)(Gather()(last, *chosen.indices) == order))


def _source(op: str, a: Tensor, given: Tensor, shape: Shape) -> Tensor:
    """The values to write to a part of `a` that has this shape."""
    if given.device is not a.device:
        raise ValueError(
            f"{op}: the tensors are on different devices, {a.device} and {given.device}"
        )
    if is_in_graph(a, given):
        inplace.check_may_rebase(op, a)
        if a.dtype.kind != "f":
            raise TypeError(
                f"{op}: a tensor of {a.dtype} cannot hold a gradient's path; use floats"
            )
    if not given.ndim or given.shape == shape:
        return given
    values = given
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0]
    if values.shape != shape and broadcast_shapes(op, shape, values.shape) != shape:
        raise _misfit(op, given.shape, shape)
    return values


def _put(a: Tensor, chosen: Selection, value: Tensor, last_only: bool = True) -> Tensor:
    target, in_graph = Slice(chosen.slices)(a), is_in_graph(a, value)
    shape = tuple(chosen.gathered[i] for i in chosen.put_back) if chosen.indices else target.shape
    rows = values = _source("assignment", a, value, shape)
    if chosen.indices:  # run the steps of indexing backwards, to get a row of values for each index
        target = Permute(chosen.to_front)(target)
        listed = len(chosen.indices[0]), *target.shape[len(chosen.indices) :]
        rows = Reshape(listed)(Permute(inverse(chosen.put_back))(BroadcastTo(shape)(values)))
    Update("copy", in_graph)(target, rows, *chosen.indices)
    if in_graph:
        previous = inplace.as_previous(a, Detach()(a))
        inplace.rebase(a, previous, IndexPut(chosen, last_only)(previous, values, *chosen.indices))
    return a


def _is_full_mask(key: Any, a: Tensor) -> bool:
    is_mask = isinstance(key, Tensor) and key.dtype.kind == "b"
    return is_mask and key.shape == a.shape and key.device is a.device


def assign(a: Tensor, key: Any, value: Operand, last_only: bool = True) -> Tensor:
    """a[key] = value. Unless `last_only`, a value that another overwrites gets a gradient too."""
    value = as_tensor(value, beside=a)
    in_graph = is_in_graph(a, value)
    if not in_graph and (slices := basic_key(key)):
        target = a if key is ... else Slice(slices)(a)
        _COPY(target, _source("assignment", a, value, target.shape))
        return a
    if value.ndim == 0 and _is_full_mask(key, a):  # which needs no list of its positions
        return assign(a, ..., Where()(key, value.to(a.dtype), a))
    if not in_graph and (found := as_index_vectors(a, key)) and not found[0]:
        vectors = found[1]
        shape = len(vectors[0]), *a.shape[len(vectors) :]
        values = _source("assignment", a, value, shape)
        _COPY(a, values if values.shape == shape else BroadcastTo(shape)(values), *vectors)
        return a
    chosen = select(a.detach(), key)
    if in_graph and not chosen.indices:
        inplace.excuse_last_write(a, Slice(chosen.slices)(a.detach()), value)
    return _put(a, chosen, value, last_only)


def scatter_(op: str, a: Tensor, dim: int, index: Operand, src: Operand) -> Tensor:
    """`scatter` or `scatter_add`, as `op` says, in place."""
    if is_in_graph(a, src):
        return assign(a, ..., getattr(a, op)(dim, index, src))  # needle.torch has its own rule
    kernel, axis, index, src = indexing.scatter_operands(op, a, dim, index, src)
    try:
        UpdateAlong(kernel, axis)(a, index, src)
    except IndexError as error:
        raise IndexError(f"{op}: {error}") from None
    return a


def update(op: Callable[[Tensor, Tensor], Tensor], a: Tensor, value: Operand) -> Tensor:
    """`a += value`, `a.add_(value)` and the like. `op` has the name of its kernel."""
    kernel, value = op.__name__, as_tensor(value, beside=a)
    values = _source(kernel, a, value, a.shape)
    if a.dtype.kind != "f":
        _check_holds(kernel, a, values.dtype.kind == "f" or kernel == "divide")
    if not is_in_graph(a, value):
        Update(kernel)(a, values)
        return a
    return _overwrite_in_graph(op, a, values)


def overwrite(op: KernelOp, a: Tensor, *others: Operand) -> Tensor:
    """a = op(a, *others), in place, for an elementwise op."""
    _, *inputs = as_tensors(a, *others)
    if not is_in_graph(a, *inputs):
        Overwrite(op)(a, *inputs)
        return a
    _, *inputs = (_source(type(op).__name__, a, x, a.shape) for x in (a, *inputs))
    return _overwrite_in_graph(op, a, *inputs)


def _overwrite_in_graph(op: Callable[..., Tensor], a: Tensor, *others: Tensor) -> Tensor:
    # The previous state keeps the old values, so that every rule that needs them still has them.
    previous = inplace.as_previous(a, CloneInOrder()(Detach()(a)))
    inputs = (
        previous if x is a else x.clone() if inplace.share_memory(x, a) else x for x in others
    )
    node = op(previous, *inputs).to(a.dtype)
    Update("copy", in_graph=True)(a, node)
    inplace.rebase(a, previous, node)
    return a


def activate_(op: KernelOp, backward: KernelOp, a: Tensor, *numbers: float) -> Tensor:
    """`overwrite`, with no copy of the old values: the gradient is backward(grad, a, *numbers)."""
    _, *inputs = as_tensors(a, *numbers)
    if in_graph := is_in_graph(a):
        inplace.check_may_rebase(type(op).__name__, a)
    Overwrite(op, in_graph)(a, *inputs)
    if in_graph:
        previous = inplace.as_previous(a, Detach()(a))
        inplace.rebase(a, previous, InPlaceActivation(backward)(previous, *inputs))
    return a


def relu_(a: Tensor) -> Tensor:
    return activate_(Relu(), ReluBackward(), a)
