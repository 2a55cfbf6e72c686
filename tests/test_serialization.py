import json
import os
import pickle
import pkgutil
import sys
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy

import needle as ndl
import needle.torch
from needle import nn, optim
from tests.helpers import ROOT, close, host_only, identical, python

pytestmark = pytest.mark.usefixtures("backend")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's locks and modes")

KILLED_SAVE = """import os, sys, needle
os.fsync = lambda _: os._exit(9)
needle.save([3], sys.argv[1])"""


def test_any_layout_survives_saving(tmp_path):
    a = np.arange(6.0).reshape(2, 3)
    state = {
        "t": ndl.tensor(a).T,
        "scalar": ndl.tensor(2.0),
        "swapped": a.astype(">f8"),
        "none": a[:0] > 0,
    }
    ndl.save(state, tmp_path / "f")
    for loaded in ndl.load(tmp_path / "f"), safetensors.numpy.load_file(tmp_path / "f"):
        identical(loaded["t"], a.T)
        identical(loaded["scalar"], np.float32(2))
        identical(loaded["swapped"], a)
        identical(loaded["none"], a[:0] > 0)


def test_nesting_survives(tmp_path):
    plain = {1: (None, True, 2**70, float("inf")), "é": [{}, "x"]}
    ndl.save({"plain": plain, "a/b": np.ones(1), "a": {"b": np.zeros(1)}}, tmp_path / "f")
    loaded = ndl.load(tmp_path / "f")
    assert (loaded["plain"], loaded["a/b"].item(), loaded["a"]["b"].item()) == (plain, 1, 0)
    with pytest.raises(TypeError, match=r"Linear at model; save its state_dict"):
        ndl.save({"model": nn.Linear(1, 1)}, tmp_path / "f")


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "f"
    ndl.save([1], path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*\bf'$"):
        patch.setattr(os, "fsync", full_disk)
        ndl.save([2], path)
    assert list(tmp_path.iterdir()) == [path]
    assert python("-c", KILLED_SAVE, path).returncode == 9
    assert ndl.load(path) == [1]


def test_killed_saves_do_not_pile_up(tmp_path):
    path, others = tmp_path / "run[1]", [".run[1].backup.tmp", ".run1.01234567.tmp"]
    for name in others:
        (tmp_path / name).write_text("another's")
    for _ in range(2):
        assert python("-c", KILLED_SAVE, path).returncode == 9
        assert len(list(tmp_path.iterdir())) == 3
    ndl.save([1], path)
    assert {file.name for file in tmp_path.iterdir()} == {path.name, *others}


@pytest.mark.parametrize(
    "moment",
    ["os.fsync", *[pytest.param(x, marks=on_posix) for x in ("fcntl.flock", "os.replace")]],
)
def test_a_save_leaves_a_concurrent_one_alone(tmp_path, moment):
    def interrupt(*args):
        patch.undo()
        ndl.save(["between"], tmp_path / "f")
        original(*args)

    original = pkgutil.resolve_name(moment)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moment, interrupt)
        ndl.save(["last"], tmp_path / "f")
    assert ndl.load(tmp_path / "f") == ["last"] and len(list(tmp_path.iterdir())) == 1


@on_windows
def test_a_refused_save_leaves_no_temporary_file(tmp_path):
    ndl.save([1], path := tmp_path / "f")
    with open(path, "rb"), pytest.raises(PermissionError):
        ndl.save([2], path)
    path.chmod(0o400)
    with suppress(PermissionError):  # Wine lets root replace it
        ndl.save([1], path)
    assert ndl.load(path) == [1] and list(tmp_path.iterdir()) == [path]


@on_posix
def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    ndl.save([1], link)
    assert link.is_symlink() and ndl.load(real) == [1] and real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cannot load .*damaged"),
        (lambda data: b"", "cannot load .*damaged"),
        (lambda data: data.replace(b'format":"1"', b'format":"2"'), "damaged.* format '2'"),
        (lambda data: data.replace(b"tensor", b"rosnet"), "damaged.* bad entry"),
        (lambda data: data.replace(b'"F32"', b'"F16"'), "cannot load .*damaged"),
    ],
)
def test_damaged_files_are_named(tmp_path, damage, message):
    path = tmp_path / "damaged"
    ndl.save({"w": ndl.ones(2)}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ndl.load(path)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda file: np.savez(file, w=np.ones(2)), r"\.npz archive.*numpy\.load"),
        (lambda file: np.savez_compressed(file, np.ones(2)), r"\.npz archive"),
        (lambda file: np.save(file, np.ones(2)), r"\.npy file"),
        (lambda file: pickle.dump({"w": 1}, file), "is a pickle"),
    ],
)
def test_a_file_of_another_format_is_named(tmp_path, write, words):
    with open(tmp_path / "weights", "wb") as file:
        write(file)
    with pytest.raises(ValueError, match=words):
        ndl.load(tmp_path / "weights")


