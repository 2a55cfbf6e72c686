"""Whole programs, large enough for every pass: planned or not, they give the same bits."""

import math

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.backend.steps import Ref
from needle.fusion import Composite, ir, plans
from needle.nn import functional as F
from tests.helpers import close, identical, leaf


@pytest.fixture
def planning(monkeypatch):
    def plan_after(calls):
        plans._plan.cache_clear()
        monkeypatch.setattr(plans, "CALLS_BEFORE_PLANNING", calls)

    yield plan_after
    plans._plan.cache_clear()


class Apply(nn.Module):
    def __init__(self, function, *layers):
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def residual(x, first, norm, second):
    return (second(norm(first(x)).relu()) + x[:, :, ::2, ::2]).relu()


def slope_of(x, net):
    x = x.detach().requires_grad_()
    return ndl.autograd.grad(net(x).sum(), x, create_graph=True)[0]


# Each makes a model, and the shape of its input.
MODELS = {
    "encoder": lambda n: (
        nn.TransformerEncoderLayer(64, 4, 96, 0, "gelu", batch_first=True),
        (n, 48, 64),
    ),
    "causal": lambda n: (
        Apply(
            lambda x, f: F.scaled_dot_product_attention(*f(x).chunk(3, -1), is_causal=True),
            nn.Linear(5, 21),
        ),
        (n, 2, 50, 5),
    ),
    "images": lambda n: (
        Apply(residual, nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, 2, 1)),
        (n, 16, 17, 18),
    ),
    "thin convolution": lambda n: (
        nn.Sequential(nn.Conv1d(4, 24, 1), nn.GroupNorm(4, 24), nn.Conv1d(24, 2, 3)),
        (n, 4, 200),
    ),
    "long sums": lambda n: (
        nn.Sequential(nn.RMSNorm(400), nn.Linear(400, 10), nn.LogSoftmax(1)),
        (n * 8, 400),
    ),
    "few rows": lambda n: (
        Apply(lambda x, f: f(x.exp().softmax(1).sum(1)), nn.Linear(400, 10)),
        (n, 32, 400),
    ),
    "second order": lambda n: (
        Apply(
            slope_of,
            nn.Sequential(
                nn.Linear(2, 32), nn.Tanh(), nn.LayerNorm(32), nn.Linear(32, 32), nn.Sigmoid()
            ),
        ),
        (n * 128, 2),
    ),
    "recurrent": lambda n: (
        Apply(lambda x, a, b: b(a(x)[0])[0], nn.LSTM(8, 40), nn.GRU(40, 40)),
        (17, n, 8),
    ),
    "wide recurrent": lambda n: (
        Apply(lambda x, a, b: b(a(x)[0])[0], nn.LSTM(8, 203, bidirectional=True), nn.GRU(406, 130)),
        (3, n * 2, 8),
    ),
}


def train(name, batch, wrap):
    ndl.manual_seed(0)
    model, shape = MODELS[name](batch)
    optimizer = ndl.optim.AdamW(model.parameters())

    @wrap
    def step(x):
        y = model(x)
        (y * y.detach().sin()).mean().backward()
        optimizer.step()
        return y.detach()

    results = [step(ndl.randn(shape)) for _ in range(4)]
    return [*results, *model.state_dict().values()], step


@pytest.mark.parametrize("batch", [8, 13])
@pytest.mark.parametrize("name", MODELS)
def test_plans_replays_and_threads_change_no_bit(name, batch, native, planning, threads):
    threads(1), planning(math.inf)
    expected, _ = train(name, batch, lambda step: step)
    threads(3), planning(0)
    for wrap in lambda step: step, ndl.jit:
        results, step = train(name, batch, wrap)
        for ours, theirs in zip(results, expected, strict=True):
            identical(ours, theirs)
    assert step.counts["replayed"] > 0


def test_a_softmax_runs_as_one_loop(replaying):
    x, softmax = ndl.randn(256, 256), ndl.jit(ndl.softmax)
    softmax(x), softmax(x)
    with ndl.profile() as profile:
        result = softmax(x)
    assert list(profile.calls) == ["loop(max, subtract+exp, sum, divide)"]
    identical(result, ndl.softmax(x))


def test_an_embedding_calls_no_python_and_still_checks_its_indices(replaying):
    table = nn.Embedding(5, 3)
    look_up = ndl.no_grad()(ndl.jit(table))
    with ndl.profile() as profile:
        for _ in range(3):
            look_up(ndl.tensor([0, 4]))
    assert "call" not in profile.calls
    for bad in -1, 5:
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            look_up(ndl.tensor([0, bad]))


def unrolled_cell(x):
    cell, state = nn.LSTMCell(4, 32), None
    for row in x:
        state = cell(row, state)
    return state


@pytest.mark.parametrize("run", [lambda x: nn.LSTM(4, 32)(x), unrolled_cell])
def test_a_recurrent_weight_gets_one_product_for_all_times(backend, run):
    def products(length):
        loss = run(ndl.randn(length, 1, 4))[0].sum()
        with ndl.profile() as profile:
            loss.backward()
        return profile.calls["matmul"]

    assert products(20) - products(10) == 10  # those that carry the gradient back in time


