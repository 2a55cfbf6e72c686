"""Changes in place have PyTorch's values and gradients, or raise."""

import gc
import weakref

import numpy as np
import pytest

import needle as ndl
from needle.ops.binary import Multiply
from needle.ops.inplace import overwrite
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def aliases_in_a_list(lib, w):
    heads = [w * 1, w * 2]
    for h in heads:
        h += w * w
    return heads[0] * heads[1]


def a_recurrence(lib, w):
    out = lib.zeros(4, 3, dtype=w.dtype)
    out[0] = w
    for i in range(1, 4):
        out[i] = (out[i - 1] + w).tanh()
    return out


def a_column(lib, w):
    y = w[:, None] * w
    y[:, 0] += w
    y[1] *= 2
    return y * y


def repeated_indices(lib, w):
    y = w * 1
    y[[0, 2]] = w[:2] ** 2
    y[[0, 1]] += w[1:]
    return y * w


def a_mask(lib, w):
    y = w * w
    y[w > 0] = w[0]
    return y


def every_operator(lib, w):
    y = w * w + 1
    y += w
    y -= 0.5
    y /= 2
    z = y + 0
    z *= 3
    return z.add_(w).sub_(1).div_(4) * y


def a_copy_into_a_constant(lib, w):
    y = lib.ones(2, 3, dtype=w.dtype)
    y.copy_(w.exp())
    y[0].detach().zero_()
    return y + 0


def a_value_used_before_and_after(lib, w):
    y = w * w
    before = y + 1
    y += w
    return before * y


def overwritten(lib, w):
    y = w * w
    return y.fill_(2) * w + (w * 3).zero_()


def a_relu_in_place(lib, w):
    y = (w * w - 1).tanh() * 2
    return lib.nn.ReLU(inplace=True)(y) * w + y


def a_power(lib, w):
    y = alias = w * 2
    y **= 2
    return alias


def a_detached_alias(lib, w):
    base = lib.ones(3, dtype=w.dtype)
    alias = base.detach()
    alias += w
    return alias * base


PROGRAMS = [
    aliases_in_a_list,
    a_recurrence,
    a_column,
    repeated_indices,
    a_mask,
    every_operator,
    a_copy_into_a_constant,
    a_value_used_before_and_after,
    overwritten,
    a_relu_in_place,
    a_power,
    a_detached_alias,
]
W = np.array([0.5, -1.0, 2.0])


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_two_derivatives_are_pytorchs(program):
    torch = pytest.importorskip("torch")

    def ours(w):
        return (program(ndl, w) ** 2).sum()

    def theirs(w):
        return (program(torch, w) ** 2).sum()

    w = torch.tensor(W)
    close(ours(leaf(W).double()), theirs(w).numpy())
    close(ndl.grad(ours)(ndl.tensor(W)), torch.autograd.functional.jacobian(theirs, w).numpy())
    close(ndl.hessian(ours)(ndl.tensor(W)), torch.autograd.functional.hessian(theirs, w).numpy())


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("program", PROGRAMS)
def test_they_are_the_same_under_jit(program):
    def gradient(w):
        w = w.clone().requires_grad_()
        (program(ndl, w) ** 2).sum().backward()
        return w.grad

    inside, outside = ndl.jit(gradient), ndl.jit(lambda w: program(ndl, w))
    for i in range(4):
        expected = gradient(ndl.tensor(W + i))
        identical(inside(ndl.tensor(W + i)), expected)
        w = ndl.tensor(W + i, requires_grad=True)
        (outside(w) ** 2).sum().backward()
        close(w.grad, expected)


def test_every_name_for_a_tensor_sees_the_change():
    w, b = leaf([1, 2]), leaf([10, 10])
    heads = [w * 1, w * 2]
    for h in heads:
        h += b
    total = sum(h.sum() for h in heads)
    total.backward()
    assert (total.item(), b.grad.tolist()) == (49, [2, 2])


def test_of_values_for_one_index_only_the_last_gets_a_gradient():
    w, y = leaf([1, 2, 3]), ndl.zeros(2)
    y[[0, 0, 1]] = w
    y.sum().backward()
    assert (y.tolist(), w.grad.tolist()) == ([2, 3], [0, 1, 1])


