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


class ListContainer(Module):
    """A module that acts as a list. A subclass decides where the items are stored."""

    def _items(self) -> list[Any]:
        raise NotImplementedError

    def append(self, item: Any, /) -> Self:
        raise NotImplementedError

    def extend(self, modules: Iterable[Any]) -> Self:
        """Append each of the items, and return this container."""
        for module in modules:
            self.append(module)
        return self

    def _numbered_attributes(self, storage: str) -> Mapping[str, Any]:
        """The items as "0", "1", ..., in place of the attribute `storage` that holds them."""
        attributes = {f"{i}": item for i, item in enumerate(self._items())} | vars(self)
        del attributes[storage]
        return attributes

    def __getitem__(self, index: int | slice) -> Any:
        return self._items()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())


class ModuleList(ListContainer):
    """A list of modules. A plain list works as well; this one is for programs from PyTorch."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.modules: list[Module] = []
        self.extend(modules)

    def _items(self) -> list[Module]:
        return self.modules

    def _attributes(self) -> Mapping[str, Any]:
        return self._numbered_attributes("modules")

    def append(self, module: Module) -> Self:
        """Add a module at the end, and return this container."""
        _check_layer(self, module)
        self.modules.append(module)
        return self

    def __setitem__(self, index: int, module: Module) -> None:
        self.modules[index] = module


class ModuleDict(Module):
    """A dict of modules, each of which is also an attribute."""

    def __init__(self, modules: NamedModules | None = None) -> None:
        if modules is not None:  # a subclass may have another use for `update`
            self.update(modules)

    def update(self, modules: NamedModules) -> None:
        """Add the modules of a dict, or of (name, module) pairs."""
        for name, module in dict(modules).items():
            self[name] = module

    def _layers(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if callable(value)}

    def keys(self) -> list[str]:
        """The names of the modules."""
        return list(self._layers())

    def values(self) -> list[Module]:
        """The modules, in the order in which they were added."""
        return list(self._layers().values())

    def items(self) -> list[tuple[str, Module]]:
        """The (name, module) pairs."""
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


class ParameterList(ListContainer):
    """A list of parameters. Any other tensor is copied to a new Parameter."""

    _parameter_class: type[Parameter] = Parameter

    def __init__(self, values: Iterable[Operand] | None = None) -> None:
        self._values: list[Parameter] = []
        self.extend(() if values is None else values)

    def _items(self) -> list[Parameter]:
        return self._values

    def _attributes(self) -> Mapping[str, Any]:
        return self._numbered_attributes("_values")

    def _as_parameter(self, value: Operand) -> Parameter:
        return value if isinstance(value, self._parameter_class) else self._parameter_class(value)

    def append(self, value: Operand) -> Self:
        """Add a parameter at the end, and return this list."""
        self._values.append(self._as_parameter(value))
        return self

    def extend(self, values: Iterable[Operand]) -> Self:
        """Append each of the values, and return this list."""
        return super().extend(values)

    def __setitem__(self, index: int, value: Operand) -> None:
        self._values[index] = self._as_parameter(value)


class Sequential(ModuleList):
    """A chain of layers, in which each one's output is the next one's input."""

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
    """A residual (skip) connection, fn(x) + x. The module `fn` must keep the shape of x."""

    def __init__(self, fn: Module) -> None:
        self.fn = fn

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor | None = self.fn(x)
        if y is None:
            raise _no_result(self.fn)
        if y.shape != x.shape:
            raise ValueError(f"Residual: its layers turn the shape {x.shape} into {y.shape}")
        return y + x
