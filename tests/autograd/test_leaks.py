"""No gradient is lost unseen on the way to numpy, pandas, scipy, math or a list."""

import cmath
import collections
import logging
import math
import statistics

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
import scipy.stats

import needle as ndl
from needle import nn
from tests.helpers import close, host_only, identical, leaf

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("error::UserWarning")]


def each(**calls):
    return pytest.mark.parametrize("call", calls.values(), ids=calls)


def assigned(key, value):
    array = np.zeros(2)
    array[key] = value
    return array


@each(
    sum_of_list=lambda w: np.sum([w[0], w[1]]),
    mean_of_list=lambda w: np.mean([w, w]),
    array=np.array,
    asarray=np.asarray,
    unwrap=np.unwrap,
    dot=lambda w: np.eye(2).dot(w),
    assignment=lambda w: assigned(slice(None), w),
    scalar_type=lambda w: np.float32(w[0]),
    masked=np.ma.array,
    times_series=lambda w: w * pd.Series([1.0, 2.0]),
    series_times=lambda w: pd.Series([1.0, 2.0]) * w[0],
    frame=lambda w: pd.DataFrame({"w": w}),
    logsumexp=scipy.special.logsumexp,
    bessel=scipy.special.j0,
    logpdf=scipy.stats.norm.logpdf,
    sparse=lambda w: scipy.sparse.eye_array(2) @ w,
    full=lambda w: ndl.full(2, w[0]),
)
def test_an_implicit_array_raises_only_if_a_gradient_would_be_lost(call):
    w = leaf([1, 2])
    with pytest.raises((RuntimeError, TypeError), match=r"would drop .*gradient.*numpy\(\)"):
        call(w)
    expected = call(w.numpy())
    close(call(w.detach()), expected)
    with ndl.no_grad():
        close(call(w), expected)


@each(
    augmented=lambda a, w: a.__iadd__(w),
    out=lambda a, w: np.multiply(w, 2, out=a),
    at=lambda a, w: np.add.at(a, [0, 1], w),
    copyto=np.copyto,
    put=lambda a, w: np.put(a, [0, 1], w),
)
def test_a_refused_write_leaves_the_array_as_it_was(call):
    array = np.zeros(2)
    with pytest.raises(TypeError, match="would drop"):
        call(array, leaf([1, 2]))
    assert not array.any()


def test_what_asks_for_values_or_gives_no_floats_stays_quiet(tmp_path):
    w = leaf([1, 2])
    assert w.numpy().tolist() == w.tolist() == [w[0].item(), int(w[1])] == [1, 2]
    assert np.allclose(w, [1, 2]) and np.array_equal(w, w) and np.isfinite(w).all()
    assert np.argmax(w) == 1 and np.shape(w) == np.zeros_like(w).shape == (2,)
    ndl.save({"w": w}, tmp_path / "w")
    identical(ndl.load(tmp_path / "w")["w"], w)


@host_only
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_dlpack_exports_no_tracked_tensor(library):
    other, w = pytest.importorskip(library), leaf([1, 2])
    with pytest.raises(RuntimeError, match="detach"):
        other.from_dlpack(w)
    identical(other.from_dlpack(w.detach()), w)


def test_a_plot_of_tracked_losses_names_the_fix():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    with pytest.raises(RuntimeError, match=r"detach\(\)"):
        axes.plot([leaf(1), leaf(2)])


@each(
    float=float,
    math=math.sin,
    complex=complex,
    cmath=cmath.exp,
    fmean=lambda x: statistics.fmean([x, x]),
    element=lambda x: assigned(0, x)[0],
)
def test_an_implicit_float_raises_inside_a_transform_and_warns_outside(call):
    def f(x):
        return x * abs(call(x))

    for transform in ndl.grad, ndl.hessian, lambda f: lambda x: ndl.jvp(f, [x], [1.0]):
        with pytest.raises((RuntimeError, ValueError)) as raised:
            transform(f)(1.0)
        # numpy raises an error of its own from the one that it met in an assignment.
        assert "would drop its gradient" in str(raised.value.__cause__ or raised.value)
    with pytest.warns(UserWarning, match=r"would drop its gradient.*item\(\)"):
        assert call(leaf(1)) == call(1.0)
    with ndl.no_grad():
        assert call(leaf(1)) == call(1.0)
    close(ndl.grad(lambda x: x * abs(call(x.detach())))(1.0), abs(call(1.0)))


def test_the_warning_points_at_the_users_line():
    with pytest.warns(UserWarning) as heard:
        float(leaf(1))
        np.sum(ndl.Tensor([1, 2]))
    assert [warning.filename for warning in heard] == [__file__] * 2


