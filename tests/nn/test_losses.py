import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.nn import functional as F
from tests.helpers import close, identical, leaf
from tests.nn.beside_torch import follows_torch, normal, torch

pytestmark = pytest.mark.usefixtures("backend")
reductions = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
WEIGHT = np.array([0.5, 2.0, 1.0, 0.1])


def maker(name, **options):
    def make(nn):
        lib = ndl if nn is ndl.nn else torch
        arrays = {k: v for k, v in options.items() if isinstance(v, np.ndarray)}
        tensors = {k: lib.tensor(v, dtype=lib.float32) for k, v in arrays.items()}
        return getattr(nn, name)(**options | tensors)

    return make


@reductions
@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 2, 2), (4,)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CrossEntropyLoss", {"weight": WEIGHT}),
        ("CrossEntropyLoss", {"ignore_index": -1}),
        ("CrossEntropyLoss", {"label_smoothing": 0.2}),
        ("CrossEntropyLoss", {"weight": WEIGHT, "ignore_index": 2, "label_smoothing": 0.2}),
        ("NLLLoss", {}),
        ("NLLLoss", {"weight": WEIGHT, "ignore_index": -100}),
    ],
)
def test_class_losses_follow_pytorch(name, options, shape, reduction):
    def draw():
        if len(shape) == 1:
            return [np.random.randn(4), np.array(1)]
        labels = np.random.randint(4, size=shape[:1] + shape[2:])
        labels[0], labels[1] = options.get("ignore_index", 0), 3
        return [np.random.randn(*shape), labels]

    follows_torch(maker(name, reduction=reduction, **options), draw)


@reductions
@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 2)])
@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "label_smoothing": 0.3}])
def test_soft_labels_follow_pytorch(options, shape, reduction):
    follows_torch(
        maker("CrossEntropyLoss", reduction=reduction, **options),
        lambda: [np.random.randn(*shape), np.random.rand(*shape)],
    )


@reductions
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HuberLoss", {}),
        ("HuberLoss", {"delta": 0.3}),
        ("SmoothL1Loss", {"beta": 0.3}),
        ("SmoothL1Loss", {"beta": 0}),
        ("BCELoss", {}),
        ("BCELoss", {"weight": WEIGHT}),
        ("BCEWithLogitsLoss", {"weight": WEIGHT}),
        ("BCEWithLogitsLoss", {"weight": WEIGHT[:3, None], "pos_weight": WEIGHT}),
    ],
)
def test_elementwise_losses_follow_pytorch(name, options, reduction):
    follows_torch(
        maker(name, reduction=reduction, **options),
        lambda: list(np.random.uniform(0.05, 0.95, (2, 3, 4))),
    )


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "batchmean", "sum", "none"])
def test_kl_divergence_follows_pytorch(reduction):
    follows_torch(maker("KLDivLoss", reduction=reduction), lambda: list(np.random.rand(2, 3, 4)))
    follows_torch(maker("KLDivLoss", reduction=reduction, log_target=True), normal((3, 4), (3, 4)))


INF = float("inf")


@pytest.mark.parametrize(
    ("name", "options", "values", "target"),
    [
        ("BCELoss", {}, [0, 1, 1e-40, 1e-20, 1e-9, 1 - 1e-7] * 2, [0.0] * 6 + [1.0] * 6),
        ("BCEWithLogitsLoss", {"pos_weight": np.array(3)}, [-200, 0, 200] * 2, [0.0, 1.0] * 3),
        ("HuberLoss", {}, [0, 1, -1, 1e30, INF, -INF], [0.0] * 6),
        ("SmoothL1Loss", {"beta": 2}, [0, 2, -2, 1e30, INF, -INF], [0.0] * 6),
        ("KLDivLoss", {}, [-1, -200, 0], [0.0, 0.0, 1.0]),
        ("NLLLoss", {"ignore_index": -1}, [[-INF, 0], [-INF, 0]], [1, -1]),
        ("CrossEntropyLoss", {"ignore_index": -1}, [[-INF, 0], [-INF, 1e30]], [-1, 1]),
        ("CrossEntropyLoss", {"label_smoothing": 1}, [[-200, 0], [5, 200]], [0, 1]),
    ],
)
def test_edge_values_give_what_pytorch_gives(name, options, values, target):
    seen = []
    for lib in ndl, torch:
        x = lib.tensor(values, dtype=lib.float32, requires_grad=True)
        losses = maker(name, reduction="none", **options)(lib.nn)(x, lib.tensor(target))
        losses.sum().backward()
        seen.append([losses.detach().numpy(), x.grad.numpy()])
    for ours, theirs in zip(*seen, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-37, equal_nan=False, strict=True)


