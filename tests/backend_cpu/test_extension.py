"""No call into the extension may crash the interpreter, whatever its arguments."""

import _thread
import collections
import itertools
import random
import signal
import sys

import numpy as np
import pytest

from needle.backend import reference
from needle.backend.steps import (
    Buffer,
    Call,
    Callback,
    FusedElementwise,
    Product,
    Ref,
    SgdUpdate,
    Tile,
    ref_to,
)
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
        dtype = rng.choice("?bBhiIpPefd")
    values = np.array(np.random.randint(-2, 4, shape), order=rng.choice("CCF")).astype(dtype)
    if rng.random() < 0.1:
        return np.broadcast_to(np.ones((), dtype), shape)
    return np.flip(values) if values.ndim and rng.random() < 0.1 else values


def nearly_valid_call(rng):
    m, k, n = (rng.choice([0, 1, 2, 5, 17, 70]) for _ in range(3))
    dtype = rng.choice("ffdp")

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
            lambda: ("gather", [a(m, n), a(k, n), a(m, dtype="i8")]),
            lambda: (
                "scatter",
                [rng.choice(["add", "copy", "exp"]), a(k, n), a(m), *[a(m, dtype="i8")] * 2],
            ),
            lambda: ("softmax_loss", [a(m), a(m, n), a(m, n), abs(a(m, dtype="i8").astype("i8"))]),
            lambda: ("random", [a(m, n), a(dtype="i8")]),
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
        fields = [*value[:i], corrupted(rng, value[i]), *value[i + 1 :]]
        return value._make(fields) if hasattr(value, "_make") else type(value)(fields)
    return rng.choice(
        [-9, -2, -1, 0, 1, 2, 3, 4, 8, 40, 2**40, 2**63 - 1, np.dtype("d"), rng.choice(JUNK)]
    )


def described(*arrays):
    """A Ref to each array, and the buffers of a program that may write to them all."""
    refs = [ref_to(array, buffer) for buffer, array in enumerate(arrays)]
    return refs, [Buffer(ref, written=True) for ref in refs]


def map_(*args):
    return Call("map", args)


def test_programs_with_corrupted_descriptions():
    shapes = (30, 20), (20, 70), (30, 70), (30, 70), (30, 1)
    arrays = (*(np.zeros(shape, F) for shape in shapes), np.array(0.5))
    (a, b, c, weights, sums, lr), buffers = described(*arrays)
    first, second = Tile(0, c.shape, F), Tile(1, c.shape, F)
    description = [
        [Buffer(a, written=False), Buffer(b, written=False), *buffers[2:]],
        [
            Product(c, a, b, stored=False, sgd_update=SgdUpdate(weights, lr)),
            Product(c, a, b, (map_("exp", second, first), map_("add", c, second, 1)), stored=False),
            FusedElementwise((map_("negate", first, c), map_("copy", c, first))),
            Callback(np.copyto, (weights,), (c,)),
            Call("reduce", ("sum", sums, weights)),
        ],
    ]
    seconds = []
    assert native.plan(*description)(arrays, seconds)
    assert (arrays[4] == -140).all() and len(seconds) == 5
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(8000):
        broken = corrupted(rng, description)
        if (
            isinstance(broken, list)
            and len(broken) == 2
            and (program := attempt(outcomes, native.plan, *broken))
        ):
            attempt(
                outcomes, program, arrays if rng.random() < 0.8 else corrupted(rng, arrays), None
            )
    assert min(outcomes["ran"], outcomes["refused"]) > 500


def test_a_program_refuses_junk_and_untyped_records():
    program = native.plan([], [])
    for arguments in [(), ((),), ((), None, None), ([], None), *(((x,), None) for x in JUNK)]:
        with pytest.raises((TypeError, ValueError)):
            program(*arguments)
    with pytest.raises(TypeError, match="expected a Buffer, not tuple"):
        native.plan([(Ref(0, 0, (), (), F), True)], [])


def test_a_program_declines_other_layouts_and_overlaps():
    x, y = np.ones(4, F), np.zeros(4, F)
    (source, target), buffers = described(x, y)
    program = native.plan(buffers, [FusedElementwise((map_("negate", target, source),))])
    for other in x, y[:3], y[::-1], y.astype("d"):
        assert program((x, other), None) is None
    assert (x == 1).all() and not y.any()
    assert program((x, y), None) and (y == -1).all()


def test_a_program_allocates_new_results_for_each_run():
    x = np.ones(4, F)
    (source, target), (given, result) = described(x, x)
    steps = [FusedElementwise((map_("negate", target, source),))]
    program = native.plan([given, result._replace(is_allocated=True)], steps)
    (same, first), (_, second) = program((x,), None), program((x,), None)
    assert same is x and (first == -1).all() and not np.shares_memory(first, second)
    with pytest.raises(ValueError, match="come last"):
        native.plan([given._replace(is_allocated=True), result], steps)
    with pytest.raises(ValueError, match="contiguous"):
        native.plan([Buffer(source._replace(strides=(8,)), True, is_allocated=True)], [])


def test_an_overlap_is_found_however_the_arrays_lay_before():
    memory = np.zeros(12, F)
    parts = [memory[i : i + 4] for i in range(9)]
    (a, b, out), buffers = described(*parts[::4])
    buffers[:2] = Buffer(a, written=False), Buffer(b, written=False)
    program = native.plan(buffers, [FusedElementwise((map_("add", out, a, b),))])
    for i, j, k in itertools.product(range(9), repeat=3):
        are_disjoint = min(abs(i - k), abs(j - k)) >= 4
        assert bool(program((parts[i], parts[j], parts[k]), None)) is are_disjoint


@pytest.mark.parametrize("writes_first", [False, True])
def test_an_interrupt_stops_a_program_only_before_it_writes_to_outside_memory(writes_first):
    count, eye = np.array(0), np.eye(300, dtype=F)
    (w, counter, signal_number, out), buffers = described(eye, count, count, eye)
    buffers[-1] = Buffer(out, written=True, is_allocated=True)
    # interrupt_main only marks the signal as pending. It is written in C, so no Python code runs
    # during the replay, and nothing but the replay's own check can notice the signal.
    ctrl_c = Callback(_thread.interrupt_main, (), (signal_number,))
    bump = FusedElementwise((map_("add", counter, counter, 1),))
    steps = [*[bump] * writes_first, *[Product(out, w, w)] * 200, bump]
    program = native.plan(buffers, [ctrl_c, *steps])

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            program((eye, count, np.array(signal.SIGINT)), None)
        assert count == 2 * writes_first
    finally:
        signal.signal(signal.SIGINT, previous)


def test_calls_keep_no_references():
    dtype, x = np.dtype("f", metadata={}), np.ones(4, F)
    (ref,), buffers = described(x)
    program = native.plan(buffers, [Callback(len, (ref._replace(dtype=dtype),), ())])
    before = sys.getrefcount(dtype), sys.getrefcount(x)
    for _ in range(10):
        native.map("add", native.empty((4,), dtype), x, x)
        program((x,), None)
    assert (sys.getrefcount(dtype), sys.getrefcount(x)) == before


def test_a_write_to_read_only_memory_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        native.map("copy", np.frombuffer(b"abcd", "f"), 0)
