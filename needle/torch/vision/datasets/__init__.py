"""Sets of labelled images."""

from needle.torch.absent import explain_missing_names
from needle.torch.vision.datasets.cifar import CIFAR10
from needle.torch.vision.datasets.folder import DatasetFolder, ImageFolder
from needle.torch.vision.datasets.mnist import MNIST, FashionMNIST
from needle.torch.vision.datasets.vision import VisionDataset

__all__ = ["CIFAR10", "MNIST", "DatasetFolder", "FashionMNIST", "ImageFolder", "VisionDataset"]
explain_missing_names(__name__)
