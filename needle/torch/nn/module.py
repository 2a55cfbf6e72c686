"""Parameter, Module, the containers, and the module that `compile` returns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from reprlib import recursive_repr
from types import MappingProxyType
from typing import Any, NoReturn, Self, Unpack

import needle as ndl
from needle.nn.containers import ListContainer
from needle.nn.module import (
    Members,
    Named,
    chosen_members,
    load_into,
    own_buffers,
    own_parameters,
    unique,
)
from needle.torch import layouts
from needle.torch.absent import lacks
from needle.torch.tensors import Tensor, ToOptions, as_tensor, destination, zero_grads
from needle.tracing.jitted import Jitted


class Parameter(Tensor, ndl.nn.Parameter):
    """A leaf that modules list. It shares the memory of `data`."""

    def __init__(self, data: Any = None, requires_grad: bool = True) -> None:
        if not isinstance(data, ndl.Tensor | None):
            raise TypeError(f"a Parameter is made from a tensor, not {type(data).__name__}")
        self._adopt(Tensor() if data is None else data.detach())
        self.requires_grad, self._detached_at = requires_grad, self.sequence_number

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no gradient."""
        return super().__getstate__() | {"_grad": None}


_ASSIGNABLE: dict[str | None, str] = {
    "parameter": "nn.Parameter(value)", "buffer": "a tensor", "module": "a Module"
}  # fmt: skip


def _kind_of(value: Any) -> str | None:
    """How an attribute with this value is registered, if it is."""
    if isinstance(value, ndl.nn.Parameter):
        return "parameter"
    while isinstance(value, Jitted):
        value = value.__wrapped__
    return "module" if isinstance(value, ndl.nn.Module) else None


def _refuse_overrides(found: list[Any], *methods: str) -> None:
    """Raise if a module that `_search` found overrides a method which only PyTorch would call."""
    for kind in {type(module) for _, module, _ in found}:
        for name in methods:
            if hasattr(kind, name):
                ignored = f"and would ignore {kind.__name__}'s"
                raise NotImplementedError(f"{lacks(f'Module.{name}')}, {ignored}")


def hanging_indent(text: str, spaces: int) -> str:
    return text.replace("\n", "\n" + " " * spaces)


def _values(named: Named) -> Iterator[Any]:
    return map(itemgetter(1), named)


