"""Modules made of other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from needle.autograd import Operand, Tensor
from needle.nn.module import Module
from needle.utils.arguments import explains_arguments


def _no_result(layer: object) -> TypeError:
    name = getattr(layer, "__name__", f"{type(layer).__name__}.forward")
    return TypeError(f"{name} returned None; end it with `return` and its result")


class ModuleList(Module):
    """A list of modules. A plain list works as well; this one is for programs from PyTorch."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.modules: list[Module] = []
        self.extend(modules)

    def append(self, module: Module) -> Self:
        if not callable(module) or isinstance(module, type):
            raise TypeError(f"{type(self).__name__} holds layers, such as ReLU(), not {module!r}")
        self.modules.append(module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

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

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module) and type(self).forward is Sequential.forward:
            raise TypeError(
                f"a Sequential would never run a layer in its attribute {name!r}; use append(layer)"
            )
        super().__setattr__(name, value)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.modules[index]) if isinstance(index, slice) else self.modules[index]

    def forward(self, x: Operand) -> Tensor:
        y: Any = x
        for module in self.modules:
            y = module(y)
            if y is None:
                raise _no_result(module)
        return y


@explains_arguments
class Residual(Module):
    """fn(x) + x"""

    def __init__(self, fn: Module) -> None:
        self.fn = fn

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor | None = self.fn(x)
        if y is None:
            raise _no_result(self.fn)
        if y.shape != x.shape:
            raise ValueError(f"Residual: its layers turn the shape {x.shape} into {y.shape}")
        return y + x
