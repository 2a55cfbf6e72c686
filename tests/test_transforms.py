from contextlib import nullcontext

import numpy as np
import pytest

import needle as ndl
import needle.torch
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from tests.helpers import REPLAYING, close, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def test_arguments_of_every_kind():
    def f(params, scale, shift=0):
        return (params["w"] * params["b"][0]).sum() * scale + shift

    params = {"w": np.array([1.0, 2.0]), "b": [3.0, ndl.ones(2)]}
    value, (grads, by_scale) = ndl.value_and_grad(f, (0, 1))(params, 2, shift=1)
    close(value, 19)
    close(grads["w"], [6, 6])
    close(grads["b"][0], 6)
    identical(grads["b"][1], np.zeros(2, "f"))
    close(by_scale, 9)
    assert not value.requires_grad and not by_scale.requires_grad


def test_no_grad_attribute_is_touched_and_results_stay_differentiable():
    x, w = leaf(3), leaf(2)
    slope = ndl.grad(lambda x: w * x * x)(x)
    assert x.grad is None and w.grad is None
    slope.backward()
    close([x.grad.item(), w.grad.item()], [4, 6])
    with ndl.no_grad():
        slope = ndl.grad(ndl.grad(lambda x: w * x * x))(x)
    assert slope.item() == 4 and not slope.requires_grad


def test_nesting_does_not_confuse_variables():
    close(ndl.grad(lambda x: x * ndl.grad(lambda y: x + y)(x))(5.0), 1)
    close(ndl.grad(lambda x: x * ndl.grad(lambda y: x * y)(x))(5.0), 10)
    close(ndl.jvp(lambda x: x * ndl.jvp(lambda y: x * y, [x], [x])[1], [2.0], [1.0])[1], 12)
    x = leaf(2)
    close(ndl.grad(lambda a, b: a * b * x)(x, x), 4)
    f = ndl.sin
    for order in range(1, 7):
        f = ndl.grad(f) if order % 2 else lambda x, f=f: ndl.jvp(f, (x,), (1.0,))[1]
        close(f(0.3), np.sin(0.3 + order * np.pi / 2), 1e-12)


def test_vjp_jvp_jacobian_and_hessian_agree():
    A, x, v, u = np.random.randn(3, 4), np.random.randn(4), np.random.randn(4), np.random.randn(3)

    def f(x):
        return (A @ x).tanh()

    J = (1 - np.tanh(A @ x) ** 2)[:, None] * A
    close(ndl.jacobian(f)(x), J, 1e-12)
    close(ndl.jvp(f, (x,), (v,))[1], J @ v, 1e-12)
    y, pull_back = ndl.vjp(f, x)
    close(y, np.tanh(A @ x), 1e-12)
    for _ in range(2):
        close(pull_back(u)[0], u @ J, 1e-12)
    close(ndl.hessian(lambda x: ((A @ x) ** 2).sum())(x), 2 * A.T @ A, 1e-12)
    blocks = ndl.hessian(lambda p: (p["a"] * p["b"]).sum())({"a": np.ones(2), "b": 1.0})
    close(blocks["a"]["b"], [1, 1])
    close(blocks["a"]["a"], np.zeros((2, 2)))
    assert ndl.jacobian(lambda x: [x[:0], x])(x)[0].shape == (0, 4)


def test_transforms_replay_under_jit(backend):
    def everything(x):
        return ndl.hessian(lambda x: (x**3).sum())(x), ndl.jvp(ndl.exp, (x,), (x,))[1]

    jitted = ndl.jit(everything)
    for _ in range(4):
        x = ndl.randn(3)
        for ours, eager in zip(jitted(x), everything(x), strict=True):
            identical(ours, eager)
    replays = backend in REPLAYING
    assert jitted.counts["replayed"] == 2 * replays
    cube = ndl.jit(lambda x: x**3)
    with pytest.warns(UserWarning, match="put jit outside") if replays else nullcontext():
        close([ndl.grad(ndl.grad(cube))(float(i)).item() for i in range(4)], [0, 6, 12, 18])


