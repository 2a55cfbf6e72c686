"""TrivialAugment (Müller and Hutter, 2021), for PIL images."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from needle.torch.factories import linspace
from needle.torch.nn import Module
from needle.torch.vision.transforms import functional as F
from needle.torch.vision.transforms.transforms import offset
from needle.utils.installation import require


@dataclass(eq=False)
class TrivialAugmentWide(Module):
    """Applies one of 14 changes, at a random strength."""

    num_magnitude_bins: int = 31
    interpolation: Any = F.InterpolationMode.NEAREST
    fill: Any = None

    def _magnitude(self, weakest: float, strongest: float) -> float:
        bins = self.num_magnitude_bins
        return float(linspace(weakest, strongest, bins)[offset(bins - 1)])

    def _signed(self, strongest: float) -> float:
        return self._magnitude(0, strongest) * (-1 if offset(1) else 1)

    def _affine(self, img: Any, *rows: float) -> Any:
        """The two rows give the place in `img` that each pixel comes from."""
        method = require("PIL.Image", "images").Transform.AFFINE
        resample, color = F.pillow_filter(self.interpolation), F.pillow_color(img, self.fill)
        return img.transform(img.size, method, rows, resample, fillcolor=color)

    def forward(self, img: Any) -> Any:
        if not F.is_pil(img):
            raise TypeError("TrivialAugmentWide takes a PIL image here; put it before ToTensor")
        ops, enhance = require("PIL.ImageOps", "images"), require("PIL.ImageEnhance", "images")

        def enhanced(kind: Any) -> Any:
            return kind(img).enhance(1 + self._signed(0.99))

        changes: list[Any] = [
            lambda: img,
            lambda: self._affine(img, 1, self._signed(0.99), 0, 0, 1, 0),
            lambda: self._affine(img, 1, 0, 0, self._signed(0.99), 1, 0),
            lambda: self._affine(img, 1, 0, -int(self._signed(32)), 0, 1, 0),
            lambda: self._affine(img, 1, 0, 0, 0, 1, -int(self._signed(32))),
            lambda: F.rotate(img, self._signed(135), self.interpolation, fill=self.fill),
            partial(enhanced, enhance.Brightness),
            partial(enhanced, enhance.Color),
            partial(enhanced, enhance.Contrast),
            partial(enhanced, enhance.Sharpness),
            lambda: ops.posterize(img, 8 - round(self._magnitude(0, 6))),
            lambda: ops.solarize(img, self._magnitude(255, 0)),
            lambda: ops.autocontrast(img),
            lambda: ops.equalize(img),
        ]
        return changes[offset(len(changes) - 1)]()
