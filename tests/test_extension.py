"""No call into the extension may crash the interpreter, whatever its arguments."""

import collections
import random

import numpy as np
import pytest

from needle.backend import reference
from needle.backend_cpu import native

ERRORS = (TypeError, ValueError, IndexError, RuntimeError, MemoryError, OverflowError)
JUNK = [
    None,
    -1,
    0,
    3,
    2**70,
    10**400,
    0.5,
    "",
    "add",
    b"x",
    (),
    [],
    {},
    (1,),
    object(),
    np.ones(2, "U1"),
    np.dtype("O"),
]
JUNK += [
    np.ones(2, ">f4"),
    np.ones((1,) * 20),
    np.frombuffer(b"x" * 9, "d", offset=1),
    np.ones(2, "O"),
]
F = np.dtype("f")


def array(rng, shape, dtype):
    """An array that ends where its memory does, so that a sanitizer sees any overrun."""
    if rng.random() < 0.1:
        shape = [rng.choice([0, 1, 2, 5]) for _ in range(rng.randrange(4))]
    if rng.random() < 0.1:
        dtype = rng.choice("?bBhiIlLefd")
    values = np.array(np.random.randint(-2, 4, shape), order=rng.choice("CCF")).astype(dtype)
    if rng.random() < 0.1:
        return np.broadcast_to(np.ones((), dtype), shape)
    return np.flip(values) if values.ndim and rng.random() < 0.1 else values


def nearly_valid_call(rng):
    m, k, n = (rng.choice([0, 1, 2, 5, 17, 70]) for _ in range(3))
    dtype = rng.choice("ffdl")

    def a(*shape, dtype=dtype):
        return array(rng, shape, dtype)

    kernel, arguments = rng.choice(
        [
            lambda: (
                "map",
                [rng.choice(list(reference.MAPS)), a(m, n), *[a(n)] * rng.randrange(8)],
            ),
            lambda: (
                "reduce",
                [rng.choice(["sum", "max", "argmax"]), a(m, 1, rng.choice([1, n])), a(m, k, n)],
            ),
            lambda: ("matmul", [a(m, n), a(m, k), a(k, n)]),
            lambda: ("matmul", [a(2, 2 * m, n), a(2, m, 2, k, 3), a(2, 3 * k, n)]),
            lambda: ("gather", [a(m, n), a(k, n), a(m, dtype="l")]),
            lambda: (
                "scatter",
                [rng.choice(["add", "copy", "exp"]), a(k, n), a(m), *[a(m, dtype="l")] * 2],
            ),
            lambda: ("softmax_loss", [a(m), a(m, n), a(m, n), abs(a(m, dtype="l").astype("l"))]),
            lambda: ("random", [a(m, n), a(dtype="l")]),
        ]
    )()
    if rng.random() < 0.2:
        arguments[rng.randrange(len(arguments))] = rng.choice([*JUNK, *arguments])
    return kernel, arguments[: rng.choice([9] * 9 + [rng.randrange(4)])]


def attempt(outcomes, function, *arguments):
    try:
        result = function(*arguments)
    except ERRORS:
        outcomes["refused"] += 1
        return None
    outcomes["ran"] += 1
    return result


def test_kernels_on_nearly_valid_arguments():
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(10_000):
        kernel, arguments = nearly_valid_call(rng)
        attempt(outcomes, getattr(native, kernel), *arguments)
    assert min(outcomes["ran"], outcomes["refused"]) > 2000


def test_every_function_on_junk(threads):
    rng, outcomes = random.Random(0), collections.Counter()
    names = [name for name in dir(native) if not name.startswith("_")]
    for name in names * 300:
        attempt(outcomes, getattr(native, name), *rng.choices([*JUNK, F], k=rng.randrange(4)))
    assert outcomes["refused"] > 3000


def corrupted(rng, value):
    if isinstance(value, list | tuple) and value and rng.random() < 0.95:
        i = rng.randrange(len(value))
        return type(value)([*value[:i], corrupted(rng, value[i]), *value[i + 1 :]])
    return rng.choice(
        [-9, -2, -1, 0, 1, 2, 3, 4, 8, 40, 2**40, 2**63 - 1, np.dtype("d"), rng.choice(JUNK)]
    )


def test_programs_with_corrupted_descriptions():
    def ref(buffer, rows, cols):
        return buffer, 0, (rows, cols), (4 * cols, 4), F

    a, b, c = ref(0, 30, 20), ref(1, 20, 70), ref(2, 30, 70)
    description = [
        [(a, False), (b, False), (c, True)],
        [
            [
                ("matmul", (c, a, b, False)),
                ("map", ("exp", ref(-2, 30, 70), ref(-1, 30, 70))),
                ("map", ("add", c, ref(-2, 30, 70), 1)),
            ],
            [("map", ("negate", ref(-1, 30, 70), c)), ("map", ("copy", c, ref(-1, 30, 70)))],
            [("call", (np.copyto, c, c))],
        ],
    ]
    arrays = tuple(np.zeros(x[2], F) for x in (a, b, c))
    assert native.run_program(native.plan_program(*description), arrays, [])
    assert (arrays[2] == -2).all()
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(8000):
        broken = corrupted(rng, description)
        if (
            isinstance(broken, list)
            and len(broken) == 2
            and (program := attempt(outcomes, native.plan_program, *broken))
        ):
            attempt(
                outcomes,
                native.run_program,
                program,
                arrays if rng.random() < 0.8 else corrupted(rng, arrays),
                None,
            )
    assert min(outcomes["ran"], outcomes["refused"]) > 500


def test_a_write_to_read_only_memory_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        native.map("copy", np.frombuffer(b"abcd", "f"), 0)
