"""Linear algebra where its gradient rules are delicate. The op table has the ordinary cases."""

import itertools

import numpy as np
import pytest

import needle as ndl
from needle import linalg
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def gradient(function, a):
    return ndl.grad(lambda x: function(x).sum())(ndl.tensor(a))


def with_spectrum(values, dtype="float64"):
    q, _ = np.linalg.qr(np.random.randn(len(values), len(values)))
    return (q * values @ q.T).astype(dtype)


def det_by_permutations(a):
    identity = np.eye(len(a))
    orders = map(list, itertools.permutations(range(len(a))))
    return sum(a[range(len(a)), p].prod() * round(np.linalg.det(identity[p])) for p in orders)


@pytest.mark.parametrize(
    "a",
    [
        [[0]],
        [[1, 2], [2, 4]],
        [[0, 0], [0, 0]],
        [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]],  # singular but for rounding
        [[1, 2, 3], [2, 4, 6], [-1, -2, -3]],
    ],
)
def test_the_derivatives_of_det_at_a_singular_matrix(a):
    a = ndl.tensor(a, "float64")
    for transform in ndl.grad, ndl.hessian:
        close(transform(linalg.det)(a), transform(det_by_permutations)(a), 1e-12)


def test_cofactors_where_the_determinant_or_the_inverse_is_out_of_range():
    diagonals = np.array([[1e-200, 1e-200], [1e200, 1e200], [1e-310, 1e10], [2, 3], [5, 0]])
    grad = gradient(linalg.det, diagonals[:, None] * np.eye(2)).numpy()
    np.testing.assert_allclose(grad[:, [0, 1], [1, 0]], 0)
    np.testing.assert_allclose(grad[:, [1, 0], [1, 0]], diagonals, 1e-12, 1e-300)


def test_det_has_no_third_derivative():
    with pytest.raises(NotImplementedError, match="slogdet"):
        gradient(ndl.hessian(linalg.det), np.eye(3))


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (linalg.inv, r"Inv of \(2, 2\): Singular"),
        (lambda a: linalg.solve(a, a[0]), "Singular"),
        (lambda a: gradient(lambda x: linalg.slogdet(x)[1], a), "Singular"),
        (lambda a: linalg.cholesky(-a), "not positive definite"),
        (lambda a: linalg.solve(a, ndl.ones(3, 1)), r"\(2, 2\) and \(3, 1\)"),
        (lambda a: linalg.det(a[:1]), "square"),
        (lambda a: linalg.eigh(a[:1]), r"square.*\(1, 2\)"),
        (lambda a: linalg.svd(a[0]), r"\(2,\)"),
        (lambda a: gradient(lambda x: linalg.qr(x).Q, a), "linearly dependent"),
    ],
)
def test_an_unsuitable_matrix_gives_numpys_error(compute, message):
    with pytest.raises(np.linalg.LinAlgError, match=message):
        compute(ndl.ones(2, 2))


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh, lambda a: linalg.norm(a, 2)])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_spectrum_needs_finite_values(function, value):
    with pytest.raises(linalg.LinAlgError, match="infinity or NaN"):
        function(np.diag([value, 1, 2]))


def test_a_replay_raises_at_a_singular_matrix(replaying):
    step = ndl.jit(linalg.inv)
    for _ in range(3):
        close(step(ndl.eye(2) * 2), np.eye(2) / 2)
    assert step.counts["replayed"] == 1
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        step(ndl.ones(2, 2))


def test_the_other_triangle_is_not_read():
    a = np.array([[4, np.nan], [2, 5]])
    close(linalg.cholesky(a), [[2, 0], [1, 2]])
    close(linalg.svd(a, hermitian=True).S, np.linalg.eigvalsh(a)[::-1])
    close(gradient(lambda x: linalg.eigh(x).eigenvalues ** 2, a), [[8, 0], [8, 10]])


def logarithm(a):
    w, v = linalg.eigh(a)
    return v * w.log() @ v.T


def polar_factor(a):
    u, _, vh = linalg.svd(a, full_matrices=False)
    return u @ vh


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [logarithm, polar_factor])
def test_the_vectors_of_repeated_values_have_no_derivative(function, dtype):
    for a in np.eye(3, dtype=dtype), with_spectrum([2, 2, 5], dtype):
        with pytest.raises(linalg.LinAlgError, match="repeated"):
            gradient(function, a)
        with pytest.raises(linalg.LinAlgError, match="repeated"):
            ndl.jvp(function, [ndl.tensor(a)], [ndl.rand(3, 3, dtype=dtype)])


def test_an_exact_tie_raises_though_its_vectors_get_a_gradient_of_zero():
    with pytest.raises(linalg.LinAlgError, match="repeated"):
        gradient(lambda a: logarithm(a)[1, 0], np.eye(2))


def test_repeated_values_alone_have_a_gradient():
    a = with_spectrum([2, 2, 5])
    close(gradient(lambda x: linalg.svd(x).S ** 2, a), 2 * a)
    close(gradient(lambda x: linalg.eigh(x).eigenvalues, a), np.eye(3))
    with pytest.raises(linalg.LinAlgError, match="repeated"):
        ndl.hessian(lambda x: (linalg.svd(x).S ** 2).sum())(ndl.tensor(a))


