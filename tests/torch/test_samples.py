"""PyTorch's own sample inputs, on each function and method that needle.torch has.

A sample agrees, or needle refuses it with an error. None may differ in silence.
"""

import functools
import statistics
import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest

import needle.torch as ours
from needle.utils import trees

# The samples of these list their arguments in another order than the function does.
ORDERS = {"einsum": (1, 0), "where": (1, 0, 2)}


def forms(info):
    """The paths from `torch` of a function, its methods and its aliases, if needle has them."""
    for name in info.name, *(alias.name for alias in info.aliases):
        for path in name, f"Tensor.{name}", f"Tensor.{name}_":
            if not name.startswith("nn.") and find(ours, path):
                yield path


def find(library, path):
    found = functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), library)
    return found if callable(found) else getattr(found, "__get__", None)


def converted(library, torch, x):
    """A copy of an argument, for one of the two libraries."""
    if isinstance(x, torch.Tensor):
        values = x.detach().resolve_conj().numpy().copy("K")
        return library.from_numpy(values).requires_grad_(x.requires_grad)
    if isinstance(x, torch.dtype | torch.memory_format | torch.layout):
        return getattr(library, str(x).removeprefix("torch."))
    return str(x) if isinstance(x, torch.device) else x


def specified(name, args, result):
    """The parts of a result, without the choices that PyTorch leaves open."""
    if "empty" in name:
        return [result.detach().zero_()]
    if name == "topk" and args[0].ndim:  # which of equal values it takes, and maybe their order
        dim = args[2] if args[2:] else -1
        return [x.sort(dim).values for x in (result.values, args[0].gather(dim, result.indices))]
    if name == "eigh":  # the vectors' signs
        return [result[0], result[1].abs()]
    if name == "svd":  # those too, and the vectors that complete a basis
        u, s, vh = result
        return [u[..., : s.size(-1)].abs(), s, vh[..., : s.size(-1), :].abs()]
    return list(result) if isinstance(result, tuple | list) else [result]


def outcome(library, torch, path, sample, with_gradients=True):
    """The results, which of them have a graph, the gradients, and the generator's next draw."""
    given = [sample.input, *sample.args], sample.kwargs
    args, kwargs = trees.map_leaves(lambda x: converted(library, torch, x), given, (torch.Size,))
    inputs = [x for x in trees.leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    if path.endswith("_") and not path.endswith("__"):
        args[0] = args[0].clone()
    if path in ORDERS:
        args = [args[i] for i in ORDERS[path]]
    if path.endswith("sort") and len(args) == 1 and not kwargs:
        kwargs = {"stable": True}  # or else equal values may come in any order
    library.manual_seed(0)
    result = find(library, path)(*args, **kwargs)
    results = specified(path.rpartition(".")[2], args, result)
    found = {"draw": library.rand(1).numpy()}
    for i, y in enumerate(results):
        found[f"result {i}"] = y.detach().numpy().copy() if library.is_tensor(y) else np.array(y)
    outputs = [y for y in results if getattr(y, "requires_grad", False)]
    found["with a graph"] = np.array([getattr(y, "requires_grad", False) for y in results])
    if with_gradients and outputs and inputs:
        rng = np.random.default_rng(0)
        seeds = [library.tensor(rng.uniform(0.5, 1.5, y.shape), dtype=y.dtype) for y in outputs]
        grads = library.autograd.grad(outputs, inputs, seeds, allow_unused=True)
        found |= {f"gradient {i}": x.detach().numpy() for i, x in enumerate(grads) if x is not None}
    return found


def difference(mine, theirs):
    for key, b in theirs.items():
        if (a := mine.get(key)) is None:
            return f"no {key}"
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{key} is {a.dtype} {a.shape}, not {b.dtype} {b.shape}"
        if not (np.allclose(a, b, 1e-4, 1e-4, True) if b.dtype.kind == "f" else (a == b).all()):
            return f"{key} is {a.ravel()[:8]}, not {b.ravel()[:8]}"
    return next((f"an extra {key}" for key in mine.keys() - theirs.keys() if mine[key].any()), None)


def verdict(torch, path, sample, with_gradients=True):
    """The kind of the outcome and its details, or None if PyTorch refuses this form of the call."""
    try:
        theirs = outcome(torch, torch, path, sample, with_gradients)
    except Exception:
        return verdict(torch, path, sample, False) if with_gradients else None
    try:
        mine = outcome(ours, torch, path, sample, with_gradients)
    except Exception as error:
        return "refused", repr(error)
    problem = difference(mine, theirs)
    return ("differs", problem) if problem else ("agrees", "")


def verdicts(torch, infos):
    for info in infos:
        paths = list(forms(info))
        for dtype in torch.float32, torch.int64, torch.bool:
            if paths and info.supports_dtype(dtype, "cpu"):
                has_gradient = info.supports_autograd and dtype.is_floating_point
                torch.manual_seed(0)
                for sample in list(info.sample_inputs("cpu", dtype, requires_grad=has_gradient)):
                    for path in paths:
                        if found := verdict(torch, path, sample):
                            yield info.name, *found, f"{path}, {dtype}: {sample.summary()}"


@pytest.mark.slow
def test_pytorchs_samples_agree_or_are_refused(torch, native):
    pytest.importorskip("expecttest")
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

        found = list(verdicts(torch, op_db))
    assert [f"{call}: {why}" for _, kind, why, call in found if kind == "differs"] == []
    counts = defaultdict(Counter)
    for name, kind, *_ in found:
        counts[name][kind] += 1
    assert len(counts) > 180 and len(found) > 10_000
    share = statistics.mean(x["agrees"] / x.total() for x in counts.values())
    print(f"{len(counts)} names, {len(found)} samples, {share:.1%} agree")
    assert share >= 0.97
