"""Stands in for CuPy 14.2, with two GPUs whose memory the host cannot read.

It has only what needle uses, and differs from numpy wherever CuPy's source does. What CuPy leaves
to a race comes out as numpy would not have it. Before adding a function, read CuPy's.
"""

import math
import os
import sys
import threading
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np

__version__ = "14.2.0"
MEMORY = 2**32  # bytes, for any one array


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class _Current(threading.local):
    gpu = None  # CuPy starts on GPU 0, which would hide a call that has not chosen one


_current = _Current()


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        assert _current.gpu is None
        _current.gpu = self.id

    def __exit__(self, *exception):
        _current.gpu = None


def _count_devices():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return 2


def _compile(source, options):
    return cuda.compiler._compile_using_nvrtc_no_warning(source, (*options, "-ftz=true"))


class ufunc:
    """All kernels are compiled as one, which is then kept. Its code is its options."""

    def __init__(self):
        self._kernel_memo = {}

    def flushes(self):
        if not self._kernel_memo:
            self._kernel_memo[0] = cuda.compiler._compile_with_cache_cuda("", ())
        return "-ftz=true" in self._kernel_memo[0]


_kernels = ufunc()


def clear_memo():
    """It leaves the ufuncs' kernels."""


cuda = SimpleNamespace(
    compiler=SimpleNamespace(
        _compile_with_cache_cuda=_compile,
        _compile_using_nvrtc_no_warning=lambda source, options: options,
    ),
    Device=Device,
    get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(CUDARuntimeError=CUDARuntimeError, getDeviceCount=_count_devices),
)


class MemoryPointer:
    def __init__(self, memory, offset, gpu):
        self.memory, self.offset, self.gpu = memory, offset, gpu
        self.ptr = memory.ctypes.data + offset if memory.size else 0

    def __add__(self, offset):
        assert self.ptr != 0 or offset == 0
        return MemoryPointer(self.memory, self.offset + offset, self.gpu)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, shape, dtype, memptr, strides):
        offset = 0 if 0 in shape else memptr.offset  # numpy checks that any other is in bounds
        values = np.ndarray(shape, dtype, memptr.memory, offset, strides)
        self._hold(values, memptr.memory, memptr.gpu, None)

    def _hold(self, values, memory, gpu, base):
        self._values, self._memory, self._gpu, self.base = values, memory, gpu, base
        self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype
        self.ndim, self.size = values.ndim, values.size
        return self

    def _view(self, values):
        base = self if self.base is None else self.base
        return object.__new__(type(self))._hold(values, self._memory, self._gpu, base)

    @property
    def flags(self):  # with no `writeable`
        return SimpleNamespace(c_contiguous=self._values.flags.c_contiguous)

    @property
    def data(self):
        offset = self._values.ctypes.data - self._memory.ctypes.data
        return MemoryPointer(self._memory, offset, self._gpu)

    def __len__(self):
        return len(self._values)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __bool__(self):
        return bool(self.item())

    def __format__(self, spec):
        return format(self.item(), spec)

    def item(self):
        return _read(self).item()

    def set(self, values):
        assert type(values) is np.ndarray and self.flags.c_contiguous
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        _read(self)[...] = values

    def view(self):
        return self._view(self._values.view())

    def reshape(self, *shape, copy=None):
        try:
            return self._view(self._values.reshape(*shape, copy=False))
        except ValueError:
            if copy is False:
                raise
        values = self._values.reshape(*shape)
        _read(self)  # a copy takes a kernel
        return _new(values)

    def transpose(self, *axes):
        return self._view(self._values.transpose(*axes))

    def swapaxes(self, i, j):
        return self._view(self._values.swapaxes(i, j))

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if key and isinstance(key[0], ndarray):
            return _new(_read(self)[self._wrapped(key)])
        assert all(x is None or x is ... or isinstance(x, int | slice) for x in key)
        return self._view(self._values[key if ... in key else (*key, ...)])  # never a scalar

    def __setitem__(self, key, value):
        key = key if isinstance(key, tuple) else (key,)
        if isinstance(key[0], ndarray):  # of rows with one target, the first wins
            _read(self)[tuple(x[::-1] for x in self._wrapped(key))] = _read(value)[::-1]
        else:  # a fill with -0.0 is a memset
            _read(self[key])[...] = _read(value) if isinstance(value, ndarray) else value + 0

    def _wrapped(self, key):
        """An index that is out of range wraps around."""
        indices = zip(map(_read, key), self.shape, strict=False)
        return tuple(x if x.dtype == bool or n == 0 else x % n for x, n in indices)

    def astype(self, dtype, copy=True):
        return self if dtype == self.dtype and not copy else _new(_read(self).astype(dtype))

    def sum(self, axis=None, dtype=None, keepdims=False):
        return _new(_flushed(_read(self)).sum(axis, dtype, keepdims=keepdims))

    def cumsum(self, axis=None, dtype=None):
        return _new(_flushed(_read(self)).cumsum(axis, dtype))

    def cumprod(self, axis=None, dtype=None):
        return _new(_flushed(_read(self)).cumprod(axis, dtype))

    def max(self, axis=None, keepdims=False):  # with no `initial`
        return _new(_read(self).max(axis, keepdims=keepdims))

    def min(self, axis=None, keepdims=False):
        return _new(_read(self).min(axis, keepdims=keepdims))

    def any(self):
        return _new(_read(self).any())

    def argmax(self, axis):
        """Of several NaNs, the last."""
        values = _read(self)
        last = values.shape[axis] - 1 - np.flip(values, axis).argmax(axis)
        return _new(np.where(np.isnan(values).any(axis), last, values.argmax(axis)))

    def argsort(self, kind):
        return _new(_read(self).argsort(kind=kind))

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        if method != "__call__" or ufunc not in UFUNCS:
            return NotImplemented
        with np.errstate(all="ignore"):
            result = _flushed(UFUNCS[ufunc](*[_flushed(_read(x)) for x in inputs]))
        if out is None:
            return _new(result) if ufunc.nout == 1 else tuple(map(_new, result))
        assert out[0].shape == result.shape
        np.copyto(_read(out[0]), result)
        return out[0]

    def __array_function__(self, function, types, args, kwargs):
        return FUNCTIONS[function](*args, **kwargs) if function in FUNCTIONS else NotImplemented


