"""Expressions that use each entry of the adapter's tables. Their variables are those of SHAPES."""

SHAPES = {
    "s": (), "v": (3,), "w": (3,), "u": (4,), "a": (2, 3), "b": (2, 3), "m": (3, 3),
    "c": (2, 1, 3), "e": (0, 3),
}  # fmt: skip

UNARY = """
exp exp2 expm1 log log1p log2 log10 sqrt cbrt square reciprocal sin cos tan arctan sinh cosh tanh
arcsinh arccosh negative positive conjugate absolute fabs deg2rad radians rad2deg degrees sign floor
ceil trunc rint isnan isfinite isinf signbit logical_not sinc nan_to_num real imag angle
real_if_close
""".split()  # noqa: SIM905
BINARY = """
add subtract multiply divide power float_power floor_divide remainder fmod maximum minimum fmax fmin
hypot arctan2 logaddexp logaddexp2 copysign heaviside less less_equal greater greater_equal equal
not_equal logical_and logical_or logical_xor
""".split()  # noqa: SIM905
REDUCTIONS = """
sum mean prod var std max amax min amin argmax argmin any all ptp nansum nanmean average median
count_nonzero
""".split()  # noqa: SIM905
REDUCING_UFUNCS = "add", "multiply", "maximum", "minimum", "logaddexp", "logical_and", "logical_or"

