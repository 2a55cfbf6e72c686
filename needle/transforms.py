"""Derivatives as functions, shaped like JAX's.

Arguments are tensors, arrays or floats, or lists, tuples and dicts of them. No `.grad` is touched.
A result stays in the graph if it depends on anything outside that requires a gradient.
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
from needle.backend.dtypes import SCALARS, float64
from needle.numpy_adapter.proxy import as_proxy, check_plain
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
    return as_proxy(variable, isinstance(value, SCALARS))


def _gradients(
    outputs: list[Tensor], vectors: list[Any], variables: list[Tensor], keep_graph: bool
) -> list[Tensor]:
    """The gradient of sum(output * vector), over all the outputs, by each variable."""
    found = Using(grad=keep_graph).call(gradients, outputs, vectors, variables)
    return [found[x] if x in found else zero_gradient(x) for x in variables]


class Linearization:
    def __init__(self, f: Function, primals: Sequence[Any]) -> None:
        passed = trees.leaves(list(primals))
        given = unwrapped(passed)
        device = next((x.device for x in given if isinstance(x, Tensor)), devices.device())
        self.variables = [_variable(x, device) for x in given]
        self.primals = trees.with_leaves(list(primals), self.variables)
        made = {} if mode.variables is None else mode.variables
        made.update(zip(self.variables, given, strict=True))
        before_f = len(made)
        with Using(grad=True, every_op=True, variables=made):
            arguments = map(_in_place_of, passed, self.variables)
            self.result = unwrapped(f(*trees.with_leaves(self.primals, arguments)))
        self.outputs = trees.leaves(self.result)
        for y in self.outputs:
            if not isinstance(y, Tensor):
                raise TypeError(
                    f"the function returned a {type(y).__name__}, which has no graph; "
                    "compute the result with tensor ops, without item() or numpy()"
                )
        inner = list(islice(reversed(made), len(made) - before_f))  # of transforms that f called
        self._check_used(made, inner)
        own = {*self.variables, *inner}
        self.depends_on_outside = any(
            not node.inputs and node.requires_grad and node not in own
            for node in youngest_first(*self.outputs)
        )

    def _check_used(self, stands_for: dict[Tensor, Any], inner: list[Tensor]) -> None:
        """Refuse a result that bypasses a variable, and uses the tensor that it stands for."""
        reached, own = {*self.outputs, *inner}, set(self.variables)
        for node in youngest_first(*reached):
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
        return self.result if self.keeps_graph() else trees.map_leaves(Tensor.detach, self.result)

    def vjp(self, cotangent: Any) -> tuple[Any, ...]:
        vectors = trees.leaves_like(self.result, cotangent)
        grads = _gradients(self.outputs, vectors, self.variables, self.keeps_graph(*vectors))
        return tuple(trees.with_leaves(self.primals, grads))


Argnums = int | Sequence[int]


def _at(f: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any) -> Linearization:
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
    return Linearization(restricted, [picked])


def value_and_grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return a function that gives f's scalar value and its gradient, from one run of f."""

    def evaluate(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        point = _at(f, argnums, args, kwargs)
        if not isinstance(point.result, Tensor) or point.result.numel() != 1:
            shapes = trees.map_leaves(lambda y: y.shape, point.result)
            raise ValueError(f"grad needs a scalar result, not the shape {shapes}; use jacobian")
        return point.value(), point.vjp(None)[0]

    return evaluate


def grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return the gradient of a scalar function, by the arguments at `argnums`.

    >>> grad(grad(lambda x: x**3))(2.0).item()
    12.0
    """
    evaluate = value_and_grad(f, argnums)
    return lambda *args, **kwargs: evaluate(*args, **kwargs)[1]


def vjp(f: Function, *primals: Any) -> tuple[Any, Function]:
    """Return f(*primals), and a function from a cotangent to a tuple of the primals' gradients."""
    point = Linearization(f, primals)
    return point.value(), point.vjp


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Return f(*primals), and its derivative in the direction of `tangents`.

    The backward pass is linear in its cotangent, so differentiating it by that gives forward mode.
    """
    if not isinstance(primals, list | tuple) or not isinstance(tangents, list | tuple):
        raise TypeError("jvp: primals and tangents must be tuples, with an entry for each argument")
    point = Linearization(f, primals)
    pairs = zip(point.variables, trees.leaves_like(point.primals, tangents), strict=True)
    vectors = [as_tensor(tangent, beside=x) for x, tangent in pairs]
    for x, vector in zip(point.variables, vectors, strict=True):
        if vector.shape != x.shape:
            raise ValueError(f"jvp: a primal is {x.shape}, but its tangent is {vector.shape}")
    cotangents = [zero_gradient(y).requires_grad_() for y in point.outputs]
    grads = _gradients(point.outputs, cotangents, point.variables, keep_graph=True)
    derivatives = _gradients(grads, vectors, cotangents, point.keeps_graph(*vectors))
    return point.value(), trees.with_leaves(point.result, derivatives)


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Return a function that gives df/dx, of shape f.shape + x.shape: a backward pass a row."""

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        point = _at(f, argnums, args, kwargs)

        def block(y: Tensor) -> Any:
            rows = []
            for position in np.ndindex(y.shape):
                vector = zero_gradient(y)
                vector[position] = 1
                rows.append(_gradients([y], [vector], point.variables, point.keeps_graph()))
            blocks = []
            for i, x in enumerate(point.variables):
                stacked = (
                    ops.stack([row[i] for row in rows]) if rows else zero_gradient(x[None][:0])
                )
                blocks.append(stacked.reshape(y.shape + x.shape))
            return trees.with_leaves(point.primals[0], blocks)

        return trees.map_leaves(block, point.result)

    return evaluate


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Return a function that gives the second derivatives, of shape f.shape + x.shape + x.shape."""
    return jacobian(jacobian(f, argnums), argnums)
