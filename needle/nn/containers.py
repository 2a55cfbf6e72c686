"""Modules made of other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from needle.autograd import Operand, Tensor
from needle.nn.module import Module, Parameter
from needle.utils.arguments import explains_arguments

NamedModules = Mapping[str, Module] | Iterable[tuple[str, Module]]


def _no_result(layer: object) -> TypeError:
    name = getattr(layer, "__name__", f"{type(layer).__name__}.forward")
    return TypeError(f"{name} returned None; end it with `return` and its result")


def _check_layer(container: Module, layer: object) -> None:
    if not callable(layer) or isinstance(layer, type):
        raise TypeError(f"{type(container).__name__} holds layers, such as ReLU(), not {layer!r}")


class ModuleList(Module):
    """A list of modules. A plain list works as well; this one is for programs from PyTorch."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.modules: list[Module] = []
        self.extend(modules)

    def append(self, module: Module) -> Self:
        _check_layer(self, module)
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


class ModuleDict(Module):
    """A dict of modules, each of which is also an attribute."""

    def __init__(self, modules: NamedModules | None = None) -> None:
        self.update(modules or {})

    def update(self, modules: NamedModules) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def _layers(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if callable(value)}

    def keys(self) -> list[str]:
        return list(self._layers())

    def values(self) -> list[Module]:
        return list(self._layers().values())

    def items(self) -> list[tuple[str, Module]]:
        return list(self._layers().items())

    def __getitem__(self, name: str) -> Any:
        return self._layers()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        _check_layer(self, module)
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"a ModuleDict's key must be a name without dots, not {name!r}")
        if name == "forward" or hasattr(type(self), name):
            raise KeyError(f"the key {name!r} would hide the ModuleDict's own attribute")
        setattr(self, name, module)

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._layers()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._layers())


class ParameterList(Module):
    """A list of parameters. Any other tensor is copied to a new Parameter."""

    def __init__(self, values: Iterable[Operand] | None = None) -> None:
        self._values: list[Parameter] = []
        self.extend(() if values is None else values)

    def append(self, value: Operand) -> Self:
        self._values.append(_as_parameter(value))
        return self

    def extend(self, values: Iterable[Operand]) -> Self:
        for value in values:
            self.append(value)
        return self

    def _attributes(self) -> Mapping[str, Any]:
        others = {name: value for name, value in vars(self).items() if name != "_values"}
        return {str(i): value for i, value in enumerate(self._values)} | others

    def __getitem__(self, index: int | slice) -> Any:
        return self._values[index]

    def __setitem__(self, index: int, value: Operand) -> None:
        self._values[index] = _as_parameter(value)

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _as_parameter(value: Operand) -> Parameter:
    return value if isinstance(value, Parameter) else Parameter(value)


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
