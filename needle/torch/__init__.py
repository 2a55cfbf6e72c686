"""PyTorch's API, on needle: `import needle.torch as torch`. See docs/pytorch.md.

A call has PyTorch's meaning or raises. Nothing else in needle imports this package, and importing
it changes nothing there.
"""

import math
import sys
from typing import Any

import numpy as np

from needle.backend_cpu import get_num_threads, set_num_threads
from needle.torch import autograd, distributions, factories, functions, nn, optim, random, utils
from needle.torch import jit, linalg, multiprocessing
from needle.torch.absent import explain_missing_names, namespace
from needle.torch.autograd import (
    enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled,
)  # fmt: skip
from needle.torch.nn.module import compile
from needle.torch.factories import *
from needle.torch.functions import *
from needle.torch.devices import (
    accelerator, amp, autocast, backends, cuda, device, distributed, mps, onnx,
    set_float32_matmul_precision, xpu,
)  # fmt: skip
from needle.torch.dtypes import (
    bfloat16, bool, complex64, complex128, dtype, float16, float32, float64, int8, int16, int32,
    int64, uint8,
)  # fmt: skip
from needle.torch.layouts import channels_last, contiguous_format, memory_format, preserve_format
from needle.torch.printing import set_printoptions
from needle.torch.settings import (
    are_deterministic_algorithms_enabled, get_default_device, get_default_dtype,
    set_default_device, set_default_dtype, use_deterministic_algorithms,
)  # fmt: skip
from needle.torch.wrappers import renamed, with_keywords
from needle.torch.random import (
    Generator, default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state,
)  # fmt: skip
from needle.torch.serialization import load, save
from needle.torch.tensors import (
    BoolTensor, ByteTensor, DoubleTensor, FloatTensor, IntTensor, LongTensor, Size, Tensor,
    as_tensor, tensor,
)  # fmt: skip
from needle.torch.torch_version import TorchVersion

__version__ = TorchVersion("2.13.0+needle")  # the PyTorch version that this follows
version = namespace("version", __version__=str(__version__), cuda=None, hip=None, debug=False)
_C = namespace("_C", _log_api_usage_once=lambda event: None)  # libraries report their use
compiler = namespace("compiler", compile=compile)

finfo, iinfo = np.finfo, np.iinfo
float, double, short, int, long = float32, float64, int16, int32, int64
half = float16

e, inf, nan, pi = math.e, math.inf, math.nan, math.pi

# The rest of this package, and Tensor's methods, call the functions without these keywords.
for _name in *factories.__all__, *functions.__all__:
    _function = with_keywords(globals()[_name], is_factory=_name in factories.__all__)
    globals()[_name] = renamed(_function, __name__, _name)

concat = concatenate = cat
multiply, divide, subtract = mul, div, sub
numel, is_floating_point, zero_ = Tensor.numel, Tensor.is_floating_point, Tensor.zero_


def clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    return input.clone(memory_format=memory_format)


def is_tensor(obj: Any) -> Any:
    return isinstance(obj, Tensor)


def load_ipython_extension(ipython: Any) -> None:
    """`%load_ext needle.torch` makes `import torch` mean needle in a notebook."""
    from needle.torch import aliases

    if "torch" not in sys.modules:
        aliases.install()
        aliases.install_in_children()
    elif sys.modules["torch"] is not sys.modules[__name__]:
        raise ImportError(
            "PyTorch is already imported; restart the kernel, and run this line first"
        )


__all__ = [
    "BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "Generator", "IntTensor",
    "LongTensor", "Size", "Tensor", "accelerator", "amp", "are_deterministic_algorithms_enabled",
    "as_tensor", "autocast", "autograd", "backends", "bfloat16", "bool", "channels_last", "clone",
    "compile", "complex64", "complex128", "concat", "concatenate", "contiguous_format", "cuda",
    "default_generator", "device", "distributed", "distributions", "divide", "double", "dtype", "e",
    "enable_grad", "finfo", "float", "float16", "float32", "float64", "get_default_device",
    "get_default_dtype", "get_num_threads", "get_rng_state", "half", "iinfo", "inf",
    "inference_mode", "initial_seed", "int", "int8", "int16", "int32", "int64", "is_floating_point",
    "is_grad_enabled", "is_tensor", "jit", "linalg", "load", "long", "manual_seed", "memory_format",
    "mps", "multiply", "multiprocessing", "nan", "nn", "no_grad", "numel", "onnx", "optim", "pi",
    "preserve_format", "random", "save", "seed", "set_default_device", "set_default_dtype",
    "set_float32_matmul_precision", "set_grad_enabled", "set_num_threads", "set_printoptions",
    "set_rng_state", "short", "subtract", "tensor", "uint8", "use_deterministic_algorithms",
    "utils", "version", "xpu", "zero_",
]  # fmt: skip
__all__ += factories.__all__
__all__ += functions.__all__
explain_missing_names(__name__)
