"""torch.linalg, beside PyTorch's: values, and first and second derivatives."""

import numpy as np
import pytest

import needle.torch
from tests.helpers import as_numpy, close

pytestmark = pytest.mark.usefixtures("backend")

# `a` is (3, 3, 3) and not symmetric, but each of its triangles makes a positive definite matrix.
EXPRESSIONS = """
L.solve(a, a[0] ** 2); L.solve(a, a[0, 0]); L.solve(a[0], a * a); L.solve(A=a[:2], B=a[0] ** 2)
L.solve(a, a[:, :2] ** 2, left=False); L.inv(a); L.det(a); L.slogdet(-a).logabsdet
L.slogdet(-a).sign * a; L.cholesky(a); L.cholesky(a, upper=True); L.eigh(a).eigenvalues
L.eigh(a).eigenvectors ** 2; L.eigh(a, "U")[1] ** 2; L.eigvalsh(a); L.eigvalsh(a, UPLO="U")
L.qr(a).Q; L.qr(a[:, :2]).R; L.qr(a[..., :2]).Q; L.qr(a[:, :2], "complete").Q
L.qr(a, mode="r").R.detach(); L.qr(a, mode="r").Q.detach(); L.svd(a).U ** 2; L.svd(a[:, :2]).S
L.svd(a[:, :2], full_matrices=False).Vh ** 2; L.svd(a[..., :2], False).U ** 2; L.svdvals(a)
L.norm(a); L.norm(a, dim=1); L.norm(a[0], 2); L.norm(a, 1, (2, 0), True); L.norm(a[0, 0], 3)
L.vector_norm(a); L.vector_norm(a, 1, (0, 2)); L.vector_norm(a, dim=0, keepdim=True)
L.vector_norm(a, dim=()); L.vector_norm(a[0, 0, 0], dim=0); L.matrix_norm(a); L.matrix_norm(a, -2)
L.matrix_norm(a, "nuc", keepdim=True); L.matrix_norm(a.float(), 1, dtype=a.dtype).detach()
"""


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().replace("; ", "\n").splitlines())
def test_an_expression_means_the_same(expression, torch):
    values, results = np.random.rand(3, 3, 3) + np.diag([2, 4, 6]), []
    for library in needle.torch, torch:
        a = library.tensor(values, requires_grad=True)
        found = [eval(expression, {"L": library.linalg, "a": a})]
        assert type(found[0]) is library.Tensor
        while found[-1].requires_grad and len(found) < 3:
            y = found[-1].flatten()
            loss = (y + library.arange(len(y))).sin().sum()
            found += library.autograd.grad(loss, a, create_graph=True)
        results.append(list(map(as_numpy, found)))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        close(ours, theirs, 1e-9)


def test_a_failure_is_a_runtime_error():
    assert issubclass(needle.torch.linalg.LinAlgError, RuntimeError)
    with pytest.raises(needle.torch.linalg.LinAlgError, match="positive definite"):
        needle.torch.linalg.cholesky(-needle.torch.eye(2))
    with pytest.raises(AttributeError, match=r"needle lacks torch\.linalg\.eig\b"):
        _ = needle.torch.linalg.eig


def test_a_compiled_gaussian_likelihood_replays(replaying):
    def loss(covariance, x):
        factor = needle.torch.linalg.cholesky(covariance)
        return needle.torch.linalg.solve(factor, x).square().sum() + factor.diag().log().sum()

    compiled = needle.torch.compile(loss)
    for _ in range(4):
        a = needle.torch.rand(3, 3).add(needle.torch.eye(3) * 3).requires_grad_()
        x = needle.torch.rand(3)
        close(*(needle.torch.autograd.grad(f(a, x), a)[0] for f in (compiled, loss)))
    assert compiled.counts["replayed"] > 0
