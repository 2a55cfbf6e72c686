"""Optimizers and learning-rate schedules."""

from needle.optim import lr_scheduler
from needle.optim.adam import Adam, AdamW
from needle.optim.lbfgs import LBFGS
from needle.optim.lr_scheduler import (
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)
from needle.optim.optimizer import Optimizer, clip_grad_norm
from needle.optim.rmsprop import Adadelta, Adagrad, RMSprop
from needle.optim.sgd import SGD

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR",
    "MultiStepLR", "OneCycleLR", "Optimizer", "RMSprop", "ReduceLROnPlateau", "SequentialLR",
    "StepLR", "clip_grad_norm", "lr_scheduler",
]  # fmt: skip
