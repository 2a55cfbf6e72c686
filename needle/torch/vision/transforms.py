"""Until `ToTensor`, an image stays what it is: a PIL image, whose mode matters, or an array of
(height, width) or (height, width, channels).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from needle.backend import HostArray
from needle.torch.absent import explaining_absence, lacks
from needle.torch.random import default_generator
from needle.torch.tensors import Tensor, as_tensor
from needle.utils.installation import require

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
        if isinstance(pic, Tensor):
            raise TypeError("ToTensor takes a PIL image or an array, and this is a tensor already")
        if _is_pil(pic):
            if pic.mode.startswith("I;") and pic.mode != "I;16":
                raise TypeError(f"ToTensor cannot read the mode {pic.mode}; use convert('I')")
            signed = np.int16 if pic.mode == "I;16" else None  # as torchvision has it
            pic = np.array(pic.convert("L") if pic.mode == "1" else pic, signed)
        return self.batch(np.asarray(pic)[None])[0]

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
        if tensor.dtype.kind != "f":
            raise TypeError(f"Normalize takes floats, not {tensor.dtype}; use float()")
        mean, std = (as_tensor(x, tensor.dtype).reshape(-1, 1, 1) for x in (self.mean, self.std))
        if max(len(mean), len(std)) not in (1, tensor.shape[-3]):
            raise ValueError(f"{self} does not fit an image with {tensor.shape[-3]} channels")
        return (tensor - mean) / std


def _is_pil(img: Any) -> bool:
    return hasattr(img, "getbands")


def _size(transform: object, img: Any) -> tuple[int, int]:
    """The height and the width."""
    if isinstance(img, Tensor):
        raise TypeError(lacks(f"{type(transform).__name__} of a tensor") + "; put ToTensor last")
    return (img.height, img.width) if _is_pil(img) else np.shape(img)[:2]


def _cropped(transform: object, img: Any, size: Any, choose: Callable[[int], int]) -> Any:
    """`choose` gives the offset along an axis, from the number of pixels to spare there."""
    (rows, columns), (height, width) = _size(transform, img), np.broadcast_to(size, 2)
    if height > rows or width > columns:
        raise ValueError(f"cannot crop {size} from an image of {rows} by {columns} pixels")
    top, left = choose(rows - height), choose(columns - width)
    if _is_pil(img):
        return img.crop((left, top, left + width, top + height))
    return np.asarray(img)[top : top + height, left : left + width]


def _padded(transform: object, img: Any, padding: Any) -> Any:
    (height, width), (left, top, right, bottom) = _size(transform, img), np.resize(padding, 4)
    if _is_pil(img):
        return img.crop((-left, -top, width + right, height + bottom))
    return np.pad(img, [(top, bottom), (left, right), (0, 0)][: np.ndim(img)])


@dataclass
class Pad:
    """Surrounds with zeros. `padding` is (left, top, right, bottom), or repeats to give that."""

    padding: Any

    def __call__(self, img: Any) -> Any:
        return _padded(self, img, self.padding)


@dataclass
class CenterCrop:
    size: Any

    def __call__(self, img: Any) -> Any:
        return _cropped(self, img, self.size, lambda spare: round(spare / 2))


@dataclass
class RandomCrop:
    size: Any
    padding: Any = None

    def __call__(self, img: Any) -> Any:
        padded, stream = _padded(self, img, self.padding or 0), default_generator.stream
        return _cropped(self, padded, self.size, lambda spare: stream.randint(spare + 1))


@dataclass
class RandomHorizontalFlip:
    p: float = 0.5

    def __call__(self, img: Any) -> Any:
        if default_generator.stream.random_sample() >= self.p:
            return img
        if _is_pil(img):
            return img.transpose(require("PIL.Image", "images").Transpose.FLIP_LEFT_RIGHT)
        return img.flip(-1) if isinstance(img, Tensor) else np.asarray(img)[:, ::-1]


@dataclass
class Resize:
    """Bilinear, to (height, width), or given one number so that the shorter side has that size.

    Pillow takes the nearest pixel instead in a palette or a one-bit image, such as a mask.
    """

    size: Any

    def __call__(self, img: Any) -> Any:
        old, size = _size(self, img), np.ravel(self.size).tolist()
        if len(size) == 1:
            size = [size[0] * side // min(old) for side in old]
        if tuple(size) == old:
            return img
        pillow = require("PIL.Image", "images")
        image = img if _is_pil(img) else pillow.fromarray(np.asarray(img))
        resized = image.resize(size[::-1], pillow.Resampling.BILINEAR)
        return resized if _is_pil(img) else np.array(resized)
