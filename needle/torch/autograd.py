"""Gradient modes, `grad`, and ops of your own in the form of a Function."""

from collections.abc import Callable, Sequence
from typing import Any

import needle as ndl
from needle.autograd import Gradients, KernelOp, writes
from needle.autograd.modes import Using, mode
from needle.backend import Array, Arrays, Device
from needle.ops.shapes import sum_to
from needle.torch.absent import explaining_absence
from needle.torch.layouts import in_order_of
from needle.torch.tensors import Tensor, adopt

__all__ = ["Function", "Variable", "enable_grad", "grad", "no_grad", "set_grad_enabled"]
__getattr__ = explaining_absence(__name__)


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
    *args: Any,
    **options: Any,
) -> tuple[Any, ...]:
    retain_graph = bool(create_graph if retain_graph is None else retain_graph)
    given: tuple[Any, ...] = outputs, inputs, grad_outputs, retain_graph, create_graph, *args
    return tuple(map(adopt, ndl.autograd.grad(*given, **options)))


class _AnyTensor(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor)


class Variable(metaclass=_AnyTensor):
    """The old name for a leaf that shares a tensor's memory."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        return data.detach().requires_grad_(requires_grad)


class Context:
    """What a Function's `forward` leaves for its `backward`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.save_for_backward()

    def save_for_backward(self, *tensors: Any) -> None:
        self._saved, self._saved_at = tensors, writes.next_sequence_number()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        time = self._saved_at
        if any(
            x is not None and (x.sequence_number > time or writes.written_since(x, time))
            for x in self._saved
        ):
            raise RuntimeError("backward: a tensor that was saved for it has been changed in place")
        return self._saved


class Applied(KernelOp):
    """The node of one call of a Function. Its first input holds all the results, end to end."""

    reads_values = False  # the Context checks those that it saved

    def __init__(self, function: Any, ctx: Context, args: Sequence[Any], results: Sequence[Any]):
        self.function, self.ctx, self.args, self.results = function, ctx, args, results

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return arrays[0]

    def unpack(self, joined: ndl.Tensor) -> list[Any]:
        """Cut `joined` into the shapes of the results. One that holds no floats gets None."""
        parts = iter(joined.split([y.numel() for y in self.results if _has_slope(y)]))
        return [
            in_order_of(y, adopt(next(parts).reshape(y.shape).to(y.dtype)))
            if _has_slope(y)
            else None
            for y in self.results
        ]

    def gradient(self, grad: ndl.Tensor, node: ndl.Tensor) -> Gradients:
        # PyTorch lets a rule change the gradients that it is given.
        grads = _as_tuple(self.function.backward(self.ctx, *self.unpack(grad.clone())))
        if len(grads) < len(self.args) or any(g is not None for g in grads[len(self.args) :]):
            name = self.function.__name__
            raise ValueError(
                f"{name}.backward gave {len(grads)} gradients for {len(self.args)} inputs"
            )
        pairs = [(x, g) for x, g in zip(self.args, grads, strict=False) if _is_tracked(x)]
        for x, g in pairs:
            if g is not None:
                x.broadcast_to(g.shape)  # raises if the shapes do not fit
        return [None, *(None if g is None else sum_to(g, x.shape) for x, g in pairs)]

    def __repr__(self) -> str:
        return self.function.__name__


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _has_slope(x: Any) -> bool:
    return isinstance(x, ndl.Tensor) and x.dtype.kind == "f"


def _is_tracked(x: Any) -> bool:
    return isinstance(x, ndl.Tensor) and x.requires_grad


class Function:
    """Define the static methods `forward(ctx, *inputs)` and `backward(ctx, *gradients)`."""

    forward: Callable[..., Any]
    setup_context: Callable[..., None] | None = None

    @classmethod
    def apply(cls, *args: Any) -> Any:
        ctx = Context(tuple(map(_is_tracked, args)))
        with ndl.no_grad():
            result = cls.forward(*args) if cls.setup_context else cls.forward(ctx, *args)
            if cls.setup_context:
                cls.setup_context(ctx, args, result)
            results = _as_tuple(result)
            floats = [ndl.flatten(y) for y in results if _has_slope(y)]
        if not (any(ctx.needs_input_grad) and floats):
            return result
        joined, op = ndl.cat(floats), Applied(cls, ctx, args, results)
        joined._read(f"{cls.__name__}.apply")  # a replay could not fill a new context
        linked = op.unpack(op(joined, *filter(_is_tracked, args)))
        outputs = [old if new is None else new for old, new in zip(results, linked, strict=True)]
        # A saved result needs its graph, or a second derivative would take it for a constant.
        with_graph = dict(zip(map(id, results), outputs, strict=True)) | {id(x): x for x in args}
        ctx.save_for_backward(*(with_graph.get(id(x), x) for x in ctx._saved))
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]
