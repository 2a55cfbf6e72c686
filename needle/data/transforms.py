"""Data augmentation: random transforms of a (height, width, channels) image."""

import numpy as np

from needle.backend import HostArray
from needle.utils.arguments import with_settings

DEFAULT_SHIFT = 3  # a shift up to this cannot be a crop size that was passed by mistake


class RandomFlipHorizontal:
    """Mirrors a (height, width, channels) image left to right, with probability p."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"RandomFlipHorizontal: p must be from 0 to 1, not {p}")
        self.p = p

    def __repr__(self) -> str:
        return with_settings(self, vars(self))

    def __call__(self, image: HostArray) -> HostArray:
        return image[:, ::-1] if np.random.rand() < self.p else image


class RandomCrop:
    """Shifts a (height, width, channels) image at random by up to `padding` pixels along each axis.

    The size stays the same, and zeros fill the gap. torchvision's argument is the size of the crop
    instead, so a `padding` above 3 that reaches half of the image raises, as a likely mistake.
    """

    def __init__(self, padding: int = DEFAULT_SHIFT) -> None:
        if padding < 0:
            raise ValueError(f"RandomCrop: padding must be from 0 up, not {padding}")
        self.padding = padding

    def __repr__(self) -> str:
        return with_settings(self, vars(self))

    def __call__(self, image: HostArray) -> HostArray:
        pad, (height, width) = self.padding, image.shape[:2]
        if pad > DEFAULT_SHIFT and 2 * pad >= min(height, width):
            raise ValueError(
                "RandomCrop: its argument is the largest shift, not the size of the result, and a "
                f"shift of {pad} would blank half or more of a {height}x{width} image; "
                "give a few pixels"
            )
        top, left = pad + np.random.randint(-pad, pad + 1, size=2)
        padded = np.zeros((height + 2 * pad, width + 2 * pad, *image.shape[2:]), image.dtype)
        padded[pad : pad + height, pad : pad + width] = image
        return padded[top : top + height, left : left + width]
