"""Grids of images."""

from typing import Any

import numpy as np

import needle as ndl
from needle.torch.absent import explain_missing_names
from needle.torch.tensors import Tensor, as_tensor
from needle.utils.installation import require

__all__ = ["make_grid", "save_image"]
explain_missing_names(__name__)


def make_grid(
    tensor: Any,
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Lay (n, channels, height, width) images out in rows of `nrow`. Grey ones become RGB."""
    images = np.array((ndl.stack(tensor) if isinstance(tensor, list) else tensor).detach(), ndmin=4)
    if normalize and images.dtype.kind != "f":
        raise TypeError(f"make_grid: normalize takes floats, not {images.dtype}; use float()")
    if images.shape[1] == 1:
        images = images.repeat(3, axis=1)
    for part in (images if scale_each else [images]) if normalize else ():
        low, high = value_range or (part.min(), part.max())
        part[...] = (part.clip(low, high) - low) / max(high - low, 1e-5)
    if len(images) == 1:
        return as_tensor(images[0])
    n, channels, height, width = images.shape
    columns, down, across = min(nrow, n), height + padding, width + padding
    shape = channels, -(-n // columns) * down + padding, columns * across + padding
    grid = np.full(shape, pad_value, images.dtype)
    for i, image in enumerate(images):
        top, left = i // columns * down + padding, i % columns * across + padding
        grid[:, top : top + height, left : left + width] = image
    return as_tensor(grid)


def save_image(tensor: Any, fp: Any, format: str | None = None, **grid: Any) -> None:
    """Write `make_grid(tensor, **grid)`, whose values run from 0 to 1, to an image file."""
    image = make_grid(tensor, **grid)
    if not image.is_floating_point():
        raise TypeError(f"save_image takes floats from 0 to 1, not {image.dtype}")
    pixels = (image.numpy() * 255 + 0.5).clip(0, 255).astype(np.uint8)
    require("PIL.Image", "images").fromarray(pixels.transpose(1, 2, 0)).save(fp, format)
