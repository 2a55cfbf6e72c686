"""Python's `multiprocessing`. A tensor that is sent to another process is copied, not shared."""

from multiprocessing import *  # noqa: F403

from needle.torch.absent import explain_missing_names

__all__ = ["set_sharing_strategy"]
explain_missing_names(__name__)


def set_sharing_strategy(new_strategy: str) -> None:
    """Does nothing: no memory is shared."""
