import copy
import pickle

import numpy as np
import pytest

import needle as ndl
import needle.torch
from needle import nn
from tests.helpers import close, identical, leaf

# Each runs on needle.torch and on PyTorch, and leaves what to compare in `seen`.
PROGRAMS = """
x.register_hook(seen.append); (x * x + x).sum().backward(); x.grad.zero_()
x.register_hook(lambda g: g * 2); x.register_hook(lambda g: g + 1); x.sum().backward()
x.register_hook(lambda g: g.mul_(0)); (x + x.exp()).sum().backward()
y = x.exp(); y.register_hook(torch.relu); y.retain_grad(); y.sin().sum().backward(); seen += [y.grad]
y = x * 1; y.register_hook(seen.append); y.relu_().register_hook(seen.append); y.sum().backward()
y = x * 1; handle = y.register_hook(seen.append); y.mul_(3); handle.remove(); y.sum().backward()
x.register_hook(seen.append); torch.nn.functional.softmax(x, 0)[0].backward()
x.register_hook(lambda g: g * 2); torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].sum().backward()
m.register_forward_hook(lambda m, args, y: seen.extend([*args, y])); m(x); m.forward(x)
m.register_forward_hook(lambda m, args, y: y * 2); m(x).sum().backward()
m.register_forward_pre_hook(lambda m, args: -args[0]); m(x).sum().backward()
m.register_forward_hook(lambda *a: a[2] + 1); m.register_forward_hook(lambda *a: a[2] * 2, prepend=True); seen += [m(x)]
m.register_forward_pre_hook(lambda m, a, k: ((k["input"] * 2,), {}), with_kwargs=True); seen += [m(input=x)]
m.register_forward_hook(lambda m, a, k, y: seen.append(k["input"]), with_kwargs=True); m(input=x)
h = m.register_forward_hook(lambda *a: (seen.append(a[2]), h.remove())[1]); m(x); m(x); h.remove()
""".strip().splitlines()  # noqa: E501


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
def test_hooks_act_as_pytorchs_do(source, torch):
    def run(library):
        library.manual_seed(0)
        x, m, seen = library.randn(3, requires_grad=True), library.nn.Linear(3, 2), []
        exec(source, dict(torch=library, x=x, m=m, seen=seen))
        assert all(type(y) is library.Tensor for y in seen)
        return [*seen, x if x.grad is None else x.grad]

    for ours, theirs in zip(run(needle.torch), run(torch), strict=True):
        close(ours, theirs, 1e-5)


def test_the_courses_leaf_has_hooks_in_a_second_pass_too():
    x, seen = ndl.Tensor(2.0), []
    x.register_hook(lambda grad: seen.append(grad.item()))
    (x**3).backward()
    x.grad.backward()
    assert seen == [12, 12]


def test_wrong_uses_are_refused():
    with pytest.raises(RuntimeError, match="does not require a gradient"):
        ndl.ones(2).register_hook(print)
    with pytest.raises(TypeError, match="a hook is a function"):
        nn.ReLU().register_forward_hook(None)
    for result in 1.0, np.ones(2), ndl.ones(1):
        (x := leaf([1, 2])).register_hook(lambda grad, result=result: result)
        with pytest.raises(TypeError, match=r"tensor of shape \(2,\)"):
            x.sum().backward()


def doubled(module, args, output):
    return output * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_has_hooks_of_its_own(duplicate):
    first = nn.ReLU()
    first.handle = first.register_forward_hook(doubled)
    second, x = duplicate(first), ndl.ones(())
    assert second(x) == 2
    second.handle.remove()
    assert (first(x), second(x)) == (2, 1)


def test_jit_follows_a_modules_hooks(native):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), ndl.randn(3, 2)
    jitted = ndl.jit(model)

    def check():
        before = jitted.counts["replayed"]
        for _ in range(4):
            identical(jitted(x), model(x))
        assert jitted.counts["replayed"] > before

    check()
    for module in model, model[0]:
        with module.register_forward_hook(doubled):
            check()
        check()


@pytest.mark.filterwarnings("ignore:jit")
def test_jit_skips_no_hook_that_has_a_side_effect(native):
    model, seen = nn.Linear(2, 2), []
    jitted = ndl.jit(model)
    model.register_forward_hook(lambda *args: seen.append(args[2]))
    for _ in range(6):
        jitted(ndl.randn(3, 2))
    assert len(seen) == 6


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("place", ["weight", "argument", "inside"])
@pytest.mark.parametrize("jits_backward", [False, True])
def test_jit_skips_no_hook_of_a_tensor(place, jits_backward, native):
    model, seen, inside = nn.Linear(2, 2), [], False
    optimizer = ndl.optim.SGD(model.parameters(), 0.1)

    def loss_of(x):
        y = model(x)
        if inside:
            y.register_hook(seen.append)
        return y.sum()

    def step(x):
        forward(x).backward()
        optimizer.step()

    forward, run = (loss_of, ndl.jit(step)) if jits_backward else (ndl.jit(loss_of), step)
    for i in range(12):
        x = ndl.randn(3, 2, requires_grad=place == "argument")
        if i >= 6 and place == "argument":
            x.register_hook(seen.append)
        if i == 6 and place == "weight":
            model.weight.register_hook(seen.append)
        inside = i >= 6 and place == "inside"
        run(x)
    assert len(seen) == 6
