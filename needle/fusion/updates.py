"""Compiles an optimizer's update rule, written as a formula, to a few fused kernels.

The formula runs once, on symbols. Each of its assignments becomes the largest kernels that match
it, and those write in place, so an update allocates little and makes few passes over memory.
One op, and one plan, updates a whole list of parameters.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from needle.autograd import KernelOp, Tensor
from needle.autograd.inplace import note_write
from needle.backend import Array, Arrays, Device
from needle.fusion import plans

MIN_CALLS_TO_PLAN = 3  # a plan costs as much to look up as two small kernels do to call


def _operator(kernel: str, reflected: bool = False) -> Callable[[Any, Any], Symbol]:
    return lambda a, b: Symbol(kernel, b, a) if reflected else Symbol(kernel, a, b)


class Symbol:
    """kernel(*operands), which is computed when an assignment first needs it."""

    slot: int | None = None  # from then on, its place among the update's arrays

    def __init__(self, kernel: str, *operands: Symbol | float) -> None:
        self.kernel, self.operands = kernel, operands

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__ = _operator("divide")
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)


class Variable(Symbol):
    """One of the update's tensors. `x[...] = y`, `x += y` and `x -= y` write to it."""

    def __init__(self, update: FusedUpdate, slot: int) -> None:
        super().__init__("variable")
        self.update, self.slot = update, slot

    def __setitem__(self, key: Any, value: Symbol) -> None:
        self.update.emit(value, self.slot)

    def __iadd__(self, other: Any) -> Variable:
        self[...] = self + other
        return self

    def __isub__(self, other: Any) -> Variable:
        self[...] = self - other
        return self


def sqrt(x: Symbol) -> Symbol:
    return Symbol("sqrt", x)


def flush(x: Symbol) -> Symbol:
    """A moving average, with 0 for its subnormal values, on which some CPUs are very slow."""
    return Symbol("flush", x)


# The formulas of the fused kernels, the largest first. A default is an operand that is left out.
_KERNELS: list[tuple[str, Callable[..., Symbol]]] = [
    ("adam", lambda p, m, v, lr, eps: p - lr * (m / (sqrt(v) + eps))),
    ("moving_square", lambda v, g, keep, take: flush(keep * v + take * g * g)),
    ("moving_square", lambda v, g, keep=1.0, take=1.0: flush(v + g * g)),
    ("moving_average", lambda m, g, keep, take: flush(keep * m + take * g)),
    ("moving_average", lambda m, g, keep, take=1.0: flush(keep * m + g)),
    ("descend", lambda p, g, lr: p - lr * g),
]


def _matches(pattern: Any, x: Any, bound: dict[str, Any]) -> bool:
    """A pattern with no operands is a placeholder, which `bound` then maps to a part of `x`."""
    if not pattern.operands:
        return bound.setdefault(pattern.kernel, x) is x
    if not isinstance(x, Symbol) or x.slot is not None or x.kernel != pattern.kernel:
        return False
    return all(_matches(*pair, bound) for pair in zip(pattern.operands, x.operands, strict=True))


def _select_kernel(x: Symbol) -> Symbol:
    for kernel, formula in _KERNELS:
        parameters = inspect.signature(formula).parameters
        bound: dict[str, Any] = {}
        if _matches(formula(*map(Symbol, parameters)), x, bound):
            return Symbol(kernel, *(bound.get(name, p.default) for name, p in parameters.items()))
    return x


class FusedUpdate(KernelOp):
    """Calls of map on numbered slots, which it makes for one parameter after another.

    The slots hold the scalars, that parameter's tensors, and then numbers and temporaries. The
    op's inputs are the scalars, and then a list with all parameters' tensors for each such slot.
    """

    differentiable = False

    def __init__(self, scalars: int, lists: int) -> None:
        self.scalars, self.lists = scalars, lists
        self.others: list[float | None] = []  # None is for a temporary
        self.calls: list[tuple[str, int, Callable[[list[Any]], tuple[Any, ...]]]] = []
        self.written: set[int] = set()

    def emit(self, x: Symbol | float, target: int | None = None) -> int:
        """Add the calls that compute `x`, into `target` or else a new slot. Return the slot."""
        if not isinstance(x, Symbol):
            return self._new_slot(float(x))
        if x.slot is not None and target is None:
            return x.slot
        call = _select_kernel(x)
        operands = [self.emit(operand) for operand in call.operands]
        if target is None:
            x.slot = target = self._new_slot(None)
        else:
            self.written.add(target)
        self.calls.append((call.kernel, target, operator.itemgetter(target, *operands)))
        return target

    def _new_slot(self, value: float | None) -> int:
        self.others.append(value)
        return self.scalars + self.lists + len(self.others) - 1

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        count = (len(arrays) - self.scalars) // self.lists
        if count * len(self.calls) < MIN_CALLS_TO_PLAN:
            self._run(device, arrays)
        else:
            plans.run(self._run, device, arrays, self)
        for slot in self.written:
            first = self.scalars + (slot - self.scalars) * count
            for array in arrays[first : first + count]:
                note_write(array, device)
        return arrays[0]

    def _run(self, device: Device, arrays: Arrays) -> Arrays:
        scalars, listed = arrays[: self.scalars], arrays[self.scalars :]
        count = len(listed) // self.lists
        for i in range(count):
            slots: list[Any] = [*scalars, *listed[i::count], *self.others]
            for kernel, target, arguments in self.calls:
                if slots[target] is None:  # it is a scalar, or else as large as the parameter
                    operands = [x for x in arguments(slots)[1:] if not isinstance(x, float)]
                    like = max(operands, key=operator.attrgetter("ndim"))
                    slots[target] = device.empty(like.shape, like.dtype)
                device.map(kernel, *arguments(slots))
        return ()

    def __repr__(self) -> str:
        return f"FusedUpdate({', '.join(kernel for kernel, _, _ in self.calls)})"


@functools.lru_cache(maxsize=256)
def _compile(
    formula: Callable[..., None], scalars: int, lists: int, **settings: Any
) -> FusedUpdate:
    update = FusedUpdate(scalars, lists)
    variables = [Variable(update, slot) for slot in range(scalars + lists)]
    formula(*variables, **settings)
    return update


def fused(formula: Callable[..., None]) -> Callable[..., None]:
    """Make an update rule one op, over many parameters.

    The formula takes scalar tensors, then one parameter's tensors, and settings by keyword. Its
    caller passes the scalars in a list, and in the place of each other tensor a list of them.
    """

    @functools.wraps(formula)
    def update(scalars: Sequence[Tensor], *lists: Sequence[Tensor], **settings: Any) -> None:
        _compile(formula, len(scalars), len(lists), **settings)(*chain(scalars, *lists))

    return update
