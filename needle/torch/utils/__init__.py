"""PyTorch's `utils`."""

from typing import Any

from needle.torch.absent import explain_missing_names, namespace
from needle.torch.utils import data
from needle.utils.installation import require


def SummaryWriter(log_dir: Any = None, *args: Any, **options: Any) -> Any:
    """tensorboardX's writer, from which PyTorch's descends."""
    return require("tensorboardX", "tensorboard").SummaryWriter(log_dir, *args, **options)


tensorboard = namespace("utils.tensorboard", SummaryWriter=SummaryWriter)

__all__ = ["data", "tensorboard"]
explain_missing_names(__name__)
