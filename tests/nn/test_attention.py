import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.nn.functional import scaled_dot_product_attention as attention
from tests.helpers import close, identical, leaf
from tests.nn.beside_torch import (
    follows_torch,
    normal,
    replays_exactly,
    starts_like_torch,
    torch,
    twins,
)

pytestmark = pytest.mark.usefixtures("backend")


def attending(**options):
    def make(nn):
        class Attention(nn.Module):
            def forward(self, *inputs):
                return nn.functional.scaled_dot_product_attention(*inputs, **options)

        return Attention()

    return make


def hiding(*shape):
    """A mask that hides some keys, but never the first."""
    return (np.random.rand(*shape) < 0.4) & (np.arange(shape[-1]) > 0)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.7}])
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 4, 5)] * 3,
        [(4, 5), (6, 5), (6, 2)],
        [(2, 3, 6, 5), (2, 1, 4, 5), (2, 1, 4, 2)],
        [(2, 150, 3), (2, 100, 3), (2, 100, 2)],  # several blocks of queries
        [(70, 3), (130, 3), (130, 2)],
    ],
)
def test_attention_follows_pytorch(options, shapes):
    follows_torch(attending(**options), normal(*shapes))


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("shape", [(4, 6), (2, 1, 4, 6), (2, 3, 4, 1)])
def test_masks_follow_pytorch_also_where_they_hide_a_whole_row(floats, shape):
    def draw():
        visible = ~hiding(*shape)
        visible[..., 1, :] = False
        mask = np.where(visible, np.random.randn(*shape), -np.inf) if floats else visible
        return [*normal((2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 2))(), mask]

    follows_torch(attending(), draw)


@pytest.mark.parametrize("shape", [(130, 7), (2, 1, 7), (2, 130, 1)])
def test_each_block_of_queries_gets_its_part_of_a_mask(shape):
    follows_torch(attending(), normal((2, 130, 3), (2, 7, 3), (2, 7, 2), shape))


def test_each_causal_block_gets_its_part_of_the_dropout():
    same = ndl.zeros(150, 1)
    weights = attention(same, same, ndl.eye(150), dropout_p=0.5, is_causal=True).numpy()
    kept = weights * np.arange(1, 151)[:, None] / 2
    close(kept, np.tril(kept.round()))
    assert abs(kept.sum() / (150 * 151 / 2) - 0.5) < 0.02


def test_a_query_that_sees_nothing_gives_zeros_and_no_nan():
    q, k, v = (leaf(np.random.randn(3, 2)) for _ in range(3))
    y = attention(q, k, v, [False, True, True], is_causal=True)
    y.sum().backward()
    close(y[:2], [[0, 0], v.tolist()[1]])
    close(q.grad[0], [0, 0])
    assert all(np.isfinite(x.grad.numpy()).all() for x in (q, k, v))
    close(attention(q, k[:0], v[:0]), np.zeros((3, 2)))


def test_dropout_falls_on_the_weights_of_each_head_apart():
    same = ndl.zeros(2, 100, 1)
    weights = attention(same, same, ndl.eye(100), dropout_p=0.2).numpy()
    close(np.unique(weights), [0, 0.0125])
    assert abs(weights.mean() - 0.01) < 2e-4 and (weights[0] != weights[1]).any()
    replays_exactly(attending(dropout_p=0.3, is_causal=True), normal(*[(2, 4, 5)] * 3))


@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (4, 3, 6)), ({"bias": False, "batch_first": True}, (3, 4, 6)), ({}, (4, 6))],
)
def test_self_attention_follows_pytorch(options, shape):
    follows_torch(
        lambda nn: nn.MultiheadAttention(6, 2, **options),
        normal(shape),
        lambda layer, x: [layer(x, x, x), layer(x, x, x, need_weights=False)],
    )


@pytest.mark.parametrize("batch", [(3,), ()])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kdim": 2, "vdim": 7},
        {"add_bias_kv": True},
        {"add_bias_kv": True, "add_zero_attn": True, "vdim": 7, "bias": False},
    ],
)
def test_masked_cross_attention_follows_pytorch(options, batch):
    def draw():
        widths = options.get("kdim", 6), options.get("vdim", 6)
        inputs = normal((4, *batch, 6), *[(5, *batch, width) for width in widths])()
        return [*inputs, hiding(*batch, 5), hiding(6 if batch else 2, 4, 5)]

    follows_torch(
        lambda nn: nn.MultiheadAttention(6, 2, **options),
        draw,
        lambda layer, q, k, v, padding, mask: layer(q, k, v, padding, True, mask, False),
    )


def test_float_masks_are_added_and_get_gradients():
    follows_torch(
        lambda nn: nn.MultiheadAttention(6, 3, batch_first=True),
        normal((2, 4, 6), (2, 5, 6), (2, 5), (4, 5)),
        lambda layer, q, k, padding, mask: layer(q, k, k, padding, attn_mask=mask),
    )


