"""The two models that PyTorch's tutorials use."""

from needle.torch.absent import explain_missing_names, placeholder
from needle.torch.vision.models.resnet import ResNet, ResNet18_Weights, resnet18
from needle.torch.vision.models.vgg import VGG, VGG16_Weights, vgg16

resnet50 = placeholder(__name__, "resnet50")  # torchmetrics imports it

__all__ = ["VGG", "ResNet", "ResNet18_Weights", "VGG16_Weights", "resnet18", "vgg16"]
explain_missing_names(__name__)
