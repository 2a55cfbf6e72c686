"""Whole models, as PyTorch's users write them. `import torch` may stand for needle.torch.

Each function returns the modules that it uses, one step of work, and that step's arguments.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.workloads import normal

Workload = tuple[nn.Module, Callable[..., Any], Sequence[Any]]


def randn(*shape: int) -> Tensor:
    return torch.tensor(normal(*shape))


def integers(high: int, *shape: int) -> Tensor:
    return torch.tensor(np.random.default_rng(0).integers(high, size=shape))


def training(model: nn.Module, loss: Callable[..., Tensor], *batch: Tensor) -> Workload:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        value = loss(*batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return model, step, batch


def classifying(model: nn.Module, inputs: Tensor, labels: Tensor) -> Workload:
    return training(model, lambda x, y: F.cross_entropy(model(x), y), inputs, labels)


def conv_bn(
    before: int, after: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(after)]


def mobilenet() -> Workload:
    class InvertedResidual(nn.Module):
        def __init__(self, before: int, after: int, stride: int) -> None:
            super().__init__()
            wide, self.skips = 4 * before, stride == 1 and before == after
            self.layers = nn.Sequential(
                *conv_bn(before, wide, 1), nn.ReLU(inplace=True),
                *conv_bn(wide, wide, 3, stride, groups=wide), nn.ReLU(inplace=True),
                *conv_bn(wide, after, 1),
            )  # fmt: skip

        def forward(self, x: Tensor) -> Tensor:
            return x + self.layers(x) if self.skips else self.layers(x)

    blocks = (16, 24, 1), (24, 24, 1), (24, 40, 2), (40, 40, 1), (40, 80, 2), (80, 80, 1)
    model = nn.Sequential(
        *conv_bn(3, 16, 3), nn.ReLU(inplace=True), *(InvertedResidual(*x) for x in blocks),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(80, 10),
    )  # fmt: skip
    return classifying(model, randn(32, 3, 32, 32), integers(10, 32))


def unet() -> Workload:
    def block(before: int, after: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU(),
            nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU(),
        )  # fmt: skip

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down1, self.down2, self.middle = block(3, 16), block(16, 32), block(32, 64)
            self.widen, self.up2 = nn.ConvTranspose2d(64, 32, 2, 2), block(64, 32)
            self.up1, self.head = block(48, 16), nn.Conv2d(16, 5, 1)

        def forward(self, x: Tensor) -> Tensor:
            first = self.down1(x)
            second = self.down2(F.max_pool2d(first, 2))
            x = self.middle(F.max_pool2d(second, 2))
            x = self.up2(torch.cat([self.widen(x), second], 1))
            return self.head(self.up1(torch.cat([F.interpolate(x, scale_factor=2), first], 1)))

    return classifying(UNet(), randn(8, 3, 64, 64), integers(5, 8, 64, 64))


def dcgan() -> Workload:
    def up(before: int, after: int, *geometry: int) -> tuple[nn.Module, ...]:
        conv = nn.ConvTranspose2d(before, after, 4, *geometry, bias=False)
        return conv, nn.BatchNorm2d(after), nn.ReLU(True)

    def down(before: int, after: int) -> tuple[nn.Module, ...]:
        conv = nn.Conv2d(before, after, 4, 2, 1, bias=False)
        return conv, nn.BatchNorm2d(after), nn.LeakyReLU(0.2, True)

    generator = nn.Sequential(
        *up(100, 256), *up(256, 128, 2, 1), *up(128, 64, 2, 1),
        nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh(),
    )  # fmt: skip
    critic = nn.Sequential(
        nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True),
        *down(64, 128), *down(128, 256), nn.Conv2d(256, 1, 4, bias=False), nn.Sigmoid(),
    )  # fmt: skip
    for_generator, for_critic = (
        torch.optim.Adam(x.parameters(), 2e-4, (0.5, 0.999)) for x in (generator, critic)
    )

    def loss(images: Tensor, label: int) -> Tensor:
        chances = critic(images).view(-1)
        return F.binary_cross_entropy(chances, torch.full_like(chances, label))

    def step(real: Tensor, noise: Tensor) -> Tensor:
        fake = generator(noise)
        critic.zero_grad()
        (loss(real, 1) + loss(fake.detach(), 0)).backward()
        for_critic.step()
        generator.zero_grad()
        value = loss(fake, 1)
        value.backward()
        for_generator.step()
        return value.detach()

    return nn.ModuleList([generator, critic]), step, (randn(32, 3, 32, 32), randn(32, 100, 1, 1))


def resnet18_inference() -> Workload:
    class Block(nn.Module):
        def __init__(self, before: int, after: int) -> None:
            super().__init__()
            stride = after // before
            self.first = nn.Sequential(*conv_bn(before, after, 3, stride), nn.ReLU(inplace=True))
            self.second = nn.Sequential(*conv_bn(after, after, 3))
            self.shortcut = nn.Sequential(*conv_bn(before, after, 1, 2) if stride > 1 else [])

        def forward(self, x: Tensor) -> Tensor:
            out = self.second(self.first(x))
            out += self.shortcut(x)
            return F.relu(out, inplace=True)

    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    model = nn.Sequential(
        *conv_bn(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1),
        *(Block(*pair) for pair in itertools.pairwise(widths)),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000),
    ).eval()  # fmt: skip
    return model, torch.no_grad()(lambda x: model(x).abs().mean()), (randn(1, 3, 224, 224),)


def vit() -> Workload:
    class ViT(nn.Module):
        def __init__(self, width: int = 192) -> None:
            super().__init__()
            self.patches = nn.Conv2d(3, width, 4, 4)
            self.token = nn.Parameter(torch.zeros(1, 1, width))
            self.positions = nn.Parameter(torch.zeros(1, 65, width))
            layer = nn.TransformerEncoderLayer(
                width, 3, 4 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

        def forward(self, images: Tensor) -> Tensor:
            x = self.patches(images).flatten(2).transpose(1, 2)
            x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
            return self.head(self.encoder(x)[:, 0])

    return classifying(ViT(), randn(16, 3, 32, 32), integers(10, 16))


def llama(
    width: int = 256,
    heads: int = 8,
    shared_heads: int = 2,
    length: int = 128,
    vocabulary: int = 2000,
) -> Workload:
    size = width // heads
    angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(0, size, 2) / size))
    cos, sin = (torch.cat([x, x], -1) for x in (angles.cos(), angles.sin()))

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    class RMSNorm(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x: Tensor) -> Tensor:
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = RMSNorm(), RMSNorm()
            self.q, self.mix = (nn.Linear(width, width, bias=False) for _ in range(2))
            self.k, self.v = (nn.Linear(width, shared_heads * size, bias=False) for _ in range(2))
            self.gate, self.up = (nn.Linear(width, 688, bias=False) for _ in range(2))
            self.down = nn.Linear(688, width, bias=False)

        def forward(self, x: Tensor) -> Tensor:
            h = self.norm1(x)
            q, k, v = (
                f(h).view(len(x), length, -1, size).transpose(1, 2)
                for f in (self.q, self.k, self.v)
            )
            k, v = (y.repeat_interleave(heads // shared_heads, 1) for y in (rotate(k), v))
            h = F.scaled_dot_product_attention(rotate(q), k, v, is_causal=True)
            x = x + self.mix(h.transpose(1, 2).contiguous().view(x.shape))
            h = self.norm2(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    model = nn.Sequential(
        nn.Embedding(vocabulary, width), Block(), Block(), Block(), RMSNorm(),
        nn.Linear(width, vocabulary, bias=False), nn.Flatten(0, 1),
    )  # fmt: skip
    return classifying(model, integers(vocabulary, 4, length), integers(vocabulary, 4 * length))


def vae() -> Workload:
    encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
    decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784), nn.Sigmoid())

    def loss(x: Tensor) -> Tensor:
        mean, log_variance = encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return F.binary_cross_entropy(decoder(z), x, reduction="sum") + divergence

    return training(nn.ModuleList([encoder, decoder]), loss, randn(128, 784).sigmoid())


def _agent() -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n))
        for n in (4, 1)
    )


def ppo_update() -> Workload:
    actor, critic = agent = _agent()
    optimizer = torch.optim.Adam(agent.parameters(), 3e-4)

    def step(
        states: Tensor, actions: Tensor, old_log_probs: Tensor, advantages: Tensor, returns: Tensor
    ) -> Tensor:
        policy = torch.distributions.Categorical(logits=actor(states))
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
        loss = F.mse_loss(critic(states).view(-1), returns) - gain - 0.01 * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return agent, step, (randn(128, 8), integers(4, 128), -randn(128).abs(), *randn(2, 128))


def ppo_rollout() -> Workload:
    actor, critic = agent = _agent()

    @torch.no_grad()
    def step(states: Tensor) -> tuple[Tensor, ...]:
        policy = torch.distributions.Categorical(logits=actor(states))
        actions = policy.sample()
        return critic(states).mean(), actions, policy.log_prob(actions)

    return agent, step, (randn(4, 8),)


def gpt2_decoding(
    width: int = 768, heads: int = 12, depth: int = 6, vocabulary: int = 50257, count: int = 24
) -> Workload:
    """A step is `count` tokens. What is jitted is one token's pass, whose cache keeps growing."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x: Tensor, past: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            parts = self.qkv(self.norm1(x)).split(width, 2)
            q, k, v = (y.view(1, 1, heads, -1).transpose(1, 2) for y in parts)
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
            x = x + self.mix(F.scaled_dot_product_attention(q, k, v).reshape(x.shape))
            return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh")), (k, v)

    tokens, positions = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
    blocks, norm = nn.ModuleList(Block() for _ in range(depth)), nn.LayerNorm(width)

    @torch.no_grad()
    def next_token(token: Tensor, cache: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        x, grown = tokens(token) + positions.weight[cache[0][0].shape[2]], []
        for block, past in zip(blocks, cache, strict=True):
            x, present = block(x, past)
            grown.append(present)
        return (norm(x) @ tokens.weight.T).argmax(-1), grown

    prompts = itertools.cycle(range(16, 1000, count))  # so that no length comes again soon

    def step(forward: Callable[..., Any]) -> Tensor:
        prompt = torch.full((1, heads, next(prompts), width // heads), 0.1)
        token, cache = torch.tensor([[7]]), [(prompt, prompt)] * depth
        for _ in range(count):
            token, cache = forward(token, cache)
        return cache[-1][1].abs().mean()

    return nn.ModuleList([tokens, positions, blocks, norm]), step, (next_token,)
