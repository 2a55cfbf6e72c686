"""Ops with several outputs."""

import gc
import weakref

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.autograd import KernelOp
from needle.autograd.backward import chain_rule, youngest_first
from tests.helpers import close, identical, leaf


class SinCos(ndl.TensorOp):
    def compute(self, x):
        return np.sin(x), np.cos(x), np.argmax(x)

    def gradient(self, grads, node):
        sin, cos, _ = node.outputs
        return grads[0] * cos - grads[1] * sin


class KernelSinCos(KernelOp):
    def compute_on(self, device, arrays):
        return device.apply("sin", *arrays), device.apply("cos", *arrays)

    def gradient(self, grads, node):
        (dsin, dcos), (sin, cos) = grads, node.outputs
        return (0 if dsin is None else dsin * cos) - (0 if dcos is None else dcos * sin)


both = pytest.mark.parametrize("op", [SinCos(), KernelSinCos()], ids=repr)
VALUES = np.array([0.3, -1.2, 2.0])


@both
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1), (1, 1, 0)])
def test_any_of_the_outputs_can_be_differentiated_twice(op, used, backend):
    def f(x):
        outputs = op(x)
        return sum(outputs[i] ** 2 for i in used)

    assert ndl.gradcheck(f, VALUES)


def test_an_output_of_integers_is_outside_the_graph():
    sin, _, position = SinCos()(leaf(VALUES))
    assert sin.requires_grad and not position.requires_grad and position.item() == 2


@both
def test_the_courses_grad_has_a_graph_through_the_outputs(op, backend):
    x = ndl.Tensor(VALUES)
    op(x)[0].sum().backward()
    x.grad.sum().backward()
    close(x.grad, -np.sin(VALUES))


@both
def test_a_gradient_can_be_differentiated_by_an_output_that_its_rule_read(op):
    x = leaf(VALUES)
    sin, cos, *_ = op(x)
    (gradient,) = ndl.autograd.grad(sin.sum(), x, create_graph=True)
    close(ndl.autograd.grad((gradient * 3).sum(), cos)[0], [3, 3, 3])


@both
@pytest.mark.parametrize("in_graph", [False, True])
def test_an_output_that_was_changed_in_place_is_refused(op, in_graph):
    sin, cos, *_ = op(leaf(VALUES))
    with ndl.enable_grad() if in_graph else ndl.no_grad():
        cos *= 2
    with pytest.raises(RuntimeError, match="changed in place"):
        sin.sum().backward()


@both
def test_the_outputs_form_no_cycle_and_go_with_the_graph(op, native):
    gc.disable()
    try:
        sin, cos, *_ = op(leaf(VALUES))
        sin_values, node = weakref.ref(sin.cached_data), weakref.ref(sin.inputs[0])
        sin.sum().backward()
        del sin
        assert sin_values() is None
        with pytest.raises(RuntimeError, match="retain_graph"):
            cos.sum().backward()
        del cos
        assert node() is None
    finally:
        gc.enable()


@both
def test_jit_replays_them_and_their_gradients(op, replaying):
    def f(x):
        sin, cos, *_ = op(x * 2)
        return sin * cos

    inside, outside = ndl.jit(ndl.grad(lambda x: f(x).sum())), ndl.jit(f)
    for _ in range(5):
        x = ndl.randn(3, requires_grad=True)
        (expected,) = ndl.autograd.grad(f(x).sum(), x)
        identical(inside(x.detach()), expected)
        identical(ndl.autograd.grad(outside(x).sum(), x)[0], expected)
    assert inside.counts["replayed"] == outside.counts["replayed"] == 3


def test_the_short_backward_loop_of_the_docs_handles_them():
    x = leaf(np.random.randn(4, 3))
    loss = nn.SoftmaxLoss()(x, [0, 2, 1, 1])
    grads = {loss: ndl.tensor(1.0)}
    for node in youngest_first(loss):
        for source, part in chain_rule(node, grads[node]):
            grads[source] = grads[source] + part if source in grads else part
    loss.backward()
    identical(grads[x], x.grad)


def test_the_tools_name_the_op():
    class Roots(ndl.TensorOp):
        def compute(self, x):
            with np.errstate(invalid="ignore"):
                return np.cbrt(x), np.sqrt(x)

        def gradient(self, grads, node):
            return grads[0] + grads[1]

    x = leaf([-1.0, 2.0])
    loss = Roots()(x)[1].sum()
    assert ndl.explain(loss).startswith("Roots gave NaN at [0]")
    assert "Roots" in ndl.draw(loss) and "Tuple" not in ndl.draw(loss)
    with pytest.raises(FloatingPointError, match="Roots gave NaN"), ndl.detect_anomaly():
        Roots()(x)
    with pytest.raises(AssertionError, match="rule of Roots is wrong"):
        ndl.gradcheck(Roots(), np.array([1.0, 2.0]))