@pytest.mark.parametrize("weight", [None, [1, 2]])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_batch_that_is_all_ignored_has_no_mean_and_no_gradient(loss, weight):
    x = leaf([[1, 2], [3, 4]])
    mean = loss(x, [-1, -1], weight, ignore_index=-1)
    mean.backward()
    assert np.isnan(mean.item())
    close(x.grad, np.zeros((2, 2)))


def test_ignoring_labels_keeps_the_fused_kernel():
    with ndl.profile() as profile:
        F.cross_entropy(leaf(np.ones((3, 4))), np.uint8([0, 1, 3]), ignore_index=-1).backward()
    assert "softmax_loss" in profile.seconds and "exp" not in profile.seconds


@pytest.mark.parametrize("target", [[True, False], [1, 0]])
def test_yes_or_no_targets_need_not_be_floats(target):
    x = ndl.tensor([0.2, 0.7])
    for loss in nn.BCELoss(), nn.BCEWithLogitsLoss(pos_weight=2), nn.KLDivLoss():
        identical(loss(x, target), loss(x, [1.0, 0.0]))


def test_weights_are_saved_but_not_trained_and_keep_the_losss_precision():
    loss = nn.CrossEntropyLoss(weight=WEIGHT)
    assert list(loss.state_dict()) == ["weight"] and loss.parameters() == []
    assert loss(ndl.ones(1, 4), [0]).dtype == ndl.float32


def test_a_replay_still_checks_probabilities(replaying):
    loss = ndl.jit(F.binary_cross_entropy)
    for _ in range(3):
        loss(ndl.rand(2), ndl.rand(2))
    assert loss.counts["replayed"] == 1
    with pytest.raises(ValueError, match="from 0 to 1"):
        loss(ndl.rand(2) + 1, ndl.rand(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.cross_entropy(x, [0, -100]), "label -100 is out of range"),
        (lambda x: F.cross_entropy(x, [0, -2], ignore_index=-1), "label -2 is out of range"),
        (lambda x: F.cross_entropy(x, [0, 1], [1, 2]), "each of the 3 classes"),
        (lambda x: F.cross_entropy(x, [0, 1], label_smoothing=2), "from 0 to 1"),
        (lambda x: F.cross_entropy(x, x, ignore_index=0), "needs class indices"),
        (lambda x: F.cross_entropy(x[0], x[0]), "BCEWithLogitsLoss"),
        (lambda x: F.cross_entropy(x, [0, 1], ignore_index=0, reduction="all"), "reduction"),
        (lambda x: nn.CrossEntropyLoss(x[0]), "as weight="),
        (lambda x: F.nll_loss(x, [0, -1]), "index -1 is out of range for 3 classes"),
        (lambda x: F.nll_loss(x, [0]), r"nll_loss: the labels \(1,\)"),
        (lambda x: F.binary_cross_entropy(x * 2, x), "not 2.0; for logits"),
        (lambda x: F.binary_cross_entropy(x, -x), "not -1.0"),
        (lambda x: F.binary_cross_entropy(x, x, ndl.ones(2)), r"weight: .*\(2,\)"),
        (lambda x: nn.BCEWithLogitsLoss(pos_weight=x)(x[0], x[0]), "does not broadcast"),
        (lambda x: F.huber_loss(x, x, delta=0), "above 0"),
        (lambda x: F.smooth_l1_loss(x, x, beta=-1), "at least 0"),
        (lambda x: F.smooth_l1_loss(x, x[0]), "broadcasting"),
        (lambda x: nn.KLDivLoss(reduction="batch"), "batchmean"),
        (lambda x: nn.MSELoss(reduction="batchmean"), "reduction must be"),
    ],
)
def test_a_misfit_is_named(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(ndl.ones(2, 3))
