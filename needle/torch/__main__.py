"""`python -m needle.torch script.py ARGS` runs a script with needle in PyTorch's place."""

import importlib.util
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from needle.torch import aliases, nn
from needle.torch.absent import lacks
from needle.torch.tensors import Tensor


def report(error: Exception, script: str) -> None:
    """Print the traceback from the script's first frame on."""
    # A `__getattr__` could say this, but it would slow down every attribute of every tensor.
    for kind in Tensor, nn.Module:
        if isinstance(error, AttributeError) and isinstance(error.obj, kind):
            message = lacks(f"{kind.__name__}.{error.name}", dir(kind))
            error.add_note(f"If that is a name of PyTorch's: {message}")
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def load_script(script: str) -> tuple[ModuleType, CodeType]:
    if script.endswith(".ipynb"):
        sys.exit(
            f"needle.torch: {script} is a notebook; make `%load_ext needle.torch` its first line"
        )
    if not os.path.isfile(script):
        sys.exit(f"needle.torch: there is no script {script}")
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    module = ModuleType("__main__")
    module.__file__ = script
    return module, compile(Path(script).read_bytes(), script, "exec")


def load_module(name: str) -> tuple[ModuleType, CodeType]:
    spec: Any = importlib.util.find_spec(name)
    if spec is None:
        sys.exit(f"needle.torch: there is no module {name}")
    if spec.submodule_search_locations is not None:
        return load_module(f"{name}.__main__")
    module = importlib.util.module_from_spec(spec)
    module.__name__ = "__main__"
    return module, spec.loader.get_code(name)


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit("usage: python -m needle.torch (script.py | -m module) [its arguments]")
    aliases.install()
    aliases.install_in_children()
    try:
        # runpy would restore `__main__` at the end, while a pool may still pickle from it.
        module, code = (load_module if is_module else load_script)(sys.argv[0])
        sys.modules["__main__"], sys.argv[0] = module, code.co_filename
        exec(code, vars(module))
    except Exception as error:
        report(error, sys.argv[0])
        sys.exit(1)


if __name__ == "__main__":
    main()
