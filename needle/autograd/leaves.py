"""The two spellings of a leaf, and what `backward()` leaves in their `.grad`.

                  the course's Tensor(a)     PyTorch's tensor(a)
requires_grad     True by default            False by default
Python floats     float64                    float32
backward()        replaces .grad             adds to .grad
.grad             can be differentiated      is detached
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import grad_state, twins, writes
from needle.autograd.backward import backpropagate, youngest_first
from needle.autograd.leaks import has_gradient_to_lose
from needle.autograd.modes import Using, mode
from needle.autograd.operands import Operand, Proxy, as_tensor
from needle.autograd.primitives import (
    Copy,
    Depends,
    Detach,
    Full,
    Upload,
    error_node,
    gradient_dtype,
    zero_gradient,
)
from needle.autograd.tensor import Tensor
from needle.backend import Device, devices
from needle.backend.devices import DeviceLike
from needle.backend.dtypes import as_dtype, as_host_array, float32, float64

_NO_GRAPH_KEPT = (
    "this .grad has no graph: backward() keeps one only if every leaf is an ndl.Tensor, outside "
    "no_grad. Use ndl.grad for higher derivatives"
)


def copy_of(data: Any, device: DeviceLike = None, dtype: DTypeLike | None = None) -> Tensor:
    """A new leaf with the values of a tensor, an array, a list or a number."""
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(data, Proxy) and has_gradient_to_lose(data := data.tensor):
        raise RuntimeError(
            "a new leaf made from this array would drop its gradient. Use the array as it is, "
            "since ops and layers take it, or for the values alone pass array.detach()"
        )
    if isinstance(data, Tensor):
        target = devices.device(device or data.device)
        return Copy(data.device, target, data.dtype if wanted is None else wanted)(data)
    if wanted is not None and (not isinstance(data, np.ndarray) or data.dtype == np.float16):
        data = np.asarray(data, wanted)
    values = as_host_array(data)
    return Upload(values, values.dtype if wanted is None else wanted, devices.device(device))()


def tensor(
    data: Any,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Copy `data`, as PyTorch does. An array keeps its dtype, and Python floats become float32.

    >>> tensor([1.0, 2.0]).dtype
    dtype('float32')
    """
    if dtype is None and not hasattr(data, "dtype"):
        first = data
        while isinstance(first, list | tuple) and first:
            first = first[0]
        data = np.asarray(data)
        if data.dtype == float64 and getattr(first, "dtype", float32) != float64:
            dtype = float32
    return copy_of(data, device, dtype).requires_grad_(requires_grad)


def shared_with(x: Tensor, device: Device) -> Tensor:
    """A leaf on `device` with the memory of `x`, or with a copy if the device cannot reach it."""
    return Detach(device)(x) if device.storage is x.device.storage else copy_of(x, device)


def replace_values(x: Tensor, new: Tensor) -> None:
    """Give `x` the memory and the device of `new`. Old views of `x` keep the old values."""
    for listener in mode.listeners:
        listener.touching(x, "_array")
    x._array, x.device = new._array, new.device
    if x._twin is not None:
        x._twin._array, x._twin.device = new._array, new.device
    writes.note_write(x._array, x.device)


def assign_data(x: Tensor, value: Operand) -> None:
    given = as_tensor(value, beside=x)
    writes.check_current("data", [x])  # new memory would hide that its graph is out of date
    # `x.data -= y` has done its work in place, and now assigns x's own memory back.
    if writes.place(given) != writes.place(x):
        replace_values(x, copy_of(given, x.device))


def assign_grad(x: Tensor, value: Operand | None) -> None:
    if value is None:
        return grad_state.store(x, None)
    if isinstance(value, Tensor) and value is grad_state.read(x).grad:  # after `x.grad *= 2`
        return None
    grad = copy_of(as_tensor(value, beside=x), x.device, x.dtype if x.dtype.kind == "f" else None)
    if grad.shape != x.shape:
        raise ValueError(f"grad: a tensor of shape {x.shape} was given {grad.shape}")
    grad_state.store(x, grad)