def test_views_that_are_called_apart_share_no_byte():
    memory, rng, verdicts = np.empty(400, "f"), np.random.default_rng(0), set()
    for _ in range(2000):
        shape, strides = tuple(rng.integers(1, 5, 2)), tuple(4 * rng.integers(-3, 12, 2))
        offsets = 4 * rng.integers(100, 120, 2)
        views = [np.ndarray(shape, "f", memory, x, strides) for x in offsets]
        apart = ir.are_disjoint(*(Ref(0, x, shape, strides, memory.dtype) for x in offsets))
        assert not (apart and np.shares_memory(*views))
        verdicts.add((apart, np.may_share_memory(*views)))
    assert (True, True) in verdicts  # interleaved, as blocks of columns are


def test_a_tied_embedding_adds_its_rows_onto_its_dense_gradient(backend):
    def loss(table):
        return (F.embedding([0, 2, 2], table) @ table.T).sin().sum()

    table = ndl.randn(4, 3, dtype="float64", requires_grad=True)
    assert ndl.gradcheck(loss, table) and ndl.gradcheck(ndl.grad(loss), table)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 4, 5), (2, 3, 1, 5), (2, 1, 4, 5)])
def test_a_listener_changes_no_results_order_in_memory(native, shape):
    images, channels = ndl.randn(shape).permute(0, 3, 1, 2), ndl.randn(5, 1, 1)

    def strides():
        results = (
            images.relu(),
            images * channels,
            channels * images,
            2 - images,
            images[0][None] + 1,
        )
        return [np.multiply(y._array.strides, np.array(y.shape) > 1).tolist() for y in results]

    with ndl.profile():
        expected = strides()
    assert strides() == expected


def test_gelu_of_a_huge_number_and_attention_with_no_features(backend):
    huge, empty = ndl.tensor([3e38]), ndl.zeros(3, 4, 0)
    identical(F.gelu(huge), huge)
    assert F.scaled_dot_product_attention(empty, empty, empty, is_causal=True).shape == (3, 4, 0)


def test_batch_norm_in_eval_replays_under_no_grad(replaying):
    infer = ndl.jit(ndl.no_grad()(nn.BatchNorm1d(4).eval().forward))
    for _ in range(3):
        infer(ndl.randn(3, 4))
    assert infer.counts["replayed"] == 1


class Blend(Composite):
    def __init__(self, partition):
        self.partition = partition

    def formula(self, a, b):
        return a + b.tanh() * self.partition


del Blend.__call__  # so that it is planned, as needle's own are


def test_a_plan_serves_only_its_own_settings_layouts_and_inputs(backend, planning):
    planning(0)
    x, y = ndl.randn(3, 3), ndl.randn(3, 3)
    for partition, a, b in (
        (1, x, x),
        (1, x, y),
        (2, x, y),
        (2, x.T, y),
        (2, x, y.double()),
        (2, x, y[0]),
    ):
        identical(Blend(partition)(a, b), a + b.tanh() * partition)


def test_a_plan_gives_the_gradients_that_are_wanted_in_their_own_memory(backend, planning):
    planning(0)
    for wanted in (True, False), (False, True), (True, True):
        a, b = (leaf([0.0, 0.0], requires_grad=want) for want in wanted)
        seed = ndl.ones(2)
        for _ in range(2):
            Blend(3)(a, b).backward(seed)
        close(seed, np.ones(2))
        for x, grad, want in zip((a, b), (2, 6), wanted, strict=True):
            assert x.grad.tolist() == [grad, grad] if want else x.grad is None


def test_a_users_composite_trains_the_layer_that_it_calls(backend, planning):
    planning(0)
    layer, x = nn.Linear(2, 1), ndl.ones(3, 2)

    class Projected(Composite):
        def formula(self, x):
            return layer(x) * 2

    Projected()(x).sum().backward()
    close(layer.weight.grad, np.full((2, 1), 6))


@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit])
def test_a_users_composite_follows_the_values_that_it_reads(backend, planning, wrap):
    planning(0)
    settings = {}

    class Scaled(Composite):
        def formula(self, x):
            return x * settings["scale"]

    function = wrap(lambda x: Scaled()(x))
    for scale in 1, 1, 1, 2, 3:
        x, settings["scale"] = leaf(1), scale
        y = function(x)
        settings["scale"] = 0  # which the gradient of y must not see
        y.backward()
        assert (y.item(), x.grad.item()) == (scale, scale)


def test_a_users_composite_may_draw_random_numbers(backend, planning):
    class Dropped(Composite):
        def formula(self, x):
            return F.dropout(x, 0.5)

    x = leaf(np.ones(64))
    (y := Dropped()(x)).sum().backward()
    identical(x.grad, y)


@pytest.mark.parametrize("method", ["gradient", "__call__"])
def test_a_users_composite_cannot_replace_its_gradient(method):
    mixin = type("Mixin", (), {method: lambda *args: None})
    with pytest.raises(TypeError, match=f"overrides {method}.*TensorOp"):
        type("Rounded", (mixin, Composite), {})
