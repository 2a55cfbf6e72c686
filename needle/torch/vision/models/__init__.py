"""The one model that the books use."""

from needle.torch.absent import explain_missing_names
from needle.torch.vision.models.resnet import ResNet, ResNet18_Weights, resnet18

__all__ = ["ResNet", "ResNet18_Weights", "resnet18"]
explain_missing_names(__name__)
