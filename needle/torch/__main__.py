"""`python -m needle.torch script.py ARGS` runs a script with needle in PyTorch's place."""

import os
import runpy
import sys
from typing import Any

from needle.torch import nn, vision
from needle.torch.absent import lacks
from needle.torch.tensors import Tensor

PACKAGES = {vision.__name__: "torchvision", "needle.torch": "torch"}


class Absent:
    """Answers the imports that are left, so that none reaches an installed PyTorch."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(("torch.", "torchvision.", "needle.torch.")):
            beside = getattr(sys.modules[name.rpartition(".")[0]], "__all__", ())
            raise ModuleNotFoundError(lacks(name, beside))


def stand_in() -> None:
    """From now on, `torch` and `torchvision` are needle's, in this process."""
    for name, module in list(sys.modules.items()):
        ours = next((x for x in PACKAGES if f"{name}.".startswith(f"{x}.")), None)
        if ours is not None:
            sys.modules[name.replace(ours, PACKAGES[ours])] = module
            vars(module).setdefault("__path__", [])  # or Python would not ask `Absent`
    sys.meta_path.insert(0, Absent)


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
    stand_in()
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        report(error, script)
        sys.exit(1)


if __name__ == "__main__":
    main()