LIMITED = """
import resource, sys
import numpy as np, safetensors, needle as ndl

def leave_spare(megabytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))

MEGABYTE = 1 << 18  # in float32s
"""
limits_memory = pytest.mark.skipif(
    sys.platform != "linux" or "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="needs a limit on the address space",
)


@limits_memory
@host_only
def test_saving_and_loading_make_no_second_copy(tmp_path, backend):
    program = """
state = {"a": ndl.ones(50 * MEGABYTE), "transposed": ndl.ones(50, MEGABYTE).T}
leave_spare(20)
ndl.save(state, sys.argv[1])
try:
    ndl.load(sys.argv[1])
except MemoryError:
    leave_spare(125)
    print([x[-1].max().item() for x in ndl.load(sys.argv[1]).values()])
"""
    options = {"NEEDLE_BACKEND": str(ndl.device()), "NEEDLE_NUM_THREADS": "1"}
    result = python("-c", LIMITED + program, tmp_path / "f", **options)
    assert result.stdout == "[1.0, 1.0]\n", result.stderr


@limits_memory
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_idle_memory_makes_room_for_an_allocation(backend):
    program = """
large = ndl.ones(200 * MEGABYTE)
del large
kept = ndl.ones(40 * MEGABYTE)
idle = ndl.ones(60 * MEGABYTE)
del idle
leave_spare(10)
ndl.ones(40 * MEGABYTE)
"""
    result = python("-c", LIMITED + program, NEEDLE_BACKEND="cpu", NEEDLE_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr


def test_the_wrong_state_changes_nothing():
    model = nn.Linear(3, 2)
    before = model.state_dict()
    for state, message in [
        (
            {"bias": np.ones(2), "weight": np.ones((1, 2))},
            r"weight has shape \(1, 2\), not \(3, 2\)",
        ),
        ({"weight": np.ones((3, 2))}, "bias is missing"),
        (before | {"bias": np.ones(2), "gain": np.ones(2)}, "gain is not expected"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state)
        for key, value in model.state_dict().items():
            identical(value, before[key])
    optimizer = optim.Adam(model.parameters())
    for _ in range(2):
        snapshot = optimizer.state_dict()
        model(ndl.ones(1, 3)).backward()
        optimizer.step()
    close(before["bias"], [0, 0])
    close(snapshot["state"][0]["step"], 1)
    smaller = optim.Adam((layer := nn.Linear(2, 2)).parameters())
    smaller.step(layer(ndl.ones(1, 2)).backward)
    for other in optim.SGD(model.parameters()), smaller:
        with pytest.raises(ValueError, match="does not fit"):
            optimizer.load_state_dict(other.state_dict())


def test_a_foreign_square_weight_needs_a_layout(tmp_path):
    weight, model = np.float32([[1, 2], [3, 4]]), nn.Linear(2, 2, bias=False)
    safetensors.numpy.save_file({"model.weight": weight}, tmp_path / "theirs")
    ndl.save({"weight": ndl.load(tmp_path / "theirs")["model.weight"]}, tmp_path / "renamed")
    state = ndl.load(tmp_path / "renamed")
    with pytest.raises(ValueError, match="layout='torch'"):
        model.load_state_dict(state)
    for layout, expected in ("torch", weight.T), ("needle", weight):
        model.load_state_dict(state, layout=layout)
        identical(model.weight, expected)


@pytest.mark.parametrize("form", [np.float32, list, tuple])
@pytest.mark.parametrize("weight", [[[1, 2], [3, 4]], [[1, 2], [3, 4], [5, 6]]])
def test_plain_weights_that_fit_pytorchs_layout_need_a_layout(form, weight):
    model = nn.Linear(2, len(weight), bias=False)
    with pytest.raises(ValueError, match=r"layout='torch'.*layout='needle'"):
        model.load_state_dict({"weight": form(weight)})
    model.load_state_dict({"weight": form(weight)}, layout="torch")
    identical(model.weight, np.float32(weight).T)


def test_a_saved_numpy_weight_still_needs_a_layout(tmp_path):
    ndl.save({"weight": np.eye(2, k=1)}, tmp_path / "f")
    with pytest.raises(ValueError, match="layout='torch'"):
        nn.Linear(2, 2, bias=False).load_state_dict(ndl.load(tmp_path / "f"))


def three_layers(nn, outputs=2):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, outputs))


