"""Datasets, the DataLoader and MNIST."""

from needle.data.datasets import Dataset, NDArrayDataset, Subset, random_split
from needle.data.idx import MNISTDataset, load_mnist, parse_mnist
from needle.data.loader import DataLoader
from needle.data.transforms import RandomCrop, RandomFlipHorizontal

TensorDataset = NDArrayDataset

__all__ = [
    "DataLoader", "Dataset", "MNISTDataset", "NDArrayDataset", "RandomCrop", "RandomFlipHorizontal",
    "Subset", "TensorDataset", "load_mnist", "parse_mnist", "random_split",
]  # fmt: skip
