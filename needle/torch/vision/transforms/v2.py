"""The same transforms, for a sample: any tuples, lists and dicts of images and other things."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from needle.torch.absent import explain_missing_names, lacks
from needle.torch.tensors import Tensor
from needle.torch.vision.transforms import functional as F
from needle.torch.vision.transforms import resampling
from needle.torch.vision.transforms import transforms as v1
from needle.torch.vision.transforms.functional import InterpolationMode
from needle.utils import trees

__all__ = [
    "CenterCrop", "ColorJitter", "Compose", "Grayscale", "InterpolationMode", "Lambda", "Normalize",
    "Pad", "RandomCrop", "RandomHorizontalFlip", "RandomResizedCrop", "RandomRotation",
    "RandomVerticalFlip", "Resize", "ToDtype", "ToImage", "ToPILImage", "ToTensor", "Transform",
]  # fmt: skip
explain_missing_names(__name__)


class Transform(v1.Transform):
    """Transforms every PIL image of a sample alike, or if there is none, its first tensor."""

    def _takes(self, x: Any) -> bool:
        return isinstance(x, Tensor) or F.is_pil(x)

    def forward(self, *inputs: Any) -> Any:
        leaves = trees.leaves(sample := inputs if len(inputs) > 1 else inputs[0])
        tensors = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
        labels = tensors if any(map(F.is_pil, leaves)) else tensors[1:]
        if any(leaves[i].ndim > 2 for i in labels):  # torchvision would know it by its class
            raise NotImplementedError(
                lacks("torchvision.tv_tensors") + ", so a tensor that is an image must be its "
                "sample's only image and first tensor; transform PIL images, or join them with cat"
            )
        chosen = [i for i, x in enumerate(leaves) if self._takes(x) and i not in labels]
        params = self.make_params([leaves[i] for i in chosen])
        for i in chosen:
            leaves[i] = self.transform(leaves[i], params)
        return trees.with_leaves(sample, leaves)


@dataclass(eq=False)
class Compose(Transform):
    transforms: Sequence[Callable[..., Any]]

    def forward(self, *inputs: Any) -> Any:
        if len(inputs) == 1:
            return v1.Compose(self.transforms)(*inputs)
        for transform in self.transforms:
            inputs = transform(*inputs)
        return inputs


@dataclass(eq=False)
class Lambda(Transform):
    lambd: Callable[[Any], Any]

    def _takes(self, x: Any) -> bool:
        return True

    def transform(self, inpt: Any, params: Any) -> Any:
        return self.lambd(inpt)


@dataclass(eq=False)
class ToImage(Transform):
    """Makes a tensor with its channels first, and does not scale it."""

    def _takes(self, x: Any) -> bool:
        return isinstance(x, np.ndarray | Tensor) or F.is_pil(x)

    def transform(self, inpt: Any, params: Any) -> Any:
        if isinstance(inpt, Tensor):
            return inpt[None] if inpt.ndim == 2 else inpt
        return F.pil_to_tensor(inpt) if F.is_pil(inpt) else F.channels_first(inpt[None])[0]


@dataclass(eq=False)
class ToTensor(Transform):
    def _takes(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) or F.is_pil(x)

    def transform(self, inpt: Any, params: Any) -> Any:
        return F.to_tensor(inpt)


@dataclass(eq=False)
class ToPILImage(Transform):
    mode: str | None = None

    def _takes(self, x: Any) -> bool:
        return isinstance(x, np.ndarray | Tensor)

    def transform(self, inpt: Any, params: Any) -> Any:
        return F.to_pil_image(inpt, self.mode)


@dataclass(eq=False)
class ToDtype(Transform):
    dtype: Any
    scale: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.dtype, dict):
            raise NotImplementedError(lacks("torchvision.tv_tensors") + "; give ToDtype one dtype")

    def _takes(self, x: Any) -> bool:
        return isinstance(x, Tensor)

    def transform(self, inpt: Any, params: Any) -> Any:
        if self.scale and inpt.dtype == np.uint8 and self.dtype.kind == "f":
            return inpt.to(self.dtype) * (1 / 255)  # whose last bit differs from a division's
        return F.convert_image_dtype(inpt, self.dtype) if self.scale else inpt.to(self.dtype)


def _resize(img: Any, size: Any, interpolation: Any, max_size: Any, antialias: Any) -> Any:
    """v2 resizes a uint8 tensor in integers, where v1 converts it to floats."""
    if not (isinstance(img, Tensor) and img.dtype == np.uint8):
        return F.resize(img, size, interpolation, max_size, antialias)
    size, mode = F.resized_size(img, size, max_size), F.mode_name(interpolation)
    return resampling.resize(img, size, mode, bool(antialias), in_bytes=True)


class Resize(Transform, v1.Resize):
    _resize = staticmethod(_resize)


class RandomResizedCrop(Transform, v1.RandomResizedCrop):
    _resize = staticmethod(_resize)


class RandomCrop(Transform, v1.RandomCrop):
    """Unlike v1's, it pads once, and draws nothing for an axis with no pixel to spare."""

    def make_params(self, flat_inputs: list[Any]) -> Any:
        padding = np.resize(self.padding or 0, (2, 2))  # (left, top), (right, bottom)
        spare = F.get_image_size(v1.one_of(flat_inputs)) + padding.sum(0) - self.size[::-1]
        missing = (-spare).clip(0)
        if missing.any() and not self.pad_if_needed:
            raise ValueError(f"cannot crop {self.size} from a smaller image; pass pad_if_needed")
        top, left = (v1.offset(n) if n else 0 for n in np.abs(spare)[::-1].tolist())
        return (padding + missing).ravel(), top, left

    def transform(self, inpt: Any, params: Any) -> Any:
        padding, top, left = params
        padded = F.pad(inpt, padding, self.fill, self.padding_mode) if padding.any() else inpt
        return F.crop(padded, top, left, *self.size)


class RandomRotation(Transform, v1.RandomRotation):
    """Unlike v1's, it makes a quarter turn of a tensor exactly."""

    def transform(self, inpt: Any, params: float) -> Any:
        if isinstance(inpt, Tensor) and self.expand and self.center is None and params % 180 == 90:
            return inpt.mT.flip(-2 if params % 360 == 90 else -1)
        return F.rotate(inpt, params, self.interpolation, self.expand, self.center, self.fill)


class Grayscale(Transform, v1.Grayscale):
    """Unlike v1's, it can give three channels to a tensor that has one."""

    def transform(self, inpt: Any, params: Any) -> Any:
        grey = super().transform(inpt, params)
        if F.get_dimensions(grey)[0] == self.num_output_channels:
            return grey
        return grey.repeat_interleave(3, -3)


class CenterCrop(Transform, v1.CenterCrop): ...


class ColorJitter(Transform, v1.ColorJitter): ...


class Normalize(Transform, v1.Normalize): ...


class Pad(Transform, v1.Pad): ...


class RandomHorizontalFlip(Transform, v1.RandomHorizontalFlip): ...


class RandomVerticalFlip(Transform, v1.RandomVerticalFlip): ...
