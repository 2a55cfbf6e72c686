"""One expression, run by needle and by PyTorch: the values, dtypes and gradients must agree."""

import numpy as np
import pytest

import needle as ndl
from tests.helpers import as_numpy, close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("backend")

INF, NAN = np.inf, np.nan
CUBE = np.random.default_rng(0).normal(size=(3, 4, 5))
INPUTS = {
    "float64": CUBE,
    "float32": CUBE.astype("float32"),
    "ties and zeros": np.round(CUBE * [[[1]], [[0]], [[2]]] * 2) / 2,
    "not finite": np.where(CUBE > 1, INF, np.where(CUBE < -1.5, -INF, CUBE)),
    "nan": np.where(CUBE > 0.8, NAN, CUBE),
    "empty": CUBE[:0],
    "int64": (CUBE * 3).astype("int64"),
    "int8": (CUBE * 40).astype("int8"),
    "uint8": abs(CUBE * 3).astype("uint8"),
    "bool": CUBE > 0,
}
WITH_SLOPES = {"float64", "float32", "ties and zeros", "empty"}

# `t` is the library, `x` has the shape (n, 4, 5), and `i` holds indices below 4, as (n, 2, 3).
EXPRESSIONS = """
x.max(1); x.min(-1, True); t.max(x, 2, keepdim=True); t.max(x, x.flip(1)); x.min(x[..., :1])
x.argmin(1); x.argmin(-1, True); x.argmin(); t.any(x != 0, 1); t.all(x != 0, -1, True)
x.gather(1, i); t.gather(x, -1, i); x.transpose(1, 2).gather(dim=2, index=i); x.gather(1, i[:, :0])
x.scatter(1, i, x[:, 2:, 2:]); x.scatter(-1, i[..., :1], 1); x.scatter(1, i, value=2.5)
x.scatter(1, i, x).detach(); x.scatter_add(1, i, x).detach(); x.scatter_add(-1, i * 0, x[:, 2:, 2:])
x.clone().scatter_(1, i, x[:, 2:, 2:]); x.clone().scatter_add_(2, i, x[:, 2:, 2:])
x.clone().masked_fill_(x > 0, 1); x.clone().__imod__(2); x.detach().clone().__ifloordiv__(2)
x.masked_fill(x > 0, 1.5); x.masked_fill(x[:, :1] > 0, 0); x[:, :1].masked_fill(x > 0, x[0, 0, 0])
x.tril(); x.triu(); t.tril(x, -2); t.triu(x, diagonal=1); x.tril(9); x.triu(-9); x.triu(9)
x[0].diag(); x[0].diag(2); x[0].diag(-1); x[0].T.diag(-2); x[0].diag(5); x[0, 0].diag(-2)
x[:0, 0, 0].diag(1); x.sort(stable=True); x.sort(dim=1, descending=True, stable=True)
t.sort(x, 0, True).values.detach(); x.argsort(dim=-2, stable=True); x.topk(0)
x.topk(2).values.detach(); x.topk(4, 1, False).values.detach(); t.topk(x, 1, dim=1)[0].detach()
x.cumsum(0); t.cumsum(x, dim=-1); x.prod(); x.prod(1); t.prod(x, -1, True); x[:, :1].prod(1)
x.prod(0); x.norm(); x.norm(dim=1); t.norm(x, 1, -1, True); x.norm(3, (0, 2)); x.norm("fro", (1, 2))
x.norm(0.5, 1); x.norm(1.5, 1); x.norm(INF, 2); x.norm(-INF, 2); x.norm(0, 1).detach()
x.norm(-1, 1).detach(); x.chunk(2, 2); t.chunk(x, 3, dim=1); x.chunk(7); x.unbind(); t.unbind(x, -1)
x.repeat(1, 1, 1); x.repeat(2, 1, 2, 3); x.repeat((1, 0, 2)); x[:, :1].repeat(1, 3, 1)
x.roll(7); x.roll(-1, 0); t.roll(x, (1, 12), (1, -1)); x.roll(shifts=(1, 1), dims=(2, 2))
x.abs().log1p(); x.expm1(); (x * x + 1).rsqrt(); x.rsqrt().detach(); x.log1p().detach()
x.sign(); x.floor(); x.round(); x.round(decimals=1); (x * 99).round(decimals=-1)
x % 2; x % -0.75; 7 % (x.detach().abs() + 1); t.remainder(x, x.flip(2).abs() + 1); x.detach() % 0.0
(x // 2).detach(); (x // -0.75).detach(); (7 // (x.abs() + 1)).detach(); (x // 0.0).detach()
x.isnan(); t.isfinite(x); t.equal(x, x); x.equal(x[:1]); t.allclose(x, x); x.allclose(x.flip(1))
t.allclose(x, x, equal_nan=True); t.allclose(x * 1.0, x * 1.01, 0.02); x.allclose(x + 1, 0, 1)
x[0, 0, 0].prod(); x[0, 0, 0].norm(); x[0, 0, 0].repeat(2); x[0, 0, 0].roll(1); x[0, 0, 0].argmin()
x[0, 0, 0].floor(); x[0, 0, 0].masked_fill(x[0, 0, 0] > 0, 1); x[0, 0, 0].isfinite()
"""


