"""ResNet-18 (He et al., 2015), with torchvision's attribute names and published weights."""

from typing import Any

from needle.torch import nn
from needle.torch.absent import explain_missing_names, lacks
from needle.torch.vision.models.weights import WeightsEnum

__all__ = ["BasicBlock", "ResNet", "ResNet18_Weights", "resnet18"]
explain_missing_names(__name__)


class BasicBlock(nn.Module):
    """relu(x + two 3x3 convolutions of x). `downsample` gives x their shape, if it lacks it."""

    def __init__(self, inplanes: int, planes: int, stride: int = 1, downsample: Any = None) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(planes, planes, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.downsample = downsample

    def forward(self, x: Any) -> Any:
        residual = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        residual += x if self.downsample is None else self.downsample(x)
        return self.relu(residual)


def _stage(inplanes: int, planes: int, count: int) -> nn.Sequential:
    """A stage that has more channels than the last also halves the height and the width."""
    if inplanes == planes:
        first = BasicBlock(planes, planes)
    else:
        shortcut = nn.Conv2d(inplanes, planes, 1, 2, bias=False), nn.BatchNorm2d(planes)
        first = BasicBlock(inplanes, planes, 2, nn.Sequential(*shortcut))
    return nn.Sequential(first, *(BasicBlock(planes, planes) for _ in range(count - 1)))


class ResNet(nn.Module):
    """`layers` has the number of blocks in each of the four stages."""

    def __init__(self, block: Any, layers: Any, num_classes: int = 1000) -> None:
        super().__init__()
        if block is not BasicBlock:
            raise NotImplementedError(lacks("a ResNet of any block but BasicBlock"))
        self.conv1 = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        self.layer1 = _stage(64, 64, layers[0])
        self.layer2 = _stage(64, 128, layers[1])
        self.layer3 = _stage(128, 256, layers[2])
        self.layer4 = _stage(256, 512, layers[3])
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(512, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Any) -> Any:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


class ResNet18_Weights(WeightsEnum):
    IMAGENET1K_V1 = DEFAULT = "https://download.pytorch.org/models/resnet18-f37072fd.pth"


def resnet18(
    pretrained: Any = None, progress: bool = True, *, weights: Any = None, num_classes: int = 1000
) -> ResNet:
    chosen = ResNet18_Weights.chosen(weights, pretrained, num_classes)
    model = ResNet(BasicBlock, [2, 2, 2, 2], num_classes)
    if chosen:
        model.load_state_dict(chosen.get_state_dict(progress))
    return model
