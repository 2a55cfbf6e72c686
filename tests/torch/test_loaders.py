"""With one seed, loaders give PyTorch's batches, and leave its generators in the same state."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest

import needle.torch
from needle.torch.utils import data

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
forks = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")

LOADERS = """
DataLoader(rows, 5)
DataLoader(rows, 5, shuffle=True, generator=g)
DataLoader(range(20), 5, shuffle=True, generator=g)
DataLoader(rows, 5, shuffle=True, drop_last=True, generator=g)
DataLoader(rows, None, shuffle=True, generator=g)
DataLoader(rows, 9, sampler=RandomSampler(rows, True, 70, g))
DataLoader(rows, 9, sampler=RandomSampler(rows, True, 64, g), generator=g)
DataLoader(rows, 9, sampler=RandomSampler(rows, False, 50, g))
DataLoader(rows, 9, sampler=RandomSampler(rows, False, 7, g))
DataLoader(rows, 2, sampler=SubsetRandomSampler([3, 1, 4, 15, 9], g))
DataLoader(rows, 2, sampler=SubsetRandomSampler(torch.arange(9), g))
DataLoader(rows, 9, sampler=WeightedRandomSampler(torch.rand(23), 40, generator=g))
DataLoader(rows, 4, sampler=WeightedRandomSampler([0.1, 3, 0, 2, 1, 1], 5, False, g))
DataLoader(rows, 4, sampler=WeightedRandomSampler(np.arange(23), 1, generator=g))
DataLoader(rows, batch_sampler=BatchSampler(RandomSampler(rows, generator=g), 4, True))
DataLoader(rows, None, sampler=BatchSampler(RandomSampler(rows, generator=g), 4, False))
DataLoader(rows, 5, sampler=Eager())
DataLoader(rows, None, sampler=Eager())
DataLoader(random_split(rows, [0.3, 0.7], g or torch.default_generator)[1], 5, shuffle=True)
DataLoader(random_split(rows, [20, 3])[0], 5, generator=g)
DataLoader(rows + Subset(rows, [5, 2]) + TensorDataset(*rows[:3]), 6, shuffle=True)
DataLoader(ConcatDataset([range(3), [], range(10, 14)]), 3, sampler=[6, -1, 0, -7, 3, 2])
""".strip().splitlines()

WITH_WORKERS = """
DataLoader(rows, 5, shuffle=True, generator=g, **workers)
DataLoader(rows, 4, sampler=RandomSampler(rows, True, 99, g), **workers)
DataLoader(rows, None, sampler=Eager(), **workers)
DataLoader(Noisy(), 3, shuffle=True, generator=g, **workers)
""".strip().splitlines()


def plain(x):
    if isinstance(x, dict):
        return {key: plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return type(x).__name__, [plain(part) for part in x]
    return (str(x.dtype).removeprefix("torch."), x.tolist()) if hasattr(x, "tolist") else x


def history(torch, source, has_generator, **workers):
    """The batches of a peek and of two epochs, with a draw from each generator after each call."""

    class Eager(torch.utils.data.Sampler):
        def __len__(self):
            return 6

        def __iter__(self):
            return iter(torch.randperm(6).tolist())

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 14

        def __getitem__(self, i):
            seed = torch.utils.data.get_worker_info().seed
            return i, seed, torch.rand(2), random.random(), np.random.rand()

    def note(x):
        draws = torch.rand(1).item(), torch.rand(1, generator=g).item()
        seen.append((plain(x), draws))

    torch.manual_seed(3)
    seen, g = [], torch.Generator().manual_seed(4) if has_generator else None
    rows = torch.utils.data.TensorDataset(torch.rand(23, 2), torch.arange(23))
    names = dict(torch=torch, np=np, rows=rows, g=g, workers=workers, Eager=Eager, Noisy=Noisy)
    loader = eval(source, vars(torch.utils.data) | names)
    note([len(loader), len(loader.sampler), loader.batch_size])
    if not workers.get("persistent_workers"):  # how far those had got would depend on timing
        note(next(iter(loader)))
    for _ in range(2):
        note(len(batches := iter(loader)))
        for batch in batches:
            note(batch)
    note(None)
    return seen


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("source", LOADERS)
def test_a_seed_gives_pytorchs_batches(source, has_generator, torch):
    assert history(needle.torch, source, has_generator) == history(torch, source, has_generator)


@forks
@pytest.mark.parametrize(("has_generator", "persistent"), [(False, False), (True, True)])
@pytest.mark.parametrize("source", WITH_WORKERS)
def test_a_seed_gives_pytorchs_batches_from_workers(source, has_generator, persistent, torch):
    workers = dict(num_workers=2, multiprocessing_context="fork", persistent_workers=persistent)
    ours, theirs = (history(x, source, has_generator, **workers) for x in (needle.torch, torch))
    assert ours == theirs


def test_without_batches_items_are_only_converted(torch):
    def run(data):
        class Stream(data.IterableDataset):
            def __iter__(self):
                return iter(items)

        loaders = [data.DataLoader(x, None) for x in (items, Stream())]
        return plain([*itertools.chain(*loaders), *data.DataLoader(items, None, collate_fn=len)])

    items = [(np.arange(2), 1.5, "a"), {"x": [np.float32(2), None], "y": np.array(["b"])}]
    assert run(data) == run(torch.utils.data)


def test_joined_tensor_datasets_are_batched_without_a_loop(monkeypatch):
    x = needle.torch.arange(6)
    both = data.TensorDataset(x[:2]) + data.TensorDataset(x[2:])
    assert [item.item() for (item,) in both] == list(range(6))
    monkeypatch.setattr(data.ConcatDataset, "__getitem__", None)
    ((batch,),) = data.DataLoader(both, batch_sampler=[[5, 0, 3, 1, -2]])
    assert batch.tolist() == [5, 0, 3, 1, 4] and isinstance(batch, needle.torch.Tensor)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("ConcatDataset([])", "one dataset or more"),
        ("IterableDataset() + IterableDataset()", "no IterableDataset"),
        ("ConcatDataset([[1], [2]])[-3]", "out of range for 2 items"),
        ("BatchSampler([1], 0, False)", "batch_size must be"),
        ("DataLoader([], shuffle=True)", "the data's length"),
        ("DataLoader([1], None, drop_last=True)", "leave drop_last out"),
        ("setattr(DataLoader([1]), 'batch_size', 2)", "make a new DataLoader"),
        ("WeightedRandomSampler([[1.0]], 1)", "one axis"),
        ("WeightedRandomSampler([1.0], 0)", "num_samples must be"),
    ],
)
def test_errors_name_the_cause(source, words):
    with pytest.raises((ValueError, IndexError), match=words):
        eval(source, dict(vars(data)))
