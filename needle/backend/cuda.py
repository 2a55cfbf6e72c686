"""The CUDA backend: the reference kernels on CuPy's arrays, and what CuPy needs done differently.

Nothing imports this until a GPU is used.
"""

import gc
from functools import cache, partial
from typing import Any

import cupy
import numpy as np
from cupyx.scipy.special import erf, gammaln

from needle.backend import host, reference
from needle.backend.protocol import Array, HostArray, Kernel, Shape
from needle.backend.shapes import broadcast_strides, repeats


@cache
def _keep_subnormals() -> None:
    """CuPy compiles every kernel with -ftz=true, and has no setting for it.

    That would flush the squares that Adam and the norms divide by. So take the option out where
    CuPy calls the compiler, and mark the options where it makes the key of its cache on disk.
    """

    def compile_without(original: Kernel, source: str, options: Any, *args: Any, **kw: Any) -> Any:
        kept = [option for option in options if option != "-ftz=true"]
        return original(source, (*kept, "-DNEEDLE_KEEPS_SUBNORMALS"), *args, **kw)

    compiler = cupy.cuda.compiler
    for name in "_compile_using_nvrtc_no_warning", "_compile_with_cache_cuda":
        setattr(compiler, name, partial(compile_without, getattr(compiler, name)))
    cupy.clear_memo()  # The program may have used CuPy already.
    for x in gc.get_objects():
        if type(x) is cupy.ufunc:
            x._kernel_memo.clear()  # noqa: SLF001


def _divmod(a: Array, b: Array) -> tuple[Array, Array]:
    """CuPy takes floor(a / b) for the quotient of floats, which makes 1 // 0.1 ten and not nine."""
    if a.dtype.kind != "f":
        return a // b, a % b
    rest = np.fmod(a, b)  # exact, but with the sign of `a`
    whole, borrows = (a - rest) / b, (rest != 0) & ((rest < 0) != (b < 0))
    quotient = np.where(b == 0, a / b, np.copysign(np.rint(whole - borrows), a / b))
    return quotient, np.copysign(np.where(borrows, rest + b, rest), b)


def _power(a: Array, b: Array) -> Array:
    """CUDA's pow may be off in the last bits, even for 3.0 ** 1."""
    if a.dtype.kind != "f":
        return reference.MAPS["power"](a, b)
    if isinstance(b, np.generic) and b == 2:
        return a * a
    if a.dtype == np.float32:
        return a.astype(np.float64) ** b
    whole = np.rint(a ** abs(b))
    is_whole = (a == np.rint(a)) & (b == np.rint(b)) & (abs(whole) < 2**49)  # off by under a half
    return np.where(is_whole, np.where(b < 0, 1 / whole, whole), a**b)


MAPS = reference.MAPS | {
    "erf": erf,  # the reference's calls Python on each element
    "lgamma": lambda x: gammaln(np.where(np.isinf(x), abs(x), x)),  # or -inf would give -inf
    "normal_cdf": lambda x: (erf(x.astype(np.float64) * 0.5**0.5) + 1) / 2,
    "power": _power,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
}


def reduce(op: str, out: Array, a: Array) -> None:
    if op == "argmax" and a.dtype.kind == "f":  # CuPy picks any of several NaNs, and not the first
        axes = tuple(i for i, n in enumerate(out.shape) if n == 1)
        a = np.isnan(a) | (a == a.max(axes, keepdims=True))
    reference.reduce(op, out, a)


def matmul(out: Array, a: Array, b: Array, bfloat16: bool = False) -> None:
    """In one call, and at full precision. The reference makes several, to let Ctrl-C in."""
    np.matmul(a.reshape(*out.shape[:-1], b.shape[-2]), b, out=out)


