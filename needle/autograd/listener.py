"""The one hook through which the tools above the core hear what it does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from needle.backend import Device
from needle.backend.protocol import Kernel

if TYPE_CHECKING:
    from needle.autograd.op import TensorOp
    from needle.autograd.tensor import Tensor

Rule: TypeAlias = Callable[["Tensor", "Tensor"], Sequence[Any]]
Field: TypeAlias = Literal["_array", "_grad"]


class Listener:
    """Hears one thread, while it is in `mode.listeners`. Override what you want to hear."""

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

    def wrap_rule(self, rule: Rule) -> Rule:
        """Return what to call in the place of rule(grad, node)."""
        return rule

    def computed(self, op: TensorOp, inputs: Sequence[Tensor], node: Tensor) -> None:
        """An op has run."""

    def op_changed(self, op: TensorOp) -> None:
        """A user's op has stored something on itself."""

    def backward_began(self) -> None:
        """`backward()` was called."""

    def touching(self, tensor: Tensor, field: Field) -> None:
        """A tensor's array is about to be replaced, or its gradient to be read or written."""

    def reading_setting(self, owner: object, name: str) -> None:
        """Python is about to read an attribute that kernels otherwise get as a tensor."""

    def leaving_ops(self, what: str) -> None:
        """Python is about to do what no op does, such as to read a value by `item()`."""

    def timed(self, timings: Iterable[tuple[str, float]]) -> None:
        """Kernels have run without their ops. These are their names and seconds."""


def tapped(device: Device, listeners: Sequence[Listener]) -> Device:
    for listener in listeners:
        device = listener.tap(device)
    return device


def announce(
    listeners: Sequence[Listener], op: TensorOp, inputs: Sequence[Tensor], node: Tensor
) -> None:
    for listener in listeners:
        listener.computed(op, inputs, node)
