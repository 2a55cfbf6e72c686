"""A jitted function's result is one node of the graph."""

import gc
import weakref

import numpy as np
import pytest

import needle as ndl
from needle import nn
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("replaying")


def network():
    ndl.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


@pytest.mark.parametrize("calls", [1, 3])
def test_a_jitted_model_trains_as_the_plain_one_does(calls):
    def train(wrap):
        model = network()
        forward, optimizer = wrap(model), ndl.optim.SGD(model.parameters(), 0.1)
        for _ in range(8):
            x = ndl.randn(5, 3)
            for _ in range(calls):
                x = forward(x)
            (x * x).mean().backward()
            optimizer.step()
        return model.state_dict(), forward, forward(ndl.randn(5, 3))

    (expected, *_), (state, forward, x) = train(lambda f: f), train(ndl.jit)
    for key, value in state.items():
        close(value, expected[key], 1e-5)
    assert type(x.op).__name__ == "Replayed" and forward.counts["replayed"] >= 8 * calls - 4


@pytest.mark.filterwarnings("ignore:jit.*transform")
def test_it_is_right_to_any_order():
    w = leaf(2).double().detach().requires_grad_()
    f = ndl.jit(lambda x: (x * w).sin() * x)
    for _ in range(3):
        f(ndl.Tensor(1.0) * 1)
    for value in 0.5, 1.5, 2.5:
        derivatives = []
        for function in f, f.__wrapped__:
            x = ndl.Tensor(value)
            third = ndl.grad(ndl.grad(ndl.grad(function)))(x)
            first = ndl.grad(function)(x)
            w.grad = None
            first.backward()
            derivatives.append([third.item(), first.item(), w.grad.item()])
        close(*derivatives, 1e-12)


def test_a_course_style_gradient_has_a_graph_through_it():
    f = ndl.jit(lambda x: x**3 * x.exp())
    for value in range(5):
        results = []
        for function in f, f.__wrapped__:
            x = ndl.Tensor(float(value))
            function(x).backward()
            first = x.grad
            first.backward()
            results.append([first.item(), x.grad.item()])
        close(*results, 1e-12)
    assert f.counts["replayed"] == 3


def test_several_outputs_may_each_be_used_or_not():
    w = leaf([1, 2])
    f = ndl.jit(lambda x: {"h": (h := x * w), "square": x * x * w, "sign": h > 0, "same": [x]})
    for i in range(12):
        grads = []
        for function in f, f.__wrapped__:
            x, w.grad = leaf([i, 3]), None
            out = function(x)
            parts = [out["h"], out["square"], out["h"] + out["square"] * out["h"]]
            (parts[i % 3] + out["same"][0]).sum().backward()
            grads.append(ndl.cat([x.grad, w.grad]))
        close(*grads)
    assert f.counts["replayed"] == 10


@pytest.mark.filterwarnings("ignore:jit")
def test_a_result_that_another_comes_from_gets_its_whole_gradient():
    f = ndl.jit(lambda x: ((h := x * 2), h * 3))
    for _ in range(5):
        h, y = f(leaf(1))
        h.retain_grad()
        y.backward()
        close(h.grad, 3)


@pytest.mark.filterwarnings("ignore:jit")
def test_results_keep_their_own_places_in_the_graph():
    twice, apart = ndl.jit(lambda x: [x * 2] * 2), ndl.jit(lambda x, y: (x * 2, y * 2))
    for _ in range(5):
        a, b = twice(leaf(2))
        close(ndl.autograd.grad(a * b, a)[0], 8)
        y = leaf(2)
        assert ndl.autograd.grad(apart(leaf(1), y)[0], y, allow_unused=True)[0] is None


@pytest.mark.filterwarnings("ignore:jit")
def test_an_argument_that_comes_to_depend_on_another_is_followed():
    slope = ndl.jit(lambda x, y: ndl.autograd.grad(x * y, x)[0])
    for i in range(6):
        x = leaf(2)
        close(slope(x, (x if i > 3 else leaf(2)) * 3), 12 if i > 3 else 6)


def test_a_jitted_layer_is_still_part_of_its_model():
    model = nn.Sequential(ndl.jit(nn.Linear(1, 1)), ndl.jit(dropout := nn.Dropout())).eval()
    assert list(model.state_dict()) == ["0.weight", "0.bias"] and not dropout.training
    with pytest.raises(AttributeError, match="on the model"):
        model[1].p = 0


def test_flags_that_a_call_sets_on_its_argument_stay():
    f = ndl.jit(lambda x: (x.requires_grad_() ** 2).sum().backward())
    for i in range(5):
        f(x := ndl.tensor(float(i)))
        assert x.requires_grad and x.grad.item() == 2 * i
        f(np.ones(2))
    assert f.counts["replayed"] == 6


def test_a_weight_that_changes_before_backward_raises():
    w = leaf(3)
    f = ndl.jit(lambda x: x * w)
    for _ in range(4):
        y = f(leaf(2))
        w.data += 1
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()


def test_a_result_may_be_changed_in_place():
    f = ndl.jit(lambda x: x.exp())
    for _ in range(4):
        x = leaf(0)
        y = f(x)
        y += x
        y.backward()
        identical(x.grad, ndl.tensor(2.0))


def test_it_holds_nothing_once_the_result_is_dropped():
    model = network()
    forward = ndl.jit(model)
    gc.disable()
    try:
        for _ in range(5):
            x = ndl.randn(5, 3)
            forward(x).sum().backward()
        reference = weakref.ref(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_an_array_argument_may_be_refilled_before_the_backward_pass(step):
    layer = nn.Linear(2, 1)
    for function in ndl.jit(layer), ndl.jit(lambda x: layer(x[:1] * 1) / 2 + layer(x[0]) / 2):
        layer.zero_grad()
        buffer, loss = np.empty((1, 2 * step), "f")[:, ::step], 0
        for value in range(6):
            buffer[:] = value
            loss = loss + function(buffer).sum()
        loss.backward()
        assert layer.weight.grad.tolist() == [[15], [15]]
