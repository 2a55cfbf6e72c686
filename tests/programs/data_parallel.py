"""Trains under MPI and alone, and checks that the weights agree. An argument names a mishap."""

import os
import signal
import sys

import numpy as np

import needle as ndl
from needle import distributed, nn, optim

mishap = sys.argv[1] if distributed.rank == 1 and len(sys.argv) > 1 else None
rng = np.random.default_rng(0)
batches = [
    (rng.normal(size=(n, 3)), rng.normal(size=(n, 2))) for n in [7] * 5 + [1, 2, 7, 1, 1, 1, 7]
]
OPTIMIZERS = [
    lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
    lambda p: optim.Adam(p, 0.01),
    lambda p: optim.AdamW(p, 0.01),
    lambda p: optim.RMSprop(p, momentum=0.5),
]


def train(make_optimizer, parallel, wrap):
    ndl.manual_seed(distributed.rank if parallel else 0)
    width = 5 if mishap == "differ" else 4
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 2)).double()
    model.unused, model.rare = (nn.Parameter(np.ones(2)) for _ in range(2))
    optimizer = make_optimizer(model.parameters())
    if parallel:
        optimizer = distributed.DataParallel(optimizer, max_norm=1.0)

    def closure(x, y, marked, any_marked):
        prediction = model(x) + marked * model.rare if any_marked else model(x)
        nn.MSELoss()(prediction, y).backward()
        if not parallel or mishap == "clip":
            optim.clip_grad_norm(model.parameters(), 1.0)

    @wrap
    def step(*batch):
        optimizer.step(lambda: closure(*batch))

    for i, (x, y) in enumerate(batches):
        # Only some steps' first rows use `rare`, so most ranks have no gradient for it.
        batch = x, y, np.eye(len(x), 1) * (i % 4 == 3)
        batch = optimizer.share(*batch) if parallel else batch
        step(*batch, bool(batch[2].any()))
        optimizer.lr *= 0.9
        if parallel and i == 3:
            if mishap == "raise":
                raise KeyError("the cause")
            if mishap == "rate":
                optimizer.lr *= 0.5
            if mishap == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if mishap in ("exit 0", "exit 3"):
                sys.exit(int(mishap[-1]))
    return model.state_dict()


for make in OPTIMIZERS:
    alone = train(make, False, lambda f: f)
    for wrap in (lambda f: f), ndl.jit:
        for key, value in train(make, True, wrap).items():
            np.testing.assert_allclose(value.numpy(), alone[key].numpy(), 1e-11, 1e-13, err_msg=key)
with np.testing.assert_raises_regex(ValueError, "cannot wrap LBFGS"):
    distributed.DataParallel(optim.LBFGS([nn.Parameter(1.0)]))
sys.stdout.write(f"{ndl.get_num_threads()}\n")