class Module(ndl.nn.Module):
    """A parameter or a module is registered when it is assigned to an attribute, and only then.

    It is kept in `__dict__` too, so that reading it costs no more than any attribute does.
    """

    # Copied on write, so that a shallow copy of the module keeps a registry of its own.
    _registry: Mapping[str, Any] = {}
    _non_persistent_buffers: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        kind, held = _kind_of(value), self._kind_at(name)
        if kind is None and held is None:
            object.__setattr__(self, name, value)
        elif kind is None and (
            value is None or (held == "buffer" and isinstance(value, ndl.Tensor))
        ):
            self._register(name, value, held)
        elif kind is not None and (held != "parameter" or kind == "parameter"):
            self._register(name, value, kind)
        else:
            raise TypeError(
                f"{type(self).__name__}.{name} is a {held}, and cannot be given a "
                f"{type(value).__name__}; assign {_ASSIGNABLE[held]} or None, or first `del` it"
            )

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._unregister(name)

    def _kind_at(self, name: str) -> str | None:
        if name in self._optional_parameters:
            return "parameter"
        return "buffer" if name in self._buffers else "module" if name in self._registry else None

    def _register(self, name: str, value: Any, kind: str | None) -> None:
        """A name keeps its place in the order, unless its kind changes."""
        if kind != self._kind_at(name):
            self._unregister(name)
            if kind == "parameter":
                vars(self)["_optional_parameters"] += (name,)
            elif kind == "buffer":
                vars(self)["_buffers"] += (name,)
        vars(self).update({name: value, "_registry": {**self._registry, name: value}})

    def _unregister(self, name: str) -> None:
        own = vars(self)
        own["_registry"] = {k: x for k, x in self._registry.items() if k != name}
        own["_optional_parameters"] = tuple(k for k in self._optional_parameters if k != name)
        own["_buffers"] = tuple(k for k in self._buffers if k != name)
        own["_non_persistent_buffers"] = tuple(k for k in self._non_persistent_buffers if k != name)

    def _attributes(self) -> Mapping[str, Any]:
        return self._registry

    def _overwrite(self, attributes: dict[str, Any]) -> None:
        registry = {name: attributes.get(name, x) for name, x in self._registry.items()}
        super()._overwrite(attributes)  # which may put back the very registry that jit has guarded
        if any(self._registry.get(name) is not x for name, x in registry.items()):
            vars(self)["_registry"] = registry

    def add_module(self, name: str, module: Module | None) -> None:
        if module is not None and _kind_of(module) != "module":
            raise TypeError(f"{type(self).__name__} holds modules, such as ReLU(), not {module!r}")
        self._register(name, module, "module")

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if not isinstance(param, ndl.nn.Parameter | None):
            raise TypeError(f"register_parameter takes a Parameter or None, not {param!r:.60}")
        self._register(name, param, "parameter")

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        if isinstance(tensor, ndl.nn.Parameter):
            tensor = tensor.detach()
        self._register(name, None if tensor is None else as_tensor(tensor), "buffer")
        others = tuple(k for k in self._non_persistent_buffers if k != name)
        self._non_persistent_buffers = others if persistent else (*others, name)

    @property
    def _modules(self) -> MappingProxyType[str, Any]:
        return MappingProxyType(self._submodules())

    @property
    def _parameters(self) -> MappingProxyType[str, Any]:
        own = self._attributes().items()
        return MappingProxyType({k: x for k, x in own if isinstance(x, ndl.nn.Parameter)})

    def _refuse_hook_tables(self, *value: Any) -> NoReturn:
        raise AttributeError("needle has no table of hooks; call remove() on the hook's handle")

    _forward_hooks = _forward_pre_hooks = property(_refuse_hook_tables, _refuse_hook_tables)

    def _submodules(self) -> dict[str, Any]:
        """By name, with those that are None."""
        tensors = self._optional_parameters + self._buffers
        return {name: x for name, x in self._registry.items() if name not in tensors}

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        named = self._collect(own_parameters, prefix and f"{prefix}.", recurse)
        return unique(named) if remove_duplicate else iter(named)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        named = self._collect(own_buffers, prefix and f"{prefix}.", recurse)
        return unique(named) if remove_duplicate else iter(named)

    def named_modules(self, *, prefix: str = "") -> Named:
        return ((".".join(filter(None, (prefix, k))), m) for k, m in super().named_modules())

    def named_children(self) -> Named:
        return unique([item for item in self._own_members() if isinstance(item[1], ndl.nn.Module)])

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return _values(self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return _values(self.named_buffers(recurse=recurse))

    def modules(self) -> Iterator[Module]:
        return _values(self.named_modules())

    def children(self) -> Iterator[Any]:
        return iter(super().children())

    def get_submodule(self, target: str) -> Any:
        return {path[:-1]: module for path, module in self._walk()}[target]

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and buffers themselves, detached. `copy.deepcopy` makes a snapshot."""
        state: dict[str, Any] = OrderedDict() if destination is None else destination
        found, known = self._search(prefix, (), []), (Module.state_dict, ndl.nn.Module.state_dict)
        _refuse_overrides(found, "_save_to_state_dict", "get_extra_state")
        delegated: tuple[str, ...] = ()
        for path, module, members in found:
            if path.startswith(delegated):
                continue
            if module is self or type(module).state_dict in known:
                for name, x in _persistent_state(module, members):
                    state[path + name] = x if keep_vars else x.detach()
            else:
                module.state_dict(destination=state, prefix=path, keep_vars=keep_vars)
                delegated += (path,)
        return state

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """An override may edit the state, if its module has no parameter or buffer of its own."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Copy values in. If any does not fit, raise and change nothing."""
        _refuse_overrides(found := self._search("", (), []), "set_extra_state")
        targets = dict(chosen_members(_persistent_state, found))
        # Published weights often lack the counter, and PyTorch loads them all the same.
        state = {key: x for key, x in targets.items() if key.endswith("num_batches_tracked")}
        state |= state_dict
        problems: tuple[list[str], ...] = [], [], []  # missing keys, unexpected keys and errors
        for path, module, members in found:
            if getattr(type(module), "_load_from_state_dict", _NO_OVERRIDE) is not _NO_OVERRIDE:
                if _persistent_state(module, members):
                    _refuse_overrides([(path, module, members)], "_load_from_state_dict")
                module._load_from_state_dict(state, path, {}, True, *problems)
        if problems[2] or (strict and any(problems)):
            raise RuntimeError(f"load_state_dict: missing, unexpected and wrong are {problems}")
        for key in targets.keys() & state.keys():
            if hasattr(x := targets[key], "materialize"):  # in a lazy layer
                x.materialize(state[key].shape)
                x.detach().copy_(state[key])  # so that no later error leaves it without values
        return load_into(targets, state, strict)

    def to(self, *targets: Any, **options: Unpack[ToOptions]) -> Self:
        target = destination(targets, options)
        if target.get("dtype") is not None:
            _refuse_overrides(self._search("", (), []), "_apply")
        if (wanted := options.get("memory_format")) is not None:
            for x in self._state().values():
                if x.ndim == 4:
                    x.data = layouts.in_format(x.detach(), wanted)
        return super().to(**target)

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grads(self.parameters(), set_to_none)

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        return ""

    def _child_lines(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._submodules().items()]

    @recursive_repr()
    def __repr__(self) -> str:
        settings, children = self.extra_repr().splitlines(), self._child_lines()
        inside = "\n".join(settings + children)
        if children or len(settings) > 1:
            inside = hanging_indent("\n" + inside, 2) + "\n"
        return f"{self._get_name()}({inside})"

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device)

    def float(self) -> Self:
        return self.to(ndl.float32)

    def half(self) -> NoReturn:
        raise NotImplementedError(lacks("Module.half"))

    def bfloat16(self) -> NoReturn:
        raise NotImplementedError(lacks("Module.bfloat16"))


