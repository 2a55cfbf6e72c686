"""Image files as uint8 tensors of (channels, height, width)."""

from enum import Enum
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from needle.torch.absent import explain_missing_names, lacks
from needle.torch.tensors import Tensor, as_tensor
from needle.torch.vision.transforms.functional import pil_to_tensor
from needle.utils.installation import require

__all__ = ["ImageReadMode", "decode_image", "read_file", "read_image"]
explain_missing_names(__name__)


class ImageReadMode(Enum):
    UNCHANGED = 0
    GRAY = 1
    GRAY_ALPHA = 2
    RGB = 3
    RGB_ALPHA = RGBA = 4


_PILLOW_MODES = None, "L", "LA", "RGB", "RGBA"
_PNG_BIT_DEPTH = 24  # the byte that holds it


def read_file(path: Any) -> Tensor:
    return as_tensor(np.fromfile(path, np.uint8))


def _decode(data: bytes, mode: ImageReadMode) -> Any:
    image = require("PIL.Image", "images").open(
        BytesIO(data), formats=["JPEG", "PNG", "GIF", "WEBP"]
    )
    wanted = _PILLOW_MODES[mode.value] or {"1": "L"}.get(image.mode, image.mode)
    if image.format == "PNG" and data[_PNG_BIT_DEPTH] == 16:
        raise NotImplementedError(lacks("16-bit images") + "; open this one with Pillow")
    if image.format in ("GIF", "WEBP") and image.is_animated:
        raise NotImplementedError(lacks("animations") + "; open this one with Pillow")
    if wanted == "CMYK":
        raise NotImplementedError(lacks("CMYK images") + "; pass mode='RGB'")
    if image.format == "GIF":  # torchvision ignores the mode for it, and a grey one for WebP
        wanted = "RGB"
    elif image.format == "WEBP" and wanted in ("L", "LA"):
        wanted = image.mode
    image.draft(wanted, None)  # a JPEG has its grey levels already
    return image.convert(wanted)


def decode_image(
    input: Any, mode: Any = ImageReadMode.UNCHANGED, apply_exif_orientation: bool = False
) -> Tensor:
    """`input` is the path of a JPEG, PNG, GIF or WebP file, or a tensor of its bytes."""
    is_path = not isinstance(input, Tensor)
    data = Path(input).read_bytes() if is_path else input.numpy().tobytes()
    try:
        image = _decode(data, ImageReadMode[mode.upper()] if isinstance(mode, str) else mode)
    except OSError as error:
        name = input if is_path else "these bytes"
        raise RuntimeError(f"cannot read {name} as JPEG, PNG, GIF or WebP: {error}") from error
    if apply_exif_orientation:
        image = require("PIL.ImageOps", "images").exif_transpose(image)
    return pil_to_tensor(image)


def read_image(
    path: Any, mode: Any = ImageReadMode.UNCHANGED, apply_exif_orientation: bool = False
) -> Tensor:
    return decode_image(path, mode, apply_exif_orientation)