OTHERS = """
np.arcsin(v / 9), np.arccos(v / 9), np.arctanh(v / 9)
np.sinc(v / 99), np.cbrt(-v), np.trunc(-v), np.ceil(-v), np.fmod(-v, w), np.copysign(v, -0.0)
np.fmax(np.where([1, 0, 0], np.nan, v), w), np.fmin(w, np.where([1, 0, 0], np.nan, v))
np.nan_to_num(np.where([1, 0, 0], np.nan, v), nan=2), np.nanmean(np.where([1, 0, 0], np.nan, v))
(v > 2) & (w > 2), (v > 2) | (w > 2), (v > 2) ^ (w > 2), ~(v > 2), v.astype(int) << 2
2 - v, 2 / v, 2**v, v**2, s * v, v - s, s + 1, np.float64(2) * v, v * np.float32(2), [s, 1, 2] * v
np.where(a > 2, a, v), np.where(v > 2, 0.1, 0.2), np.where(v > 2, v, 0), np.where(s > 2, s, 1.5)
np.select([v > 3, v > 2], [v, w], 0.5)
np.clip(a, 2, 3), np.clip(a, None, v), np.clip(s, min=2), np.clip(v, None, None), a.clip(max=2.5)
np.round(v, 1), np.around(s), v.round()
np.divide(v, w, out=np.ones_like(v * 1.0), where=w > 2), np.sum(a, 0, out=np.ones_like(v))
np.subtract.outer(v, u), np.add.outer([1, 2], s)
np.shape(a), np.ndim(s), np.size(a, 1), np.result_type(a, 1.0).itemsize, np.iscomplexobj(a)
np.zeros_like(a), np.ones_like(a, int, shape=4), np.empty_like(e), np.full_like(a, s)
np.full(2, s, like=v), np.array([[s, 1], [v[0], 2]], like=v), np.asarray(v, like=v), np.copy(s)
np.zeros(2, like=v) + s, np.eye(3, like=v) * v, np.arange(3, like=v) * v, np.empty(0, like=v)
np.astype(a, float), a.astype(int), s.astype(float), a.copy(), s.copy(), a.conj(), a.real, a.imag
np.transpose(c), np.transpose(c, (1, -1, 0)), c.transpose(1, 0, 2), c.transpose(), a.T, c.mT
np.swapaxes(c, 0, -1), np.moveaxis(c, [0, 1], [2, 0]), np.rollaxis(c, 2), np.matrix_transpose(c)
np.squeeze(c), c.squeeze(1), np.expand_dims(a, (0, -1)), a.swapaxes(0, 1)
np.atleast_1d(s), np.atleast_2d(v, s), np.atleast_3d(a)
np.reshape(a, (3, -1)), a.reshape(3, 2, order="F"), a.T.reshape(6), e.reshape(3, 0)
np.ravel(a), np.ravel(a.T), a.T.ravel("F"), u[::2].ravel(), a.flatten(), a.flatten("F")
np.flip(a), np.flip(c, -1), np.flipud(a), np.fliplr(a), np.rot90(a), np.rot90(c, -1, (2, 0))
np.split(u, 2), np.split(a, [1, 5], -1), np.array_split(u, 3), np.unstack(a, axis=1)
np.vsplit(a, 2), np.hsplit(a, [2]), np.hsplit(u, 2), np.dsplit(c, 3)
np.broadcast_to(v, (2, 3)), np.broadcast_arrays(a, v, 1)
np.meshgrid(v, [1, 2]), np.meshgrid(v, u, indexing="ij", sparse=True)
np.concatenate([a, e, b]), np.concatenate((a, [[1], [2]]), -1), np.concatenate([a, u], None)
np.stack([v, w], 1), np.stack([s, 1]), np.stack(a), np.append(a, s), np.append(a, [v], 0)
np.hstack([s, v, 1]), np.hstack([a, b]), np.vstack([v, a]), np.dstack([a, b])
np.column_stack([v, m]), np.block([[a, b[:, :1]], [v, 0]])
np.tile(v, (2, 2)), np.repeat(a, [2, 1], 0), v.repeat(2), np.resize(v, (2, 2)), np.diagflat(v, 1)
np.delete(a, 1, 1), np.insert(v, [0, 2], [s, 1]), np.insert([1.0, 2], 1, s)
np.pad(v, (1, 2)), np.pad(a, 1, constant_values=s), np.pad(v, 4, "reflect"), np.pad(v, 1, "edge")
np.take(a, [4, -1]), np.take(a, 1, 1), a.take(v.argmax()), np.take(v, w.argsort())
np.take_along_axis(a, b.argsort(1), 1), np.take_along_axis(a, np.array([[-1, 0, 0]]), 0)
a[1], a[0, 1], a[..., None, ::-1], a[:, [2, 2]], a[:, v.argmax()], v[w.argsort()], s[None]
np.roll(a, 2), np.roll(a, (1, -1), (0, 1)), np.roll(a, 1, (0, 1))
np.tril(a), np.triu(m, 1), np.tril(v), np.diag(v, -1), np.diag(a, 1), np.trace(a), m.trace(-1)
np.diagonal(a), c.diagonal(0, 0, 2), np.lib.stride_tricks.sliding_window_view(u, 2)
np.bincount([2, 0, 2], v, minlength=4)
np.sum(e, 0), np.prod(e), np.sum(s), np.sum(a, ()), np.sum(a, dtype=float), np.var(a, 1, ddof=1)
a.sum(), a.mean(0), a.prod(1), a.var(), a.std(0), a.max(1), a.min(), a.argmin(0), a.any(), a.all()
np.average(a, 1, v), np.average(a, weights=b), np.median(c, (0, 2))
np.quantile(a, 0.3), np.quantile(a, [0, 0.6, 1], 1), np.percentile(u, 40)
np.cumsum(a), a.cumsum(1), np.cumsum(e, 0), np.cumprod(a), a.cumprod(0)
np.diff(a), np.diff(u, 2), np.diff(a, axis=0, prepend=s, append=b), np.diff(v > 2)
np.gradient(m), np.gradient(u, s), np.gradient(a, np.cumsum(v), axis=1)
np.trapezoid(a), np.trapezoid(a, v), np.trapezoid(a, dx=s, axis=0), np.trapezoid(a, b, axis=0)
np.sort(a), np.sort(a, None), np.argsort(a, 0), np.partition(u, 2)[2], np.argpartition(u, 1)
np.searchsorted([2, 3], v), np.sort(u).searchsorted(s, "right"), np.digitize(v, [2, 3])
np.isclose(v, w, atol=1), u.argpartition(1)
np.cov(a), np.cov(v), np.cov(v, w, bias=True), np.cov(m, rowvar=False, ddof=0), np.corrcoef(a)
np.matmul(a, v), np.dot(a, m), np.dot(v, w), np.dot(s, a), np.dot(v, 2.0), a.dot(c.mT), e @ m
np.inner(a, c), np.inner(v, w), np.vdot(a, b), np.outer(a, u), np.vecdot(a, v)
np.tensordot(a, b), np.tensordot(c, m, 1), np.tensordot(a, c, ([1, 0], [2, 0]))
np.einsum("ij,kj", a, b), np.einsum("ii", m), np.einsum("ii->i", m), np.einsum("...j->j...", c)
np.einsum(a, [0, 1], v, [1], [0]), np.einsum(c, [..., 30], v, [30], optimize=True)
np.kron(a, v), np.kron([1, 2], v), np.cross(v, w), np.cross(a.T, b.T, axis=0), np.cross(a, v)
np.convolve(u, v), np.convolve(v[:2], u, "same"), np.convolve(u, [1, 2], "valid")
m[np.diag_indices_from(m)], a[np.triu_indices_from(a, 1)], m[np.tril_indices_from(m)]
u[[0, v.argmax()]]
np.lib.stride_tricks.sliding_window_view(c, (2, 1, 2), (-1, 0, -1)), np.convolve(u, v, "valid")
np.correlate(u, v), np.correlate(v[:2], u, "same"), np.correlate(v, u, "full")
np.polyval(v, a), np.polyval([1, 2, 3], s)
np.interp(a, [1.5, 2.5, 3.5], v), np.interp([0, 2.2, 4.7, 99], np.cumsum(v), w, -1, s)
np.linspace(s, 7, 4), np.linspace(v, w, 3, endpoint=False)
np.linalg.solve(m + SHIFT, v), np.linalg.solve(SHIFT, a.T), np.linalg.inv(m + SHIFT)
np.linalg.det(m + SHIFT), np.linalg.slogdet(m + SHIFT).logabsdet, np.linalg.cholesky(m + SHIFT)
np.linalg.eigh(m + SHIFT).eigenvectors ** 2, np.linalg.eigvalsh(m + SHIFT, "U")
np.linalg.qr(a), np.linalg.svd(a, full_matrices=False).Vh ** 2, np.linalg.svdvals(a)
np.linalg.norm(a), np.linalg.norm(a, 1, axis=0, keepdims=True), np.linalg.norm(a, "nuc")
np.linalg.pinv(a + SHIFT[:2]), np.linalg.pinv(np.outer(v, w), 1e-5)
np.linalg.lstsq(a.T + SHIFT[:, :2], v), np.linalg.lstsq(a + SHIFT[:2], b)
np.linalg.matrix_power(m, 3), np.linalg.matrix_power(m + SHIFT, -2), np.linalg.matrix_power(m, 0)
np.linalg.multi_dot([a, m, v])
"""

