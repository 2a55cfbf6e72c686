"""The small part of torchvision that programs for MNIST and CIFAR-10 use. Nothing is downloaded.

Until `ToTensor`, an image stays what it is: a PIL image, whose mode matters, or an array of
(height, width) or (height, width, channels).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import needle as ndl
from needle.backend import HostArray
from needle.data import idx
from needle.torch.absent import explain_missing_names, lacks, namespace
from needle.torch.random import default_generator
from needle.torch.tensors import Tensor, as_tensor, tensor
from needle.torch.utils.data import Dataset
from needle.utils.installation import require

__all__ = ["datasets", "transforms", "utils"]
explain_missing_names(__name__)


@dataclass
class Compose:
    transforms: Sequence[Callable[[Any], Any]]

    def __call__(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


@dataclass
class Lambda:
    lambd: Callable[[Any], Any]

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)


@dataclass
class ToTensor:
    """Puts the channels first, and scales uint8 to [0, 1]."""

    def __call__(self, pic: Any) -> Any:
        if isinstance(pic, Tensor):
            raise TypeError("ToTensor takes a PIL image or an array, and this is a tensor already")
        if _is_pil(pic):
            if pic.mode.startswith("I;") and pic.mode != "I;16":
                raise TypeError(f"ToTensor cannot read the mode {pic.mode}; use convert('I')")
            signed = np.int16 if pic.mode == "I;16" else None  # as torchvision has it
            pic = np.array(pic.convert("L") if pic.mode == "1" else pic, signed)
        return self.batch(np.asarray(pic)[None])[0]

    def batch(self, images: HostArray) -> Any:
        planes = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
        if planes.dtype != np.uint8:
            return as_tensor(np.ascontiguousarray(planes))
        return as_tensor(np.divide(planes, 255, dtype=np.float32, order="C"))


@dataclass
class Normalize:
    """(x - mean) / std, with a number for each channel or one for all."""

    mean: Any
    std: Any

    def __call__(self, tensor: Any) -> Any:
        if tensor.dtype.kind != "f":
            raise TypeError(f"Normalize takes floats, not {tensor.dtype}; use float()")
        mean, std = (as_tensor(x, tensor.dtype).reshape(-1, 1, 1) for x in (self.mean, self.std))
        if max(len(mean), len(std)) not in (1, tensor.shape[-3]):
            raise ValueError(f"{self} does not fit an image with {tensor.shape[-3]} channels")
        return (tensor - mean) / std


def _is_pil(img: Any) -> bool:
    return hasattr(img, "getbands")


def _size(transform: object, img: Any) -> tuple[int, int]:
    """The height and the width."""
    if isinstance(img, Tensor):
        raise TypeError(lacks(f"{type(transform).__name__} of a tensor") + "; put ToTensor last")
    return (img.height, img.width) if _is_pil(img) else np.shape(img)[:2]


def _cropped(transform: object, img: Any, size: Any, choose: Callable[[int], int]) -> Any:
    """`choose` gives the offset along an axis, from the number of pixels to spare there."""
    (rows, columns), (height, width) = _size(transform, img), np.broadcast_to(size, 2)
    if height > rows or width > columns:
        raise ValueError(f"cannot crop {size} from an image of {rows} by {columns} pixels")
    top, left = choose(rows - height), choose(columns - width)
    if _is_pil(img):
        return img.crop((left, top, left + width, top + height))
    return np.asarray(img)[top : top + height, left : left + width]


def _padded(transform: object, img: Any, padding: Any) -> Any:
    (height, width), (left, top, right, bottom) = _size(transform, img), np.resize(padding, 4)
    if _is_pil(img):
        return img.crop((-left, -top, width + right, height + bottom))
    return np.pad(img, [(top, bottom), (left, right), (0, 0)][: np.ndim(img)])


@dataclass
class Pad:
    """Surrounds with zeros. `padding` is (left, top, right, bottom), or repeats to give that."""

    padding: Any

    def __call__(self, img: Any) -> Any:
        return _padded(self, img, self.padding)


@dataclass
class CenterCrop:
    size: Any

    def __call__(self, img: Any) -> Any:
        return _cropped(self, img, self.size, lambda spare: round(spare / 2))


@dataclass
class RandomCrop:
    size: Any
    padding: Any = None

    def __call__(self, img: Any) -> Any:
        padded, draw = _padded(self, img, self.padding or 0), default_generator.integers
        return _cropped(self, padded, self.size, lambda spare: int(draw(0, spare + 1, ())))


@dataclass
class RandomHorizontalFlip:
    p: float = 0.5

    def __call__(self, img: Any) -> Any:
        if default_generator.random(np.dtype(np.float32), ()) >= self.p:
            return img
        if _is_pil(img):
            return img.transpose(require("PIL.Image", "images").Transpose.FLIP_LEFT_RIGHT)
        return img.flip(-1) if isinstance(img, Tensor) else np.asarray(img)[:, ::-1]


@dataclass
class Resize:
    """Bilinear, to (height, width), or given one number so that the shorter side has that size.

    Pillow takes the nearest pixel instead in a palette or a one-bit image, such as a mask.
    """

    size: Any

    def __call__(self, img: Any) -> Any:
        old, size = _size(self, img), np.ravel(self.size).tolist()
        if len(size) == 1:
            size = [size[0] * side // min(old) for side in old]
        if tuple(size) == old:
            return img
        pillow = require("PIL.Image", "images")
        image = img if _is_pil(img) else pillow.fromarray(np.asarray(img))
        resized = image.resize(size[::-1], pillow.Resampling.BILINEAR)
        return resized if _is_pil(img) else np.array(resized)


_DIGITS = "zero one two three four five six seven eight nine"
_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


class _Images(Dataset[tuple[Any, Any]]):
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
        """Which of these torchvision attributes a subclass overrides, to name its own files."""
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

    A subclass reads the folder with its own name. It falls back to the bundled copy only if that
    folder does not exist and it names no other source.
    """

    classes = tuple(f"{digit} - {name}" for digit, name in enumerate(_DIGITS.split()))

    @property
    def raw_folder(self) -> str:
        return str(Path(self.root, type(self).__name__, "raw"))

    @property
    def train_data(self) -> Any:
        return self.data

    @property
    def train_labels(self) -> Any:
        return self.targets

    test_data, test_labels = train_data, train_labels  # all four are deprecated names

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

    classes = tuple(_FASHION_CLASSES.split(","))


