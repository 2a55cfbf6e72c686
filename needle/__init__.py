"""needle: a small autograd framework. Use it as `import needle as ndl`."""

import importlib
from typing import TYPE_CHECKING, Any

from needle import autograd as autograd
from needle import data, init, linalg, nn, ops, optim
from needle.autograd import Tensor, TensorOp
from needle.autograd.creation import tensor
from needle.autograd.modes import enable_grad, no_grad
from needle.autograd.precision import autocast
from needle.backend import Device
from needle.backend.devices import cpu, cpu_numpy, cuda, device
from needle.backend.dtypes import bool_ as bool
from needle.backend.dtypes import float32, float64, int64
from needle.backend_cpu import get_num_threads, set_num_threads
from needle.debug import detect_anomaly, draw, explain, gradcheck, profile
from needle.ops import *  # noqa: F403
from needle.ops.factories import (
    FloatTensor,
    arange,
    eye,
    from_dlpack,
    from_numpy,
    full,
    linspace,
    one_hot,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from needle.ops.random import (
    bernoulli,
    get_rng_state,
    manual_seed,
    multinomial,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    set_rng_state,
)
from needle.serialization import load, save
from needle.tracing import jit
from needle.transforms import grad, hessian, jacobian, jvp, value_and_grad, vjp

__version__ = "0.3.0"

float, double, long = float32, float64, int64

__all__ = [
    "Device", "FloatTensor", "Tensor", "TensorOp", "arange", "autocast", "bernoulli", "bool",
    "cpu", "cpu_numpy", "cuda", "data", "detect_anomaly", "device", "double", "draw", "enable_grad",
    "explain", "eye", "float", "float32", "float64", "from_dlpack", "from_numpy", "full",
    "get_num_threads", "get_rng_state", "grad", "gradcheck", "hessian", "init", "int64", "jacobian",
    "jit", "jvp", "linalg", "linspace", "load", "long", "manual_seed", "multinomial", "nn",
    "no_grad", "one_hot", "ones", "ones_like", "ops", "optim", "profile", "rand", "rand_like",
    "randint", "randn", "randn_like", "randperm", "save", "set_num_threads", "set_rng_state",
    "tensor", "value_and_grad", "vjp", "zeros", "zeros_like",
]  # fmt: skip
__all__ += ops.__all__

if TYPE_CHECKING:  # to which a module's __getattr__ would mean that every name exists
    from needle import distributed as distributed
else:

    def __getattr__(name: str) -> Any:
        if name == "distributed":  # importing it starts MPI
            return importlib.import_module("needle.distributed")
        raise AttributeError(f"module 'needle' has no attribute {name!r}")
