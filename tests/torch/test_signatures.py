"""Each public signature in needle.torch, beside PyTorch's.

needle may take fewer arguments, or take one only by name: the call then raises. But an argument
that both take by position has the same place, and one that both name has the same default.
"""

import importlib
import inspect
from types import ModuleType

import needle.torch

# Arguments that have PyTorch's place and meaning, under a name of needle's.
SYNONYMS = {
    "input": {"a", "x", "logits", "prediction", "indices", "self", "tensor"},
    "other": {"b"},
    "target": {"labels"},
    "dim": {"axes", "axis"},
    "dims": {"axes"},
    "size": {"shape"},
    "fn": {"function"},
    "state_dict": {"saved"},
    "param_group": {"entries"},
    "keepdim": {"keepdims"},
    "sequential": {"modules"},
    "tensor": {"a"},
    "split_size": {"sizes"},
    "split_size_or_sections": {"sizes"},
}
# Defaults that mean the same, though they are written differently.
SAME_DEFAULTS = {
    "p=2",  # "fro"
    "dim=(-2, -1)",  # a list
    "indexing='ij'",  # None
    "generator=None",  # the default generator
    "activation=relu",  # PyTorch's relu
    "ignore_index=None",  # in the signature of needle's loss, which is then given -100
}


def public(ours, theirs, path="torch"):
    """Every function, class and method, with its path and PyTorch's of that name."""
    for name in ours.__all__:
        mine = getattr(ours, name)
        if isinstance(mine, ModuleType) and not hasattr(theirs, name):
            if name != "tensorboard":  # which PyTorch imports only if that is installed
                yield from public(mine, importlib.import_module(f"{path}.{name}"), f"{path}.{name}")
        elif isinstance(mine, ModuleType):
            yield from public(mine, getattr(theirs, name), f"{path}.{name}")
        elif callable(mine) and mine.__module__.startswith("needle."):
            if path.startswith("torch.utils.data.") and not hasattr(theirs, name):
                continue  # each of these files stands for all of utils.data
            other = getattr(theirs, name)  # so no name is made up
            yield f"{path}.{name}", mine, other
            for method in set(dir(mine)) & set(dir(other)) if isinstance(mine, type) else ():
                if method[0] != "_" and inspect.isfunction(getattr(mine, method)):
                    yield f"{path}.{name}.{method}", getattr(mine, method), getattr(other, method)


def arguments(function):
    """The names that go by position, and the defaults. What passes `*args` on is looked through."""
    is_class = isinstance(function, type)
    chain = [vars(base).get("__init__") for base in function.__mro__] if is_class else [function]
    places, defaults, passes_on = [], {}, True
    for link in filter(inspect.isfunction, chain):
        parameters = list(inspect.signature(link).parameters.values())[is_class:]
        named = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        named[:0] = [None for p in parameters if p.kind is p.POSITIONAL_ONLY]
        if passes_on:
            places += named[len(places) :]
            passes_on = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty} | defaults
        if not passes_on and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return places, defaults


def overloads(torch, path, function):
    """PyTorch's forms of a function. Those written in C++ are read from its table of operators."""
    if inspect.isfunction(function) or isinstance(function, type):
        places, defaults = arguments(function)
        is_recurrent = places[:2] == ["mode", "input_size"]  # whose base is given the mode
        if path.endswith(".RNN"):
            places.insert(4, "nonlinearity")
        yield places[is_recurrent:], defaults
    elif operator := getattr(
        torch.ops.aten, path.replace("linalg.", "linalg_").rpartition(".")[2], None
    ):
        for name in operator.overloads():
            given = getattr(operator, name)._schema.arguments
            places = [a.name for a in given if not a.kwarg_only]
            yield places, {a.name: a.default_value for a in given if a.has_default_value()}


def misfits(ours, theirs):
    (places, defaults), (their_places, their_defaults) = ours, theirs
    for a, b in zip(places, their_places, strict=False):
        b = "input" if b == "self" else b
        if None not in (a, b) and a != b and a not in SYNONYMS.get(b, ()):
            yield f"{a} for {b}"
    for name in sorted(defaults.keys() & their_defaults.keys()):
        a, b = defaults[name], their_defaults[name]
        is_repeated = isinstance(b, list) and set(b) == {a}  # for each axis
        written = f"{name}={getattr(a, '__name__', repr(a))}"
        if (a or None) != (b or None) and not is_repeated and written not in SAME_DEFAULTS:
            yield written


def test_arguments_have_pytorchs_places_and_defaults(torch):
    found, compared = {}, set()
    for path, ours, theirs in public(needle.torch, torch):
        forms = [list(misfits(arguments(ours), form)) for form in overloads(torch, path, theirs)]
        if forms:
            compared.add(path)
            if all(forms):
                found[path] = min(forms, key=len)
    assert len(compared) > 1000
    assert {"torch.nn.Conv2d", "torch.optim.SGD", "torch.Tensor.var", "torch.topk"} <= compared
    assert found == {}


def test_the_comparison_sees_through_to_needles_own_arguments(torch):
    ours = arguments(needle.torch.optim.AdamW)
    assert list(misfits(ours, arguments(torch.optim.Adam))) == ["weight_decay=0.01"]
    assert "betas for momentum" in misfits(ours, arguments(torch.optim.SGD))