class CIFAR10(_Images):
    """From root/cifar-10-batches-bin, the binary version. The Python version is a pickle."""

    classes = tuple(_CIFAR10_CLASSES.split())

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


def make_grid(
    tensor: Any,
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Lay (n, channels, height, width) images out in rows of `nrow`. Grey ones become RGB."""
    images = np.array((ndl.stack(tensor) if isinstance(tensor, list) else tensor).detach(), ndmin=4)
    if images.shape[1] == 1:
        images = images.repeat(3, axis=1)
    for part in (images if scale_each else [images]) if normalize else ():
        low, high = value_range or (part.min(), part.max())
        part[...] = (part.clip(low, high) - low) / max(high - low, 1e-5)
    if len(images) == 1:
        return as_tensor(images[0])
    n, channels, height, width = images.shape
    columns, down, across = min(nrow, n), height + padding, width + padding
    shape = channels, -(-n // columns) * down + padding, columns * across + padding
    grid = np.full(shape, pad_value, images.dtype)
    for i, image in enumerate(images):
        top, left = i // columns * down + padding, i % columns * across + padding
        grid[:, top : top + height, left : left + width] = image
    return as_tensor(grid)


def save_image(tensor: Any, fp: Any, format: str | None = None, **grid: Any) -> None:
    """Write `make_grid(tensor, **grid)`, whose values run from 0 to 1, to an image file."""
    pixels = (make_grid(tensor, **grid).numpy() * 255 + 0.5).clip(0, 255).astype(np.uint8)
    require("PIL.Image", "images").fromarray(pixels.transpose(1, 2, 0)).save(fp, format)


datasets = namespace("vision.datasets", CIFAR10=CIFAR10, FashionMNIST=FashionMNIST, MNIST=MNIST)
transforms = namespace(
    "vision.transforms",
    CenterCrop=CenterCrop,
    Compose=Compose,
    Lambda=Lambda,
    Normalize=Normalize,
    Pad=Pad,
    RandomCrop=RandomCrop,
    RandomHorizontalFlip=RandomHorizontalFlip,
    Resize=Resize,
    ToTensor=ToTensor,
)
utils = namespace("vision.utils", make_grid=make_grid, save_image=save_image)
__path__: list[str] = []  # makes this a package, so that those can be imported
__version__ = "0.28.0"  # the release that goes with PyTorch 2.13
