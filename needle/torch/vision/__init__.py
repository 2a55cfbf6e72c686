"""torchvision's everyday part. See docs/torchvision.md.

Every module is imported here, since `aliases` renames only those that are already loaded.
"""

from needle.torch.absent import explain_missing_names
from needle.torch.vision import datasets, io, models, transforms, utils

__all__ = ["datasets", "io", "models", "transforms", "utils"]
__version__ = "0.28.0"  # the release that goes with PyTorch 2.13
explain_missing_names(__name__)