def test_a_partial_state_loads_as_in_pytorch(backend, torch):
    ours, theirs = three_layers(nn), three_layers(torch.nn)
    assert ours.load_state_dict(theirs.state_dict(), layout="torch") == ([], [])
    state = dict(three_layers(torch.nn).state_dict(), head=torch.ones(1))
    del state["0.bias"], state["2.weight"]
    result = ours.load_state_dict(state, layout="torch", strict=False)
    expected = theirs.load_state_dict(state, strict=False)
    assert result._asdict() == expected._asdict() and all(result)
    with pytest.raises(ValueError, match=r"2\.bias has shape"):
        ours.load_state_dict(three_layers(nn, 3).state_dict(), strict=False)
    for key, value in ours.state_dict(layout="torch").items():
        identical(value, theirs.state_dict()[key])


def test_weights_go_back_to_pytorch(backend, torch, tmp_path):
    from safetensors.torch import load_file

    x, ours, theirs = np.random.randn(8, 4).astype("f"), three_layers(nn), three_layers(torch.nn)
    ours(x)
    ndl.save(ours.state_dict(layout="torch"), tmp_path / "weights")
    theirs.load_state_dict(load_file(tmp_path / "weights"))
    close(ours.eval()(x), theirs.eval()(torch.tensor(x)), 1e-5)
    for state in ours.state_dict(layout="torch"), ndl.load(tmp_path / "weights"):
        assert state["0.weight"].device is ours[0].weight.device
        with pytest.raises(ValueError, match=r"0\.weight .*layout='torch'"):
            ours.load_state_dict(state)
        (again := three_layers(nn)).load_state_dict(state, layout="torch")
        identical(again.eval()(x), ours(x))


def test_a_state_for_pytorch_stays_on_the_models_device():
    state = nn.Linear(2, 3, device="sealed").double().state_dict(layout="torch")
    assert {(x.device, x.dtype.name) for x in state.values()} == {(ndl.device("sealed"), "float64")}


def training_run():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 1))
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    schedule = optim.StepLR(optimizer, 2, 0.5)

    def step():
        loss = nn.MSELoss()(model(ndl.randn(4, 2)), ndl.ones(4, 1))
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.item()

    return {"model": model, "optimizer": optimizer, "schedule": schedule}, step


def test_format_1_still_opens():
    """The fixture was saved after three steps of `training_run`, with the next three losses."""
    saved = ndl.load(ROOT / "tests/fixtures/format_1.safetensors")
    parts, step = training_run()
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    ndl.set_rng_state(saved["random"])
    close([step() for _ in range(3)], saved["next losses"], 1e-4)


def write_raw(path, dtype, shape, data):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"fc.weight": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


@pytest.mark.parametrize(("dtype", "name"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_half_precision_loads_exactly_as_float32(tmp_path, dtype, name, torch):
    every = np.arange(2**16, dtype="<u2").view("<i2").reshape(256, 256)
    for bits in every, every[60, 1, ...], every[:0]:
        loaded = ndl.load(write_raw(tmp_path / "f", dtype, bits.shape, bits.tobytes()))
        identical(loaded["fc.weight"], torch.tensor(bits).view(getattr(torch, name)).float())


@pytest.mark.parametrize(("dtype", "size"), [("F8_E4M3", 1), ("C64", 8)])
def test_a_tensor_of_another_dtype_is_named(tmp_path, dtype, size):
    with pytest.raises(ValueError, match=f"'fc.weight' has the dtype {dtype}"):
        ndl.load(write_raw(tmp_path / "f", dtype, [1], bytes(size)))


def test_needle_torch_does_not_take_an_npz_file_for_a_pickle(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.ones(2))
    with pytest.raises(ValueError, match=r"\.npz archive"):
        needle.torch.load(tmp_path / "w.npz")
