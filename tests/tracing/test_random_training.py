"""Random models, with random changes between steps: jit must equal eager, bit for bit."""

import numpy as np
import pytest

import needle as ndl
from needle import nn, optim
from tests.helpers import identical

pytestmark = pytest.mark.usefixtures("native")


def random_model(rng):
    width = inputs = int(rng.choice([2, 3, 10, 33, 130, 900]))
    layers = []
    for _ in range(rng.integers(1, 4)):
        layers.append(
            nn.Linear(width, width := int(rng.choice([3, 10, 16, 70, 150])), rng.random() < 0.7)
        )
        extras = [
            nn.ReLU(),
            nn.Tanh(),
            nn.GELU(),
            nn.Dropout(0.3),
            nn.BatchNorm1d(width),
            nn.LayerNorm(width),
        ]
        extras.append(nn.Residual(nn.Linear(width, width)))
        layers += [extras[i] for i in rng.permutation(len(extras))[: rng.integers(3)]]
    return (
        nn.Sequential(*layers).to(rng.choice(["float32", "float32", "float64"]).item()),
        inputs,
        width,
    )


def run(seed, wrap):
    rng = np.random.default_rng(seed)
    ndl.manual_seed(seed)
    model, inputs, classes = random_model(rng)
    params = model.parameters()
    optimizer = [
        lambda: optim.SGD(params, 0.01),
        lambda: optim.SGD(params, 0.01, 0.9, weight_decay=0.01, nesterov=rng.random() < 0.5),
        lambda: optim.Adam(params, weight_decay=0.01),
        lambda: optim.AdamW(params),
    ][rng.integers(4)]()
    options = {"clip": rng.random() < 0.3, "gain": 1.0, "rows": int(rng.choice([2, 7, 50, 130]))}

    @wrap
    def step(x, y, update=True):
        loss = nn.SoftmaxLoss()(model(x) * options["gain"], y)
        loss.backward()
        if options["clip"]:
            optim.clip_grad_norm(params, 0.5)
        if update:
            optimizer.step()
        return loss

    def batch(rows):
        return rng.standard_normal((rows, inputs), "f"), rng.integers(classes, size=rows)

    def assign():
        p = params[rng.integers(len(params))]
        p.data = p.data * 0.5

    saved = model.state_dict(), optimizer.state_dict()
    changes = [
        lambda: setattr(optimizer, "lr", rng.random() / 100),
        lambda: setattr(optimizer, "weight_decay", rng.random() / 100),
        lambda: model.train(not model.training),
        lambda: model.load_state_dict(saved[0]),
        lambda: optimizer.load_state_dict(saved[1]),
        lambda: [p.requires_grad_(rng.random() < 0.7) for p in params[1:]],
        lambda: ndl.manual_seed(3),
        lambda: options.update(gain=rng.random()),
        lambda: options.update(clip=not options["clip"]),
        lambda: step(*batch(3)),
        lambda: [step(*batch(options["rows"]), update=False) for _ in range(5)],
        lambda: model(batch(4)[0]).backward(),
        optimizer.zero_grad,
        assign,
    ]
    history = []
    for _ in range(30):
        if rng.random() < 0.25:
            changes[rng.integers(len(changes))]()
        history.append(step(*batch(options["rows"])).numpy())
    return history + list(model.state_dict().values()), step


@pytest.mark.parametrize("seed", range(40))
def test_jit_equals_eager(seed):
    (eager, _), (replayed, step) = run(seed, lambda f: f), run(seed, ndl.jit)
    for a, b in zip(replayed, eager, strict=True):
        identical(a, b)
    assert step.counts["replayed"] > 0 and step.counts["eager"] == 0
