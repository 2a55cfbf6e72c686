"""The functions of the course's homework 0, on numpy arrays, as thin users of needle."""

from collections.abc import Callable
from typing import Any

import numpy as np

import needle as ndl
from needle.apps.mnist import COLUMNS, table_row
from needle.data import parse_mnist

__all__ = [
    "add", "loss_err", "nn_epoch", "parse_mnist", "softmax_loss", "softmax_regression_epoch",
    "softmax_regression_epoch_cpp", "train_nn", "train_softmax",
]  # fmt: skip


def add(x: Any, y: Any) -> Any:
    """x + y"""
    return x + y


def softmax_loss(Z: np.ndarray, y: np.ndarray) -> float:
    """The mean cross-entropy of (n, classes) logits and (n,) labels, computed in Z's dtype."""
    return ndl.nn.SoftmaxLoss()(Z, y).item()


def loss_err(h: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The softmax loss of the logits `h`, and the fraction of the rows that they misclassify."""
    return softmax_loss(h, y), np.count_nonzero(h.argmax(1) != y) / len(y)


def _epoch(
    model: Callable[..., ndl.Tensor],
    X: np.ndarray,
    y: np.ndarray,
    arrays: list[np.ndarray],
    lr: float,
    batch: int,
    device: ndl.Device,
) -> None:
    if len(X) != len(y) or batch < 1:
        raise ValueError(f"cannot take batches of {batch} from {len(X)} rows and {len(y)} labels")
    images, labels = ndl.from_numpy(X, device), ndl.from_numpy(y, device)
    weights = [ndl.nn.Parameter(array, device=device) for array in arrays]
    loss, optimizer = ndl.nn.SoftmaxLoss(), ndl.optim.SGD(weights, lr)
    for i in range(0, len(X), batch):
        loss(model(images[i : i + batch], *weights), labels[i : i + batch]).backward()
        optimizer.step()
    for array, weight in zip(arrays, weights, strict=True):
        array[...] = weight.numpy()


def softmax_regression_epoch(
    X: np.ndarray, y: np.ndarray, theta: np.ndarray, lr: float = 0.1, batch: int = 100
) -> None:
    """One epoch of SGD on the logits X @ theta, on the numpy backend. Updates theta in place."""
    _epoch(ndl.matmul, X, y, [theta], lr, batch, ndl.cpu_numpy())


def softmax_regression_epoch_cpp(
    X: np.ndarray, y: np.ndarray, theta: np.ndarray, lr: float = 0.1, batch: int = 100
) -> None:
    """`softmax_regression_epoch`, on the C++ backend."""
    _epoch(ndl.matmul, X, y, [theta], lr, batch, ndl.cpu())


def nn_epoch(
    X: np.ndarray, y: np.ndarray, W1: np.ndarray, W2: np.ndarray, lr: float = 0.1, batch: int = 100
) -> None:
    """One epoch of SGD on the logits relu(X @ W1) @ W2. Updates W1 and W2 in place."""
    _epoch(lambda x, w1, w2: ndl.relu(x @ w1) @ w2, X, y, [W1, W2], lr, batch, ndl.device())


def _train(
    run_epoch: Callable[[], None],
    logits: Callable[[np.ndarray], np.ndarray],
    sets: list[tuple[np.ndarray, np.ndarray]],
    epochs: int,
) -> None:
    print(table_row(COLUMNS))
    for epoch in range(epochs):
        run_epoch()
        figures = [f"{x:.5f}" for X, y in sets for x in loss_err(logits(X), y)]
        print(table_row([epoch, *figures]), flush=True)


def train_softmax(
    X_tr: np.ndarray,
    y_tr: np.ndarray,
    X_te: np.ndarray,
    y_te: np.ndarray,
    epochs: int = 10,
    lr: float = 0.5,
    batch: int = 100,
    cpp: bool = False,
) -> None:
    """Train softmax regression from zeros, and print both sets' loss and error after each epoch."""
    theta = np.zeros((X_tr.shape[1], int(y_tr.max()) + 1), np.float32)
    run_epoch = softmax_regression_epoch_cpp if cpp else softmax_regression_epoch
    _train(
        lambda: run_epoch(X_tr, y_tr, theta, lr, batch),
        lambda X: X @ theta,
        [(X_tr, y_tr), (X_te, y_te)],
        epochs,
    )


def train_nn(
    X_tr: np.ndarray,
    y_tr: np.ndarray,
    X_te: np.ndarray,
    y_te: np.ndarray,
    hidden_dim: int = 500,
    epochs: int = 10,
    lr: float = 0.5,
    batch: int = 100,
) -> None:
    """Train a two-layer network in float64, and print the same table as `train_softmax`.

    It starts from the weights behind the course's published table, whatever numpy's seed is.
    """
    normal = np.random.RandomState(0).standard_normal
    shapes = (X_tr.shape[1], hidden_dim), (hidden_dim, int(y_tr.max()) + 1)
    W1, W2 = (normal(shape).astype(np.float32) / np.sqrt(shape[1]) for shape in shapes)
    _train(
        lambda: nn_epoch(X_tr, y_tr, W1, W2, lr, batch),
        lambda X: (X @ W1).clip(min=0) @ W2,
        [(X_tr, y_tr), (X_te, y_te)],
        epochs,
    )
