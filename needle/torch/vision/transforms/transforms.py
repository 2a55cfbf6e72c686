"""The transforms as classes. The random ones draw what torchvision's draw, in the same order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from needle.torch.absent import explain_missing_names
from needle.torch.factories import empty, rand, randint, randperm
from needle.torch.nn import Module
from needle.torch.vision.transforms import functional as F
from needle.torch.vision.transforms.functional import InterpolationMode

__all__ = [
    "CenterCrop", "ColorJitter", "Compose", "Grayscale", "InterpolationMode", "Lambda", "Normalize",
    "Pad", "RandomCrop", "RandomHorizontalFlip", "RandomResizedCrop", "RandomRotation",
    "RandomVerticalFlip", "Resize", "ToPILImage", "ToTensor",
]  # fmt: skip
explain_missing_names(__name__)

Box = tuple[int, int, int, int]  # top, left, height, width


# Draws go through tensors, so that jit sees them and does not replay one choice for ever.
def _uniform(low: float, high: float) -> float:
    return float(empty(1, dtype=np.float32).uniform_(low, high))


def offset(spare: int) -> int:
    return int(randint(spare + 1, (1,)))


def _range(name: str, value: Any, center: float, low: float, high: float) -> tuple[float, float]:
    """`value` is a range, or how far one reaches on each side of `center`."""
    start, end = (max(center - value, low), center + value) if np.ndim(value) == 0 else value
    if not low <= start <= end <= high:
        raise ValueError(f"{name}={value} must give a rising range within [{low}, {high}]")
    return float(start), float(end)


@dataclass(eq=False)
class Compose:
    transforms: Sequence[Callable[..., Any]]

    def __call__(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


@dataclass(eq=False)
class Lambda:
    lambd: Callable[[Any], Any]

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)


@dataclass(eq=False)
class ToTensor:
    """Puts the channels first, and scales uint8 to [0, 1]."""

    def __call__(self, pic: Any) -> Any:
        return F.to_tensor(pic)


@dataclass(eq=False)
class ToPILImage:
    mode: str | None = None

    def __call__(self, pic: Any) -> Any:
        return F.to_pil_image(pic, self.mode)


class Transform(Module):
    """Choosing is apart from applying, so that v2 can apply one choice to several images."""

    def make_params(self, flat_inputs: list[Any]) -> Any:
        return {}

    def transform(self, inpt: Any, params: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define transform")

    def forward(self, img: Any) -> Any:
        return self.transform(img, self.make_params([img]))


def one_of(images: list[Any]) -> Any:
    """An image whose size all of them have."""
    if len(sizes := {tuple(F.get_dimensions(img)[1:]) for img in images}) != 1:
        raise ValueError(f"a crop takes PIL images or tensors of one size, not of {sorted(sizes)}")
    return images[0]


@dataclass(eq=False)
class Normalize(Transform):
    mean: Any
    std: Any
    inplace: bool = False

    def transform(self, inpt: Any, params: Any) -> Any:
        return F.normalize(inpt, self.mean, self.std, self.inplace)


@dataclass(eq=False)
class Resize(Transform):
    size: Any
    interpolation: Any = InterpolationMode.BILINEAR
    max_size: int | None = None
    antialias: bool | None = True

    _resize: ClassVar[Any] = staticmethod(F.resize)

    def transform(self, inpt: Any, params: Any) -> Any:
        return self._resize(inpt, self.size, self.interpolation, self.max_size, self.antialias)


@dataclass(eq=False)
class Pad(Transform):
    padding: Any
    fill: Any = 0
    padding_mode: str = "constant"

    def transform(self, inpt: Any, params: Any) -> Any:
        return F.pad(inpt, self.padding, self.fill, self.padding_mode)


@dataclass(eq=False)
class CenterCrop(Transform):
    size: Any

    def transform(self, inpt: Any, params: Any) -> Any:
        return F.center_crop(inpt, self.size)


@dataclass(eq=False)
class RandomCrop(Transform):
    size: Any
    padding: Any = None
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        self.size = F.pair(self.size)

    @staticmethod
    def _spare(img: Any, size: Any) -> tuple[int, int]:
        _, height, width = F.get_dimensions(img)
        if size[0] > height or size[1] > width:
            raise ValueError(f"cannot crop {size} from an image of {height} by {width} pixels")
        return height - size[0], width - size[1]

    @staticmethod
    def get_params(img: Any, output_size: Any) -> Box:
        spare = RandomCrop._spare(img, output_size)
        top, left = map(offset, spare) if any(spare) else spare
        return top, left, output_size[0], output_size[1]

    def forward(self, img: Any) -> Any:
        if self.padding is not None:
            img = F.pad(img, self.padding, self.fill, self.padding_mode)
        if self.pad_if_needed:
            missing = np.subtract(self.size[::-1], F.get_image_size(img)).clip(0)
            img = F.pad(img, missing, self.fill, self.padding_mode)
        return F.crop(img, *self.get_params(img, self.size))


@dataclass(eq=False)
class RandomResizedCrop(Transform):
    """Crops a fraction `scale` of the area, whose width over height is in `ratio`, and resizes."""

    size: Any
    scale: Any = (0.08, 1.0)
    ratio: Any = (3 / 4, 4 / 3)
    interpolation: Any = InterpolationMode.BILINEAR
    antialias: bool | None = True

    _resize: ClassVar[Any] = staticmethod(F.resize)

    def __post_init__(self) -> None:
        self.size = F.pair(self.size)

    @staticmethod
    def get_params(img: Any, scale: Any, ratio: Any) -> Box:
        """After ten boxes that do not fit, it takes the largest in the center that does."""
        _, rows, columns = F.get_dimensions(img)
        low, high = (math.log(np.float32(x)) for x in ratio)
        for _ in range(10):
            area = rows * columns * _uniform(*scale)
            aspect = float(np.float32(math.exp(_uniform(low, high))))
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= rows and 0 < width <= columns:
                return offset(rows - height), offset(columns - width), height, width
        height, width = min(rows, round(columns / ratio[0])), min(columns, round(rows * ratio[1]))
        return (rows - height) // 2, (columns - width) // 2, height, width

    def make_params(self, flat_inputs: list[Any]) -> Box:
        return self.get_params(one_of(flat_inputs), self.scale, self.ratio)

    def transform(self, inpt: Any, params: Box) -> Any:
        part = F.crop(inpt, *params)
        return self._resize(part, self.size, self.interpolation, None, self.antialias)


@dataclass(eq=False)
class _RandomFlip(Transform):
    p: float = 0.5

    def make_params(self, flat_inputs: list[Any]) -> bool:
        return bool(rand(1) < self.p)


class RandomHorizontalFlip(_RandomFlip):
    def transform(self, inpt: Any, params: bool) -> Any:
        return F.hflip(inpt) if params else inpt


class RandomVerticalFlip(_RandomFlip):
    def transform(self, inpt: Any, params: bool) -> Any:
        return F.vflip(inpt) if params else inpt


@dataclass(eq=False)
class RandomRotation(Transform):
    degrees: Any
    interpolation: Any = InterpolationMode.NEAREST
    expand: bool = False
    center: Any = None
    fill: Any = 0

    def __post_init__(self) -> None:
        self.degrees = list(_range("degrees", self.degrees, 0, -math.inf, math.inf))

    @staticmethod
    def get_params(degrees: Any) -> float:
        return _uniform(*degrees)

    def make_params(self, flat_inputs: list[Any]) -> float:
        return self.get_params(self.degrees)

    def transform(self, inpt: Any, params: float) -> Any:
        fill = 0 if self.fill is None else self.fill
        return F.rotate(inpt, params, self.interpolation, self.expand, self.center, fill)


@dataclass(eq=False)
class Grayscale(Transform):
    num_output_channels: int = 1

    def transform(self, inpt: Any, params: Any) -> Any:
        return F.rgb_to_grayscale(inpt, self.num_output_channels)


@dataclass(eq=False)
class ColorJitter(Transform):
    """Makes the four adjustments in a random order. Each is a range, or a distance from none."""

    brightness: Any = 0
    contrast: Any = 0
    saturation: Any = 0
    hue: Any = 0

    def __post_init__(self) -> None:
        for name in "brightness", "contrast", "saturation", "hue":
            center, low, high = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            limits = _range(name, getattr(self, name) or 0, center, low, high)
            setattr(self, name, None if limits == (center, center) else limits)

    @staticmethod
    def get_params(brightness: Any, contrast: Any, saturation: Any, hue: Any) -> tuple[Any, ...]:
        """The order, then the four factors."""
        ranges = brightness, contrast, saturation, hue
        return randperm(4), *(None if x is None else _uniform(*x) for x in ranges)

    def make_params(self, flat_inputs: list[Any]) -> Any:
        return self.get_params(self.brightness, self.contrast, self.saturation, self.hue)

    def transform(self, inpt: Any, params: Any) -> Any:
        order, *factors = params
        adjust = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
        for i in order.tolist():
            if factors[i] is not None:
                inpt = adjust[i](inpt, factors[i])
        return inpt
