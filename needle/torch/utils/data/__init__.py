"""Datasets, samplers and the DataLoader. A seed gives the batches that it gives in PyTorch."""

from needle.torch.absent import explain_missing_names, namespace
from needle.torch.utils.data.dataloader import DataLoader
from needle.torch.utils.data.dataset import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from needle.torch.utils.data.fetch import default_collate, default_convert
from needle.torch.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from needle.torch.utils.data.workers import get_worker_info

__all__ = [
    "BatchSampler", "ConcatDataset", "DataLoader", "Dataset", "IterableDataset", "RandomSampler",
    "Sampler", "SequentialSampler", "Subset", "SubsetRandomSampler", "TensorDataset",
    "WeightedRandomSampler", "default_collate", "default_convert", "get_worker_info",
    "random_split",
]  # fmt: skip
explain_missing_names(__name__)

distributed = namespace("utils.data.distributed", "DistributedSampler")
