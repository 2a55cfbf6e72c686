import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import needle as ndl
from needle import nn
from tests.helpers import REPLAYING, close, leaf

pytestmark = pytest.mark.usefixtures("backend")


class Cube(ndl.TensorOp):
    def __init__(self, rule=lambda g, x: g * 3 * x * x):
        self.rule = rule

    def compute(self, x):
        return np.power(x, 3)

    def gradient(self, out_grad, node):
        return self.rule(out_grad, node.inputs[0])


def test_gradcheck_passes_what_is_right():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.LayerNorm(4))
    assert ndl.gradcheck(
        lambda x, y: nn.SoftmaxLoss()(Cube()(model(x)), y), ndl.randn(2, 3), np.array([0, 3])
    )
    assert ndl.gradcheck(
        lambda p: [p["a"].log() * p["b"], p["a"].exp()], {"a": np.array([1e-3, 30]), "b": 2.0}
    )
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            lambda g, x: g * 2 * x * x,
            r"first .* input 1, element \[1\].* give 16, .* give 24\b.* Cube is wrong",
        ),
        (lambda g, x: g * 3.001 * x * x, "first .* Cube is wrong"),
        (lambda g, x: g * 3 * x * x.detach(), "second .* input 1.* Cube is wrong"),
        (lambda g, x: g.detach() * 3 * x * x, "second .* Cube is wrong"),
        (lambda g, x: g * x * np.nan, "give nan.* Cube is wrong"),
    ],
)
def test_gradcheck_names_what_is_wrong(rule, message):
    with pytest.raises(AssertionError, match=message):
        ndl.gradcheck(lambda a, b: (Cube(rule)(b) * 2 + a.sin()).sum(), 1.0, np.array([1.0, 2.0]))


def test_gradcheck_finds_a_cut_graph():
    with pytest.raises(AssertionError, match="detach"):
        ndl.gradcheck(lambda x: x * x.detach(), 2.0)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, x: g.sum(), r"shape \(\) .* \(2,\)"),
        (lambda g, x: (g, g), "2 gradients"),
        (lambda g, x: g.numpy(), "ndarray"),
        (lambda g, x: None, "no gradient"),
    ],
)
def test_a_users_rule_is_checked(rule, message):
    with pytest.raises((ValueError, TypeError), match=f"Cube.gradient .*{message}"):
        Cube(rule)(leaf([1, 2])).backward()


def test_explain():
    x = leaf([[1, 0], [2, 3]])
    masked = ndl.where(x > 0, x, -np.inf).softmax()
    text = ndl.explain((masked * (1 / x) * 0).sum())
    assert text.startswith("Divide gave inf at [0, 1] of its result of shape (2, 2)")
    assert "input 1, of shape (2, 2), is 0 there" in text
    assert "already held nan at [1]" in ndl.explain((x * ndl.tensor([1, np.nan])).sum())
    assert "is finite" in ndl.explain(x.sum())

    loss = x.log().sum()
    gone = ndl.explain(loss.detach())
    loss.backward(retain_graph=True)
    ndl.optim.SGD([x]).step()
    for text, reason in (gone, "graph is gone"), (ndl.explain(loss), "since been changed"):
        assert reason in text and "detect_anomaly" in text


def test_detect_anomaly_points_at_the_users_line():
    @ndl.jit
    def step(x):
        root = x.sqrt()
        (root * 2).backward()

    for _ in range(3):
        step(leaf([1]))
    for value, message in (
        (-1, "Sqrt gave NaN"),
        (0, "backward pass, Sqrt's gradient for input 0 gave inf"),
    ):
        with ndl.detect_anomaly(), pytest.raises(FloatingPointError, match=message) as error:
            step(leaf([value]))
        assert __file__ in str(error.value) and "root = x.sqrt()" in str(error.value)
    with ndl.detect_anomaly():
        x = leaf([0, 1])
        (ndl.where(x > 0, x, -np.inf).softmax() * x ** ndl.tensor(0.0)).backward()
    close(x.grad, [0, 0])


def test_a_small_picture_shows_values_and_gradients():
    x = leaf([1, 2])
    h = x * 3
    h.retain_grad()
    y = (h * h).sum()
    assert "grad" not in ndl.draw(y)
    y.backward()
    for label in (
        r"x\n(2,)\nvalue [1, 2]\ngrad [18, 36]",
        r"h = MulScalar(3)\n(2,)\nvalue [3, 6]\ngrad [6, 12]",
        r'y = Summation\nvalue 45"',
    ):
        assert label in ndl.draw(y)


def test_objects_say_what_they_are():
    layer, dataset = nn.Linear(2, 3), ndl.data.NDArrayDataset(np.ones(1500))
    optimizer, double = ndl.optim.SGD(layer.parameters(), 0.1), ndl.jit(ndl.exp)
    for thing, text in [
        (leaf([1]) * 2, "Tensor([2.], dtype=float32, requires_grad=True, op=MulScalar)"),
        (leaf([1]).sum().op, "Summation(axes=(0,), keepdims=False)"),
        (
            optimizer,
            "SGD(lr=0.1, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False, "
            "maximize=False)  # 9 parameters",
        ),
        (ndl.optim.StepLR(optimizer, 5), "step_size=5, gamma=0.1"),
        (dataset, "<NDArrayDataset of 1,500 items>"),
        (
            ndl.data.DataLoader(dataset, 100),
            "DataLoader(batch_size=100, shuffle=False,",
        ),
        (ndl.data.RandomCrop(2), "RandomCrop(padding=2)"),
        (double, "<jit of exp: 0 recorded"),
    ]:
        assert text in repr(thing)


def test_draw():
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
    batch = ndl.ones(4, 3)
    dot = ndl.draw(model(batch))
    for label in "0.weight\\n(3, 2)", "batch\\n(4, 3)", "MatMulAdd\\n(4, 2)", "Relu":
        assert label in dot
    assert dot.count("->") == 4 and "cut short" not in dot
    y = leaf(1)
    for _ in range(5000):
        y = y + y
    assert "cut short at 200" in ndl.draw(y) and ndl.draw(y).count("label") == 201
    assert "value" not in ndl.draw(y)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_the_picture():
    x, name = leaf(1), '"]; a -> b <b>&amp;\\N é\\'
    svg = ElementTree.fromstring(ndl.draw(x.exp(), {name: x})._repr_svg_())
    assert name in [text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_profile_shows_fused_kernels(backend, capsys):
    layer = nn.Linear(3, 3)
    forward = ndl.jit(ndl.no_grad()(lambda x: layer(x).relu()))
    with ndl.profile() as profile:
        for _ in range(5):
            forward(ndl.ones(2, 3))
    expected = (2, 3) if backend in REPLAYING else (5, 0)
    assert (profile.calls["matmul"], profile.calls["matmul+add+relu"]) == expected
    assert capsys.readouterr().out == f"{profile}\n" and "relu" in str(profile)
