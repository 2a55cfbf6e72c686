"""Random choices: their distributions, their refusals, and their replays."""

import numpy as np
import pytest
import scipy.stats

import needle as ndl
from tests.helpers import identical

N = 6000


def fits(outcomes, chances):
    chances = np.ravel(chances)
    counts, possible = np.bincount(np.ravel(outcomes), minlength=len(chances)), chances > 0
    test = scipy.stats.chisquare(counts[possible], chances[possible] * counts[possible].sum())
    return counts[~possible].sum() == 0 and test.pvalue > 1e-3


@pytest.mark.parametrize("scale", [1, 1e-320, 3e307])
def test_multinomial_draws_in_proportion_to_the_weights(scale, backend):
    chances = np.array([0, 0.1, 0.4, 0, 0.5, 0])
    weights = ndl.tensor(np.stack([chances, chances[::-1]]) * 10 * scale)
    first, second = weights.multinomial(N, replacement=True).numpy()
    assert fits(first, chances) and fits(second, chances[::-1])
    assert fits(weights[:1].repeat(N, 1).multinomial(1).numpy(), chances)


def test_without_replacement_each_draw_is_from_what_is_left(backend):
    p = np.array([0.1, 0.6, 0, 0.3])
    first, second = ndl.multinomial(np.tile(p, (N, 1)), 2).numpy().T
    assert fits(4 * first + second, np.outer(p / (1 - p), p) * (1 - np.eye(4)))


def test_a_seed_gives_the_same_integers_on_every_system(backend):
    ndl.manual_seed(0)
    assert ndl.randint(10, (3,)).tolist() == [5, 0, 3]
    assert ndl.randint(2**62, (1,)).tolist() == [1991245225581704899]
    assert ndl.randperm(5).tolist() == [2, 0, 4, 3, 1]
    assert ndl.nn.Dropout(0.5)(ndl.ones(6)).tolist() == [2, 0, 2, 2, 2, 0]


def test_randperm_gives_each_order_alike(backend):
    orders = np.array([ndl.randperm(3).tolist() for _ in range(600)])
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert fits(3 * orders[:, 0] + orders[:, 1], (1 - np.eye(3)) / 6)


def test_bernoulli(backend):
    never, sometimes, always = ndl.tensor([[0], [0.2], [1]]).repeat(1, N).bernoulli().long().numpy()
    assert not never.any() and always.all() and fits(sometimes, [0.8, 0.2])


def test_shapes_and_dtypes_are_pytorchs(torch, backend):
    def draws(library):
        x = library.ones(2, 3, dtype=library.float64, requires_grad=True)
        return [
            x.multinomial(3), x[0].multinomial(5, True), x[:0].multinomial(1),
            library.bernoulli(x), x[0, 0].float().bernoulli(),
            library.randperm(0), library.randperm(3, dtype=library.float32),
            library.rand_like(x), library.randn_like(x.long(), dtype=library.float32),
        ]  # fmt: skip

    for ours, theirs in zip(draws(ndl), draws(torch), strict=True):
        identical(ours.numpy() * 0, theirs.detach().numpy() * 0)


@pytest.mark.parametrize(
    ("like", "plain"), [(ndl.rand_like, ndl.rand), (ndl.randn_like, ndl.randn)]
)
def test_a_draw_like_a_tensor_is_the_plain_draw_on_its_device(like, plain, backend):
    expected = plain(2, 3)
    ndl.manual_seed(0)
    drawn = like(ndl.ones(2, 3, device="cpu_numpy", requires_grad=True))
    identical(drawn, expected)
    assert (drawn.device, drawn.requires_grad) == (ndl.cpu_numpy(), False)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x[ndl.randperm(len(x))],
        lambda x: x.multinomial(5),
        lambda x: x.multinomial(9, True),
        ndl.bernoulli,
        ndl.rand_like,
        ndl.randn_like,
    ],
)
def test_each_replay_draws_afresh_what_eager_code_would(draw, replaying):
    x, jitted, runs = ndl.rand(40), ndl.jit(lambda x: draw(x)), []
    for function in jitted, draw:
        ndl.manual_seed(1)
        runs.append([tuple(function(x).tolist()) for _ in range(5)])
    assert runs[0] == runs[1] and len(set(runs[0])) == 5
    assert jitted.counts["replayed"] == 3


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: ndl.multinomial([1, -1.0], 1), "not negative, but is -1"),
        (lambda: ndl.multinomial([1, np.nan], 1), "but is nan"),
        (lambda: ndl.multinomial([1, np.inf], 2, True), "but is inf"),
        (lambda: ndl.multinomial([[1.0], [0.0]], 2, True), "at least 1 of its weights"),
        (lambda: ndl.multinomial([1.0, 0.0], 2), "at least 2 of its weights"),
        (lambda: ndl.multinomial([1.0], 0), "0 samples"),
        (lambda: ndl.multinomial(1.0, 1), r"not the shape \(\)"),
        (lambda: ndl.bernoulli([0.5, 1.5]), "but is 1.5"),
        (lambda: ndl.bernoulli(np.nan), "but is nan"),
        (lambda: ndl.randperm(-1), "negative"),
        (lambda: ndl.randperm(200, dtype="int8"), "int8 cannot hold"),
        (lambda: ndl.rand_like([1, 2]), "int64 cannot hold"),
    ],
)
def test_errors_name_the_cause(draw, message, backend):
    with pytest.raises((ValueError, TypeError), match=message):
        draw()
