"""Runs the models of pytorch_models.py, on PyTorch or on needle."""

import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Job
from benchmarks.workloads import normal

STEPS_TO_CHECK = 2
STEPS_TO_WARM_UP = 5  # by which jit replays


def _load_same_weights(torch: Any, model: Any) -> None:
    """In place and a few rows at a time, so that this sets no peak of memory."""
    for seed, p in enumerate(model.parameters()):
        for rows in p.detach().split(256):
            values = normal(*rows.shape, seed=seed) / (p.numel() / len(p)) ** 0.5
            rows.copy_(torch.from_numpy(values if p.ndim > 1 else 0.5 + values / 8))


def model(name: str, wrap: Callable[[Any], Any] = lambda function: function) -> Job:
    models = importlib.import_module("benchmarks.contestants.pytorch_models")
    modules, step, args = getattr(models, name)()
    _load_same_weights(models.torch, modules)
    if callable(args[0]):
        args = (wrap(args[0]),)
    else:
        step = wrap(step)
    results = [step(*args) for _ in range(STEPS_TO_WARM_UP)]
    checked = results[STEPS_TO_CHECK - 1]
    value = (checked[0] if isinstance(checked, tuple) else checked).item()
    return Job(lambda: step(*args), lambda: value)
