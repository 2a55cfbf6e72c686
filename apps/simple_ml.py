"""The functions of the course's homework 0, on numpy arrays, as thin users of needle."""

from collections.abc import Callable
from typing import Any

import numpy as np

import needle as ndl
from needle.data import parse_mnist

__all__ = [
    "add", "nn_epoch", "parse_mnist", "softmax_loss", "softmax_regression_epoch",
    "softmax_regression_epoch_cpp",
]  # fmt: skip


def add(x: Any, y: Any) -> Any:
    """x + y"""
    return x + y


def softmax_loss(Z: np.ndarray, y: np.ndarray) -> float:
    """The mean cross-entropy of (n, classes) logits and (n,) labels, computed in Z's dtype."""
    return ndl.nn.SoftmaxLoss()(Z, y).item()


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
