"""What numpy's functions do with tensors, with arguments that the tables lack, and under jit."""

import tracemalloc

import numpy as np
import pytest

import needle as ndl
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def test_a_tracked_tensor_gives_a_tensor_with_numpys_meaning():
    x = leaf([1, 3])
    y = np.var(np.concatenate([x, [5.0]])) + np.hypot(x, 0).sum()
    assert type(y) is ndl.Tensor
    y.backward()
    close(y, 8 / 3 + 4)
    close(x.grad, [-1 / 3, 1])


def test_an_untracked_tensor_gives_numpys_own_array():
    x = ndl.tensor([1.0, 3.0])
    assert type(np.cumsum(x)) is type(np.arctan(x)) is type(np.argsort(leaf([1]))) is np.ndarray
    assert type(np.exp(x)) is ndl.Tensor


def test_in_a_recording_that_array_keeps_its_meaning_and_replays():
    f = ndl.jit(lambda x: np.cumsum(x).var())
    for x in np.random.rand(4, 3):
        close(f(ndl.tensor(x)), np.cumsum(x).var())
    assert f.counts["replayed"] == (2 if ndl.device().plan else 0)


def test_a_transform_of_a_tensor_can_fill_an_array():
    def f(x):
        y = np.zeros_like(x)
        y[0] = x[1] ** 2
        y += x
        return np.sum(y)

    close(ndl.grad(f)(ndl.tensor([1.0, 3.0])), [1, 7])


def test_pytorchs_tensors_stay_out_of_the_tables():
    import needle.torch as torch

    with pytest.raises((TypeError, RuntimeError)):
        np.cumsum(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(x, where=x > 1),
        lambda x: np.max(x, initial=9),
        lambda x: np.ravel(x, "K"),
        lambda x: np.add(x, 1, dtype="f4"),
        lambda x: np.pad(x, 1, "mean"),
        lambda x: np.pad(x, 1, "reflect", reflect_type="odd"),
        lambda x: np.take(x, [5], mode="clip"),
        lambda x: np.quantile(x, 0.5, method="lower"),
        lambda x: np.gradient(x, edge_order=2),
        lambda x: np.cumsum(x, out=np.zeros(3)),
        lambda x: np.add.reduceat(x, [0, 2]),
        lambda x: x * 1j,
    ],
)
def test_an_argument_that_an_entry_lacks_is_never_ignored(f):
    x = np.array([1.0, 2.0, 4.0])
    with pytest.raises(TypeError, match="would drop"):
        ndl.jacobian(f)(x)
    seen = []
    ndl.grad(lambda x: seen.append(f(x.detach())) or x.sum())(x)
    identical(seen[0], f(x))


def test_an_error_in_an_entry_is_not_hidden():
    with pytest.raises(TypeError, match="integer"):
        ndl.grad(lambda x: x.reshape(1.5))(np.ones(2))


@pytest.mark.parametrize("view", [np.diag, np.diagonal, lambda x: np.broadcast_to(x, (2, 2, 2))[0]])
def test_a_read_only_view_refuses_a_write(view):
    with pytest.raises(ValueError, match="read-only"):
        ndl.grad(lambda x: view(x).fill(0))(np.eye(2))


def test_a_write_to_the_argument_leaves_the_callers_array_alone():
    def f(u):
        for _ in range(3):
            u[1:-1] += 0.1 * u[1:-1] * (u[2:] - u[:-2])
        return u @ u

    u, jitted = np.linspace(1, 2, 5), ndl.jit(ndl.grad(f))
    expected = [(f(u + h) - f(u - h)) / 2e-6 for h in 1e-6 * np.eye(5)]
    for _ in range(4):
        close(jitted(u), expected)
    identical(u, np.linspace(1, 2, 5))


