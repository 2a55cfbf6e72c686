"""What test_ops.py and test_against_torch.py leave: errors, edges and memory."""

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from tests.helpers import close, leaf

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.Conv2d(2, 4, 3), r"\(1, 3, 5, 5\) has 3 channels.*\(4, 2, 3, 3\)"),
        (lambda: nn.Conv2d(3, 4, 7), r"\(7, 7\) .* larger .* \(1, 3, 5, 5\)"),
        (lambda: nn.Conv2d(3, 4, 3, dilation=3), "larger"),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), "stride 1"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups=2"),
        (lambda: nn.MaxPool2d(6), r"\(6, 6\) .* larger"),
        (lambda: nn.AvgPool2d(2, padding=2), "half"),
        (lambda: nn.BatchNorm2d(4), r"4.*\(1, 3, 5, 5\)"),
    ],
)
def test_errors_name_the_shapes(layer, message):
    with pytest.raises(ValueError, match=message):
        layer()(ndl.ones(1, 3, 5, 5))


def test_one_image_and_none():
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(2)), ndl.randn(1, 2, 4, 4)
    close(model(x[0]), model(x)[0])
    nothing = leaf(np.ones((0, 2, 4, 4)))
    model(nothing).backward()
    assert nothing.grad.shape == nothing.shape
    close(model[0].weight.grad, np.zeros((3, 2, 3, 3)))


def test_scratch_does_not_grow_with_the_batch(monkeypatch):
    monkeypatch.setattr(ndl.ops.convolution, "WINDOW_VALUES_AT_ONCE", 10_000)

    def largest_scratch(batch):
        x, w, shapes = leaf(np.ones((batch, 2, 8, 8))), leaf(np.ones((3, 2, 3, 3))), []

        class Allocations(Listener):
            def wrap_kernel(self, device, name, kernel):
                def empty(shape, dtype):
                    shapes.append(shape)
                    return kernel(shape, dtype)

                return empty if name == "empty" else kernel

        with listening(Allocations()):
            ndl.conv2d(x, w, padding=1).backward()
        return max(np.prod(shape) for shape in shapes if shape[0] != batch)

    assert largest_scratch(50) == largest_scratch(500)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("settings", [(3, 1, 1), (5, 1, 2), ((6, 4), (3, 1), (3, 0))])
def test_overlapping_windows_with_ties(name, settings, torch):
    values = np.random.randint(3, size=(2, 5, 11, 9)).astype("f")
    ours, theirs = leaf(values), torch.tensor(values, requires_grad=True)
    results = (
        getattr(ndl, name)(ours, *settings),
        getattr(torch.nn.functional, name)(theirs, *settings),
    )
    for y in results:
        y.sin().sum().backward()
    close(*results)
    close(ours.grad, theirs.grad, 1e-5)
