"""Random programs with state: on every call jit must equal eager, and eager PyTorch, or raise.

STATEFUL_PROGRAMS sets how many to try, and FIRST_PROGRAM where to start. `-s` shows the counts.
"""

import os
from collections import Counter

import numpy as np
import pytest

import needle as ndl
from tests.tracing.stateful_programs import Program

try:
    import torch
except ImportError:
    torch = None


def history(program, world):
    """The state after each call, up to the first that raises, and that error."""
    states = []
    for call in program.calls:
        try:
            exec(call, world)
        except RuntimeError as error:
            return states, error
        tensors = [world[name].detach().numpy() for name in ("loss", "p", "h", "w0", "w1", "w2")]
        others = world["s"].n, world["s"].flag, world["d"]["k"], len(world["items"]), world["a"]
        states.append(np.hstack([*tensors, *others]))
    return states, None


def check(program):
    clip = ndl.optim.clip_grad_norm
    eager, error = history(program, program.start(ndl, clip))
    jitted, jit_error = history(program, world := program.start(ndl, clip, ndl.jit))
    counts = Counter(world["step"].counts, calls=len(eager), raised=error is not None)
    counts["programs that replayed"] = counts["replayed"] > 0

    # Outside, a node hands over a gradient as one sum, so the additions come in another order.
    tolerance = 0 if program.trains_inside else 1e-9
    for ours, expected in zip(jitted, eager, strict=False):
        np.testing.assert_allclose(ours, expected, tolerance, tolerance)
    assert len(jitted) <= len(eager)
    if len(jitted) < len(eager):
        assert "used up by step()" in str(jit_error)
        counts["only jit raised"] = 1

    if torch and program.zeroes:
        theirs, _ = history(program, program.start(torch, torch.nn.utils.clip_grad_norm_))
        for ours, expected in zip(eager, theirs, strict=False):
            np.testing.assert_allclose(ours, expected, 1e-7, 1e-7)
            counts["calls compared with PyTorch"] += 1
    return counts


@pytest.mark.filterwarnings("ignore:jit")
def test_every_call_agrees(native):
    first, count = (
        int(os.environ.get(name, default))
        for name, default in (("FIRST_PROGRAM", 0), ("STATEFUL_PROGRAMS", 300))
    )
    counts = Counter()
    for seed in range(first, first + count):
        try:
            counts += check(program := Program(seed))
        except Exception as error:
            error.add_note(f"Program {seed}:\n{program}")
            raise
    print(dict(counts))
    assert counts["programs that replayed"] > count / 2