def test_a_view_that_is_read_without_a_graph_keeps_its_gradient():
    def f(x):
        tail = x[1:]
        x[0] = 5
        with ndl.no_grad():
            str(tail)
        return np.sum(tail**2)

    close(ndl.grad(f)(np.array([1.0, 2.0])), [0, 4])


def test_a_view_by_a_tensors_method_takes_writes():
    def f(x):
        x.unsqueeze(0)[0, 0] *= 2
        x.split(1)[1].mul_(3)
        return x.sum()

    close(ndl.grad(f)(np.ones(2)), [2, 3])


def test_a_replay_sees_a_change_to_a_captured_array():
    weights = np.ones(3, "f4")

    def f(x):
        return np.average(np.hstack([x, weights]), weights=np.tile(weights, 2))

    jitted = ndl.jit(f)
    for i in range(8):
        weights[0] = 1 + i // 4
        close(jitted(np.arange(3.0)), f(np.arange(3.0)))


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_jitted_callee_sees_and_makes_writes_to_its_callers_array(is_captured):
    def f(x, jit):
        y = x * x.sum().item()  # which makes the caller run eagerly
        row, total = y[0], 0
        read = jit(lambda: row[0] * 2) if is_captured else jit(lambda row: row[0] * 2)
        write = jit(lambda y: y.__iadd__(1).sum())
        for i in range(5):
            y[0, 0] = i
            total += (read() if is_captured else read(row)).item()
        return total + sum(write(y).item() for _ in range(5))

    jitted = ndl.jit(lambda x: f(x, ndl.jit))
    assert [jitted(np.eye(2)) for _ in range(4)] == [f(np.eye(2), lambda g: g)] * 4


def test_the_eigenvectors_of_an_upper_triangle_have_numpys_signs():
    a = np.random.default_rng(0).normal(size=(6, 6))
    close(ndl.vjp(lambda a: np.linalg.eigh(a, "U")[1], a)[0], np.linalg.eigh(a, "U")[1])


def test_extreme_and_missing_values():
    x = np.array([0.0, -0.0, 1e200, -1e-200, np.inf, np.nan])
    for f in [
        lambda x: np.hypot(x, x), lambda x: np.hypot(x, np.inf), np.sign, np.cbrt, np.nan_to_num,
        np.median, np.sort, np.maximum.accumulate, np.trunc, lambda x: np.heaviside(x, 0.5),
        lambda x: np.interp(x, [0, 1], [2, 3]), lambda x: np.linspace(x[2], x[2], 7),
    ]:  # fmt: skip
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(ndl.vjp(f, x)[0].numpy(), f(x), 1e-13)


@pytest.mark.parametrize(
    "made",
    [
        "a.T * 2",
        "np.exp(a.T)",
        "a[:, [0, 2]]",
        "np.copy(a.T)",
        "np.ones_like(a.T)",
        "a[:, :1] * A.T",
    ],
)
@pytest.mark.parametrize("write", ["v = c.reshape(-1); c += 1", "v = c; c.T.ravel()[1] = 0"])
def test_a_write_that_depends_on_an_unknown_order_raises(made, write):
    x = np.arange(9.0).reshape(3, 3)

    def function(*lines):
        scope = {"np": np, "A": x}
        exec(f"def f(a): {'; '.join(lines)}; return np.sum(v * v)", scope)
        return scope["f"]

    with pytest.raises(RuntimeError, match="order in memory"):
        ndl.grad(function(f"c = {made}", write))(x)
    for f in [
        function(f"c = ({made}).copy()", write),
        function(f"c = ({made}).T @ a", write),
        function(f"v = ({made}).ravel(); v[1] = 0"),
    ]:
        close(ndl.value_and_grad(f)(x)[0], f(x))


