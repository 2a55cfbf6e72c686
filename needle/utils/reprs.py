"""How objects print."""

from collections.abc import Mapping
from typing import Any


def with_settings(thing: object, settings: Mapping[str, Any]) -> str:
    """Like the call that would make it: `StepLR(step_size=5, gamma=0.1)`."""
    shown = (f"{name}={value!r}" for name, value in settings.items() if not name.startswith("_"))
    return f"{type(thing).__name__}({', '.join(shown)})"
