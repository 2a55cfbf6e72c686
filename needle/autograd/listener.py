"""The one hook through which the tools above the core observe what it does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from needle.backend import Arrays, Device
from needle.backend.protocol import Kernel

if TYPE_CHECKING:
    from needle.autograd.grad_state import GradState
    from needle.autograd.op import TensorOp
    from needle.autograd.tensor import Tensor

Rule: TypeAlias = Callable[[Any, "Tensor"], Any]
Field: TypeAlias = Literal["_array", "op"]


class Listener:
    """Observes one thread, while it is in `mode.listeners`. Override the hooks that you need."""

    def __init__(self) -> None:
        self.taps: dict[Device, Device] = {}

    def tap(self, device: Device) -> Device:
        """The device for an op to compute on, whose kernels this listener has wrapped."""
        if device not in self.taps:
            self.taps[device] = device.tapped(partial(self.wrap_kernel, device))
        return self.taps[device]

    def wrap_kernel(self, device: Device, name: str, kernel: Kernel) -> Kernel:
        """Return what to call in a kernel's place."""
        return kernel

    def substitute(self, arrays: Arrays) -> Arrays:
        """Return the arrays for an op to compute on: these, or views of the same values."""
        return arrays

    def wrap_pass(self, nodes: Sequence[Tensor], run: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in the place of `run`, which backpropagates through these nodes."""
        return run

    def wrap_rule(self, rule: Rule) -> Rule:
        """Return what to call in the place of rule(grad, node)."""
        return rule

    def computed(self, op: TensorOp, inputs: Sequence[Tensor], result: Any) -> None:
        """An op has run. Its result is a tensor, or a tuple of them."""

    def backward_began(self) -> None:
        """`backward()` was called."""

    def searching(self, nodes: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """A backward pass is about to look among `nodes` for the ways to these `inputs`."""

    def touching(self, tensor: Tensor, field: Field) -> None:
        """A tensor's array or op is about to be replaced."""

    def repeating_write(self, owners: Arrays) -> None:
        """A write to the memory of one of these is about to be copied to the other's."""

    def reading_grad(self, tensor: Tensor, state: GradState, pending_only: bool) -> None:
        """A tensor's gradient is being read. With `pending_only`, a consumed one counts as none."""

    def wrote_grad(self, tensor: Tensor, state: GradState) -> None:
        """A tensor's gradient has been stored, consumed or dropped."""

    def leaving_ops(self, what: str) -> None:
        """Python is about to do what no op does, such as to read a value by `item()`."""

    def timed(self, timings: Iterable[tuple[str, float]]) -> None:
        """Kernels have run without their ops. These are their names and seconds."""


def tapped(device: Device, arrays: Arrays, listeners: Sequence[Listener]) -> tuple[Device, Any]:
    for listener in listeners:
        device, arrays = listener.tap(device), listener.substitute(arrays)
    return device, arrays
