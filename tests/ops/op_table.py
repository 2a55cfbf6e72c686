"""One row for each op. It drives the checks of values, derivatives, layouts and backends."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.signal
import scipy.special

import needle as ndl
from needle.nn import functional as F

ANY = [((),), ((1,),), ((5,),), ((3, 17),), ((2, 0, 3),), ((2, 3, 2, 2),)]
PAIRS = [
    ((), ()),
    ((3, 17), (3, 17)),
    ((2, 5), (5,)),
    ((3, 1), (1, 4)),
    ((3, 1), ()),
    ((0, 3), (1,)),
]
CUBE = [((2, 3, 4),), ((3, 1, 5),), ((2, 19, 2),)]
EMPTY_CUBE = [*CUBE, ((0, 3, 2),)]
POSITIVE = (0.5, 2.0)


class Case(NamedTuple):
    op: str
    function: Callable
    reference: Callable
    shapes: list = ANY
    domain: tuple = (-2.0, 2.0)


def plain(name, reference=None, shapes=ANY, domain=(-2.0, 2.0)):
    return Case(name, getattr(ndl, name), reference or getattr(np, name), shapes, domain)


def reduction(name, reference, shapes=CUBE):
    function = getattr(ndl, name)
    return [
        Case(
            name,
            lambda a, axes=axes, keep=keep: function(a, axes=axes, keepdims=keep),
            lambda a, axes=axes, keep=keep: reference(a, axis=axes, keepdims=keep),
            shapes,
        )
        for axes, keep in [(None, False), (-1, False), ((0, 2), True)]
    ]


def index(key, shapes=CUBE):
    return Case("index", lambda a: a[key], lambda a: a[key], shapes)


def einsum(equation, *shapes):
    return Case("einsum", partial(ndl.einsum, equation), partial(np.einsum, equation), [shapes])


def conv2d(x, w, b):
    x = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    planes = [
        [scipy.signal.correlate(image, kernel, "valid", "direct")[0] for kernel in w] for image in x
    ]
    return np.array(planes)[:, :, ::2] + b[:, None, None]


def windows(x, size, stride):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[
        :, :, ::stride, ::stride
    ]


def cross_entropy(z):
    return -scipy.special.log_softmax(z, 1)[np.arange(len(z)), np.arange(len(z)) % z.shape[1]]


def scatter(a, src):
    out = a.copy()
    np.put_along_axis(out[:2], INDEX, src[:2, :3], 1)
    return out


def scatter_add(a, src):
    out = a.copy()
    np.add.at(out, ([[0], [1]], INDEX), src[:2, :3])
    return out


def index_add(a, source):
    out = a.copy()
    np.add.at(out, (slice(None), INDEX[0]), -2 * source)
    return out


def linalg(name, use, *shapes):
    """`use` takes needle's or numpy's function, and matrices with distinct, large diagonals."""

    def run(function, a, *others):
        diagonal = np.eye(*a.shape[-2:]) * np.arange(a.shape[-1], 0, -1)
        return use(function, a + diagonal.astype(a.dtype), *others)

    ours, reference = (partial(run, getattr(library.linalg, name)) for library in (ndl, np))
    return Case(f"linalg.{name}", ours, reference, list(shapes), (-0.3, 0.3))


def from_qr(qr, a):
    q, r = qr(a)
    return q**3 @ r


def from_svd(svd, a):
    """It does not change with the signs of the vectors."""
    u, s, vh = svd(a, full_matrices=False)
    return u**3 * s[..., None, :] @ vh


SQUARES = ((1, 1),), ((3, 3),), ((2, 2, 2),)
RECTANGLES = ((3, 3),), ((4, 2),), ((2, 2, 3),)
SYSTEMS = (
    ((3, 3), (3,)), ((2, 2, 2), (2,)), ((2, 1, 2, 2), (3, 2, 1)), ((3, 3), (3, 2)),
    ((3, 3), (2, 2, 3, 2)),
)  # fmt: skip
INDEX = np.array([[3, 0, 3], [1, 2, 0]])
SCATTERED = [((2, 4), (2, 3)), ((3, 5), (4, 4))]
IMAGES = [((2, 2, 4, 4),), ((1, 1, 5, 7),)]
MATRICES = [
    ((3, 4), (4, 5)), ((1, 17), (17, 2)), ((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 2)), ((2, 1, 2, 3), (2, 3, 2)), ((3, 2), (2, 2, 3)),
    ((2, 0), (0, 2)), ((0, 3), (3, 2)),
]  # fmt: skip

CASES = [
    *(plain(name, shapes=PAIRS) for name in ("add", "subtract", "multiply", "maximum", "minimum")),
    *(plain(name, shapes=PAIRS, domain=POSITIVE) for name in ("divide", "power")),
    *(plain(name) for name in ("exp", "abs", "sin", "cos", "tanh")),
    *(plain(name, domain=POSITIVE) for name in ("log", "sqrt")),
    *(plain(name) for name in ("sinh", "cosh", "atan", "asinh")),
    *(plain(name, domain=(-0.8, 0.8)) for name in ("tan", "asin", "acos", "atanh")),
    *(plain(name, domain=POSITIVE) for name in ("log2", "log10")),
    plain("acosh", domain=(1.2, 4.0)),
    *(plain("lgamma", scipy.special.gammaln, domain=x) for x in [(0.3, 5.0), (-1.8, -1.2)]),
    *(plain(name, shapes=PAIRS) for name in ("atan2", "logaddexp")),
    plain("negate", np.negative),
    plain("relu", lambda a: np.maximum(a, 0)),
    plain("sigmoid", scipy.special.expit),
    plain("softplus", lambda a: np.logaddexp(a, 0)),
    plain("erf", scipy.special.erf),
    plain("matmul", shapes=MATRICES),
    Case("add_scalar", lambda a: ndl.add_scalar(a, 3), lambda a: a + 3),
    Case("mul_scalar", lambda a: ndl.mul_scalar(a, np.array([2.5])), lambda a: a * 2.5),
    Case("divide_scalar", lambda a: ndl.divide_scalar(a, scalar=-4), lambda a: a / -4),
    *(
        Case("power_scalar", lambda a, n=n: ndl.power_scalar(a, n), lambda a, n=n: a**n)
        for n in range(4)
    ),
    Case("power_scalar", lambda a: a**-1.5, lambda a: a**-1.5, domain=POSITIVE),
    Case("power", lambda a: 3 - 2**a / (1 / a), lambda a: 3 - 2**a * a, domain=POSITIVE),
    Case("clip", lambda a: ndl.clip(a, -1, 0.5), lambda a: np.clip(a, -1, 0.5)),
    Case(
        "where",
        lambda a, b: ndl.where(a > b, a * a, b),
        lambda a, b: np.where(a > b, a * a, b),
        PAIRS,
    ),
    *reduction("summation", np.sum, EMPTY_CUBE),
    *reduction("mean", np.mean),
    *reduction("max", np.max),
    *reduction("min", np.min),
    *reduction("var", lambda a, **options: np.var(a, ddof=1, **options)),
    *reduction("std", lambda a, **options: np.std(a, ddof=1, **options)),
    *reduction("logsumexp", scipy.special.logsumexp),
    Case("max", lambda a: a.max(dim=1).values, lambda a: a.max(1), CUBE),
    Case("min", lambda a: a.min(dim=0, keepdim=True)[0], lambda a: a.min(0, keepdims=True), CUBE),
    Case("argmax", lambda a: a * a.argmax(1, True), lambda a: a * a.argmax(1, keepdims=True), CUBE),
    Case("argmax", lambda a: a * a.argmax(), lambda a: a * a.argmax(), CUBE),
    Case("max", lambda a, b: ndl.max(a, b), np.maximum, PAIRS),
    Case("argmin", lambda a: a * a.argmin(1, True), lambda a: a * a.argmin(1, keepdims=True), CUBE),
    *(
        Case(name, lambda a, f=f: a * f(a > 0, 0), lambda a, g=g: a * g(a > 0, 0), CUBE)
        for name, f, g in [("any", ndl.any, np.any), ("all", ndl.all, np.all)]
    ),
    Case("argsort", lambda a: a * a.argsort(1), lambda a: a * a.argsort(1), EMPTY_CUBE),
    Case("sort", lambda a: a.sort(1, True).values, lambda a: -np.sort(-a, 1), EMPTY_CUBE),
    Case("topk", lambda a: a.topk(2).values, lambda a: -np.sort(-a)[..., :2], EMPTY_CUBE),
    *(
        Case(
            "norm",
            lambda a, p=p: a.norm(p, -1),
            lambda a, p=p: np.linalg.norm(a, p, -1),
            EMPTY_CUBE,
        )
        for p in (1, 2, 3, np.inf)
    ),
    plain("log1p", domain=(-0.5, 2.0)),
    plain("expm1"),
    *(plain(name, domain=(-2.1, 1.8)) for name in ("sign", "floor", "round")),
    *(plain(name, shapes=PAIRS[:5:2], domain=(0.3, 2.0)) for name in ("floor_divide", "remainder")),
    Case("remainder", lambda a: a % -0.77, lambda a: a % -0.77, ANY[:3]),
    Case("isnan", lambda a: a + a.log().isnan(), lambda a: a + (a < 0)),
    Case("isfinite", lambda a: a + a.log().isfinite(), lambda a: a + (a > 0)),
    Case("cumsum", lambda a: a.cumsum(1), lambda a: a.cumsum(1), EMPTY_CUBE),
    *(case._replace(domain=(0.8, 1.2)) for case in reduction("prod", np.prod, EMPTY_CUBE)),
    einsum("bij,bkj->ikb", (2, 3, 4), (2, 5, 4)),
    einsum("...ii,i,...j", (2, 3, 3), (3,), (4, 1, 2)),
    linalg("solve", lambda f, a, b: f(a, b), *SYSTEMS),
    *(linalg(name, lambda f, a: f(a), *SQUARES) for name in ("inv", "det", "cholesky")),
    linalg("cholesky", lambda f, a: f(a, upper=True), *SQUARES),
    linalg("slogdet", lambda f, a: f(-a).sign * f(a).logabsdet, *SQUARES),
    linalg("eigh", lambda f, a: f(a).eigenvalues, *SQUARES),
    linalg("eigh", lambda f, a: f(a, "U").eigenvectors ** 2, *SQUARES),
    linalg("qr", from_qr, *RECTANGLES),
    linalg("qr", lambda f, a: f(a, "complete").R, *RECTANGLES),
    linalg("svd", from_svd, *RECTANGLES),
    linalg("svd", lambda f, a: f(a).S, *RECTANGLES),
    *(
        linalg("norm", lambda f, a, p=p: f(a, p, (-1, -2), True), *RECTANGLES[1:])
        for p in ("fro", "nuc", -2, 1, -np.inf)
    ),
    plain("rsqrt", lambda a: a**-0.5, domain=POSITIVE),
    Case(
        "gather",
        lambda a: a.gather(1, INDEX),
        lambda a: np.take_along_axis(a[:2], INDEX, 1),
        [((2, 4),), ((3, 5),)],
    ),
    Case("scatter", lambda a, b: a.scatter(1, INDEX, b), scatter, SCATTERED),
    Case("scatter_add", lambda a, b: a.scatter_add(-1, INDEX, b), scatter_add, SCATTERED),
    Case(
        "index_add",
        lambda a, b: a.index_add(1, INDEX[0], b, alpha=-2),
        index_add,
        [((2, 4), (2, 3)), ((1, 5, 2), (1, 3, 2))],
    ),
    plain("outer", shapes=[((0,), (2,)), ((3,), (5,))]),
    plain("cov", shapes=[((5,),), ((1, 4),), ((3, 7),)]),
    Case("masked_fill", lambda a: a.masked_fill(a > 0.3, 2), lambda a: np.where(a > 0.3, 2, a)),
    Case("tril", lambda a: a.tril(-1), lambda a: np.tril(a, -1), EMPTY_CUBE),
    plain("triu", shapes=EMPTY_CUBE),
    Case("diag", lambda a: a.diag(1), lambda a: np.diag(a, 1), [((3,),), ((3, 5),), ((4, 2),)]),
    Case("chunk", lambda a: a.chunk(2, -1)[1], lambda a: np.array_split(a, 2, -1)[1], EMPTY_CUBE),
    Case("unbind", lambda a: ndl.stack(a.unbind(1)), lambda a: a.swapaxes(0, 1), EMPTY_CUBE),
    Case("repeat", lambda a: a.repeat(2, 1, 3, 1), lambda a: np.tile(a, (2, 1, 3, 1))),
    Case("roll", lambda a: a.roll(2), lambda a: np.roll(a, 2)),
    Case("roll", lambda a: a.roll((1, -7), (0, 2)), lambda a: np.roll(a, (1, -7), (0, 2)), CUBE),
    plain("softmax", lambda a: scipy.special.softmax(a, -1), CUBE),
    Case(
        "logsoftmax",
        lambda a: ndl.logsoftmax(a, dim=1),
        lambda a: scipy.special.log_softmax(a, 1),
        CUBE,
    ),
    Case("reshape", lambda a: ndl.reshape(a, (-1,)), np.ravel),
    plain("flatten", np.ravel),
    Case(
        "broadcast_to",
        lambda a: ndl.broadcast_to(a, (2, 3, 4)),
        lambda a: np.broadcast_to(a, (2, 3, 4)),
        [((),), ((3, 1),), ((2, 1, 4),)],
    ),
    plain("transpose", lambda a: a.swapaxes(-1, -2), EMPTY_CUBE),
    Case("transpose", lambda a: a.transpose(0, 2), lambda a: a.swapaxes(0, 2), CUBE),
    Case("permute", lambda a: a.permute(2, 0, 1), lambda a: a.transpose(2, 0, 1), EMPTY_CUBE),
    plain("squeeze"),
    Case("unsqueeze", lambda a: ndl.unsqueeze(a, -1), lambda a: a[..., None]),
    Case(
        "cat",
        lambda *xs: ndl.cat(xs, 1),
        lambda *xs: np.concatenate(xs, 1),
        [((2, 3), (2, 0), (2, 2))],
    ),
    Case(
        "stack",
        lambda *xs: ndl.stack(xs, dim=-1),
        lambda *xs: np.stack(xs, -1),
        [((2, 3), (2, 3)), ((), ())],
    ),
    Case(
        "split",
        lambda a: ndl.cat(ndl.split(a, 3, -1)[::-1], -1),
        lambda a: np.concatenate([a[..., 3:], a[..., :3]], -1),
        CUBE,
    ),
    Case("flip", lambda a: ndl.flip(a, (0, 2)), lambda a: np.flip(a, (0, 2)), EMPTY_CUBE),
    Case(
        "pad",
        lambda a: ndl.pad(a, [(1, 0), (0, 0), (2, 1)]),
        lambda a: np.pad(a, [(1, 0), (0, 0), (2, 1)]),
        EMPTY_CUBE,
    ),
    index((1, ..., None, slice(None, None, -2))),
    index(([1, 0, 1, -1],)),
    index((slice(None), [0, 0], [1, 1])),
    index(([[0], [1]], slice(None), [1, 0, 1])),
    index(np.array([[True, False, True], [False, False, True]]), CUBE[:1]),
    Case(
        "conv2d",
        lambda x, w, b: ndl.conv2d(x, w, b, (2, 1), (1, 0)),
        conv2d,
        [((2, 2, 4, 3), (3, 2, 3, 2), (3,))],
    ),
    Case(
        "max_pool2d", lambda a: ndl.max_pool2d(a, 2), lambda a: windows(a, 2, 2).max((4, 5)), IMAGES
    ),
    Case(
        "max_pool2d",
        lambda a: ndl.max_pool2d(a, 3, 1),
        lambda a: windows(a, 3, 1).max((4, 5)),
        IMAGES,
    ),
    Case(
        "avg_pool2d",
        lambda a: ndl.avg_pool2d(a, 3, 2),
        lambda a: windows(a, 3, 2).mean((4, 5)),
        IMAGES,
    ),
    Case(
        "cross_entropy",
        lambda z: F.cross_entropy(z, np.arange(len(z)) % z.shape[1], reduction="none"),
        cross_entropy,
        [((4, 3),), ((1, 1),), ((2, 19),), ((18, 2),)],
    ),
    Case(
        "binary_cross_entropy",
        lambda p, y: F.binary_cross_entropy(p, y, reduction="none"),
        lambda p, y: -y * np.log(p) - (1 - y) * np.log1p(-p),
        PAIRS[:2],
        domain=(0.1, 0.9),
    ),
    Case(
        "binary_cross_entropy_with_logits",
        lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="none"),
        lambda z, y: np.logaddexp(z, 0) - y * z,
        PAIRS[:2],
    ),
]
