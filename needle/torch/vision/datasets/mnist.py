"""MNIST and Fashion-MNIST."""

from pathlib import Path
from typing import Any

import numpy as np

from needle.data import idx
from needle.torch.tensors import as_tensor
from needle.torch.vision.datasets.vision import ImagesInMemory
from needle.torch.vision.downloads import download

_DIGITS = "zero one two three four five six seven eight nine"
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


class MNIST(ImagesInMemory):
    """The files in root/MNIST/raw if there are any, and else the copy that ships with needle.

    A subclass reads the folder with its own name. It falls back to the bundled copy only if that
    folder does not exist and it names no other source.
    """

    classes: Any = [f"{digit} - {name}" for digit, name in enumerate(_DIGITS.split())]  # noqa: RUF012
    mirrors: Any = ()
    resources: Any = ()  # each file's name and MD5

    @property
    def raw_folder(self) -> str:
        return str(Path(self.root, type(self).__name__, "raw").expanduser())

    @property
    def train_data(self) -> Any:
        return self.data

    @property
    def train_labels(self) -> Any:
        return self.targets

    test_data, test_labels = train_data, train_labels  # all four are deprecated names

    def _is_bundled(self) -> bool:
        own, kind = Path(self.raw_folder), type(self)
        if kind is MNIST:
            return not any(own.glob("*-ubyte*"))
        sources = "raw_folder", "resources", "mirrors", "urls", "download"
        has_source = any(getattr(kind, x, None) is not getattr(MNIST, x, None) for x in sources)
        return not (has_source or own.parent.exists())

    def download(self) -> None:
        if self._is_bundled() or not self.mirrors:
            return
        for name, md5 in self.resources:
            file = Path(self.raw_folder, name)
            if not (file.is_file() or file.with_suffix("").is_file()):
                download([mirror + name for mirror in self.mirrors], file, "md5", md5)

    def _read(self, name: str, kind: str) -> Any:
        folder = (
            Path(idx.__file__).parent / "mnist" if self._is_bundled() else Path(self.raw_folder)
        )
        for file in folder / name, folder / f"{name}.gz":
            if file.is_file():
                return idx.read_idx(file, kind)
        raise self._not_found(file)

    def _load_data(self) -> tuple[Any, Any]:
        part = "train" if self.train else "t10k"
        images = self._read(f"{part}-images-idx3-ubyte", "images")
        labels = self._read(f"{part}-labels-idx1-ubyte", "labels")
        return as_tensor(images), as_tensor(labels, np.int64)


class FashionMNIST(MNIST):
    """From root/FashionMNIST/raw."""

    classes = _CLOTHES.split(",")
    mirrors = ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",)
    resources = (
        ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    )
