"""A GAN in PyTorch's idioms, old ones among them. It prints losses, and draws only from `rng`."""

import copy

import numpy as np
import torch
import torch.backends.cudnn as cudnn
import torch.nn as nn
import torch.nn.parallel
from torch.autograd import Function, Variable, grad
from torch.optim.optimizer import Optimizer

cudnn.benchmark = True
rng = np.random.default_rng(0)
Tensor = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor


class Squash(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale, y = scale, (x * scale).tanh()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, slope):
        (y,) = ctx.saved_tensors
        return slope * (1 - y * y) * ctx.scale, None


class Averaged(Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if len(state) == 0:
                    state.update(step=0, total=torch.zeros_like(p))
                state["step"] += 1
                p.add_(state["total"].add_(p.grad), alpha=-group["lr"] / state["step"])


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.look, self.judge = nn.Conv2d(1, 3, 3, padding=1), nn.Linear(3 * 8 * 8, 1)

    def forward(self, images):
        return self.judge(Squash.apply(self.look(images), 0.5).view(images.size(0), -1))


def set_weights(module):
    if type(module).__name__.startswith(("Conv", "Linear")):
        module.weight.data = Tensor(rng.normal(0, 0.2, module.weight.shape))
        nn.init.zeros_(module.bias)


generator = nn.Sequential(
    nn.ConvTranspose2d(5, 4, 4), nn.BatchNorm2d(4), nn.ReLU(True), nn.ConvTranspose2d(4, 1, 4, 2, 1)
).apply(set_weights)
critic, average = Critic().apply(set_weights), copy.deepcopy(generator).eval()
for_critic = torch.optim.RMSprop(critic.parameters(), lr=0.001)
for_generator = Averaged(generator.parameters(), lr=0.02)

for step in range(6):
    real = Variable(Tensor(rng.normal(1, 0.1, (6, 1, 8, 8))))
    noise = Tensor(rng.normal(size=(6, 5))).unsqueeze_(2).unsqueeze_(3)
    fake = generator(noise)
    between = Variable(real.lerp(fake, 0.5).data, requires_grad=True)
    scores = critic(between)
    (slope,) = grad(scores, between, Tensor(scores.shape).fill_(1), create_graph=True)
    penalty = slope.flatten(1).norm(2, dim=1).sub(1).pow(2).mean()
    loss = critic(fake.detach()).mean() - critic(real).mean() + penalty
    if step % 2:  # in between, the generator's loss leaks into the critic, as PyTorch allows
        for_critic.zero_grad()
    loss.backward()
    for_critic.step()
    for p in critic.parameters():
        p.data.clamp_(-0.3, 0.3)

    generator.zero_grad()
    critic(fake).mean().neg().backward()
    for_generator.step()
    saved, for_generator = for_generator.state_dict(), Averaged(generator.parameters(), lr=0)
    for_generator.load_state_dict(saved)
    pairs = zip(average.state_dict().values(), generator.state_dict().values(), strict=True)
    for kept, new in pairs:
        if kept.is_floating_point():
            kept.mul_(0.5).add_(new, alpha=0.5)
    print(loss.item(), average(noise).mean().item())
