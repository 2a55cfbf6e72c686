"""How values pass between tensors and numpy or Python, with no gradient lost unseen.

`numpy()`, `item()` and `detach()` say that the graph is to stay behind. An implicit conversion, as
in `np.asarray(x)` or `math.sin(x)`, does not, and is checked here.
"""

import dis
import sys
import warnings
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd.modes import mode
from needle.autograd.tensor import Tensor
from needle.backend import Array, HostArray
from needle.utils import trees

_PERCENT = next(bytes([x.opcode, x.arg or 0]) for x in dis.Bytecode("a % b") if x.argrepr == "%")


def has_gradient_to_lose(x: Tensor) -> bool:
    return x.requires_grad and mode.grad and x.dtype.kind != "b"


def check_array(x: Tensor, dtype: DTypeLike | None = None) -> None:
    """`x` is about to become another library's array, of this dtype if one was asked for."""
    if not has_gradient_to_lose(x):
        return
    message = (
        "making a plain array of this value would drop its gradient. To keep it, leave out "
        "np.asarray, join a list with np.stack or ndl.stack, write `A @ x` for `A.dot(x)`, and "
        "make an array to assign to with np.zeros_like(x) or np.zeros(n, like=x). For the values "
        "alone, pass x.detach() or x.numpy()"
    )
    # The course's Tensor(...) tracks even labels and indices, which seldom need a gradient.
    if x.dtype.kind != "f" and (dtype is None or np.dtype(dtype).kind != "f"):
        _warn(message)
    else:
        raise RuntimeError(message)


def check_float(x: Tensor) -> None:
    """`x` is about to become a Python float, for `math.sin(x)` perhaps, or only for a log."""
    if not has_gradient_to_lose(x) or _is_formatting(sys._getframe(1).f_back):
        return
    message = (
        "making a Python float of this tensor, as float(x), math.sin(x) and array[i] = x do, "
        "would drop its gradient. To keep it, use numpy's functions or needle's, and make the "
        "array with np.zeros_like(x) or np.zeros(n, like=x). For the value alone, use x.item() "
        "or x.detach()"
    )
    if mode.variables is not None:
        raise RuntimeError(message)
    _warn(message)


def _warn(message: str) -> None:
    """Warn at the nearest line outside needle."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("needle."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _is_formatting(caller: FrameType | None) -> bool:
    """`"%f" % x` asks for a float just as `math` does. Only the caller's instruction differs."""
    return caller is not None and caller.f_code.co_code.startswith(_PERCENT, caller.f_lasti)


def array_for(call: str, x: Tensor) -> Array:
    """The one way out for values. `call` says who asks, should a listener object."""
    for listener in mode.listeners:
        listener.leaving_ops(call)
    return x._array


def values_for(call: str, x: Tensor) -> HostArray:
    """The values of `x`, in a numpy array that is only to be read."""
    return x.device.storage.download(array_for(call, x))


def value_for(call: str, x: Tensor) -> Any:
    """The one value of `x`, as a Python number."""
    if x._array.size != 1:
        raise ValueError(f"{call} needs a tensor of one element, not of shape {x.shape}")
    return array_for(call, x).item() if x.device.on_host else values_for(call, x).item()


class Proxy:
    """Stands for a numpy array or scalar, whose values are in a tensor: see numpy_adapter/."""

    @property
    def tensor(self) -> Tensor:
        raise NotImplementedError


def unwrapped(tree: Any) -> Any:
    """`tree` with each proxy's tensor in its place. If it has none, it is returned as it is."""
    if isinstance(tree, Proxy):
        return tree.tensor
    if not any(isinstance(x, Proxy) for x in trees.leaves(tree)):
        return tree
    return trees.map_leaves(unwrapped, tree)
