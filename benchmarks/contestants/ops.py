"""Runs the rows of op_rows.py on one library: needle, needle.torch or PyTorch."""

import contextlib
import importlib
import re
import time
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import normal

# x is (n, d), images are (b, c, h, h), and sequences are (b, t, e).
SIZES = {
    "small": dict(n=32, d=64, b=4, c=8, h=16, t=16, e=32, layers=4),
    "large": dict(n=1024, d=1000, b=16, c=48, h=40, t=128, e=256, layers=100),
}
INPUTS = {
    "array": "normal(n, d)",
    "data": "torch.tensor(array)",
    "x": "leaf(array)",
    "y": "leaf(normal(n, d, seed=1))",
    "u": "leaf(abs(array) + 0.5)",
    "p": "leaf(1 / (1 + np.exp(array)))",
    "near_one": "leaf(1 + array / d)",
    "targets": "torch.tensor(1 / (1 + np.exp(normal(n, d, seed=1))))",
    "v": "leaf(normal(d))",
    "w": "leaf(normal(d, d))",
    "narrow": "leaf(normal(n * d // 16, 10))",
    "mask": "torch.tensor(array > 0)",
    "labels": "torch.tensor(integers(d, size=n))",
    "rows": "torch.tensor(integers(n, size=n))",
    "index": "torch.tensor(integers(d, size=(n, d)))",
    "sequences": "leaf(normal(b, t, e))",
    "heads": "leaf(normal(b, 4, t, e // 4))",
    "images": "leaf(normal(b, c, h, h))",
    "picture": "normal(2 * h, 2 * h, 3)",
    "photos": "torch.tensor(normal(b, 3, 2 * h, 2 * h))",
    "maps": "convolved(normal(b, c, h, h))",
    "deep_maps": "convolved(normal(1, 8 * c, 7, 7))",
    "model": "nn.Sequential(*(nn.Sequential(nn.Linear(e, e), nn.ReLU()) for _ in range(layers)))",
    "params": "with_gradients(nn.Linear(e, e * (1 + i % 2) // 4) for i in range(layers))",
}
WARM_UP_CALLS, WARM_UP_SECONDS = 40, 0.02  # enough for needle to make its plans
BATCHES, BATCH_SECONDS = 4, 0.001


class Times(NamedTuple):
    forward: float  # under no_grad
    with_backward: float | None  # None if the result has no gradient
    shape: tuple[int, ...] | None


def _closure(optimizer: Any, x: Any) -> Callable[[], Any]:
    def evaluate() -> Any:
        optimizer.zero_grad()
        loss = (x**2).sum()
        loss.backward()
        return loss

    return evaluate


class Scope(dict[str, Any]):
    """The names that a row can use. An input is made when it is first read."""

    def __init__(self, library: str, size: str) -> None:
        self.lib = lib = importlib.import_module(library)
        data = lib.data if library == "needle" else importlib.import_module(f"{library}.utils.data")
        super().__init__({name: getattr(data, name) for name in data.__all__}, **SIZES[size])
        self.update(torch=lib, ndl=lib, nn=lib.nn, F=lib.nn.functional, optim=lib.optim, np=np)
        self.update(normal=normal, integers=np.random.default_rng(0).integers)
        self.update(leaf=self.leaf, convolved=self.convolved, with_gradients=self.with_gradients)
        self.update(closure=_closure)
        self.leaves: list[Any] = []

    def __missing__(self, name: str) -> Any:
        self[name] = value = self.evaluate(INPUTS[name])
        return value

    def evaluate(self, code: str, mode: str = "eval") -> Any:
        for name in INPUTS.keys() & re.findall(r"\w+", code):
            self[name]  # since functions and comprehensions do not consult __missing__
        return eval(compile(code, "<row>", mode), self)

    def leaf(self, array: Any) -> Any:
        self.leaves.append(self.lib.tensor(array, requires_grad=True))
        return self.leaves[-1]

    def convolved(self, array: Any) -> Any:
        """Images in whichever order in memory the library's convolutions leave them."""
        identity = self.lib.eye(array.shape[1])[:, :, None, None]
        maps = self["F"].conv2d(self.lib.tensor(array), identity)
        self.leaves.append(maps.requires_grad_())
        return maps

    def with_gradients(self, layers: Iterable[Any]) -> list[Any]:
        params = [p for layer in layers for p in layer.parameters()]
        for p in params:
            p.grad = self.lib.tensor(normal(*p.shape))
        return params


def _best_time(run: Callable[[], Any]) -> float:
    start, calls = time.perf_counter(), 0
    while calls < 2 or (calls < WARM_UP_CALLS and time.perf_counter() - start < WARM_UP_SECONDS):
        run()
        calls += 1
    count = max(1, int(BATCH_SECONDS * calls / (time.perf_counter() - start)))
    times = []
    for _ in range(BATCHES):
        start = time.perf_counter()
        for _ in range(count):
            run()
        times.append((time.perf_counter() - start) / count)
    return min(times)


def _first(result: Any) -> Any:
    return _first(result[0]) if isinstance(result, tuple) else result


def _backward(forward: Callable[[], Any], grad: Any, leaves: list[Any]) -> None:
    _first(forward()).backward(grad)
    for x in leaves:
        x.grad = None


def time_row(library: str, size: str, row: str, timer: Callable[[Any], float]) -> Times:
    scope = Scope(library, size)
    setup, _, expression = re.sub(r"([^; ][^;]*) \| (.*)", r"f = \1; f(\2)", row).rpartition("; ")
    scope.evaluate(setup, "exec")
    if optimizer := scope.get("o"):  # needle uses a gradient again only if a program zeroes it
        grads = [p.grad for p in optimizer.param_groups[0]["params"]]
        optimizer.zero_grad()
        for p, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
            p.grad = grad
    forward = scope.evaluate(f"lambda: ({expression})")
    result = _first(forward())
    with contextlib.nullcontext() if optimizer else scope.lib.no_grad():
        seconds = timer(forward)
    shape = tuple(result.shape) if isinstance(result, scope.lib.Tensor) else None
    leaves = scope.leaves + list(getattr(scope.get("f"), "parameters", list)())
    is_in_graph = shape is not None and result.requires_grad and leaves
    if optimizer or not is_in_graph or any(result is x for x in leaves):
        return Times(seconds, None, shape)
    return Times(seconds, timer(partial(_backward, forward, result.detach() * 1, leaves)), shape)


@cache
def _prepare(library: str) -> None:
    warnings.simplefilter("ignore")
    if library == "torch":
        importlib.import_module(library).set_flush_denormal(True)


def time_rows(library: str, size: str, rows: list[str]) -> list[Times]:
    _prepare(library)
    return [time_row(library, size, row, _best_time) for row in rows]
