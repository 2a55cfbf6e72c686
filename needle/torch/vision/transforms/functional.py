"""Each function takes a PIL image, which Pillow transforms, or a tensor, and returns the same."""

from enum import Enum
from typing import Any

import numpy as np

from needle.backend import HostArray
from needle.torch.absent import explain_missing_names
from needle.torch.functions import where
from needle.torch.nn import functional as F
from needle.torch.settings import get_default_dtype
from needle.torch.tensors import Tensor, as_tensor
from needle.torch.vision.transforms import resampling
from needle.utils.installation import require

__all__ = [
    "InterpolationMode", "adjust_brightness", "adjust_contrast", "adjust_hue", "adjust_saturation",
    "center_crop", "convert_image_dtype", "crop", "get_dimensions", "get_image_size", "hflip",
    "normalize", "pad", "pil_to_tensor", "resize", "resized_crop", "rgb_to_grayscale", "rotate",
    "to_grayscale", "to_pil_image", "to_tensor", "vflip",
]  # fmt: skip
explain_missing_names(__name__)

_PILLOW_FILTERS = "nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"  # by their numbers
_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "symmetric": None}


class InterpolationMode(Enum):
    """Where one is expected, its value or Pillow's constant will also do."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


def mode_name(interpolation: Any) -> str:
    is_pillows = isinstance(interpolation, int)
    return _PILLOW_FILTERS[interpolation] if is_pillows else InterpolationMode(interpolation).value


def pillow_filter(interpolation: Any) -> int:
    return _PILLOW_FILTERS.index(mode_name(interpolation).removesuffix("-exact"))


def _pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "images")


def is_pil(img: Any) -> bool:
    return hasattr(type(img), "getbands")


def _is_tensor(img: Any) -> bool:
    """False for a PIL image. Anything else raises."""
    if not (isinstance(img, Tensor) or is_pil(img)):
        raise TypeError(
            f"this transform takes a PIL image or a tensor, not {type(img).__name__}; "
            "for an array, put ToPILImage() or ToTensor() first"
        )
    return isinstance(img, Tensor)


def get_dimensions(img: Any) -> list[int]:
    """The channels, the height and the width."""
    return [1, *img.shape][-3:] if _is_tensor(img) else [len(img.getbands()), img.height, img.width]


def get_image_size(img: Any) -> list[int]:
    """The width and the height."""
    return get_dimensions(img)[:0:-1]


def pair(size: Any) -> tuple[int, int]:
    if np.size(size) not in (1, 2):
        raise ValueError(f"a size is one number or (height, width), not {size}")
    height, width = np.broadcast_to(size, 2)
    return int(height), int(width)


# Conversions


def _planes(images: HostArray) -> HostArray:
    if images.ndim not in (3, 4):
        raise ValueError(f"an image is (height, width[, channels]), not {images.shape[1:]}")
    return images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)


def channels_first(images: HostArray) -> Tensor:
    """(n, height, width) or (n, height, width, channels) -> (n, channels, height, width)."""
    return as_tensor(np.ascontiguousarray(_planes(images)))


def scaled_channels_first(images: HostArray) -> Tensor:
    """`channels_first`, which also scales uint8 to [0, 1]."""
    if images.dtype != np.uint8:
        return channels_first(images)
    return as_tensor(
        np.divide(_planes(images), 255, dtype=np.dtype(get_default_dtype()), order="C")
    )


def to_tensor(pic: Any) -> Tensor:
    """A PIL image or an array, with its channels first, and uint8 scaled to [0, 1]."""
    if is_pil(pic):
        if pic.mode.startswith("I;") and pic.mode != "I;16":
            raise TypeError(f"ToTensor cannot read the mode {pic.mode}; use convert('I')")
        signed = np.int16 if pic.mode == "I;16" else None  # as torchvision has it
        pic = np.array(pic.convert("L") if pic.mode == "1" else pic, signed)
    if not isinstance(pic, np.ndarray):
        raise TypeError(f"ToTensor takes a PIL image or an array, not {type(pic).__name__}")
    return scaled_channels_first(pic[None])[0]


def pil_to_tensor(pic: Any) -> Tensor:
    """The pixels with their channels first, and not scaled."""
    if not is_pil(pic):
        raise TypeError(f"pil_to_tensor takes a PIL image, not {type(pic).__name__}")
    pixels = np.array(pic.convert("L")) > 0 if pic.mode == "1" else np.array(pic)
    return as_tensor(_planes(pixels[None])[0])


def to_pil_image(pic: Any, mode: str | None = None) -> Any:
    """From a tensor with its channels first, or an array with them last. Floats are in [0, 1]."""
    if isinstance(pic, Tensor):
        pic = (pic.permute(1, 2, 0) if pic.ndim == 3 else pic).numpy(force=True)
    if not isinstance(pic, np.ndarray):
        raise TypeError(f"ToPILImage takes a tensor or an array, not {type(pic).__name__}")
    if pic.ndim not in (2, 3) or np.atleast_3d(pic).shape[2] > 4:
        raise ValueError(f"ToPILImage takes one image of up to 4 channels, not {pic.shape}")
    if pic.dtype.kind == "f" and mode != "F":
        pic = (pic * 255).astype(np.uint8)
    pic = pic.view(np.uint16) if pic.dtype == np.int16 else pic
    image = _pillow().fromarray(pic[..., 0] if pic.shape[2:] == (1,) else pic)
    if mode in (None, image.mode):
        return image
    if (image.mode, mode) not in [("RGB", "YCbCr"), ("RGB", "HSV"), ("RGBA", "CMYK")]:
        raise ValueError(f"ToPILImage: these pixels have the mode {image.mode}, and not {mode}")
    return _pillow().frombytes(mode, image.size, image.tobytes())


def _white(dtype: Any) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def convert_image_dtype(image: Any, dtype: Any = np.dtype(np.float32)) -> Any:  # noqa: B008
    """Rescale as well, between [0, 1] for floats and [0, the largest value] for integers."""
    if not isinstance(image, Tensor):
        raise TypeError(f"convert_image_dtype takes a tensor, not {type(image).__name__}")
    old, new = _white(image.dtype), _white(dtype)
    if old == new:
        return image.to(dtype)
    if dtype.kind == "f":
        return image.to(dtype) / old
    if image.is_floating_point():
        if dtype.itemsize >= image.dtype.itemsize:
            raise RuntimeError(f"{image.dtype} has too few digits to be scaled to {dtype}")
        return (image * (new + 0.999)).to(dtype)
    if old > new:
        return (image // ((old + 1) // (new + 1))).to(dtype)
    return image.to(dtype) * ((new + 1) // (old + 1))


def normalize(tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    """(x - mean) / std, with a number for each channel or one for all."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"Normalize takes a tensor, not {type(tensor).__name__}; put ToTensor first"
        )
    if not tensor.is_floating_point():
        raise TypeError(f"Normalize takes floats, not {tensor.dtype}; use float()")
    if not np.all(std.tolist() if isinstance(std, Tensor) else std):
        raise ValueError(f"Normalize cannot divide by the std {std}")
    mean, std = (as_tensor(x, tensor.dtype, tensor.device) for x in (mean, std))
    mean, std = (x.reshape(-1, 1, 1) if x.ndim < 2 else x for x in (mean, std))
    if tensor.ndim < 3 or np.broadcast_shapes(tensor.shape, mean.shape, std.shape) != tensor.shape:
        raise ValueError(
            f"Normalize: {mean.numel()} means and {std.numel()} stds do not fit the shape "
            f"{tuple(tensor.shape)}, of {get_dimensions(tensor)[0]} channels"
        )
    return tensor.sub_(mean).div_(std) if inplace else (tensor - mean) / std


