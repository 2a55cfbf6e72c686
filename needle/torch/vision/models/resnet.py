"""ResNet-18 (He et al., 2015), with torchvision's attribute names and published weights."""

import os
from enum import Enum
from pathlib import Path
from typing import Any

from needle.torch import nn
from needle.torch.absent import explain_missing_names, lacks
from needle.torch.serialization import load
from needle.torch.vision.downloads import download
from needle.torch.vision.transforms import functional as F

__all__ = ["BasicBlock", "ResNet", "ResNet18_Weights", "resnet18"]
explain_missing_names(__name__)


class BasicBlock(nn.Module):
    """relu(x + two 3x3 convolutions of x). `downsample` gives x their shape, if it lacks it."""

    def __init__(self, inplanes: int, planes: int, stride: int = 1, downsample: Any = None) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(planes, planes, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.downsample = downsample

    def forward(self, x: Any) -> Any:
        residual = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(residual + (x if self.downsample is None else self.downsample(x)))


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
        self.relu = nn.ReLU()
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


class ImageClassification(nn.Module):
    """Prepares a PIL image or a tensor as ImageNet's were for the published weights."""

    def __init__(self, *, antialias: bool | None = True) -> None:
        super().__init__()
        self.resize_size, self.crop_size, self.antialias = [256], [224], antialias
        self.mean, self.std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

    def forward(self, img: Any) -> Any:
        img = F.resize(img, self.resize_size, antialias=self.antialias)
        img = F.center_crop(img, self.crop_size)
        pixels = F.pil_to_tensor(img) if F.is_pil(img) else img
        return F.normalize(F.convert_image_dtype(pixels), self.mean, self.std)


class ResNet18_Weights(Enum):
    IMAGENET1K_V1 = DEFAULT = "https://download.pytorch.org/models/resnet18-f37072fd.pth"

    @property
    def url(self) -> str:
        return self.value

    @property
    def transforms(self) -> type[ImageClassification]:
        return ImageClassification

    @property
    def meta(self) -> Any:
        raise NotImplementedError(lacks("ResNet18_Weights.meta") + ", and ImageNet's class names")

    def get_state_dict(self, progress: bool = True, check_hash: bool = True) -> Any:
        """From torch.hub's cache. The file's name ends with the start of its SHA-256."""
        cache = os.getenv("TORCH_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "torch")
        file = Path(cache, "hub", "checkpoints", self.url.rpartition("/")[2]).expanduser()
        download([self.url], file, "sha256", file.stem.rpartition("-")[2], progress)
        return load(file)


def resnet18(
    pretrained: Any = None, progress: bool = True, *, weights: Any = None, num_classes: int = 1000
) -> ResNet:
    """`pretrained=True` is the old way to ask for `weights="DEFAULT"`."""
    if weights is None:
        weights = pretrained
    if weights is True or isinstance(weights, str):
        name = "DEFAULT" if weights is True else weights.removeprefix("ResNet18_Weights.")
        weights = ResNet18_Weights.__members__.get(name, name)
    if weights and not isinstance(weights, ResNet18_Weights):
        raise ValueError(f"resnet18 has the weights 'DEFAULT' or 'IMAGENET1K_V1', not {weights!r}")
    if weights and num_classes != 1000:
        raise ValueError(f"the weights are for 1000 classes, not {num_classes}; replace model.fc")
    model = ResNet(BasicBlock, [2, 2, 2, 2], num_classes)
    if weights:
        model.load_state_dict(weights.get_state_dict(progress))
    return model
