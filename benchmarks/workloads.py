"""The work that every contestant gets: the same data, the same first weights, the same rule."""

import gzip
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

MOMENTUM, BETAS, EPS = 0.9, (0.9, 0.999), 1e-8
CNN_BATCH, CNN_LR, CNN_DROPOUT = 50, 0.03, 0.25
LAYER_IMAGES, LAYER_WEIGHTS = (32, 64, 32, 32), (64, 64, 3, 3)
CHAIN_LENGTH = 10_000


def mnist(part: str = "train") -> tuple[Array, Array]:
    """Read without needle, which the peers' processes do not import."""
    folder = Path(__file__).parents[1] / "needle/data/mnist"
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return np.divide(images, 255, dtype=np.float32).reshape(-1, 784), labels.astype(np.int64)


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def cnn_weights() -> list[Array]:
    """Those of apps/mnist_cnn.py, each followed by its bias. Linear weights are (in, out)."""
    shapes = [(32, 1, 3, 3), (64, 32, 3, 3), (1600, 128), (128, 10)]
    arrays = []
    for shape in shapes:
        fan_in, fan_out = (np.prod(shape[1:]), shape[0]) if len(shape) == 4 else shape
        arrays += [normal(*shape) * float(2 / fan_in) ** 0.5, np.zeros(fan_out, np.float32)]
    return arrays


class Network(NamedTuple):
    """Dense layers with ReLU between them. One output means squared error; more, cross-entropy."""

    widths: tuple[int, ...]
    batch: int
    steps: int
    rule: str  # "sgd", "momentum" or "adam"
    lr: float

    @property
    def on_mnist(self) -> bool:
        """The published models, which have no biases."""
        return self.widths[0] == 784

    @property
    def regression(self) -> bool:
        return self.widths[-1] == 1

    @property
    def flop(self) -> int:
        """Of an epoch's products. The first layer passes no gradient back."""
        sizes = [fan_in * fan_out for fan_in, fan_out in itertools.pairwise(self.widths)]
        return 2 * self.batch * self.steps * (3 * sum(sizes) - sizes[0])

    def data(self) -> tuple[Array, Array]:
        if self.on_mnist:
            X, y = mnist()
            return X[: self.batch * self.steps], y[: self.batch * self.steps]
        X = normal(self.batch * self.steps, self.widths[0])
        scores = X @ normal(self.widths[0], self.widths[-1], seed=1) / self.widths[0] ** 0.5
        return X, scores if self.regression else scores.argmax(1)

    def weights(self) -> list[Array]:
        arrays = []
        for fan_in, fan_out in itertools.pairwise(self.widths):
            arrays.append(normal(fan_in, fan_out, seed=2) / fan_in**0.5)
            arrays += [] if self.on_mnist else [np.zeros(fan_out, np.float32)]
        return arrays

    def layers(self, weights: list[Any]) -> list[tuple[Any, Any]]:
        if self.on_mnist:
            return [(w, None) for w in weights]
        return list(zip(weights[::2], weights[1::2], strict=True))

    def forward(self, weights: list[Any], x: Any, relu: Any) -> Any:
        for i, (w, b) in enumerate(self.layers(weights)):
            x = (relu(x) if i else x) @ w
            x = x if b is None else x + b
        return x

    def loss(self, weights: list[Any]) -> float:
        """The one judge of every contestant's weights."""
        X, y = (a[:5000] for a in self.data())
        z = self.forward([np.asarray(w, float) for w in weights], X, lambda x: np.maximum(x, 0))
        if self.regression:
            return float(np.mean((z - y) ** 2))
        return float(np.mean(np.logaddexp.reduce(z, axis=1) - z[np.arange(len(y)), y]))

    def updated(self, w: Any, g: Any, m: Any, v: Any, t: Any) -> tuple[Any, Any, Any]:
        """The rule as a pure function, for the compilers. `t` counts from 1."""
        if self.rule == "sgd":
            return w - self.lr * g, m, v
        if self.rule == "momentum":
            m = MOMENTUM * m + g
            return w - self.lr * m, m, v
        m, v = BETAS[0] * m + (1 - BETAS[0]) * g, BETAS[1] * v + (1 - BETAS[1]) * g * g
        root = (1 - BETAS[1] ** t) ** 0.5
        return w - self.lr * root / (1 - BETAS[0] ** t) * m / (v**0.5 + EPS * root), m, v


NETWORKS = {
    "softmax": Network((784, 10), 100, 600, "sgd", 0.2),
    "mlp": Network((784, 400, 10), 100, 600, "sgd", 0.2),
    "regression": Network((117, 16, 8, 1), 32, 84, "momentum", 0.003),
    "deep, momentum": Network((203, 301, 157, 83, 7), 77, 100, "momentum", 0.01),
    "deep, Adam": Network((131, 257, 129, 65, 33, 11), 53, 100, "adam", 0.001),
    "wide, Adam": Network((515, 1001, 503, 13), 211, 20, "adam", 0.001),
}


def matrices(m: int, k: int, n: int, order: str, convert: Any) -> tuple[Any, Any]:
    """`order` has an "n" or a "t" for each operand: stored as it is, or transposed."""
    a = convert(normal(m, k)) if order[0] == "n" else convert(normal(k, m)).T
    b = convert(normal(k, n, seed=1)) if order[1] == "n" else convert(normal(n, k, seed=1)).T
    return a, b


def checksum(x: Any) -> float:
    return float(np.abs(np.asarray(x)).mean(dtype=float))
