"""A two-layer network on MNIST."""

from argparse import Namespace

import needle as ndl
from needle.apps import mnist
from needle.apps.common import cli


class TwoLayerNetwork(ndl.nn.Module):
    def __init__(self, pixels: int, classes: int, options: Namespace) -> None:
        hidden = options.hidden
        self.W1 = ndl.nn.Parameter(ndl.randn(pixels, hidden) / hidden**0.5)
        self.W2 = ndl.nn.Parameter(ndl.randn(hidden, classes) / classes**0.5)

    def forward(self, images: ndl.Tensor) -> ndl.Tensor:
        return ndl.relu(images @ self.W1) @ self.W2


def step(
    model: ndl.nn.Module, optimizer: ndl.optim.Optimizer, images: ndl.Tensor, labels: ndl.Tensor
) -> None:
    """One training step, on one batch."""
    loss = ndl.nn.functional.cross_entropy(model(images), labels)
    loss.backward()  # backpropagation: leaves the loss's gradient in each weight's .grad
    optimizer.step()  # weight -= lr * weight.grad, which consumes the gradients


def main() -> None:
    parser = mnist.parser(__doc__, epochs=20, lr=0.2)
    parser.add_argument("--hidden", type=cli.count, default=400, help="hidden units")
    mnist.train(TwoLayerNetwork, step, parser.parse_args())


if __name__ == "__main__":
    cli.run(main)
