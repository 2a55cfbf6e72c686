"""PyTorch's exact spelling, on needle: `import needle.torch as torch`. See docs/pytorch.md.

A call has PyTorch's meaning or raises. Nothing else in needle imports this package, and importing
it changes nothing there.
"""

import builtins
import math
import operator
import re
import sys
from typing import Any

import numpy as np

from needle.backend_cpu import get_num_threads, set_num_threads
from needle.ops import (
    abs, allclose, argmax, argmin, broadcast_to, cat, chunk, cos, diag, equal, erf, exp, expm1,
    flip, floor, floor_divide, gather, isfinite, isnan, log, log1p, logsumexp, matmul, norm, relu,
    remainder, roll, round, rsqrt, sigmoid, sign, sin, split, sqrt, squeeze, stack, tanh, topk,
    unbind, unsqueeze,
)  # fmt: skip
from needle.torch import autograd, distributions, nn, optim, random, utils
from needle.torch.absent import explaining_absence, lacks, namespace
from needle.torch.autograd import (
    enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled,
)  # fmt: skip
from needle.torch.nn.module import compile
from needle.torch.factories import *
from needle.torch.functions import *
from needle.torch.functions import einsum
from needle.torch.devices import (
    accelerator, amp, autocast, backends, cuda, device, distributed, mps, onnx, xpu,
)  # fmt: skip
from needle.torch.naming import name_members
from needle.torch.random import (
    Generator, default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state,
)  # fmt: skip
from needle.torch.serialization import load, save
from needle.torch.tensors import (
    BoolTensor, ByteTensor, DoubleTensor, FloatTensor, IntTensor, LongTensor, Size, Tensor,
    as_tensor, tensor,
)  # fmt: skip

_VERSION = re.compile(
    r"v?(?P<release>\d+(?:\.\d+)*)(?P<pre>[._-]?(?:a|b|rc)\d*)?(?P<post>[._-]?post\d*)?"
    r"(?P<dev>[._-]?dev\d*)?(?:\+(?P<local>.+))?"
)


def _key(text: str) -> tuple[Any, ...] | None:
    """What orders a version against a final release, by PEP 440."""
    if not (parts := _VERSION.fullmatch(text.strip().lower())):
        return None
    release = re.sub(r"(\.0+)+$", "", parts["release"])
    stage = -1 if parts["pre"] else 1 if parts["post"] else -1 if parts["dev"] else 0
    return list(map(builtins.int, release.split("."))), stage, parts["local"] or ""


def _comparison(compare: Any) -> Any:
    def method(self: str, other: Any) -> Any:
        text = ".".join(map(str, other)) if isinstance(other, tuple | list) else str(other)
        key = _key(text)
        return compare(str(self), other) if key is None else compare(_key(self), key)

    return method


class TorchVersion(str):
    """A string for which `>= "2.2"` and `>= (2, 2)` compare the numbers."""

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = str.__hash__


__version__ = TorchVersion("2.13.0+needle")  # the PyTorch whose meanings these are
torch_version = namespace("torch_version", TorchVersion=TorchVersion)
compiler = namespace("compiler", compile=compile)

dtype, finfo, iinfo = np.dtype, np.finfo, np.iinfo
float32, float64, bool = map(dtype, ("float32", "float64", "bool"))
uint8, int8, int16, int32, int64 = map(dtype, ("uint8", "int8", "int16", "int32", "int64"))
float, double, short, int, long = float32, float64, int16, int32, int64
# These are only names: no tensor holds them.
float16, bfloat16 = dtype("float16"), dtype([("bfloat16", "V2")])
half, complex64, complex128 = float16, dtype("complex64"), dtype("complex128")

e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
concat = concatenate = cat
multiply, divide, subtract = mul, div, sub
clone, numel, is_floating_point = Tensor.clone, Tensor.numel, Tensor.is_floating_point


def is_tensor(obj: Any) -> Any:
    return isinstance(obj, Tensor)


def get_default_dtype() -> Any:
    return float32


def set_default_dtype(d: Any) -> None:
    if d != float32:
        raise NotImplementedError(lacks(f"{d} as the default") + "; pass dtype=, or use .double()")


def set_float32_matmul_precision(precision: str) -> None:
    """This allows less precision, and needle always gives the most."""


def use_deterministic_algorithms(mode: Any, *, warn_only: Any = False) -> None:
    """needle has no others."""


_NOT_PYTORCHS = {
    "Any", "TorchVersion", "absent", "compiler", "explaining_absence", "factories", "functions",
    "devices", "builtins", "namespace", "lacks", "layouts", "math", "name_members", "naming", "np",
    "serialization", "operator", "re", "sys", "tensors", "torch_version",
}  # fmt: skip
__all__ = [name for name in dir() if name[0] != "_" and name not in _NOT_PYTORCHS]
__getattr__ = explaining_absence(__name__)
name_members(sys.modules[__name__], set())
