"""Resizes and rotates tensors. numpy finds each pixel's sources, and tensor ops gather them."""

import functools
import math
from typing import Any

import numpy as np

from needle.autograd.precision import autocast
from needle.backend import HostArray
from needle.torch.absent import lacks
from needle.torch.functions import cat, where
from needle.torch.tensors import as_tensor

ROWS_IN_A_PRODUCT = 32


def floating(x: Any) -> Any:
    return x if x.is_floating_point() else x.float()


def _rounded_like(img: Any, x: Any) -> Any:
    if img.is_floating_point():
        return x
    return (x.clamp(0, 255) if img.dtype == np.uint8 else x).round().to(img.dtype)


@functools.lru_cache(maxsize=64)
def _taps(old: int, new: int, mode: str, antialias: bool) -> tuple[HostArray, HostArray]:
    """The (taps, new) sources of each pixel along an axis, and their weights.

    To antialias, the filter widens by the factor by which the image shrinks.
    """
    if mode not in ("bilinear", "bicubic"):
        raise NotImplementedError(lacks(f"{mode} resizing of a tensor") + "; resize a PIL image")
    width = max(old / new, 1) if antialias else 1
    radius = width * (1 if mode == "bilinear" else 2)
    centers = (np.arange(new) + 0.5) * (old / new)
    sources = (
        np.floor(centers - radius + 0.5).astype(int) + np.arange(math.ceil(2 * radius))[:, None]
    )
    t = np.abs(sources + 0.5 - centers) / width
    if mode == "bilinear":
        weights = np.maximum(1 - t, 0)
    else:  # Keys' cubic, with Pillow's constant or with OpenCV's
        a = -0.5 if antialias else -0.75
        near, far = (a + 2) * t**3 - (a + 3) * t**2 + 1, a * (t - 1) * (t - 2) ** 2
        weights = np.where(t < 1, near, far) * (t < 2)
    if antialias:  # which drops what lies past the edge, where the other repeats the edge
        weights *= (sources >= 0) & (sources < old)
    return sources.clip(0, old - 1), weights / weights.sum(0)


def _mix_rows(x: Any, sources: HostArray, weights: HostArray) -> Any:
    return (x[..., sources, :] * as_tensor(weights[..., None], x.dtype, x.device)).sum(-3)


def _mix_rows_by_products(x: Any, sources: HostArray, weights: HostArray) -> Any:
    """Faster, but an infinity would spread. A few rows at a time keep the matrices dense."""
    parts = []
    for first in range(0, sources.shape[1], ROWS_IN_A_PRODUCT):
        places, values = (a[:, first : first + ROWS_IN_A_PRODUCT] for a in (sources, weights))
        low, high, rows = places.min(), places.max() + 1, np.arange(places.shape[1])
        np.add.at(matrix := np.zeros((len(rows), high - low)), (rows, places - low), values)
        parts.append(as_tensor(matrix, x.dtype, x.device) @ x[..., low:high, :])
    return cat(parts, -2)


def _fixed_point(weights: HostArray) -> HostArray:
    """Rounded to as many binary places as let the largest fit in an int16."""
    unit = 2.0 ** min(math.floor(math.log2((2**15 - 0.5) / weights.max())), 22)
    return np.trunc(weights * unit + np.copysign(0.5, weights)) / unit


def resize(img: Any, size: Any, mode: str, antialias: bool, in_bytes: bool = False) -> Any:
    """Columns first, then rows. `in_bytes` rounds as PyTorch's uint8 kernel does, after each."""
    is_nearest = mode.startswith("nearest")
    x = img if is_nearest else img.double() if in_bytes else floating(img)
    for new in reversed(size):
        x, old = x.mT, x.shape[-1]
        if is_nearest:
            places = np.arange(new, dtype=np.float32) + (0.5 if mode == "nearest-exact" else 0)
            x = x[..., np.minimum((places * np.float32(old / new)).astype(int), old - 1), :]
        elif new != old:
            sources, weights = _taps(old, new, mode, antialias)
            mix = _mix_rows if img.is_floating_point() else autocast(False)(_mix_rows_by_products)
            x = mix(x, sources, _fixed_point(weights) if in_bytes else weights)
            x = (x + 0.5).floor().clamp(0, 255) if in_bytes else x
    return x if is_nearest else _rounded_like(img, x)


def _rotated_grid(size: HostArray, angle: float, expand: bool, center: Any) -> HostArray:
    """Where in an image of this (width, height) each pixel of the result lies, as x and y.

    The steps and their precision are torchvision's, so that ties go to the same pixel.
    """
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    turn, half = np.array([[cos, sin], [-sin, cos]]), size / 2
    pivot = np.zeros(2) if center is None else np.subtract(center, half)
    affine = np.vstack([turn, pivot - pivot @ turn]).astype(size.dtype)
    if expand:
        corners = np.array([[x, y, 1] for x in (-half[0], half[0]) for y in (-half[1], half[1])])
        corners = np.trunc((corners.astype(size.dtype) @ affine + half) / 1e-4) * 1e-4
        size = np.ceil(corners.max(0)) - np.floor(corners.min(0))
    x, y = (np.arange(n, dtype=size.dtype) - (n - 1) / 2 for n in size)
    per_x, per_y, origin = (affine / half)[..., None, None]
    return (x * per_x + y[:, None] * per_y + origin + 1) * half[:, None, None] - 0.5


def rotate(img: Any, angle: float, mode: str, expand: bool, center: Any, fill: Any) -> Any:
    if mode not in ("nearest", "bilinear"):
        raise ValueError(f"rotate: a tensor's interpolation is nearest or bilinear, not {mode}")
    values, (height, width) = floating(img), img.shape[-2:]
    x, y = _rotated_grid(np.array([width, height], values.dtype), angle, expand, center)
    if mode == "nearest":
        columns, rows, weights = np.rint(x)[None], np.rint(y)[None], np.ones((1, *x.shape))
    else:
        right, down = np.indices((2, 2)).reshape(2, 4, 1, 1)
        columns, rows = np.floor(x) + right, np.floor(y) + down
        weights = (1 - np.abs(x - columns)) * (1 - np.abs(y - rows))
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    sources = values.flatten(-2)[..., (rows.astype(int) * width + columns.astype(int)) * inside]
    shares = as_tensor(weights * inside, values.dtype, img.device)
    result = (where(as_tensor(inside, device=img.device), sources, 0) * shares).sum(-3)
    if fill is not None:
        covered, fill = shares.sum(0), as_tensor(fill, values.dtype, img.device).reshape(-1, 1, 1)
        result = result * covered + (1 - covered) * fill
    return _rounded_like(img, result)