def test_the_leading_vector_of_a_matrix_of_low_rank_has_a_gradient():
    def by_eigh(x):
        return linalg.eigh(x[:, None] * x).eigenvectors[:, -1] ** 2

    def by_svd(x):
        return linalg.svd(x[:, None] * x[:3]).U[:, 0] ** 2

    x = ndl.tensor(np.array([1.1, 2.3, -3.7, 4.9]))
    for function in by_eigh, by_svd:
        close(ndl.jacobian(function)(x), ndl.jacobian(lambda x: x * x / (x @ x))(x), 1e-12)


def test_the_vectors_of_a_singular_value_of_zero_have_no_derivative():
    a = np.array([[1.0, 0], [0, 0], [0, 0]])
    for matrix in a, a.T:
        with pytest.raises(linalg.LinAlgError, match="singular value of 0"):
            gradient(polar_factor, matrix)


@pytest.mark.parametrize(
    "factor",
    [
        lambda a: linalg.svd(a).U,
        lambda a: linalg.svd(a.T).Vh.T,
        lambda a: linalg.qr(a, "complete").Q,
    ],
)
def test_the_extra_vectors_of_a_full_factor_have_no_derivative(factor):
    a = ndl.randn(4, 2, dtype="float64")
    leading, step = (lambda x: factor(x)[:, :2] ** 3), ndl.rand(4, 2, dtype="float64") * 1e-6
    difference = (leading(a + step) - leading(a - step)).sum() / 2
    close((gradient(leading, a) * step).sum() / difference, 1)
    with pytest.raises(linalg.LinAlgError, match="extra vectors"):
        gradient(factor, a)
    with pytest.raises(linalg.LinAlgError, match="extra vectors"):
        ndl.jvp(factor, [a], [a * a])


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2)])
@pytest.mark.parametrize("name", ["inv", "det", "slogdet", "cholesky", "eigh", "qr", "svd"])
def test_empty_matrices_and_batches(name, shape):
    a = leaf(np.zeros(shape))
    ours, expected = getattr(linalg, name)(a), getattr(np.linalg, name)(a.numpy())
    pairs = zip(ours, expected, strict=True) if isinstance(ours, tuple) else [(ours, expected)]
    total = 0
    for x, y in pairs:
        identical(x, y)
        total = total + x.sum()
    total.backward()
    assert a.grad.shape == shape


def test_norm_takes_and_refuses_what_numpy_does():
    orders = None, "fro", "nuc", 0, 1, -1, 2, -2, 3, np.inf, -np.inf
    axes = None, 0, -1, (1,), (0, 1), (2, 0), (0, 0), (0, 1, 2)
    for shape, *options in itertools.product([(), (3,), (3, 4), (2, 3, 4)], orders, axes, (0, 1)):
        x = np.asarray(np.random.randn(*shape))
        try:
            expected = np.linalg.norm(x, *options)
        except (ValueError, TypeError):
            with pytest.raises((ValueError, IndexError)):
                linalg.norm(x, *options)
        else:
            if shape or options[1] is None:  # numpy lets a number have an axis 0
                close(linalg.norm(x, *options), expected, 1e-12, str(options))


def test_dtypes_follow_the_other_ops():
    identical(linalg.inv([[2]]), np.float32([[0.5]]))
    identical(linalg.solve(ndl.tensor([[2.0]]), np.array([1.0])), np.array([0.5]))


def test_autocast_leaves_the_gradients_at_full_precision():
    a = np.random.randn(4, 4).astype("float32")
    with ndl.autocast():
        rounded = gradient(linalg.inv, a)
    identical(rounded, gradient(linalg.inv, a))


@pytest.mark.parametrize("triangle", [np.tril, np.triu, lambda a: np.tril(a, 1)])
@pytest.mark.parametrize(("batch", "right"), [((), (150,)), ((2,), (150, 3)), ((), (2, 150, 1))])
def test_a_large_triangular_system(triangle, batch, right):
    rng = np.random.default_rng(0)
    a, b = triangle(rng.normal(size=(*batch, 150, 150)) + 20 * np.eye(150)), rng.normal(size=right)
    np.testing.assert_allclose(ndl.linalg.solve(a, b), np.linalg.solve(a, b), atol=1e-14)
    a[..., 100, :] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        ndl.linalg.solve(a, b)


@pytest.mark.parametrize("shape", [(7, 7), (2, 13, 13)])
def test_the_gradient_of_cholesky_by_halves(shape, monkeypatch):
    monkeypatch.setattr(ndl.ops.decompositions, "MAX_SIZE_TO_SOLVE", 2)
    rng = np.random.default_rng(0)
    a, directions = rng.normal(size=shape), ndl.tensor(rng.normal(size=(*shape, 3)))
    start = ndl.tensor(a @ a.mT + 5 * np.eye(shape[-1]))
    weights = ndl.tensor(rng.normal(size=shape))

    def loss(x):
        return (ndl.linalg.cholesky(start + directions @ x) * weights).sin().sum()

    assert ndl.gradcheck(loss, np.array([0.1, -0.1, 0.05]))
