"""`backward()` frees the graph as it goes, and a copy or a user's op drops no gradient."""

import copy
import weakref

import numpy as np
import pytest

import needle as ndl
import needle.torch as torch
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from tests.helpers import close, leaf

pytestmark = pytest.mark.usefixtures("backend")
libraries = pytest.mark.parametrize("lib", [ndl, torch], ids=["needle", "torch"])


@libraries
@pytest.mark.parametrize("function", [lambda w: (w * w).exp(), lambda w: w + 1])
def test_a_loss_that_is_kept_holds_no_activation(lib, function):
    w, total, losses, activations = lib.ones(3, requires_grad=True), 0, [], []
    for _ in range(3):
        h = function(w)
        activations.append(weakref.ref(h))
        total += (loss := h.sum() + h.mean())
        del h
        loss.backward()
        losses.append(loss)
    assert [h() for h in activations] == [None] * 3
    close(total, 3 * losses[0].item())


def test_an_activation_goes_before_the_pass_reaches_the_layers_below():
    class Watch(Listener):
        def wrap_rule(self, rule):
            alive.append(sum(h() is not None for h in activations))
            return rule

    y, activations, alive = leaf(1), [], []
    for _ in range(4):
        activations.append(weakref.ref(y := y.sin()))
    y = y * 2
    with listening(Watch()):
        y.backward()
    assert alive == [4, 4, 3, 2, 1]


@libraries
def test_a_second_pass_needs_retain_graph(lib):
    w = lib.ones(1, requires_grad=True)
    h = w * w
    y = (h * 3).sum()
    y.backward(retain_graph=True)
    y.backward()
    for again in y, h.sum() + w.sum():
        with pytest.raises(RuntimeError, match="retain_graph"):
            again.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        lib.autograd.grad(y + w.sum(), w)
    close(w.grad, [12])


def test_retain_grad_keeps_the_graph_but_not_in_pytorchs_style():
    for lib in ndl, torch:
        h = lib.ones(1, requires_grad=True) * 2
        h.retain_grad()
        (y := h * h).backward()
        close(h.grad, [4])
        assert bool(y.inputs) == (lib is ndl)


def test_the_courses_data_do_not_keep_a_parameters_graph():
    y = ndl.Tensor(2.0) * leaf(1)
    y.backward()
    assert y.inputs == ()


@libraries
def test_a_view_of_a_leaf_that_is_made_before_a_loop_serves_every_pass(lib):
    x = lib.ones(2, requires_grad=True)
    points = lib.cat([x.reshape(-1, 1).double(), (1 - x)[:, None].double() + 1], 1).T
    for _ in range(3):
        (points * points * lib.tensor([[2.0], [1.0]])).sum().backward()
    close(x.grad, [6, 6])


def test_autograd_grad_frees_when_asked_or_in_pytorchs_style():
    for lib, options in (ndl, {"retain_graph": False}), (torch, {}):
        w, v = (lib.ones(1, requires_grad=True) for _ in range(2))
        y = w.exp() * (other := v * v)
        lib.autograd.grad(y, w, create_graph=True)
        lib.autograd.grad(y, w, **options)
        close(lib.autograd.grad(other, v)[0], [2])
        with pytest.raises(RuntimeError, match="retain_graph"):
            lib.autograd.grad(y, w)


def test_draw_and_explain_say_that_the_graph_is_gone():
    loss = leaf([-1]).log().sum()
    loss.backward()
    for text in ndl.draw(loss), ndl.explain(loss * 2):
        assert "graph is gone: backward() has freed it" in text


def test_a_loop_of_assignments_keeps_no_copy_of_the_gradient_for_each():
    class Watch(Listener):
        def computed(self, op, inputs, node):
            if node.shape == out.shape:
                buffers.append(weakref.ref(node.device.owner(node._array)))
                most.append(len({id(x()) for x in buffers if x() is not None}))

    x, out, buffers, most = leaf(np.ones((2, 50))), ndl.zeros(2, 50), [], []
    for t in range(50):
        out[:, t] = x[:, t] + 1
    with listening(Watch()):
        out.sum().backward()
    close(x.grad, np.ones((2, 50)))
    assert max(most) < 8


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_result_stays_in_the_graph(duplicate):
    w = leaf(3)
    (duplicate(w * w) + w).backward()
    close(w.grad, 7)
    close(ndl.grad(lambda x: duplicate(x) * x)(w.detach()), 6)
    twin = duplicate(w)
    (twin * 2).backward()
    close([w.grad.item(), twin.grad.item()], [7, 9])


class Exp(ndl.TensorOp):
    def compute(self, x):
        return np.exp(x)


class StoresResult(Exp):
    def compute(self, x):
        self.out = np.exp(x)
        return self.out

    def gradient(self, out_grad, node):
        return out_grad * self.out


class FillsBuffer(StoresResult):
    def __init__(self):
        self.out = np.zeros(())

    def compute(self, x):
        return np.exp(x, out=self.out)


class ReadsArray(Exp):
    def gradient(self, out_grad, node):
        return out_grad * ndl.Tensor(node.numpy())


class ReadsNumber(Exp):
    def gradient(self, out_grad, node):
        return out_grad * node.item()


@pytest.mark.parametrize("kind", [StoresResult, FillsBuffer, ReadsArray, ReadsNumber])
def test_a_rule_with_floats_from_outside_the_graph_has_no_second_derivative(kind):
    op = kind()
    close(ndl.grad(op)(1.0), np.e)
    with pytest.raises(RuntimeError, match=f"{kind.__name__} has only a first derivative"):
        ndl.grad(ndl.grad(op))(1.0)
    op(x := ndl.Tensor(1.0)).backward()
    with pytest.raises(RuntimeError, match="only a first derivative"):
        x.grad.backward()


def test_masks_and_settings_leave_every_order_right():
    class Relu(ndl.TensorOp):
        def __init__(self):
            self.gain = np.array(2.0)

        def compute(self, x):
            self.mask = x > 0
            return x * self.mask * self.gain

        def gradient(self, out_grad, node):
            again = ndl.Tensor(node.inputs[0].numpy() > 0, dtype="float64", requires_grad=False)
            return out_grad * self.mask * again * self.gain.item()

    assert ndl.gradcheck(lambda x: Relu()(x) ** 3, np.array([1.0, -1.0]))
    close(ndl.jvp(StoresResult(), (1.0,), (2.0,))[1], 2 * np.e)
