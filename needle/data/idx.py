"""MNIST, and other sets of images in its IDX format."""

import gzip
import math
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from needle.backend import HostArray
from needle.data.datasets import Dataset, batch
from needle.data.folders import find_idx_files

File = str | os.PathLike[str]

MAGIC = {"images": 2051, "labels": 2049}  # unsigned bytes, on 3 axes and on 1
MAX_BYTES = 1 << 30


def read_idx(path: File, kind: str) -> HostArray:
    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw

        def take(count: int, what: str) -> bytearray:
            data = bytearray()  # grown as it is read, since a header can claim any size
            while chunk := stream.read(min(count - len(data), 1 << 20)):
                data += chunk
            if len(data) < count:
                raise ValueError(f"{path} is truncated: {what} has {len(data)} of {count} bytes")
            return data

        try:
            if (magic := int.from_bytes(take(4, "the magic number"), "big")) != MAGIC[kind]:
                raise ValueError(
                    f"{path} is not an IDX file of {kind}: its magic number is {magic}, "
                    f"and {MAGIC[kind]} was expected (2051 for images, 2049 for labels)"
                )
            shape = np.frombuffer(take(4 * (magic % 256), "the header"), ">u4").tolist()
            if math.prod(max(n, 1) for n in shape) > MAX_BYTES:
                raise ValueError(f"{path} claims the size {shape}, past the limit of 1 GiB")
            body = take(math.prod(shape), f"the body, of size {shape},")
            if stream.read(1):
                raise ValueError(f"{path} goes on past the size {shape} that its header gives")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a truncated or damaged gzip file: {error}") from error
    return np.frombuffer(body, np.uint8).reshape(shape)


def _read_pair(image_file: File, label_file: File) -> tuple[HostArray, HostArray]:
    images, labels = read_idx(image_file, "images"), read_idx(label_file, "labels")
    if len(images) != len(labels):
        raise ValueError(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels"
        )
    return np.divide(images, 255, dtype=np.float32), labels


def _flattened(images: HostArray) -> HostArray:
    return images.reshape(len(images), math.prod(images.shape[1:]))


def parse_mnist(image_filename: File, label_filename: File) -> tuple[HostArray, HostArray]:
    """Read IDX files, gzipped or not: float32 (n, 784) pixels in [0, 1], and uint8 labels."""
    images, labels = _read_pair(image_filename, label_filename)
    return _flattened(images), labels


def load_mnist(folder: File | None = None) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """Return training images and labels, then test images and labels, as `parse_mnist` does.

    By default they are the MNIST that ships with needle. `folder` holds another set, at most two
    folders down. If it holds several, give the path of one of the chosen set's files instead.
    """
    files = find_idx_files(Path(__file__).parent / "mnist" if folder is None else Path(folder))
    train, test = (parse_mnist(*pair) for pair in files)
    if train[0].shape[1] != test[0].shape[1]:
        raise ValueError(
            f"the images of {files[0][0]} have {train[0].shape[1]} pixels, "
            f"but those of {files[1][0]} have {test[0].shape[1]}"
        )
    return *train, *test


class MNISTDataset(Dataset):
    """Items are a (784,) image in [0, 1] and its label. `transforms` see it as (28, 28, 1)."""

    def __init__(
        self,
        image_file: File,
        label_file: File,
        transforms: Sequence[Callable[[HostArray], HostArray]] | None = None,
    ) -> None:
        images, self.labels = _read_pair(image_file, label_file)
        self.images, self.image_shape = _flattened(images), (*images.shape[1:], 1)
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.labels)

    def _transformed(self, pixels: HostArray) -> HostArray:
        image = pixels.reshape(self.image_shape).copy()
        for transform in self.transforms or ():
            image = transform(image)
        return image.reshape(-1)

    def __getitem__(self, index: Any) -> tuple[HostArray, Any]:
        images = self.images[index]
        if self.transforms and images.size:
            images = np.apply_along_axis(self._transformed, -1, images)
        return images, self.labels[index]

    def _batch(self, indices: HostArray) -> Any:
        return (
            None if self.transforms else (batch(self.images, indices), batch(self.labels, indices))
        )
