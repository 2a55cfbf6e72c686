"""VGG-16 (Simonyan and Zisserman, 2014), with torchvision's attribute names and weights."""

from typing import Any

from needle.torch import nn
from needle.torch.vision.models.weights import WeightsEnum

_STAGES = (2, 64), (2, 128), (3, 256), (3, 512), (3, 512)  # convolutions, and their channels


class VGG(nn.Module):
    def __init__(
        self, features: nn.Module, num_classes: int = 1000, init_weights: bool = True
    ) -> None:
        super().__init__()
        self.features, self.avgpool = features, nn.AdaptiveAvgPool2d((7, 7))
        self.classifier = nn.Sequential()
        for width in 512 * 7 * 7, 4096:
            self.classifier += [nn.Linear(width, 4096), nn.ReLU(True), nn.Dropout()]
        self.classifier.append(nn.Linear(4096, num_classes))
        if init_weights:
            self.apply(_initialize)

    def forward(self, x: Any) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def _initialize(layer: Any) -> None:
    if isinstance(layer, nn.Conv2d):
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    elif isinstance(layer, nn.Linear):
        nn.init.normal_(layer.weight, std=0.01)
    if getattr(layer, "bias", None) is not None:
        nn.init.zeros_(layer.bias)


class VGG16_Weights(WeightsEnum):
    IMAGENET1K_V1 = DEFAULT = "https://download.pytorch.org/models/vgg16-397923af.pth"


def vgg16(
    pretrained: Any = None, progress: bool = True, *, weights: Any = None, num_classes: int = 1000
) -> VGG:
    chosen = VGG16_Weights.chosen(weights, pretrained, num_classes)
    features, inputs = nn.Sequential(), 3
    for count, channels in _STAGES:
        for _ in range(count):
            features += [nn.Conv2d(inputs, channels, 3, padding=1), nn.ReLU(True)]
            inputs = channels
        features.append(nn.MaxPool2d(2, 2))
    model = VGG(features, num_classes, init_weights=not chosen)
    if chosen:
        model.load_state_dict(chosen.get_state_dict(progress))
    return model