ROWS = [
    *(f"np.{f}(v), np.{f}(s), np.{f}(e)" for f in UNARY),
    *(f"np.{f}(a, v), np.{f}(2, s), np.{f}(v, 1.25)" for f in BINARY),
    *(f"np.{f}(a), np.{f}(a, -1), np.{f}(a, axis=0, keepdims=True)" for f in REDUCTIONS),
    *(
        f"np.{f}.reduce(a), np.{f}.reduce(a, None), np.{f}.accumulate(a, 1)"
        for f in REDUCING_UFUNCS
    ),
    *OTHERS.strip().splitlines(),
]

# Each changes `y`, which is a copy of `m`, and the result is `y`.
WRITES = [
    "y[0] = v * y[1]; y[:, 1] += y[0] * y[2]; y[2, 2] *= y[0, 0]",
    "y[0, 0], y[1, 1] = y[1, 1], y[0, 0] ** 2",
    "y[0], y[1] = y[1], y[0]",
    "y[[0, 1]] = y[[1, 0]]; y[[2, 2]] += v",
    "y[1:] += y[:-1] ** 2",
    "row = y[0]; kept = row * row; y[0] = v; y[1] = row * kept",
    "row = y[1]; row *= v; row[::-1][0] = s; y = y * row",
    "first = y[0, 0]; y[0] = v; y[1] = first",
    "other = y; y *= y; other /= v; y **= 2",
    "y.T[0] = v; y.reshape(-1)[4:6] *= s; np.flip(y)[0, 0] = s; np.split(y, 3)[1][0] -= v",
    "y.T.reshape(-1)[0] = s; y.flatten()[1] = s; y[[0]][0] = s; y[:, :2].ravel()[0] = s",
    "k = v.argmax(); y[[0, k]] = y[[k, 0]]",
    "y[0] = v; y[:, :2].reshape(-1)[0] = s; y[v.argmax()][1] = s",
    "diagonal, rows = np.diag(y), np.broadcast_to(y[0], (3, 3)); y *= y; y = rows * diagonal",
    "np.einsum('ii->i', y)[:] += v; np.fill_diagonal(y[1:], s)",
    "y[y > 2.5] = s; y[:, 0] = [s, 1, s * s]",
    "np.multiply(y, y.T, out=y); np.sin(y[0], out=y[1]); np.dot(m, v, out=y[2])",
    "np.add.at(y, ([0, 0, 1], [1, 1, 2]), v * v); np.add.at(y[2], v.argsort(), s)",
    "y.sort(0); y[0].fill(s); np.copyto(y[1], v * y[2])",
    "y[0] = v; z = np.diag(y) * y.diagonal(0, 1, 0) * y[[0, 2]] * np.einsum('ii->i', y); y[1:] = z",
    "y @= m; y %= 100.0",
    "y = np.empty_like(m); y[0] = v\nfor i in range(2): y[i + 1] = y[i] + s * np.sin(y[i])",
    "y = np.zeros((3, 3), like=v); z = y * m; y[0] = 2; y += z + m * y",
    "for row in y: row /= row.sum()",
    "total = kept = y.sum(); total += s; y = y * kept + total",
]
