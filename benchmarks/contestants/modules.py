"""The larger models, written once: `lib` is needle or torch, whose layers share their names."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import models
from benchmarks.workloads import Array, checksum, normal

SAMPLE_LENGTH = 200


def _gpt(lib: Any, sizes: models.GPT) -> Any:
    nn, F, width = lib.nn, lib.nn.functional, sizes.width

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv = nn.Linear(width, 3 * width, bias=False)
            self.mix = nn.Linear(width, width, bias=False)
            self.up = nn.Linear(width, 4 * width, bias=False)
            self.down = nn.Linear(4 * width, width, bias=False)

        def forward(self, x: Any) -> Any:
            q, k, v = (
                part.reshape(*x.shape[:2], sizes.heads, -1).transpose(1, 2)
                for part in self.qkv(self.norm1(x)).split(width, 2)
            )
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.mix(heads.transpose(1, 2).reshape(x.shape))
            return x + self.down(F.gelu(self.up(self.norm2(x))))

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(sizes.vocabulary, width)
            self.positions = nn.Embedding(sizes.length, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(sizes.depth)))
            self.norm = nn.LayerNorm(width)

        def forward(self, tokens: Any) -> Any:
            x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
            return self.norm(self.blocks(x)).flatten(0, 1) @ self.tokens.weight.T

    return GPT()


def _lstm(lib: Any, sizes: models.LSTM) -> Any:
    nn = lib.nn

    class LSTM(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(sizes.vocabulary, sizes.width)
            self.lstm = nn.LSTM(sizes.width, sizes.width, sizes.depth)
            self.head = nn.Linear(sizes.width, sizes.vocabulary)

        def forward(self, tokens: Any) -> Any:
            return self.head(self.lstm(self.tokens(tokens))[0].flatten(0, 1))

    return LSTM()


def _resnet(lib: Any, sizes: models.ResNet) -> Any:
    nn = lib.nn

    def conv(before: int, after: int, size: int, stride: int = 1) -> Any:
        filters = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
        return nn.Sequential(filters, nn.BatchNorm2d(after))

    class Block(nn.Module):
        def __init__(self, before: int, after: int, stride: int) -> None:
            super().__init__()
            self.first, self.second = conv(before, after, 3, stride), conv(after, after, 3)
            self.shortcut = conv(before, after, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    class ResNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = conv(3, sizes.width, 3)
            self.blocks = nn.Sequential(*(Block(*block) for block in sizes.blocks()))
            self.head = nn.Linear(sizes.blocks()[-1][1], sizes.classes)

        def forward(self, images: Any) -> Any:
            return self.head(self.blocks(self.stem(images).relu()).mean((2, 3)))

    return ResNet()


def _pinn(lib: Any, sizes: models.PINN) -> Any:
    nn = lib.nn

    class PINN(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            layers = []
            for before, after in itertools.pairwise([2, *[sizes.width] * sizes.depth]):
                layers += [nn.Linear(before, after), nn.Tanh()]
            self.layers = nn.Sequential(*layers, nn.Linear(sizes.width, 1))

        def forward(self, points: Any) -> Any:
            """The residual at each point."""
            points = points.detach().requires_grad_()
            u = self.layers(points)[:, 0]
            (slopes,) = lib.autograd.grad(u.sum(), points, create_graph=True)
            u_x, u_t = slopes[:, 0], slopes[:, 1]
            u_xx = lib.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
            return u_t + u * u_x - models.VISCOSITY * u_xx

    return PINN()


def _wide(lib: Any, sizes: models.Wide) -> Any:
    layers = [x for widths in sizes.widths() for x in (lib.nn.Linear(*widths), lib.nn.ReLU())]
    return lib.nn.Sequential(*layers[:-1])


def build(lib: Any, sizes: models.Model) -> Any:
    builders = {
        models.GPT: _gpt,
        models.LSTM: _lstm,
        models.ResNet: _resnet,
        models.PINN: _pinn,
        models.Wide: _wide,
    }
    return builders[type(sizes)](lib, sizes)


def loss(lib: Any, model: Any, inputs: Any, labels: Any = None) -> Any:
    outputs = model(inputs)
    if labels is None:
        return (outputs**2).mean()
    return lib.nn.functional.cross_entropy(outputs, labels)


def inference(
    lib: Any, task: str, load: Callable[[Any, dict[str, Array]], Any], place: Callable[[Array], Any]
) -> tuple[Callable[[], Any], Callable[[], float]]:
    """One answer for one input, and a figure to check. `load` gives a module its weights."""
    nn = lib.nn
    if task == "softmax":
        logits = place(normal(1, 2))
        return lambda: logits.softmax(1), lambda: logits.softmax(1)[0, 0].item()

    if task == "action":
        policy = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2))
        shapes = {"0.weight": (128, 4), "0.bias": (128,), "2.weight": (2, 128), "2.bias": (2,)}
        load(policy, {name: normal(*shape) / 8 for name, shape in shapes.items()})
        seen = normal(1, 4)

        def chances() -> Any:
            return policy(lib.from_numpy(seen)).softmax(1)

        return lambda: chances().argmax().item(), lambda: chances()[0, 0].item()

    sizes = models.MODELS[task]._replace(batch=1)
    model = load(build(lib, sizes), models.weights(sizes)).eval()
    if task == "resnet":
        image = place(sizes.data(0)[0])
        return lambda: model(image), lambda: checksum(model(image).numpy())

    def sample() -> float:
        tokens = [0]
        for noise in np.random.default_rng(0).gumbel(size=(SAMPLE_LENGTH, sizes.vocabulary)):
            logits = model(lib.tensor([tokens[-sizes.length :]]))[-1]
            tokens.append(int((logits.numpy() + noise).argmax()))
        return sum(tokens)

    return sample, sample


def plain_loop(lib: Any, widths: tuple[int, ...], keeps_loss: bool) -> Callable[[], None]:
    """Five steps of a convolutional network as people write them, with `loss` in a variable."""
    nn, layers, batch = lib.nn, [], 256
    for before, after in itertools.pairwise((3, *widths)):
        layers += [nn.MaxPool2d(2)] if after == 2 * before else []
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    model = nn.Sequential(*layers, *head)
    optimizer, criterion = lib.optim.SGD(model.parameters(), 0.01, 0.9), nn.CrossEntropyLoss()
    images, labels = lib.tensor(normal(batch, 3, 32, 32)), lib.tensor(np.arange(batch) % 10)

    def run() -> None:
        total = 0
        for _ in range(5):
            optimizer.zero_grad()
            loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss if keeps_loss else loss.item()

    return run
