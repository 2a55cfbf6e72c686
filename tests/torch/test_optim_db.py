"""PyTorch's own sample inputs for its optimizers, run on both libraries."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

import needle.torch
from needle.utils import trees

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NAMES = [name for name in needle.torch.optim.__all__ if name not in ("Optimizer", "lr_scheduler")]
SHAPES = [(3, 5), (5,), (), (2, 1, 3), (4,)]
CLEAR_ERRORS = (NotImplementedError, RuntimeError, TypeError, ValueError)
TOLERANCES = {"float32": 1e-5, "float64": 1e-10}
STEPS = 6


@pytest.fixture
def samples(torch):
    pytest.importorskip("expecttest")
    from torch.testing._internal import common_optimizers

    return common_optimizers


def given_to(lib, tree):
    """With `lib`'s own copy of each tensor. One that is there twice is copied once."""
    copies = {}

    def convert(x):
        if not hasattr(x, "numpy"):
            return x
        made = lib.tensor(x.detach().numpy(), requires_grad=x.requires_grad)
        return copies.setdefault(id(x), made)

    return trees.map_leaves(convert, tree)


def train(lib, name, options, dtype, in_groups):
    """The parameters after each step. The last has no gradient at first, and with LBFGS, whose
    memory is of one function, it never has one.
    """
    random = np.random.default_rng(0)
    starts, targets = ([random.normal(size=shape) for shape in SHAPES] for _ in range(2))
    params = [lib.tensor(x.astype(dtype), requires_grad=True) for x in starts]
    groups = [{"params": params[:2], "lr": 0.03}, {"params": params[2:]}] if in_groups else params
    optimizer = getattr(lib.optim, name)(groups, **given_to(lib, options))
    seen = []

    def closure():
        """In numpy, since the last bit of a float32 loss decides when LBFGS stops. The loss is
        strongly convex, or with no line search it would diverge in both libraries.
        """
        loss, uses_all = 0, len(seen) >= 2 and name != "LBFGS"
        for p, target in zip(params if uses_all else params[:-1], targets, strict=False):
            x = p.detach().numpy().astype("float64")
            root = np.sqrt(1 + (x - target) ** 2)
            loss += (x**2 + root).sum()
            p.grad = lib.tensor(np.array(2 * x + (x - target) / root, dtype))
        return lib.tensor(np.array(loss, dtype))

    for _ in range(STEPS):
        optimizer.step(closure)
        seen.append(np.concatenate([p.detach().numpy().ravel() for p in params]))
    return np.array(seen)


def attempt(*arguments):
    try:
        return train(*arguments)
    except CLEAR_ERRORS:
        return None


def test_no_sample_differs_in_silence_and_nearly_all_agree(samples, torch, request):
    torch.set_default_dtype(torch.float64)  # or its NAdam keeps a product of momenta in float32
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    shares, silent = {}, []
    for info in (x for x in samples.optim_db if x.optim_cls.__name__ in NAMES):
        name, counts = info.optim_cls.__name__, Counter()
        for dtype, tolerance in TOLERANCES.items():
            inputs = samples._get_optim_inputs_including_global_cliquey_kwargs(
                "cpu", getattr(torch, dtype), info
            )
            for sample, in_groups in product(inputs, {False, info.supports_param_groups}):
                ours, theirs = (
                    attempt(lib, name, sample.kwargs, dtype, in_groups)
                    for lib in (needle.torch, torch)
                )
                if theirs is None:  # as with `differentiable`, which cannot update a leaf
                    continue
                if ours is None:
                    counts["raises"] += 1
                elif np.allclose(ours, theirs, tolerance, tolerance):
                    counts["agrees"] += 1
                else:
                    silent.append((name, sample.desc, dtype, abs(ours - theirs).max()))
        shares[name] = counts["agrees"] / counts.total()
        print(name, dict(counts))
    assert silent == []
    assert sorted(shares) == sorted(NAMES) and np.mean(list(shares.values())) >= 0.97


@pytest.mark.parametrize("name", NAMES)
def test_what_pytorch_refuses_is_refused(name, samples, torch):
    (info,) = (x for x in samples.optim_db if x.optim_cls.__name__ == name)
    for error in info.optim_error_inputs_func("cpu", torch.float32):
        sample = error.optimizer_error_input
        if sample.kwargs.get("foreach"):  # it is a limit of that implementation
            continue
        params = [torch.ones(1, requires_grad=True)] if sample.params is None else sample.params
        params, options = given_to(needle.torch, (params, sample.kwargs))
        with pytest.raises(CLEAR_ERRORS):
            getattr(needle.torch.optim, name)(params, **options)