@pytest.mark.parametrize("added", [False, True])
def test_is_causal_needs_no_mask(added):
    layer, x = nn.MultiheadAttention(6, 2, add_zero_attn=added), ndl.randn(4, 3, 6)
    later = np.triu(np.ones((4, 4), bool), 1)
    identical(layer(x, x, x, is_causal=True)[0], layer(x, x, x, attn_mask=later)[0])


def test_attention_drops_weights_only_in_training():
    layer, x = nn.MultiheadAttention(6, 1, 0.5), ndl.randn(9, 6)
    assert (layer(x, x, x)[1] == 0).any() and (layer.eval()(x, x, x)[1] > 0).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "gelu", "norm_first": True, "batch_first": True},
        {"activation": lambda x: x.tanh(), "bias": False, "layer_norm_eps": 0.1},
    ],
)
def test_an_encoder_layer_follows_pytorch(options):
    follows_torch(lambda nn: nn.TransformerEncoderLayer(6, 2, 6, 0.0, **options), normal((4, 3, 6)))


def encoder(nn, dropout=0.0):
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(6))


@pytest.mark.parametrize("is_causal", [None, True])
def test_an_encoder_follows_pytorch(is_causal):
    def draw():
        mask = np.triu(np.ones((4, 4), bool), 1) if is_causal else hiding(4, 4)
        return [np.random.randn(3, 4, 6), mask, hiding(3, 4)]

    follows_torch(encoder, draw, lambda layer, *inputs: layer(*inputs, is_causal))


@pytest.mark.parametrize("place", ["self_attn", "dropout", "dropout1", "dropout2"])
def test_an_encoder_layer_has_dropout_where_pytorch_does(place):
    x, results = np.random.randn(3, 4, 6), []
    layers = twins(lambda nn: nn.TransformerEncoderLayer(6, 2, 8, 0.0))
    for lib, layer in zip((ndl, torch), layers, strict=True):
        setattr(getattr(layer, place), "dropout" if place == "self_attn" else "p", 1.0)
        results.append(layer(lib.tensor(x)))
    close(*results, 1e-10)


def test_an_encoder_with_dropout_replays():
    replays_exactly(lambda nn: encoder(nn, 0.3), normal((3, 4, 6)))


def test_weights_go_back_to_pytorch():
    ours, theirs, x = encoder(nn), encoder(torch.nn), np.random.randn(3, 4, 6).astype("f")
    state = ours.state_dict(layout="torch")
    theirs.load_state_dict({key: torch.tensor(value.numpy()) for key, value in state.items()})
    close(ours(x), theirs(torch.tensor(x)), 1e-5)


def test_a_square_weight_from_pytorch_needs_its_layout_named():
    with pytest.raises(ValueError, match=r"out_proj\.weight .* layout='torch'"):
        nn.MultiheadAttention(4, 2).load_state_dict(torch.nn.MultiheadAttention(4, 2).state_dict())


def test_weights_start_as_in_pytorch():
    starts_like_torch(lambda nn: nn.MultiheadAttention(600, 2, add_bias_kv=True, kdim=50))
    starts_like_torch(lambda nn: nn.TransformerEncoderLayer(300, 2, 700))


def heads(*inputs, **options):
    return nn.MultiheadAttention(6, 2)(*inputs, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: attention(x, x[..., :5], x), r"keys \(..., S, E\).*\(4, 3, 5\)"),
        (lambda x: attention(x, x, x[:, :2]), r"values \(..., S, V\).*\(4, 2, 6\)"),
        (lambda x: attention(x, x[:2], x[:2]), r"attention: .*\(4,\).*\(2,\)"),
        (lambda x: attention(x, x, x, ndl.ones(3, 4)), r"mask: .*\(3, 4\).*\(4, 3, 3\)"),
        (lambda x: attention(x, x, x, ndl.ones(2, 1, 3, 3)), "does not fit the scores"),
        (lambda x: attention(x, x, x, ndl.ones(3, 3).long()), "bools or floats, not int64"),
        (lambda x: attention(x, x, x, dropout_p=-0.1), "from 0 to 1"),
        (lambda x: nn.MultiheadAttention(6, 4), "does not split into 4 heads"),
        (lambda x: heads(x, x[:, :1], x[:, :1]), r"keys \(S, n, 6\).*\(4, 1, 6\)"),
        (lambda x: heads(x, x[0], x[0]), "or all without n"),
        (lambda x: heads(x, x, x, ndl.ones(4, 3)), r"key_padding_mask must be \(3, 4\)"),
        (lambda x: heads(x, x, x, attn_mask=ndl.ones(3, 4, 4)), r"\(4, 4\) or \(6, 4, 4\)"),
        (lambda x: nn.TransformerEncoderLayer(6, 2, activation="tanh"), "'relu', 'gelu'"),
        (lambda x: encoder(nn)(x[..., :5]), r"layers\.0\.self_attn .* \(n, L, 6\)"),
    ],
)
def test_a_misfit_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ndl.ones(4, 3, 6))
