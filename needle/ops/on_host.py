"""For the ops that no kernel serves."""

from collections.abc import Callable
from functools import partial
from typing import Any

from needle.autograd import KernelOp
from needle.backend import Array, Arrays, Device, HostArray


class OnHost(KernelOp):
    """function(*settings, *inputs), on numpy arrays. The result is outside the graph."""

    differentiable = False

    def __init__(self, function: Callable[..., HostArray], *settings: Any) -> None:
        self.function, self.settings = function, settings

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        return device.call(partial(self.function, *self.settings), *arrays)
