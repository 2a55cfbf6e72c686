"""grad, and the other transforms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Tensor, as_tensor
from needle.autograd.primitives import zero_gradient
from needle.transforms.linearisation import Function, Linearisation, gradients
from needle.utils import trees

Argnums = int | Sequence[int]


def _at(f: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any) -> Linearisation:
    """Linearise f in one argument, which is a tuple of the chosen ones if `argnums` is."""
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
    return Linearisation(restricted, [picked])


def value_and_grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return a function that gives f's scalar value and its gradient, from one run of f."""

    def evaluate(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        point = _at(f, argnums, args, kwargs)
        if not isinstance(point.result, Tensor) or point.result.numel() != 1:
            shapes = trees.map_leaves(lambda y: y.shape, point.result)
            raise ValueError(f"grad needs a scalar result, not the shape {shapes}; use jacobian")
        return point.value(), point.pull_back(None)[0]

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
    point = Linearisation(f, primals)
    return point.value(), point.pull_back


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Return f(*primals), and its derivative in the direction of `tangents`.

    The backward pass is linear in its cotangent, so differentiating it by that gives forward mode.
    """
    if not isinstance(primals, list | tuple) or not isinstance(tangents, list | tuple):
        raise TypeError("jvp: primals and tangents must be tuples, with an entry for each argument")
    point = Linearisation(f, primals)
    pairs = zip(point.variables, trees.leaves_like(point.primals, tangents), strict=True)
    seeds = [as_tensor(tangent, beside=x) for x, tangent in pairs]
    for x, seed in zip(point.variables, seeds, strict=True):
        if seed.shape != x.shape:
            raise ValueError(f"jvp: a primal is {x.shape}, but its tangent is {seed.shape}")
    cotangents = [zero_gradient(y).requires_grad_() for y in point.outputs]
    grads = gradients(point.outputs, cotangents, point.variables, keep_graph=True)
    slopes = gradients(grads, seeds, cotangents, point.keeps_graph(*seeds))
    return point.value(), trees.with_leaves(point.result, slopes)


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Return a function that gives df/dx, of shape f.shape + x.shape: a backward pass a row."""

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        point = _at(f, argnums, args, kwargs)

        def block(y: Tensor) -> Any:
            rows = []
            for position in np.ndindex(y.shape):
                seed = zero_gradient(y)
                seed[position] = 1
                rows.append(gradients([y], [seed], point.variables, point.keeps_graph()))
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
