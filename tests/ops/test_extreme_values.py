"""Values at the ends of their dtype's range give the right result, or an error."""

import itertools
import operator

import numpy as np
import pytest

import needle as ndl
from needle.nn import functional as F
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")
INF = np.inf
HUGE = np.array([2**64 - 1, 5, 2**63, 2**63 + 7], np.uint64)

# Each is written once, for numpy's arrays and for tensors.
NEED_INT64 = [
    lambda lib, a: a.max(),
    lambda lib, a: a.min(),
    lambda lib, a: a.argmax(),
    lambda lib, a: a.argmin(),
    lambda lib, a: a.sum(),
    lambda lib, a: a.prod(),
    lambda lib, a: a.cumsum(0),
    lambda lib, a: a > 5,
    lambda lib, a: a[0] <= a,
    lambda lib, a: a == -1,
    lambda lib, a: a != np.array([-1, 5, 0, 0], np.int8),
    lambda lib, a: a // 2,
    lambda lib, a: a % 7,
    lambda lib, a: abs(a),
    lambda lib, a: lib.sign(a),
    lambda lib, a: lib.maximum(a, a[1]),
    lambda lib, a: lib.clip(a, 0, 9),
    lambda lib, a: a.astype("int64"),
    lambda lib, a: lib.arange(10)[a],
]


@pytest.mark.parametrize("function", NEED_INT64)
def test_a_huge_uint64_is_never_taken_for_negative(function):
    with pytest.raises(ValueError, match=r"uint64 of 2\^63.*double"):
        function(ndl, ndl.tensor(HUGE))
    small = np.array([9, 5, 0, 7], np.uint64)
    assert function(ndl, ndl.tensor(small)).tolist() == function(np, small).tolist()


def test_a_huge_uint64_is_found_in_any_layout_and_in_a_replay():
    values = np.ones((300, 300), np.uint64)
    functions = [ndl.jit(f) for f in (lambda a: (a.T + 1) // 2, lambda a: a.T[::3].max(axes=0))]
    for function, _ in itertools.product(functions, range(3)):
        function(ndl.tensor(values))
    values[-1, -3] = 2**63
    for function in functions:
        with pytest.raises(ValueError, match="uint64"):
            function(ndl.tensor(values))


def test_a_huge_uint64_can_be_moved_converted_and_saved(tmp_path):
    a = ndl.tensor(HUGE)
    for op in operator.add, operator.sub, operator.mul, operator.eq, operator.ne:
        identical(op(a, a.flip(0)), op(HUGE, HUGE[::-1]))
    identical(ndl.cat([a, a])[[0, 6]], HUGE[[0, 2]])
    identical(a.sort().values, np.sort(HUGE))
    identical(a.double(), HUGE.astype(float))
    identical(ndl.tensor(np.array([1e19, 3])).to("uint64"), np.array([10**19, 3], np.uint64))
    ndl.save(a, tmp_path / "f")
    identical(ndl.load(tmp_path / "f"), HUGE)
    with pytest.raises(OverflowError, match="does not fit"):
        ndl.full(2, 2**64 - 1, dtype="uint64")


def value_and_gradient(loss, values, spelling):
    x = spelling(np.array(values))
    (result := loss(x)).backward()
    return result, x.grad


LEAVES = pytest.mark.parametrize("spelling", [ndl.Tensor, lambda a: leaf(a, dtype="float64")])
LABELS, SHARES = np.array([1, 9]), np.array([[0.25, 0.75, 0]])
LOG_SHARES = np.array([[*np.log([0.25, 0.75]), -INF]])


@LEAVES
@pytest.mark.parametrize(
    "loss",
    [
        lambda z, n: F.kl_div(z.log_softmax(), SHARES[:, :n], reduction="sum"),
        lambda z, n: F.kl_div(z.log_softmax(), LOG_SHARES[:, :n], reduction="sum", log_target=True),
        lambda z, n: F.kl_div(z.log_softmax(), (z * 2).softmax(), reduction="batchmean"),
        lambda z, n: F.cross_entropy(z, SHARES[:, :n]),
        lambda z, n: F.cross_entropy(z, (z * 2).softmax()),
        lambda z, n: F.cross_entropy(z, ndl.ones(1, n), [1.0, 2, 0][:n]),
    ],
)
def test_a_class_of_weight_zero_may_have_a_logit_of_minus_infinity(loss, spelling):
    value, grad = value_and_gradient(lambda z: loss(z, 3), [[1, 2, -INF]], spelling)
    expected, expected_grad = value_and_gradient(lambda z: loss(z, 2), [[1.0, 2]], spelling)
    close(value, expected)
    close(grad, np.pad(expected_grad.detach(), [(0, 0), (0, 1)]))


@LEAVES
@pytest.mark.parametrize("row", [[-INF, -INF], [INF, 0], [np.nan, 0]])
@pytest.mark.parametrize(
    "loss",
    [
        lambda z: F.cross_entropy(z, LABELS[: len(z)], ignore_index=9),
        lambda z: F.cross_entropy(z, LABELS[: len(z)], [2, 3], ignore_index=9, label_smoothing=0.1),
        lambda z: F.nll_loss(z.log_softmax(), LABELS[: len(z)], ignore_index=9),
        lambda z: F.cross_entropy(z, [1, 0][: len(z)], [0, 1]),
        lambda z: F.nll_loss(z.log_softmax(), [1, 0][: len(z)], [0, 1]),
        lambda z: F.cross_entropy(z, [1, 0][: len(z)], reduction="none")[0],
        lambda z: F.binary_cross_entropy_with_logits(
            z, ndl.ones_like(z), [[1], [0]][: len(z)], reduction="sum"
        ),
    ],
)
def test_a_row_that_does_not_count_gets_a_gradient_of_zero(loss, row, spelling):
    value, grad = value_and_gradient(loss, [[1, 2], row], spelling)
    expected, expected_grad = value_and_gradient(loss, [[1.0, 2]], spelling)
    close(value, expected)
    close(grad, np.pad(expected_grad.detach(), [(0, 1), (0, 0)]))


def test_a_correct_infinite_logit_costs_nothing_with_a_pos_weight():
    z = leaf([INF, -INF])
    (loss := F.binary_cross_entropy_with_logits(z, [1.0, 0.0], pos_weight=[2.0])).backward()
    assert (loss.item(), z.grad.tolist()) == (0, [0, 0])


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1], eps=1e-12),
    "rms": lambda x: F.rms_norm(x, x.shape[1], eps=1e-12),
    "group": lambda x: F.group_norm(x, 2, eps=1e-12),
    "batch": lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    "l2": F.normalize,
    "l3": lambda x: F.normalize(x, 3),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(5, 6), (1024, 128)])
