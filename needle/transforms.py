"""Derivatives as functions, shaped like JAX's.

Arguments are tensors, arrays or floats, or lists, tuples and dicts of them. No `.grad` is touched.
Results are tensors for tensors, and arrays for arrays and floats. But one that depends on anything
outside that requires a gradient is a tensor, and stays in the graph.

With `has_aux=True`, the function returns a pair. Its second part, the auxiliary value, may be
anything, and is passed on without being differentiated.
"""

from collections.abc import Callable, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Tensor, as_tensor
from needle.autograd.backward import youngest_first
from needle.autograd.creation import tensor
from needle.autograd.interop import unwrapped
from needle.autograd.modes import Using, mode
from needle.autograd.primitives import Variable, zero_gradient
from needle.autograd.vjp import gradients
from needle.backend import Device, devices
from needle.backend.dtypes import SCALARS, default_float, float32, float64
from needle.numpy_adapter.proxy import PROXIES, as_proxy, check_plain, is_contiguous
from needle.numpy_adapter.results import as_result
from needle.utils import trees

Function = Callable[..., Any]


def _variable(value: Any, device: Device) -> Tensor:
    """A node of its own for each argument, so that no inner derivative mistakes it for another."""
    x = value if isinstance(value, Tensor) else tensor(np.asarray(value), device=device)
    x = x if x.dtype.kind == "f" else x.to(float64)
    return Variable()(x) if x.requires_grad and mode.grad else x.detach().requires_grad_()


def _in_place_of(value: Any, variable: Tensor) -> Any:
    """What the function gets. An array or a number keeps numpy's meaning."""
    if isinstance(value, Tensor):
        return variable
    if not isinstance(value, SCALARS):
        check_plain("a transform", value)
    proxy = as_proxy(variable, isinstance(value, SCALARS))
    return proxy if is_contiguous(value) else proxy.with_unknown_order()


def _like(model: Any, x: Tensor) -> Any:
    """A value or a derivative is a tensor if what it is for is one, and otherwise an array."""
    if isinstance(model, Tensor):
        return x
    return as_result(x, x.ndim == 0 and not isinstance(model, np.ndarray))


class _UsingDefaultFloat(Using):
    state = default_float


