"""torchvision's transforms. Run as a module, this records the real ones' results again."""

import json
import pickle
import warnings
import zlib

import numpy as np
import PIL.Image
import pytest

import needle.torch as ours
from needle.torch.vision import models
from needle.torch.vision import transforms as T
from needle.torch.vision.transforms import functional as F
from needle.torch.vision.transforms import v2
from tests.helpers import ROOT, as_numpy, close, identical

RECORD = ROOT / "tests/fixtures/torchvision_transforms.json"
PIXELS = (np.arange(11 * 14 * 3) ** 2 * 7 % 251).astype(np.uint8).reshape(11, 14, 3)
PLANES = np.ascontiguousarray(PIXELS.transpose(2, 0, 1) / 255, np.float32)
CASES = """\
Resize(6)
Resize((20, 5), antialias=False)
Resize((5, 17), T.InterpolationMode.BICUBIC)
Resize((5, 17), 3, antialias=False)
Resize((5, 17), T.InterpolationMode.NEAREST)
Resize((5, 17), T.InterpolationMode.NEAREST_EXACT)
Resize(8, max_size=9)
CenterCrop((14, 5))
Pad((1, 2), fill=1)
Pad((1, 2, 3, -4), padding_mode="edge")
Pad((1, 2, -3, 4), padding_mode="reflect")
Pad([3], padding_mode="symmetric")
RandomCrop(8, 2)
RandomCrop((11, 8))
RandomCrop((11, 14))
RandomCrop((18, 9), (1, 2), True, padding_mode="reflect")
RandomResizedCrop(6)
RandomResizedCrop((4, 9), (0.9, 1), (3, 4))
RandomResizedCrop(5, (0.9, 1), (0.1, 0.2))
RandomHorizontalFlip()
RandomVerticalFlip(0.7)
RandomRotation(30)
RandomRotation((90, 90))
RandomRotation(180, expand=True, fill=1)
RandomRotation(70, T.InterpolationMode.BILINEAR, center=(3, 5), fill=(1, 0, 1))
RandomRotation(70, T.InterpolationMode.BILINEAR, True, fill=None)
Grayscale()
Grayscale(3)
ColorJitter(hue=0.5)
ColorJitter(0.4, (0.5, 2), 1.2, 0.1)""".splitlines()


def outcome(torch, transforms, case):
    """For each version and kind of image: the shape, a weighted mean, and the draw that follows."""
    found = []
    for version in transforms, transforms.v2:
        transform = eval(f"T.{case}", {"T": version})
        torch.manual_seed(1)
        for image in PIL.Image.fromarray(PIXELS), torch.tensor(np.stack([PLANES, 1 - PLANES])):
            for _ in range(2):
                result = as_numpy(transform(image))
                weights = np.cos(np.arange(result.size)).reshape(result.shape)
                found += [*result.shape, (result * weights).sum() / 10]
        found.append(torch.rand(1).item())
    return [round(float(x), 6) for x in found]


@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_torchvisions_results(case, backend):
    close(outcome(ours, T, case), json.loads(RECORD.read_text())[case], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_pixel_is_torchvisions(case, torch):
    theirs = pytest.importorskip("torchvision.transforms.v2")
    images = [PIL.Image.fromarray(PIXELS).convert(x) for x in ("RGB", "L", "P", "RGBA")]
    images += [PLANES, PLANES[:1], PLANES * 4 - 2, PIXELS.transpose(2, 0, 1).copy()]
    for pair in (pytest.importorskip("torchvision.transforms"), T), (theirs, v2):
        for seed, image in enumerate(images):
            results = []
            for library, version in zip((torch, ours), pair, strict=True):
                library.manual_seed(seed)
                given = library.tensor(image) if isinstance(image, np.ndarray) else image
                try:
                    with warnings.catch_warnings(action="ignore"):
                        results.append(np.asarray(eval(f"T.{case}", {"T": version})(given)))
                except (ValueError, TypeError, RuntimeError):
                    assert library is torch
                    break
            else:
                expected, actual = results
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                limit = 1 if image is images[-1] else 1e-5  # one level of a uint8 tensor
                assert np.abs(actual.astype(float) - expected).max() <= limit


def test_v2_resizes_bytes_as_pillow_does():
    resized = v2.Resize((22, 7))(v2.ToImage()(PIXELS))
    identical(resized.permute(1, 2, 0), PIL.Image.fromarray(PIXELS).resize((7, 22), 2))


def test_v2_makes_exact_quarter_turns():
    for turns in 1, -1:
        turn = v2.RandomRotation((90 * turns, 90 * turns), expand=True)
        identical(turn(ours.tensor(PLANES)), np.rot90(PLANES, turns, (1, 2)))


def test_v2_transforms_the_images_of_a_sample_alike():
    image, label = PIL.Image.fromarray(PIXELS), ours.tensor([3])
    augment = v2.Compose([v2.RandomCrop(5), v2.RandomRotation(90), v2.RandomHorizontalFlip(1)])
    first, rest = augment(image, {"mask": image.split()[0], "label": label, "name": "a"})
    identical(first.split()[0], rest["mask"])
    assert first.size == (5, 5) and rest["label"] is label and rest["name"] == "a"
    convert = v2.Compose([v2.ToImage(), v2.ToDtype(ours.float32, scale=True)])
    planes, same = convert(image, label)
    close(planes, PLANES)
    assert same is label
    with pytest.raises(NotImplementedError, match=r"lacks torchvision\.tv_tensors"):
        convert(image, image)


def test_conversions():
    close(T.Normalize([1, 2, 3], 2)(T.ToTensor()(PIXELS)), (PLANES - [[[1]], [[2]], [[3]]]) / 2)
    identical(T.ToPILImage()(ours.tensor(PLANES)), PIXELS)
    identical(T.ToPILImage("HSV")(PIXELS), PIXELS)
    assert T.ToPILImage()(ours.ones(1, 2, 3)).mode == "L"
    white = ours.tensor([255], dtype=ours.uint8)
    for dtype, value in (ours.float64, 1), (ours.int16, 255 * 128):
        scaled = F.convert_image_dtype(white, dtype)
        assert scaled.item() == value
        identical(F.convert_image_dtype(scaled, ours.uint8), white)
    prepared = models.ResNet18_Weights.DEFAULT.transforms()(PIL.Image.new("RGB", (9, 7), "red"))
    close(prepared[:, 223, 223], [0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("T.Normalize([0.5] * 3, [0.5] * 3)(x[:1])", "1 channels"),
        ("T.Normalize(0, [1, 0, 1])(x)", "cannot divide"),
        ("T.Normalize(0, 1)(image)", "put ToTensor first"),
        ("T.ToTensor()(x)", "not Tensor"),
        ("T.ToPILImage()(x.permute(1, 2, 0))", "up to 4 channels"),
        ("T.Resize(4)(PIXELS)", r"put ToPILImage\(\)"),
        ("T.Resize(4, T.InterpolationMode.LANCZOS)(x)", "lacks lanczos resizing of a tensor"),
        ("T.Resize((1, 2, 3))(x)", "one number or"),
        ("T.RandomCrop(12)(x)", "11 by 14"),
        ("v2.RandomCrop(12)(x)", "pad_if_needed"),
        ("T.Pad(1, padding_mode='wrap')(image)", "symmetric"),
        ("T.ColorJitter(hue=0.6)", "hue=0.6"),
        ("T.RandomRotation(-3)", "degrees=-3"),
        ("T.Grayscale()(x[:2])", "1 or 3 channels"),
    ],
)
def test_a_mistake_is_named(call, words):
    names = {"x": ours.tensor(PLANES), "image": PIL.Image.fromarray(PIXELS)}
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=words):
        eval(call, globals() | names)