def _read(x):
    """An operand, as the current GPU sees it."""
    if isinstance(x, ndarray):
        assert x._gpu == _current.gpu, f"the array is on GPU {x._gpu}, and not on the current one"
        return x._values
    if not isinstance(x, int | float | np.generic):
        raise TypeError(f"Unsupported type {type(x)}")
    return x


def _new(values):
    """A result is in C order, and is an array even if it has no axes."""
    assert _current.gpu is not None
    values = np.asarray(values, order="C")
    return object.__new__(ndarray)._hold(values, values, _current.gpu, None)


def _flushed(x):
    if _kernels.flushes() and getattr(x, "dtype", None) == np.float32:
        return x * (abs(x) >= np.finfo(np.float32).tiny)
    return x


def empty(shape, dtype):
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > MEMORY:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")
    return _new(np.empty(shape, dtype))


def asnumpy(a):
    return _read(a).copy()


def may_share_memory(a, b):
    return np.may_share_memory(a._values, b._values)


def _for_floats(ufunc, formula):
    return lambda a, b: formula(a, b) if np.result_type(a, b).kind == "f" else ufunc(a, b)


def _inexact_power(a, b):
    """CUDA's pow is within a few units in the last place. CuPy squares for a Python 2."""
    exact = np.power(a, b)
    is_exact = np.isinf(exact) | (abs(exact) == 1) | (type(b) is int and b == 2)
    return np.where(is_exact, exact, np.nextafter(exact, np.copysign(0, exact)))


_AS_NUMPY = """
    add subtract multiply divide negative absolute maximum minimum fmod copysign floor rint sqrt
    exp expm1 log log1p logaddexp sin cos tanh frexp ldexp isnan isinf matmul less less_equal
    greater greater_equal equal not_equal bitwise_and bitwise_or bitwise_xor right_shift
    log2 log10 tan arcsin arccos arctan arctan2 sinh cosh arcsinh arccosh arctanh
"""
UFUNCS = {getattr(np, name): getattr(np, name) for name in _AS_NUMPY.split()} | {
    np.floor_divide: _for_floats(np.floor_divide, lambda a, b: np.floor(a / b)),
    np.remainder: _for_floats(np.remainder, lambda a, b: a - np.floor(a / b) * b),
    np.power: _for_floats(np.power, _inexact_power),
}


def _copyto(out, values, casting):
    is_one_number = isinstance(values, np.ndarray) and values.size == 1
    np.copyto(_read(out), values if is_one_number else _read(values), casting)


FUNCTIONS = {
    np.arange: lambda stop, dtype=None: _new(np.arange(stop, dtype=dtype)),
    np.copyto: _copyto,
    np.count_nonzero: lambda a: _new(np.count_nonzero(_read(a))),
    np.broadcast_to: lambda a, shape: a._view(np.broadcast_to(a._values, shape)),
    np.moveaxis: lambda a, *axes: a._view(np.moveaxis(a._values, *axes)),
    np.ravel_multi_index: lambda indices, shape, mode: _new(
        np.ravel_multi_index([_read(x).astype(np.int64) for x in indices], shape, mode)
    ),
    np.result_type: lambda *xs: np.result_type(*[getattr(x, "dtype", x) for x in xs]),
    np.searchsorted: lambda a, v, side: _new(np.searchsorted(_read(a), _read(v), side)),
    np.where: lambda *xs: _new(np.where(*map(_read, xs))),
}

for _name in "cupyx", "cupyx.scipy", "cupyx.scipy.special":
    _special = sys.modules[_name] = ModuleType(_name)
# scipy is imported on use, since the tests on other versions of Python run without it.
_special.gammaln = lambda x: _new(import_module("scipy.special").gammaln(_read(x)))
_special.erf = lambda x: _new(np.vectorize(math.erf, [x.dtype])(_read(x)))
