"""The C++ kernels against the numpy ones, at sizes that reach every tile, edge and thread."""

import itertools
import operator
from decimal import Decimal

import numpy as np
import pytest
import scipy.special

import needle as ndl
from needle.backend import reference, self_check
from needle.backend.steps import Buffer, Call, Product, SgdUpdate, ref_to
from needle.backend_cpu import native
from tests.helpers import close, has_fast_bfloat16, identical

FLOATS = [np.dtype("float32"), np.dtype("float64")]
DTYPES = [np.dtype(code) for code in "?bBhHiIpPfd"]  # p has 64 bits, and on Windows l has 32
SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    2,
    1e-40,
    -1e-310,
    88.7,
    -104,
    710,
    -746,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]
FUNCTIONS = """
    exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf
"""


def scrambled(rng, shape, dtype, kind=None):
    """Random values, in a random order in memory and perhaps with gaps."""
    order = rng.permutation(len(shape)) if kind is None else kind
    steps = rng.choice([1, 1, 1, 2, -1], len(shape)) if kind is None else [1] * len(shape)
    room = rng.standard_normal([shape[i] * abs(step) for i, step in zip(order, steps, strict=True)])
    room = (room if np.dtype(dtype).kind == "f" else np.round(abs(room) * 9)).astype(dtype)
    return np.asarray(room)[(*(slice(None, None, s) for s in steps), ...)].transpose(
        np.argsort(order)
    )


def rounded_erf(x):
    """By a series of positive terms, to 28 digits. It is for |x| < 6, where erf reaches 1."""
    term = total = x = Decimal(x)
    for n in range(3, 400, 2):
        term *= 2 * x * x / n
        total += term
    return float(total * (-x * x).exp() * Decimal("1.128379167095512573896158903"))  # 2 / sqrt(pi)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", FUNCTIONS.split())
def test_within_4_ulp(op, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(200_000 * dtype.itemsize), dtype)
    ranges = [
        (-1, 1),
        (0.5, 2),
        (-20, 20),
        (-2e6, 2e6),
        (np.log(float(info.smallest_subnormal)), np.log(float(info.max))),
    ]
    with np.errstate(all="ignore"):
        x = np.concatenate([any_bits, SPECIAL, *(rng.uniform(*r, 200_000) for r in ranges)]).astype(
            dtype
        )
        function = reference.MAPS[op]
        exact = function(x if op == "erf" else x.astype(np.longdouble))
        rounded = exact.astype(dtype)
    result, finite = ndl.cpu().apply(op, x), np.isfinite(rounded)
    identical(result[~finite], rounded[~finite])
    x, result, exact, ulp = (
        x[finite],
        result[finite],
        exact[finite],
        np.spacing(abs(rounded[finite])),
    )
    if op == "erf":  # Windows' own is up to 4 ulp out, so a slower reference settles disputes.
        for i in np.flatnonzero(abs(result - exact) / ulp > 4)[:1000]:
            exact[i] = rounded_erf(float(x[i]))
    assert (abs(result - exact) / ulp).max() <= 4


@pytest.mark.parametrize("dtype", FLOATS)
def test_sine_and_cosine_keep_their_digits_near_their_zeros(dtype):
    x = (np.arange(1, 600_000, 7) * (np.pi / 2)).astype(dtype)
    for op in "sin", "cos":
        exact = getattr(np, op)(x.astype(np.longdouble)).astype(dtype)
        np.testing.assert_array_max_ulp(ndl.cpu().apply(op, x), exact, 4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_atan2_is_within_4_ulp(dtype):
    rng = np.random.default_rng(0)
    any_bits = np.frombuffer(rng.bytes(100_000 * dtype.itemsize), dtype)
    values = np.concatenate(
        [any_bits[np.isfinite(any_bits)], rng.normal(size=100_000).astype(dtype)]
    )
    y, x = values[:-1], values[1:]
    exact = np.arctan2(y.astype(np.longdouble), x).astype(dtype)
    np.testing.assert_array_max_ulp(ndl.cpu().apply("atan2", y, x), exact, 4)


def test_lgamma_of_floats_keeps_its_digits_near_its_zeros():
    rng = np.random.default_rng(0)
    near_zeros = [zero + rng.normal(size=10_000) * 1e-3 for zero in (1, 2, -2.457)]
    spread = np.exp(rng.uniform(-100, 80, 50_000))
    x = np.concatenate([*near_zeros, spread, -spread, rng.uniform(-30, 30, 50_000)]).astype("f")
    exact = scipy.special.gammaln(x.astype("d")).astype("f")
    np.testing.assert_array_max_ulp(ndl.cpu().apply("lgamma", x), exact, 1)


def test_powers_of_floats_are_right_to_the_last_bit_or_so():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-30, 30, (2, 100_000)).astype("f")
    b[::2] = b[::2].round()
    with np.errstate(all="ignore"):
        exact = (a.astype("d") ** b).astype("f")
    result, finite = ndl.cpu().apply("power", a, b), np.isfinite(exact)
    identical(result[~finite], exact[~finite])
    np.testing.assert_array_max_ulp(result[finite], exact[finite], 1)


