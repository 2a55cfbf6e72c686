"""needle.torch's formulas give PyTorch's results at their edges."""

import numpy as np
import pytest

import needle.torch as ours
from needle.torch.vision.utils import make_grid, save_image
from tests.helpers import identical

EDGES = """
torch.log2(T([2.0**k for k in range(-126, 128)] + [0, -1, inf, nan]))
torch.log2(T([2.0**k for k in range(-1022, 1024)], dtype=torch.float64))
torch.log10(T([10.0**k for k in range(-37, 39)]))
torch.log10(T([10.0**k for k in range(-22, 23)], dtype=torch.float64))
T([1, 8192, 2**40]).log2()
torch.lerp(T([1e8, 1.5]), T([1.5, 1e8]), 1)
torch.lerp(T([1e8, 1.5]), T([1.5, 1e8]), T([1.0, 0.0]))
torch.div(T([1.0, -7, inf]), 0.1, rounding_mode="trunc")
torch.div(T([-128, -7, 7, 6], dtype=torch.int8), -3, rounding_mode="trunc")
T([0, 1, 1e38, 1e38]).cumprod(0)
torch.addcmul(T([0.0, 0, 0]), small, small)
torch.stack([small + 300, 300 - small, small * -1, small // 300, small % -2, small.clamp(min=-1)])
torch.stack([small == -1, small < 300, small.__imod__(300) > 0])
torch.where(small > 0, small, -1)
small / T(-4)
small.max(T(3))
torch.stack([small.any(), torch.all(small)])
out = torch.zeros(2); out[T([0, 0, 1])] = w; (out * T([2, 3])).sum().backward(); result = w.grad
(torch.zeros(2).scatter(0, T([0, 0, 1]), w) * T([2, 3])).sum().backward(); result = w.grad
(w * T([nan, 2, 0])).clamp(T([1, nan, -1])).sum().backward(); result = w.grad
x = T([nan, 2, 0], requires_grad=True); x.clamp_max(1).sum().backward(); result = x.grad
T([nan, 2, 0]).clamp_min(w * T([1, inf, 1]) - T([0, inf, 0])).sum().backward(); result = w.grad
x = T([-inf, -1.25, -1, 0, 1, inf], requires_grad=True); x.acosh().sum().backward(); result = x.grad
torch.einsum("cac,->c", torch.ones(2, 1, 2).int(), T(2).int())
torch.einsum("ab,c->ac", small[:, None], small)
torch.einsum("ab->a", small[:, None])
(small > 0).add_(small > 7, alpha=-1)
torch.stack([(small > 7).add(small > 0, alpha=alpha) for alpha in (-1, 0, 2)])
torch.stack([small.add(small, alpha=-3), small.sub(small, alpha=-1)])
small.addcmul(small, small, value=-1)
torch.stack([small.remainder(T(4)), torch.floor_divide(small, T(4))])
torch.stack([small.clone().ceil_(), small.clone().round_(), small.clone().floor_().pow_(2).sign_()])
torch.add(small.long(), 1, out=small)
torch.bucketize(T([[nan, -inf, 1], [2, 2.5, inf]]), T([1, 2, 2, 2, 3, inf]))
torch.bucketize(T([[nan, -inf, 1], [2, 2.5, inf]]), T([1, 2, 2, 2, 3, inf]), right=True)
torch.stack([torch.bucketize(torch.arange(-1, 20), torch.arange(n)) for n in range(19)])
x = torch.ones(2, 3); x.index_fill(1, T([2, 0, 0]), w[0]).sum().backward(); result = w.grad
torch.ones(2, 3, 2).index_fill_(1, T([-1, 0]), 5).index_add_(2, T([1, 1]), torch.ones(2, 3, 2))
"""


@pytest.mark.parametrize("line", EDGES.strip().splitlines())
def test_an_edge_gives_exactly_what_it_does_in_pytorch(line, torch, backend):
    results = []
    for library in ours, torch:
        scope = dict(torch=library, T=library.tensor, inf=np.inf, nan=np.nan)
        scope["small"] = library.tensor([0, 7, 255], dtype=library.uint8)
        scope["w"] = library.ones(3, requires_grad=True)
        exec(line if "result" in line else f"result = {line}", scope)
        results.append(scope["result"].numpy())
    assert results[0].dtype == results[1].dtype
    identical(*results)


def test_a_compiled_function_can_leave_the_gradient_mode_changed(replaying):
    @ours.compile
    def freeze(x):
        ours.set_grad_enabled(False)
        return x * 2

    with pytest.warns(UserWarning, match="gradient mode"):
        for _ in range(4):
            with ours.enable_grad():
                freeze(ours.ones(1))
                assert not ours.is_grad_enabled()


@pytest.mark.parametrize(
    "line", ["i.sqrt_()", "i.fmod_(0.7)", "i.add(i, alpha=0.5)", "i.addcmul(i, i, value=0.5)"]
)
def test_integers_refuse_to_drop_a_fraction(line, backend):
    with pytest.raises(TypeError, match="int64"):
        eval(line, {"i": ours.tensor([2, 3])})


def test_index_fill_checks_its_indices_once_it_has_a_plan(backend):
    x = ours.zeros(3)
    for i in range(50):
        assert x.index_fill(0, ours.tensor([i % 3]), i)[i % 3] == i
    with pytest.raises(IndexError):
        x.index_fill(0, ours.tensor([3]), 1)


def test_a_normals_scale_gets_a_gradient_only_in_its_lower_triangle(torch, backend):
    rng, grads = np.random.default_rng(0), []
    lower, points = np.tril(rng.random((2, 71, 71))) + 9 * np.eye(71), rng.random((5, 1, 71))
    for library in ours, torch:
        scale, x = library.tensor(lower, requires_grad=True), library.tensor(points)
        normal = library.distributions.MultivariateNormal(x[0, 0], scale_tril=scale)
        normal.log_prob(x).sum().backward()
        grads.append(scale.grad.numpy())
    np.testing.assert_allclose(*grads, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("name", ["cholesky", "qr", "det"])
def test_a_large_matrixs_gradient_is_pytorchs(name, torch, backend):
    root, grads = np.random.default_rng(0).normal(size=(67, 67)), []
    for library in ours, torch:
        a = library.tensor(root @ root.T / 67 + np.eye(67), requires_grad=True)
        result = getattr(library.linalg, name)(a)
        (result.R if name == "qr" else result).sum().backward()
        grads.append(a.grad.numpy())
    np.testing.assert_allclose(*grads, rtol=0, atol=1e-12 * abs(grads[1]).max())


def test_a_grid_of_bytes_is_not_scaled_as_floats(tmp_path):
    images = ours.full((2, 3, 4, 4), 200, dtype=ours.uint8)
    with pytest.raises(TypeError, match="takes floats"):
        make_grid(images, normalize=True)
    with pytest.raises(TypeError, match="takes floats"):
        save_image(images, tmp_path / "grid.png")
