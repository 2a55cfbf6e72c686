"""Compares two recordings: a backstop, should the guards have missed something."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from needle.autograd import Tensor, TensorOp
from needle.autograd.grad_state import GradState
from needle.backend.steps import Call, Ref
from needle.fusion.trace import written
from needle.tracing.recording import Recording


def difference(new: Recording, old: Recording) -> str | None:
    """Say where two recordings of one function part ways, if they do."""
    for i, (ours, theirs) in enumerate(zip(new.calls, old.calls, strict=False)):
        if not _same(ours, theirs):
            return f"kernel call {i} changed from {_summary(theirs)} to {_summary(ours)}"
    if len(new.calls) != len(old.calls):
        return f"it made {len(new.calls)} kernel calls, not {len(old.calls)}"
    for part in ("layouts", "inputs", "effects", "result"):
        if not _same(getattr(new, part), getattr(old, part)):
            return f"its {part} changed"
    changed = written(new.calls)
    for buffer, array in new.fixed.items():
        before = old.fixed.get(buffer)
        if array is before:
            continue
        if (
            before is None
            or buffer in changed
            or not _same(*map(new.device.download, (array, before)))
        ):
            return f"it used another array of shape {array.shape}"
    return None


def _summary(call: Call) -> str:
    shown = (
        x.shape if isinstance(x, Ref) else x for x in call.args if isinstance(x, Ref | float | int)
    )
    return f"{call.name}({', '.join(map(str, shown))})"


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, Tensor):
        return False
    if isinstance(a, GradState):  # an optimizer that the call itself makes is another each time
        return len(a.consumers) == len(b.consumers)
    if type(a) is Ref:
        return bool(a == b)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict):
        return _same(list(a.items()), list(b.items()))
    if isinstance(a, float):
        return a.hex() == b.hex()
    if isinstance(a, np.ndarray | np.generic):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    if isinstance(a, partial):
        return _same((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    if isinstance(a, MethodType):
        return _same((a.__func__, a.__self__), (b.__func__, b.__self__))
    if isinstance(a, TensorOp):
        return _same(vars(a), vars(b))
    if isinstance(a, FunctionType):
        cells = ([cell.cell_contents for cell in f.__closure__ or ()] for f in (a, b))
        return a.__code__ is b.__code__ and _same(*cells)
    return bool(a == b)