def test_a_change_through_a_view_makes_the_others_raise():
    w, out = leaf([1, 2]), ndl.zeros(2, 2)
    with pytest.raises(RuntimeError, match="another view"):
        for row in out:
            row += w
        out.sum()
    base = w * 1
    view = base[:1]
    base += w
    with pytest.raises(RuntimeError, match="another view"):
        view * 2


def test_new_data_does_not_hide_a_change_through_a_view():
    w = leaf([1, 2])
    y = w * 1
    y[:1].add_(w[0])
    with pytest.raises(RuntimeError, match="another view"):
        y.data = ndl.zeros(2)


@pytest.mark.parametrize(
    "copy",
    [
        ndl.flip,
        lambda x: x * 1,
        lambda x: x**1,
        lambda x: ndl.cat([x]),
        lambda x: ndl.stack([x]),
        lambda x: ndl.pad(x, [(0, 0)] * 4),
        lambda x: x.sum(0),
        lambda x: x.mean(0),
        lambda x: x.max(axes=0),
        lambda x: x[[0]],
        lambda x: ndl.max_pool2d(x, 1),
        lambda x: ndl.avg_pool2d(x, 1),
    ],
)
def test_what_pytorch_copies_is_no_view(copy):
    x = ndl.ones(1, 1, 2, 2)
    copy(x).zero_()
    assert x.sum().item() == 4


def test_a_value_that_a_rule_needs_is_kept_or_missed():
    w = leaf([1, 2])
    y = w * 1
    square = y * y
    y += 1
    square.sum().backward()
    close(w.grad, [2, 4])
    square = y * y
    y[0] = 5
    with pytest.raises(RuntimeError, match="changed in place"):
        square.sum().backward()


@pytest.mark.parametrize(
    "change", [lambda w: w.add_(1), lambda w: w[0].mul_(2), lambda w: w.T.__setitem__(0, 1)]
)
def test_a_leaf_and_its_views_refuse(change):
    w = leaf([[1, 2]])
    with pytest.raises(RuntimeError, match="no_grad"):
        change(w)
    close(w, [[1, 2]])


def test_an_update_through_data_leaves_a_weight_usable():
    w, target = ndl.Tensor([1.0, 2.0]), leaf([0, 0]).double().detach().requires_grad_()
    for _ in range(3):
        (w * w).sum().backward()
        w.data -= 0.25 * w.grad
        target.data.copy_(0.5 * w + 0.5 * target)
        target.data[0] += 0 * w[0]
    close(w * 1, [0.125, 0.25])
    close(target * 1, [0.1875, 0.375])
    assert w.op is None and target.op is None
    stale = w * w
    w.data += w
    with pytest.raises(RuntimeError, match="changed in place"):
        stale.sum().backward()


def test_a_changed_tensor_is_freed_without_the_garbage_collector():
    w, out = leaf([1, 2]), ndl.zeros(3, 2)
    gc.disable()
    try:
        for i in range(3):
            out[i] = out[i - 1] + w
        out += out.sum()
        reference = weakref.ref(out)
        del out
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("changed", ["input", "result"])
def test_a_composite_refuses_values_that_were_changed_through_a_view(changed):
    x = ndl.randn(2, 3, requires_grad=True) * 1
    y = ndl.nn.functional.gelu(x) if changed == "input" else x.softmax(1)
    view = (x if changed == "input" else y).reshape(-1).mul_(2)
    with pytest.raises(RuntimeError, match="through another view"):
        (y if changed == "input" else view).sum().backward()


def test_a_planned_write_reads_an_overlapping_operand_as_it_was():
    for _ in range(40):
        x = ndl.arange(1.0, 9.0).reshape(4, 2)
        expected = x.numpy() * x.numpy()[0]
        overwrite(Multiply(), x, x[0])
        assert x.tolist() == expected.tolist()


def test_a_write_reads_indices_that_it_changes_as_they_were():
    x = ndl.tensor([1, 2, 0])
    x[x] = ndl.tensor([5, 6, 7])
    assert x.tolist() == [7, 5, 6]


def test_a_write_of_another_shape_or_of_fractions_changes_nothing():
    x = ndl.tensor([1, 2])
    with pytest.raises(TypeError, match="floating point"):
        overwrite(Multiply(), x, 0.5)
    with pytest.raises(ValueError, match=r"shape \(2, 2\) into the shape \(2,\)"):
        overwrite(Multiply(), x, ndl.tensor([[1], [2]]))
    assert x.tolist() == [1, 2]