# Geometry


def hflip(img: Any) -> Any:
    return img.flip(-1) if _is_tensor(img) else _pillow("ImageOps").mirror(img)


def vflip(img: Any) -> Any:
    return img.flip(-2) if _is_tensor(img) else _pillow("ImageOps").flip(img)


def crop(img: Any, top: int, left: int, height: int, width: int) -> Any:
    """What lies outside the image is zero."""
    top, left, bottom, right = map(int, (top, left, top + height, left + width))
    if not _is_tensor(img):
        return img.crop((left, top, right, bottom))
    _, rows, columns = get_dimensions(img)
    if min(top, left, rows - bottom, columns - right) >= 0:
        return img[..., top:bottom, left:right]
    return pad(img, (-left, -top, right - columns, bottom - rows))


def center_crop(img: Any, output_size: Any) -> Any:
    size = pair(output_size)
    spare = [old - new for old, new in zip(get_dimensions(img)[1:], size, strict=True)]
    top, left = (round(n / 2) if n > 0 else int(n / 2) for n in spare)
    return crop(img, top, left, *size)


def pillow_color(img: Any, fill: Any) -> Any:
    """`fill` as Pillow takes it. One number is for every channel."""
    values = np.broadcast_to(0 if fill is None else fill, len(img.getbands()))
    color = values.astype(float if img.mode == "F" else int).tolist()
    return tuple(color) if len(color) > 1 else color[0]


