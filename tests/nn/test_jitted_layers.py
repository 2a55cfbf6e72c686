"""A layer under jit, differentiated from outside, has the gradients of the plain layer."""

import pytest

import needle as ndl
from needle import nn
from needle.utils import trees
from tests.helpers import close

LAYERS = [
    (lambda: nn.Linear(4, 3), (2, 4)),
    (lambda: nn.LayerNorm(4), (2, 4)),
    (lambda: nn.RMSNorm(4), (2, 4)),
    (lambda: nn.GroupNorm(2, 4), (2, 4, 3)),
    (lambda: nn.BatchNorm1d(4), (5, 4)),
    (lambda: nn.BatchNorm1d(4).eval(), (5, 4)),
    (lambda: nn.Sequential(nn.Linear(4, 3), nn.GELU("tanh")), (2, 4)),
    (lambda: nn.Conv2d(2, 3, 2), (1, 2, 3, 3)),
    (lambda: nn.RNNCell(4, 3), (2, 4)),
    (lambda: nn.GRUCell(4, 3), (2, 4)),
    (lambda: nn.LSTMCell(4, 3), (2, 4)),
    (lambda: nn.GRU(4, 3), (5, 2, 4)),
    (lambda: nn.LSTM(4, 3), (5, 2, 4)),
    (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (5, 2, 4)),
]


@pytest.mark.parametrize("input_needs_grad", [False, True])
@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_every_replay_gives_every_gradient(make, shape, input_needs_grad, native):
    layer = make()

    def loss(x):
        return sum(y.sin().sum() for y in trees.leaves(layer(x)))

    jitted = ndl.jit(loss)
    for _ in range(5):
        x = ndl.randn(shape, requires_grad=input_needs_grad)
        inputs = [*layer.parameters(), *[x] * input_needs_grad]
        pairs = (ndl.autograd.grad(f(x), inputs) for f in (jitted, loss))
        for actual, expected in zip(*pairs, strict=True):
            close(actual, expected, 1e-5)
    assert jitted.counts["replayed"] == 3