def scatter(op: str, out: Array, values: Array, *indices: Array) -> None:
    """Sort the rows by their targets, and write each target once.

    In CuPy, rows with the same target race: any of them may win an assignment, and `add.at` sums
    them in any order, and takes no bools or narrow integers.
    """
    indices = reference.as_key(out, indices)  # which checks them; CuPy would wrap them around
    if values.size == 0:
        return
    if (shape := indices[0].shape)[1:]:
        indices, values = (
            tuple(np.broadcast_to(x, shape).reshape(-1) for x in indices),
            values.reshape(-1),
        )
    targets = np.ravel_multi_index(indices, out.shape[: len(indices)], mode="wrap")
    order = targets.argsort(kind="stable")
    targets, rows = targets[order], values[order]
    if op == "add":
        _running_sums(rows, targets)
    last = np.searchsorted(targets, targets, "right") - 1
    # Rows with the same target now write the same values, so it does not matter which one wins.
    indices = tuple(index[order] for index in indices)
    out[indices] = out[indices] + rows[last] if op == "add" else rows[last]


def _running_sums(rows: Array, targets: Array) -> None:
    """Add to each row those before it that have its target: a segmented scan, in log n steps."""
    targets, step = targets.reshape(-1, *[1] * (rows.ndim - 1)), 1
    while (same := targets[step:] == targets[:-step]).any():
        rows[step:] = np.where(same, rows[step:] + rows[:-step], rows[step:])
        step *= 2


class _Window(cupy.ndarray):  # type: ignore[misc]
    """An array over the memory of `source`. CuPy has no read-only arrays, and its `as_strided`
    forgets what it was made from. It does link a slice of a window to the window, as its `base`.
    """

    source: Array
    is_writable: bool


class Backend:
    """The kernels and the storage of one GPU."""

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self._check_usable(index)
        _keep_subnormals()
        self._gpu = cupy.cuda.Device(index)
        self.empty = partial(self._run, cupy.empty)
        self.map = partial(self._run, partial(reference.map, maps=MAPS))
        self.reduce = partial(self._run, reduce)
        self.matmul = partial(self._run, matmul)
        self.gather = partial(self._run, reference.gather)
        self.scatter = partial(self._run, scatter)
        self.softmax_loss = partial(self._run, reference.softmax_loss)
        self.random = partial(self._run, reference.random)

    def _check_usable(self, index: int) -> None:
        if np.lib.NumpyVersion(cupy.__version__) < "14.2.0":  # the first with reshape(copy=False)
            raise ImportError(
                f"cannot use {self.name}: upgrade CuPy from {cupy.__version__} to 14.2 or later"
            )
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise RuntimeError(
                f"cannot use {self.name}: CuPy finds no NVIDIA GPU, or no driver that is new "
                f"enough ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES, or use 'cpu'"
            ) from error
        if index >= count:
            found = ", ".join(f"cuda:{i}" for i in range(count)) or "none"
            raise RuntimeError(f"cannot use {self.name}: there is no such GPU; CuPy finds {found}")

    def _run(self, function: Kernel, *args: Any) -> Any:
        """CuPy computes and allocates on the thread's current GPU, wherever the operands lie."""
        try:
            with self._gpu:
                return function(*args)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(
                f"{self.name} is out of memory; use a smaller batch or model. {error}"
            ) from None

    def upload(self, out: Array, values: HostArray) -> None:
        self._run(_upload, out, values)

    def download(self, a: Array) -> HostArray:
        return host.download(self._run(cupy.asnumpy, a))

    def broadcast(self, a: Array, shape: Shape) -> Array:
        window = self.view(a, shape, broadcast_strides(a.shape, a.strides, shape))
        window.is_writable = False
        return window

    def view(self, a: Array, shape: Shape, strides: Shape, offset: int = 0) -> _Window:
        start = a.data + offset if a.size else a.data  # type: ignore[operator]  # it may be null
        window = _Window(shape, a.dtype, start, strides)
        window.source, window.is_writable = a, self.is_writable(a) and not repeats(shape, strides)
        return window

    def parent(self, a: Array) -> Array | None:
        return a.source if a.base is None and isinstance(a, _Window) else a.base

    def address(self, a: Any) -> int:
        return a.data.ptr

    def may_overlap(self, a: Array, b: Array) -> bool:
        return cupy.may_share_memory(a, b)

    def is_writable(self, a: Array) -> bool:
        return getattr(a if a.base is None else a.base, "is_writable", True)


def _upload(out: Any, values: HostArray) -> None:
    out.set(values)
    cupy.cuda.get_current_stream().synchronize()  # or pinned memory would be read later