def pad(img: Any, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> Any:
    """`padding` is (left, top, right, bottom), or repeats to give that. A negative one crops."""
    if np.size(padding) not in (1, 2, 4) or padding_mode not in _PAD_MODES:
        raise ValueError(
            f"pad takes 1, 2 or 4 widths and a mode of {list(_PAD_MODES)}, "
            f"not {padding} and {padding_mode!r}"
        )
    left, top, right, bottom = sides = np.resize(padding, 4).tolist()
    _, height, width = get_dimensions(img)
    if _is_tensor(img) and (mode := _PAD_MODES[padding_mode]):
        padded = F.pad(img, widths := (left, right, top, bottom), mode)
        if mode != "constant" or not np.any(fill):
            return padded
        inside = F.pad(img.new_ones(height, width), widths) > 0
        return where(inside, padded, as_tensor(fill, img.dtype, img.device).reshape(-1, 1, 1))
    if padding_mode == "constant":
        padded = _pillow("ImageOps").expand(img, tuple(sides), pillow_color(img, fill))
    else:
        rows = _padded_range(height, top, bottom, padding_mode)
        columns = _padded_range(width, left, right, padding_mode)
        if _is_tensor(img):
            return img[..., rows, :][..., columns]
        padded = _pillow().fromarray(np.asarray(img)[rows][:, columns])
    if img.mode == "P":
        padded.putpalette(img.getpalette())
    return padded


def _padded_range(n: int, before: int, after: int, mode: Any) -> HostArray:
    kept = np.arange(max(-before, 0), n + min(after, 0))
    return np.pad(kept, (max(before, 0), max(after, 0)), mode)


def resized_size(img: Any, size: Any, max_size: int | None) -> list[int]:
    old, new = get_dimensions(img)[1:], list(pair(size))
    if max_size is not None and (np.size(size) == 2 or max_size <= new[0]):
        raise ValueError(f"resize: with max_size={max_size}, size must be one smaller number")
    if np.size(size) == 1:
        new = [new[0] * side // min(old) for side in old]
    if max_size is not None and max(new) > max_size:
        new = [max_size * side // max(new) for side in new]
    if min(new) < 1:
        raise ValueError(f"resize: an image of {old} pixels would become {new}")
    return new


def resize(
    img: Any,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """To (height, width), or given one number so that the shorter side has that size.

    Pillow always antialiases, and takes the nearest pixel in a palette image, such as a mask.
    """
    if (size := resized_size(img, size, max_size)) == get_dimensions(img)[1:]:
        return img
    if _is_tensor(img):
        return resampling.resize(img, size, mode_name(interpolation), bool(antialias))
    return img.resize(tuple(size[::-1]), pillow_filter(interpolation))


def resized_crop(
    img: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Any:
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def rotate(
    img: Any,
    angle: float,
    interpolation: Any = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Any = None,
    fill: Any = None,
) -> Any:
    """Counterclockwise, in degrees. `center` is (x, y), from the top left corner."""
    if _is_tensor(img):
        return resampling.rotate(img, angle, mode_name(interpolation), expand, center, fill)
    color = pillow_color(img, fill)
    return img.rotate(angle, pillow_filter(interpolation), expand, center, fillcolor=color)


# Color


def _is_grey(img: Tensor) -> bool:
    if (channels := get_dimensions(img)[0]) not in (1, 3):
        raise TypeError(f"this transform takes 1 or 3 channels, not {channels}")
    return channels == 1


def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    if num_output_channels not in (1, 3):
        raise ValueError(f"num_output_channels is 1 or 3, not {num_output_channels}")
    if not _is_tensor(img):
        return img.convert("L").convert("L" if num_output_channels == 1 else "RGB")
    if _is_grey(img):  # it keeps its one channel, as in torchvision
        return img.clone()
    red, green, blue = img.split(1, -3)
    grey = (0.2989 * red + 0.587 * green + 0.114 * blue).to(img.dtype)
    return grey if num_output_channels == 1 else grey.expand(img.shape)


to_grayscale = rgb_to_grayscale


def _blend(img: Tensor, other: Any, factor: float) -> Tensor:
    """A factor of 0 gives `other`, 1 gives the image, and a larger one goes past it."""
    if (factor := float(factor)) < 0:
        raise ValueError(f"the factor must be from 0 up, not {factor}")
    return (factor * img + (1 - factor) * other).clamp(0, _white(img.dtype)).to(img.dtype)


def adjust_brightness(img: Any, brightness_factor: float) -> Any:
    if not _is_tensor(img):
        return _pillow("ImageEnhance").Brightness(img).enhance(brightness_factor)
    return _blend(img, 0, brightness_factor)


def adjust_contrast(img: Any, contrast_factor: float) -> Any:
    if not _is_tensor(img):
        return _pillow("ImageEnhance").Contrast(img).enhance(contrast_factor)
    grey = resampling.floating(rgb_to_grayscale(img))
    return _blend(img, grey.mean((-3, -2, -1), keepdim=True), contrast_factor)


def adjust_saturation(img: Any, saturation_factor: float) -> Any:
    if not _is_tensor(img):
        return _pillow("ImageEnhance").Color(img).enhance(saturation_factor)
    return img if _is_grey(img) else _blend(img, rgb_to_grayscale(img), saturation_factor)


def _turn_hue(img: Any, turns: float) -> Any:
    """Through HSV, in which a hue counts sixths of a turn from red. The image is in [0, 1]."""
    red, green, blue = img.split(1, -3)
    value = img.amax(-3, keepdim=True)
    chroma = value - img.amin(-3, keepdim=True)
    past_red = where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = where(red == value, green - blue, past_red) / where(chroma == 0, 1, chroma)
    phase = (hue + 6 * turns + img.new_tensor([5, 3, 1]).reshape(3, 1, 1)) % 6
    drop = (2 - (phase - 2).abs()).clamp(0, 1)
    return where(drop > 0, (value - chroma * drop).clamp(0, 1), value)


def adjust_hue(img: Any, hue_factor: float) -> Any:
    """Turn each color by this fraction of the color wheel."""
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"hue_factor must be from -0.5 to 0.5, not {hue_factor}")
    if _is_tensor(img):
        if _is_grey(img):
            return img
        return convert_image_dtype(_turn_hue(convert_image_dtype(img), hue_factor), img.dtype)
    if img.mode in ("1", "L", "I", "F"):
        return img
    levels = list(range(256))
    hues = [(level + int(hue_factor * 255)) % 256 for level in levels]
    return img.convert("HSV").point(hues + levels + levels).convert(img.mode)
