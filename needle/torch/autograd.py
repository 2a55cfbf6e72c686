"""Gradient modes, `grad`, and `Function`, the base class of a custom op."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import needle as ndl
from needle.autograd import Gradients, KernelOp, inplace
from needle.autograd.interop import array_for
from needle.autograd.modes import Using, mode
from needle.autograd.tuples import as_tuple, with_zeros
from needle.backend import Arrays, Device
from needle.ops.shapes import sum_to
from needle.torch.absent import explain_missing_names
from needle.torch.layouts import in_order_of
from needle.torch.tensors import Tensor, adopt

__all__ = ["Function", "Variable", "enable_grad", "grad", "no_grad", "set_grad_enabled"]
explain_missing_names(__name__)


def no_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """For a `with` block, or as a decorator with or without its brackets."""
    return ndl.no_grad() if function is None else ndl.no_grad()(function)


def enable_grad(function: Callable[..., Any] | None = None, /) -> Any:
    return ndl.enable_grad() if function is None else ndl.enable_grad()(function)


def inference_mode(mode: Any = True) -> Any:
    return no_grad(mode) if callable(mode) else Using(grad=not mode)


def is_grad_enabled() -> bool:
    return mode.grad


class set_grad_enabled(Using):
    """Takes effect at once. As a `with` block or a decorator, it holds only inside."""

    def __init__(self, enabled: bool, /) -> None:
        super().__init__(grad=bool(enabled))
        self.before, mode.grad = mode.grad, bool(enabled)

    def __enter__(self) -> None:
        mode.grad = self.before
        super().__enter__()

    def __call__(self, function: Any) -> Any:
        mode.grad = self.before
        return super().__call__(function)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    retain_graph = bool(create_graph if retain_graph is None else retain_graph)
    flags = retain_graph, create_graph, only_inputs, bool(allow_unused)
    grads = ndl.autograd.grad(
        outputs, inputs, grad_outputs, *flags, materialize_grads=materialize_grads
    )
    return tuple(map(adopt, grads))


class _AnyTensor(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor)


class Variable(metaclass=_AnyTensor):
    """The old name for a leaf that shares a tensor's memory."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        return data.detach().requires_grad_(requires_grad)


class FunctionCtx:
    """What a Function's `forward` leaves for its `backward`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.save_for_backward()

    def save_for_backward(self, *tensors: Any) -> None:
        self._saved, self._saved_at = tensors, inplace.next_sequence_number()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        saved_at = self._saved_at
        if any(
            x is not None and (x.sequence_number > saved_at or inplace.written_since(x, saved_at))
            for x in self._saved
        ):
            raise RuntimeError("backward: a tensor that was saved for it has been changed in place")
        return self._saved


class FunctionOp(KernelOp):
    """The op for one call of a Function, with one output for each floating-point result.

    `forward` has already run, so its results are the op's first inputs, and the op copies them.
    The other inputs are the arguments that require a gradient.
    """

    reads_values = False  # the FunctionCtx checks those that it saved
    transposable = False

    def __init__(
        self, function: Any, ctx: FunctionCtx, args: Sequence[Any], results: Sequence[Any]
    ):
        self.function, self.ctx = function, ctx
        self.shapes = [x.shape if _requires_grad(x) else None for x in args]
        self.are_floats = [_is_float(y) for y in results]

    def compute_on(self, device: Device, arrays: Arrays) -> Any:
        results = tuple(map(device.copy, arrays[: sum(self.are_floats)]))
        return results if len(results) > 1 else results[0]

    def at_float_outputs(self, floats: Iterable[Any]) -> list[Any]:
        """A list with these at the positions of the floating-point results, and None elsewhere."""
        remaining = iter(floats)
        return [next(remaining) if is_float else None for is_float in self.are_floats]

    def gradient(self, grad: Any, node: ndl.Tensor) -> Gradients:
        # PyTorch lets `backward` modify the gradients in place.
        pairs = zip(node.outputs, as_tuple(with_zeros(grad, node)), strict=True)
        given = self.at_float_outputs(in_order_of(y, adopt(dy.clone())) for y, dy in pairs)
        grads = as_tuple(self.function.backward(self.ctx, *given))
        if len(grads) < len(self.shapes) or any(g is not None for g in grads[len(self.shapes) :]):
            name = self.function.__name__
            raise ValueError(
                f"{name}.backward gave {len(grads)} gradients for {len(self.shapes)} inputs"
            )
        partials: list[Any] = [None] * sum(self.are_floats)
        for shape, dx in zip(self.shapes, grads, strict=False):
            if shape is not None:
                if dx is not None and np.broadcast_shapes(shape, dx.shape) != dx.shape:
                    raise ValueError(f"backward: cannot broadcast {shape} to {dx.shape}")
                partials.append(None if dx is None else sum_to(dx, shape))
        return partials

    def __repr__(self) -> str:
        return self.function.__name__


def _is_float(x: Any) -> bool:
    return isinstance(x, ndl.Tensor) and x.dtype.kind == "f"


def _requires_grad(x: Any) -> bool:
    return isinstance(x, ndl.Tensor) and x.requires_grad


class Function:
    """Define the static methods `forward(ctx, *inputs)` and `backward(ctx, *gradients)`."""

    forward: Callable[..., Any]
    setup_context: Callable[..., None] | None = None

    @classmethod
    def apply(cls, *args: Any) -> Any:
        ctx = FunctionCtx(tuple(map(_requires_grad, args)))
        with ndl.no_grad():
            result = cls.forward(*args) if cls.setup_context else cls.forward(ctx, *args)
            if cls.setup_context:
                cls.setup_context(ctx, args, result)
            results = result if isinstance(result, tuple) else (result,)
            floats = [y.detach() for y in results if _is_float(y)]
        if not (any(ctx.needs_input_grad) and floats):
            return result
        array_for(f"{cls.__name__}.apply", floats[0])  # a replay could not fill a new context
        op = FunctionOp(cls, ctx, args, results)
        nodes = as_tuple(op(*floats, *filter(_requires_grad, args)))
        linked = op.at_float_outputs(
            in_order_of(y, adopt(x)) for y, x in zip(floats, nodes, strict=True)
        )
        outputs = [old if new is None else new for old, new in zip(results, linked, strict=True)]
        # A saved result needs its graph, or a second derivative would take it for a constant.
        with_graph = dict(zip(map(id, results), outputs, strict=True)) | {id(x): x for x in args}
        ctx.save_for_backward(*(with_graph.get(id(x), x) for x in ctx._saved))
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]
