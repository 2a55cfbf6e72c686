"""Long programs of small maps, which the C++ backend runs an element at a time."""

import random

import numpy as np
import pytest

import needle as ndl
from needle.backend.steps import Buffer, Call, Tile, Unrolled, ref_to
from needle.backend_cpu import native
from tests.helpers import identical

pytestmark = pytest.mark.usefixtures("native")

INPUTS = {"copy": 1, "negate": 1, "tanh": 1, "where": 3}
INPUTS |= dict.fromkeys(["add", "subtract", "multiply", "divide", "less"], 2)


def random_map(rng, arrays):
    """The op, and for each operand a number or a buffer and a view of it. None overlap partly."""
    op, length = rng.choice(list(INPUTS)), rng.choice([0, 1, 2, 3, 8, 9])

    def view(length):
        buffer = rng.choice([0, 0, 0, 1, 1, 2])
        start, step = rng.randrange(0, 80_000, 10_000), rng.choice([1, 2, -1])
        return buffer, arrays[buffer][start + 20 :: step][:length]

    out, inputs = view(length), []
    while len(inputs) < INPUTS[op]:
        x = rng.choice([view(length), view(length), view(1), out, 0.3, 2])
        if x is out or not isinstance(x, tuple) or not np.may_share_memory(x[1], out[1]):
            inputs.append(x)
    return op, [out, *inputs]


@pytest.mark.parametrize("seed", range(5))
def test_unrolled_maps_give_the_bits_of_separate_ones(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed).normal(size=80_000)
    arrays = values[::-1].copy()[::-1], values.astype("f"), values.copy()
    initial, calls = [a.copy() for a in arrays], []

    def ref(buffer, view):
        offset = view.ctypes.data - arrays[buffer].ctypes.data if view.size else 0
        return ref_to(view, buffer, offset)

    for _ in range(200):
        op, operands = random_map(rng, arrays)
        native.map(op, *(x[1] if isinstance(x, tuple) else x for x in operands))
        calls.append(Call("map", (op, *(ref(*x) if isinstance(x, tuple) else x for x in operands))))
    expected = [a.copy() for a in arrays]
    for array, start in zip(arrays, initial, strict=True):
        array[:] = start
    buffers = [Buffer(ref_to(a, i), written=True) for i, a in enumerate(arrays)]
    assert native.plan(buffers, [Unrolled(tuple(calls))])(arrays, None)
    for array, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(array, wanted)


def test_an_unrolled_map_has_no_tiles():
    x = ref_to(np.ones(2), 0)
    with pytest.raises(ValueError, match="no scratch tiles"):
        step = Unrolled((Call("map", ("copy", x, Tile(1, x.shape, x.dtype))),))
        native.plan([Buffer(x, written=True)], [step])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_gradient_through_a_long_loop_is_unrolled(dtype, capsys):
    def final_energy(state):
        for _ in range(150):
            angle, speed = state
            state = state + 0.01 * ndl.stack([speed, -angle.sin() - speed / 10])
        return (state**2).sum()

    gradient = ndl.grad(final_energy)
    fast = ndl.jit(gradient)
    for angle in 0.5, 1.0, 2.0:
        start = ndl.tensor([angle, 0.25], dtype=dtype)
        with ndl.profile() as profile:
            result = fast(start)
        identical(result.numpy(), gradient(start).numpy())
    assert profile.calls.keys() == {"unrolled"}
