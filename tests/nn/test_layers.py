"""Activations, convolution, pooling and embedding layers, and containers."""

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.nn import functional as F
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

ACTIVATIONS = [
    ("LeakyReLU", ()),
    ("LeakyReLU", (2.0, True)),
    ("ELU", ()),
    ("ELU", (0.3, True)),
    ("SiLU", ()),
    ("SiLU", (True,)),
    ("Softplus", ()),
    ("Softplus", (2.5, 1.0)),
    ("Softmax", (0,)),
    ("LogSoftmax", (-1,)),
]


@pytest.mark.parametrize(("name", "settings"), ACTIVATIONS)
def test_activations_follow_pytorch(name, settings):
    def call(layer, x):
        x = x * 2
        return layer(x), x  # which shows a change in place

    follows_torch(lambda nn: getattr(nn, name)(*settings), normal((3, 4, 5)), call)


@pytest.mark.parametrize(("name", "settings"), ACTIVATIONS)
def test_activations_at_their_kinks_and_far_out(name, settings):
    values, seen = [0, -0.0, 1e-20, -1e-20, -1e-6, 20, 21, 200, -200, 1e30, -1e30], []
    for lib in ndl, torch:
        x = lib.tensor(values, requires_grad=True)
        y = getattr(lib.nn, name)(*settings)(x * 1)
        y.sum().backward()
        seen.append([y.detach().numpy(), x.grad.numpy()])
    np.testing.assert_allclose(*seen, rtol=1e-5, atol=1e-30, equal_nan=False)


@pytest.mark.parametrize("options", [{}, {"p": 1, "dim": -1}, {"p": 3, "dim": (0, 2), "eps": 2.0}])
def test_normalize_follows_pytorch_also_at_zero(options):
    values, seen = np.random.randn(3, 4, 2), []
    values[0] = 0
    for lib in ndl, torch:
        x = lib.tensor(values, requires_grad=True)
        y = lib.nn.functional.normalize(x, **options)
        y.sin().sum().backward()
        seen.append([y.detach().numpy(), x.grad.numpy()])
    close(*seen, 1e-10)


WINDOWED = [
    ("Conv1d", (4, 6, 3), (2, 4, 9)),
    ("Conv1d", (4, 6, (2,), 2, 3, 2, 2, False), (2, 4, 9)),
    ("Conv1d", (4, 1, 3, 1, "same"), (4, 1)),
    ("MaxPool1d", (2,), (2, 3, 9)),
    ("MaxPool1d", (3, 2, 1, 2), (1, 9)),
    ("ConvTranspose2d", (4, 3, 4, 2, 1), (2, 4, 3, 2)),
    ("ConvTranspose2d", (4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, False, (1, 2)), (2, 4, 3, 4)),
    ("ConvTranspose2d", (2, 2, 2, 1, 0, 2, 1, True, 3), (2, 3, 3)),
    ("ConvTranspose2d", (2, 3, 1, 3, 2, 1), (1, 2, 4, 3)),
    ("AdaptiveAvgPool2d", (1,), (2, 3, 4, 5)),
    ("AdaptiveAvgPool2d", ((2, None),), (3, 4, 5)),
    ("AdaptiveAvgPool2d", ((3, 7),), (2, 3, 8, 5)),
    ("Dropout2d", (1.0,), (2, 3, 4, 5)),
]


@pytest.mark.parametrize(("name", "settings", "shape"), WINDOWED)
def test_windowed_layers_follow_pytorch(name, settings, shape):
    follows_torch(lambda nn: getattr(nn, name)(*settings), normal(shape))


def test_convolutions_start_as_in_pytorch():
    starts_like_torch(lambda nn: nn.Conv1d(8, 400, 5, groups=2))
    starts_like_torch(lambda nn: nn.ConvTranspose2d(8, 400, 3, groups=2))


def test_dropout2d_drops_whole_channels():
    y = nn.Dropout2d(0.2)(ndl.ones(50, 100, 2, 3)).numpy()
    assert (y == y[:, :, :1, :1]).all() and (y[0] != y[1]).any()
    assert set(y.flat) == {0, 1.25} and abs(y.mean() - 1) < 0.03
    replays_exactly(lambda nn: nn.Dropout2d(), normal((2, 3, 4, 5)))


@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_embedding_follows_pytorch(padding_idx):
    follows_torch(
        lambda nn: nn.Embedding(5, 3, padding_idx), lambda: [np.random.randint(5, size=(4, 6))]
    )


