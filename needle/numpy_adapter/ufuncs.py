"""numpy's elementwise functions, and a few of scipy.special's."""

import math
import sys
from functools import partial
from typing import Any

import numpy as np

from needle import ops
from needle.autograd import Operand, Tensor, as_tensors
from needle.autograd.primitives import OnHost
from needle.backend.dtypes import bool_
from needle.numpy_adapter.proxy import (
    NUMBERS,
    PROXIES,
    ArrayProxy,
    Function,
    Unsupported,
    asarray,
    computed,
    one_element,
    supported_dtype,
    tensors,
)

# With a tensor these are its operators and ops, as `array * tensor` must be.
OF_TENSORS: dict[np.ufunc, Function] = {
    np.add: ops.add,
    np.subtract: ops.subtract,
    np.multiply: ops.multiply,
    np.divide: ops.divide,
    np.power: ops.power,
    np.floor_divide: ops.floor_divide,
    np.remainder: ops.remainder,
    np.exp: ops.exp,
    np.log: ops.log,
    np.sqrt: ops.sqrt,
    np.sin: ops.sin,
    np.cos: ops.cos,
    np.tanh: ops.tanh,
    np.maximum: ops.maximum,
    np.minimum: ops.minimum,
    np.negative: ops.negate,
    np.absolute: ops.abs,
    np.square: lambda a: a**2,
    np.matmul: ops.matmul,
    np.less: ops.less,
    np.less_equal: ops.less_equal,
    np.greater: lambda a, b: ops.less(b, a),
    np.greater_equal: lambda a, b: ops.less_equal(b, a),
    np.equal: ops.eq,
    np.not_equal: ops.not_equal,
}


def _sign(a: Tensor) -> Tensor:
    return ops.where(ops.isnan(a), math.nan, ops.sign(a)) if a.dtype.kind == "f" else ops.sign(a)


def _ceil(a: Tensor) -> Tensor:
    return -ops.floor(-a) if a.dtype.kind == "f" else a.clone()


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """In units of the larger, in which no square overflows or underflows."""
    unit = ops.maximum(abs(a), abs(b)).detach()
    unit = ops.where((unit > 0) & (unit < math.inf), unit, 1)
    length = ops.norm(ops.stack([a / unit, b / unit]), 2, 0) * unit
    return ops.where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)


def _ignoring_nan(choose: Function) -> Function:
    return lambda a, b: choose(ops.where(ops.isnan(a), b, a), ops.where(ops.isnan(b), a, b))


def _truth(a: Tensor) -> Tensor:
    return a if a.dtype == bool_ else a != 0


def _on_tensors(formula: Function) -> Function:
    return lambda *operands: formula(*as_tensors(*operands))


_LN2 = math.log(2)
_FORMULAS: dict[np.ufunc, Function] = {
    np.tan: ops.tan,
    np.arcsin: ops.asin,
    np.arccos: ops.acos,
    np.arctan: ops.atan,
    np.arctan2: ops.atan2,
    np.sinh: ops.sinh,
    np.cosh: ops.cosh,
    np.arcsinh: ops.asinh,
    np.arccosh: ops.acosh,
    np.arctanh: ops.atanh,
    np.expm1: ops.expm1,
    np.exp2: lambda a: 2.0**a,
    np.log1p: ops.log1p,
    np.log2: ops.log2,
    np.log10: ops.log10,
    np.logaddexp: ops.logaddexp,
    np.logaddexp2: lambda a, b: ops.logaddexp(a * _LN2, b * _LN2) / _LN2,
    np.float_power: ops.power,
    np.cbrt: lambda a: ops.sign(a) * abs(a) ** (1 / 3),
    np.reciprocal: lambda a: 1 / a,
    np.hypot: _hypot,
    np.fabs: ops.abs,
    np.sign: _sign,
    np.copysign: lambda a, b: ops.where(OnHost(np.signbit)(b), -abs(a), abs(a)),
    np.heaviside: lambda a, b: ops.where(a == 0, b, (_sign(a) + 1) / 2),
    np.floor: ops.floor,
    np.ceil: _ceil,
    np.trunc: lambda a: ops.where(a < 0, _ceil(a), ops.floor(a)),
    np.rint: ops.round,
    np.fmod: lambda a, b: ops.where(a < 0, a % -abs(b), a % abs(b)),
    np.fmax: _ignoring_nan(ops.maximum),
    np.fmin: _ignoring_nan(ops.minimum),
    np.isnan: ops.isnan,
    np.isfinite: ops.isfinite,
    np.logical_and: lambda a, b: _truth(a) & _truth(b),
    np.logical_or: lambda a, b: _truth(a) | _truth(b),
    np.logical_xor: lambda a, b: _truth(a) != _truth(b),
    np.logical_not: lambda a: ~_truth(a),
    **dict.fromkeys([np.positive, np.conjugate], Tensor.clone),
    **dict.fromkeys([np.deg2rad, np.radians], lambda a: a * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda a: a * (180 / math.pi)),
}
UFUNCS = OF_TENSORS | {ufunc: _on_tensors(formula) for ufunc, formula in _FORMULAS.items()}

