"""`autograd.grad(outputs, inputs)`."""

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.autograd import grad
from tests.helpers import REPLAYING, close, identical, leaf, share_memory

pytestmark = pytest.mark.usefixtures("backend")


def test_it_gives_what_pytorch_gives(torch):
    def program(lib):
        grad, values = lib.autograd.grad, np.array([0.5, -1.0, 2.0])
        x, w, seed, unused = (lib.tensor(values * i, requires_grad=True) for i in range(1, 5))
        h = (x * w).sin()
        y = h * h * x
        total = y.sum() + h[0]
        first = grad([y, total, total], [h, x, y, x], [seed, None, None], create_graph=True)
        second = grad(sum((g * g).sum() for g in first), (w, seed, h), None, True, True)
        third = grad(second[0][1], [x, unused], retain_graph=True, materialize_grads=True)
        assert grad(total, [unused], retain_graph=True, allow_unused=True) == (None,)
        assert not third[0].requires_grad and x.grad is None and w.grad is None
        flat = grad(grad(x.relu().sum(), x, create_graph=True)[0].sum(), x)
        (first[1] ** 2).sum().backward()
        return *first, *second, *third, *flat, w.grad

    for ours, theirs in zip(program(ndl), program(torch), strict=True):
        close(ours, theirs, 1e-12)


def test_it_reaches_any_order():
    x = leaf(0.3, dtype="float64")
    y = x.sin()
    for order in range(1, 7):
        (y,) = grad(y, x, create_graph=True)
        close(y, np.sin(0.3 + order * np.pi / 2), 1e-12)


def test_it_leaves_every_grad_alone_and_shares_no_memory():
    a, b, seed = leaf([1, 2]), leaf([3, 4]), leaf([5, 6])
    a.grad = [7, 7]
    y = a + b
    y.retain_grad()
    for_a, for_b = grad(y, [a, b], seed)
    assert a.grad.tolist() == [7, 7] and b.grad is None and y.grad is None
    assert for_a.tolist() == for_b.tolist() == [5, 6] and not for_a.requires_grad
    assert not share_memory(for_a, for_b) and not share_memory(for_a, seed)


def test_what_lies_behind_an_input_may_have_changed():
    w = leaf(3)
    h = w * w
    with ndl.no_grad():
        w -= 1
    assert grad(h * h, h)[0].item() == 18


def test_it_differentiates_the_courses_grad():
    x = ndl.Tensor(3.0)
    (x**3).backward()
    assert grad(x.grad, x)[0].item() == 18 and x.grad.item() == 27
    (x**3 * leaf(1)).backward()
    with pytest.raises(RuntimeError, match="has no graph"):
        grad(x.grad, x, allow_unused=True)


def test_outputs_that_share_a_graph_share_one_pass():
    class Counted(ndl.TensorOp):
        def compute(self, x):
            return x

        def gradient(self, out_grad, node):
            calls.append(node)
            return out_grad

    calls, x = [], leaf(1)
    h = Counted()(x)
    assert grad([h * i for i in range(5)], x)[0].item() == 10 and len(calls) == 1


def test_a_gradient_penalty_trains_alike_under_jit(backend):
    def train(wrap):
        ndl.manual_seed(0)
        critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = ndl.optim.SGD(critic.parameters(), 0.1)

        @wrap
        def step(batch):
            x = batch.detach().requires_grad_()
            score = critic(x)
            (slope,) = grad(score, x, ndl.ones_like(score), create_graph=True)
            loss = score.mean() + (slope**2).sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, ndl.stack([step(ndl.randn(5, 3)) for _ in range(8)])

    (jitted, losses), (_, expected) = train(ndl.jit), train(lambda f: f)
    identical(losses, expected)
    assert (jitted.counts["replayed"] > 0) == (backend in REPLAYING)


def test_mistakes_name_the_fix():
    x = leaf([1, 2])
    y = (x * x).sum()
    for call, message in [
        (lambda: grad(x * x, x), r"\(2,\).*grad_outputs"),
        (lambda: grad(y, x[:1]), "input 0.*allow_unused"),
        (lambda: grad(y, [x, x.detach()]), "input 1.*requires_grad_"),
        (lambda: grad(grad(y, x)[0].sum(), x), "output 0.*create_graph"),
        (lambda: grad([y, y], x, [None]), "1 grad_outputs for 2 outputs"),
        (lambda: grad(x * x, x, ndl.ones(3)), r"\(2,\).*\(3,\)"),
        (lambda: grad(ndl.sin, x), r"ndl\.grad"),
        (lambda: grad(y, []), "at least one input"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()


def test_an_output_that_was_changed_through_a_view_is_refused():
    def f(x):
        y = x * 1
        y[:1].mul_(3)
        return y

    x = leaf([1, 2])
    for differentiate in (
        lambda: ndl.autograd.grad(f(x), x, ndl.ones(2)),
        lambda: ndl.jacobian(f)(x),
        lambda: ndl.jvp(f, (x,), (x,)),
    ):
        with pytest.raises(RuntimeError, match="through another view"):
            differentiate()