def _split_aux(pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError("with has_aux=True, the function must return a pair: (result, aux)")
    return pair[0], pair[1]


def _dependents(nodes: list[Tensor], own: set[Tensor]) -> set[Tensor]:
    """Of these nodes, youngest first, those that need a gradient for a leaf outside `own`."""
    found: set[Tensor] = set()
    for node in reversed(nodes):
        if node.inputs:
            if not found.isdisjoint(compress(node.inputs, node.needs_input_grad)):
                found.add(node)
        elif node.requires_grad and node not in own:
            found.add(node)
    return found


class Linearization:
    """One run of a function, with the graph from its variables to its outputs."""

    def __init__(self, f: Function, primals: Sequence[Any], has_aux: bool) -> None:
        self.passed = passed = trees.leaves(list(primals))
        given = unwrapped(passed)
        device = next((x.device for x in given if isinstance(x, Tensor)), devices.device())
        self.variables = [_variable(x, device) for x in given]
        self.primals = trees.with_leaves(list(primals), self.variables)
        # A subclass, such as needle.torch's, has dtype rules of its own.
        is_float64 = all(x.dtype == float64 and x.result_class is None for x in self.variables)
        self.floats = _UsingDefaultFloat(dtype=float64 if is_float64 else float32)
        made = {} if mode.variables is None else mode.variables
        made.update(zip(self.variables, given, strict=True))
        before_f = len(made)
        with Using(grad=True, every_op=True, variables=made):
            arguments = trees.with_leaves(self.primals, map(_in_place_of, passed, self.variables))
            result = self.floats.call(f, *arguments)
            self.result, aux = _split_aux(result) if has_aux else (result, None)
            self.returned = trees.leaves(self.result)
            self.outputs, in_aux = unwrapped((self.returned, trees.leaves(aux)))
        for y in self.outputs:
            if not isinstance(y, Tensor):
                raise TypeError(
                    f"the function returned a {type(y).__name__}, which has no graph; "
                    "compute the result with tensor ops, without item() or numpy(), or pass it on "
                    "with has_aux=True"
                )
        inner = list(islice(reversed(made), len(made) - before_f))  # of transforms that f called
        in_aux = [x for x in in_aux if isinstance(x, Tensor) and x.requires_grad]
        nodes = youngest_first(*self.outputs, *inner, *in_aux)
        self._check_used(nodes, made, inner)

        dependents = _dependents(nodes, {*self.variables, *inner})
        self.depends_on_outside = not dependents.isdisjoint(self.outputs)

        def passed_on(leaf: Any) -> Any:
            if not isinstance(x := unwrapped(leaf), Tensor):
                return leaf
            is_cut = x.requires_grad and not (mode.grad and x in dependents)
            return _like(leaf, x.detach() if is_cut else x)

        has_arrays = in_aux or any(type(x) in PROXIES for x in trees.leaves(aux))
        self.aux = trees.map_leaves(passed_on, aux) if has_arrays else aux

    def _check_used(
        self, nodes: list[Tensor], stands_for: dict[Tensor, Any], inner: list[Tensor]
    ) -> None:
        """Refuse a result that bypasses a variable, and uses the tensor that it stands for."""
        reached, own = {*self.outputs, *inner}, set(self.variables)
        for node in nodes:
            if node in reached and node not in own:
                reached.update(compress(node.inputs, node.needs_input_grad))
        for variable in self.variables:
            x = stands_for[variable]
            while variable not in reached and isinstance(x, Tensor):
                if x in reached:
                    raise ValueError(
                        f"the function ignores its argument of shape {x.shape}, and uses the "
                        "tensor that was passed for it, so the derivative would be zero. Compute "
                        "the result from the argument, or use ndl.autograd.grad(outputs, inputs)"
                    )
                x = stands_for.get(x)  # x may be the variable of an outer transform

    def keeps_graph(self, *extra: Any) -> bool:
        return mode.grad and (
            self.depends_on_outside or any(getattr(x, "requires_grad", False) for x in extra)
        )

    def value(self) -> Any:
        values = self.outputs if self.keeps_graph() else map(Tensor.detach, self.outputs)
        return trees.with_leaves(self.result, map(_like, self.returned, values))

    def _gradients(
        self, outputs: list[Tensor], vectors: list[Any], inputs: list[Tensor], keep_graph: bool
    ) -> list[Tensor]:
        """The gradient of sum(output * vector), over all the outputs, by each input."""
        using = Using(grad=keep_graph, every_op=True)
        found = self.floats.call(using.call, gradients, outputs, vectors, inputs)
        return [found[x] if x in found else zero_gradient(x) for x in inputs]

    def vjp(self, cotangent: Any) -> tuple[Any, ...]:
        vectors = unwrapped(trees.leaves_like(self.result, cotangent))
        grads = self._gradients(self.outputs, vectors, self.variables, self.keeps_graph(*vectors))
        return tuple(trees.with_leaves(self.primals, map(_like, self.passed, grads)))

    def _backward_graph(self) -> tuple[list[Tensor], list[Tensor]]:
        """The variables' gradients, as a graph, and the cotangents that they are computed from.

        The backward pass is linear in those, so differentiating it by them gives forward mode.
        """
        cotangents = [zero_gradient(y).requires_grad_() for y in self.outputs]
        return self._gradients(self.outputs, cotangents, self.variables, True), cotangents

    def jvp(self, tangents: Any) -> Any:
        pairs = zip(self.variables, trees.leaves_like(self.primals, tangents), strict=True)
        vectors = [as_tensor(tangent, beside=x) for x, tangent in pairs]
        for x, vector in zip(self.variables, vectors, strict=True):
            if vector.shape != x.shape:
                raise ValueError(f"jvp: a primal is {x.shape}, but its tangent is {vector.shape}")
        grads, cotangents = self._backward_graph()
        derivatives = self._gradients(grads, vectors, cotangents, self.keeps_graph(*vectors))
        return trees.with_leaves(self.result, map(_like, self.returned, derivatives))

    def _rows(self, y: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        """For each input x, dy/dx as a matrix. It takes a backward pass for each element of y."""
        rows = []
        for position in np.ndindex(y.shape):
            vector = zero_gradient(y)
            vector[position] = 1
            rows.append(self._gradients([y], [vector], inputs, self.keeps_graph()))
        stacked = [ops.stack(parts) for parts in zip(*rows, strict=True)]
        stacked = stacked or [zero_gradient(x[None][:0]) for x in inputs]
        return [a.reshape(len(rows), x.numel()) for a, x in zip(stacked, inputs, strict=True)]

    def _in_forward_mode(self) -> list[list[Tensor]] | None:
        """dy/dx for each output and variable, with a pass for each column, if that is right."""
        start = min((x.sequence_number for x in self.variables), default=0)
        for node in youngest_first(*self.outputs, since=start):
            is_linear = not node._hooks and (node.op is None or node.op.transposable)  # noqa: SLF001
            if node.sequence_number >= start and not is_linear:
                return None
        grads, cotangents = self._backward_graph()
        columns = [self._rows(grad, cotangents) for grad in grads]
        matrices = [
            [
                part[i].T.to(x.device, x.dtype)
                for x, part in zip(self.variables, columns, strict=True)
            ]
            for i in range(len(self.outputs))
        ]
        # A tangent of 0 may meet an infinite derivative that reverse mode would mask out, as in
        # sqrt(relu(x)).
        has_nan = ops.stack([a.isnan().any() for a in trees.leaves(matrices)]).any()
        if Using(listeners=()).call(bool, has_nan):  # unheard, or jit could never replay
            return None
        has_nan[None][has_nan.long()]  # a replay in which this is out of range bails out
        return matrices

    def jacobian(self) -> Any:
        is_tall = sum(map(Tensor.numel, self.variables)) < sum(map(Tensor.numel, self.outputs))
        matrices = self._in_forward_mode() if is_tall else None
        matrices = matrices or [self._rows(y, self.variables) for y in self.outputs]
        blocks = []
        for y, row in zip(self.outputs, matrices, strict=True):
            shaped = [
                a.reshape(y.shape + x.shape) for x, a in zip(self.variables, row, strict=True)
            ]
            blocks.append(trees.with_leaves(self.primals[0], map(_like, self.passed, shaped)))
        return trees.with_leaves(self.result, blocks)


Argnums = int | Sequence[int]


def _at(
    f: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any, has_aux: bool
) -> Linearization:
    """Linearize f in one argument, which is a tuple of the chosen ones if `argnums` is."""
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    valid = {i % len(args) for i in chosen if -len(args) <= i < len(args)}
    if len(valid) != len(chosen):
        raise ValueError(f"argnums={argnums} does not pick distinct ones of {len(args)} arguments")

    def restricted(values: Any) -> Any:
        full = list(args)
        for i, value in zip(chosen, [values] if isinstance(argnums, int) else values, strict=True):
            full[i] = value
        return f(*full, **kwargs)

    picked = args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in chosen)
    return Linearization(restricted, [picked], has_aux)


def _named(transform: str, f: Function, result: Function) -> Function:
    """For messages. `functools.wraps` would claim that the result computes what f does."""
    name = getattr(f, "__name__", type(f).__name__)
    result.__name__ = result.__qualname__ = f"{transform}({name})"
    return result


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Transform `f` into a function that returns (value, gradient), from one run of `f`.

    The arguments are those of `grad`. With `has_aux`, the result is ((value, aux), gradient).
    """

    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        point = _at(f, argnums, args, kwargs, has_aux)
        if isinstance(point.result, list | tuple | dict) or point.outputs[0].numel() != 1:
            shapes = trees.map_leaves(lambda y: y.shape, point.result)
            raise ValueError(
                f"grad needs a scalar result, not the shape {shapes}; use jacobian, "
                "or has_aux=True for a pair (scalar, aux)"
            )
        value = point.value()
        return (value, point.aux) if has_aux else value, point.vjp(None)[0]

    return _named("value_and_grad", f, evaluate)


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Transform a scalar-valued function `f` into a function that returns its gradient.

    The gradient is with respect to the argument at position `argnums`, or to each of a tuple of
    positions. An argument may be a tensor, an array, a float, or a list, tuple or dict of those,
    and its gradient has the same structure. No `.grad` changes. With `has_aux`, `f` returns
    (value, aux), and the new function returns (gradient, aux).

    >>> grad(grad(lambda x: x**3))(2.0).item()
    12.0
    """
    with_value = value_and_grad(f, argnums, has_aux)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        value, gradient = with_value(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return _named("grad", f, evaluate)


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The vector-Jacobian product (reverse mode): return f(*primals) and a function.

    That function maps a cotangent, which is the adjoint of the output, to a tuple with the gradient
    of each primal. With `has_aux`, `f` returns (value, aux), and aux is the third result.
    """
    point = Linearization(f, primals, has_aux)
    pair = point.value(), point.vjp
    return (*pair, point.aux) if has_aux else pair


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """The Jacobian-vector product: return f(*primals) and its derivative along `tangents`.

    `primals` and `tangents` are tuples with an entry for each argument of `f`. With `has_aux`, `f`
    returns (value, aux), and aux is the third result.
    """
    if not isinstance(primals, list | tuple) or not isinstance(tangents, list | tuple):
        raise TypeError("jvp: primals and tangents must be tuples, with an entry for each argument")
    point = Linearization(f, primals, has_aux)
    pair = point.value(), point.jvp(tangents)
    return (*pair, point.aux) if has_aux else pair


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Transform `f` into a function that returns its Jacobian, of shape f(x).shape + x.shape.

    `f` runs once. Then each row takes one pass in reverse mode or, if there are fewer columns, each
    column takes one in forward mode. `argnums` and `has_aux` are as in `grad`.
    """

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        point = _at(f, argnums, args, kwargs, has_aux)
        return (point.jacobian(), point.aux) if has_aux else point.jacobian()

    return _named("jacobian", f, evaluate)


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Transform `f` into a function that returns its Hessian, the second derivatives.

    The shape is f(x).shape + x.shape + x.shape. `argnums` and `has_aux` are as in `grad`.
    """
    return _named("hessian", f, jacobian(jacobian(f, argnums, has_aux), argnums, has_aux))
