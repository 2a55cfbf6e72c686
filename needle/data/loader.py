"""The DataLoader."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from needle.data.datasets import batch
from needle.utils.arguments import Fixed, explains_arguments
from needle.utils.reprs import with_settings


@explains_arguments
class DataLoader:
    """Yields batches of tensors. With `shuffle`, each epoch draws one `np.random.permutation`.

    PyTorch's `pin_memory` and `num_workers` are accepted, and change nothing.
    """

    sampler, batch_sampler = Fixed(None, "__iter__"), Fixed(None, "__iter__")
    collate_fn = Fixed(None, "__iter__")

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        pin_memory: bool = False,
        num_workers: int = 0,
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(
                f"DataLoader: batch_size must be an integer from 1 up, not {batch_size}"
            )
        self.dataset, self.batch_size = dataset, batch_size
        self.shuffle, self.drop_last = shuffle, drop_last

    def __repr__(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name != "dataset"}
        return with_settings(self, settings)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        n, size = len(self.dataset), self.batch_size
        order = np.random.permutation(n) if self.shuffle else np.arange(n)
        return (batch(self.dataset, order[i * size : (i + 1) * size]) for i in range(len(self)))
