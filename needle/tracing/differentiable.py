"""Makes a replay one node of the graph, for a function whose result is to be differentiated.

The forward replay also keeps the buffers that the function's own graph lay in. The node's rule
builds that graph again on them, and runs the backward pass through it. That is recorded in its
turn, and replayed, unless the gradient needs a graph of its own.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from needle.autograd import Gradients, KernelOp, Tensor, TensorOp, versions, writes
from needle.autograd.backward import backpropagate, needed
from needle.autograd.leaves import copy_of
from needle.autograd.modes import Using, mode
from needle.autograd.partials import root_above
from needle.autograd.primitives import Depends
from needle.autograd.tensor import wrap
from needle.backend import Array, Arrays, Device
from needle.backend.steps import Ref
from needle.tracing.outcomes import Made, Owner, tensor_of
from needle.tracing.recording import QUIETLY, Recording
from needle.tracing.replay import DECLINED, Replay
from needle.utils import trees

MAX_LAYOUTS = 4  # of incoming gradients, that get a replay each


class Node(NamedTuple):
    """A tensor that the function made. `inputs` count the outside tensors, and then the nodes."""

    ref: Ref
    op: TensorOp | None
    inputs: tuple[int, ...]
    needs_input_grad: Sequence[bool]
    saved: Any


class View(KernelOp):
    differentiable = False

    def __init__(self, ref: Ref) -> None:
        self.ref = ref

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.storage.view(arrays[0], self.ref.shape, self.ref.strides, self.ref.offset)


class Bundle(dict[int, Tensor]):
    """The gradients of a node with several outputs, by their numbers."""

    def __add__(self, other: "Bundle") -> "Bundle":
        self.update(other)  # each output has a node of its own, so it comes only once
        return self

    def materialize(self) -> "Bundle":
        return self


class Output(KernelOp):
    def __init__(self, number: int) -> None:
        self.number = number

    def gradient_parts(self, grad: Tensor, node: Tensor) -> Any:
        return (Bundle({self.number: grad}),)


def _link(x: Tensor, op: TensorOp, inputs: Sequence[Tensor], tracked: Sequence[bool]) -> Tensor:
    x.op, x.inputs, x.needs_input_grad = op, tuple(inputs), tracked
    x.sequence_number, x.requires_grad = writes.next_sequence_number(), True
    return x


class Replayed(KernelOp):
    """Its inputs are the outside tensors that the function's graph used, and then its buffers."""

    def __init__(self, recording: Recording, leaves: list[Any]) -> None:
        self.positions = [i for i, x in enumerate(leaves) if is_differentiable(recording, x)]
        outputs = [leaves[i] for i in self.positions]
        outside, inside = _graph_of(recording, outputs)
        number = {x: i for i, x in enumerate([*outside, *inside])}
        self.owners: list[Owner] = [recording.owner(x) for x in outside]
        self.outputs = [number[x] for x in outputs]
        self.nodes = [_describe(recording, x, number) for x in inside]
        refs = [ref for x in self.nodes for ref in (x.ref, x.saved) if isinstance(ref, Ref)]
        self.buffers = sorted({ref.buffer for ref in refs})
        self.kept = [Made(recording.layouts[buffer]) for buffer in self.buffers]
        # The caller may change a result in place, so the rule gets a copy of such a buffer.
        results = {recording.ref(x._array).buffer for x in leaves if isinstance(x, Tensor)}
        given = set(recording.given_buffers())
        self.copied = [i for i, buffer in enumerate(self.buffers) if buffer in results - given]
        self.is_pure = all(x.op is None or isinstance(x.op, KernelOp) for x in self.nodes)
        self.replays: dict[tuple[Any, ...], list[Replay]] = {}

        if recording.followed_writes or any(x.retains_grad for x in inside):
            recording.refuse("its graph has a change in place, or a retained gradient")
        if not _are_alike(outputs, outside, inside):
            recording.refuse(
                "its results come from each other or from different weights; stack them"
            )
        is_stale = any(writes.changed_in_place(x) is not None for x in inside)
        if is_stale or any(x.op is None for x in outputs):
            recording.refuse(QUIETLY)
        if any(x.device is not recording.device for x in number):
            recording.refuse(QUIETLY)

    def attach(self, result: Any, buffers: list[Tensor], arguments: Sequence[Any]) -> Any:
        """Give the result of a forward replay its graph."""
        for i in self.copied:
            buffers[i] = copy_of(buffers[i])
        outside = [tensor_of(owner, arguments) for owner in self.owners]
        inputs = [x if isinstance(x, Tensor) else wrap(x, buffers[0].device) for x in outside]
        tracked = [x.requires_grad for x in inputs] + [False] * len(buffers)
        if isinstance(result, Tensor):
            return _link(result, self, inputs + buffers, tracked)
        leaves = trees.leaves(result)
        node = _link(wrap(buffers[0]._array, buffers[0].device), self, inputs + buffers, tracked)
        for number, position in enumerate(self.positions):
            _link(leaves[position], Output(number), [node], [True])
        return result

    def gradient(self, grad: Any, node: Tensor) -> Gradients:
        seeds = grad if isinstance(grad, Bundle) else {0: grad}
        wanted = tuple(needed(node)[: len(self.owners)])
        if writes.followed:
            writes.check_current("backward", node.inputs)
        if mode.grad or mode.every_op or not self.is_pure:
            grads = self._pull_back(node.inputs, seeds, wanted)
        else:
            grads = self._replay(node.inputs, seeds, wanted)
        return [*grads, *[None] * len(self.buffers)]

    def _replay(self, inputs: Sequence[Tensor], seeds: dict[int, Tensor], wanted: Any) -> Any:
        arguments = [*inputs, *seeds.values()]
        replays = self.replays.setdefault((wanted, tuple(seeds)), [])
        for replay in replays:
            if (grads := replay.run(arguments)) is not DECLINED:
                return grads
        if len(replays) == MAX_LAYOUTS:
            return self._pull_back(inputs, seeds, wanted)
        own = [x.detach() for x in arguments]  # two arguments may be one tensor now, and not later
        recording = Recording(inputs[0].device, own)
        given = dict(zip(seeds, own[len(inputs) :], strict=True))
        grads = recording.run(lambda: self._pull_back(own[: len(inputs)], given, wanted))
        recording.result = [recording.describe(grad) for grad in grads]
        if recording.refusal is None:
            replays.append(Replay(recording))
        return grads

    def _pull_back(
        self, inputs: Sequence[Tensor], seeds: dict[int, Tensor], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        outside = [
            _link(x.detach(), Depends(), [x], [x.requires_grad]) for x in inputs[: len(wanted)]
        ]
        for x, source in zip(outside, inputs, strict=False):
            x.requires_grad = source.requires_grad
        buffers = dict(zip(self.buffers, inputs[len(wanted) :], strict=True))
        tensors = outside.copy()
        on_the_way = {x for x, want in zip(outside, wanted, strict=True) if want}
        for ref, op, numbers, tracked, saved in self.nodes:
            x = View(ref)(buffers[ref.buffer])
            if op is not None:
                _link(x, op, [tensors[i] for i in numbers], tracked)
                x.saved = View(saved)(buffers[saved.buffer])._array if type(saved) is Ref else saved
                if not on_the_way.isdisjoint(x.inputs):
                    on_the_way.add(x)
            tensors.append(x)
        outputs = [tensors[self.outputs[number]] for number in seeds]
        root = root_above(outputs, [*seeds.values()])
        with Using(wanted=on_the_way):
            grads = dict.fromkeys(outside)
            for x, grad in backpropagate([root, *reversed(tensors)], root):
                if x in grads:
                    grads[x] = grad
        return list(grads.values())

    def __repr__(self) -> str:
        return f"Replayed({len(self.nodes)} nodes)"


def is_differentiable(recording: Recording, x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and not recording.is_from_outside(x)


def _are_alike(outputs: list[Tensor], outside: list[Tensor], inside: list[Tensor]) -> bool:
    """Whether one node can stand for them all: each is used nowhere, and has the same sources."""
    if len(outputs) == 1:
        return True
    sources = {x: {x} for x in outside}
    for x in inside:
        sources[x] = set().union(*(sources[y] for y in compress(x.inputs, x.needs_input_grad)))
    used = {y for x in inside for y in x.inputs}
    is_each_last = len(set(outputs) - used) == len(outputs)
    return is_each_last and all(sources[x] == sources[outputs[0]] for x in outputs)


def _graph_of(recording: Recording, outputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors from outside that the outputs were computed from, and the rest, oldest first."""
    found, unvisited = dict.fromkeys(outputs), outputs.copy()
    while unvisited:
        node = unvisited.pop()
        if not recording.is_from_outside(node):
            versions.rewind(node)
            new = [x for x in dict.fromkeys(node.inputs) if x not in found]
            found.update(dict.fromkeys(new))
            unvisited += new
    outside = [x for x in found if recording.is_from_outside(x)]
    return outside, sorted(found.keys() - set(outside), key=lambda x: x.sequence_number)


def _describe(recording: Recording, x: Tensor, number: dict[Tensor, int]) -> Node:
    saved = x.saved
    if isinstance(x.op, KernelOp) and saved is not None:
        saved = recording.ref(saved)
    inputs = tuple(number[y] for y in x.inputs)
    return Node(recording.ref(x._array), x.op, inputs, x.needs_input_grad, saved if x.op else None)
