import numpy as np
import pytest
from helpers import close, leaf

import needle as ndl
from needle import nn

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
    def step(slope):
        (w * slope).backward()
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
