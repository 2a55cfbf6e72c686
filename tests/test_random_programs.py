"""Random programs of all the ops: the backends and jit must agree to second order, and so must
PyTorch if it is installed.

RANDOM_PROGRAMS sets how many to try.
"""

import os
from functools import partial

import numpy as np
from hypothesis import HealthCheck, event, given, settings

import needle as ndl
from tests.helpers import BACKENDS, REPLAYING, identical, placed
from tests.programs_at_random import programs

try:
    import torch
except ImportError:
    torch = None


def weighted(lib, x):
    weights = np.cos(np.arange(x.numel())).reshape(tuple(x.shape)).round(1) + 0.05
    return (x * lib.tensor(weights, dtype=x.dtype, device=x.device)).sum()


def with_needle(program, inputs):
    def values(xs):
        return program.values(ndl, xs)

    gradient = ndl.grad(lambda xs: weighted(ndl, values(xs)[-1]))
    curvature = ndl.grad(lambda xs: sum(weighted(ndl, g) for g in gradient(xs)))
    return [values(inputs)[-1], *gradient(inputs), *curvature(inputs)]


def with_torch(program, arrays):
    inputs = [torch.tensor(a.copy(), requires_grad=True) for a in arrays]

    def gradient(y):
        if not y.requires_grad:
            return [torch.zeros_like(x) for x in inputs]
        return torch.autograd.grad(y, inputs, create_graph=True, materialize_grads=True)

    values = program.values(torch, inputs)
    first = gradient(weighted(torch, values[-1]))
    second = gradient(sum(weighted(torch, g) for g in first))
    return [[x.detach().numpy() for x in xs] for xs in (values, [values[-1], *first, *second])]


@settings(
    max_examples=int(os.environ.get("RANDOM_PROGRAMS", 500)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs())
def test_everything_agrees(program):
    def run(device, function=lambda xs: with_needle(program, xs), arrays=program.inputs):
        return [x.numpy() for x in function([placed(a, device) for a in arrays])]

    results = {device: run(device) for device in BACKENDS}

    # The recording is made on other values, which the replay must not remember.
    for device in REPLAYING:
        jitted = ndl.jit(partial(with_needle, program._replace(inputs=None)))
        originals = [a.copy() for a in program.inputs]
        for values in [0.5] * len(originals), [-1.5] * len(originals), originals:
            for array, value in zip(program.inputs, values, strict=True):
                array[...] = value
            replayed = run(device, jitted)
        assert jitted.counts["replayed"] == 1
        for ours, eager in zip(replayed, results[device], strict=True):
            identical(ours, eager)

    values = [x.numpy() for x in program.values(ndl, map(ndl.tensor, program.inputs))]
    if torch:
        try:
            values, results["torch"] = with_torch(program, program.inputs)
        except (RuntimeError, IndexError):
            event("PyTorch refuses the program")
    compare(program, results, values)


def compare(program, results, values):
    """PyTorch's derivatives count only where they and all values are finite: past that point,
    whether 0 * inf arises depends on how a rule is spelled.
    """
    single = any(x.dtype == np.float32 for x in values)
    finite = all(np.isfinite(x).all() for x in values)
    event("all values are finite" if finite else "some values are not finite")
    # PyTorch takes the mixed second derivative of a ** b to be 0 at b = 0, where it is 1 / a.
    zero_exponent = any(name == "pow" and (values[j] == 0).any() for name, _, j, _ in program.steps)
    reference = results.pop("cpu")
    scale = max([1, *(abs(x[np.isfinite(x)]).max(initial=0) for x in (*values, *reference))])
    tolerance = 2e-4 if single else 1e-10
    for who, theirs in results.items():
        for order, (a, b) in enumerate(zip(reference, theirs, strict=True)):
            assert a.shape == b.shape, who
            if who == "torch" and order > 0:
                if not finite or (zero_exponent and order > len(program.inputs)):
                    continue
                a, b = a[np.isfinite(b)], b[np.isfinite(b)]
            np.testing.assert_allclose(a, b, tolerance, tolerance * scale, err_msg=f"{who} {order}")
