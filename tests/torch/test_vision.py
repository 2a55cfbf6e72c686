"""torchvision's datasets, files and model. Every download is from a server on loopback."""

import hashlib
import io
import os
import pickle
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import ProxyHandler, build_opener

import numpy as np
import PIL.Image
import pytest

import needle.torch as torch
from needle.torch.utils.data import DataLoader
from needle.torch.vision import datasets, downloads, models, utils
from needle.torch.vision import transforms as T
from needle.torch.vision.io import ImageReadMode, decode_image, read_file, read_image
from needle.torch.vision.transforms import v2
from tests.helpers import close, identical, write_idx_set

PLANES = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
PICTURE = PIL.Image.fromarray(PLANES[0].transpose(1, 2, 0)[:6, :4])


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    def urlopen(url, timeout):
        assert url.startswith("http://127.0.0.1:")
        return build_opener(ProxyHandler({})).open(url, timeout=timeout)

    monkeypatch.setattr(downloads, "urlopen", urlopen)


@pytest.fixture
def server():
    """Serves `files` at `url`, notes what is `asked` for, and holds back `missing` bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(name := self.path[1:])
            if name not in served.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(served.files[name]) + served.missing)
            self.end_headers()
            self.wfile.write(served.files[name])

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.missing = {}, [], 0
        served.url = f"http://127.0.0.1:{served.server_port}/"
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


def md5(data):
    return hashlib.md5(data).hexdigest()


def files_in(folder):
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


def test_mnist_needs_no_files_and_no_pillow_and_writes_nothing(mnist, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    digits = datasets.MNIST(tmp_path, train=False, download=True, transform=T.ToTensor())
    image, label = digits[5]
    identical(image, mnist[2][5].reshape(1, 28, 28))
    identical(next(iter(DataLoader(digits, 6)))[0][5], image)
    assert (len(digits), label, type(label)) == (10_000, mnist[3][5], int)
    assert (digits.data.dtype, digits.targets.dtype) == (torch.uint8, torch.int64)
    assert list(tmp_path.iterdir()) == []
    digits.transform = None
    with pytest.raises(ImportError, match="pip install pillow"):
        digits[0]


def test_an_item_is_a_pil_image(tmp_path):
    digits = datasets.MNIST(tmp_path, train=False)
    image, _ = digits[0]
    assert (image.mode, image.size, digits.class_to_idx["7 - seven"]) == ("L", (28, 28), 7)
    identical(image, digits.data[0])
    assert repr(digits).startswith("Dataset MNIST\n    Number of datapoints: 10000\n")


@pytest.mark.parametrize(
    "steps",
    [
        [T.ToTensor(), T.Normalize((0.1,), (0.3,))],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.1], [0.3])],
    ],
)
def test_a_whole_batch_is_what_its_items_would_give(steps, mnist, tmp_path, backend):
    (tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    write_idx_set(tmp_path / "FashionMNIST/raw", mnist, train=10)
    sets = [
        datasets.FashionMNIST(tmp_path, transform=v2.Compose(x))
        for x in (steps, [T.Lambda(lambda image: image), *steps])
    ]
    assert [x._can_batch() for x in sets] == [True, False]
    batches = [list(DataLoader(x, 4))[-1] for x in sets]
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
            kind(tmp_path)


def test_fashion_mnist_is_downloaded_once(server, mnist, tmp_path, monkeypatch, capsys):
    for file in write_idx_set(tmp_path, mnist, train=10).glob("*-ubyte*"):
        server.files[file.name] = file.read_bytes()
    resources = [(name, md5(data)) for name, data in server.files.items()]
    monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [f"{server.url}gone/", server.url])
    for _ in range(2):
        clothes = datasets.FashionMNIST(tmp_path / "new", download=True)
        assert clothes.targets.tolist() == mnist[1][:10].tolist() and len(server.asked) == 8
    assert files_in(tmp_path / "new/FashionMNIST/raw") == sorted(server.files)
    assert "100%" in capsys.readouterr().err


def test_a_download_that_fails_leaves_nothing(server, tmp_path, monkeypatch):
    def fetch(name, checksum):
        downloads.download([server.url + name], tmp_path / name, "md5", checksum)

    def interrupt(*args):
        raise KeyboardInterrupt

    server.files["a"] = b"whole"
    with pytest.raises(RuntimeError, match=r"404.*fetch it yourself and put it in"):
        fetch("b", None)
    with pytest.raises(RuntimeError, match=f"its md5 is {md5(b'whole')}, where 00 was expected"):
        fetch("a", "00")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(downloads.tqdm, "update", interrupt)
        fetch("a", None)
    server.missing = 3
    with pytest.raises(RuntimeError, match="closed 3 bytes before the end"):
        fetch("a", None)
    assert files_in(tmp_path) == []
    server.missing = 0
    (tmp_path / "a").write_bytes(b"who")  # as an interrupted torchvision leaves it
    fetch("a", md5(b"whole"))
    assert (tmp_path / "a").read_bytes() == b"whole"


def as_python_2_pickles(planes):
    """A batch as the published ones are written: strings of bytes, and numpy's old names."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x18\x00\x00"
        + planes.tobytes()
        + b"tbU\x06labels](K\x07K\x01eu."
    )


