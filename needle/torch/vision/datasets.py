"""MNIST, which ships with needle, and sets that are read from a folder. Nothing is downloaded."""

from pathlib import Path
from typing import Any

import numpy as np

from needle.data import idx
from needle.torch.absent import explaining_absence
from needle.torch.tensors import as_tensor, tensor
from needle.torch.utils.data import Dataset
from needle.torch.vision.transforms import Compose, Normalize, ToTensor

__all__ = ["CIFAR10", "MNIST", "FashionMNIST"]
__getattr__ = explaining_absence(__name__)

_DIGITS = "zero one two three four five six seven eight nine"
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_THINGS = "airplane automobile bird cat deer dog frog horse ship truck"


class _Images(Dataset):
    """An item is an image, as a uint8 array, and its label. Each goes through its transform."""

    data: Any
    targets: Any

    def __init__(
        self,
        root: Any,
        train: bool = True,
        transform: Any = None,
        target_transform: Any = None,
        download: bool = False,
    ) -> None:
        self.root, self.train = Path(root).expanduser(), train
        self.transform, self.target_transform = transform, target_transform
        if download:
            self.download()
        self.data, self.targets = self._load_data()

    def download(self) -> None:
        """Only a subclass of your own downloads anything."""

    def _load_data(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def _overrides(self, *names: str) -> list[str]:
        """Those of torchvision's attributes that a subclass has set, to name files of its own."""
        return [x for x in names if getattr(type(self), x, None) is not getattr(MNIST, x, None)]

    def _file(self, folder: Path, *names: str) -> Path:
        for name in names:
            if (folder / name).is_file():
                return folder / name
        raise FileNotFoundError(
            f"{type(self).__name__}: needle downloads nothing; put {names[-1]} and the set's other "
            f"files in {folder}"
        )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = np.array(self.data[index]), int(self.targets[index])
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def _steps(self) -> Any:
        return self.transform.transforms if type(self.transform) is Compose else [self.transform]

    def _can_batch(self) -> bool:
        """ToTensor and Normalize can take a whole batch at once."""
        kinds = [type(step) for step in self._steps()]
        is_plain = kinds == [ToTensor] + [Normalize] * (len(kinds) - 1)
        return is_plain and self.target_transform is None

    def _batch(self, keys: list[Any]) -> Any:
        to_tensor, *others = self._steps()
        images = to_tensor.batch(np.asarray(self.data[np.array(keys, np.int64)]))
        return [Compose(others)(images), tensor([int(self.targets[key]) for key in keys])]


class MNIST(_Images):
    """The files in root/MNIST/raw if there are any, and else the copy that ships with needle.

    A subclass's folder has the subclass's name. It gets that copy only if it has neither such a
    folder nor another source.
    """

    classes = tuple(f"{digit} - {name}" for digit, name in enumerate(_DIGITS.split()))
    train_data = test_data = property(lambda self: self.data)  # the old names
    train_labels = test_labels = property(lambda self: self.targets)

    raw_folder = property(lambda self: str(Path(self.root, type(self).__name__, "raw")))

    def _folder(self) -> Path:
        own = Path(self.raw_folder)
        if type(self) is MNIST:
            is_bundled = not any(own.glob("*-ubyte*"))
        else:
            sources = self._overrides("raw_folder", "resources", "mirrors", "urls", "download")
            is_bundled = not (sources or own.parent.exists() or isinstance(self, FashionMNIST))
        return Path(idx.__file__).parent / "mnist" if is_bundled else own

    def _load_data(self) -> tuple[Any, Any]:
        part, folder = "train" if self.train else "t10k", self._folder()
        images, labels = (
            idx.read_idx(self._file(folder, name, f"{name}.gz"), kind)
            for kind, name in [
                ("images", f"{part}-images-idx3-ubyte"),
                ("labels", f"{part}-labels-idx1-ubyte"),
            ]
        )
        return as_tensor(images), as_tensor(labels, np.int64)


class FashionMNIST(MNIST):
    """From root/FashionMNIST/raw."""

    classes = tuple(_CLOTHES.split(","))


class CIFAR10(_Images):
    """From root/cifar-10-batches-bin, the binary version. The Python version is a pickle."""

    classes = tuple(_THINGS.split())

    def _load_data(self) -> tuple[Any, Any]:
        if own := self._overrides("base_folder", "train_list", "test_list", "url"):
            raise NotImplementedError(
                f"{type(self).__name__}.{own[0]} names pickles, which needle does not read; "
                "load them in a Dataset of your own"
            )
        names = [f"data_batch_{i}" for i in range(1, 6)] if self.train else ["test_batch"]
        files = [self._file(self.root / "cifar-10-batches-bin", f"{name}.bin") for name in names]
        rows = np.concatenate(
            [np.fromfile(x, np.uint8).reshape(-1, 1 + 3 * 32 * 32) for x in files]
        )
        return rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0].tolist()
