import numpy as np
import pytest

import needle as ndl
from needle import nn
from tests.helpers import as_numpy, close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(
    ("logits", "label", "loss", "grad"),
    [
        ([1000, 0], 1, 1000, [1, -1]),
        ([3e7, 3e7], 0, 0.693147, [-0.5, 0.5]),
        ([0, -np.inf], 0, 0, [0, 0]),
    ],
)
def test_large_logits_do_not_overflow(logits, label, loss, grad):
    z = leaf([logits])
    result = nn.SoftmaxLoss()(z, ndl.tensor([label]))
    result.backward()
    close(result, loss)
    close(z.grad, [grad])
    close(-ndl.logsoftmax(z)[0, label], loss)


def test_saturated_functions_stay_finite():
    for function, expected in (ndl.sigmoid, [0, 1]), (ndl.tanh, [-1, 1]):
        x = leaf([-200, 200])
        function(x).backward()
        close(function(x), expected)
        close(x.grad, [0, 0])
    x = leaf([-200, 0])
    losses = nn.BCEWithLogitsLoss(reduction="none")(x, ndl.ones(2))
    losses.backward()
    close(losses, [200, 0.693147])
    close(x.grad, [-1, -0.5])


def test_long_sums_stay_accurate():
    x = ndl.full((500_000, 2), 0.3)
    close(x.sum(0), [150_000] * 2, 1e-5)
    close(x.T.clone().sum(1), [150_000] * 2, 1e-5)
    close(x.mean(), 0.3)
    close(ndl.full((1_000_000,), 0.1, dtype="float64").sum(), 100_000, 1e-15)


