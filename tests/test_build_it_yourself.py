"""The autograd that docs/build-it-yourself.md grows, run from the page and compared with needle."""

import contextlib
import io
import re
from types import SimpleNamespace

import numpy as np
import pytest

import needle as ndl
from needle.apps import simple_ml
from tests.helpers import ROOT, close, published

PAGE = ROOT / "docs/build-it-yourself.md"
TEXT = PAGE.read_text("utf-8")
LABELS = np.array([0, 2, 1, 2])
NEEDLE = SimpleNamespace(
    Exp=lambda: ndl.exp,
    Log=lambda: ndl.log,
    Sum=lambda axis=None: lambda a: a.sum(axis, keepdims=True),
    softmax_loss=ndl.nn.SoftmaxLoss(),
)


@pytest.fixture(scope="module")
def page():
    """The page's names. `outputs` pairs what each block printed with what the page shows."""
    names = {"outputs": []}
    for code, shown in re.findall(
        r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", TEXT, re.S | re.M
    ):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        names["outputs"].append((printed.getvalue(), shown))
    return SimpleNamespace(**names)


def test_each_step_prints_what_the_page_shows(page):
    printed, shown = zip(*page.outputs, strict=True)
    assert printed == shown and any(shown)


def shared_node(lib, a, b):
    h = a * b
    return (h * a + h) * lib.Exp()(h)


def repeated_doubling(lib, a):
    for _ in range(40):  # 2^40 paths lead to the leaf
        a = (a + a) * 0.5
    return a * a


def long_chain(lib, a):
    for _ in range(2000):  # deeper than Python's recursion limit
        a = a * 1.001
    return a


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (shared_node, [(), ()]),
        (shared_node, [(4, 3), (3,)]),
        (shared_node, [(4, 1), (1, 3)]),
        (shared_node, [(), (2, 3)]),
        (shared_node, [(3, 1), (2, 1, 4)]),
        (repeated_doubling, [(2,)]),
        (long_chain, [(2,)]),
        (lambda lib, a, b: (a @ b) @ a - a, [(2, 3), (3, 2)]),
        (lambda lib, a: lib.Log()(lib.Sum(0)(a * a)) * lib.Sum(1)(a) - lib.Sum()(a), [(4, 3)]),
        (lambda lib, x, w, b: lib.softmax_loss(x @ w + b, LABELS), [(4, 5), (5, 3), (3,)]),
    ],
)
def test_values_and_gradients_are_needles(page, f, shapes):
    arrays = [np.random.normal(size=shape) for shape in shapes]
    ours, theirs = list(map(page.Tensor, arrays)), list(map(ndl.Tensor, arrays))
    result, expected = f(page, *ours), f(NEEDLE, *theirs)
    page.backward(result)
    expected.backward()
    close(result.data.squeeze(), expected.squeeze(), 1e-12)
    for leaf, reference in zip(ours, theirs, strict=True):
        close(leaf.grad, reference.grad, 1e-12)


def test_training_gives_needles_weights_and_the_published_loss(page):
    weights = np.zeros((784, 10))
    for _ in range(3):
        simple_ml.softmax_regression_epoch(page.images, page.labels, weights, lr=0.2)
    close(page.weights.data, weights, 1e-10)
    close([page.test_loss, page.test_error], published("softmax")[2, 3:], 1e-5)


def test_the_map_names_what_needles_files_define():
    rows = re.findall(r"^\|.*\| (`.*`) \| \[.*\]\((.*)\) \|$", TEXT, re.M)
    assert rows
    for names, path in rows:
        source = (PAGE.parent / path).read_text("utf-8")
        for name in re.findall(r"`(\w+)`", names):
            assert re.search(rf"^(class|def|   ) {name}\b", source, re.M), name