BATCH = {"data": PLANES.reshape(2, -1), "labels": [7, 1]}
ROWS = b"\x07" + PLANES[0].tobytes() + b"\x01" + PLANES[1].tobytes()
CIFAR_FILES = {
    "binary": ("bin/test_batch.bin", ROWS),
    "published": ("py/test_batch", as_python_2_pickles(PLANES)),
    **{f"protocol {n}": ("py/test_batch", pickle.dumps(BATCH, n)) for n in (2, 4, 5)},
}


@pytest.mark.parametrize("form", CIFAR_FILES)
def test_cifar10_is_read_from_either_folder(form, tmp_path):
    with pytest.raises(FileNotFoundError, match="test_batch; pass download=True"):
        datasets.CIFAR10(tmp_path, train=False)
    name, data = CIFAR_FILES[form]
    (file := tmp_path / f"cifar-10-batches-{name}").parent.mkdir()
    file.write_bytes(data)
    pictures = datasets.CIFAR10(tmp_path, False, T.ToTensor(), download=True)
    ((images, labels),) = DataLoader(pictures, 2)
    close(images, PLANES / 255)
    assert labels.tolist() == pictures.targets == [7, 1] and pictures.class_to_idx["horse"] == 7
    identical(datasets.CIFAR10(tmp_path, False)[1][0], PLANES[1].transpose(1, 2, 0))
    file.write_bytes(data[:-100])
    with pytest.raises(ValueError, match=r"test_batch\S* is (damaged|truncated)"):
        datasets.CIFAR10(tmp_path, False)


def test_a_cifar_file_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "cifar-10-batches-py").mkdir()
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ValueError, match="mkdir, which could run code"):
        datasets.CIFAR10(tmp_path, False)
    assert not (tmp_path / "ran").exists()


def test_only_cifars_own_files_are_unpacked(server, tmp_path):
    names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    members = dict.fromkeys([*names, "../../outside"], as_python_2_pickles(PLANES))
    members["batches.meta"] = pickle.dumps({"label_names": list("abcdefghij")})
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    server.files["cifar"] = archive.getvalue()

    class Local(datasets.CIFAR10):
        url, tgz_md5 = f"{server.url}cifar", md5(archive.getvalue())

    pictures = Local(tmp_path / "root", download=True)
    assert pictures.data.shape == (10, 32, 32, 3) and pictures.classes == list("abcdefghij")
    unpacked = [f"root/cifar-10-batches-py/{name}" for name in ("batches.meta", *names)]
    assert files_in(tmp_path) == [*unpacked, "root/cifar-10-python.tar.gz"]
    (tmp_path / unpacked[3]).unlink()  # as if unpacking had been interrupted
    assert len(Local(tmp_path / "root", download=True)) == 10 and server.asked == ["cifar"]


@pytest.fixture
def pets(tmp_path):
    modes = {
        "Zebra/1.PNG": "RGBA", "cat/10.png": "P", "cat/2.JPG": "L", "cat/kitten/0.jpeg": "CMYK",
        "dög/a b.bmp": "1",
    }  # fmt: skip
    for name, mode in modes.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PICTURE.convert(mode).save(tmp_path / name)
    for name in ".DS_Store", "labels.csv", "cat/.DS_Store", "cat/Thumbs.db":
        (tmp_path / name).write_text("not an image")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    return [str(tmp_path / name) for name in modes]


def test_an_image_folder_as_people_have_it(pets, tmp_path):
    folder = datasets.ImageFolder(tmp_path, T.ToTensor(), lambda label: label + 1)
    assert folder.class_to_idx == {"Zebra": 0, "cat": 1, "dög": 2}
    assert folder.imgs == list(zip(pets, [0, 1, 1, 1, 2], strict=True))
    ((images, labels),) = DataLoader(
        pickle.loads(pickle.dumps(datasets.ImageFolder(tmp_path, T.ToTensor()))), 5
    )
    assert images.shape == (5, 3, 6, 4) and labels.tolist() == folder.targets
    close(folder[0][0], PLANES[0, :, :6, :4] / 255)
    assert folder[4][1] == 3
    sizes = datasets.DatasetFolder(tmp_path, os.path.getsize, (".db",), allow_empty=True)
    assert sizes.classes[0] == ".ipynb_checkpoints" and list(sizes) == [(12, 2)]


