"""Published weights, and the preprocessing that they were trained with."""

import os
from enum import Enum
from pathlib import Path
from typing import Any, Self

from needle.torch import nn
from needle.torch.absent import lacks
from needle.torch.serialization import load
from needle.torch.vision.downloads import download
from needle.torch.vision.transforms import functional as F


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


class WeightsEnum(Enum):
    """A member's value is the address of its file."""

    @property
    def url(self) -> str:
        return str(self.value)

    @property
    def transforms(self) -> type[ImageClassification]:
        return ImageClassification

    @property
    def meta(self) -> Any:
        raise NotImplementedError(lacks("the weights' meta") + ", and ImageNet's class names")

    def get_state_dict(self, progress: bool = True, check_hash: bool = True) -> Any:
        """From torch.hub's cache. The file's name ends with the start of its SHA-256."""
        cache = os.getenv("TORCH_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "torch")
        file = Path(cache, "hub", "checkpoints", self.url.rpartition("/")[2]).expanduser()
        if not file.exists():
            download([self.url], file, "sha256", file.stem.rpartition("-")[2], progress)
        return load(file)

    @classmethod
    def chosen(cls, weights: Any, pretrained: Any, num_classes: int) -> Self | None:
        """`pretrained=True` is the old way to ask for `weights="DEFAULT"`."""
        if not (weights := pretrained if weights is None else weights):
            return None
        if weights is True or isinstance(weights, str):
            name = "DEFAULT" if weights is True else weights.removeprefix(f"{cls.__name__}.")
            weights = cls.__members__.get(name, name)
        if not isinstance(weights, cls):
            raise ValueError(f"the weights are 'DEFAULT' or 'IMAGENET1K_V1', not {weights!r}")
        if num_classes != 1000:
            raise ValueError(
                f"the weights are for 1000 classes, not {num_classes}; replace the last layer"
            )
        return weights
