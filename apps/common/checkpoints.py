"""Saving and resuming a run: its settings, its state dicts, the random state and its metrics."""

from pathlib import Path
from typing import Any

import needle as ndl

History = list[list[float]]


def save(path: Path, settings: dict[str, Any], objects: dict[str, Any], history: History) -> None:
    state = {name: obj.state_dict() for name, obj in objects.items()}
    ndl.save(
        state | {"settings": settings, "random": ndl.get_rng_state(), "history": history}, path
    )


def resume(path: Path, settings: dict[str, Any], objects: dict[str, Any]) -> History:
    """Load the run that `path` holds, if it exists, and return its metrics so far."""
    if not path.exists():
        return []
    saved = ndl.load(path)
    try:
        for name, value in settings.items():
            if (before := saved["settings"][name]) != value:
                raise ValueError(f"it was made with {name} {before}, not {value}")
        for name, obj in objects.items():
            obj.load_state_dict(saved[name])
        ndl.set_rng_state(saved["random"])
        return [[float(x) for x in row] for row in saved["history"]]
    except ValueError as error:
        raise ValueError(f"cannot resume from {path}: {error}") from error
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"cannot resume from {path}: this app did not write it ({error!r})"
        ) from error
