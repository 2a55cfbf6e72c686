import gzip
import itertools

import numpy as np
import pytest

import needle as ndl
from needle import data
from tests.helpers import close, identical, idx_bytes, write_idx_set

IMAGES = np.arange(3 * 28 * 28).reshape(3, 28, 28) % 256
GOOD, LABELS = idx_bytes(IMAGES), idx_bytes([1, 2, 3])


@pytest.fixture
def files(tmp_path):
    def write(images=GOOD, labels=LABELS):
        (tmp_path / "images").write_bytes(images)
        (tmp_path / "labels").write_bytes(labels)
        return tmp_path / "images", tmp_path / "labels"

    return write


def test_the_last_batch_may_be_short(backend):
    dataset = data.NDArrayDataset(np.arange(7.0))
    loader = data.DataLoader(dataset, batch_size=3)
    assert [x.tolist() for (x,) in loader] == [[0, 1, 2], [3, 4, 5], [6]]
    assert (len(loader), len(data.DataLoader(dataset, 3, drop_last=True))) == (3, 2)
    close(ndl.cat([x for (x,) in loader]).mean(), 3)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"images": gzip.compress(GOOD)[:200]}, "images is a truncated"),
        ({"images": gzip.compress(GOOD)[:-6] + b"xxxxxx"}, "images is a truncated or damaged"),
        ({"images": b""}, "images is truncated"),
        ({"images": b"<!DOCTYPE html>"}, "images .* magic number is 1008813135, and 2051"),
        ({"images": GOOD[:-1]}, "images is truncated.* 2351 of 2352"),
        ({"images": GOOD + b"x"}, "images goes on"),
        ({"images": LABELS}, "images .* 2049, and 2051"),
        ({"labels": GOOD}, "labels .* 2051, and 2049"),
        ({"labels": idx_bytes([1, 2])}, "images has 3 images, but .*labels has 2"),
        (
            {"images": np.array([2051, 2**31, 28, 28], ">u4").tobytes()},
            "images claims .*2147483648",
        ),
    ],
)
def test_damaged_idx_files_are_named(files, contents, message):
    with pytest.raises(ValueError, match=message):
        data.parse_mnist(*files(**contents))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["-idx3-ubyte", ".idx3-ubyte", "-idx3-ubyte.gz", ".idx3-ubyte.gz"])
def test_idx_files_are_found_under_any_name_and_packing(tmp_path, mnist, name, pack):
    original = write_idx_set(tmp_path, mnist, 5, 5) / "train-images-idx3-ubyte.gz"
    contents = gzip.decompress(original.read_bytes())
    original.unlink()
    with pytest.raises(FileNotFoundError, match=f"train-images{name}"):
        data.load_mnist(tmp_path)
    (tmp_path / f"train-images{name}").write_bytes(pack(contents))
    identical(data.load_mnist(tmp_path)[0], mnist[0][:5])


def write_set(root, pattern, label=1, test="t10k"):
    """`pattern` is a path with {0} for "train-images" and the like, and {1} for "idx3-ubyte"."""
    for part, count in ("train", 3), (test, 2):
        for kind, array in ("images", IMAGES[:count]), ("labels", np.full(count, label)):
            path = root / pattern.format(f"{part}-{kind}", f"idx{array.ndim}-ubyte")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(idx_bytes(array))
    return path


@pytest.mark.parametrize(
    ("patterns", "test"),
    [
        (["raw/{0}-{1}", "raw/{0}-{1}.gz"], "t10k"),  # torchvision's MNIST/
        (["FashionMNIST/raw/{0}-{1}"], "t10k"),
        (["{0}-{1}/{0}-{1}", "{0}.{1}"], "t10k"),  # Kaggle's
        (["archive/{0}-{1}/{0}.{1}"], "t10k"),
        (["gzip/emnist-letters-{0}-{1}.gz"], "test"),
        (["my [set]/{0}-{1}", "my [set]/._{0}-{1}", "__MACOSX/my [set]/._{0}-{1}"], "t10k"),
    ],
)
def test_a_set_is_found_in_the_folders_that_downloads_have(tmp_path, patterns, test):
    file, *_ = [write_set(tmp_path, pattern, test=test) for pattern in patterns]
    for path in tmp_path, file:
        X, y, X_test, y_test = data.load_mnist(path)
        close(X, IMAGES.reshape(3, -1) / 255)
        assert (y.tolist(), len(X_test), y_test.tolist()) == ([1, 1, 1], 2, [1, 1])


