"""`compile`, which is `ndl.jit`."""

from typing import Any

import needle as ndl
from needle.torch.nn.module import Module


class OptimizedModule(Module):
    """Stands for a module, whose calls it replays. Its keys start with "_orig_mod."."""

    def __init__(self, module: Module) -> None:
        self.add_module("_orig_mod", module)
        vars(self).update(forward=ndl.jit(module.__call__))

    training = property(lambda self: self._orig_mod.training)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_orig_mod":  # `copy` asks an empty instance
            raise AttributeError(name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)


def compile(model: Any = None, *, disable: bool = False, **tuning: Any) -> Any:
    """PyTorch's other options steer its compiler, and cannot change a result."""
    if unknown := tuning.keys() - {"backend", "dynamic", "fullgraph", "mode", "options"}:
        raise TypeError(f"compile has no option {unknown.pop()!r}")
    if model is None:
        return lambda model: compile(model, disable=disable)
    if disable:
        return model
    return OptimizedModule(model) if isinstance(model, Module) else ndl.jit(model)
