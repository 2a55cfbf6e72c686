"""Inputs that are large or oddly laid out, and so take other paths than those of the op table."""

import copy
import pickle

import numpy as np
import pytest

import needle as ndl
import needle.torch as ours
from needle.nn import functional as F
from needle.ops.indexing import ScatterAdd
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("native")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def agrees(torch, function, *arrays, tolerance=1e-4):
    """The value and the gradients, often enough that the last come from plans."""

    def run(lib):
        inputs = [lib.from_numpy(a).requires_grad_(a.dtype.kind == "f") for a in arrays]
        y = function(lib, *inputs)
        grad = lib.from_numpy(normal(*y.shape)).to(y.dtype)
        return y, *lib.autograd.grad(y, [x for x in inputs if x.requires_grad], grad)

    first, *_, last = (run(ours) for _ in range(35))
    for unplanned, planned, expected in zip(first, last, run(torch), strict=True):
        identical(planned, unplanned)
        close(planned, expected, tolerance)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("channels", [2, 16, 37])
@pytest.mark.parametrize("geometry", [(3, 1, 1, 1), (5, 2, 2, 1), (3, 1, 0, 2), (1, 1, 0, 1)])
def test_depthwise_convolution(torch, layout, channels, geometry):
    size, *settings = geometry
    agrees(
        torch,
        lambda lib, *inputs: lib.nn.functional.conv2d(*inputs, *settings, groups=channels),
        layout(normal(3, channels, 13, 14)), normal(channels, 1, size, size), normal(channels),
    )  # fmt: skip


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("groups", [1, 3, 12])
def test_group_norm(torch, layout, groups):
    agrees(
        torch,
        lambda lib, x, *affine: lib.nn.functional.group_norm(x, groups, *affine),
        layout(normal(8, 12, 20, 20) + 3), normal(12), normal(12) + 1,
        tolerance=1e-3,
    )  # fmt: skip


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray])
def test_gather_and_scatter(torch, dim, layout):
    index = layout(np.random.default_rng(0).integers(7, size=(7, 9, 1100)))
    a, values = layout(normal(8, 9, 1200)), normal(7, 9, 1100)
    agrees(torch, lambda lib, a, index: a.gather(dim, index), a, index)
    agrees(torch, lambda lib, a, index, b: a.scatter_add(dim, index, b), a, index, values)
    expected = torch.tensor(a).scatter(dim, torch.tensor(index), torch.tensor(values))
    identical(ndl.scatter(a, dim, ndl.from_numpy(index), values), expected)


@pytest.mark.parametrize("key", [lambda i: i, lambda i: (..., i), lambda i: (slice(None), i, i)])
def test_lists_of_indices(torch, key):
    index = np.random.default_rng(0).integers(-20, 20, size=700)
    agrees(torch, lambda lib, a, index: a[key(index)], normal(20, 30, 40), index)


def test_a_scatter_with_a_late_bad_index_writes_nothing():
    a, index = ndl.zeros(5), np.arange(3000) % 5
    index[-1] = 5
    with pytest.raises(IndexError, match="index 5"):
        a[index] = 1
    assert a.tolist() == [0] * 5


def test_many_reads_of_a_column_make_one_scatter(monkeypatch):
    calls, compute_on = [], ScatterAdd.compute_on
    monkeypatch.setattr(ScatterAdd, "compute_on", lambda *a: calls.append(1) or compute_on(*a))
    x = leaf(np.ones((3, 50)))
    sum(x[:, [t]].sum() * t for t in range(50)).backward()
    assert x.grad.tolist() == [[*range(50)]] * 3 and len(calls) == 1


@pytest.mark.parametrize("is_causal", [False, True])
def test_long_attention(torch, is_causal):
    agrees(
        torch,
        lambda lib, *x: lib.nn.functional.scaled_dot_product_attention(*x, is_causal=is_causal),
        normal(1, 2, 600, 4), normal(1, 2, 530, 4), normal(1, 2, 530, 3),
    )  # fmt: skip


def test_long_attention_with_a_mask(torch):
    agrees(
        torch,
        lambda lib, *x: lib.nn.functional.scaled_dot_product_attention(*x),
        normal(520, 4), normal(70, 4), normal(70, 3), normal(1, 70) > 0,
    )  # fmt: skip


@pytest.mark.parametrize("classes", [63, 64, 1001])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray])
def test_cross_entropy_of_many_classes(torch, classes, layout):
    logits, labels = layout(normal(5, classes) * 30), np.array([0, classes - 1, -100, 7, 7])
    logits[:, 3] = -np.inf
    agrees(torch, lambda lib, *x: lib.nn.functional.cross_entropy(*x), logits, labels)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_scans(torch, dim, name):
    values = 1 + normal(43, 45) / 4
    values[5, 5] = values[5, 9] = values[9, 5] = values[0, 20] = 0
    agrees(torch, lambda lib, x: getattr(x, name)(dim), values)


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_keeps_equal_values_in_order(torch, descending):
    values = np.float32([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, 1e-45, -1e-45])
    a = np.random.default_rng(0).choice(values, (50, 60))
    for dim in 0, 1:
        expected = torch.tensor(a).argsort(dim=dim, descending=descending, stable=True)
        identical(ndl.argsort(a, dim, descending), expected)


def test_a_large_draw_has_the_numbers_of_np_random():
    values = ndl.randn(501, 301)
    np.random.seed(0)
    identical(values, np.random.randn(501, 301).astype(np.float32))


