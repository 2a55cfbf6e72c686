"""The gradients of chosen outputs by chosen tensors, as values: no `.grad` is touched."""

from collections.abc import Iterable, Sequence
from typing import Any

from needle.autograd import twins, writes
from needle.autograd.backward import backpropagate, youngest_first
from needle.autograd.leaves import initial_gradient, without_aliases
from needle.autograd.modes import Using, mode
from needle.autograd.op import Gradients, KernelOp
from needle.autograd.operands import Operand, unwrapped
from needle.autograd.primitives import Depends, ErrorNode, zero_gradient
from needle.autograd.tensor import Tensor, wrap


class Seeds(KernelOp):
    """One root above several outputs, so that one pass serves all. It sends each its seed."""

    reads_values = False

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        return node.saved


def root_above(outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> Tensor:
    root = wrap(seeds[0]._array, seeds[0].device)
    root.op, root.inputs, root.needs_input_grad = Seeds(), tuple(outputs), [True] * len(outputs)
    root.saved = seeds
    return root


def partials(
    outputs: Sequence[Tensor],
    seeds: Sequence[Operand | None],
    inputs: Sequence[Tensor],
    retain_graph: bool = True,
) -> dict[Tensor, Tensor]:
    """The gradient of the sum of all `output * seed`, by each input that the outputs come from."""
    if not outputs or not inputs:
        return {}
    start, chosen, oldest = (
        writes.next_sequence_number(),
        set(inputs),
        min(x.sequence_number for x in inputs),
    )
    root = root_above(
        outputs, [initial_gradient(y, seed) for y, seed in zip(outputs, seeds, strict=True)]
    )
    nodes = youngest_first(root)
    for listener in mode.listeners:
        listener.searching(nodes, inputs)
    ends = {node: x for node in nodes if (x := twins.original(node)) is not None and x in chosen}
    wanted = set(ends)  # and all that depends on them
    for node in reversed(nodes):
        # A dead end that is younger than the inputs may hide a dependence on them.
        hides = isinstance(node.op, ErrorNode) and node.sequence_number > oldest
        if hides or not wanted.isdisjoint(node.inputs):
            wanted.add(node)
    totals: dict[Tensor, Tensor] = {}
    with Using(wanted=wanted):
        for node, part in backpropagate(nodes, root.saved[0], retain_graph):
            if node in ends:
                x = ends[node]
                totals[x] = totals[x] + part if x in totals else part
                if node.op is not None and node.sequence_number == oldest:
                    break  # what it came from does not matter, and may have changed since
    totals = without_aliases(totals, start)
    return {x: totals[x] if x in totals else zero_gradient(x) for x in ends.values()}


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
    """The gradient of the outputs' sum by each input, leaf or not, as in PyTorch.

    An output that is no scalar needs its own gradient in `grad_outputs`. With `create_graph`, the
    results can be differentiated in their turn. An input that no output comes from is an error,
    or gets None with `allow_unused`, or zeros with `materialize_grads`. The graph stays
    unless `retain_graph` is False. `only_inputs` changes nothing: no `.grad` is touched.

    >>> x = Tensor(2.0)
    >>> (slope,) = grad(x**3, x, create_graph=True)
    >>> slope.item(), grad(slope, x)[0].item()
    (12.0, 12.0)
    """
    ys, xs = _tracked("output", unwrapped(outputs)), _tracked("input", unwrapped(inputs))
    with Using(grad=create_graph):
        found = partials(ys, _seeds(ys, grad_outputs), xs, retain_graph is not False)
        for i, x in enumerate(xs):
            if x not in found and materialize_grads:
                found[x] = zero_gradient(x)
            elif x not in found and not allow_unused:
                raise RuntimeError(
                    f"autograd.grad: no output was computed from input {i}, of shape {x.shape}. "
                    "Pass the very tensor that was used, and no later slice or copy of it; "
                    "or pass allow_unused=True to get None"
                )
        if create_graph:  # so that a constant slope, such as relu's, has the derivative zero
            found = {x: Depends()(slope, x) for x, slope in found.items()}
    return tuple(found.get(x) for x in xs)


def _tracked(role: str, given: Tensor | Iterable[Tensor]) -> list[Tensor]:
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


def _seeds(outputs: list[Tensor], given: Any) -> Sequence[Operand | None]:
    if given is None:
        given = [None] * len(outputs)
    seeds = given if isinstance(given, list | tuple) else [given]
    if len(seeds) != len(outputs):
        raise ValueError(f"autograd.grad: {len(seeds)} grad_outputs for {len(outputs)} outputs")
    for i, (y, seed) in enumerate(zip(outputs, seeds, strict=True)):
        if seed is None and y.numel() != 1:
            raise RuntimeError(
                f"autograd.grad: output {i} has the shape {y.shape}, and is no scalar; "
                "sum it, or pass grad_outputs=ndl.ones_like(output)"
            )
    return seeds
