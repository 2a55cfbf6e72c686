"""PyTorch's `utils`."""

from needle.autograd.hooks import RemovableHandle
from needle.torch.absent import explain_missing_names, namespace
from needle.torch.utils import data, tensorboard

hooks = namespace("utils.hooks", RemovableHandle=RemovableHandle)

__all__ = ["data", "hooks", "tensorboard"]
explain_missing_names(__name__)
