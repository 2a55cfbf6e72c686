"""The gradients of chosen outputs by chosen tensors, as values: no `.grad` is touched."""

from collections.abc import Iterable, Sequence
from typing import Any

from needle.autograd.backward import (
    as_pass,
    backpropagate,
    initial_gradient,
    without_aliases,
    youngest_first,
)
from needle.autograd.course import original
from needle.autograd.inplace import check_current, next_sequence_number
from needle.autograd.interop import unwrapped
from needle.autograd.modes import Using, mode
from needle.autograd.primitives import Depends, ErrorNode, zero_gradient
from needle.autograd.tensor import Operand, Tensor


def vjp(
    outputs: Sequence[Tensor],
    out_grads: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    retain_graph: bool = True,
) -> dict[Tensor, Tensor | None]:
    """The vector-Jacobian product: the gradient of the sum of all `output * out_grad`.

    It has an entry for each input that the outputs come from. None stands for zero, here and in
    `out_grads`.
    """
    if not inputs:
        return {}
    chosen, oldest = set(inputs), min(x.sequence_number for x in inputs)
    nodes = youngest_first(*outputs, since=oldest)
    for listener in mode.listeners:
        listener.searching(nodes, inputs)
    ends = {node: x for node in nodes if (x := original(node)) in chosen}
    wanted = set(ends)  # and all that depends on them
    for node in reversed(nodes):
        # An error node that is younger than the inputs may hide a dependence on them.
        may_hide_one = isinstance(node.op, ErrorNode) and node.sequence_number > oldest
        if may_hide_one or not wanted.isdisjoint(node.inputs):
            wanted.add(node)

    pending: dict[Tensor, Tensor] = {}
    for y, grad in zip(outputs, out_grads, strict=True):
        if y in wanted and grad is not None:
            pending[y] = pending[y] + grad if y in pending else grad
    totals: dict[Tensor, Any] = dict.fromkeys(ends.values())

    def run() -> None:
        for node, grad in backpropagate(nodes, pending, retain_graph):
            if (x := ends.get(node)) is not None:
                totals[x] = grad if totals[x] is None else totals[x] + grad
                if node.op is not None and node.sequence_number == oldest:
                    break  # what it came from does not matter, and may have changed since

    Using(wanted=wanted, in_backward=True).call(as_pass(nodes, run))
    return totals


def gradients(
    outputs: Sequence[Tensor],
    out_grads: Sequence[Operand | None],
    inputs: Sequence[Tensor],
    retain_graph: bool = True,
) -> dict[Tensor, Tensor]:
    """`vjp` for a program: None in `out_grads` means ones, and each result has its own memory."""
    check_current("backward", outputs)
    start = next_sequence_number()
    initial = [initial_gradient(y, grad) for y, grad in zip(outputs, out_grads, strict=True)]
    found = vjp(outputs, initial, inputs, retain_graph)
    filled = {x: zero_gradient(x) if grad is None else grad for x, grad in found.items()}
    return without_aliases(filled, start)


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Operand | Sequence[Operand | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    *,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """Return a tuple with the gradient of the outputs' sum with respect to each input.

    The inputs need not be leaves, and no `.grad` changes. An output that is not a scalar needs its
    adjoint in `grad_outputs`. With `create_graph`, the results can be differentiated again. An
    input that no output depends on is an error, or gets None with `allow_unused`, or zeros with
    `materialize_grads`. Unlike in PyTorch, the graph is freed only if `retain_graph` is False.
    `only_inputs` has no effect.

    >>> x = Tensor(2.0)
    >>> (first,) = grad(x**3, x, create_graph=True)
    >>> first.item(), grad(first, x)[0].item()
    (12.0, 12.0)
    """
    ys, xs = _in_graph("output", unwrapped(outputs)), _in_graph("input", unwrapped(inputs))
    with Using(grad=create_graph):
        found = gradients(ys, _out_grads(ys, grad_outputs), xs, retain_graph is not False)
        for i, x in enumerate(xs):
            if x not in found and materialize_grads:
                found[x] = zero_gradient(x)
            elif x not in found and not allow_unused:
                raise RuntimeError(
                    f"autograd.grad: no output was computed from input {i}, of shape {x.shape}. "
                    "Pass the very tensor that was used, and no later slice or copy of it; "
                    "or pass allow_unused=True to get None"
                )
        if create_graph:  # so that a constant derivative, such as relu's, can be differentiated
            found = {x: Depends()(result, x) for x, result in found.items()}
    return tuple(found.get(x) for x in xs)


def _in_graph(role: str, given: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else [given]
    )
    if not tensors:
        raise ValueError(f"autograd.grad: needs at least one {role}")
    for i, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            raise TypeError(
                f"autograd.grad: {role} {i} is a {type(x).__name__}, not a tensor; "
                "for the gradient of a function, use ndl.grad"
            )
        if not x.requires_grad:
            raise RuntimeError(
                f"autograd.grad: {role} {i} does not require a gradient. Call requires_grad_() on "
                "the inputs before using them, outside no_grad; to differentiate a gradient, "
                "take it with create_graph=True"
            )
    return tensors


def _out_grads(outputs: list[Tensor], given: Any) -> Sequence[Operand | None]:
    if given is None:
        given = [None] * len(outputs)
    out_grads = given if isinstance(given, list | tuple) else [given]
    if len(out_grads) != len(outputs):
        raise ValueError(f"autograd.grad: {len(out_grads)} grad_outputs for {len(outputs)} outputs")
    for i, (y, out_grad) in enumerate(zip(outputs, out_grads, strict=True)):
        if out_grad is None and y.numel() != 1:
            raise RuntimeError(
                f"autograd.grad: output {i} has the shape {y.shape}, and is not a scalar; "
                "sum it, or pass grad_outputs=ndl.ones_like(output)"
            )
    return out_grads
