"""The small part of torchvision that programs for MNIST and CIFAR-10 use."""

from needle.torch.absent import explaining_absence
from needle.torch.vision import datasets, transforms, utils

__all__ = ["datasets", "transforms", "utils"]
__getattr__ = explaining_absence(__name__)