def test_the_padding_row_starts_as_zeros_and_gets_no_gradient():
    assert (nn.Embedding(3, 2, -1).weight == 0).all(1).tolist() == [False, False, True]
    weight = leaf([[1], [2], [3]])
    y = F.embedding([0, 1, 1, 2], weight, 2)
    y.sum().backward()
    close(y, [[1], [2], [2], [3]])
    close(weight.grad, [[1], [2], [0]])


def with_containers(nn):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"up": nn.Linear(3, 3), "act": nn.Tanh()})
            self.parts.update([("down", nn.Linear(3, 3))])
            weight = next(iter(nn.LayerNorm(3).parameters()))
            self.gains = nn.ParameterList([weight]).append(weight.detach() * 2)

        def forward(self, x):
            x = self.parts.up(x) * self.gains[-1] + self.parts["down"](x)
            for name in self.parts:
                x = self.parts[name](x)
            for gain in self.gains:
                x = x * gain
            return x

    return Model()


def test_containers_follow_pytorch():
    follows_torch(with_containers, normal((4, 3)))
    ours, theirs = twins(with_containers)
    assert list(ours.state_dict()) == list(theirs.state_dict())


def test_a_module_dict_acts_as_a_dict():
    a, b = nn.ReLU(), nn.Dropout()
    layers = nn.ModuleDict({"a": a}).eval()
    layers["b"] = b
    assert layers.items() == [("a", a), ("b", b)] and layers.values() == layers.children()
    del layers["a"]
    assert (len(layers), "a" in layers, "b" in layers, layers.keys()) == (1, False, True, ["b"])
    for key in "training", "keys", "forward", "a.b", "", 1:
        with pytest.raises(KeyError):
            layers[key] = a
    with pytest.raises(KeyError):
        layers["training"]


def test_jit_notices_a_change_in_a_container(replaying):
    model, x = with_containers(nn), ndl.randn(2, 3)
    run = ndl.jit(ndl.no_grad()(lambda x: model(x)))
    for container, key, value in (model.parts, "act", nn.ReLU()), (model.gains, 0, ndl.rand(3)):
        for _ in range(3):
            run(x)
        container[key] = value
        identical(run(x), model(x))
    assert run.counts["replayed"] >= 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Conv1d(3, 2, 1)(x), r"\(batch, channels, length\), not the shape"),
        (lambda x: nn.Conv1d(3, 2, 1)(x[0]), r"conv1d: the input \(3, 4, 5\) has 4 channels"),
        (lambda x: nn.Conv1d(4, 2, 6)(x[0]), "larger than the input"),
        (lambda x: nn.Conv1d(4, 2, (2, 2)), "kernel_size must be one integer"),
        (lambda x: nn.Conv1d(4, 3, 1, groups=2), "groups=2 does not divide"),
        (lambda x: nn.Conv1d(0, 3, 1), "at least one channel"),
        (lambda x: F.conv1d(x[0], x), r"\(out, in, k\) weights"),
        (lambda x: F.max_pool1d(x[0], 2, 0), "stride must be one integer from 1 up"),
        (lambda x: nn.ConvTranspose2d(2, 3, 1)(x), r"not \(2, 3, 4, 5\) and \(2, 3, 1, 1\)"),
        (lambda x: nn.ConvTranspose2d(3, 3, 1, 2, 0, 2)(x), "below the stride"),
        (lambda x: nn.ConvTranspose2d(3, 3, 1, 1, 2)(x), "leaves nothing"),
        (lambda x: F.conv_transpose2d(x, ndl.ones(3, 2, 1, 1), [1.0]), r"bias must be \(2,\)"),
        (lambda x: F.adaptive_avg_pool2d(x, (1, 2, 3)), "one or two sizes"),
        (lambda x: F.adaptive_avg_pool2d(x, 0), "one or two sizes"),
        (lambda x: F.adaptive_avg_pool2d(x[0, 0], 1), "height, width"),
        (lambda x: nn.Dropout2d()(x[0]), "height, width"),
        (lambda x: nn.Softmax()(x), "give a dim"),
        (lambda x: nn.Embedding(3, 2, 3), "padding_idx=3"),
        (lambda x: F.embedding([0], x), "must be a matrix"),
        (lambda x: nn.ModuleDict({"a": x}), "holds layers"),
    ],
)
def test_a_misfit_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ndl.ones(2, 3, 4, 5))