def test_formatting_for_a_log_is_quiet(caplog):
    def logged(x):
        logging.getLogger().warning("%.1f", x)
        assert "%.1f %d" % (x, x) == f"{x:.1f} {int(x)}" == "2.0 2"  # noqa: UP031
        return x * x

    logged(leaf(2))
    assert ndl.grad(logged)(2.0).item() == 4
    assert caplog.messages == ["2.0", "2.0"]


@each(
    tensor=ndl.tensor,
    course=ndl.Tensor,
    typed=ndl.FloatTensor,
    parameter=nn.Parameter,
    nested=lambda xs: ndl.tensor([(0.0, 1.0), xs]),
    deque=lambda xs: ndl.tensor(collections.deque(xs)),
    operand=lambda xs: ndl.ones(2) * xs,
    reduced=ndl.sum,
    stacked=lambda xs: ndl.stack([xs, xs]),
)
def test_a_list_of_tracked_tensors_is_an_error_that_names_stack(call):
    with pytest.raises((RuntimeError, TypeError), match="stack"):
        ndl.jacobian(lambda x: call([x[0] * x[1], x[0]]))(np.array([1.0, 2.0]))
    with ndl.no_grad():
        close(call([leaf(2), leaf(1)]), call([2.0, 1.0]))


def test_the_courses_labels_still_index_but_warn():
    labels, rows = ndl.Tensor([1, 0]), np.array([5.0, 7.0])
    with pytest.warns(UserWarning, match="would drop its gradient"):
        identical(rows[labels], rows[::-1])
    with pytest.raises(RuntimeError, match="would drop its gradient"):
        np.asarray(labels, float)
    assert rows[ndl.Tensor([False, True])] == rows[ndl.Tensor(1)] == 7
    assert np.argmax(labels) == 0


@pytest.mark.parametrize("key", [1, [1], [[1]], [1, 2], True, [False, True, False]], ids=str)
def test_a_tensor_indexes_an_array_as_an_array_does(key):
    array = np.arange(12).reshape(3, 4)
    identical(array[ndl.tensor(key)], array[np.array(key)])


def test_only_a_scalar_stands_for_a_python_integer():
    assert "abc"[ndl.tensor(1)] == "b"
    with pytest.raises(TypeError, match=r"\(1,\); use int"):
        range(ndl.tensor([1]))
    assert ndl.arange(4)[ndl.tensor([1]) : ndl.tensor([3])].tolist() == [1, 2]


@each(
    grad=ndl.grad,
    hessian=ndl.hessian,
    vjp=lambda f: lambda ps: ndl.vjp(f, ps),
    jvp=lambda f: lambda ps: ndl.jvp(f, [ps], [ps]),
    gradcheck=lambda f: lambda ps: ndl.gradcheck(f, ps),
    without_graph=lambda f: ndl.no_grad()(ndl.grad(f)),
)
def test_a_transform_refuses_a_function_that_goes_round_its_argument(call):
    model, x = nn.Linear(2, 1), ndl.ones(1, 2)
    for f in (
        lambda ps: model(x).sum(),
        lambda ps: (x @ ps[0] + model.bias).sum(),
        lambda ps: ndl.grad(lambda x: model(x).tanh().sum())(x).sum(),
    ):
        with pytest.raises(ValueError, match=r"autograd\.grad\(outputs, inputs\)"):
            call(f)(model.parameters())


def test_a_derivative_that_is_really_zero_is_no_error():
    x, w = leaf(2), leaf(3)
    assert ndl.grad(lambda x: w * w)(x).item() == 0
    assert [g.item() for g in ndl.grad(lambda a, b: a * a, (0, 1))(x, x)] == [4, 0]
    assert [g.item() for g in ndl.grad(lambda a, b: b * b, (0, 1))(x, x * 2)] == [0, 8]
    assert ndl.hessian(lambda y: y * x)(x).item() == 0


def test_nested_transforms_of_plain_values_give_a_plain_result():
    mixed = ndl.grad(lambda a: ndl.grad(lambda y: (a * y) ** 2)(3.0))(2.0)
    assert np.asarray(mixed) == 24


@pytest.mark.parametrize("convert", [ndl.FloatTensor, ndl.from_numpy])
def test_a_constructor_for_arrays_refuses_a_tracked_tensor(convert):
    x = ndl.tensor([1.0], requires_grad=True)
    with pytest.raises(RuntimeError, match="drop its gradient"):
        convert(x)
    assert convert(x.detach()).item() == 1
