import importlib
import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import needle as ndl
from benchmarks import models
from benchmarks import workloads as w
from benchmarks.contestants import modules, untuned
from benchmarks.harness import Job
from needle.apps.mnist_cnn import ConvolutionalNetwork
from needle.nn import functional as F


def training_step(net: w.Network, leaf: Any = None) -> tuple[Callable[..., None], list[Any]]:
    weights = [ndl.nn.Parameter(a) for a in net.weights()]
    optimizer: ndl.optim.Optimizer
    if net.rule == "adam":
        optimizer = ndl.optim.Adam(weights, net.lr)
    else:
        optimizer = ndl.optim.SGD(weights, net.lr, w.MOMENTUM * (net.rule == "momentum"))
    loss = F.mse_loss if net.regression else F.cross_entropy

    def step(x: ndl.Tensor, y: ndl.Tensor) -> None:
        loss(net.forward(weights, leaf(x) if leaf else x, ndl.relu), y).backward()
        optimizer.step()

    return step, weights


def _epoch(
    step: Callable[..., None], data: tuple[w.Array, w.Array], batch: int
) -> Callable[[], None]:
    X, y = (ndl.from_numpy(a, ndl.device()) for a in data)
    batches = [(X[i : i + batch], y[i : i + batch]) for i in range(0, len(X), batch)]

    def epoch() -> None:
        for inputs, targets in batches:
            step(inputs, targets)

    return epoch


def train(net: w.Network, jit: bool, leaf: Any = None) -> Job:
    step, weights = training_step(net, leaf)
    epoch = _epoch(ndl.jit(step) if jit else step, net.data(), net.batch)
    return Job(epoch, lambda: net.loss([x.detach() for x in weights]))


def train_in_bfloat16(net: w.Network) -> Job:
    return train(net, True)._replace(mode=ndl.autocast)


def first_call(net: w.Network) -> Job:
    step, _ = training_step(net)
    x, y = (ndl.tensor(a[: net.batch]) for a in net.data())
    return Job(lambda: ndl.jit(step)(x, y))


def matmul(m: int, k: int, n: int, order: str) -> Job:
    a, b = w.matrices(m, k, n, order, ndl.tensor)
    return Job(lambda: a @ b, lambda: w.checksum(a @ b))


def chain() -> Job:
    x = ndl.ones(4, requires_grad=True)

    def run() -> None:
        x.grad, y = None, x
        for _ in range(w.CHAIN_LENGTH // 2):
            y = y * 1.0001 + 0.5
        y.sum().backward()

    return Job(run, lambda: w.checksum(x.grad))


def loader() -> Job:
    batches = ndl.data.DataLoader(ndl.data.TensorDataset(*w.mnist()), 100, shuffle=True)
    return Job(lambda: sum(1 for _ in batches), lambda: sum(y.sum().item() for _, y in batches))


def cnn() -> Job:
    model = ConvolutionalNetwork(784, 10, Namespace())
    model.load_state_dict(dict(zip(model.state_dict(), w.cnn_weights(), strict=True)))
    optimizer = ndl.optim.SGD(model.parameters(), w.CNN_LR, w.MOMENTUM)
    X, y = data = w.mnist()

    @ndl.jit
    def step(images: ndl.Tensor, labels: ndl.Tensor) -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    @ndl.no_grad()
    def accuracy() -> float:
        guesses = [model.eval()(part).argmax(1) for part in ndl.from_numpy(X[:5000]).split(100)]
        model.train()
        return float((ndl.cat(guesses) == y[:5000]).mean())

    return Job(_epoch(step, data, w.CNN_BATCH), accuracy)


def conv_layer(channels_last: bool) -> Job:
    def place(a: w.Array) -> ndl.Tensor:
        return (
            ndl.tensor(a.transpose(0, 2, 3, 1)).permute(0, 3, 1, 2)
            if channels_last
            else ndl.tensor(a)
        )

    x, seed = (place(w.normal(*w.LAYER_IMAGES, seed=i)) for i in range(2))
    weight = ndl.tensor(w.normal(*w.LAYER_WEIGHTS))

    @ndl.jit
    def everything() -> Any:
        y, pull_back = ndl.vjp(lambda a, b: ndl.conv2d(a, b, padding=1), x, weight)
        return y, pull_back(seed)

    return Job(everything, lambda: sum(map(w.checksum, everything()[1])))


def idle_adam(steps_before: int) -> Job:
    """Adam on zero gradients, `steps_before` steps after the only one that was not."""
    p = ndl.nn.Parameter(ndl.zeros(100_000))
    optimizer = ndl.optim.Adam([p])

    def steps(count: int, slope: float = 0.0) -> None:
        for _ in range(count):
            p.grad = ndl.full(p.shape, slope)
            optimizer.step()

    steps(1, 1.0)
    steps(steps_before)
    state = optimizer.state_dict()

    def run() -> None:
        optimizer.load_state_dict(state)
        steps(100)

    return Job(run)


def _load(model: ndl.nn.Module, weights: dict[str, w.Array]) -> ndl.nn.Module:
    model.load_state_dict(weights, layout="torch")
    return model


def model_step(sizes: models.Model, jit: bool, bfloat16: bool = False) -> Job:
    model = _load(modules.build(ndl, sizes), models.weights(sizes))
    optimizer = ndl.optim.AdamW(model.parameters(), models.LR, weight_decay=models.DECAY)

    def step(*batch: ndl.Tensor) -> ndl.Tensor:
        with ndl.autocast(bfloat16):
            loss = modules.loss(ndl, model, *batch)
        loss.backward()
        optimizer.step()
        return loss

    run = ndl.jit(step) if jit else step
    job = models.job(run, sizes, ndl.tensor)
    if jit and not run.counts["replayed"]:
        raise RuntimeError(f"the step was not replayed: {run.counts}")
    return job


def infer(task: str) -> Job:
    return Job(*modules.inference(ndl, task, _load, ndl.tensor), ndl.no_grad)


def plain_loop(widths: tuple[int, ...], keeps_loss: bool, as_torch: bool = False) -> Job:
    lib = importlib.import_module("needle.torch") if as_torch else ndl
    return Job(modules.plain_loop(lib, widths, keeps_loss))


def untuned_model(name: str, jit: bool) -> Job:
    importlib.import_module("needle.torch.aliases").install()
    warnings.filterwarnings("ignore", "jit: .*next_token runs eagerly")
    return untuned.model(name, ndl.jit) if jit else untuned.model(name)
