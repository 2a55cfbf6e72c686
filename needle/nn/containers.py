"""Modules made of other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from needle.autograd import Operand, Tensor
from needle.nn.module import Module


class ModuleList(Module):
    """A list of modules. A plain list works as well; this one is for programs from PyTorch."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.modules: list[Module] = []
        self.extend(modules)

    def append(self, module: Module) -> None:
        if not callable(module) or isinstance(module, type):
            raise TypeError(f"{type(self).__name__} holds layers, such as ReLU(), not {module!r}")
        self.modules.append(module)

    def extend(self, modules: Iterable[Module]) -> None:
        for module in modules:
            self.append(module)

    def _attributes(self) -> Mapping[str, Any]:
        others = {name: value for name, value in vars(self).items() if name != "modules"}
        return {str(i): module for i, module in enumerate(self.modules)} | others

    def __getitem__(self, index: int | slice) -> Any:
        return self.modules[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.modules[index] = module

    def __iter__(self) -> Iterator[Module]:
        return iter(self.modules)

    def __len__(self) -> int:
        return len(self.modules)


class Sequential(ModuleList):
    """Applies its `modules` in order."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.modules[index]) if isinstance(index, slice) else self.modules[index]

    def forward(self, x: Operand) -> Tensor:
        y: Any = x
        for module in self.modules:
            y = module(y)
        return y


class Residual(Module):
    """fn(x) + x"""

    def __init__(self, fn: Module) -> None:
        self.fn = fn

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.fn(x)
        if y.shape != x.shape:
            raise ValueError(f"Residual: its layers turn the shape {x.shape} into {y.shape}")
        return y + x
