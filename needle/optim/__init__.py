"""Optimizers and learning-rate schedules."""

from needle.optim import lr_scheduler
from needle.optim.lr_scheduler import CosineAnnealingLR, StepLR
from needle.optim.optimizer import Optimizer, clip_grad_norm
from needle.optim.rules import SGD, Adam, AdamW

__all__ = [
    "SGD", "Adam", "AdamW", "CosineAnnealingLR", "Optimizer", "StepLR", "clip_grad_norm",
    "lr_scheduler",
]  # fmt: skip
