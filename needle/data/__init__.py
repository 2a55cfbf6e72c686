"""Datasets, the DataLoader and MNIST."""

from needle.data.datasets import Dataset, NDArrayDataset, Subset, collate, random_split
from needle.data.idx import MNISTDataset, load_mnist, parse_mnist
from needle.data.loader import DataLoader
from needle.data.transforms import RandomCrop, RandomFlipHorizontal

TensorDataset = NDArrayDataset
default_collate = collate

__all__ = [
    "DataLoader", "Dataset", "MNISTDataset", "NDArrayDataset", "RandomCrop", "RandomFlipHorizontal",
    "Subset", "TensorDataset", "default_collate", "load_mnist", "parse_mnist", "random_split",
]  # fmt: skip
