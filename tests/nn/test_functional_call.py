import copy
from collections import OrderedDict, deque

import numpy as np
import pytest

import needle as ndl
import needle.torch
from needle import nn
from needle.utils import trees
from tests.helpers import REPLAYING, close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def mlp(library=ndl):
    layers = library.nn
    return layers.Sequential(layers.Linear(2, 3), layers.Tanh(), layers.Linear(3, 1)).double()


def maml_gradients(library, call, model, x, y):
    def loss(parameters, rows):
        return ((call(model, parameters, (x[rows],)) - y[rows]) ** 2).mean()

    slow = dict(model.named_parameters())
    grads = library.autograd.grad(loss(slow, slice(3)), list(slow.values()), create_graph=True)
    fast = {name: p - 0.5 * grad for (name, p), grad in zip(slow.items(), grads, strict=True)}
    loss(fast, slice(3, 6)).backward()
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("library", [ndl, needle.torch], ids=["ndl", "needle.torch"])
def test_a_maml_step_is_pytorchs(library, torch):
    theirs, ours, data = mlp(torch), mlp(library), [np.random.randn(6, n) for n in (2, 1)]
    state = {name: library.tensor(x.numpy()) for name, x in theirs.state_dict().items()}
    ours.load_state_dict(state, **({"layout": "torch"} if library is ndl else {}))
    expected = maml_gradients(torch, torch.func.functional_call, theirs, *map(torch.tensor, data))
    found = maml_gradients(library, nn.functional_call, ours, *map(library.tensor, data))
    for a, b in zip(found, expected, strict=True):
        close(a.T if library is ndl else a, b, 1e-12)


def test_a_transform_differentiates_by_the_given_parameters():
    model, x = mlp(), np.random.randn(4, 2)
    arrays = {name: p.numpy() for name, p in model.named_parameters()}
    assert ndl.gradcheck(lambda p: nn.functional_call(model, p, x), arrays)
    grads = ndl.grad(lambda p: nn.functional_call(model, p, x).sum())(arrays)
    assert all(p.grad is None for p in model.parameters())
    model(x).sum().backward()
    for name, p in model.named_parameters():
        close(grads[name], p.grad, 1e-12)


class Scattered(nn.Module):
    """One weight, in every kind of place."""

    def __init__(self):
        self.w = w = nn.Parameter(1.0)
        self.nested = [(w, "label"), OrderedDict(a=deque([w]))]
        self.listed = nn.ParameterList([w])
        self.late = lambda: self.w

    def forward(self, *, scale):
        places = self.nested[0][0], self.nested[1]["a"][0], self.listed[0], self.late()
        return scale * sum([*places, *self.parameters()])


def test_a_tied_weight_is_replaced_everywhere():
    model, w = Scattered(), leaf(2)
    before = dict(vars(model))
    for given in {"w": w}, {"listed.0": w}, {"w": w, "nested.0.0": w}:
        result = nn.functional_call(model, given, kwargs={"scale": 3})
        assert (result.item(), ndl.autograd.grad(result, w)[0].item()) == (30, 15)
    assert all(value is before[name] for name, value in vars(model).items())
    assert model(scale=1).item() == 5


@pytest.mark.parametrize("library", [ndl, needle.torch], ids=["ndl", "needle.torch"])
def test_buffers_that_are_given_are_updated_in_place_of_the_modules_own(library):
    class Counting(library.nn.BatchNorm1d):
        def forward(self, x):
            self.calls, self.own_calls = self.calls + 1, self.own_calls + 1
            return super().forward(x)

    model, x = Counting(2), library.rand(4, 2)
    for name in "calls", "own_calls":
        model.register_buffer(name, library.tensor(0))
    given = {"running_mean": library.zeros(2), "calls": library.tensor(10)}
    nn.functional_call(model, given, x)
    state = model.state_dict()
    close(given["running_mean"], 0.1 * x.mean(0))
    close(state["running_mean"], [0, 0])
    assert [y.item() for y in (given["calls"], state["calls"], state["own_calls"])] == [11, 0, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"v": 1.0}, "no parameter or buffer 'v'; it has w, "),
        ({"w": [1.0]}, r"w has the shape \(\), not \(1,\)"),
        ({"w": 1.0, "listed.0": 2.0}, "w and listed.0 are tied"),
        ([1.0], "takes a dict"),
        ({"w": 2.0}, "scale"),  # from inside the call
    ],
)
def test_an_error_leaves_the_module_as_it_was(given, message):
    model = Scattered()
    w = model.w
    with pytest.raises((ValueError, TypeError), match=message):
        nn.functional_call(model, given)
    assert list(map(id, model.parameters())) == [id(w)] and model(scale=1).item() == 5


@pytest.mark.parametrize("library", [ndl, needle.torch], ids=["ndl", "needle.torch"])
def test_jit_follows_changing_parameters(library, backend):
    model = mlp(library)

    def loss(parameters, x):
        return nn.functional_call(model, parameters, x).sin().sum()

    def adapted(parameters, x):
        grads = ndl.grad(loss)(parameters, x)
        return loss({name: p - grads[name] for name, p in parameters.items()}, x)

    for function in loss, ndl.grad(adapted):
        jitted = ndl.jit(function)
        for step in range(8):
            own = dict(model.named_parameters())
            given = {name: library.randn_like(own[name]) for name in ("0.weight", "2.bias")}
            with ndl.no_grad():
                model[2].weight.add_(0.1)
            if step == 4:
                model[0].bias = copy.deepcopy(model[0].bias).requires_grad_(False).add_(1)
            x = library.randn(4, 2).double()
            for a, b in zip(*(trees.leaves(f(given, x)) for f in (jitted, function)), strict=True):
                identical(a, b)
        assert jitted.counts["replayed"] == 4 * (backend in REPLAYING)
