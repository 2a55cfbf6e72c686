"""Datasets with a folder for each class."""

import os
import warnings
from typing import Any

from needle.torch.absent import explain_missing_names
from needle.torch.vision.datasets.vision import VisionDataset, numbered
from needle.utils.installation import require

__all__ = ["IMG_EXTENSIONS", "DatasetFolder", "ImageFolder", "default_loader", "pil_loader"]
explain_missing_names(__name__)

IMG_EXTENSIONS = ".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"


def pil_loader(path: Any) -> Any:
    """The file as an RGB image, whatever its own mode."""
    try:
        with require("PIL.Image", "images").open(path) as image:
            return image.convert("RGB")
    except OSError as error:  # Pillow does not say which file is truncated
        error.add_note(f"The file is {path}")
        raise


default_loader = pil_loader


class DatasetFolder(VisionDataset):
    """An item is `loader(path)` for a file below root/class/, and the number of its class."""

    def __init__(
        self,
        root: Any,
        loader: Any,
        extensions: Any = None,
        transform: Any = None,
        target_transform: Any = None,
        is_valid_file: Any = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.loader, self.extensions = loader, extensions
        self.classes, self.class_to_idx = self.find_classes(self.root)
        choice = {"extensions": extensions, "is_valid_file": is_valid_file}
        # torchvision raises for a folder such as .ipynb_checkpoints that has no sample.
        hidden = {name: i for name, i in self.class_to_idx.items() if str(name).startswith(".")}
        if hidden and not (
            allow_empty or self.make_dataset(self.root, hidden, **choice, allow_empty=True)
        ):
            self.classes = [name for name in self.classes if name not in hidden]
            self.class_to_idx = numbered(self.classes)
        self.samples = self.make_dataset(
            self.root, class_to_idx=self.class_to_idx, **choice, allow_empty=allow_empty
        )
        self.targets = [sample[1] for sample in self.samples]

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        classes = sorted(entry.name for entry in os.scandir(directory) if entry.is_dir())
        if not classes:
            raise FileNotFoundError(f"{directory} must hold a folder for each class, and has none")
        return classes, numbered(classes)

    @staticmethod
    def make_dataset(
        directory: Any,
        class_to_idx: dict[str, int],
        extensions: Any = None,
        is_valid_file: Any = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        """Each file's path and class, sorted by class, then by folder, then by name."""
        if (extensions is None) == (is_valid_file is None):
            raise ValueError("give either extensions or is_valid_file")
        if not class_to_idx:
            raise FileNotFoundError(f"{directory} must hold a folder for each class, and has none")
        endings = extensions if isinstance(extensions, str) else tuple(extensions or ())
        is_valid = is_valid_file or (lambda path: path.lower().endswith(endings))
        root, samples = os.path.join(os.path.expanduser(directory), ""), []
        for name, index in sorted(class_to_idx.items()):
            folders = sorted(os.walk(root + name, followlinks=True))
            paths = [os.path.join(folder, x) for folder, _, files in folders for x in sorted(files)]
            found = [(path, index) for path in paths if is_valid(path)]
            if not (found or allow_empty):
                wanted = f"ends in one of {endings}" if endings else "is_valid_file accepts"
                raise FileNotFoundError(
                    f"{root + name} has no file that {wanted}; remove it, or pass allow_empty=True"
                )
            samples += found
        if hidden := [x for x, _ in samples if f"{os.sep}." in x[len(root) - 1 :]]:
            warnings.warn(
                f"hidden files such as {hidden[0]} count as samples; delete them",
                stacklevel=2,
            )
        return samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        return self._separate_transforms()(self.loader(path), target)


class ImageFolder(DatasetFolder):
    def __init__(
        self,
        root: Any,
        transform: Any = None,
        target_transform: Any = None,
        loader: Any = default_loader,
        is_valid_file: Any = None,
        allow_empty: bool = False,
    ) -> None:
        extensions = IMG_EXTENSIONS if is_valid_file is None else None
        super().__init__(
            root, loader, extensions, transform, target_transform, is_valid_file, allow_empty
        )
        self.imgs = self.samples
