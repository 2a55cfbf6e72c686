"""Modules made of other modules. Unlike needle's, they keep those as attributes: "0", "1", ..."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import needle as ndl
from needle.torch.nn.module import Module, Parameter


class _Ordered(Module):
    def _items(self) -> list[tuple[str, Any]]:
        return list(self._submodules().items())

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    __iadd__ = extend

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._items()[index][0], module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._submodules().values())

    def __len__(self) -> int:
        return len(self._submodules())


class ModuleList(_Ordered):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def __getitem__(self, index: Any) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]


class Sequential(_Ordered):
    """Applies its modules in order. One dict in their place gives them names."""

    def __init__(self, *args: Any) -> None:
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)

    def __getitem__(self, index: Any) -> Any:
        chosen: Any = self._items()[index]
        return Sequential(dict(chosen)) if isinstance(index, slice) else chosen[1]

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module, ndl.nn.ModuleDict):
    _layers = Module._submodules

    def __setitem__(self, name: str, module: Any) -> None:
        if module is not None:
            super().__setitem__(name, module)  # which checks the name
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        delattr(self, name)


class ParameterList(Module, ndl.nn.ParameterList):
    def _attributes(self) -> Mapping[str, Any]:
        return {**{str(i): value for i, value in enumerate(self)}, **self._registry}

    def append(self, value: Any) -> Self:
        return super().append(value if isinstance(value, Parameter) else Parameter(value))

    def __setitem__(self, index: int, value: Any) -> None:
        super().__setitem__(index, value if isinstance(value, Parameter) else Parameter(value))


class DataParallel(Module):
    """Just runs `module`, as in PyTorch where there is no GPU."""

    def __init__(self, module: Module, device_ids: Any = None) -> None:
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
