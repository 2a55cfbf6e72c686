"""A common mistake gets an error that names its cause and its fix."""

import traceback

import numpy as np
import pytest

import needle as ndl
from needle import data, nn, optim


class Net(nn.Module):
    def __init__(self, layer):
        self.blocks = {"encoder": nn.Sequential(nn.Linear(3, 4), nn.Residual(layer))}

    def forward(self, x):
        return self.blocks["encoder"](x)


class Forgetful(nn.Module):
    def forward(self, x):
        x.relu()


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.Linear(5, 4), "(Linear): the input (2, 4) does not end in in_features=5"),
        (nn.BatchNorm1d(5), "(BatchNorm1d): expected 2 or 3 axes"),
        (nn.LayerNorm(5), "(LayerNorm1d): LayerNorm: the input (2, 4)"),
        (nn.Conv2d(1, 1, 1), "(Conv2d): conv2d"),
        (nn.Embedding(5, 4), "(Embedding): "),
    ],
)
def test_an_error_names_its_layer_under_few_frames(layer, words):
    with pytest.raises((ValueError, TypeError, IndexError)) as caught:
        Net(layer)(ndl.ones(2, 3))
    assert str(caught.value).startswith(f"Net.blocks.encoder.1.fn {words}")
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert files[:-1] == [__file__] * 2 and caught.value.__cause__ is None


def test_an_op_in_a_users_layer_names_that_layer():
    class Product(nn.Module):
        def forward(self, x):
            return nn.Linear(9, 9)(x)

    with pytest.raises(ValueError, match=r"^Sequential\.1 \(Product\): Linear: the input"):
        nn.Sequential(nn.ReLU(), Product())(ndl.ones(2, 3))


def test_a_users_own_error_keeps_its_words():
    class Failing(nn.Module):
        def forward(self, x):
            raise ValueError("mine", 3)

    with pytest.raises(ValueError) as caught:
        Net(Failing())(ndl.ones(2, 3))
    assert caught.value.args == ("mine", 3)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (ndl.zeros(4, 3), np.zeros((4, 3), int), "one-hot.*argmax"),
        (np.zeros(4, int), ndl.zeros(4, 3), "swapped"),
        (ndl.zeros(4), ndl.zeros(4, 3), "swapped"),
        (np.zeros((4, 1), int), ndl.zeros(4, 3), "swapped"),
        (ndl.zeros(4, 3), ndl.zeros(4, 1), "squeeze"),
        (ndl.zeros(4, 1), ndl.zeros(4, 1), "BCEWithLogitsLoss"),
        (ndl.zeros(4, 3), ndl.zeros(5), r"\(5,\) do not fit"),
        (ndl.zeros(4, 3), ndl.zeros(4), r"\.long\(\)"),
    ],
)
def test_a_loss_says_what_is_wrong_with_its_labels(first, second, words):
    with pytest.raises((ValueError, TypeError), match=words):
        nn.CrossEntropyLoss()(first, second)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: nn.Sequential(Forgetful(), nn.ReLU())(x), "Forgetful.forward returned None"),
        (lambda x: Net(Forgetful())(x), "Forgetful.forward returned None"),
        (lambda x: nn.MSELoss()(Forgetful()(x), x), "`forward`.* lack its `return`"),
        (lambda x: nn.Linear(3, 3)(Forgetful()(x)), "`forward`.* lack its `return`"),
    ],
)
def test_a_missing_return_is_named(call, words):
    with pytest.raises(TypeError, match=words):
        call(ndl.ones(2, 3))


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam, optim.AdamW])
@pytest.mark.parametrize(
    "given",
    [
        lambda model: model.parameters,
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: [{"params": model.parameters}],
    ],
)
def test_an_optimizer_asks_for_the_parameters(optimizer, given):
    with pytest.raises(TypeError, match=r"pass model\.parameters\(\)"):
        optimizer(given(nn.Sequential(nn.Linear(1, 1))))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p: nn.LayerNorm(4, nonsense=1), r"'nonsense'; call it as LayerNorm1d\(dim, eps="),
        (lambda p: nn.BatchNorm2d(4, scale=False), r"'scale'; call it as BatchNorm2d\(num_f"),
        (lambda p: nn.MSELoss(reduce=False), r"'reduce'; call it as MSELoss\(\*, reduction="),
        (lambda p: nn.Linear(4), r"missing .* 'out_features'; call it as Linear\("),
        (lambda p: nn.Tanh(4), r"call it as Tanh\(\)"),
        (lambda p: optim.SGD(p, foreach=True), r"'foreach'; call it as SGD\(params"),
        (lambda p: optim.AdamW(p, fused=True), r"'fused'; call it as AdamW\(params"),
        (lambda p: optim.Adam(p, 0.1, 0.9), "betas must be two numbers"),
        (lambda p: optim.Adam(p, lr="1e-3"), "lr must be a finite number from 0 up, not '1e-3'"),
        (lambda p: optim.StepLR(p, 1), "takes an optimizer, not list"),
        (lambda p: optim.StepLR(optim.SGD(p), 1, verbose=1), r"call it as StepLR\(optimizer"),
        (lambda p: data.DataLoader(p, timeout=1), r"call it as DataLoader\(dataset"),
    ],
)
def test_a_constructor_says_what_it_takes(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call([nn.Parameter(1.0)])


@pytest.mark.parametrize("x", [ndl.ones(1), ndl.tensor(0.5), np.ones((2, 3))])
@pytest.mark.parametrize(
    "layer", [nn.ReLU, nn.Tanh, nn.GELU, nn.Flatten, nn.Dropout, nn.MaxPool2d, nn.MSELoss]
)
def test_a_layer_is_made_before_it_is_called(layer, x):
    with pytest.raises(TypeError, match=f"layer = {layer.__name__}"):
        layer(x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ndl.draw(nn.ReLU()), r"draw\(model\(x\)\)"),
        (lambda: ndl.explain(nn.ReLU()), r"explain\(model\(x\)\)"),
        (lambda: ndl.explain(float("nan")), r"before any \.item\(\)"),
        (lambda: ndl.draw([ndl.ones(1)]), "one result"),
        (lambda: ndl.draw(ndl.ones(1), ["x"]), "a module or a dict"),
        (lambda: ndl.gradcheck(ndl.ones(1), ndl.ones(1)), "takes a function"),
    ],
)
def test_a_tool_says_what_it_takes(call, words):
    with pytest.raises(TypeError, match=words):
        call()


@pytest.mark.parametrize("make", [ndl.Tensor, nn.Parameter])
def test_a_weight_that_its_update_replaced_is_explained(make):
    w = make(1.0)
    (w * w).backward()
    w = w - 0.1 * w.grad
    (w * w).backward()
    with pytest.warns(UserWarning, match="w -= lr"):
        assert w.grad is None