@pytest.mark.parametrize(
    "before",
    [T.Pad(1), T.Pad(1, padding_mode="edge"), T.RandomCrop(5, 1), T.RandomHorizontalFlip(1)],
)
def test_resizing_a_palette_mask_makes_up_no_labels(before):
    mask = PIL.Image.fromarray(np.eye(4, dtype=np.uint8) * 13)
    mask.putpalette(range(60))
    resized = T.Resize(15)(before(mask))
    assert np.unique(resized).tolist() == [0, 13] and resized.getpalette() == list(range(60))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "F"])
def test_a_pil_image_keeps_its_mode_until_it_is_a_tensor(mode):
    image = PIL.Image.fromarray(PIXELS).convert(mode)
    steps = T.Compose([T.Pad((2, 1, 0, 1)), T.CenterCrop((13, 4)), T.RandomHorizontalFlip(1)])
    assert steps(image).mode == mode
    identical(T.ToTensor()(steps(image)), steps(T.ToTensor()(image)))
    expected = np.atleast_3d(image).transpose(2, 0, 1) / (1 if mode in ("1", "I", "F") else 255)
    close(result := T.ToTensor()(image), expected)
    assert result.dtype == (ours.int32 if mode == "I" else ours.float32)


def test_gradients_reach_the_image(backend):
    def loss(x):
        x = F.rotate(F.resize(F.pad(x, 2, 0.5), [7, 9]), 20, 2, fill=0.2)
        return F.adjust_hue(F.adjust_contrast(x, 0.7), 0.2).square().sum()

    x, step = ours.tensor(PLANES).double().requires_grad_(), ours.randn(3, 11, 14).double() * 1e-4
    loss(x).backward()
    close((x.grad * step).sum() * 100, (loss(x + step) - loss(x - step)) * 50, 1e-3)


@pytest.mark.filterwarnings("ignore:.*eagerly")
@pytest.mark.parametrize("case", [CASES[0], *CASES[12::2], "Normalize([1, 2, 3], [2])"])
def test_a_compiled_transform_gives_what_it_would_eagerly(case, replaying):
    transform = ours.nn.Sequential(pickle.loads(pickle.dumps(eval(f"T.{case}"))))
    results = []
    for function in transform, ours.compile(transform):
        ours.manual_seed(0)
        results.append([function(ours.tensor(PLANES / n)).clone() for n in range(1, 5)])
    for eager, compiled in zip(*results, strict=True):
        close(compiled, eager)


def test_trivial_augment_gives_torchvisions_pixels():
    image = PIL.Image.fromarray(np.random.randint(20, 230, (40, 50, 3)).astype("uint8"))
    augment = T.TrivialAugmentWide()
    pixels = b"".join(augment(image).tobytes() for _ in range(200))
    assert zlib.crc32(pixels) == 1351438379  # recorded from torchvision 0.28
    with pytest.raises(TypeError, match="before ToTensor"):
        augment(ours.ones(3, 4, 4))


if __name__ == "__main__":
    import torch
    import torchvision.transforms.v2

    rows = (f"{json.dumps(x)}: {outcome(torch, torchvision.transforms, x)}" for x in CASES)
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
