"""CIFAR-10."""

import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from needle.torch.vision.datasets.cifar_files import read_batch, read_entries
from needle.torch.vision.datasets.vision import ImagesInMemory
from needle.torch.vision.downloads import download
from needle.utils.files import replace_file

_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


class CIFAR10(ImagesInMemory):
    """From root/cifar-10-batches-py, or else from root/cifar-10-batches-bin."""

    classes = _CLASSES.split()
    base_folder = "cifar-10-batches-py"
    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    filename = "cifar-10-python.tar.gz"
    tgz_md5 = "c58f30108f718f92721af3b95e74349a"
    # torchvision pairs each name with an MD5. Here only the archive's is checked.
    train_list: Any = tuple((f"data_batch_{i}", None) for i in range(1, 6))
    test_list: Any = (("test_batch", None),)
    meta: Any = {"filename": "batches.meta", "key": "label_names"}  # noqa: RUF012

    def _path(self, *names: str) -> Path:
        return Path(self.root, *names).expanduser()

    def _files(self) -> list[Path]:
        names = [name for name, _ in (self.train_list if self.train else self.test_list)]
        pickled = [self._path(self.base_folder, name) for name in names]
        binary = [self._path(self.base_folder.replace("-py", "-bin"), f"{x}.bin") for x in names]
        return binary if all(map(Path.is_file, binary)) and not pickled[0].is_file() else pickled

    def download(self) -> None:
        if all(map(Path.is_file, self._files())):
            return
        download([self.url], archive := self._path(self.filename), "md5", self.tgz_md5)
        # Only these names are unpacked, and as plain files, so the archive chooses no path.
        names = [name for name, _ in (*self.train_list, *self.test_list)] + [self.meta["filename"]]
        wanted = {f"{self.base_folder}/{name}" for name in names}
        self._path(self.base_folder).mkdir(exist_ok=True)
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.name in wanted and member.isfile() and (file := tar.extractfile(member)):
                    replace_file(self._path(member.name), [file.read()])

    def _load_data(self) -> tuple[Any, Any]:
        for file in (files := self._files()):
            if not file.is_file():
                raise self._not_found(file)
        if (meta := self._path(self.base_folder, self.meta["filename"])).is_file():
            (self.classes,) = read_entries(meta, self.meta["key"])
        images, labels = zip(*map(read_batch, files), strict=True)
        return np.concatenate(images).transpose(0, 2, 3, 1), [x for part in labels for x in part]
