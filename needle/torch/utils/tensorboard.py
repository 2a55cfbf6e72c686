"""`SummaryWriter`, on tensorboardX."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import needle as ndl
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from needle.autograd.tuples import as_tuple
from needle.torch.absent import explain_missing_names, namespace
from needle.utils import trees
from needle.utils.installation import require

__all__ = ["SummaryWriter"]
explain_missing_names(__name__)


class _Graph(Listener):
    """The ops that a model runs, each in the scope of the module that ran it."""

    def __init__(self, model: Any, inputs: Any) -> None:
        super().__init__()
        self.proto = require("tensorboardX.proto.graph_pb2", "tensorboard").GraphDef()
        self.proto.versions.producer = 22
        self.names: dict[ndl.Tensor, str] = {}
        self.scopes: list[str] = []
        for x in trees.leaves(inputs):
            self.add("input", "Input", [], x)
        for path, module in model.named_modules():
            scope = "/".join(filter(None, [type(model).__name__, *path.split(".")]))
            module.register_forward_pre_hook(lambda *_, scope=scope: self.scopes.append(scope))
            module.register_forward_hook(lambda *_: self.scopes.__delitem__(-1))

    def add(self, scope: str, op: str, inputs: Sequence[ndl.Tensor], result: Any) -> None:
        name = f"{scope}/{op}_{len(self.proto.node)}"
        sources = [self.names[x] for x in inputs if x in self.names]
        node = self.proto.node.add(name=name, op=op, input=sources)
        for x in as_tuple(result):
            if isinstance(x, ndl.Tensor):
                self.names[x], shape = name, node.attr["_output_shapes"].list.shape.add()
                for size in x.shape:
                    shape.dim.add(size=size)

    def computed(self, op: ndl.TensorOp, inputs: Sequence[ndl.Tensor], result: Any) -> None:
        if any(x in self.names for x in inputs):
            self.add(self.scopes[-1], type(op).__name__, inputs, result)


@ndl.no_grad()
def _add_graph(
    writer: Any,
    model: Any,
    input_to_model: Any = None,
    verbose: bool = False,
    use_strict_trace: bool = True,
) -> None:
    inputs = input_to_model if isinstance(input_to_model, tuple | list) else [input_to_model]
    graph = _Graph(model := copy.deepcopy(model).eval(), inputs)
    listening(graph).call(model, *inputs)
    event = require("tensorboardX.proto.event_pb2", "tensorboard").Event
    writer._get_file_writer().add_event(event(graph_def=graph.proto.SerializeToString()))


def SummaryWriter(log_dir: Any = None, *args: Any, **options: Any) -> Any:
    """tensorboardX's writer, from which PyTorch's descends. `add_graph` shows needle's ops."""
    writer = require("tensorboardX", "tensorboard").SummaryWriter(log_dir, *args, **options)
    writer.add_graph = partial(_add_graph, writer)
    return writer


writer = namespace("utils.tensorboard.writer", SummaryWriter=SummaryWriter)
__path__: list[str] = []  # makes this a package, so that it can be imported
