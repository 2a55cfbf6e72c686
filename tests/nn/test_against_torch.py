"""Layers, losses, optimizers and convolutions, step by step beside PyTorch."""

import numpy as np
import pytest

import needle as ndl
from tests.helpers import ROOT, close, host_only, python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("backend")


def follow(make_layer, shape, make_loss=None, make_optimizer=None, targets=None, inputs=None):
    """Train both for 20 steps from the same weights, in float64, then compare in eval mode."""
    make_loss = make_loss or (lambda nn: nn.MSELoss())
    make_optimizer = make_optimizer or (lambda lib, p: (lib.optim.SGD(p, lr=0.05), None))
    ours, theirs = (make_layer(lib.nn).double() for lib in (ndl, torch))
    ours.load_state_dict(theirs.state_dict(), layout="torch")
    sides = [
        (lib, model, make_loss(lib.nn), *make_optimizer(lib, list(model.parameters())))
        for lib, model in ((ndl, ours), (torch, theirs))
    ]
    for _ in range(20):
        x = (inputs or np.random.standard_normal)(shape)
        y = (targets or np.random.random)(tuple(ours.eval()(x).shape))
        losses = []
        for lib, model, loss, optimizer, schedule in sides:
            optimizer.zero_grad()
            losses.append(loss(model.train()(lib.tensor(x)), lib.tensor(y)))
            losses[-1].sum().backward()
            clip = ndl.optim.clip_grad_norm if lib is ndl else torch.nn.utils.clip_grad_norm_
            clip(model.parameters(), 2.0)
            optimizer.step()
            if schedule:
                schedule.step()
        close(*losses, 1e-8)
    close(ours.eval()(x), theirs.eval()(torch.tensor(x)), 1e-8)


DENSE = {
    "Linear": lambda nn: nn.Linear(4, 4, bias=False),
    **{
        name: lambda nn, name=name: getattr(nn, name)()
        for name in ("ReLU", "Sigmoid", "Tanh", "GELU", "Identity")
    },
    "GELU tanh": lambda nn: nn.GELU("tanh"),
    "LayerNorm": lambda nn: nn.LayerNorm(4),
    "LayerNorm 2d": lambda nn: nn.LayerNorm((5, 4), eps=0.1),
    "BatchNorm1d": lambda nn: nn.BatchNorm1d(5, momentum=0.3),
    "Flatten": lambda nn: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(20)),
    "Dropout": lambda nn: nn.Dropout(0.0),
}
IMAGE = {
    "Conv2d": lambda nn: nn.Conv2d(4, 6, (3, 2), padding=1, groups=2),
    "MaxPool2d": lambda nn: nn.MaxPool2d(2),
    "AvgPool2d": lambda nn: nn.AvgPool2d(3, 2, 1),
    "BatchNorm2d": lambda nn: nn.BatchNorm2d(4),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense_layers(name):
    follow(lambda nn: nn.Sequential(nn.Linear(3, 4), DENSE[name](nn)), (6, 5, 3))


@pytest.mark.parametrize("name", IMAGE)
def test_image_layers(name):
    follow(
        lambda nn: nn.Sequential(nn.Conv2d(2, 4, 3, padding="same"), IMAGE[name](nn)), (3, 2, 7, 6)
    )


def test_embedding():
    follow(
        lambda nn: nn.Embedding(5, 3), (4, 6), inputs=lambda shape: np.random.randint(5, size=shape)
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["MSELoss", "L1Loss", "BCEWithLogitsLoss", "CrossEntropyLoss"])
@pytest.mark.parametrize("shape", [(6, 3), (6, 4, 3)])
def test_losses(name, reduction, shape):
    def labels(shape):
        return np.random.randint(shape[1], size=(shape[0], *shape[2:]))

    targets = labels if name == "CrossEntropyLoss" else None
    follow(
        lambda nn: nn.Linear(3, 4),
        shape,
        lambda nn: getattr(nn, name)(reduction=reduction),
        targets=targets,
    )


@pytest.mark.parametrize("schedule", [None, ("StepLR", 3, 0.5), ("CosineAnnealingLR", 12, 0.001)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_optimizers(name, settings, schedule):
    def make(lib, params):
        groups = [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0, "lr": 0.02}]
        optimizer = getattr(lib.optim, name)(groups, lr=0.05, **settings)
        return optimizer, schedule and getattr(lib.optim.lr_scheduler, schedule[0])(
            optimizer, *schedule[1:]
        )

    follow(
        lambda nn: nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), (6, 3), None, make
    )


def compare_twice(function, arrays, where):
    """Values, gradients, and the gradients of a function of those gradients."""
    inputs = [torch.tensor(a, requires_grad=True) for a in arrays]
    try:
        y = function(torch, *inputs)
    except RuntimeError:
        with pytest.raises(ValueError):
            function(ndl, *arrays)
        return False
    first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum((g * g).sum() for g in first), inputs)
    gradient = ndl.grad(lambda xs: function(ndl, *xs).sin().sum())
    curvature = ndl.grad(lambda xs: sum((g * g).sum() for g in gradient(xs)))
    everything = ndl.jit(lambda xs: [function(ndl, *xs), *gradient(xs), *curvature(xs)])
    for _ in range(3):
        results = everything(arrays)
    for ours, theirs in zip(results, [y, *first, *second], strict=True):
        close(ours, theirs, 1e-8, where)
    return True


