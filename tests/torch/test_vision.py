"""The small torchvision."""

import numpy as np
import pytest

import needle.torch as torch
from needle.torch.utils.data import DataLoader
from needle.torch.vision import datasets, utils
from needle.torch.vision import transforms as T
from tests.helpers import close, identical, write_idx_set

IMAGE = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


def test_mnist_needs_no_files_and_writes_none(mnist, tmp_path):
    digits = datasets.MNIST(tmp_path, train=False, download=True, transform=T.ToTensor())
    image, label = digits[5]
    identical(image, mnist[2][5].reshape(1, 28, 28))
    assert (len(digits), label, type(label)) == (10_000, mnist[3][5], int)
    assert (digits.data.dtype, digits.targets.dtype) == (torch.uint8, torch.int64)
    assert list(tmp_path.iterdir()) == []


def test_a_whole_batch_is_what_its_items_would_give(mnist, tmp_path, backend):
    (tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    write_idx_set(tmp_path / "FashionMNIST/raw", mnist, train=10)
    steps = [T.ToTensor(), T.Normalize((0.1,), (0.3,))]
    batches = [
        list(DataLoader(datasets.FashionMNIST(tmp_path, transform=T.Compose(x)), 4))[-1]
        for x in (steps, [*steps, T.Lambda(lambda image: image)])
    ]
    for whole, by_items in zip(*batches, strict=True):
        identical(whole, by_items)
        assert type(whole) is torch.Tensor
    close(batches[0][0], (mnist[0][8:10].reshape(2, 1, 28, 28) - 0.1) / 0.3)


def test_a_subclass_of_mnist_reads_its_own_files(mnist, tmp_path):
    class Letters(datasets.MNIST):
        pass

    class Kana(datasets.MNIST):
        resources = (("train-images-idx3-ubyte.gz", None),)

    class Elsewhere(datasets.MNIST):
        raw_folder = property(lambda self: f"{self.root}/Letters/raw")

    class Loaded(datasets.MNIST):
        def _load_data(self):
            return torch.zeros(3, 2, 2), torch.zeros(3)

    assert len(Letters(tmp_path, train=False, download=True)) == 10_000  # it names no other source
    (tmp_path / "Letters/raw").mkdir(parents=True)
    write_idx_set(tmp_path / "Letters/raw", mnist, train=10)
    assert [len(kind(tmp_path)) for kind in (Letters, Elsewhere, Loaded)] == [10, 10, 3]
    for kind in Kana, datasets.FashionMNIST:
        with pytest.raises(FileNotFoundError, match=kind.__name__):
            kind(tmp_path, download=True)
    with pytest.raises(NotImplementedError, match=r"Mine\.base_folder"):
        type("Mine", (datasets.CIFAR10,), {"base_folder": "mine"})(tmp_path)


def test_cifar10_is_read_from_its_binary_version(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"downloads nothing; put test_batch\.bin"):
        datasets.CIFAR10(tmp_path, train=False, download=True)
    planes = np.random.randint(256, size=(2, 3, 32, 32), dtype=np.uint8)
    (tmp_path / "cifar-10-batches-bin").mkdir()
    rows = b"\x07" + planes[0].tobytes() + b"\x01" + planes[1].tobytes()
    (tmp_path / "cifar-10-batches-bin/test_batch.bin").write_bytes(rows)
    ((images, labels),) = DataLoader(datasets.CIFAR10(tmp_path, False, T.ToTensor()), 2)
    close(images, planes / 255)
    assert labels.tolist() == [7, 1]


def test_the_transforms():
    close(
        T.Normalize([1, 2, 3], 2)(T.ToTensor()(IMAGE)),
        ((IMAGE / 255 - [1, 2, 3]) / 2).transpose(2, 0, 1),
    )
    identical(T.Pad((1, 0))(IMAGE), np.pad(IMAGE, [(0, 0), (1, 1), (0, 0)]))
    identical(T.CenterCrop(2)(IMAGE), IMAGE[:, 1:3])
    identical(T.RandomHorizontalFlip(1)(IMAGE), IMAGE[:, ::-1])
    identical(T.RandomHorizontalFlip(0)(IMAGE), IMAGE)
    crops = {T.RandomCrop((2, 4), padding=1)(IMAGE).tobytes() for _ in range(100)}
    assert len(crops) == 9 and IMAGE.tobytes() in crops
    assert T.Resize(4)(IMAGE).shape == (4, 8, 3)
    assert T.Resize((1, 4))(np.array([[0, 100]], np.uint8)).tolist() == [[0, 25, 75, 100]]
    with pytest.raises(ValueError, match="1 channels"):
        T.Normalize([0.5] * 3, [0.5] * 3)(torch.ones(1, 2, 2))
    with pytest.raises(TypeError, match="Resize of a tensor"):
        T.Resize(4)(torch.ones(1, 2, 2))


@pytest.mark.parametrize(
    "before",
    [T.Compose([]), T.Pad(1), T.CenterCrop(3), T.RandomCrop(5, 1), T.RandomHorizontalFlip(1)],
)
def test_resizing_a_palette_mask_makes_up_no_labels(before):
    import PIL.Image

    mask = PIL.Image.fromarray(np.eye(4, dtype=np.uint8) * 13)
    mask.putpalette(range(60))
    resized = T.Resize(15)(before(mask))
    assert np.unique(resized).tolist() == [0, 13] and resized.getpalette() == list(range(60))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "F"])
def test_a_pil_image_keeps_its_mode_until_it_is_a_tensor(mode):
    import PIL.Image

    image = PIL.Image.fromarray(IMAGE * 10).convert(mode)
    steps = T.Compose([T.Pad((2, 1, 0, 1)), T.CenterCrop((4, 4)), T.RandomHorizontalFlip(1)])
    assert steps(image).mode == mode
    identical(steps(image), steps(np.array(image)))
    expected = np.atleast_3d(image).transpose(2, 0, 1) / (1 if mode in ("1", "I", "F") else 255)
    close(result := T.ToTensor()(image), expected)
    assert result.dtype == (torch.int32 if mode == "I" else torch.float32)


def test_images_are_saved_as_a_grid(tmp_path):
    import PIL.Image

    images = torch.tensor([1.0, 2, 5]).view(3, 1, 1, 1)
    utils.save_image(images, tmp_path / "a.png", nrow=2, padding=1, normalize=True, pad_value=0.5)
    expected = np.full((5, 5, 3), 128, np.uint8)
    expected[1, 1], expected[1, 3], expected[3, 1] = 0, 64, 255
    identical(PIL.Image.open(tmp_path / "a.png"), expected)
    assert images.flatten().tolist() == [1, 2, 5]
