"""Module and Parameter, as PyTorch has them: with iterators, and with memory that is shared."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Self

import needle as ndl
from needle.torch.absent import lacks, unusable
from needle.torch.tensors import Tensor, destination, zero_grads

Named = Iterator[tuple[str, Any]]


class Parameter(Tensor, ndl.nn.Parameter):
    """A leaf that modules list. It shares the memory of `data`."""

    def __init__(self, data: Any = None, requires_grad: bool = True) -> None:
        if not isinstance(data, ndl.Tensor | None):
            raise TypeError(f"a Parameter is made from a tensor, not {type(data).__name__}")
        self._adopt(Tensor() if data is None else data.detach())
        self.requires_grad, self._detached_at = requires_grad, self.born

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no gradient."""
        return super().__getstate__() | {"_grad": None}


_REGISTERED = ndl.nn.Module, Parameter


def _registered(module: ndl.nn.Module, known: set[int]) -> set[int]:
    """Add the ids of all that PyTorch would find in `module`."""
    for x in module._attributes().values():
        if isinstance(x, _REGISTERED) and id(x) not in known:
            known.add(id(x))
            if isinstance(x, ndl.nn.Module):
                _registered(x, known)
    return known


def _values(named: Named) -> Iterator[Any]:
    return (value for _, value in named)


class Module(ndl.nn.Module):
    """As in needle, layers that are only in plain lists, tuples and dicts are found too."""

    _not_saved: tuple[str, ...] = ()  # buffers that are not persistent

    def __setattr__(self, name: str, value: Any) -> None:
        """A layer takes its place in the order when it is assigned, not when a None was."""
        is_placeholder = vars(self).get(name, 0) is None and name not in self._optional_parameters
        if is_placeholder and isinstance(value, _REGISTERED):
            delattr(self, name)
        super().__setattr__(name, value)

    def _own(self) -> Named:
        """What an attribute leads to has PyTorch's name, and gets no second one from a list."""
        members = list(super()._own())
        if any("." in name and isinstance(x, _REGISTERED) for name, x in members):
            known = _registered(self, set())
            members = [(name, x) for name, x in members if "." not in name or id(x) not in known]
        return iter(members)

    def _refuse_overrides(self, *methods: str) -> None:
        """PyTorch would call these methods of every module, and needle has no such steps."""
        for _, module in self._walk():
            for name in methods:
                if hasattr(type(module), name):
                    raise NotImplementedError(
                        f"{lacks(f'Module.{name}')}, and would ignore {type(module).__name__}'s"
                    )

    def add_module(self, name: str, module: Module | None) -> None:
        if not isinstance(module, ndl.nn.Module | None):
            raise TypeError(f"{type(self).__name__} holds modules, such as ReLU(), not {module!r}")
        setattr(self, name, module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._optional_parameters = (*self._optional_parameters, name)
        setattr(self, name, None)  # from now on, only a Parameter may be assigned
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        super().register_buffer(name, tensor)
        self._not_saved = (*(x for x in self._not_saved if x != name), *[name] * (not persistent))

    @property
    def _modules(self) -> MappingProxyType[str, Any]:
        return MappingProxyType({k: v for k, v in self._own() if isinstance(v, ndl.nn.Module)})

    def _named(self, prefix: str, recurse: bool, remove_duplicate: bool, buffers: bool) -> Named:
        start, seen = prefix and f"{prefix}.", set()
        for path, module in self._walk(start) if recurse else [(start, self)]:
            for name, x in _tensors_of(module, buffers):
                if not (remove_duplicate and x in seen):
                    seen.add(x)
                    yield path + name, x

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Named:
        return self._named(prefix, recurse, remove_duplicate, buffers=False)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Named:
        return self._named(prefix, recurse, remove_duplicate, buffers=True)

    def named_modules(self, *, prefix: str = "") -> Named:
        return ((".".join(filter(None, (prefix, k))), m) for k, m in super().named_modules())

    def named_children(self) -> Named:
        first_names = {id(module): name for name, module in [*self._modules.items()][::-1]}
        return ((first_names[id(module)], module) for module in self.children())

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

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """The parameters and buffers themselves, detached. `copy.deepcopy` makes a snapshot."""
        self._refuse_overrides("_save_to_state_dict", "get_extra_state")
        for path, module in self.named_modules():
            if path and type(module).state_dict not in (
                Module.state_dict,
                ndl.nn.Module.state_dict,
            ):
                raise NotImplementedError(f"needle would ignore the state_dict method of {path}")
        return OrderedDict((key, x if keep_vars else x.detach()) for key, x in self._saved(prefix))

    def _saved(self, prefix: str = "") -> Named:
        return (
            (path + name, x)
            for path, module in self._walk(prefix)
            for name, x in (*_tensors_of(module, buffers=False), *_tensors_of(module, buffers=True))
            if name not in getattr(module, "_not_saved", ())
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Copy values in. If any does not fit, raise and change nothing."""
        self._refuse_overrides("_load_from_state_dict", "set_extra_state")
        held, saved = self._state(), dict(self._saved())
        # Published weights often lack the counter, and PyTorch loads them all the same.
        optional = {key: x for key, x in held.items() if key.endswith("num_batches_tracked")}
        kept = {key: x for key, x in held.items() if key not in saved}
        return super().load_state_dict({**optional, **state_dict, **kept}, "needle", strict=strict)

    def to(self, *targets: Any, **options: Any) -> Self:
        options = destination(targets, options)
        if options.get("dtype") is not None:
            self._refuse_overrides("_apply")
        return super().to(**options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grads(self.parameters(), set_to_none)

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda")

    def float(self) -> Self:
        return self.to(ndl.float32)

    half, bfloat16 = unusable("Module.half"), unusable("Module.bfloat16")


def _tensors_of(module: ndl.nn.Module, buffers: bool) -> Named:
    if buffers:
        return ((k, x) for k in module._buffers if (x := vars(module).get(k)) is not None)
    return ((name, x) for name, x in module._own() if isinstance(x, ndl.nn.Parameter))
