"""Optimizers and learning-rate schedules."""

from needle.optim import lr_scheduler
from needle.optim.adam import Adam, AdamW
from needle.optim.lbfgs import LBFGS
from needle.optim.lr_scheduler import (
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    StepLR,
)
from needle.optim.optimizer import Optimizer, clip_grad_norm
from needle.optim.rmsprop import Adadelta, RMSprop
from needle.optim.sgd import SGD

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adam", "AdamW", "CosineAnnealingLR", "ExponentialLR",
    "LRScheduler", "LambdaLR", "MultiStepLR", "OneCycleLR", "Optimizer", "RMSprop",
    "ReduceLROnPlateau", "StepLR", "clip_grad_norm", "lr_scheduler",
]  # fmt: skip
