"""MNIST, and other sets of images in its IDX format."""

import gzip
import math
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from needle.backend import HostArray
from needle.data.datasets import Dataset, batch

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
    """Read IDX files, gzipped or not, as float32 (n, 784) images in [0, 1] and uint8 labels."""
    images, labels = _read_pair(image_filename, label_filename)
    return _flattened(images), labels


def load_mnist(folder: File | None = None) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """Return (X, y, X_test, y_test): training and test data, in the form of `parse_mnist`.

    By default this is the MNIST that ships with needle. `folder` holds the four IDX files of
    another set, at most two folders down. If it holds several sets, give the path of one file of
    the set that you want.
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
    """A dataset of (image, label) pairs from MNIST's IDX files. An image is (784,), in [0, 1].

    `transforms` is a list of functions, which are applied in order to the image as (28, 28, 1).
    """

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

    def _can_batch(self) -> bool:
        return not self.transforms

    def _batch(self, indices: HostArray) -> Any:
        return batch(self.images, indices), batch(self.labels, indices)


_NAME = re.compile(r"(?P<prefix>\w.*)?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?")


def _set_of(file: Path) -> tuple[Path, str] | None:
    """The folder and the prefix, such as "emnist-letters-", that a set's files share."""
    if not (name := _NAME.fullmatch(file.name)) or not file.is_file():
        return None
    is_wrapped = _NAME.fullmatch(file.parent.name)  # Kaggle gives each file a folder of its name
    return file.parents[1] if is_wrapped else file.parent, name["prefix"] or ""


def _only_set(root: Path) -> tuple[Path, str]:
    for depths in [""], ["", "*/", "*/*/"]:
        files = sorted(file for depth in depths for file in root.glob(f"{depth}*-ubyte*"))
        sets = {found: file for file in files if (found := _set_of(file))}
        if (root, "") in sets:
            return root, ""
    if not sets:
        raise FileNotFoundError(
            f"no file like train-images-idx3-ubyte is in {root}, or up to two folders below it; "
            "if the set is in a zip or tar archive, unpack that first"
        )
    if len(sets) > 1:
        examples = ", ".join(map(str, sets.values()))
        raise ValueError(f"{root} holds {len(sets)} sets; choose by giving one file: {examples}")
    return next(iter(sets))


def _checksum(file: Path) -> bytes:
    """The CRC-32 of the uncompressed contents, which a gzip file stores in its trailer."""
    data = file.read_bytes()
    return data[-8:-4] if data[:2] == b"\x1f\x8b" else zlib.crc32(data).to_bytes(4, "little")


def _find(folder: Path, stems: list[str], suffix: str, given: Path) -> Path:
    """The file with one of these names. If several exist, prefer the one named like `given`."""
    names = [f"{s}{sep}{suffix}{end}" for s in stems for sep in "-." for end in (".gz", "")]
    paths = [folder / wrapper / name for wrapper in ("", *names) for name in names]
    if not (found := [path for path in paths if path.is_file()]):
        raise FileNotFoundError(
            f"{folder} lacks a file of its set, all four of which must be in one folder; "
            f"tried {', '.join(names)}"
        )
    # Label files are enough to tell datasets apart, and are small enough to compare.
    has_several_labels = "idx1" in suffix and len(found) > 1
    if has_several_labels and given.is_dir() and len(set(map(_checksum, found))) > 1:
        examples = ", ".join(map(str, found))
        raise ValueError(f"{folder} holds sets that differ; choose by giving one file: {examples}")

    def similarity(path: Path) -> tuple[bool, ...]:
        same_separator = (".idx" in path.name) == (".idx" in given.name)
        same_folder = (path.parent == folder) == (given.parent == folder)
        return same_separator, same_folder, path.name.endswith(".gz") == given.name.endswith(".gz")

    return max(found, key=similarity) if given.is_file() else found[0]


def find_idx_files(path: Path) -> list[tuple[Path, Path]]:
    """The training images and labels, then the test ones, of the set below or beside `path`."""
    if not path.exists():
        raise FileNotFoundError(f"there is no folder {path}")
    folder, prefix = _set_of(path) or _only_set(path)
    return [
        (
            _find(folder, [f"{prefix}{part}-images" for part in splits], "idx3-ubyte", path),
            _find(folder, [f"{prefix}{part}-labels" for part in splits], "idx1-ubyte", path),
        )
        for splits in (["train"], ["t10k", "test"])
    ]
