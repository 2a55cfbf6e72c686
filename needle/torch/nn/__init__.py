"""PyTorch's `nn`."""

from needle.torch.absent import explaining_absence, namespace
from needle.torch.nn import functional, init, utils
from needle.torch.nn.layers import *  # noqa: F403
from needle.torch.nn.layers import __all__ as _layers
from needle.torch.nn.module import (
    DataParallel,
    Module,
    ModuleDict,
    ModuleList,
    Parameter,
    ParameterList,
    Sequential,
)

parameter = namespace("nn.parameter", Parameter=Parameter)
parallel = namespace(
    "nn.parallel", "DistributedDataParallel", "data_parallel", DataParallel=DataParallel
)

__all__ = [
    "DataParallel", "Module", "ModuleDict", "ModuleList", "Parameter", "ParameterList",
    "Sequential", "functional", "init", "parallel", "parameter", "utils",
]  # fmt: skip
__all__ += _layers
__getattr__ = explaining_absence(__name__)
