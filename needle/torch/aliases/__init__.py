"""Makes `import torch` and `import torchvision` give needle, also in child processes.

A new interpreter inherits no modules, only the search path. So this folder goes on that path, and
its two files call `install` when a child process imports either name.
"""

import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import safetensors

from needle.torch import vision
from needle.torch.absent import lacks
from needle.torch.serialization import safetensors as safetensors_torch

PACKAGES = {vision.__name__: "torchvision", "needle.torch": "torch"}


class Distribution(metadata.Distribution):
    """What `importlib.metadata.version("torch")` reads."""

    def __init__(self, package: str) -> None:
        self.text = f"Name: {package}\nVersion: {sys.modules[package].__version__}\n"

    def read_text(self, filename: str) -> str | None:
        return self.text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class Finder:
    """Fails the imports that needle lacks, so that none reaches an installed PyTorch."""

    @staticmethod
    def find_distributions(context: Any) -> list[Distribution]:
        return [Distribution(name) for name in PACKAGES.values() if context.name == name]

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(("torch.", "torchvision.", "needle.torch.")):
            beside = getattr(sys.modules[name.rpartition(".")[0]], "__all__", ())
            raise ModuleNotFoundError(lacks(name, beside))


_safe_open = safetensors.safe_open


def safe_open(filename: Any, framework: str, *args: Any, **options: Any) -> Any:
    """`safetensors.safe_open`, with needle's tensors for PyTorch's."""
    if framework in ("pt", "torch", "pytorch"):
        return safetensors_torch.OpenFile(filename, *args, **options)
    return _safe_open(filename, framework, *args, **options)


def install() -> None:
    for name, module in list(sys.modules.items()):
        ours = next((x for x in PACKAGES if f"{name}.".startswith(f"{x}.")), None)
        if ours is not None:
            sys.modules[name.replace(ours, PACKAGES[ours])] = module
            vars(module).setdefault("__path__", [])  # or Python would not ask the finder
    sys.modules["safetensors.torch"] = safetensors_torch
    vars(safetensors).update(torch=safetensors_torch, safe_open=safe_open)
    sys.meta_path.insert(0, Finder)


def install_in_children() -> None:
    """multiprocessing hands a child `sys.path`. A fork server or a subprocess reads PYTHONPATH."""
    folder = os.path.dirname(__file__)
    sys.path.insert(1, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
