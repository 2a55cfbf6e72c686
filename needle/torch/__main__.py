"""`python -m needle.torch script.py ARGS` runs a script with needle in PyTorch's place."""

import os
import sys
from pathlib import Path
from types import ModuleType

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


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: python -m needle.torch script.py [its arguments]")
    del sys.argv[0]
    if not os.path.isfile(script := sys.argv[0]):
        sys.exit(f"needle.torch: there is no script {script}")
    aliases.install()
    aliases.install_in_children()
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    # runpy would restore `__main__` when the script ends, while a pool may still pickle from it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = script
    try:
        exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))
    except Exception as error:
        report(error, script)
        sys.exit(1)


if __name__ == "__main__":
    main()
