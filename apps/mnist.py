"""The MNIST apps' flags and training loop."""

import math
import sys
import zlib
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import needle as ndl
from needle.apps.common import checkpoints, cli, plots

COLUMNS = ("Epoch", "Train Loss", "Train Err", "Test Loss", "Test Err")
EVAL_BATCH = 500

# These change how a run is carried out or how far it goes, but not what it computes.
_FREE_FLAGS = {"epochs", "device", "no_jit", "bf16", "plot", "checkpoint", "mpi"}


def parser(description: str | None, epochs: int, lr: float, batch: int = 100) -> cli.Parser:
    flags = cli.Parser(description)
    flags.add_argument("--epochs", type=cli.count, default=epochs, help="passes over the data")
    flags.add_argument("--lr", type=cli.positive, default=lr, help="learning rate")
    flags.add_argument("--batch", type=cli.count, default=batch, help="images per step")
    flags.add_argument("--data", type=Path, metavar="DIR", help="another set in MNIST's format")
    flags.add_argument(
        "--checkpoint", type=cli.output_file, metavar="FILE", help="save each epoch, and resume"
    )
    flags.add_argument("--mpi", action="store_true", help="share each batch among MPI ranks")
    return flags


def table_row(cells: Any) -> str:
    return (
        "| "
        + " | ".join(f"{x:>{len(name)}}" for x, name in zip(cells, COLUMNS, strict=True))
        + " |"
    )


@ndl.no_grad()
def predict(model: Callable[..., ndl.Tensor], images: ndl.Tensor) -> ndl.Tensor:
    return ndl.cat([model(batch) for batch in images.split(EVAL_BATCH)])


def evaluate(logits: ndl.Tensor, labels: ndl.Tensor) -> list[float]:
    """The loss and the error rate."""
    errors = logits.argmax(axes=1) != labels
    return [ndl.nn.SoftmaxLoss()(logits, labels).item(), errors.sum().item() / len(labels)]


def train(
    build: Callable[[int, int, Namespace], ndl.nn.Module],
    step: Callable[..., None],
    options: Namespace,
    momentum: float = 0.0,
    decay: float = 1.0,
) -> None:
    """Train `build(pixels, classes, options)` by SGD, on batches in file order.

    `step(model, optimizer, images, labels)` learns from one batch. Each epoch prints a row of the
    table, and multiplies the learning rate by `decay`.
    """
    leader = not options.mpi or ndl.distributed.rank == 0
    device = ndl.device(options.device)
    cli.check_distinct(checkpoint=options.checkpoint, plot=options.plot)
    plots.check(options.plot)
    arrays = ndl.data.load_mnist(options.data)
    if not all(a.size for a in arrays):
        raise ValueError(f"{options.data} has no training images, or no test images")
    X, y, X_test, y_test = (ndl.from_numpy(a, device) for a in arrays)

    ndl.manual_seed(options.seed)
    classes = max(y.max().item(), y_test.max().item()) + 1
    model = build(X.shape[1], classes, options).to(device)
    optimizer: Any = ndl.optim.SGD(model.parameters(), options.lr, momentum)
    scheduler = ndl.optim.StepLR(optimizer, step_size=1, gamma=decay)

    objects = {"model": model, "optimizer": optimizer, "schedule": scheduler}
    settings = {f"--{k}": v for k, v in vars(options).items() if k not in _FREE_FLAGS}
    history: list[list[float]] = []
    if options.checkpoint and leader:
        fingerprint = " ".join(f"{zlib.crc32(a.data):08x}" for a in arrays)
        settings = {
            "model": type(model).__name__,
            **settings,
            "--data": f"of checksum {fingerprint}",
        }
        history = checkpoints.resume(options.checkpoint, settings, objects)
    if options.mpi:
        optimizer = ndl.distributed.DataParallel(optimizer)
        history, scheduler_state = ndl.distributed.broadcast((history, scheduler.state_dict()))
        scheduler.load_state_dict(scheduler_state)

    step = partial(step, model, optimizer)
    step = step if options.no_jit else ndl.jit(step)
    forward = model if options.no_jit else ndl.jit(model)
    if leader and len(history) >= options.epochs:
        print(f"{options.checkpoint} has had {len(history)} epochs already.", file=sys.stderr)
    if leader:
        print(table_row(COLUMNS), flush=True)
    for epoch in range(len(history), options.epochs):
        model.train()
        starts = range(0, len(X), options.batch)
        with ndl.autocast(options.bf16):
            for i in tqdm(starts, f"epoch {epoch}", leave=False, disable=None if leader else True):
                batch = X[i : i + options.batch], y[i : i + options.batch]
                step(*(optimizer.share(*batch) if options.mpi else batch))
        scheduler.step()
        if not leader:
            continue
        model.eval()
        metrics = evaluate(predict(forward, X), y) + evaluate(predict(forward, X_test), y_test)
        if not all(map(math.isfinite, metrics)) or metrics[0] > 100 * math.log(max(classes, 2)):
            raise FloatingPointError(
                f"training diverged in epoch {epoch}, with a loss of {metrics[0]:.5g}; lower --lr"
            )
        history.append(metrics)
        print(table_row([epoch, *(f"{x:.5f}" for x in metrics)]), flush=True)
        if options.checkpoint:
            checkpoints.save(options.checkpoint, settings, objects, history)

    if options.plot and leader:
        probs = predict(model.eval(), X_test).softmax().numpy()
        plots.mnist(options.plot, np.array(history), arrays[2], arrays[3], probs)
