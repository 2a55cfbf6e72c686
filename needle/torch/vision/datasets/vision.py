"""The base classes of the datasets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from needle.torch.tensors import tensor
from needle.torch.utils.data import Dataset
from needle.torch.vision.transforms import Compose, Normalize, ToTensor, v2
from needle.torch.vision.transforms.functional import channels_first, scaled_channels_first
from needle.utils.installation import require

# The transforms that make a tensor of an image, each with the function that does so for a batch.
_CONVERSIONS = {
    ToTensor: scaled_channels_first, v2.ToTensor: scaled_channels_first, v2.ToImage: channels_first
}  # fmt: skip
_PIXELWISE = Normalize, v2.Normalize, v2.ToDtype


def numbered(classes: Sequence[str]) -> dict[str, int]:
    return {name: i for i, name in enumerate(classes)}


@dataclass
class StandardTransform:
    transform: Any
    target_transform: Any

    def __call__(self, image: Any, target: Any) -> tuple[Any, Any]:
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )


class VisionDataset(Dataset[Any]):
    """Define `__getitem__` and `__len__`. `transforms` takes an image and its target together."""

    def __init__(
        self,
        root: Any = None,
        transforms: Any = None,
        transform: Any = None,
        target_transform: Any = None,
    ) -> None:
        has_separate = transform is not None or target_transform is not None
        if has_separate and transforms is not None:
            raise ValueError("give either transforms, or transform and target_transform")
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.transform, self.target_transform = transform, target_transform
        self.transforms = self._separate_transforms() if has_separate else transforms

    def _separate_transforms(self) -> StandardTransform:
        return StandardTransform(self.transform, self.target_transform)

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")

    def __repr__(self) -> str:
        rows = {
            "Number of datapoints": len(self),
            "Root location": self.root,
            "Transform": self.transform,
        }
        lines = [f"\n    {name}: {value}" for name, value in rows.items() if value is not None]
        return f"Dataset {type(self).__name__}{''.join(lines)}"


class ImagesInMemory(VisionDataset):
    """`data` holds uint8 images of one size. An item is a PIL image and its label, transformed."""

    classes: Any
    data: Any
    targets: Any

    def __init__(
        self,
        root: Any,
        train: bool = True,
        transform: Any = None,
        target_transform: Any = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.train = train
        if download:
            self.download()
        self.data, self.targets = self._load_data()
        self.class_to_idx = numbered(self.classes)

    def download(self) -> None:
        raise NotImplementedError

    def _load_data(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def _not_found(self, file: Path) -> FileNotFoundError:
        return FileNotFoundError(
            f"{type(self).__name__}: there is no {file}; pass download=True, or put the set there"
        )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = np.array(self.data[index], order="C")
        if type(self._steps()[0]) not in _CONVERSIONS:  # which give the same for an array
            image = require("PIL.Image", "images").fromarray(image)
        return self._separate_transforms()(image, int(self.targets[index]))

    def _steps(self) -> Any:
        is_composed = type(self.transform) in (Compose, v2.Compose)
        return (self.transform.transforms or [None]) if is_composed else [self.transform]

    def _can_batch(self) -> bool:
        first, *others = map(type, self._steps())
        is_pixelwise = first in _CONVERSIONS and all(kind in _PIXELWISE for kind in others)
        return is_pixelwise and self.target_transform is None

    def _batch(self, keys: list[Any]) -> Any:
        first, *others = self._steps()
        images = _CONVERSIONS[type(first)](np.asarray(self.data[np.array(keys, np.int64)]))
        return [Compose(others)(images), tensor([int(self.targets[key]) for key in keys])]
