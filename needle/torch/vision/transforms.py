"""Until `ToTensor`, an image is a uint8 array of (height, width) or (height, width, channels)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from needle.backend import HostArray
from needle.torch.absent import explaining_absence, lacks
from needle.torch.random import default_generator
from needle.torch.tensors import Tensor, as_tensor
from needle.utils.extras import require

__all__ = [
    "CenterCrop", "Compose", "Lambda", "Normalize", "Pad", "RandomCrop", "RandomHorizontalFlip",
    "Resize", "ToTensor",
]  # fmt: skip
__getattr__ = explaining_absence(__name__)


@dataclass
class Compose:
    transforms: Sequence[Callable[[Any], Any]]

    def __call__(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


@dataclass
class Lambda:
    lambd: Callable[[Any], Any]

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)


@dataclass
class ToTensor:
    """Puts the channels first, and scales uint8 to [0, 1]."""

    def __call__(self, pic: Any) -> Any:
        return self.batch(_pixels(self, pic)[None])[0]

    def batch(self, images: HostArray) -> Any:
        planes = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
        if planes.dtype != np.uint8:
            return as_tensor(np.ascontiguousarray(planes))
        return as_tensor(np.divide(planes, 255, dtype=np.float32, order="C"))


@dataclass
class Normalize:
    """(x - mean) / std, with a number for each channel or one for all."""

    mean: Any
    std: Any

    def __call__(self, tensor: Any) -> Any:
        mean, std = (as_tensor(x, tensor.dtype).reshape(-1, 1, 1) for x in (self.mean, self.std))
        if max(len(mean), len(std)) not in (1, tensor.shape[-3]):
            raise ValueError(f"{self} does not fit an image with {tensor.shape[-3]} channels")
        return (tensor - mean) / std


def _pixels(transform: object, img: Any) -> HostArray:
    if isinstance(img, Tensor):
        raise TypeError(lacks(f"{type(transform).__name__} of a tensor") + "; put ToTensor last")
    return np.asarray(img)


def _cropped(pixels: HostArray, size: Any, choose: Callable[[int], int]) -> HostArray:
    """`choose` gives the offset along an axis, from the number of pixels to spare there."""
    height, width = np.broadcast_to(size, 2)
    if height > pixels.shape[0] or width > pixels.shape[1]:
        raise ValueError(f"cannot crop {size} from an image of shape {pixels.shape}")
    top, left = choose(pixels.shape[0] - height), choose(pixels.shape[1] - width)
    return pixels[top : top + height, left : left + width]


@dataclass
class Pad:
    """Surrounds with zeros. `padding` is (left, top, right, bottom), or repeats to give that."""

    padding: Any

    def __call__(self, img: Any) -> HostArray:
        pixels, (left, top, right, bottom) = _pixels(self, img), np.resize(self.padding, 4)
        return np.pad(pixels, [(top, bottom), (left, right), (0, 0)][: pixels.ndim])


@dataclass
class CenterCrop:
    size: Any

    def __call__(self, img: Any) -> HostArray:
        return _cropped(_pixels(self, img), self.size, lambda spare: round(spare / 2))


@dataclass
class RandomCrop:
    size: Any
    padding: Any = None

    def __call__(self, img: Any) -> HostArray:
        padded = Pad(self.padding or 0)(_pixels(self, img))
        return _cropped(
            padded, self.size, lambda spare: default_generator.stream.randint(spare + 1)
        )


@dataclass
class RandomHorizontalFlip:
    p: float = 0.5

    def __call__(self, img: Any) -> Any:
        if default_generator.stream.random_sample() >= self.p:
            return img
        return img.flip(-1) if isinstance(img, Tensor) else np.asarray(img)[:, ::-1]


@dataclass
class Resize:
    """Bilinear, to (height, width), or given one number so that the shorter side has that size."""

    size: Any

    def __call__(self, img: Any) -> HostArray:
        pixels, size = _pixels(self, img), np.ravel(self.size).tolist()
        if len(size) == 1:
            size = [size[0] * side // min(pixels.shape[:2]) for side in pixels.shape[:2]]
        if tuple(size) == pixels.shape[:2]:
            return pixels
        pillow = require("PIL.Image", "images")
        return np.asarray(pillow.fromarray(pixels).resize(size[::-1], pillow.Resampling.BILINEAR))
