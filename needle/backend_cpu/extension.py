"""Finds the compiled extension, or explains why it is not there."""

import importlib
import importlib.machinery
import os
import sys
from pathlib import Path
from typing import Any

from needle.backend_cpu import toolchain
from needle.utils.installation import in_one_line, pip_install


def load() -> Any:
    """Return the extension, or None if it was never built. One that fails to load is an error."""
    try:
        return importlib.import_module("needle.backend_cpu._native")
    except ModuleNotFoundError as error:
        if error.name != "needle.backend_cpu._native":
            raise
    folders = [os.path.join(entry, "needle", "backend_cpu") for entry in sys.path]
    if hidden := importlib.machinery.PathFinder.find_spec("_native", folders):
        source, installed = Path(__file__).parents[2], Path(str(hidden.origin)).parents[2]
        problem = (
            f"needle was imported from the source in {source}, which is not built, and which hides "
            f"the needle installed in {installed}. Start Python in another folder, or run: "
            + pip_install("-e", str(source))
        )
        raise in_one_line(ImportError(problem))
    return None


def load_loops(native: Any, instruction_set: str) -> None:
    """Give the extension one instruction set's inner loops, which are a module of their own."""
    try:
        loops = importlib.import_module(f"needle.backend_cpu._native_{instruction_set}")
        native.use_loops(instruction_set, loops.table)
    except (ImportError, ValueError) as error:
        problem = f"needle cannot load its {instruction_set} loops: {error}. {how_to_build()}"
        raise in_one_line(ImportError(problem)) from None


def how_to_build() -> str:
    command = f"needle's source folder run: {pip_install('-e', '.')}"
    if missing := toolchain.missing():
        return f"Install {missing}, then in {command}"
    return f"To build it, in {command}"
