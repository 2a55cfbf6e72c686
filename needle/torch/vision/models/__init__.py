"""The one model that the books use."""

from needle.torch.absent import explain_missing_names, placeholder
from needle.torch.vision.models.resnet import ResNet, ResNet18_Weights, resnet18

# torchmetrics imports these.
resnet50, vgg16, VGG16_Weights = (
    placeholder(__name__, x) for x in ("resnet50", "vgg16", "VGG16_Weights")
)

__all__ = ["ResNet", "ResNet18_Weights", "resnet18"]
explain_missing_names(__name__)
