"""needle: a small autograd framework. Use it as `import needle as ndl`."""

import importlib
from typing import Any

from needle import data, init, nn, ops, optim
from needle.arrays import bool_ as bool
from needle.arrays import float32, float64, int64
from needle.autograd import Tensor, TensorOp
from needle.backend_cpu import get_num_threads, set_num_threads
from needle.debug import detect_anomaly, draw, explain, gradcheck, profile
from needle.devices import Device, cpu, cpu_numpy, cuda, device
from needle.factories import (
    FloatTensor,
    arange,
    eye,
    from_dlpack,
    from_numpy,
    full,
    get_rng_state,
    linspace,
    manual_seed,
    one_hot,
    ones,
    ones_like,
    rand,
    randint,
    randn,
    set_rng_state,
    tensor,
    zeros,
    zeros_like,
)  # fmt: skip
from needle.functional import grad, hessian, jacobian, jvp, value_and_grad, vjp
from needle.modes import enable_grad, no_grad
from needle.ops import *  # noqa: F403
from needle.serialization import load, save
from needle.tracing import jit

__version__ = "0.1.0"

float, double, long = float32, float64, int64

__all__ = [
    "Device", "FloatTensor", "Tensor", "TensorOp", "arange", "bool", "cpu", "cpu_numpy", "cuda",
    "data", "detect_anomaly", "device", "double", "draw", "enable_grad", "explain", "eye", "float",
    "float32", "float64", "from_dlpack", "from_numpy", "full", "get_num_threads", "get_rng_state",
    "grad", "gradcheck", "hessian", "init", "int64", "jacobian", "jit", "jvp", "linspace", "load",
    "long", "manual_seed", "nn", "no_grad", "one_hot", "ones", "ones_like", "ops", "optim",
    "profile", "rand", "randint", "randn", "save", "set_num_threads", "set_rng_state", "tensor",
    "value_and_grad", "vjp", "zeros", "zeros_like",
]  # fmt: skip
__all__ += ops.__all__


def __getattr__(name: str) -> Any:
    if name == "distributed":  # importing it starts MPI
        return importlib.import_module("needle.distributed")
    raise AttributeError(f"module 'needle' has no attribute {name!r}")
