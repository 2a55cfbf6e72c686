"""Module and Parameter, and calling a module with other parameters."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from textwrap import indent
from typing import Any, NamedTuple, ParamSpec, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from needle.autograd import Operand, Tensor, as_tensor
from needle.autograd.creation import copy_of, replace_values, tensor, zero_grad
from needle.autograd.grad_state import pending_grad
from needle.autograd.hooks import Hook, RemovableHandle
from needle.autograd.modes import no_grad
from needle.autograd.primitives import Depends, destination
from needle.backend.devices import DeviceLike
from needle.nn.errors import add_error_context
from needle.serialization import ForeignTensor, check_shapes
from needle.utils.arguments import explains_arguments

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Named = Iterator[tuple[str, Any]]
Members = list[tuple[str, Any]]  # the modules and tensors that a module holds, by name

# The ids of the ancestors of the module that `train` or `apply` is visiting. They are not passed
# as an argument, since a user's override of either method would drop it.
_visiting: ContextVar[tuple[int, ...]] = ContextVar("visiting", default=())

_PLAIN = frozenset({bool, bytes, float, int, str, type(None)})


class Parameter(Tensor):
    """A trainable tensor, which a `Module` lists in `parameters()` and saves in `state_dict()`.

    It is a copy of `data`. As with `ndl.tensor`, each `backward()` adds to its `.grad`.
    """

    def __init__(
        self,
        data: Any,
        requires_grad: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._adopt(tensor(data, dtype, device))
        self.requires_grad = requires_grad


def as_parameter(fresh: Tensor) -> Parameter:
    """`Parameter(fresh)` without the copy, for initial weights that nothing else refers to."""
    parameter = object.__new__(Parameter)
    parameter._adopt(fresh)
    return parameter.requires_grad_()


class UnmatchedKeys(NamedTuple):
    """The keys that only the model has, and those that only the loaded state has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class HasForward(Protocol[P, R]):
    """Lets a type checker give `model(...)` the signature of that model's own `forward`."""

    _hooks: tuple[Hook, ...]

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


def _is_decorated(value: Any) -> bool:
    return callable(value) and hasattr(value, "__wrapped__")


def _members(name: str, value: Any, ancestors: tuple[int, ...] = ()) -> Named:
    """The modules and tensors in `value`, however deep in lists, tuples and dicts."""
    if isinstance(value, (Module, Tensor)):
        yield name, value
    elif _is_decorated(value):
        if isinstance(layer := inspect.unwrap(value), Module):
            yield name, layer
    elif isinstance(value, Mapping | list | tuple | deque) and id(value) not in ancestors:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(item) not in _PLAIN:  # a vocabulary may have 50,000 of those
                yield from _members(f"{name}.{key}", item, (*ancestors, id(value)))
    elif isinstance(value, set | frozenset) and any(
        isinstance(x, Module | Parameter) for x in value
    ):
        raise TypeError(f"{name} holds layers in a set, which has no order; use a list")


def unique(named: Iterable[tuple[str, Any]]) -> Named:
    """Each object once, under its first name."""
    first: dict[int, tuple[str, Any]] = {}
    for item in named:
        first.setdefault(id(item[1]), item)
    return iter(first.values())


def own_parameters(module: Module, members: Members) -> Members:
    """The parameters among a module's own members."""
    return [item for item in members if isinstance(item[1], Parameter)]


def own_buffers(module: Module, members: Members) -> Members:
    held = module._attributes()
    return [(name, x) for name in module._buffers if (x := held.get(name)) is not None]


def _own_state(module: Module, members: Members) -> Members:
    return [(name, x) for name, x in members if isinstance(x, Parameter) or name in module._buffers]


def chosen_members(choose: Callable[[Module, Members], Members], found: list[Any]) -> Members:
    """Those of each module that `Module._search` has found, under their dotted names."""
    return [
        (path + name, x)
        for path, module, members in found
        if members or module._buffers
        for name, x in choose(module, members)
    ]


