"""apps/mnist_mlp.py with its defaults, in PyTorch."""

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.workloads import mnist

X, y, X_test, y_test = map(torch.from_numpy, (*mnist(), *mnist("t10k")))
np.random.seed(0)
W1, W2 = (
    torch.tensor(np.random.randn(m, n) / n**0.5, dtype=torch.float32, requires_grad=True)
    for m, n in ((784, 400), (400, 10))
)
optimizer = torch.optim.SGD([W1, W2], lr=0.2, fused=True)


@torch.no_grad()
def score(images: torch.Tensor, labels: torch.Tensor) -> list[float]:
    logits = torch.cat([(x @ W1).relu() @ W2 for x in images.split(500)])
    return [
        F.cross_entropy(logits, labels).item(),
        (logits.argmax(1) != labels).float().mean().item(),
    ]


for epoch in range(20):
    for images, labels in zip(X.split(100), y.split(100), strict=True):
        optimizer.zero_grad()
        F.cross_entropy((images @ W1).relu() @ W2, labels).backward()
        optimizer.step()
    print(epoch, *(f"{x:.5f}" for x in score(X, y) + score(X_test, y_test)), sep=" | ", flush=True)
