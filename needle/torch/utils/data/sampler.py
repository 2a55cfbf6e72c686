"""Samplers, which choose the order of a dataset's items.

Each draws as much as PyTorch's does, and at the same point of the iteration, since the model's
dropout may draw from the same generator in between.
"""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, Generic, TypeVar

import needle as ndl
from needle.data.loader import count_batches, in_batches
from needle.torch.absent import explain_missing_names
from needle.torch.functions import multinomial
from needle.torch.random import Generator, default_generator
from needle.torch.tensors import as_tensor

explain_missing_names(__name__)

T = TypeVar("T", covariant=True)

INDICES_IN_A_DRAW = 32  # with replacement


def draw_seed(generator: Generator | None) -> int:
    return int((generator or default_generator).integers(0, 2**63, ()))


def _positive(name: str, count: int) -> int:
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"{name} must be an integer from 1 up, not {count!r}")
    return count


class Sampler(Generic[T]):
    """Define `__iter__`, to yield indices."""


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Any) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))


class RandomSampler(Sampler[int]):
    """Random permutations of the indices, or with `replacement` independent draws of them."""

    def __init__(
        self,
        data_source: Any,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Any = None,
    ) -> None:
        self.data_source, self.replacement = data_source, replacement
        self._num_samples, self.generator = num_samples, generator
        _positive("num_samples, which is by default the data's length,", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        n, count = len(self.data_source), self.num_samples
        generator = self.generator or Generator().manual_seed(draw_seed(None))
        if self.replacement:
            for left in range(count, 0, -INDICES_IN_A_DRAW):
                yield from generator.integers(0, n, (min(left, INDICES_IN_A_DRAW),)).tolist()
        else:
            for left in range(count, -1, -n):  # PyTorch draws once more when none are left
                yield from generator.permutation((n,))[:left].tolist()


class SubsetRandomSampler(Sampler[int]):
    """These indices, in a random order."""

    def __init__(self, indices: Sequence[int], generator: Any = None) -> None:
        self.indices, self.generator = indices, generator

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        for i in (self.generator or default_generator).permutation((len(self.indices),)).tolist():
            yield self.indices[i]


class WeightedRandomSampler(Sampler[int]):
    """Draws each index with a probability in proportion to its weight."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Any = None
    ) -> None:
        self.weights = as_tensor(weights, dtype=ndl.float64)
        if self.weights.ndim != 1:
            raise ValueError(f"weights must have one axis, not the shape {self.weights.shape}")
        self.num_samples = _positive("num_samples", num_samples)
        self.replacement, self.generator = replacement, generator

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        settings = self.weights, self.num_samples, self.replacement
        yield from multinomial(*settings, generator=self.generator).tolist()


class BatchSampler(Sampler[list[int]]):
    """Lists of `batch_size` indices from another sampler."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = _positive("batch_size", batch_size)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(self.sampler, self.batch_size, self.drop_last)
