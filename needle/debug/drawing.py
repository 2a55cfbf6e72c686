"""Draws a graph, as Graphviz DOT."""

import shutil
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

from needle.autograd import Tensor
from needle.nn import Module, Parameter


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


def draw(tensor: Tensor, names: Module | Mapping[str, Any] | None = None, limit: int = 200) -> Dot:
    """Return the graph behind `tensor`, with ops, shapes and names, cut short at `limit` nodes.

    Names come from a module or a dict, and by default from the caller's variables.
    """
    if names is None:
        names = {**sys._getframe(1).f_globals, **sys._getframe(1).f_locals}
    labels = _labels({"": names} if isinstance(names, Module) else names)
    lines = ['node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11]']
    numbers, queue, cut = {id(tensor): 0}, deque([tensor]), False
    while queue:
        node = queue.popleft()
        number = numbers[id(node)]
        title = [labels[id(node)]] if id(node) in labels else []
        title += [type(node.op).__name__] if node.op else [] if title else [type(node).__name__]
        is_weight = isinstance(node, Parameter) or node.requires_grad
        colour = "white" if node.op else "lightblue" if is_weight else "gray92"
        lines.append(
            f"n{number} [label={_quoted(' = '.join(title), str(node.shape))}, fillcolor={colour}]"
        )
        for x in node.inputs:
            if id(x) not in numbers and len(numbers) < limit:
                numbers[id(x)] = len(numbers)
                queue.append(x)
            if id(x) in numbers:
                lines.append(f"n{numbers[id(x)]} -> n{number}")
        if any(id(x) not in numbers for x in node.inputs):
            lines.append(f"more -> n{number} [style=dashed]")
            cut = True
    if cut:
        lines.append(f'more [label="graph cut short at {limit} nodes", fillcolor=lightyellow]')
    return Dot("digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n")