def zero_grad(x: Tensor, set_to_none: bool) -> None:
    has_one = not set_to_none and grad_state.read(x) is not grad_state.EMPTY
    grad_state.store(x, zero_gradient(x) if has_one else None)
    x._zeroed = True


def initial_gradient(root: Tensor, out_grad: Operand | None) -> Tensor:
    """The gradient that a backward pass starts from: ones, unless one is given."""
    if out_grad is None:
        return Full(root.shape, 1, gradient_dtype(root), root.device)()
    seed = as_tensor(out_grad, beside=root)
    if seed.shape != root.shape or seed.device is not root.device:
        raise ValueError(
            f"backward: the tensor is {root.shape} on {root.device}, "
            f"but its gradient is {seed.shape} on {seed.device}"
        )
    return seed.to(gradient_dtype(root))


def without_aliases(grads: dict[Tensor, Tensor], start: int) -> dict[Tensor, Tensor]:
    """A rule may pass on a view, one tensor twice, or one from before `start`: copy those."""
    taken, owned = set(), {}
    for x, grad in grads.items():
        array = grad._array
        shared = id(array) in taken or grad.device.storage.parent(array) is not None
        owned[x] = grad.clone() if shared or grad.sequence_number < start else grad
        taken.add(id(array))
    return owned


def backward(
    root: Tensor, out_grad: Operand | None, retain_graph: bool | None, in_place: bool = False
) -> None:
    """With `in_place`, a `.grad` that is added to stays the same tensor, as in PyTorch."""
    if not root.requires_grad:
        raise RuntimeError(
            "backward: this tensor depends on nothing that requires a gradient; it was "
            "computed under no_grad, or from leaves made without requires_grad=True"
        )
    if writes.followed:
        writes.check_current("backward", [root])
    for listener in mode.listeners:
        listener.backward_began()
    nodes = youngest_first(root)
    leaves = [x for x in nodes if x.op is None and x.requires_grad]
    of_the_course = [x for x in leaves if not x._accumulates]
    all_of_the_course = len(of_the_course) == len(leaves)
    if retain_graph is None:
        retain_graph = any(x.retains_grad for x in nodes)
    retain_graph = retain_graph or all_of_the_course  # whose .grad leads back into the graph

    def run() -> None:
        start, seed = writes.next_sequence_number(), initial_gradient(root, out_grad)
        with grad_state.lock:
            for x in leaves:  # lest a model hold the consumed gradients beside the new ones
                if grad_state.pending_grad(x) is None:
                    grad_state.store(x, None)
        grads = without_aliases(_collect(backpropagate(nodes, seed, retain_graph)), start)
        retained = []  # whose gradients are replaced, as their leaves' are
        with grad_state.lock:
            for x, grad in grads.items():
                if x.op is not None and all_of_the_course:
                    retained.append(x)
                elif x._accumulates:
                    grad_state.accumulate(x, grad, in_place)
        if of_the_course:
            _replace(of_the_course, retained, grads)

    Using(grad=mode.grad and all_of_the_course, wanted=None).call(run)


def _collect(pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[Tensor, Tensor]:
    """The gradients that are to be kept. A twin's counts toward that of its leaf."""
    grads: dict[Tensor, Tensor] = {}
    for node, grad in pairs:
        if node.op is None or node.retains_grad:
            x = twins.original(node) if node.op is None else node
            if x is not None and x.requires_grad:
                grads[x] = grads[x] + grad if x in grads else grad
    return grads


def _replace(leaves: list[Tensor], retained: list[Tensor], grads: dict[Tensor, Tensor]) -> None:
    """Give each of the course's leaves its gradient, which is zero if it got none."""
    owners = list(
        {x: None for x in map(twins.original, leaves) if x is not None and x.requires_grad}
    )
    owners += retained
    results = [grads[x] if x in grads else zero_gradient(x) for x in owners]
    if mode.grad:
        # Through this anchor, differentiating a .grad resets the .grad of every leaf, also of
        # those that it does not depend on.
        anchor = Depends()(*leaves)
        results = twins.with_twins([Depends()(grad, anchor) for grad in results])
    else:
        results = [error_node(grad, _NO_GRAPH_KEPT) for grad in results]
    for x, grad in zip(owners, results, strict=True):
        grad_state.store(x, grad)
