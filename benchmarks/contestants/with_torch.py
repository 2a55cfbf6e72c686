import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks import models
from benchmarks import workloads as w
from benchmarks.contestants import modules, untuned
from benchmarks.harness import Job

torch.set_flush_denormal(True)
# For `train` and `model_step`. torch.set_default_device would slow every call.
DEVICE = os.environ.get("TORCH_DEVICE", "cpu")


def _epoch(
    step: Callable[..., None], data: tuple[w.Array, w.Array], batch: int
) -> Callable[[], None]:
    batches = list(zip(*(torch.from_numpy(a).to(DEVICE).split(batch) for a in data), strict=True))

    def epoch() -> None:
        for inputs, targets in batches:
            step(inputs, targets)

    return epoch


def _stepper(loss: Callable[..., Any], optimizer: Any) -> Callable[..., None]:
    def step(x: Any, y: Any) -> None:
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()

    return step


def train(net: w.Network, compiled: bool) -> Job:
    weights = [torch.tensor(a, device=DEVICE, requires_grad=not compiled) for a in net.weights()]

    def loss(weights: list[Any], x: Any, y: Any) -> Any:
        for i, (weight, bias) in enumerate(net.layers(weights)):
            x = x.relu() if i else x
            x = x @ weight if bias is None else torch.addmm(bias, x, weight)
        return F.mse_loss(x, y) if net.regression else F.cross_entropy(x, y)

    if compiled:
        means, squares = ([torch.zeros_like(a) for a in weights] for _ in range(2))
        t = torch.zeros(())

        def whole_step(x: Any, y: Any) -> None:
            t.add_(1)
            grads = torch.func.grad(loss)(weights, x, y)
            for weight, g, m, v in zip(weights, grads, means, squares, strict=True):
                for old, new in zip((weight, m, v), net.updated(weight, g, m, v, t), strict=True):
                    if new is not old:
                        old.copy_(new)

        step = torch.compile(whole_step, fullgraph=True, dynamic=False)
    elif net.rule == "adam":
        step = _stepper(
            lambda x, y: loss(weights, x, y), torch.optim.Adam(weights, net.lr, fused=True)
        )
    else:
        momentum = w.MOMENTUM * (net.rule == "momentum")
        optimizer = torch.optim.SGD(weights, net.lr, momentum, fused=True)
        step = _stepper(lambda x, y: loss(weights, x, y), optimizer)
    return Job(
        _epoch(step, net.data(), net.batch),
        lambda: net.loss([a.numpy(force=True) for a in weights]),
    )


def matmul(m: int, k: int, n: int, order: str) -> Job:
    a, b = w.matrices(m, k, n, order, torch.tensor)
    return Job(lambda: a @ b, lambda: w.checksum((a @ b).numpy()))


def chain() -> Job:
    x = torch.ones(4, requires_grad=True)

    def run() -> None:
        x.grad, y = None, x
        for _ in range(w.CHAIN_LENGTH // 2):
            y = y * 1.0001 + 0.5
        y.sum().backward()

    return Job(run, lambda: w.checksum(x.grad.numpy()))


def loader() -> Job:
    """With a sampler of whole batches, each is one gather, and not 100 rows to stack."""
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, w.mnist()))
    sampler = torch.utils.data.BatchSampler(
        torch.utils.data.RandomSampler(dataset), 100, drop_last=False
    )
    batches = torch.utils.data.DataLoader(dataset, batch_size=None, sampler=sampler)
    return Job(lambda: sum(1 for _ in batches), lambda: sum(y.sum().item() for _, y in batches))


def _placed(a: w.Array, channels_last: bool) -> Any:
    layout = torch.channels_last if channels_last and a.ndim == 4 else torch.contiguous_format
    return torch.tensor(a).to(DEVICE, memory_format=layout)


def cnn(channels_last: bool) -> Job:
    weights = [_placed(a, channels_last).requires_grad_() for a in w.cnn_weights()]
    X, y = data = w.mnist()

    def logits(x: Any, training: bool = True) -> Any:
        x = x.view(-1, 28, 28, 1).permute(0, 3, 1, 2) if channels_last else x.view(-1, 1, 28, 28)
        for i in 0, 2:
            x = F.max_pool2d(F.conv2d(x, weights[i], weights[i + 1]), 2).relu()
        x = torch.addmm(weights[5], x.flatten(1), weights[4]).relu()
        return torch.addmm(weights[7], F.dropout(x, w.CNN_DROPOUT, training), weights[6])

    def accuracy() -> float:
        guesses = [logits(part, False).argmax(1) for part in torch.from_numpy(X[:5000]).split(100)]
        return float((torch.cat(guesses).numpy() == y[:5000]).mean())

    optimizer = torch.optim.SGD(weights, w.CNN_LR, w.MOMENTUM, fused=True)
    step = _stepper(lambda x, labels: F.cross_entropy(logits(x), labels), optimizer)
    return Job(_epoch(step, data, w.CNN_BATCH), accuracy)


def conv_layer(channels_last: bool) -> Job:
    x, seed = (_placed(w.normal(*w.LAYER_IMAGES, seed=i), channels_last) for i in range(2))
    inputs = x.requires_grad_(), _placed(w.normal(*w.LAYER_WEIGHTS), channels_last).requires_grad_()

    def both() -> Any:
        return torch.autograd.grad(F.conv2d(*inputs, padding=1), inputs, seed)

    return Job(both, lambda: sum(w.checksum(g.numpy()) for g in both()))


def _load(model: Any, weights: dict[str, w.Array]) -> Any:
    model.load_state_dict({name: torch.from_numpy(a) for name, a in weights.items()})
    return model.to(DEVICE, memory_format=torch.channels_last)


def _forward_residual(network: Any, points: Any) -> Any:
    """In forward mode, since torch.compile cannot differentiate a backward pass."""
    jvp = torch.func.jvp
    along_x, along_t = (row.repeat(len(points), 1) for row in torch.eye(2))
    (u, u_x), (_, u_xx) = jvp(lambda p: jvp(network, (p,), (along_x,)), (points,), (along_x,))
    return jvp(network, (points,), (along_t,))[1] + u * u_x - models.VISCOSITY * u_xx


def model_step(sizes: models.Model, compiled: bool, bfloat16: bool = False) -> Job:
    model = _load(modules.build(torch, sizes), models.weights(sizes))
    optimizer = torch.optim.AdamW(
        model.parameters(), models.LR, weight_decay=models.DECAY, fused=True
    )
    if compiled and isinstance(sizes, models.PINN):
        model = partial(_forward_residual, model.layers)
    loss_of = partial(modules.loss, torch, model)
    loss_of = torch.compile(loss_of, dynamic=False) if compiled else loss_of
    loss_of = torch.autocast(DEVICE, torch.bfloat16)(loss_of) if bfloat16 else loss_of

    def step(*batch: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return models.job(step, sizes, partial(_placed, channels_last=True))


def infer(task: str) -> Job:
    place = partial(_placed, channels_last=True)
    return Job(*modules.inference(torch, task, _load, place), torch.inference_mode)


def plain_loop(widths: tuple[int, ...], keeps_loss: bool) -> Job:
    return Job(modules.plain_loop(torch, widths, keeps_loss))


untuned_model = untuned.model
