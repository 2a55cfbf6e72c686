"""Draws a graph, as Graphviz DOT."""

import shutil
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from needle.autograd import Tensor, grad_state
from needle.autograd.course import original
from needle.autograd.modes import Using
from needle.autograd.primitives import ErrorNode, Freed
from needle.autograd.tuples import producer
from needle.debug.anomalies import check_result
from needle.nn import Module, Parameter
from needle.ops.binary import WithScalar

# A picture shows the numbers of tensors up to this size, if it has no more nodes than this.
MOST_VALUES, MOST_NODES_WITH_VALUES = 8, 40


class Dot(str):
    """DOT source. A notebook shows it as a picture, if Graphviz's `dot` is installed."""

    def _repr_svg_(self) -> str | None:
        import subprocess

        if not shutil.which("dot"):
            return None
        return subprocess.check_output(["dot", "-Tsvg"], input=self, encoding="utf-8")


def _quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in printable) + '"'


def _labels(scope: Mapping[str, Any]) -> dict[int, str]:
    labels = {
        id(x): str(name) for name, x in scope.items() if isinstance(x, Tensor) and name != "_"
    }
    models = [x.named_parameters() for x in scope.values() if isinstance(x, Module)]
    for parameters in sorted(models, key=len):  # the largest model has the last word
        labels |= {id(x): name for name, x in parameters}
    return labels


def _inputs(node: Tensor) -> list[Tensor]:
    """A gradient's graph holds proxies of its leaves, which are drawn as the leaves themselves."""
    return [original(x) for x in producer(node).inputs]


def _nearest(root: Tensor, limit: int) -> dict[Tensor, int]:
    """Number the nodes behind `root`, nearest first."""
    numbers, queue = {root: 0}, deque([root])
    while queue:
        for x in _inputs(queue.popleft()):
            if x not in numbers and len(numbers) < limit:
                numbers[x] = len(numbers)
                queue.append(x)
    return numbers


def _numbers(x: Tensor) -> str:
    values = Tensor.numpy(x)
    text = np.array2string(values, separator=", ", formatter={"float_kind": "{:z.4g}".format})
    return " ".join(text.split())


def _box(node: Tensor, name: str | None, with_values: bool) -> str:
    op = producer(node).op
    if op is None:
        lines = [name or type(node).__name__]
    elif isinstance(op, ErrorNode):
        why = "backward() has freed it" if isinstance(op, Freed) else "it was not kept"
        lines = [name or type(node).__name__, f"its graph is gone: {why}"]
    else:
        lines = [f"{name} = {type(op).__name__}" if name else type(op).__name__]
        if isinstance(op, WithScalar):
            lines[0] += f"({op.scalar:g})"
    if node.ndim or not with_values:
        lines.append(str(node.shape))
    if with_values and node.numel() <= MOST_VALUES:
        lines.append(f"value {_numbers(node)}")
        if (grad := grad_state.read(node).grad) is not None:
            lines.append(f"grad {_numbers(grad)}")
    is_weight = isinstance(node, Parameter) or node.requires_grad
    color = "white" if node.op else "lightblue" if is_weight else "gray92"
    return f"[label={_quoted(*lines)}, fillcolor={color}]"


@Using(listeners=())
def _source(root: Tensor, labels: Mapping[int, str], limit: int) -> Dot:
    numbers, cut = _nearest(root, limit), False
    with_values = len(numbers) <= MOST_NODES_WITH_VALUES
    lines = ['node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11]']
    for node, number in numbers.items():
        lines.append(f"n{number} {_box(node, labels.get(id(node)), with_values)}")
        lines += [f"n{numbers[x]} -> n{number}" for x in _inputs(node) if x in numbers]
        if any(x not in numbers for x in _inputs(node)):
            lines.append(f"more -> n{number} [style=dashed]")
            cut = True
    if cut:
        lines.append(f'more [label="graph cut short at {limit} nodes", fillcolor=lightyellow]')
    return Dot("digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n")


def draw(tensor: Tensor, names: Module | Mapping[str, Any] | None = None, limit: int = 200) -> Dot:
    """Draw the computational graph of `tensor`, with its ops, shapes and names, as Graphviz DOT.

    At most `limit` nodes are drawn. In a small graph, small tensors show their values, and their
    `.grad` if they have one. `names` is a module or a dict, and defaults to the caller's variables.
    """
    check_result("draw", tensor)
    if not isinstance(names, Module | Mapping | None):
        raise TypeError(f"draw: names come from a module or a dict, not {type(names).__name__}")
    if names is None:
        caller = sys._getframe(1)
        names = {**caller.f_globals, **caller.f_locals}
    return _source(tensor, _labels({"": names} if isinstance(names, Module) else names), limit)