@no_grad()
def load_into(
    targets: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool
) -> UnmatchedKeys:
    unmatched = UnmatchedKeys(
        [key for key in targets if key not in state], [key for key in state if key not in targets]
    )
    if not strict:
        targets = {key: x for key, x in targets.items() if key in state}
        state = {key: state[key] for key in targets}
    check_shapes("model", targets, state)
    values = [copy_of(state[key], x.device, x.dtype) for key, x in targets.items()]
    for x, value in zip(targets.values(), values, strict=True):
        x.copy_(value)
    return unmatched


class Module:
    """The base class of layers and models. Set attributes in `__init__`, and define `forward`.

    Calling the module runs `forward`. Its parameters and submodules are found among its attributes,
    even inside lists, tuples and dicts. `training` is True until `eval()` is called.
    """

    training = True
    _buffers: tuple[str, ...] = ()
    _optional_parameters: tuple[str, ...] = ()
    _transposed_in_torch: tuple[str, ...] = ()
    _absent_from_needle: tuple[str, ...] = ()
    _hooks: tuple[Hook, ...] = ()
    forward: Callable[..., Any]

    def __call__(self: HasForward[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `forward`, and any hooks."""
        try:
            if self._hooks:
                return cast(R, _call_with_hooks(self, args, kwargs))
            return self.forward(*args, **kwargs)
        except Exception as error:
            add_error_context(error, cast(Module, self))
            raise

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. A result other than None replaces `args`.

        With `with_kwargs`, the call is `hook(module, args, kwargs)`, and a result is the pair
        (args, kwargs). The rest is as for `register_forward_hook`.
        """
        return RemovableHandle(owner=self, hook=Hook(hook, True, with_kwargs), prepend=prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`, and return a handle with `remove()`.

        A result other than None replaces the output. With `with_kwargs`, the call is
        `hook(module, args, kwargs, output)`. With `prepend`, it runs before the other hooks.
        """
        return RemovableHandle(owner=self, hook=Hook(hook, False, with_kwargs), prepend=prepend)

    def __setattr__(self, name: str, value: Any) -> None:
        """A parameter stays a Parameter and a buffer a tensor, so that neither is lost."""
        if self._is_parameter(name) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and a plain {type(value).__name__} "
                "in its place would be neither trained nor saved; assign nn.Parameter(value), "
                f"or set {name}.data. To put a computed tensor there, first `del` the attribute"
            )
        if name in self._buffers and not isinstance(value, Tensor | None):
            value = tensor(value)
        super().__setattr__(name, value)

    def _is_parameter(self, name: str) -> bool:
        held = vars(self)
        return name in held and (
            isinstance(held[name], Parameter)
            or (held[name] is None and name in self._optional_parameters)
        )

    def register_buffer(self, name: str, value: Operand | None) -> None:
        """Set an attribute that is saved with the parameters, but not trained.

        An array, a list or a number is copied to a tensor, now and when one is assigned later.
        """
        if isinstance(value, Parameter):
            value = value.detach()
        setattr(self, name, value if isinstance(value, Tensor | None) else tensor(value))
        if name not in self._buffers:
            self._buffers = (*self._buffers, name)

    def _attributes(self) -> Mapping[str, Any]:
        return vars(self)

    def _overwrite(self, attributes: dict[str, Any]) -> None:
        """Set attributes that exist, without the checks of an assignment."""
        vars(self).update(attributes)

    def _own_members(self) -> Members:
        found: Members = []
        for name, value in self._attributes().items():
            if type(value) not in _PLAIN:
                if isinstance(value, (Tensor, Module)):
                    found.append((name, value))
                else:
                    found += _members(name, value)
        return found

    def _search(self, path: str, ancestors: tuple[int, ...], found: list[Any]) -> list[Any]:
        """Add each module's path, itself and its members, depth first. A cycle is not followed."""
        members, ancestors = self._own_members(), (*ancestors, id(self))
        found.append((path, self, members))
        for name, child in members:
            if isinstance(child, Module) and id(child) not in ancestors:
                child._search(f"{path}{name}.", ancestors, found)
        return found

    def _walk(self) -> list[tuple[str, Module]]:
        """Every module, under each of its paths."""
        return [(path, module) for path, module, _ in self._search("", (), [])]

    def _collect(
        self, choose: Callable[[Module, Members], Members], prefix: str = "", recurse: bool = True
    ) -> Members:
        """The chosen members of this module and of its descendants, under their dotted names."""
        found = self._search(prefix, (), []) if recurse else [(prefix, self, self._own_members())]
        return chosen_members(choose, found)

    def _state(self) -> dict[str, Tensor]:
        return dict(self._collect(_own_state))

    def named_modules(self) -> list[tuple[str, Module]]:
        """List (name, module) for this module and all its descendants."""
        return list(unique([(path[:-1], module) for path, module, _ in self._search("", (), [])]))

    def children(self) -> list[Module]:
        """The modules directly below this one."""
        return list({id(x): x for _, x in self._own_members() if isinstance(x, Module)}.values())

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """List (name, parameter) pairs. A shared parameter appears once, under its first name."""
        return list(unique(self._collect(own_parameters)))

    def parameters(self) -> list[Parameter]:
        """List the parameters of this module and of all its descendants, once each."""
        return [parameter for _, parameter in self.named_parameters()]

    def _visit_children(self, visit: Callable[[Module], object]) -> None:
        """Skips a child that is also an ancestor, which would make a cycle."""
        if not (children := list(self.children())):
            return
        token = _visiting.set(ancestors := (*_visiting.get(), id(self)))
        try:
            for child in children:
                if id(child) not in ancestors:
                    visit(child)
        finally:
            _visiting.reset(token)

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on all the modules below this one, children first, and then on it."""
        self._visit_children(lambda child: child.apply(function))
        function(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set training mode here and in all submodules. It affects dropout and batch norm."""
        if not isinstance(mode, (int, np.bool_)):
            raise TypeError(f"train only sets the mode: pass True or False, not {mode!r:.60}")
        self.training = bool(mode)
        self._visit_children(lambda child: child.train(mode))
        return self

    def eval(self) -> Self:
        """Set evaluation mode: dropout is off, and batch norm uses its running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every parameter's gradient to None, or to zeros if `set_to_none` is False."""
        for parameter in self.parameters():
            zero_grad(parameter, set_to_none)

    @no_grad()
    def to(
        self,
        *targets: DeviceLike | DTypeLike,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Move the parameters and buffers to a device, or convert the float ones, in place."""
        device, dtype = destination(targets, device, dtype)
        for x in self._state().values():
            moved = x.to(device=device, dtype=dtype if x.dtype.kind == "f" else None)
            if moved is not x:
                grad = pending_grad(x)
                replace_values(x, moved)
                x.grad = None if grad is None else grad.clone()
        return self

    def double(self) -> Self:
        """Convert the floating-point parameters and buffers to float64."""
        return self.to(np.float64)

    def cpu(self) -> Self:
        """Move the module to the CPU. On either CPU backend, this does nothing."""
        return self if all(x.device.on_host for x in self._state().values()) else self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """Move the module to the GPU with the index `device`, by default the first."""
        return self.to(f"cuda:{device or 0}")

    def _transposed_keys(self) -> set[str]:
        return {
            prefix + name for prefix, module in self._walk() for name in module._transposed_in_torch
        }

    def state_dict(self, *, layout: str | None = None) -> dict[str, Tensor]:
        """Return a dict with copies of the parameters and buffers, under their dotted names.

        `layout="torch"` gives a state for PyTorch, whose Linear weights are (out, in).
        """
        _check_layout(layout)
        state = {key: tensor(value) for key, value in self._state().items()}
        for key in self._transposed_keys() & state.keys() if layout == "torch" else ():
            # The class marks the layout, which the shape of a square weight would not show.
            state[key] = ForeignTensor(state[key].T, requires_grad=False)
        return state

    def load_state_dict(
        self, state: Mapping[str, Any], layout: str | None = None, *, strict: bool = True
    ) -> UnmatchedKeys:
        """Copy a `state_dict` into the module. If any value does not fit, raise and change nothing.

        `layout="torch"` takes a state from PyTorch, whose Linear weights are (out, in), and
        `layout="needle"` says that they are (in, out) already. With `strict=False`, keys that only
        one side has are skipped, and the result lists them as `missing_keys` and `unexpected_keys`.
        """
        _check_layout(layout)
        targets, state = self._state(), dict(state)
        for prefix, module in self._walk() if layout == "torch" else ():
            for name in module._absent_from_needle:
                state.pop(prefix + name, None)
        transposed = set() if layout == "needle" else self._transposed_keys()
        for key in sorted(transposed & state.keys() & targets.keys()):
            if layout == "torch":
                state[key] = np.asarray(state[key]).T
            elif _may_be_transposed(state[key], targets[key]):
                raise ValueError(
                    f"{key} does not come from needle's state_dict, and its shape "
                    f"{tuple(np.shape(state[key]))} fits PyTorch's layout; pass layout='torch' "
                    "if it is (out, in), or layout='needle' if it is (in, out)"
                )
        return load_into(targets, state, strict)

    def extra_repr(self) -> str:
        """Return the settings that `print(module)` shows in parentheses after the class name."""
        plain = {k: v for k, v in vars(self).items() if k != "training" and not k.startswith("_")}
        numbers = (int, float, str, tuple)
        shown = (k for k, v in plain.items() if isinstance(v, numbers) and not any(_members(k, v)))
        return ", ".join(f"{name}={plain[name]!r}" for name in shown)

    def _describe(self, ancestors: tuple[Module, ...]) -> str:
        lines = [
            f"({name}): {child._describe((*ancestors, self))}\n"
            for name, child in self._own_members()
            if isinstance(child, Module) and all(child is not m for m in (*ancestors, self))
        ]
        count = sum(parameter.numel() for parameter in self.parameters())
        inside = self.extra_repr() + ("\n" + indent("".join(lines), "  ") if lines else "")
        return f"{type(self).__name__}({inside})" + (f"  # {count:,} parameters" if count else "")

    def __repr__(self) -> str:
        return self._describe(())


def _call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for hook in module._hooks:
        if hook.function is not None and hook.runs_before:
            if hook.with_kwargs:
                args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
            elif (result := hook.function(module, args)) is not None:
                args = result if isinstance(result, tuple) else (result,)
    output = module.forward(*args, **kwargs)
    for hook in module._hooks:
        if hook.function is not None and not hook.runs_before:
            inputs = (args, kwargs) if hook.with_kwargs else (args,)
            if (result := hook.function(module, *inputs, output)) is not None:
                output = result
    return output


def functional_call(
    module: Module,
    parameters: dict[str, Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Call `module(*args, **kwargs)` with other values for some parameters and buffers.

    `parameters` maps dotted names to the values, which get the gradients. A tied weight is replaced
    under all its names. If the call updates a given buffer, the update appears in `parameters`.
    `args` is a tuple, or a single argument. The module may also be one of `needle.torch`.

    >>> from needle.nn import Linear
    >>> functional_call(Linear(1, 1), {"weight": [[2.0]], "bias": [1.0]}, tensor([3.0])).tolist()
    [7.0]
    """
    state = module._state()
    stand_ins = _stand_ins(state, parameters)
    originals = []
    try:
        for _, owner in unique(module._walk()):
            old = vars(owner)
            new = {name: _substituted(value, stand_ins) for name, value in old.items()}
            new = {name: value for name, value in new.items() if value is not old[name]}
            originals.append((owner, {name: old[name] for name in new}))
            owner._overwrite(new)
        result = module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
        for name, x in module._state().items():
            if name in parameters and x is not stand_ins[id(state[name])]:
                parameters[name] = x  # `forward` has assigned to it
        return result
    finally:
        for owner, attributes in originals:
            owner._overwrite(attributes)


def _stand_ins(state: dict[str, Tensor], given: dict[str, Any]) -> dict[int, Tensor]:
    """What takes the place of each tensor that is replaced, by that tensor's id."""
    if not isinstance(given, Mapping):
        raise TypeError("functional_call takes a dict, such as dict(module.named_parameters())")
    stand_ins: dict[int, Tensor] = {}
    first_names: dict[int, str] = {}
    for name, value in given.items():
        if name not in state:
            raise ValueError(
                f"functional_call: the module has no parameter or buffer {name!r}; "
                f"it has {', '.join(state) or 'none':.200}"
            )
        old, new = state[name], as_tensor(value, beside=state[name])
        if new.shape != old.shape:
            raise ValueError(f"functional_call: {name} has the shape {old.shape}, not {new.shape}")
        if given[first := first_names.setdefault(id(old), name)] is not value:
            raise ValueError(f"functional_call: {first} and {name} are tied; give only one of them")
        stand_ins[id(old)] = _in_graph_as(type(old), new) if isinstance(old, Parameter) else new
    return stand_ins


def _in_graph_as(kind: type[Parameter], x: Tensor) -> Parameter:
    """An alias that passes its gradient on to `x`, and that `self.parameters()` still lists."""
    node, alias = Depends()(x), object.__new__(kind)
    alias._adopt(node)
    alias.op, alias.inputs, alias.needs_input_grad = node.op, node.inputs, node.needs_input_grad
    alias._layout = x._layout
    return alias.requires_grad_(node.requires_grad)


def _substituted(value: Any, stand_ins: dict[int, Tensor]) -> Any:
    """`value`, with the stand-ins. Only a container that holds a replaced tensor is copied."""
    if type(value) in _PLAIN or not any(id(x) in stand_ins for _, x in _members("", value)):
        return value
    if isinstance(value, Tensor):
        return stand_ins[id(value)]
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(_substituted(x, stand_ins) for x in value)
    result = value.copy()
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        result[key] = _substituted(item, stand_ins)
    return result


def _check_layout(layout: str | None) -> None:
    if layout not in (None, "needle", "torch"):
        hint = f"; write strict={layout}" if isinstance(layout, bool) else ""
        raise ValueError(f"layout must be 'needle' or 'torch', not {layout!r}{hint}")


def _may_be_transposed(value: Any, target: Tensor) -> bool:
    ours = isinstance(value, Tensor) and not isinstance(value, ForeignTensor)
    return not ours and target.numel() > 1 and tuple(np.shape(value)) == target.shape[::-1]


class Layer(Module):
    """A built-in layer. On a wrong argument to its constructor, the error says how to call it."""

    def __init__(self) -> None:
        super().__init__()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("needle.nn."):  # a user's subclass may well take tensors
            _refuse_data(explains_arguments(cls))


def _refuse_data(cls: type[Layer]) -> None:
    """Catches `ReLU(x)` for `ReLU()(x)`."""
    init = cls.__init__
    hint = ". Pass weights as weight=" if "weight" in inspect.signature(init).parameters else ""

    @functools.wraps(init)
    def refusing(self: Layer, /, *args: Any, **kwargs: Any) -> None:
        if args and _is_data(args[0]):
            raise TypeError(
                f"{cls.__name__} is made from settings, not from a tensor; make it first, "
                f"as in layer = {cls.__name__}(...), and then call layer on the data{hint}"
            )
        init(self, *args, **kwargs)

    cls.__init__ = refusing  # type: ignore[method-assign, assignment]


def _is_data(x: object) -> bool:
    """A size may come as an array, as from `labels.max() + 1`, and so may a shape."""
    if isinstance(x, np.ndarray):
        return x.ndim > (x.dtype.kind in "iu")
    return isinstance(x, Tensor) and (x.ndim > 0 or x.dtype.kind == "f")