def test_what_is_wrong_with_an_image_folder_is_named(pets, tmp_path):
    with pytest.raises(FileNotFoundError, match="Zebra must hold a folder for each class"):
        datasets.ImageFolder(tmp_path / "Zebra")
    with pytest.raises(FileNotFoundError, match="Zebra has no file that is_valid_file accepts"):
        datasets.ImageFolder(
            tmp_path, is_valid_file=lambda path: "cat" in os.path.relpath(path, tmp_path)
        )
    (tmp_path / "Zebra/._1.PNG").write_text("what macOS leaves on a memory stick")
    with pytest.warns(UserWarning, match=r"hidden files.*\._1\.PNG"):
        folder = datasets.ImageFolder(tmp_path)
    with pytest.raises(OSError, match=r"\._1\.PNG"):
        folder[0]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_a_file_is_read_with_its_own_channels_or_those_asked_for(mode, tmp_path):
    (image := PICTURE.convert(mode)).save(file := tmp_path / "a.png")
    own = np.atleast_3d(image.convert("L") if mode == "1" else image).transpose(2, 0, 1)
    identical(read_image(file), own)
    identical(decode_image(read_file(file), "rgb").permute(1, 2, 0), image.convert("RGB"))
    asked = [len(read_image(str(file), x)) for x in ImageReadMode]
    assert asked == [len(own), 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["a.gif", "a.webp"])
def test_these_formats_stay_in_color_as_in_torchvision(name, tmp_path):
    PICTURE.save(file := tmp_path / name, lossless=True)
    identical(read_image(file, "GRAY"), PLANES[0, :, :6, :4])


def test_files_that_are_turned_or_cannot_be_read(tmp_path):
    (exif := PIL.Image.Exif())[274] = 6  # the camera was on its side
    PICTURE.save(file := tmp_path / "a.jpg", exif=exif)
    identical(read_image(file, apply_exif_orientation=True), read_image(file).mT.flip(-1))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(RuntimeError, match=r"a\.jpg"):
        read_image(file)
    PICTURE.convert("CMYK").save(file)
    with pytest.raises(NotImplementedError, match="pass mode='RGB'"):
        read_image(file)
    PIL.Image.new("I;16", (2, 2)).save(file, "PNG")
    with pytest.raises(NotImplementedError, match="16-bit"):
        read_image(file)


def test_images_are_saved_as_a_grid(tmp_path):
    images = torch.tensor([1.0, 2, 5]).view(3, 1, 1, 1)
    utils.save_image(images, tmp_path / "a.png", nrow=2, padding=1, normalize=True, pad_value=0.5)
    expected = np.full((5, 5, 3), 128, np.uint8)
    expected[1, 1], expected[1, 3], expected[3, 1] = 0, 64, 255
    identical(PIL.Image.open(tmp_path / "a.png"), expected)
    assert images.flatten().tolist() == [1, 2, 5]


def test_resnet18_has_torchvisions_weights_for_a_seed(native):
    model = models.resnet18(num_classes=3).eval()
    keys = list(model.state_dict())
    assert (len(keys), keys[42], keys[-1]) == (122, "layer2.0.downsample.0.weight", "fc.bias")
    close(
        model(torch.rand(1, 3, 40, 40))[0], [-0.10993, -0.13999, 0.10716], 1e-4
    )  # recorded from torchvision 0.28


@pytest.mark.slow
def test_vgg16_has_torchvisions_weights_for_a_seed(native):
    model = models.vgg16(num_classes=3).eval()
    assert list(model.state_dict())[25:27] == ["features.28.bias", "classifier.0.weight"]
    recorded = [0.0087764, -0.0026262, 0.0090207]  # from torchvision 0.28
    close(model(torch.rand(1, 3, 32, 32))[0], recorded)


def test_resnet18s_relus_overwrite_what_a_hook_has_kept_as_in_torchvision(native):
    model, kept = models.resnet18(), []
    for layer in model.bn1, model.layer4[-1].bn2:
        layer.register_forward_hook(lambda module, args, output: kept.append(output))
    model(torch.randn(2, 3, 32, 32)).sum().backward()
    assert [x.min().item() for x in kept] == [0, 0] and model.conv1.weight.grad.any()


def test_resnet18_checks_its_arguments():
    with pytest.raises(ValueError, match="'IMAGENET1K_V1', not 'IMAGENET1K_V2'"):
        models.resnet18(weights="IMAGENET1K_V2")
    for weights in {"pretrained": True}, {"weights": "ResNet18_Weights.DEFAULT"}:
        with pytest.raises(ValueError, match="replace the last layer"):
            models.resnet18(**weights, num_classes=2)


@pytest.mark.slow
def test_resnet18s_weights_are_kept_in_the_hubs_cache(server, tmp_path, monkeypatch, native):
    state = {k: x for k, x in models.resnet18().state_dict().items() if "num_batches" not in k}
    torch.save(state, file := io.BytesIO())
    name = f"resnet18-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"
    server.files[name] = file.getvalue()
    monkeypatch.setattr(models.ResNet18_Weights, "url", server.url + name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    for weights in "IMAGENET1K_V1", models.ResNet18_Weights.DEFAULT:
        identical(models.resnet18(weights=weights).fc.weight, state["fc.weight"])
    assert files_in(tmp_path) == [f"hub/checkpoints/{name}"] and server.asked == [name]