@pytest.mark.parametrize(
    "patterns",
    [
        ("emnist-digits-{0}-{1}", "emnist-letters-{0}-{1}"),
        ("MNIST/raw/{0}-{1}", "fashion/{0}-{1}"),
    ],
)
def test_of_several_sets_one_must_be_chosen(tmp_path, patterns):
    files = [write_set(tmp_path, pattern, label) for label, pattern in enumerate(patterns)]
    with pytest.raises(ValueError, match="holds 2 sets") as refusal:
        data.load_mnist(tmp_path)
    offered = str(refusal.value).partition("file: ")[2].split(", ")
    assert sorted(data.load_mnist(file)[3][0] for file in offered) == [0, 1]
    files[0].unlink()
    with pytest.raises(FileNotFoundError, match="t10k-labels"):  # and the other set's is not taken
        data.load_mnist(min(offered))
    write_set(tmp_path, "{0}-{1}", 7)
    assert data.load_mnist(tmp_path)[1][0] == 7


@pytest.mark.parametrize("other", ["{0}-{1}.gz", "{0}.{1}", "{0}.{1}/{0}-{1}"])
def test_different_sets_under_two_spellings_are_not_confused(tmp_path, other):
    files = [write_set(tmp_path, pattern, i) for i, pattern in enumerate(("{0}-{1}", other))]
    with pytest.raises(ValueError, match="sets that differ"):
        data.load_mnist(tmp_path)
    assert [data.load_mnist(file)[1][0] for file in files] == [0, 1]


def test_a_set_beside_its_own_archives_is_one_set(tmp_path):
    write_set(tmp_path, "{0}-{1}")
    for file in list(tmp_path.iterdir()):
        file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes()))
    assert data.load_mnist(tmp_path)[1].tolist() == [1, 1, 1]


