"""Softmax regression on MNIST."""

from argparse import Namespace

import needle as ndl
from needle.apps import mnist
from needle.apps.common import cli
from needle.apps.mnist_mlp import step


class SoftmaxRegression(ndl.nn.Module):
    def __init__(self, pixels: int, classes: int, options: Namespace) -> None:
        self.theta = ndl.nn.Parameter(ndl.zeros(pixels, classes))

    def forward(self, images: ndl.Tensor) -> ndl.Tensor:
        return images @ self.theta


def main() -> None:
    options = mnist.parser(__doc__, epochs=10, lr=0.2).parse_args()
    mnist.train(SoftmaxRegression, step, options)


if __name__ == "__main__":
    cli.run(main)
