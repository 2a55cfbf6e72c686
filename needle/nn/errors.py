"""Error context: names the layer that raised, and hides needle's frames from the traceback."""

from __future__ import annotations

import os
import traceback
from contextlib import suppress
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from needle.nn.module import Module

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PREFIXED_ERRORS = (ValueError, TypeError, IndexError, RuntimeError, FloatingPointError)


def _is_in_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARY)


def add_error_context(error: Exception, model: Module) -> None:
    """Edit an error that `model.__call__` has caught, if that is the outermost call of a module.

    The traceback already holds the chain of calls, so a call that succeeds records nothing.
    """
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    call = entries[0].tb_frame
    if sum(frame.f_code is call.f_code for frame, _ in traceback.walk_stack(call)) > 1:
        return

    if _is_in_library(entries[-1].tb_frame) and type(error) in _PREFIXED_ERRORS:
        called = [x.tb_frame.f_locals["self"] for x in entries if x.tb_frame.f_code is call.f_code]
        with suppress(TypeError):  # a model that cannot be walked must not hide the first error
            error.args = (_with_path(str(error), model, called),)

    shown = None
    for x in reversed(entries):
        if x is entries[-1] or not _is_in_library(x.tb_frame):
            shown = TracebackType(shown, x.tb_frame, x.tb_lasti, x.tb_lineno)
    error.__traceback__ = shown


def _with_path(message: str, model: Module, called: list[Module]) -> str:
    paths = {id(module): path for path, module in model.named_modules()}
    layer = next((module for module in reversed(called) if id(module) in paths), model)
    if layer is model:
        return message
    kind = type(layer).__name__
    where = f"{type(model).__name__}.{paths[id(layer)]} ({kind})"
    return f"{where}: {message.removeprefix(f'{kind}: ')}"
