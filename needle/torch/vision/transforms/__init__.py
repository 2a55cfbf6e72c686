"""Transforms of PIL images, and of tensors of (..., channels, height, width)."""

from needle.torch.absent import explain_missing_names
from needle.torch.vision.transforms import functional, v2
from needle.torch.vision.transforms.autoaugment import TrivialAugmentWide
from needle.torch.vision.transforms.transforms import *  # noqa: F403
from needle.torch.vision.transforms.transforms import __all__ as _transforms

__all__ = ["TrivialAugmentWide", "functional", "v2"]
__all__ += _transforms
explain_missing_names(__name__)