def test_variance_does_not_cancel():
    x = ndl.tensor([[30000.0, 30001, 30002]])
    close(nn.LayerNorm(3)(x), [[-1.2247, 0, 1.2247]], 1e-3)
    close(nn.BatchNorm1d(1)(x.T).T, [[-1.2247, 0, 1.2247]], 1e-3)
    close(x.var(), 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_is_never_swallowed(dtype):
    for position in range(37):
        values = np.ones(37, dtype)
        values[position] = np.nan
        x = ndl.tensor(values)
        for result in x.relu(), x.maximum(0), ndl.minimum(2, x), x.clip(0, 2):
            close(result, values)
        columns = ndl.stack([x] * 37, 1)
        for result in (
            x.max(),
            x.min(),
            x.sum(),
            columns.max(axis=0)[position],
            columns.min(axis=0)[0],
        ):
            close(result, np.nan)
        assert x.argmax().item() == columns.argmax(0)[position].item() == position


def test_moments_skip_the_subnormals_and_the_callers_arithmetic_does_not():
    w = leaf([1])
    optimizer = ndl.optim.Adam([w])

    @ndl.jit
    def step(grad):
        (w * grad).backward()
        optimizer.step()

    for i in range(900):
        step(np.float32([i == 0]))
        moment = optimizer.state[w]["exp_avg"].item()
        assert moment == 0 or moment >= np.finfo("f").tiny
    assert moment == 0
    assert np.float32(1e-38) / 10 > 0
    assert (ndl.tensor(1e-38) / 10).item() > 0


def test_logsumexp_of_infinities_and_of_nothing():
    close(
        ndl.logsumexp([[-np.inf, -np.inf], [np.inf, 0], [1e4, 1e4]], 1),
        [-np.inf, np.inf, 1e4 + np.log(2)],
    )
    close(ndl.logsumexp(ndl.zeros(0)), -np.inf)
    close(ndl.softmax([[0, np.inf], [0, -np.inf]]), [[np.nan, np.nan], [1, 0]])


def derivatives(function, x):
    """The value, the gradient of its sum, and the gradient of that gradient's squares."""
    grad = ndl.grad(lambda x: function(x).sum())
    return function(x), grad(x), ndl.grad(lambda x: (grad(x) ** 2).sum())(x)


@pytest.fixture(params=["eager", "jit"])
def differentiate(request):
    def run(function, values, dtype="float32"):
        x = ndl.tensor(values, dtype)
        if request.param == "eager":
            return derivatives(function, x)
        jitted = ndl.jit(lambda x: derivatives(function, x))
        for _ in range(3):
            jitted(ndl.randn(x.shape, dtype=dtype))
        return jitted(x)

    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("value", [0, 2, 0.1, 3e38])
def test_equal_values_have_no_spread_and_no_slope(value, dtype, differentiate):
    for result in differentiate(ndl.std, [value] * 7, dtype):
        assert not result.any()
    with ndl.detect_anomaly():
        x = ndl.full((7,), value, dtype=dtype)
        assert x.var().item() == x.std().item() == 0


def test_a_padding_row_can_be_normalized(differentiate):
    def standardised(x):
        return (x - x.mean(1, True)) / (x.std(1, keepdim=True) + 0.5) * [1, 2, 3]

    _, grad, curvature = differentiate(standardised, [[0, 0, 0], [1, 2, 4]])
    close(grad[0], [-2, 0, 2])
    assert np.isfinite(as_numpy(curvature)).all()


@pytest.mark.parametrize(
    ("size", "dtype"),
    [*((x, "float32") for x in (1e20, 2e38, 1e-30)), (1e300, "float64"), (1e-300, "float64")],
)
def test_std_is_right_where_the_variance_is_out_of_range(size, dtype, differentiate):
    value, grad, _ = differentiate(lambda x: x.std(1), [[size, -size], [1, -1]], dtype)
    close(as_numpy(value) / [size, 1], [2**0.5] * 2)
    close(grad, [[0.5**0.5, -(0.5**0.5)]] * 2)


def test_var_overflows_only_if_its_result_does():
    close(ndl.var([1e19, -1e19] * 50, correction=0), 1e38)
    close(ndl.var([3e38, -3e38]), np.inf)


def test_spreads_of_integers_of_one_value_and_of_none():
    identical(ndl.std(np.uint8([2, 4, 4, 4, 5, 5, 7, 9]), correction=0), np.float32(2))
    for values in 3.0, [3.0], [], [1, np.nan], [1, np.inf]:
        close(ndl.std(values), np.nan)


def test_a_fully_masked_row_sends_no_gradient_through_logsumexp(differentiate):
    value, grad, curvature = differentiate(lambda x: x.logsumexp(1), [[-np.inf] * 2, [0, 0]])
    close(value, [-np.inf, np.log(2)])
    close(grad, [[0, 0], [0.5, 0.5]])
    close(curvature, np.zeros((2, 2)))


def test_an_infinite_logit_costs_nothing_if_it_is_right(differentiate):
    loss, targets = nn.BCEWithLogitsLoss(reduction="none"), ndl.tensor([0.0, 1, 1, 0, 0])
    logits = [-np.inf, np.inf, -np.inf, np.inf, np.nan]
    value, grad, curvature = differentiate(lambda z: loss(z, targets), logits)
    close(value, [0, 0, np.inf, np.inf, np.nan])
    close(grad, [0, 0, -1, 1, np.nan])
    close(curvature, [0, 0, 0, 0, np.nan])


def test_a_confident_logit_keeps_its_small_loss():
    losses = nn.BCEWithLogitsLoss(reduction="none")(ndl.tensor([-20.0, 20]), ndl.tensor([0, 1]))
    close(losses / np.exp(-20), [1, 1])


@pytest.mark.parametrize("side", ["min", "max"])
def test_a_limit_of_nan_gives_nan(side):
    x = ndl.tensor([5.0, 5.0])
    close(x.clip(**{side: np.nan}), [np.nan] * 2)
    for kind in list, np.array, ndl.tensor:
        close(x.clip(**{side: kind([np.nan, 5])}), [np.nan, 5])


def test_padding_never_takes_a_pools_gradient(differentiate):
    _, grad, _ = differentiate(lambda x: ndl.max_pool2d(x, 2, 2, 1), [[[[-np.inf]]]])
    close(grad, [[[[1]]]])


@pytest.mark.parametrize("settings", [(3, 1, 1), (5, 2, 2), ((3, 4), 1, (0, 2)), (3, 1, 1, 2)])
def test_masked_pixels_are_pooled_as_in_pytorch(settings, torch):
    values = np.float32(np.where(np.random.rand(2, 2, 6, 7) < 0.9, -np.inf, 1))
    ours, theirs = leaf(values), torch.tensor(values, requires_grad=True)
    ndl.max_pool2d(ours, *settings).sum().backward()
    torch.nn.functional.max_pool2d(theirs, *settings).sum().backward()
    close(ours.grad, theirs.grad)


def adam_path(rule, dtype, eps, grads):
    w = leaf([0], dtype=dtype)
    optimizer = rule([w], lr=0.1, eps=eps, weight_decay=0)

    @ndl.jit
    def step(grad):
        (w * grad).backward()
        optimizer.step()
        return w.detach().clone()

    return [step(np.array([grad], dtype)).item() for grad in grads]


@pytest.mark.parametrize("rule", [ndl.optim.Adam, ndl.optim.AdamW])
@pytest.mark.parametrize(
    ("dtype", "eps", "size"),
    [("float32", 1e-30, 1e-18), ("float32", 0, 1e-18), ("float64", 1e-200, 1e-153)],
)
def test_adam_with_a_tiny_eps_ignores_the_gradients_scale(rule, dtype, eps, size):
    grads = np.array([1.0, 0, 0, -2, 0, 1])
    path = adam_path(rule, dtype, eps, grads * size)
    close(path[0], -0.1)
    close(path, adam_path(rule, dtype, 1e-8, grads))


def test_adam_does_not_leap_when_a_square_underflows():
    assert -0.1 <= adam_path(ndl.optim.Adam, "float32", 1e-30, [1e-25])[0] < 0


def test_rand_stays_below_one():
    ndl.manual_seed(30)
    assert np.float32(np.random.random_sample(630_000)).max() == 1
    ndl.manual_seed(30)
    assert ndl.rand(630_000).max().item() < 1


def test_a_draw_must_fit_its_dtype():
    for draw in ndl.rand, ndl.randn, ndl.init.xavier_uniform, ndl.init.kaiming_normal:
        for dtype in "int64", "bool":
            with pytest.raises(TypeError, match=f"{dtype} cannot hold.*randint"):
                draw(3, 3, dtype=dtype)
    for low, high, dtype in (0, 256, "uint8"), (0, 2, "bool"), (-(2**24), 2**24 + 1, "float32"):
        assert ndl.randint(low, high, (3,), dtype=dtype).dtype == dtype
        for bounds in (low - 1, high), (low, high + 1):
            with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
                ndl.randint(*bounds, (3,), dtype=dtype)


def test_the_mean_of_large_integers_does_not_wrap_round():
    identical(ndl.mean([2**62] * 4), np.float32(2**62))
