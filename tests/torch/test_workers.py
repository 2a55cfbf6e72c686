"""The DataLoader's worker processes."""

import itertools
import multiprocessing
import operator
import os
import random
import threading
from functools import partial

import numpy as np
import pytest

import needle.torch as torch
from needle.torch.utils import data
from needle.torch.utils.data import DataLoader
from needle.torch.vision import datasets, transforms
from tests.helpers import forks, identical, python

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),  # Python warns of it, and so does JAX
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
METHOD = "fork" if hasattr(os, "fork") else "spawn"  # a test that hands over a lambda needs fork


class Calls(data.Dataset):
    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def loader(function, length=4, **options):
    options = {"num_workers": 2, "multiprocessing_context": METHOD} | options
    return DataLoader(Calls(function, length), **options)


def epoch(batches):
    return [batch.tolist() for batch in batches]


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    yield
    assert multiprocessing.active_children() == []


@forks
@pytest.mark.parametrize(("persistent", "expected"), [(False, [1, 1, 1]), (True, [1, 0.5, 0.25])])
def test_a_worker_changes_only_its_own_copy_of_the_data(persistent, expected):
    images = torch.full((1,), 2.0)
    batches = loader(lambda i: images[i].div_(2), 1, persistent_workers=persistent)
    assert [batch.item() for _ in range(3) for batch in batches] == expected
    assert images.item() == 2


def test_the_number_of_workers_changes_neither_the_batches_nor_later_draws():
    def run(count):
        torch.manual_seed(0)
        batches = loader(int, 23, batch_size=3, shuffle=True, num_workers=count)
        return epoch(batches), epoch(batches), torch.rand(1).item()

    assert run(0) == run(1) == run(3)


@forks
def test_each_worker_of_each_epoch_has_its_own_seeds():
    def draws(seed):
        batches = loader(
            lambda i: np.array([torch.rand(1).item(), random.random(), np.random.rand()]),
            generator=torch.Generator().manual_seed(seed),
        )
        return np.ravel([epoch(batches), epoch(batches)]).tolist()

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 48


def mark(worker):
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.seed) == (worker, 2, torch.initial_seed())
    info.dataset.function = lambda i: 10 * worker + i


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_worker_init_fn_runs_in_each_worker(method):
    batches = loader(int, worker_init_fn=mark, multiprocessing_context=method)
    assert epoch(batches) == [[0], [11], [2], [13]] and data.get_worker_info() is None


@forks
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [0, 3])
def test_an_iterable_dataset_is_read_by_every_worker(count, drop_last, request):
    def run(data):
        class Shards(data.IterableDataset):
            def __iter__(self):
                worker = getattr(data.get_worker_info(), "id", 0)
                return iter(range(100 * worker, 100 * worker + [5, 1, 12][worker]))

        options = {"multiprocessing_context": "fork", "persistent_workers": True} if count else {}
        batches = data.DataLoader(Shards(), 2, num_workers=count, drop_last=drop_last, **options)
        return next(iter(batches)).tolist(), epoch(batches), epoch(batches)

    assert run(data) == run(request.getfixturevalue("torch").utils.data)


class Unusual(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} at {where}")


def fail(error):
    raise error


@forks
@pytest.mark.parametrize(
    ("function", "options", "kind", "words"),
    [
        (lambda i: {}["label"], {}, KeyError, "(?s)label.*worker 0.*test_torch_workers"),
        (lambda i: fail(Unusual("dust", i)), {}, RuntimeError, "dust at 0"),
        (lambda i: threading.Lock(), {"collate_fn": list}, TypeError, "pickle"),
        (int, {"worker_init_fn": lambda i: 1 / 0}, ZeroDivisionError, "worker 0"),
        (lambda i: os._exit(3), {}, RuntimeError, "worker 0 exited unexpectedly, with the code 3"),
        (lambda i: threading.Event().wait(), {"timeout": 0.01}, RuntimeError, "timed out"),
    ],
)
def test_a_workers_failure_is_raised_in_the_loop(function, options, kind, words, monkeypatch):
    monkeypatch.setattr(data.workers, "SECONDS_TO_STOP", 5 * ("timeout" not in options))
    with pytest.raises(kind, match=words):
        list(loader(function, **options))


@pytest.mark.parametrize("count", [0, 2])
def test_an_epoch_can_go_on_after_an_error(count):
    batches = iter(loader(partial(operator.floordiv, 6), num_workers=count))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert epoch(batches) == [[6], [3], [2]]


def large_item(index):
    return np.zeros(10**6)


def test_workers_load_a_bounded_way_ahead_and_stop_when_the_loop_is_left():
    keys = itertools.count()
    batches = loader(large_item, sampler=keys, prefetch_factor=3)
    for _ in batches:
        processes = multiprocessing.active_children()
        break
    assert next(keys) == 2 * 3 + 1
    assert [process.exitcode for process in processes] == [0, 0]


def test_tasks_and_batches_may_be_larger_than_a_pipe():
    batches = loader(int, 600_000, batch_size=200_000, num_workers=1, collate_fn=np.array)
    identical(np.concatenate(list(batches)), np.arange(600_000))


def exit_unless_it_exists(path, index):
    return index if path.exists() else os._exit(1)


def test_persistent_workers_are_replaced_after_one_dies(tmp_path):
    alive = tmp_path / "alive"
    batches = loader(partial(exit_unless_it_exists, alive), persistent_workers=True)
    with pytest.raises(RuntimeError, match="exited"):
        epoch(batches)
    alive.touch()
    assert epoch(batches) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_workers_end_with_the_program(ending):
    source = f"""
import os, needle.torch as torch
loader = torch.utils.data.DataLoader(range(99), num_workers=2, multiprocessing_context={METHOD!r})
batches = iter(loader)
next(batches); {ending}
"""
    assert python("-c", source).returncode == 0  # it returns once no process holds its stdout


def test_no_worker_is_started_for_a_vectorized_dataset(tmp_path):
    digits = datasets.MNIST(tmp_path, train=False, transform=transforms.ToTensor())
    for dataset in data.Subset(digits, [3, 1]), data.TensorDataset(torch.ones(2)):
        batches = iter(DataLoader(dataset, num_workers=2))
        assert multiprocessing.active_children() == [] and len(list(batches)) == 2


def test_a_sequential_sampler_follows_data_that_grow():
    items = [0]
    batches = DataLoader(items, sampler=data.SequentialSampler(items))
    items.append(1)
    assert len(batches) == 2 and epoch(batches) == [[0], [1]]
