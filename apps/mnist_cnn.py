"""A convolutional network on MNIST."""

import math
from argparse import Namespace

import needle as ndl
from needle import nn
from needle.apps import mnist
from needle.apps.common import cli
from needle.apps.mnist_mlp import step


class ConvolutionalNetwork(nn.Module):
    def __init__(self, pixels: int, classes: int, options: Namespace) -> None:
        self.side = math.isqrt(pixels)
        if self.side**2 != pixels or self.side < 10:
            raise ValueError(f"the images must be square and 10 by 10 or more, not {pixels} pixels")
        last_side = ((self.side - 2) // 2 - 2) // 2
        # Pooling before ReLU gives the same values as after it, for a quarter of the work.
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, 3), nn.MaxPool2d(2), nn.ReLU(),
            nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.ReLU(),
            nn.Flatten(), nn.Linear(64 * last_side**2, 128), nn.ReLU(),
            nn.Dropout(0.25), nn.Linear(128, classes),
        )  # fmt: skip

    def forward(self, images: ndl.Tensor) -> ndl.Tensor:
        return self.layers(images.reshape(len(images), 1, self.side, self.side))


def main() -> None:
    options = mnist.parser(__doc__, epochs=5, lr=0.03, batch=50).parse_args()
    mnist.train(ConvolutionalNetwork, step, options, momentum=0.9, decay=0.6)


if __name__ == "__main__":
    cli.run(main)
