"""The larger models: their sizes, their data, and their first weights in PyTorch's layouts."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Job
from benchmarks.workloads import Array, normal

LR, DECAY = 1e-3, 0.01  # AdamW's
BATCHES = 8  # which the steps go round
CHECKED_STEP = 5  # whose loss the contestants must agree on
VISCOSITY = 0.01 / math.pi

Shapes = dict[str, tuple[int, ...]]


def _integers(high: int, *shape: int, seed: int) -> Array:
    return np.random.default_rng(seed).integers(high, size=shape)


def _text(vocabulary: int, batch: int, length: int, seed: int) -> Array:
    """Each token is near the last. On pure noise, a wrong model too would score log(vocabulary)."""
    strides = _integers(3, batch, length + 1, seed=seed)
    return (_integers(vocabulary, batch, 1, seed=seed) + strides.cumsum(1)) % vocabulary


def _affine(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


class GPT(NamedTuple):
    width: int = 128
    depth: int = 4
    length: int = 64
    batch: int = 12
    heads: int = 4
    vocabulary: int = 65

    def data(self, seed: int) -> tuple[Array, ...]:
        tokens = _text(self.vocabulary, self.batch, self.length, seed)
        return tokens[:, :-1].copy(), tokens[:, 1:].flatten()

    def shapes(self) -> Shapes:
        n = self.width
        block = _affine("norm1", n) | _affine("norm2", n)
        block |= {"qkv.weight": (3 * n, n), "mix.weight": (n, n)}
        block |= {"up.weight": (4 * n, n), "down.weight": (n, 4 * n)}
        return {
            "tokens.weight": (self.vocabulary, n),
            "positions.weight": (self.length, n),
            **{f"blocks.{i}.{k}": shape for i in range(self.depth) for k, shape in block.items()},
            **_affine("norm", n),
        }


class LSTM(NamedTuple):
    width: int = 200
    depth: int = 2
    length: int = 35
    batch: int = 20
    vocabulary: int = 65

    def data(self, seed: int) -> tuple[Array, ...]:
        tokens = _text(self.vocabulary, self.batch, self.length, seed).T.copy()
        return tokens[:-1], tokens[1:].flatten()

    def shapes(self) -> Shapes:
        n = self.width
        shapes: Shapes = {"tokens.weight": (self.vocabulary, n)}
        for i, source in itertools.product(range(self.depth), ("ih", "hh")):
            shapes[f"lstm.weight_{source}_l{i}"] = 4 * n, n
            shapes[f"lstm.bias_{source}_l{i}"] = (4 * n,)
        return shapes | _affine("head", self.vocabulary, n)


class ResNet(NamedTuple):
    width: int = 16
    depth: int = 3
    size: int = 32
    batch: int = 64
    classes: int = 10

    def blocks(self) -> list[tuple[int, int, int]]:
        """Channels in, channels out and stride. All but the first double the channels."""
        later = [(self.width << i, 2 * self.width << i, 2) for i in range(self.depth - 1)]
        return [(self.width, self.width, 1), *later]

    def data(self, seed: int) -> tuple[Array, ...]:
        images = normal(self.batch, 3, self.size, self.size, seed=seed)
        return images, _integers(self.classes, self.batch, seed=seed)

    def shapes(self) -> Shapes:
        filters = {"stem": (self.width, 3, 3, 3)}
        for i, (before, after, stride) in enumerate(self.blocks()):
            filters[f"blocks.{i}.first"] = after, before, 3, 3
            filters[f"blocks.{i}.second"] = after, after, 3, 3
            if stride > 1:
                filters[f"blocks.{i}.shortcut"] = after, before, 1, 1
        shapes = _affine("head", self.classes, after)
        for name, shape in filters.items():
            shapes[f"{name}.0.weight"] = shape
            for part in "weight", "bias", "running_mean", "running_var":
                shapes[f"{name}.1.{part}"] = shape[:1]
        return shapes


class PINN(NamedTuple):
    """u(x, t), trained on the residual of Burgers' equation: u_t + u u_x - VISCOSITY u_xx."""

    width: int = 64
    depth: int = 3
    batch: int = 1024

    def data(self, seed: int) -> tuple[Array, ...]:
        points = np.random.default_rng(seed).uniform((-1, 0), 1, (self.batch, 2))
        return (points.astype(np.float32),)

    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for i, (before, after) in enumerate(itertools.pairwise([2, *[self.width] * self.depth, 1])):
            shapes |= _affine(f"layers.{2 * i}", after, before)
        return shapes


class Wide(NamedTuple):
    """A ReLU network whose step is nearly all large products."""

    width: int = 1024
    depth: int = 2
    batch: int = 256

    def widths(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise([784, *[self.width] * self.depth, 10]))

    def data(self, seed: int) -> tuple[Array, ...]:
        return normal(self.batch, 784, seed=seed), _integers(10, self.batch, seed=seed)

    def shapes(self) -> Shapes:
        layers = (
            _affine(str(2 * i), after, before) for i, (before, after) in enumerate(self.widths())
        )
        return {name: shape for layer in layers for name, shape in layer.items()}


Model = GPT | LSTM | ResNet | PINN | Wide
MODELS: dict[str, Model] = {"gpt": GPT(), "lstm": LSTM(), "resnet": ResNet(), "pinn": PINN()}
DISTILGPT2 = GPT(width=768, depth=6, length=128, batch=4, heads=12, vocabulary=50257)


def weights(model: Model) -> dict[str, Array]:
    arrays = {}
    for seed, (name, shape) in enumerate(model.shapes().items()):
        if len(shape) > 1:
            arrays[name] = normal(*shape, seed=seed) / math.prod(shape[1:]) ** 0.5
        else:
            arrays[name] = np.full(shape, name.endswith(("weight", "running_var")), np.float32)
    return arrays


def job(step: Callable[..., Any], model: Model, place: Callable[[Array], Any]) -> Job:
    """`step(*batch)` returns the loss, and `place` makes a tensor of an array."""
    batches = itertools.cycle([tuple(map(place, model.data(seed))) for seed in range(BATCHES)])
    losses = [step(*next(batches)).item() for _ in range(CHECKED_STEP)]
    return Job(lambda: step(*next(batches)), lambda: losses[-1])


def named(text: str) -> Model:
    """A model from its name and any sizes that differ, as in "gpt:width=256,depth=2"."""
    name, _, changes = text.partition(":")
    if name not in MODELS:
        raise ValueError(f"there is no model {name}; choose from {', '.join(MODELS)}")
    sizes = MODELS[name]._asdict()
    for change in filter(None, changes.split(",")):
        size, _, value = change.partition("=")
        if size not in sizes or not value.isdecimal() or int(value) < 1:
            raise ValueError(f"{text}: set {', '.join(sizes)} to whole numbers from 1 up")
        sizes[size] = int(value)
    return type(MODELS[name])(**sizes)