@pytest.mark.parametrize("op", ["remainder", "floor_divide"])
def test_integers_divide_exactly(op):
    values = [0, 1, -1, 2, -3, 7, 2**62 + 1, 2**63 - 1, -(2**63)]
    inputs = np.array(list(itertools.product(values, repeat=2))).T.copy()
    identical(ndl.cpu().apply(op, *inputs), ndl.cpu_numpy().apply(op, *inputs))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", reference.MAPS)
def test_maps_agree_on_special_values(op, dtype):
    arity = self_check.arity(op)
    # An FMA does not round, or overflow, in the middle.
    values = [0, 1, 0.5, 2, np.inf, np.nan] if arity > 2 else SPECIAL
    inputs = np.array(list(itertools.product(values, repeat=arity))).astype(dtype).T.copy()
    ours, expected = (
        device.apply_as(dtype, op, *inputs) for device in (ndl.cpu(), ndl.cpu_numpy())
    )
    info = np.finfo(dtype)
    np.testing.assert_allclose(ours, expected, 8 * info.eps, 4 * info.smallest_subnormal)


def test_every_conversion():
    for source, target in itertools.product(DTYPES, repeat=2):
        values = np.tile([0, 1, 2, 100], 10).astype(source)
        identical(ndl.cpu().copy(values, target), values.astype(target))
        identical(ndl.cpu().copy(values[::-3], target), values[::-3].astype(target))
    extremes = np.array([2**64 - 1, 2**63], np.uint64)
    identical(ndl.cpu().copy(extremes), extremes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_single_value_is_converted_to_the_outputs_dtype(dtype):
    x, value = np.arange(5000, dtype="f"), np.array(1.1).astype(dtype)
    out = np.empty_like(x)
    native.map("multiply", out, x, value)
    identical(out, x * value.astype("f"))


def random_shape(rng):
    sizes = [1, 2, 3, 7, 16, 33, 70, 300, 2500]
    while np.prod(shape := rng.choice(sizes, rng.integers(0, 6))) > 400_000:
        pass
    return tuple(shape.tolist())


def test_maps_in_random_layouts(threads):
    rng = np.random.default_rng(0)
    threads(3)
    for _ in range(200):
        shape = random_shape(rng)
        shapes = [
            [n if rng.random() < 0.8 else 1 for n in shape[rng.integers(0, 2) :]] for _ in range(3)
        ]
        inputs = [scrambled(rng, s, rng.choice(list("fffdpB"))) for s in shapes]
        ours = scrambled(rng, shape, rng.choice(list("ffdp?")))
        expected = np.empty_like(ours)
        native.map("where", ours, *inputs)
        reference.map("where", expected, *inputs)
        identical(ours, expected)


@pytest.mark.parametrize("op", ["sum", "max", "min", "argmax", "norm"])
def test_reductions_in_random_layouts(op, threads):
    rng = np.random.default_rng(0)
    for _ in range(400):
        dtypes = "fd" if op == "norm" else "fdpfdp?bBhHiIP"
        a = scrambled(rng, random_shape(rng), rng.choice(list(dtypes)))
        kept = tuple(n if rng.random() < 0.5 else 1 for n in a.shape)
        dtype = a.dtype if a.dtype.kind == "f" and op != "argmax" else "int64"
        results = [scrambled(rng, kept, dtype) for _ in range(3)]
        for count, out in (1, results[0]), (3, results[1]):
            threads(count)
            native.reduce(op, out, a)
        reference.reduce(op, results[2], a)
        identical(results[0], results[1])
        close(
            results[0],
            results[2],
            1e-6 if a.dtype == "f" else 1e-11,
            f"{a.shape} {a.strides} {kept}",
        )


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int64")])
def test_matmul_in_every_method(dtype, threads):
    rng = np.random.default_rng(0)
    sizes = [1, 2, 3, 5, 8, 10, 13, 16, 25, 31, 48, 64, 65, 100, 130, 256, 400, 900, 1024, 1700]
    methods, most_slices = set(), 1
    for _ in range(100 if dtype.kind == "i" else 400):
        m, k, n = rng.choice(sizes, 3).tolist()
        if m * k * n > (1e6 if dtype.kind == "i" else 6e7):
            continue
        a, b = (
            scrambled(rng, s, dtype, [None, [0, 1], [1, 0]][rng.integers(3)])
            for s in ((m, k), (k, n))
        )
        results = []
        for count in 1, 2, 5:
            threads(count)
            frame = np.full((m + 2, n), 7, dtype)
            native.matmul(frame[1:-1], a, b)
            assert (frame[[0, -1]] == 7).all()
            results.append(frame[1:-1])
        method, slices = native.matmul_method(results[0], a, b)
        methods.add(method)
        most_slices = max(most_slices, slices)
        identical(results[0], results[1])
        identical(results[0], results[2])
        tolerance = 2e-6 if dtype == "f" else 1e-14
        close(
            results[0] / k**0.5,
            a.astype(float) @ b.astype(float) / k**0.5,
            3 * tolerance,
            f"{m} {k} {n} {a.strides} {b.strides}",
        )
    for_floats = {"by_columns", "by_rows", "by_terms"}
    assert methods == ({"by_scalars"} if dtype.kind == "i" else for_floats)
    assert most_slices > 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rate_dtype", FLOATS)
def test_a_descent_has_the_bits_of_a_product_and_a_map(dtype, rate_dtype, threads):
    rng, lr, methods = np.random.default_rng(0), np.array(0.1, rate_dtype), set()
    threads(3)
    shapes = (
        (130, 50, 200),
        (1024, 300, 70),
        (100, 900, 200),
        (530, 70, 210),
        (200, 100, 3),
        (20, 800, 20),
        (3, 0, 5),
    )
    for (m, k, n), a_order, w_order in itertools.product(shapes, "CF", "CF"):
        a, b, w = (
            np.array(rng.standard_normal(shape), dtype, order=order)
            for shape, order in (((m, k), a_order), ((k, n), "C"), ((m, n), w_order))
        )
        out, expected = np.empty((m, n), dtype), np.empty_like(w)
        native.matmul(out, a, b)
        native.map("descend", expected, w, out, lr)
        methods.add(native.matmul_method(out, a, b)[0])

        arrays = out, a, b, w, lr
        refs = [ref_to(array, buffer) for buffer, array in enumerate(arrays)]
        step = Product(*refs[:3], stored=False, sgd_update=SgdUpdate(*refs[3:]))
        assert native.plan([Buffer(ref, written=True) for ref in refs], [step])(arrays, None)
        identical(w, expected)
    assert methods == {"by_columns", "by_rows", "by_terms", "by_scalars"}


@pytest.mark.parametrize("n", [200, 257, 400, 1100])
def test_columns_that_no_thread_owns_are_computed_once(n, threads):
    rng = np.random.default_rng(0)
    a, b, start = (rng.standard_normal(s, "f") for s in ((250, 300), (300, n), (250, n)))
    product = np.empty_like(start)
    threads(1)
    native.matmul(product, a, b)
    for count in 2, 3, 8:
        threads(count)
        arrays = np.empty_like(start), a, b, start.copy()
        *factors, total = refs = [ref_to(array, buffer) for buffer, array in enumerate(arrays)]
        step = Product(*factors, (Call("map", ("add", total, total, factors[0])),))
        assert native.plan([Buffer(ref, written=True) for ref in refs], [step])(arrays, None)
        identical(arrays[3], start + product)


def test_a_product_in_bfloat16_is_that_of_rounded_operands_or_else_unchanged(threads):
    rng, methods = np.random.default_rng(0), set()
    sizes = [1, 7, 16, 19, 32, 33, 50, 64, 97, 128, 255, 400, 1025, 2100]
    for _ in range(300):
        m, k, n = rng.choice(sizes, 3).tolist()
        batch = [(), (), (3,)][rng.integers(3)]
        if m * k * n > 3e7:
            continue
        a, b = (rng.standard_normal((*batch, *s), "f") for s in ((m, k), (k, n)))
        a, b = (x.mT.copy().mT if rng.integers(2) else x for x in (a, b))
        results = np.full((4, *batch, m, n), 7, "f")
        native.matmul(results[0], a, b)
        for result, count in zip(results[1:], (1, 2, 5), strict=True):
            threads(count)
            native.matmul(result, a, b, True)
            identical(result, results[1])
        method, _ = native.matmul_method(results[1], a, b, True)
        methods.add(method)
        if method == "by_pairs":
            exact = np.matmul(*map(reference.rounded_to_bfloat16, (a, b)), dtype=float)
            close(results[1] / k**0.5, exact / k**0.5, 6e-6, f"{m} {k} {n} {a.strides} {b.strides}")
        else:
            identical(results[1], results[0])
    assert ("by_pairs" in methods) == has_fast_bfloat16()


def test_rounding_to_bfloat16_is_pytorchs(torch):
    bits = np.random.default_rng(0).integers(2**32, size=10000, dtype=np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    x = np.concatenate([bits.view("f"), ties.view("f"), np.array([np.inf, -np.inf, 3.4e38], "f")])
    identical(reference.rounded_to_bfloat16(x), torch.from_numpy(x).bfloat16().float())


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_two_arithmetic_maps_in_one_pass_have_the_bits_of_two_passes(dtype, native):
    rng = np.random.default_rng(0)
    operators = [operator.add, operator.sub, operator.mul]
    shapes = [(9, 37), (37,), (9, 1), ()]
    for f, g, is_left in itertools.product(operators, operators, [False, True]):

        def chain(a, b, c, f=f, g=g, is_left=is_left):
            return g(f(a, b), c) if is_left else g(c, f(a, b))

        jitted = ndl.jit(chain)
        for others in rng.permutation(len(shapes)).reshape(2, 2):
            for _ in range(3):
                arrays = [rng.standard_normal(shapes[i]).astype(dtype) for i in (0, *others)]
                identical(jitted(*map(ndl.tensor, arrays)), chain(*arrays))
        assert jitted.counts["replayed"] >= 2


@pytest.mark.parametrize("dtype", ["f", "d", "q"])
def test_batches_of_tiny_products(dtype):
    rng = np.random.default_rng(0)
    for m, k, n in itertools.product([1, 2, 3], [0, 1, 3, 8, 17, 64], [1, 2, 4]):
        for flips in itertools.product([False, True], repeat=2):
            a, b = (rng.integers(-9, 9, (7, 3, *s)).astype(dtype) for s in ((m, k), (k, n)))
            a, b = (x.mT.copy().mT if flip else x for x, flip in zip((a, b), flips, strict=True))
            native.matmul(out := np.full((7, 3, m, n), 7, dtype), a, b)
            identical(out, a @ b)


def test_a_long_product_stays_accurate():
    x = ndl.full((1_000_000,), 0.3, device="cpu")
    close(x @ ndl.ones_like(x), 300_000, 1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_loss_and_random(dtype, threads):
    rng = np.random.default_rng(0)
    threads(3)
    for rows, classes in itertools.product([0, 1, 17, 700], [1, 2, 16, 17, 100]):
        logits, labels = (
            scrambled(rng, (rows, classes), dtype),
            rng.integers(classes, size=rows, dtype="u1"),
        )
        results = [
            [np.empty(s, dtype) for s in (rows, logits.shape, logits.shape)] for _ in range(2)
        ]
        for kernels, (losses, grads, noise) in zip((native, reference), results, strict=True):
            kernels.softmax_loss(losses, grads, logits, labels)
            kernels.random(noise, np.array(-(2**40) + rows))
        close(results[0][0], results[1][0], 8 * np.finfo(dtype).eps)
        close(results[0][1], results[1][1], 8 * np.finfo(dtype).eps)
        identical(results[0][2], results[1][2])
    close(
        [noise.mean(), noise.var(), np.corrcoef(noise.flat[1:], noise.flat[:-1])[0, 1]],
        [1 / 2, 1 / 12, 0],
        0.01,
    )


def test_buffers_are_aligned_and_distinct():
    arrays = [native.empty((n,), FLOATS[0]) for n in (0, 1, 1, 100, 5000, 1 << 20)]
    addresses = {a.ctypes.data for a in arrays}
    assert len(addresses) == len(arrays) and all(address % 64 == 0 for address in addresses)


@pytest.mark.parametrize("op", ["minimum", "maximum", "equal", "not_equal"])
@pytest.mark.parametrize("length", [1, 63, 64, 200, 5000])
def test_any_byte_but_zero_is_true(op, length):
    a, b = np.random.default_rng(0).integers(4, size=(2, 3, length), dtype=np.uint8) * 80
    for x, y in (a, b), (a[:, ::-1], b[0]), (a, b[:, :1]):
        out = np.empty(a.shape, bool)
        native.map(op, out, x.view(bool), y.view(bool))
        assert (out.view(np.uint8) == reference.MAPS[op](x != 0, y != 0)).all()


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_a_row_times_a_vector_does_not_depend_on_the_other_rows(native, dtype):
    """Threads cut the rows anywhere, and only whole vectors of them share their sums."""
    rng = np.random.default_rng(0)
    for k in 4, 7, 8, 17, 64, 65, 128, 129:
        a, b = rng.normal(size=(300, k)).astype(dtype), rng.normal(size=(k, 1)).astype(dtype)
        whole = ndl.matmul(a, b).numpy()
        np.testing.assert_allclose(whole, a.astype("d") @ b, atol=k * 8 * np.finfo(dtype).eps)
        identical(ndl.matmul(a[5:36], b).numpy(), whole[5:36])


@pytest.mark.parametrize("n", [1, 3, 17, 50])
def test_a_vector_times_a_matrix_keeps_its_columns_apart(native, n):
    """The last vector of a row reads on into the next row."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(1, 3000)), rng.normal(size=(3000, n))
    b[:, : n // 2] = np.nan
    np.testing.assert_allclose(ndl.matmul(a, b).numpy(), a @ b, atol=1e-12)
