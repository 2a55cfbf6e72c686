import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.nn import functional as F
from tests.helpers import close
from tests.nn.beside_torch import follows_torch, normal, torch

pytestmark = pytest.mark.usefixtures("backend")

LAYERS = {
    "LayerNorm": lambda nn: nn.LayerNorm(5),
    "LayerNorm without bias": lambda nn: nn.LayerNorm((2, 5), 0.1, bias=False),
    "LayerNorm without weights": lambda nn: nn.LayerNorm([6, 2, 5], 1e-3, False),
    "RMSNorm": lambda nn: nn.RMSNorm(5),
    "RMSNorm without weights": lambda nn: nn.RMSNorm((2, 5), 0.1, False),
    "GroupNorm": lambda nn: nn.GroupNorm(2, 6),
    "GroupNorm without bias": lambda nn: nn.GroupNorm(6, 6, bias=False),
    "GroupNorm without weights": lambda nn: nn.GroupNorm(1, 6, 0.1, False),
    "GroupNorm of rows": lambda nn: nn.Sequential(nn.Flatten(), nn.GroupNorm(4, 60)),
    "BatchNorm": lambda nn: nn.BatchNorm2d(6, 0.1, 0.3),
    "BatchNorm without bias": lambda nn: nn.BatchNorm2d(6, bias=False),
    "BatchNorm without weights": lambda nn: nn.BatchNorm2d(6, affine=False),
    "BatchNorm untracked": lambda nn: nn.BatchNorm2d(6, track_running_stats=False),
    "BatchNorm of rows": lambda nn: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(60, 0.1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_follow_pytorch(name):
    follows_torch(LAYERS[name], normal((3, 6, 2, 5)))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_as_a_function_moves_the_statistics_that_it_is_given(training):
    arrays, seen = [np.random.randn(4, 3, 2), *np.random.rand(4, 3)], []
    for lib in ndl, torch:
        tensors = [lib.tensor(a) for a in arrays]
        seen.append([lib.nn.functional.batch_norm(*tensors, training, 0.4, 0.01), *tensors])
    for ours, theirs in zip(*seen, strict=True):
        close(ours, theirs, 1e-12)


def test_rms_norm_takes_its_eps_from_the_dtype():
    x = np.full((1, 3), 1e-4, "float32")
    close(F.rms_norm(x, [3]), torch.nn.functional.rms_norm(torch.tensor(x), [3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.layer_norm(x, (3, 3)), r"\(2, 4, 3\) does not end in \(3, 3\)"),
        (lambda x: F.layer_norm(x, 3, ndl.ones(1)), r"weight must be \(3,\), not \(1,\)"),
        (lambda x: F.layer_norm(x, 3, None, ndl.ones(4, 3)), r"bias must be \(3,\)"),
        (lambda x: F.rms_norm(x, 4), r"does not end in \(4,\)"),
        (lambda x: F.group_norm(x, 3), "do not form 3 groups"),
        (lambda x: nn.GroupNorm(3, 4), "do not form 3 groups"),
        (lambda x: nn.GroupNorm(2, 6)(x), r"weight must be \(4,\), not \(6,\)"),
        (lambda x: F.batch_norm(x, None, None), "must be tensors"),
        (lambda x: F.batch_norm(x, np.zeros(4), np.ones(4), training=True), "must be tensors"),
        (lambda x: F.batch_norm(x, ndl.zeros(4), ndl.ones(1)), r"running_var must be \(4,\)"),
        (lambda x: F.batch_norm(x[0, 0], None, None, training=True), "n, channels"),
    ],
)
def test_a_misfit_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ndl.ones(2, 4, 3))
