"""Errors in how needle is set up, which are found while it is imported."""

import sys
from types import TracebackType


def in_one_line(error: Exception) -> Exception:
    """Return `error`, having arranged that if nobody catches it, it is shown with no traceback.

    The cause is in no line of the program, and an app has had no chance to catch it.
    """
    show = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, trace: TracebackType | None) -> None:
        if value is error:
            value, trace = value.with_traceback(None), None
        show(kind, value, trace)

    sys.excepthook = hook
    return error