_NO_OVERRIDE = Module._load_from_state_dict


def _persistent_state(module: ndl.nn.Module, members: Members) -> Members:
    """A module's own entries in a `state_dict`, in PyTorch's order: the parameters come first."""
    if not module._buffers:
        return own_parameters(module, members)
    skipped = getattr(module, "_non_persistent_buffers", ())
    buffers = [item for item in own_buffers(module, members) if item[0] not in skipped]
    return own_parameters(module, members) + buffers


class _ModuleSequence(Module, ListContainer):
    """Unlike needle's containers, it stores its modules as attributes: "0", "1", ..."""

    def _items(self) -> list[Any]:
        tensors = self._optional_parameters + self._buffers
        return [x for name, x in self._registry.items() if name not in tensors]

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        (items := self._items()).insert(index, module)
        return self._renumber(items)

    def pop(self, key: int | slice) -> Any:
        item = self[key]
        del self[key]
        return item

    def __delitem__(self, index: int | slice) -> None:
        del (items := self._items())[index]
        self._renumber(items)

    def _renumber(self, items: list[Any]) -> Self:
        for name in self._submodules():
            delattr(self, name)
        return self.extend(items)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self._submodules())[index], module)


class ModuleList(_ModuleSequence):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def __getitem__(self, index: int | slice) -> Any:
        selected = self._items()[index]
        return type(self)(selected) if isinstance(selected, list) else selected

    def _child_lines(self) -> list[str]:
        """A run of modules that print alike is printed once."""
        lines, first = [], 0
        for text, run in groupby(map(repr, self)):
            count = len(list(run))
            label = f"({first}-{first + count - 1}): {count} x" if count > 1 else f"({first}):"
            lines.append(f"{label} {text}")
            first += count
        return lines


class Sequential(_ModuleSequence):
    """Applies its modules in order. To name them, pass one dict instead."""

    def __init__(self, *args: Any) -> None:
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(OrderedDict(list(self._submodules().items())[index]))
        return self._items()[index]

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
    _parameter_class: type[Parameter] = Parameter

    def _attributes(self) -> Mapping[str, Any]:
        return {**{str(i): value for i, value in enumerate(self)}, **self._registry}


class DataParallel(Module):
    """Just runs `module`, on the one device that it is on."""

    def __init__(self, module: Module, device_ids: Any = None) -> None:
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class OptimizedModule(Module):
    """Wraps a module, and runs it under `jit`. Its state's keys start with "_orig_mod."."""

    def __init__(self, module: Module) -> None:
        self.add_module("_orig_mod", module)
        vars(self).update(forward=ndl.jit(module.__call__))

    @property
    def training(self) -> bool:
        return self._orig_mod.training

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_orig_mod":  # `copy` probes an empty instance
            raise AttributeError(name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """`ndl.jit`. All options but `disable` tune PyTorch's compiler, and are ignored."""
    if model is None:
        return lambda model: compile(model, disable=disable)
    if disable:
        return model
    return OptimizedModule(model) if isinstance(model, Module) else ndl.jit(model)