def test_mistakes_are_errors():
    for call, message in [
        (lambda: ndl.grad(ndl.exp)(np.ones(2)), r"scalar.*\(2,\)"),
        (lambda: ndl.grad(lambda x: x.item() ** 2)(1.0), "float, which has no graph"),
        (lambda: ndl.grad(ndl.exp, 1)(1.0), "argnums"),
        (lambda: ndl.jvp(ndl.exp, [np.ones(2)], [np.ones(3)]), r"\(2,\).*\(3,\)"),
        (lambda: ndl.jvp(ndl.add, [1.0, 1.0], [1.0]), "nested like"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def with_aux(x):
    return (x**3).sum(), {"name": "cubes", "count": 2, "parts": [x * 2, None]}


def test_has_aux_is_shaped_like_jaxs():
    x, v = np.array([1.0, 2.0]), np.array([1.0, 0.0])
    grad, a = ndl.grad(with_aux, has_aux=True)(x)
    (value, b), same_grad = ndl.value_and_grad(with_aux, has_aux=True)(x)
    second_value, pull_back, c = ndl.vjp(with_aux, x, has_aux=True)
    third_value, tangent, d = ndl.jvp(with_aux, (x,), (v,), has_aux=True)
    jacobian, e = ndl.jacobian(with_aux, has_aux=True)(x)
    hessian, f = ndl.hessian(with_aux, has_aux=True)(x)
    close(ndl.stack([value, second_value, third_value, tangent]), [9, 9, 9, 3])
    close(ndl.stack([grad, same_grad, pull_back(1.0)[0], jacobian]), [[3, 12]] * 4)
    close(hessian, np.diag([6, 12]))
    for aux in a, b, c, d, e, f:
        doubled, nothing = aux.pop("parts")
        assert aux == {"name": "cubes", "count": 2} and nothing is None
        assert isinstance(doubled, np.ndarray) and doubled.tolist() == [2, 4]
        assert not doubled.requires_grad and not doubled.inputs
    with pytest.raises(TypeError, match="must return a pair"):
        ndl.grad(ndl.sum, has_aux=True)(x)


def test_aux_keeps_only_the_gradients_of_what_is_outside():
    w = leaf(3)
    by_aux = ndl.grad(lambda x: (x * x, [x * w, x + 1]), has_aux=True)
    slope, (outer, inner) = by_aux(2.0)
    assert not slope.requires_grad and not inner.requires_grad
    outer.backward()
    assert w.grad.item() == 2
    with ndl.no_grad():
        assert not by_aux(2.0)[1][0].requires_grad
    assert ndl.grad(lambda x: by_aux(x)[1][1] ** 2)(2.0).item() == 6


def in_reverse_mode(f):
    """`jacobian`, for a function of one tensor, from a vjp for each row."""

    def evaluate(x):
        y, pull_back = ndl.vjp(f, x)
        rows = [pull_back(row.reshape(y.shape))[0] for row in np.eye(y.numel())]
        return ndl.stack(rows).reshape(y.shape + x.shape)

    return evaluate


def test_a_tall_jacobian_takes_a_pass_for_each_column():
    class Counter(Listener):
        def searching(self, nodes, inputs):
            passes.append(1)

    t, passes, runs = np.linspace(0, 1, 200), [], []
    with listening(Counter()):
        jacobian = ndl.jacobian(lambda p: runs.append(1) or p[0] * ndl.exp(p[1] * t))([2.0, 3.0])
    close(ndl.stack(jacobian), [np.exp(3 * t), 2 * t * np.exp(3 * t)], 1e-12)
    assert (len(runs), len(passes)) == (1, 3)


def test_a_tall_jacobian_has_blocks_of_the_inputs_dtypes():
    t = ndl.arange(6, dtype="float64").reshape(2, 3)

    def f(p, k):
        return {"y": p["a"].sum() * k * t, "same": p["a"], "none": t[:0] * k, "mask": t > k, "k": k}

    blocks = ndl.jacobian(f, (0, 1))({"a": ndl.ones(2), "empty": np.ones((0, 2))}, 3.0)
    identical(blocks["y"][0]["a"], np.float32(3 * t.numpy()[..., None].repeat(2, -1)))
    identical(blocks["y"][0]["empty"], np.zeros((2, 3, 0, 2)))
    identical(blocks["y"][1], 2 * t)
    identical(blocks["same"][0]["a"], np.eye(2, dtype="f"))
    identical(blocks["none"][0]["a"], np.zeros((0, 3, 2), "f"))
    identical(blocks["mask"][1], np.zeros((2, 3)))
    identical(blocks["k"][1], np.array(1.0))


def test_a_tall_jacobian_can_be_differentiated():
    w, x = leaf(np.random.rand(5, 2), dtype="float64"), ndl.rand(2, dtype="float64")

    def f(x):
        return (w @ x).sin() * ndl.linalg.det(x.outer(x) + ndl.eye(2))

    ours, reference = ndl.hessian(f)(x), in_reverse_mode(in_reverse_mode(f))(x)
    close(ours, reference, 1e-12)
    close(*(ndl.autograd.grad((y**2).sum(), w)[0] for y in (ours, reference)), 1e-12)


class Square(ndl.TensorOp):
    def __init__(self, rule):
        self.rule = rule

    def compute(self, x):
        return x * x

    def gradient(self, out_grad, node):
        return self.rule(out_grad, node.inputs[0])


def clipped(x):
    (y := x * 5).register_hook(lambda grad: grad.clip(-0.5, 0.5))
    return y


@pytest.mark.parametrize(
    "f",
    [
        Square(lambda grad, x: ndl.tensor(2 * grad.numpy() * x.numpy())),
        Square(lambda grad, x: 2 * grad.detach() * x),
        Square(lambda grad, x: grad.sign() * x),
        clipped,
        lambda x: x.relu().sqrt(),
        lambda x: ndl.linalg.svd(x[:, None]).U[:, 0],
        lambda x: ndl.linalg.qr(x[:, None], "complete").Q[:, 0],
        lambda x: ndl.linalg.eigh(x.outer(x) * 1e-15 + ndl.eye(2)).eigenvalues,
    ],
)
def test_a_tall_jacobian_is_right_where_forward_mode_is_not(f):
    def tall(x):
        return f(x).repeat(2)

    x = ndl.tensor(np.array([-1.0, 4.0]))
    expected = in_reverse_mode(tall)(x)
    assert expected.isfinite().all() and expected.any()
    close(ndl.jacobian(tall)(x), expected, 1e-12)


def test_aux_and_tall_jacobians_replay(backend):
    t = ndl.linspace(0, 1, 7)
    f = ndl.jacobian(lambda p: (p[0] * (p[1] * t).exp(), ("sum", p.sum())), has_aux=True)
    jitted = ndl.jit(f)
    for _ in range(4):
        (ours, (name, total)), (eager, _) = jitted(p := ndl.randn(2)), f(p)
        identical(ours, eager)
        assert (name, total.item()) == ("sum", p.sum().item())
    assert jitted.counts["replayed"] == 2 * (backend in REPLAYING)


def test_jit_records_reverse_mode_where_forward_mode_gives_nan(backend):
    jitted = ndl.jit(ndl.jacobian(lambda x: x.relu().sqrt().repeat(2)))
    for root in 1, 2, 4, 8:
        close(jitted(ndl.tensor([-1.0, root**2])), [[0, 0], [0, 0.5 / root]] * 2)
    assert jitted.counts["replayed"] == 2 * (backend in REPLAYING)


def test_a_replay_of_forward_mode_bails_out_at_a_nan(backend):
    jitted = ndl.jit(ndl.jacobian(lambda x: x.relu().sqrt().repeat(2)))
    for first, slope in (1, 0.5), (1, 0.5), (4, 0.25), (-1, 0), (4, 0.25):
        close(jitted(ndl.tensor([first, 1.0])), [[slope, 0], [0, 0.5]] * 2)
    assert jitted.counts["replayed"] == 2 * (backend in REPLAYING)


def assigned(x):
    out = ndl.zeros(2)
    out[0] = x[0] * 0 + 0.1
    return out


TENTHS = [  # each of them is 0.1 for the first element, at x = [1, -1]
    lambda x: ndl.where(x > 0, 0.1, 0.2),
    lambda x: ndl.where(x > 0, [0.1, 0.3], np.float64(0.2)),
    lambda x: ndl.ones_like(x > 0) * 0.1,
    lambda x: ndl.ops.less(0, x) * np.float64(0.1),
    lambda x: ndl.mean(ndl.pad(x > 0, [(0, 8)])),
    lambda x: ndl.var(ndl.pad(x > 0, [(0, 8)])),
    lambda x: ndl.sum(x > 0) / 10,
    lambda x: ndl.zeros_like(1.0) + 0.1,
    lambda x: ndl.zeros_like([1.0, 2.0]) + 0.1,
    lambda x: ndl.zeros_like([1, 2]) + 0.1,
    lambda x: ndl.linalg.inv([[10]])[0],
    lambda x: ndl.linalg.solve([[10]], [1]),
    lambda x: ndl.sqrt(0.01),
    lambda x: ndl.eye(2)[0] * ndl.full((2,), 0.1) * ndl.one_hot(2, 0) * ndl.ones(2),
    lambda x: ndl.tensor(0.1),
    lambda x: ndl.linspace(0.1, 1, 2),
    lambda x: ndl.arange(0.1, 2),
    assigned,
]


@pytest.mark.parametrize("tenth", TENTHS)
def test_a_transform_keeps_the_precision_of_its_variables(tenth, backend):
    def f(x):
        return ((constant := tenth(x)) * x).sum(), constant

    gradient = ndl.grad(f, has_aux=True)
    for dtype, tolerance in [("float64", 1e-15), ("float32", 1e-7)] * 2:
        for convert in np.asarray, ndl.tensor:
            grad, constant = gradient(convert(np.array([1, -1], dtype)))
            assert constant.dtype == dtype
            close(grad[0], 0.1, tolerance)
    assert tenth(ndl.ones(2)).dtype == "float32"


def test_the_default_float_is_kept_apart_in_plans_and_replays(backend):
    mask = ndl.tensor([True, False, False])
    gradient = ndl.grad(lambda x: x * mask.mean() * ndl.where(x > 0, 0.1, 0.2))
    for function in gradient, ndl.jit(gradient):
        for _ in range(40):
            close(function(ndl.tensor(1.0, "float64")), 0.1 / 3, 1e-16)
            assert mask.mean().dtype == "float32"
    close(gradient(1.0), 0.1 / 3, 1e-16)
    with pytest.raises(ZeroDivisionError):
        ndl.grad(lambda x: 1 / 0)(1.0)
    assert ndl.zeros(1).dtype == "float32"


def test_a_gradient_rule_has_the_default_float_of_its_transform():
    op = Square(lambda grad, x: grad * ((x > 0) * 0.1))
    assert ndl.grad(op)(1.0).item() == 0.1


def test_float32_stays_float32_inside_a_float64_transform():
    w = ndl.ones(2)
    _, aux = ndl.grad(lambda x: (x * x, [w * x, w * 0.1, w * [0.1, 0.2]]), has_aux=True)(2.0)
    assert {y.dtype for y in aux} == {ndl.float32}


def test_needle_torch_keeps_pytorchs_default_float():
    gradient = ndl.grad(lambda x: (x * x, (x > 0) * 0.1), has_aux=True)
    assert gradient(needle.torch.tensor(1.0).double())[1].dtype == ndl.float32


@pytest.mark.parametrize("draw", [ndl.rand, ndl.randn])
def test_a_seed_gives_the_same_draws_inside_a_transform(draw):
    ndl.manual_seed(0)
    outside = draw(3).tolist()
    ndl.manual_seed(0)
    assert ndl.grad(lambda x: (x * draw(3)).sum())(np.ones(3)).tolist() == outside
