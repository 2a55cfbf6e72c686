"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module.partition('.')[0]}, from needle's extra '{extra}' ({error}); "
            f"in needle's source folder, run: pip install -e '.[{extra}]'"
        ) from error
