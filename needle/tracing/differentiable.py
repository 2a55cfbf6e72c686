"""Makes a replay one node of the graph, for a function whose result is to be differentiated.

The forward replay also keeps the buffers that the function's own graph used. The node's rule
builds that graph again on them, and runs the backward pass through it. That pass is recorded and
replayed too, unless the gradient needs a graph of its own.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from needle.autograd import Gradients, KernelOp, Tensor, TensorOp, inplace
from needle.autograd.backward import needed, youngest_first
from needle.autograd.creation import copy_of
from needle.autograd.modes import mode
from needle.autograd.primitives import Depends
from needle.autograd.tensor import wrap
from needle.autograd.tuples import TensorTuple, TupleGetItem, as_tuple
from needle.autograd.vjp import vjp
from needle.backend import Array, Arrays, Device
from needle.backend.steps import Ref
from needle.tracing.record import SILENT, NewTensor, Owner, Recording, tensor_of
from needle.tracing.replay import BAILOUT, Replay
from needle.utils import trees

MAX_LAYOUTS = 4  # of incoming gradients, that get a replay each


class Node(NamedTuple):
    """A node that the function made. `inputs` count the external tensors, and then the nodes."""

    outputs: tuple[Ref, ...]
    is_tuple: bool
    op: TensorOp | None
    inputs: tuple[int, ...]
    needs_input_grad: Sequence[bool]
    op_state: Any
    bfloat16: bool


class View(KernelOp):
    differentiable = False

    def __init__(self, ref: Ref) -> None:
        self.ref = ref

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.storage.view(arrays[0], self.ref.shape, self.ref.strides, self.ref.offset)


def _link(x: Tensor, op: TensorOp, inputs: Sequence[Tensor], needs_grad: Sequence[bool]) -> Tensor:
    x.op, x.inputs, x.requires_grad, x.needs_input_grad = op, tuple(inputs), True, needs_grad
    return x


class Replayed(KernelOp):
    """Its inputs are the external tensors that the function's graph used, and then its buffers."""

    def __init__(self, recording: Recording, leaves: list[Any]) -> None:
        self.positions = [i for i, x in enumerate(leaves) if is_differentiable(recording, x)]
        outputs = [leaves[i] for i in self.positions]
        external, internal = _graph_of(recording, outputs)
        number = {x: i for i, x in enumerate([*external, *internal])}
        self.owners: list[Owner] = [recording.owner(x) for x in external]
        self.outputs = [number[x] for x in outputs]
        self.nodes = [_describe(recording, x, number) for x in internal]
        self.buffers = sorted({ref.buffer for node in self.nodes for ref in node.outputs})
        self.kept = [NewTensor(recording.layouts[buffer]) for buffer in self.buffers]
        # The caller may change a result in place, so the rule gets a copy of such a buffer.
        results = {recording.ref(x._array).buffer for x in leaves if isinstance(x, Tensor)}
        given = set(recording.external_buffers())
        self.copied = [i for i, buffer in enumerate(self.buffers) if buffer in results - given]
        self.is_pure = all(x.op is None or isinstance(x.op, KernelOp) for x in self.nodes)
        self.replays: dict[tuple[Any, ...], list[Replay]] = {}

        if recording.rebased or any(x.retains_grad for x in internal):
            recording.fall_back("its graph has a change in place, or a retained gradient")
        if not _can_share_a_node(outputs, external, internal):
            recording.fall_back(
                "its results come from each other or from different weights; stack them"
            )
        is_stale = any(inplace.changed_in_place(x) is not None for x in internal)
        if is_stale or any(x.op is None or x.dtype.kind != "f" for x in outputs):
            recording.fall_back(SILENT)
        if any(x.device is not recording.device for x in number):
            recording.fall_back(SILENT)

    def attach(self, result: Any, buffers: list[Tensor], arguments: Sequence[Any]) -> Any:
        """Give the result of a forward replay its graph."""
        for i in self.copied:
            buffers[i] = copy_of(buffers[i])
        external = [tensor_of(owner, arguments) for owner in self.owners]
        inputs = [x if isinstance(x, Tensor) else wrap(x, buffers[0].device) for x in external]
        needs_grad = [x.requires_grad for x in inputs] + [False] * len(buffers)
        leaves = [result] if isinstance(result, Tensor) else trees.leaves(result)
        if len(self.positions) == 1:
            node = leaves[self.positions[0]]
            node.sequence_number = inplace.next_sequence_number()  # it is made after its inputs
        else:
            node = TensorTuple([leaves[i] for i in self.positions])
        _link(node, self, inputs + buffers, needs_grad)
        return result

    def gradient(self, grad: Any, node: Tensor) -> Gradients:
        out_grads = {i: x for i, x in enumerate(as_tuple(grad)) if x is not None}
        wanted = tuple(needed(node)[: len(self.owners)])
        if inplace.stale_views:
            inplace.check_current("backward", node.inputs)
        if mode.grad or mode.every_op or not self.is_pure:
            grads = self._differentiate(node.inputs, out_grads, wanted)
        else:
            grads = self._replay(node.inputs, out_grads, wanted)
        return [*grads, *[None] * len(self.buffers)]

    def _replay(self, inputs: Sequence[Tensor], out_grads: dict[int, Tensor], wanted: Any) -> Any:
        arguments = [*inputs, *out_grads.values()]
        replays = self.replays.setdefault((wanted, tuple(out_grads)), [])
        for replay in replays:
            if (grads := replay.run(arguments)) is not BAILOUT:
                return grads
        if len(replays) == MAX_LAYOUTS:
            return self._differentiate(inputs, out_grads, wanted)
        own = [x.detach() for x in arguments]  # two arguments may be one tensor now, and not later
        recording = Recording(inputs[0].device, own)
        given = dict(zip(out_grads, own[len(inputs) :], strict=True))
        grads = recording.run(lambda: self._differentiate(own[: len(inputs)], given, wanted))
        recording.result = [recording.describe(grad) for grad in grads]
        if recording.fallback_reason is None:
            replays.append(Replay(recording))
        return grads

    def _differentiate(
        self, inputs: Sequence[Tensor], out_grads: dict[int, Tensor], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Build the function's graph again on the buffers, and run the backward pass through it."""
        external = []
        for source in inputs[: len(wanted)]:
            external.append(_link(source.detach(), Depends(), [source], [source.requires_grad]))
            external[-1].requires_grad = source.requires_grad
        buffers = dict(zip(self.buffers, inputs[len(wanted) :], strict=True))
        nodes = external.copy()
        for node in self.nodes:
            nodes.append(_rebuild(node, nodes, buffers))
        outputs = [nodes[self.outputs[i]] for i in out_grads]
        grads = vjp(outputs, list(out_grads.values()), list(compress(external, wanted)))
        return [grads.get(x) for x in external]

    def __repr__(self) -> str:
        return f"Replayed({len(self.nodes)} nodes)"


def _rebuild(node: Node, earlier: list[Tensor], buffers: dict[int, Tensor]) -> Tensor:
    inputs = [earlier[i] for i in node.inputs]
    if isinstance(node.op, TupleGetItem):
        return inputs[0].outputs[node.op.index]
    views = [View(ref)(buffers[ref.buffer]) for ref in node.outputs]
    x = TensorTuple(views) if node.is_tuple else views[0]
    x._op_state, x._bfloat16 = node.op_state, node.bfloat16
    return x if node.op is None else _link(x, node.op, inputs, node.needs_input_grad)


def is_differentiable(recording: Recording, x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and not recording.is_external(x)


def _can_share_a_node(
    outputs: list[Tensor], external: list[Tensor], internal: list[Tensor]
) -> bool:
    """Whether one node can stand for them all: each is used nowhere, and has the same sources."""
    if len(outputs) == 1:
        return True
    sources = {x: {x} for x in external}
    for x in internal:
        sources[x] = set().union(*(sources[y] for y in compress(x.inputs, x.needs_input_grad)))
    used = {y for x in internal for y in x.inputs}
    is_each_last = len(set(outputs) - used) == len(outputs)
    return is_each_last and all(sources[x] == sources[outputs[0]] for x in outputs)


def _graph_of(recording: Recording, outputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The external tensors that the outputs were computed from, and the rest, oldest first."""
    nodes = youngest_first(*outputs, since=recording.start)
    used = [x for node in nodes if not recording.is_external(node) for x in node.inputs]
    found = dict.fromkeys([*outputs, *used])
    external = [x for x in found if recording.is_external(x)]
    return external, sorted(found.keys() - set(external), key=lambda x: x.sequence_number)


def _describe(recording: Recording, x: Tensor, number: dict[Tensor, int]) -> Node:
    outputs = tuple(recording.ref(y._array) for y in x.outputs)
    if not x.requires_grad:  # a constant, whatever it was computed from
        return Node(outputs, False, None, (), (), None, False)
    inputs = tuple(number[y] for y in x.inputs)
    is_tuple = isinstance(x, TensorTuple)
    return Node(outputs, is_tuple, x.op, inputs, x.needs_input_grad, x._op_state, x._bfloat16)