@pytest.mark.parametrize(("dtype", "power"), [("float32", 67), ("float32", 110), ("float64", 900)])
def test_normalization_does_not_depend_on_the_scale(name, shape, dtype, power):
    values, seed = np.random.randn(2, *shape).astype(dtype)
    results = []
    for scale in 1, 2.0**power:
        x = leaf(values * scale, dtype=dtype)
        (y := NORMS[name](x)).backward(seed)
        results.append([y.detach().numpy(), x.grad.numpy() * scale])
    close(*results, 1e-5 if dtype == "float32" else 1e-9)


def test_normalization_reaches_the_largest_floats():
    x = ndl.tensor([[3e38, -3e38] * 4])
    for y in F.layer_norm(x, 8), F.rms_norm(x, 8):
        close(y, x.sign())
    for value in 3e38, *np.random.uniform(1e4, 1e20, 20):
        identical(F.layer_norm(ndl.full((1, 7), value), 7), ndl.zeros(1, 7))


@pytest.mark.parametrize("p", [2, 3, -2])
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e30), ("float32", 1e-30), ("float64", 1e300), ("f8", 1e-300)]
)
def test_a_norm_is_right_where_its_powers_are_out_of_range(p, dtype, scale):
    values = np.random.uniform(1, 2, (9, 11))
    for axis in 0, 1:
        norms = ndl.norm(ndl.tensor(values * scale, dtype), p, axis).numpy() / scale
        close(norms, np.linalg.norm(values, p, axis))


@pytest.mark.parametrize("largest", [5, 2**31 - 1, 2**31, 2**63 - 1])
@pytest.mark.parametrize("descending", [False, True])
def test_integers_of_any_size_sort_stably(largest, descending):
    values = [0, largest, -largest - 1, 3, largest, 0, -largest - 1]
    expected = sorted(range(7), key=values.__getitem__, reverse=descending)
    assert ndl.argsort(ndl.tensor(values), descending=descending).tolist() == expected


def test_a_negative_power_of_an_integer_is_never_rounded_to_zero(backend):
    assert (10 ** ndl.arange(3)).tolist() == [1, 10, 100]
    assert (
        (2.0 ** -ndl.arange(3)).tolist() == (ndl.tensor([1, 2, 4]) ** -1).tolist() == [1, 0.5, 0.25]
    )
    with pytest.raises(ValueError, match="negative power"):
        10 ** -ndl.arange(3)
    x = ndl.tensor([2, 4])
    with pytest.raises(ValueError, match="negative power"):
        x **= -1
    assert x.tolist() == [2, 4]
