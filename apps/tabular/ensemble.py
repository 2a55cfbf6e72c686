"""The mean of a few small networks, which train side by side as one batched model."""

import math
from itertools import pairwise

import numpy as np
from tqdm import tqdm

import needle as ndl
from needle import nn

NETWORKS, FOLDS = 5, 7
LEARNING_RATE, WEIGHT_DECAY = 0.003, 0.1
CHUNK = 1024  # rows that are predicted at once


class BatchedLinear(nn.Module):
    """A linear layer for each network: (NETWORKS, rows, inputs) -> (NETWORKS, rows, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight = nn.Parameter((2 * ndl.rand(NETWORKS, inputs, outputs) - 1) / inputs**0.5)
        self.bias = nn.Parameter(ndl.zeros(NETWORKS, 1, outputs))

    def forward(self, x: ndl.Tensor) -> ndl.Tensor:
        return x @ self.weight + self.bias


class Ensemble:
    def __init__(self, inputs: int, hidden: list[int], device: str | None = None) -> None:
        layers: list[nn.Module] = []
        for sizes in pairwise([inputs, *hidden, 1]):
            layers += [BatchedLinear(*sizes), nn.ReLU()]
        self.networks = nn.Sequential(*layers[:-1]).to(ndl.device(device))
        self.device, self.mean, self.std = device, 0.0, 1.0

    def fit(
        self, X: np.ndarray, y: np.ndarray, epochs: int | None = None, jit: bool = True
    ) -> np.ndarray:
        """Train, and return each epoch's RMSE on the training and the validation rows.

        Each network has its own validation fold, which it does not train on, and ends with the
        weights of the epoch in which it did best there.
        """
        self.mean, self.std = y.mean(), y.std() or 1
        y = (y - self.mean) / self.std
        inputs, targets = (ndl.tensor(a, ndl.float32, self.device) for a in (X, y[:, None]))
        fold, order = math.ceil(len(y) / FOLDS), np.random.permutation(len(y))
        rows = np.stack([np.roll(order, i * fold) for i in range(NETWORKS)])
        validation, training = rows[:, :fold], rows[:, fold:]

        batch = int(np.clip(len(y) // 32, 16, 256))
        epochs = epochs or int(np.clip(800_000 // len(y), 20, 100))
        optimizer = ndl.optim.AdamW(
            self.networks.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY
        )
        scheduler = ndl.optim.CosineAnnealingLR(optimizer, epochs)

        def eager_step(rows: ndl.Tensor) -> ndl.Tensor:
            loss = nn.MSELoss()(self.networks(inputs[rows]), targets[rows])
            loss.backward()
            optimizer.step()
            return loss.detach()

        step = ndl.jit(eager_step) if jit else eager_step
        history, best_errors, best = [], np.full(NETWORKS, np.inf), self.networks.state_dict()
        for _ in tqdm(range(epochs), "training", leave=False, disable=None):
            shuffled = training[:, np.random.permutation(training.shape[1])]
            batches = np.array_split(shuffled, math.ceil(shuffled.shape[1] / batch), axis=1)
            losses = [step(ndl.tensor(rows, device=self.device)).item() for rows in batches]
            scheduler.step()
            errors = np.mean((self._outputs(X, validation) - y[validation]) ** 2, axis=1)
            history.append([np.mean(losses), errors.mean()])
            improved = ndl.tensor((errors < best_errors)[:, None, None], device=self.device)
            for name, weights in self.networks.state_dict().items():
                best[name] = ndl.where(improved, weights, best[name])
            best_errors = np.fmin(errors, best_errors)
        self.networks.load_state_dict(best)
        return np.sqrt(history) * self.std

    def predict(self, X: np.ndarray) -> np.ndarray:
        scaled = self._outputs(X, np.arange(len(X))[None]).mean(axis=0, dtype=float)
        return scaled * self.std + self.mean

    @ndl.no_grad()
    def _outputs(self, X: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Each network's outputs on `rows`, whose shape is (NETWORKS, n), or (1, n) for all."""
        chunks = np.array_split(rows, math.ceil(rows.shape[1] / CHUNK), axis=1)
        outputs = [self.networks(ndl.tensor(X[rows], ndl.float32, self.device)) for rows in chunks]
        return np.concatenate([output.numpy()[..., 0] for output in outputs], axis=1)