def parts(result):
    return list(result) if isinstance(result, tuple) else [result]


def agree(ours, theirs, where):
    ours, theirs = as_numpy(ours), as_numpy(theirs)
    assert ours.dtype == theirs.dtype, where
    close(ours * 1, theirs * 1, 1e-5 if ours.dtype == "float32" else 1e-12, where)


def evaluate(library, expression, values, tracked):
    """The results, and the gradient of a weighted sum of them if they have one."""
    x = library.tensor(values, requires_grad=tracked)
    i = library.tensor(np.tile([[3, 0, 1], [2, 1, 0]], (len(values), 1, 1)))
    results = parts(eval(expression, {"t": library, "x": x, "i": i, "INF": INF}))
    terms = [y for y in results if getattr(y, "requires_grad", False)]
    if terms:
        sum(
            (y.flatten() * library.arange(k, k + y.numel())).sum() for k, y in enumerate(terms, 1)
        ).backward()
        results.append(x.grad)
    return results


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().replace("; ", "\n").splitlines())
def test_an_expression_means_the_same(expression):
    compared = set()
    for name, values in INPUTS.items():
        try:
            expected = evaluate(torch, expression, values, name in WITH_SLOPES)
        except (RuntimeError, IndexError):  # needle may take more than PyTorch does
            continue
        actual = evaluate(ndl, expression, values, name in WITH_SLOPES)
        for ours, theirs in zip(actual, expected, strict=True):
            agree(ours, theirs, name)
        compared.add(name)
    assert {"float64", "float32", "nan"} <= compared


@pytest.mark.parametrize("largest", [True, False])
def test_topk_has_pytorchs_indices_where_nothing_ties(largest):
    values = np.random.randn(200, 3)
    values[7] = NAN
    for k in 1, 30, 200:
        expected = torch.tensor(values).topk(k, 0, largest)
        for ours, theirs in zip(ndl.tensor(values).topk(k, 0, largest), expected, strict=True):
            agree(ours, theirs, f"k={k}")


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)]),
        ("kj, ij", [(2, 3), (4, 3)]),
        ("bA", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("iii,jj->i", [(2, 2, 2), (3, 3)]),
        ("ij->", [(2, 3)]),
        ("i,j", [(2,), (3,)]),
        ("i,i", [(3,), (3,)]),
        (",i->i", [(), (3,)]),
        ("", [()]),
        ("ij,ij->ij", [(2, 3), (1, 3)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
        ("ij,jk->ik", [(2, 1), (0, 4)]),
        ("ab,cd->ac", [(2, 3), (4, 5)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,i->...", [(2, 3, 4), (2,)]),
        ("a...b->b...a", [(2, 3)]),
        ("...i,...i->i", [(2, 3, 4), (3, 4)]),
        ("bn,anm,bm->ba", [(2, 5), (3, 5, 4), (2, 4)]),
        ("ab,cd,bc,de,ea", [(2, 3), (4, 5), (3, 4), (5, 2), (2, 2)]),
        ("i,i,i->", [(3,), (1,), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    arrays, results = [np.asarray(np.random.randn(*shape)) for shape in shapes], []
    for library in ndl, torch:
        inputs = [library.tensor(a, requires_grad=True) for a in arrays]
        y = library.einsum(equation, inputs)
        y.sin().sum().backward()
        whole = library.einsum(equation, *((x * 3).long() for x in inputs))
        results.append([y, whole, *(x.grad for x in inputs)])
    for ours, theirs in zip(*results, strict=True):
        agree(ours, theirs, equation)


@pytest.mark.parametrize("values", [[2.0, 0, 3], [0.0, 0, 3], [0.0, 0, 0, 5]])
def test_the_second_derivatives_of_prod_at_zeros(values):
    expected = torch.autograd.functional.hessian(torch.prod, torch.tensor(values))
    agree(ndl.hessian(ndl.prod)(ndl.tensor(values)), expected, "")