def pair(low, high):
    return tuple(np.random.randint(low, high + 1, 2).tolist())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_random_convolutions(monkeypatch):
    compared = 0
    for _ in range(80):
        monkeypatch.setattr(
            ndl.ops.convolution, "WINDOW_VALUES_AT_ONCE", np.random.choice([1, 1 << 20])
        )
        groups, (fan_in, fan_out) = np.random.randint(1, 4), pair(1, np.random.choice([3, 20]))
        shapes = (
            (np.random.randint(1, 4), groups * fan_in, *pair(1, 9)),
            (groups * fan_out, fan_in, *pair(1, 4)),
            (groups * fan_out,),
        )
        settings = (
            (1, "same", pair(1, 2))
            if np.random.rand() < 0.2
            else (pair(1, 3), pair(0, 4), pair(1, 2))
        )
        compared += compare_twice(
            lambda lib, *xs, s=(*settings, groups): lib.nn.functional.conv2d(*xs, *s),
            [np.random.randn(*shape) / 3 for shape in shapes],
            f"{shapes} {settings} {groups}",
        )
    assert compared > 50


def test_random_pooling_with_ties():
    compared = 0
    for _ in range(100):
        name, settings = (
            np.random.choice(["max_pool2d", "avg_pool2d"]),
            [pair(2, 4), pair(1, 3), pair(0, 1)],
        )
        settings[1] = None if np.random.rand() < 0.3 else settings[1]
        settings += [(2, 1)] * (name == "max_pool2d" and np.random.rand() < 0.3)
        x = np.random.randint(3, size=(2, np.random.choice([1, 3, 40]), *pair(3, 9))) - 5.0
        compared += compare_twice(
            lambda lib, x, name=name, s=settings: getattr(lib.nn.functional, name)(x, *s),
            [x],
            f"{name} {x.shape} {settings}",
        )
    assert compared > 70


def residual_network(lib):
    nn = lib.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False)
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
                for _ in range(2)
            )
            self.head = nn.Sequential(
                nn.AvgPool2d(6), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 3)
            )

        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = x + block(x)
            return self.head(x)

    return Network()


def test_a_residual_network_saved_by_pytorch(tmp_path):
    from safetensors.torch import save_file

    x, theirs, ours = torch.randn(4, 3, 12, 12), residual_network(torch), residual_network(ndl)
    theirs(x)
    save_file(theirs.state_dict(), tmp_path / "weights")
    for state in ndl.load(tmp_path / "weights"), theirs.state_dict():
        with pytest.raises(ValueError, match="layout='torch'"):
            ours.load_state_dict(state)
    ours.load_state_dict(ndl.load(tmp_path / "weights"), layout="torch")
    close(ours.eval()(ndl.from_dlpack(x, ndl.device())), theirs.eval()(x), 1e-5)


@host_only
def test_a_pytorch_program_runs_with_its_imports_changed(backend):
    source = (ROOT / "tests/programs/pytorch_habits.py").read_text()
    ported = (
        source.replace("import torch\n", "import needle as torch\n")
        .replace("import torch.nn", "import needle.nn")
        .replace("torch.utils.data", "needle.data")
    )
    for program in [ported, source][: 2 if backend == "cpu" else 1]:
        result = python("-c", program, NEEDLE_BACKEND=backend)
        assert result.returncode == 0, result.stderr
        assert float(result.stdout) < 0.1
