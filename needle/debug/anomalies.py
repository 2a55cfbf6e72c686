"""Finds where a NaN or an infinity came from."""

import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from needle.autograd import Tensor, TensorOp
from needle.autograd.inplace import changed_in_place
from needle.autograd.listener import Listener, Rule
from needle.autograd.modes import Using, listening, mode
from needle.autograd.primitives import ErrorNode, Freed
from needle.autograd.tuples import as_tuple, producer
from needle.backend import HostArray

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ADVICE = "Run the step again under `with ndl.detect_anomaly():`, which raises at the op."


@Using(listeners=())
def _values(x: Tensor) -> HostArray:
    """Looking for a fault is not part of the program, so no listener is told of it."""
    return Tensor.numpy(x)


def _is_finite(x: Tensor) -> bool:
    return bool(np.isfinite(_values(x)).all())


def _has_nan(x: Tensor) -> bool:
    return bool(np.isnan(_values(x)).any())


def _creates_fault(inputs: Sequence[Tensor], result: Tensor) -> bool:
    """An infinity may be meant, as in a mask, so turning one into NaN counts too."""
    if _has_nan(result):
        return not any(map(_has_nan, inputs))
    return not _is_finite(result) and all(map(_is_finite, inputs))


def _first_fault(x: Tensor) -> tuple[int, ...]:
    bad = np.isnan(_values(x)) if _has_nan(x) else np.isinf(_values(x))
    return tuple(map(int, np.unravel_index(bad.argmax(), x.shape)))


def _describe(
    name: str, inputs: Sequence[Tensor], result: Tensor, labels: Sequence[str] = ()
) -> str:
    at, values = _first_fault(result), []
    aligned = "MatMul" not in name
    for label, x in zip(labels or [f"input {i}" for i in range(len(inputs))], inputs, strict=True):
        sizes = zip(x.shape[::-1], result.shape[::-1], strict=False)
        if aligned and x.ndim <= result.ndim and all(n in (1, m) for n, m in sizes):
            found = f"is {np.broadcast_to(_values(x), result.shape)[at]:.6g} there"
        else:
            found = (
                f"spans {_values(x).min():.6g} to {_values(x).max():.6g}"
                if x.numel()
                else "is empty"
            )
        values.append(f"{label}, of shape {x.shape}, {found}")
    return (
        f"{name} gave {'NaN' if _has_nan(result) else _values(result)[at]} at {list(at)} of its "
        f"result of shape {result.shape}: {'; '.join(values)}."
    )


def _op_name(op: TensorOp | None) -> str:
    return type(op).__name__ + (f"({op.scalar})" if op and hasattr(op, "scalar") else "")


def explain(tensor: Tensor) -> str:
    """Search the graph of `tensor` for the op that caused its NaN or inf, and describe it.

    >>> print(explain(Tensor([1.0, -2.0]).log().sum()))
    Log gave NaN at [1] of its result of shape (2,): input 0, of shape (2,), is -2 there.
    """
    check_result("explain", tensor)
    if _is_finite(tensor):
        return f"This tensor is finite. Is a gradient not? {_ADVICE}"
    trail, stack = {id(tensor): tensor}, [tensor]
    while stack:
        node = producer(stack.pop())
        if isinstance(node.op, Freed):
            return (
                "This tensor is not finite, but its graph is gone: backward() has freed it. Call "
                f"explain before backward(), or pass retain_graph=True. {_ADVICE}"
            )
        if (node is tensor and node.op is None) or isinstance(node.op, ErrorNode):
            return (
                "This tensor is not finite, but its graph is gone: it is a leaf, or comes from "
                f"no_grad, detach or a jitted step. {_ADVICE}"
            )
        if node.op and changed_in_place(node) is not None:
            return _changed(node)
        for x in node.inputs:
            if id(x) not in trail and not _is_finite(x):
                trail[id(x)] = x
                stack.append(x)
    ordered = sorted(trail.values(), key=lambda node: node.sequence_number)
    for x in ordered:
        if (node := producer(x)).op and _creates_fault(node.inputs, x):
            return _describe(_op_name(node.op), node.inputs, x)
    source = next((x for x in ordered if _has_nan(x)), ordered[0])
    user = next(node for node in map(producer, ordered) if any(x is source for x in node.inputs))
    at = _first_fault(source)
    return (
        f"No op in the graph made it. An input of {_op_name(user.op)}, the {type(source).__name__} "
        f"of shape {source.shape}, already held {_values(source)[at]} at {list(at)}. If that was "
        f"computed: {_ADVICE}"
    )


def _changed(node: Tensor) -> str:
    return (
        f"This tensor is not finite, but values that {_op_name(node.op)} used have since been "
        f"changed in place, as weights are by step(). {_ADVICE}"
    )


def _user_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _fail(description: str, line: tuple[str, int] | None) -> None:
    if line is None:
        raise FloatingPointError(f"{description} The op ran before detect_anomaly began.")
    source = linecache.getline(*line).strip()
    raise FloatingPointError(f"{description}\nThe op ran at {line[0]}, line {line[1]}: {source}")


class Detector(Listener):
    def computed(self, op: TensorOp, inputs: Sequence[Tensor], result: Any) -> None:
        for output in as_tuple(result):
            vars(producer(output))["_line"] = line = _user_line()
            if inputs and _creates_fault(inputs, output):  # with no inputs, it was passed in
                _fail(_describe(_op_name(op), inputs, output), line)

    def wrap_rule(self, rule: Rule) -> Rule:
        return partial(self._check_rule, rule)

    def _check_rule(self, rule: Rule, grad: Any, node: Tensor) -> Any:
        # A rule may pass through an infinity on its way, so only its results are checked.
        others = tuple(x for x in mode.listeners if not isinstance(x, Detector))
        partials = Using(listeners=others).call(rule, grad, node)
        grads = [x for x in as_tuple(grad) if x is not None]
        for i, result in enumerate(as_tuple(partials)):
            if (
                isinstance(result, Tensor)
                and not _is_finite(result)
                and all(map(_is_finite, grads))
            ):
                name = f"In the backward pass, {_op_name(node.op)}'s gradient for input {i}"
                labels = ["the incoming gradient"] * len(grads)
                labels += [f"input {j}" for j in range(len(node.inputs))]
                description = _describe(name, [*grads, *node.inputs], result, labels)
                _fail(description, vars(node).get("_line"))
        return partials


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """In a `with` block, raise FloatingPointError at the first op that produces a NaN or inf.

    It checks forward and backward passes, and the error gives the source line that ran the op.
    `jit` is off inside the block.
    """
    with listening(Detector(), every_op=True):
        yield


def check_result(tool: str, given: object) -> None:
    if isinstance(given, Tensor):
        return
    if callable(given):
        fix = f"A graph is made by running the model or function: write {tool}(model(x))"
    else:
        fix = "Pass one result, such as the loss, before any .item() or .numpy()"
    raise TypeError(f"{tool} takes a tensor, not {type(given).__name__}. {fix}")
