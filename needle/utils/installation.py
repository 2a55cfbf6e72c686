"""Errors in how needle is installed: a missing extra, or a bad setting found at import."""

import importlib
import os
import shlex
import subprocess
import sys
from types import TracebackType
from typing import Any

# Those that are not named after their module.
_PACKAGES = {"PIL": "pillow", "cupy": "cupy-cuda13x[ctk]>=14.2,<15"}


def pip_install(*arguments: str) -> str:
    """A command that installs into this Python, which a bare `pip` may not reach."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([sys.executable, "-m", "pip", "install", *arguments])


def require(module: str, extra: str) -> Any:
    """Import a module that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        raise ImportError(
            f"this needs {name}, from needle's extra '{extra}' ({error}); "
            f"run: {pip_install(_PACKAGES.get(name, name))}"
        ) from error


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
