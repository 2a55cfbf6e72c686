"""needle.torch gives PyTorch's values, dtypes and gradients, and tensors of its own class."""

import ast
import copy
from collections import OrderedDict

import numpy as np
import pytest

import needle as ndl
import needle.torch
from needle.utils import trees
from tests.helpers import close, identical, leaf
from tests.ops.op_table import CASES
from tests.torch.torch_snippets import SNIPPETS

SHAPES = {"x": (3, 4), "y": (3, 4), "v": (4,), "z": (2, 3, 4), "images": (2, 4, 6, 6)}


def scope_for(torch):
    rng = np.random.default_rng(0)

    def draw(shape, **options):
        return torch.tensor(rng.normal(size=shape), dtype=torch.float32, **options)

    def fixed(module):
        for p in module.parameters():
            p.data = draw(tuple(p.shape)) / 2
        return module

    def trained(make_optimizer):
        model = fixed(torch.nn.Linear(4, 2))
        optimizer = make_optimizer(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(draw((3, 4))).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    scope = {name: draw(shape, requires_grad=True) for name, shape in SHAPES.items()}
    scope |= dict(a=draw((3, 4)), i=torch.tensor([2, 0, 1]), mask=draw((3, 4)) > 0)
    scope |= dict(torch=torch, nn=torch.nn, F=torch.nn.functional, data=torch.utils.data)
    return scope | dict(np=np, copy=copy, OrderedDict=OrderedDict, fixed=fixed, trained=trained)


def outcome(torch, snippet):
    """The snippet's value, and the gradients of each tensor in it."""
    scope, (*statements, last) = scope_for(torch), ast.parse(snippet).body
    exec(compile(ast.Module(statements, []), "snippet", "exec"), scope)
    value = eval(compile(ast.Expression(last.value), "snippet", "eval"), scope)
    inputs = [scope[name] for name in SHAPES]

    def describe(y):
        if isinstance(y, dict):
            return [(key, describe(item)) for key, item in y.items()]
        if isinstance(y, list | tuple):
            return (list if isinstance(y, list) else tuple)(map(describe, y))
        if not isinstance(y, torch.Tensor):
            assert not isinstance(y, ndl.Tensor), "it lacks PyTorch's methods"
            return y
        if not y.requires_grad:
            return {"values": y.numpy()}
        seed = torch.linspace(1, 2, y.numel(), dtype=y.dtype).reshape(y.shape)
        grads = torch.autograd.grad(y, inputs, seed, retain_graph=True, allow_unused=True)
        pairs = zip(grads, inputs, strict=True)
        slopes = [(torch.zeros_like(x) if grad is None else grad).numpy() for grad, x in pairs]
        return {"values": y.detach().numpy(), "gradients": slopes}

    return describe(value)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("snippet", SNIPPETS, ids=lambda snippet: snippet[:50])
def test_a_snippet_gives_what_it_does_in_pytorch(snippet, torch, backend):
    if backend == "sealed" and "n += 1" in snippet:
        pytest.skip("numpy cannot share this device's memory")
    ours, theirs = outcome(needle.torch, snippet), outcome(torch, snippet)
    assert trees.map_leaves(lambda _: 0, ours) == trees.map_leaves(lambda _: 0, theirs)
    for number, (a, b) in enumerate(zip(trees.leaves(ours), trees.leaves(theirs), strict=True)):
        if isinstance(b, np.ndarray):
            assert a.dtype == b.dtype, number
            close(a, b, 2e-5, f"leaf {number}")
        else:
            assert a == (pytest.approx(b) if isinstance(b, float) else b), number


# PyTorch's scatter has another gradient where an index is repeated.
@pytest.mark.parametrize("case", [x for x in CASES if x.op != "scatter"], ids=lambda case: case.op)
def test_needles_own_ops_are_not_misled_by_pytorchs_methods(case):
    arrays = [np.random.uniform(*case.domain, shape) for shape in case.shapes[0]]
    plain = [leaf(array) for array in arrays]
    ours = [needle.torch.tensor(x, requires_grad=True) for x in plain]
    expected, result = case.function(*plain), case.function(*ours)
    assert type(result) is needle.torch.Tensor
    identical(result, expected)
    for y in result, expected:
        y.sum().backward()
    for x, same in zip(ours, plain, strict=True):
        identical(x.grad, same.grad)