def test_dropout_gives_its_gradient_the_same_mask():
    x = ndl.from_numpy(channels_last(np.ones((4, 8, 9, 9), np.float32))).requires_grad_()
    y = F.dropout(x, 0.5)
    y.backward(ndl.ones(y.shape))
    identical(x.grad, y)
    assert 0.9 < y.mean().item() < 1.1


@pytest.mark.parametrize("size", [4, 30])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_convolution_of_few_pixels_and_of_many(torch, name, stride, size):
    def convolve(lib, x, w):
        return getattr(lib.nn.functional, name)(x, w, None, stride, 1)

    x, w = normal(3, 20, size, size), normal(20, 20, 3, 3)
    agrees(torch, convolve, x.astype(float), w.astype(float), tolerance=1e-10)


@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 16, 17])
@pytest.mark.parametrize("name", ["sum", "amax", "amin", "logsumexp"])
def test_reductions_of_short_rows(torch, name, length):
    agrees(torch, lambda lib, x: getattr(lib, name)(x, 1), normal(203, length))


@pytest.mark.parametrize("exponent", [-1, -0.5, 0.5, 1, 3])
def test_simple_powers(torch, exponent):
    agrees(torch, lambda lib, x: x**exponent, np.abs(normal(40, 9)) + 0.5)


@pytest.mark.parametrize("scale", [1e-6, 0.1, 1, 1e6])
def test_floats_divide_with_remainder_as_in_numpy(scale):
    a = np.concatenate([normal(5000) * 100, np.arange(-500, 500, dtype=np.float32) / 10])
    b = np.concatenate([normal(5000, 1)[:, 0], np.full(1000, 0.1, np.float32)]) * np.float32(scale)
    np.testing.assert_array_equal((ndl.tensor(a) % ndl.tensor(b)).numpy(), a % b)
    np.testing.assert_array_equal((ndl.tensor(a) // ndl.tensor(b)).numpy(), a // b)


@pytest.mark.parametrize("restore", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_every_draw_of_a_copied_generator_follows_its_seed(restore):
    def draws(generator):
        generator.manual_seed(3)
        return [draw((5,), generator=generator).tolist() for draw in (ours.rand, ours.randn)]

    assert draws(restore(ours.Generator())) == draws(ours.Generator())


def test_normal_draws_are_normal():
    values = ours.randn(400_001, generator=ours.Generator().manual_seed(0)).numpy()
    moments = [np.mean(values.astype(float) ** k) for k in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.05)
    assert abs(np.mean(values[:1000] * values[1:1001])) < 0.1


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("whole", [0, 1, 2])
@pytest.mark.parametrize("count", [1, 2])
def test_vectors_of_indices_after_whole_axes(torch, whole, count, layout):
    def pick(lib, x, *vectors):
        return x[(*[slice(None)] * whole, *vectors)]

    vectors = np.array([2, -1, 2, 0]), np.array([1, 1, 1, -3])
    agrees(torch, pick, layout(normal(3, 4, 5, 6)), *vectors[:count])


@pytest.mark.parametrize("values", [1.5, normal(5), normal(3, 1), normal(3, 5), normal(1, 3, 5)])
def test_assignment_to_vectors_of_indices(values):
    expected, (i, j) = normal(3, 4, 5), np.array([[2, 0, 2], [1, -1, 1]])
    a = ndl.tensor(expected)
    a[ndl.tensor(i), ndl.tensor(j)] = expected[i, j] = values
    np.testing.assert_array_equal(a.numpy(), expected)


@pytest.mark.parametrize("name", ["cat", "stack"])
@pytest.mark.parametrize("count", [1, 3, 20])
def test_joining_a_tensor_to_itself(torch, name, count):
    agrees(torch, lambda lib, x: getattr(lib, name)([x, x.T] * count, 1), normal(6, 6))


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[0, 1], :, 0],
        np.s_[0, :, [0, 1]],
        np.s_[[0, 1], ..., -1],
        np.s_[[True, False, True], 1:, 2],
    ],
    ids=str,
)
@pytest.mark.parametrize("base_has_graph", [False, True])
def test_assignment_where_a_slice_parts_a_list_from_an_integer(torch, key, base_has_graph):
    def assign(lib, x, value):
        y = x * 1 if base_has_graph else lib.zeros(x.shape)
        y[key] = value
        y[key] += value * 2
        return y * x

    agrees(torch, assign, normal(3, 4, 5), normal(1))


def test_a_fractional_norm_counts_tiny_values(torch):
    agrees(torch, lambda lib, x: x.norm(0.5), np.array([1e-20, 1e30], np.float32))


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 5)])
@pytest.mark.parametrize("padding", [None, 2, -1])
def test_embedding(torch, shape, padding):
    indices = np.asarray(np.random.default_rng(0).integers(0, 4, shape).T)
    agrees(
        torch, lambda lib, w, i: lib.nn.functional.embedding(i, w, padding), normal(4, 6), indices
    )


@pytest.mark.parametrize("name", ["scatter_", "scatter_add_"])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_scatter_in_place_may_read_its_own_target(name, dim):
    a, index = ndl.tensor(normal(30, 30)).T, np.random.default_rng(0).integers(0, 30, (30, 20))
    expected = getattr(a, name[:-1])(dim, index, a.T)
    assert getattr(a, name)(dim, index, a.T) is a
    identical(a, expected)
    index[-1, -1] = 30
    with pytest.raises(IndexError, match=f"{name[:-1]}: index 30"):
        getattr(a, name)(dim, index, 1.0)
    identical(a, expected)