def test_a_folder_without_a_set_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"{tmp_path.name}.*unpack"):
        data.load_mnist(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        data.load_mnist(tmp_path / "absent")


def test_the_shipped_mnist(mnist):
    assert [(a.shape, a.dtype) for a in mnist] == [
        ((60000, 784), "f"), ((60000,), "B"), ((10000, 784), "f"), ((10000,), "B"),
    ]  # fmt: skip
    assert (mnist[0].min(), mnist[0].max(), mnist[1][:5].tolist()) == (0, 1, [5, 0, 4, 1, 9])


def test_shuffling_draws_one_permutation_an_epoch(backend):
    loader = data.DataLoader(data.TensorDataset(ndl.arange(10), np.arange(10.0)), 4, shuffle=True)
    epochs = [[ndl.cat(column) for column in zip(*loader, strict=True)] for _ in range(2)]
    np.random.seed(0)
    for first, second in epochs:
        identical(first, order := np.random.permutation(10).astype("int64"))
        identical(second, order.astype(float))


def test_arrays_are_batched_by_one_gather(capsys):
    part, rest = data.random_split(data.NDArrayDataset(np.arange(10), np.ones((10, 3))), [0.7, 0.3])
    with ndl.profile() as profile:
        ((values, _),) = data.DataLoader(part, 7)
    assert profile.calls["gather"] == 2
    assert sorted(values.tolist() + [rest[i][0] for i in range(3)]) == list(range(10))


def test_a_subclass_that_changes_its_items_is_asked_for_each():
    class Doubled(data.NDArrayDataset):
        def __getitem__(self, i):
            return {"x": 2 * self.arrays[0][i], "name": f"row {i}", "weight": 0.5}

    (batch,) = data.DataLoader(Doubled(np.eye(2)), 2)
    identical(batch["x"], 2 * np.eye(2))
    identical(batch["weight"], np.float32([0.5, 0.5]))
    assert batch["name"] == ["row 0", "row 1"]


def test_transforms_draw_as_the_course_does(files):
    dataset = data.MNISTDataset(*files(), [data.RandomFlipHorizontal(0.7), data.RandomCrop(2)])
    images, labels = next(iter(data.DataLoader(dataset, 3)))
    np.random.seed(0)
    for ours, image in zip(images, IMAGES / 255, strict=True):
        image = image[:, ::-1] if np.random.rand() < 0.7 else image
        shifts = np.random.randint(-2, 3, size=2)
        close(ours, np.roll(np.pad(image, 2), -shifts, (0, 1))[2:-2, 2:-2].ravel())
    assert labels.tolist() == [1, 2, 3] and dataset[:2][0].shape == (2, 784)


@pytest.mark.parametrize(("size", "shape"), [(28, (28, 28, 1)), (24, (32, 32, 3)), (8, (16, 99))])
def test_random_crop_refuses_the_size_of_a_crop(size, shape):
    with pytest.raises(ValueError, match="largest shift, not the size"):
        data.RandomCrop(size)(np.ones(shape))
    assert data.RandomCrop(4)(np.ones(shape)).shape == shape


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"\[2, 3\]"):
        data.NDArrayDataset(np.ones(2), np.ones(3))
    with pytest.raises(ValueError, match="batch_size"):
        data.DataLoader([], 0)
    with pytest.raises(ValueError, match="leave shuffle out"):
        data.DataLoader([1], shuffle=True, sampler=[0])
    with pytest.raises(ValueError, match="leave batch_size"):
        data.DataLoader([1], 2, batch_sampler=[[0]])
    with pytest.raises(ValueError, match="3 items"):
        data.random_split([1, 2, 3], [1, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [4, 0, 0, -1, 2], "batch_size": 2},
        {"sampler": np.int32([4, 0, 3, 1, 2]), "batch_size": 2, "drop_last": True},
        {"sampler": range(0)},
        {"batch_sampler": [[3], (0, 4, 1), np.array([2, 2]), np.uint8([1])]},
        {"batch_size": 3, "collate_fn": lambda items: items[-1]},
        {"sampler": [1, 3, 2], "batch_size": 2, "collate_fn": lambda items: items[0]},
    ],
)
def test_samplers_and_collate_fn_give_pytorchs_batches(options, backend, torch):
    x, y = np.random.randn(5, 2), np.arange(5)
    theirs = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), **options)
    for dataset in data.TensorDataset(x, ndl.tensor(y)), theirs.dataset:
        ours = data.DataLoader(dataset, **options)
        assert len(ours) == len(theirs)
        for a, b in zip([*ours, *ours], [*theirs, *theirs], strict=True):
            identical(a[0], b[0])
            identical(a[1], b[1])


def test_a_sampler_may_be_endless_or_give_any_keys(backend):
    endless = data.DataLoader(np.arange(3), 2, sampler=itertools.cycle([2, 1, 0]))
    assert [x.tolist() for x in itertools.islice(endless, 3)] == [[2, 1], [0, 2], [1, 0]]
    (by_name,) = data.DataLoader({"a": 1, "b": 2}, 2, sampler="ba")
    (by_tensor,) = data.DataLoader([1, 2], 2, sampler=ndl.tensor([1, 0]))
    assert by_name.tolist() == by_tensor.tolist() == [2, 1]
    with pytest.raises(IndexError):
        list(data.DataLoader(np.arange(3), sampler=[3]))


def test_collate_fn_can_pad_items_of_different_lengths():
    def padded(rows):
        longest = max(map(len, rows))
        return data.default_collate([np.pad(row, (0, longest - len(row))) for row in rows])

    (batch,) = data.DataLoader([[1], [2, 3]], 2, collate_fn=padded)
    assert batch.tolist() == [[1, 0], [2, 3]]