@pytest.mark.parametrize("x", [np.eye(3).T[:], np.eye(3)[:, :2], np.ones(6)[::2]])
def test_an_argument_that_is_not_contiguous_has_an_unknown_order(x):
    with pytest.raises(RuntimeError, match="order in memory"):
        ndl.grad(lambda a: a.ravel().fill(0) or a.sum())(x)


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("risky", [np.log, lambda x: 1 / x, lambda x: (x - 1) ** 0.5])
def test_errstate_raises_as_in_numpy(risky):
    def f(x):
        try:
            with np.errstate(all="raise"):
                return risky(x).sum()
        except FloatingPointError:
            return 7 * x.sum()

    jitted = ndl.jit(ndl.value_and_grad(f))
    for x in 2.0, 3.0, 4.0, 0.0:
        close(jitted(np.array([x]))[0], f(np.array([x])))


def test_a_replay_lets_the_function_catch_a_linalg_error():
    def f(a):
        try:
            return np.linalg.cholesky(np.sort(a)[::-1] * np.eye(2)).sum()
        except np.linalg.LinAlgError:
            return 7 * a.sum()

    jitted = ndl.jit(ndl.value_and_grad(f))
    for x in 1.0, 2.0, 3.0, -1.0, 4.0:
        close(jitted(np.array([x, 5]))[0], f(np.array([x, 5])))
    assert jitted.counts["replayed"] == (2 if ndl.device().plan else 0)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (np.linalg.trace, "^np.linalg.trace "),
        (np.fft.rfft, "^np.fft.rfft "),
        (lambda x: np.add.reduceat(x, [0]), "^np.add.reduceat "),
        (lambda x: pytest.importorskip("scipy.special").erfc(x), "^scipy.special.erfc "),
        (lambda x: np.gradient(x, axis=0, edge_order=2), "lacks its argument edge_order=;"),
        (lambda x: x.max(initial=0), "^np.ndarray.max .* initial=;"),
        (lambda x: np.exp(1j * x), "complex numbers"),
    ],
)
def test_an_error_names_what_is_lacking(f, message):
    with pytest.raises(TypeError, match=message):
        ndl.jacobian(f)(np.eye(3))


def test_jits_warnings_name_the_function_and_the_cause(native):
    table = np.arange(3.0)

    def loss(x, i):
        return np.sum(x * table[i])

    with pytest.warns(UserWarning, match=r"grad\(loss\) runs eagerly.*indexing an array"):
        ndl.jit(ndl.grad(loss))(np.ones(2), np.array([0, 2]))
    jitted = ndl.jit(lambda x, t: x * t)
    with pytest.warns(UserWarning, match="`t` keeps changing"):
        [jitted(table, t / 7) for t in range(30)]


def test_convolutions_and_windows_take_linear_memory():
    def f(x):
        windows = np.lib.stride_tricks.sliding_window_view(x, 1000)
        return np.correlate(x, x, "full").sum() + windows[5].sum()

    tracemalloc.start()
    ndl.vjp(f, np.ones(2000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


def test_a_loop_of_assignments_copies_its_gradient_once(monkeypatch):
    def f(c):
        u = np.zeros((7, 3), like=c)
        u[0] = c
        for n in range(6):
            u[n + 1] = u[n] + np.sin(u[n]) * u[n // 2, ::-1] + u[[0, 0]].sum() / 9
            u[n, 0] *= 0.5
        return np.sum(u**2)

    x, steps = np.array([0.1, 0.2, 0.3]), 1e-6 * np.eye(3)
    jitted = ndl.jit(ndl.grad(f))
    for _ in range(3):
        close(jitted(x), [(f(x + h) - f(x - h)) / 2e-6 for h in steps], 1e-6)
    close(ndl.hessian(f)(x), [(jitted(x + h) - jitted(x - h)) / 2e-6 for h in steps], 1e-6)

    pull_back, shapes, clone = ndl.vjp(f, x)[1], [], ndl.Tensor.clone
    monkeypatch.setattr(ndl.Tensor, "clone", lambda a: shapes.append(a.shape) or clone(a))
    close(pull_back(1.0)[0], pull_back(1.0)[0])
    assert shapes.count((7, 3)) == 2
