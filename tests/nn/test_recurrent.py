import numpy as np
import pytest

import needle as ndl
from needle import nn
from tests.helpers import close, identical
from tests.nn.beside_torch import follows_torch, normal, replays_exactly, starts_like_torch

pytestmark = pytest.mark.usefixtures("backend")
KINDS = ["RNN", "GRU", "LSTM"]


def with_state(layer, x, *state):
    return layer(x, state if len(state) == 2 else state[0])


def states(kind, shape):
    return [shape] * (2 if kind == "LSTM" else 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (3, 2, 5)),
        ({"bias": False, "batch_first": True}, (2, 3, 5)),
        ({"num_layers": 2, "dropout": 1.0, "batch_first": True}, (2, 5)),
    ],
)
def test_layers_follow_pytorch(kind, options, shape):
    follows_torch(lambda nn: getattr(nn, kind)(5, 4, **options), normal(shape))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "state"), [((3, 2, 5), (4, 3, 6)), ((2, 5), (4, 6))])
def test_two_layers_in_both_directions_from_a_given_state(kind, shape, state):
    follows_torch(
        lambda nn: getattr(nn, kind)(5, 6, 2, batch_first=True, bidirectional=True),
        normal(shape, *states(kind, state)),
        with_state,
    )


def test_an_rnn_with_relu():
    follows_torch(lambda nn: nn.RNN(5, 4, 2, "relu"), normal((3, 2, 5)))
    follows_torch(lambda nn: nn.RNNCell(5, 4, True, "relu"), normal((2, 5), (2, 4)))


@pytest.mark.parametrize("bias", [True, False])
def test_an_lstm_with_a_projection(bias):
    follows_torch(
        lambda nn: nn.LSTM(5, 6, 2, bias, bidirectional=True, proj_size=3),
        normal((2, 2, 5), (4, 2, 3), (4, 2, 6)),
        with_state,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_cells_follow_pytorch(kind):
    def twice(cell, x):
        return cell(x * 2, cell(x))

    follows_torch(lambda nn: getattr(nn, kind + "Cell")(5, 4), normal((3, 5)), twice)
    follows_torch(
        lambda nn: getattr(nn, kind + "Cell")(5, 4, False), normal(5, *states(kind, 4)), with_state
    )


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_weights_start_as_in_pytorch(kind):
    starts_like_torch(lambda nn: getattr(nn, kind)(10, 300))


def test_dropout_acts_between_layers_and_only_in_training():
    layer, x = nn.GRU(3, 8, 2, dropout=0.5), ndl.randn(4, 2, 3)
    (y, h), (expected, expected_h) = layer(x), layer.eval()(x)
    identical(h[0], expected_h[0])
    assert (y != expected).all() and (y != 0).all()
    replays_exactly(lambda nn: nn.LSTM(3, 4, 2, dropout=0.5), normal((3, 2, 3)))


def test_jit_notices_a_replaced_weight(replaying):
    layer, x = nn.LSTM(3, 4), ndl.randn(2, 2, 3)
    run = ndl.jit(ndl.no_grad()(lambda x: layer(x)[0]))
    before = [run(x) for _ in range(3)][-1]
    layer.weight_hh_l0 = nn.Parameter(ndl.ones(16, 4))
    identical(run(x), layer(x)[0])
    assert run.counts["replayed"] == 1 and (run(x) != before).any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_is_its_cell_at_each_time_also_with_its_output_changed_in_place(kind):
    layer, cell = getattr(nn, kind)(3, 4).double(), getattr(nn, kind + "Cell")(3, 4).double()
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    x = ndl.randn(19, 6, 3, dtype="float64")
    output, last = layer(x)
    output *= 2
    (output.sum() + (last[1] if kind == "LSTM" else last).sum()).backward()
    state, total = None, 0
    for row in x:
        state = cell(row, state)
        total = total + 2 * (state[0] if kind == "LSTM" else state).sum()
    (total + (state[1] if kind == "LSTM" else state).sum()).backward()
    for ours, theirs in zip(layer.parameters(), cell.parameters(), strict=True):
        close(ours.grad, theirs.grad, 1e-12)


def test_a_cells_state_can_be_reset_in_place():
    def twice(cell, x):
        h, c = cell(x)
        h[0], c[1] = 0, 0
        h *= 0.5
        return cell(x, (h, c))

    follows_torch(lambda nn: nn.LSTMCell(4, 3), normal((2, 4)), twice)


def test_a_wider_state_widens_the_result():
    layer, x, h = nn.GRU(3, 4), ndl.randn(5, 2, 3), ndl.randn(1, 2, 4)
    output, _ = layer(x, h.double())
    assert output.dtype == np.float64
    close(output, layer(x, h)[0], 1e-5)


def test_arrays_and_an_empty_batch_are_taken():
    layer, x = nn.LSTM(3, 4), np.random.randn(2, 5, 3).astype("f")
    close(layer(x, [np.zeros((1, 5, 4), "f")] * 2)[0], layer(ndl.tensor(x))[0])
    assert layer(x[:, :0])[0].shape == (2, 0, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.LSTM(4, 6)(x), r"\(length, n, 4\) .* not the shape \(5, 2, 3\)"),
        (lambda x: nn.GRU(3, 6, batch_first=True)(x[:, :0]), r"\(n, length, 3\) .* above 0"),
        (lambda x: nn.RNN(3, 6)(x[None]), "not the shape"),
        (lambda x: nn.RNN(3, 6)(x, ndl.ones(1, 1, 6)), r"must be \(1, 2, 6\), not \(1, 1, 6\)"),
        (lambda x: nn.GRU(3, 6)(x[0], ndl.ones(1, 1, 6)), r"must be \(1, 6\)"),
        (lambda x: nn.GRU(3, 6)(x, (ndl.ones(2, 6),)), "one tensor"),
        (lambda x: nn.LSTM(3, 6)(x, ndl.ones(2, 1, 2, 6)), r"a pair of tensors, \(h, c\)"),
        (lambda x: nn.LSTMCell(3, 6)(x), r"\(n, 3\) or \(3,\)"),
        (lambda x: nn.GRUCell(3, 6)(x[0], ndl.ones(6)), r"must be \(2, 6\)"),
        (lambda x: nn.RNN(3, 6, 1, "gelu"), "'tanh' or 'relu'"),
        (lambda x: nn.GRU(3, 6, proj_size=2), "only an LSTM"),
        (lambda x: nn.LSTM(3, 6, proj_size=6), "below hidden_size"),
        (lambda x: nn.LSTM(3, 0), "at least 1"),
        (lambda x: nn.LSTM(3, 6, 0), "at least 1"),
        (lambda x: nn.LSTM(3, 6, dropout=2), "from 0 to 1"),
    ],
)
def test_a_misfit_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ndl.ones(5, 2, 3))


def test_the_gradient_of_a_cell_state_counts_the_path_through_its_own_h(torch):
    def gradient(lib):
        cell = lib.nn.LSTMCell(1, 2)
        for p in cell.parameters():
            p.data = lib.full(tuple(p.shape), 0.5)
        h, c = cell(lib.ones(1, 1))
        return lib.autograd.grad(cell(lib.ones(1, 1), (h, c))[0].sum(), c)[0]

    close(gradient(ndl), gradient(torch))