_ON_BOOLS: dict[np.ufunc, np.ufunc] = {
    np.bitwise_and: np.logical_and,
    np.bitwise_or: np.logical_or,
    np.bitwise_xor: np.logical_xor,
    np.invert: np.logical_not,
}
SCIPY_SPECIAL: dict[str, Function] = {
    "gammaln": ops.lgamma,
    "erf": ops.erf,
    "expit": ops.sigmoid,
    "log_expit": lambda a: -ops.softplus(-a),
    "logit": lambda a: ops.log(a / (1 - a)),
}


def _formula_of(ufunc: np.ufunc) -> Function | None:
    name = ufunc.__name__
    if name in SCIPY_SPECIAL and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return SCIPY_SPECIAL[name]
    return UFUNCS.get(ufunc)


def _weak(x: Any) -> Any:
    """An array, a scalar, or one of Python's numbers, which numpy promotes by other rules."""
    return x if x is None or type(x) in (*PROXIES, *NUMBERS) else asarray(x)


def _operand(x: Any, dtype: Any) -> Operand:
    if type(x) in PROXIES:
        return x.operand().to(dtype)
    return x if x is None or type(x) in NUMBERS else x.astype(dtype, copy=False)


def _in_numpys_dtypes(numpys: Function, ours: Function, *operands: Any) -> Any:
    operands = tuple(map(_weak, operands))
    with np.errstate(all="ignore"):
        dummies = list(map(one_element, operands))
        result = supported_dtype(numpys(*dummies).dtype)
    working = result
    if result == bool_:
        working = supported_dtype(np.result_type(*(x for x in dummies if x is not None)))
    return computed(ours(*(_operand(x, working) for x in operands)).to(result))


def apply(ufunc: np.ufunc, *operands: Any) -> Any:
    operands = tuple(map(_weak, operands))
    if any(x is None for x in operands):
        raise Unsupported
    dtypes = {x.dtype for x in operands if type(x) not in NUMBERS}
    if ufunc in _ON_BOOLS and np.result_type(*map(one_element, operands)) == bool_:
        ufunc = _ON_BOOLS[ufunc]
    if (formula := _formula_of(ufunc)) is None:
        return _without_gradient(ufunc, operands)
    if len(dtypes) == 1 and dtypes.pop().kind == "f" and ufunc is not np.float_power:
        return computed(formula(*[x.operand() if type(x) in PROXIES else x for x in operands]))
    return _in_numpys_dtypes(ufunc, formula, *operands)


def _without_gradient(ufunc: np.ufunc, operands: Any) -> Any:
    """Bools and integers have no gradient, so numpy can compute them, also in a replay."""
    if ufunc.nout > 1 or ufunc.signature:
        raise Unsupported
    dummies = list(map(one_element, operands))
    if ufunc(*dummies).dtype.kind not in "biu":
        raise Unsupported
    return computed(OnHost(ufunc)(*tensors(*operands, dtype=np.result_type(*dummies))))


def _where(condition: Any, x: Any, y: Any, /) -> Any:
    x, y = _weak(x), _weak(y)
    dtype = np.result_type(one_element(x), one_element(y))
    x, y = (np.array(z, dtype) if type(z) in NUMBERS else z for z in (x, y))
    condition, x, y = tensors(condition, x, y)
    return ArrayProxy(ops.where(condition, x.to(supported_dtype(dtype)), y.to(dtype)))


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if not len(condlist) or any(asarray(condition).dtype != bool_ for condition in condlist):
        raise Unsupported
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return np.positive(a)
    return _in_numpys_dtypes(np.clip, ops.clip, a, low, high)


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind != "f":
        raise Unsupported
    return computed(ops.round(a.operand(), decimals=decimals))


def _sinc(x: Any) -> Any:
    """Near 0 it is the Taylor series, since the derivatives of the quotient cancel there."""
    angle = math.pi * x
    is_small = abs(angle) < 0.1
    small, large = np.where(is_small, angle, 0) ** 2, np.where(is_small, 1, angle)
    series = 1 - small / 6 * (1 - small / 20 * (1 - small / 42 * (1 - small / 72)))
    return np.where(is_small, series, np.sin(large) / large)[()]


def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    result = np.where(np.isnan(x), nan, x)
    result = np.where(x == math.inf, largest if posinf is None else posinf, result)
    result = np.where(x == -math.inf, -largest if neginf is None else neginf, result)
    return result.astype(x.dtype, copy=False)[()]


FUNCTIONS: dict[Any, Function] = {
    np.matmul: partial(apply, np.matmul),
    np.where: _where,
    np.select: _select,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.sinc: _sinc,
    np.nan_to_num: _nan_to_num,
    np.real: lambda val: val,
    np.real_if_close: lambda a, tol=100: asarray(a),
    np.imag: lambda val: np.zeros_like(val)[()],
    np.angle: lambda z: np.arctan2(0, z),
}
