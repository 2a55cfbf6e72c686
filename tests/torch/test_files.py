"""PyTorch's files, both ways. PyTorch 2.13 wrote the fixtures, from `sample(torch)`."""

import argparse
import collections
import enum
import gc
import io
import os
import pickle
import tracemalloc
import types
import weakref
import zipfile
from pathlib import Path, PurePosixPath

import numpy as np
import pytest

import needle as ndl
import needle.torch as ours
from needle.torch import nn
from needle.torch.serialization.safetensors import OpenFile
from tests.helpers import ROOT, close, identical, python, share_memory

ZIP, OLDER = (ROOT / f"tests/fixtures/pytorch_{name}.pt" for name in ("zip", "older"))
both_formats = pytest.mark.parametrize("path", [ZIP, OLDER], ids=["zip", "older"])


def sample(torch, half=lambda x: x.half(), bfloat16=lambda x: x.bfloat16()):
    x = torch.arange(12.0).reshape(3, 4)
    state = collections.OrderedDict(x=x, t=x.t(), part=x[1:, ::2], wide=x[0, 1].expand(2, 3))
    state._metadata = {"": {"version": 1}}
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    return {
        "state": state,
        "tied": [weight, weight, torch.nn.Parameter(torch.tensor([1, 2]), False)],
        "halves": [half(x / 4), bfloat16(x[:2] * -8)],
        "others": [x > 4, torch.tensor(7).byte(), torch.zeros(0, 3), x.clone().requires_grad_()],
        "values": (x.shape, torch.float32, torch.bfloat16, torch.device("cpu"), {1}, b"\xff", "é"),
    }


def our_sample():
    return sample(ours, lambda x: x, lambda x: x)


def described(x):
    """The same for an object of either library."""
    if isinstance(x, dict):
        items = [(key, described(value)) for key, value in x.items()]
        return type(x).__name__, items, getattr(x, "_metadata", None)
    if isinstance(x, list | tuple):
        return type(x).__name__, [described(item) for item in x]
    if hasattr(x, "requires_grad"):
        facts = x.requires_grad, x.is_contiguous(), x.detach().numpy().dtype, tuple(x.shape)
        return type(x).__name__, x.tolist(), facts
    if hasattr(x, "itemsize") and not hasattr(x, "tolist"):
        return "dtype", x.itemsize
    return "device" if type(x).__name__.lower() == "device" else (type(x).__name__, repr(x))


def saved(torch, obj, **options):
    torch.save(obj, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def rezipped(change, compression=zipfile.ZIP_STORED, source=ZIP):
    file = io.BytesIO()
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(file, "w", compression) as new:
        folder = old.namelist()[0].partition("/")[0]
        records = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        for name, data in (records | change(records)).items():
            new.writestr(f"{folder}/{name}", data)
    return io.BytesIO(file.getvalue())


@both_formats
def test_pytorchs_files_load(backend, path):
    with open(path, "rb") as file:
        results = ours.load(path), ours.load(file), ours.load(path, weights_only=False)
    for loaded in *results, ours.load(saved(ours, results[0])):
        assert described(loaded) == described(our_sample())
        assert loaded["tied"][0] is loaded["tied"][1]
        assert loaded["values"][1:4] == (ours.float32, ours.bfloat16, ours.device("cpu"))
        state = loaded["state"]
        state["x"].add_(100)
        assert all(x.min() >= 100 and x.device is ndl.device() for x in state.values())


@both_formats
def test_needles_own_load_reads_them_too(backend, path):
    loaded = ndl.load(path)
    identical(loaded["state"]["t"], np.arange(12, dtype="f4").reshape(3, 4).T)
    assert loaded["tied"][0].tolist() == [1, 1] and loaded["values"][0] == (3, 4)
    with pytest.raises(ValueError, match="layout='torch'"):
        ndl.nn.Linear(4, 3, bias=False).load_state_dict({"weight": loaded["state"]["x"]})


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_loads_our_files(backend, torch, tmp_path, mmap):
    ours.save(our_sample(), tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", mmap=mmap)
    assert described(loaded) == described(our_sample())
    assert loaded["values"][1:4] == (torch.float32, torch.bfloat16, torch.device("cpu"))
    assert loaded["tied"][0] is loaded["tied"][1]
    state = loaded["state"]
    assert state["x"].data_ptr() % 64 == 0 and state["wide"].stride() == (0, 0)
    assert state["x"].add_(100) is state["x"] and all(x.min() >= 100 for x in state.values())


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
def test_every_dtype_moves_both_ways(torch, dtype):
    values = np.array([[0, 1, 100], [3, 0, 5]], dtype)
    for source, target in (ours, torch), (torch, ours):
        x = source.from_numpy(values)
        whole, row = target.load(saved(source, [x, x[1]]))
        identical(whole, values)
        identical(row, values[1])


def test_a_tensor_alone_keeps_pytorchs_order_and_drops_what_it_does_not_show(backend, torch):
    def tensors(torch):
        x = torch.arange(24.0).reshape(1, 2, 3, 4)
        convolved = torch.nn.functional.conv2d(x, torch.ones(3, 2, 1, 1))
        return [convolved, x.permute(0, 2, 3, 1), x.mT * 2, x[0, 0, :, :1].expand(3, 5), x.flip(2)]

    for mine, theirs in zip(tensors(ours), tensors(torch), strict=True):
        loaded = torch.load(saved(ours, mine))
        assert described(loaded) == described(theirs) == described(ours.load(saved(ours, mine)))
    assert len(saved(ours, [ours.zeros(10**5)[:2], ours.ones(1).expand(10**5)]).read()) < 2000


def test_attributes_and_versions_move_both_ways(torch):
    for source, target in (ours, torch), (torch, ours):
        x, p = source.ones(2, requires_grad=True), source.nn.Parameter(source.ones(1))
        x.note, p._no_decay = "x", True
        file = saved(source, [x, p, source.__version__, source.device("cuda:1")])
        x, p, version, device = target.load(file, weights_only=False)
        assert (x.note, x.requires_grad, p._no_decay) == ("x", True, True)
        assert type(x) is target.Tensor and type(p) is target.nn.Parameter
        assert version > "2.9" and device == target.device("cuda", 1)


def test_needles_own_load_gives_plain_values(tmp_path):
    x, p = ours.ones(1), nn.Parameter(ours.zeros(1))
    x.note = p.note = "dropped"
    ours.save([x, p, ours.__version__, Settings(a=1), ours.device("mps")], tmp_path / "a.pt")
    x, p, *others = ndl.load(tmp_path / "a.pt")
    assert [x.item(), p.item(), *others] == [1, 0, ours.__version__, {"a": 1}, "mps"]


def from_a_gpu(path):
    def moved(data):
        return data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")

    if path is OLDER:
        return io.BytesIO(moved(path.read_bytes()))
    return rezipped(lambda records: {"data.pkl": moved(records["data.pkl"])})


@both_formats
@pytest.mark.parametrize(
    "location",
    ["cpu", ours.device("cpu"), {"cuda:0": "cpu"}, lambda s, _: s, lambda s, _: s.cpu()],
)
def test_a_file_from_a_gpu_is_mapped(path, location):
    loaded = ours.load(from_a_gpu(path), location)
    assert described(loaded["state"]) == described(our_sample()["state"])


@pytest.mark.parametrize("location", [None, {"cuda:1": "cpu"}, lambda storage, name: None])
def test_a_file_from_a_gpu_asks_for_a_location(location):
    with pytest.raises(ValueError, match=r"'cuda:0'; pass map_location='cpu'"):
        ours.load(from_a_gpu(ZIP), location)


def test_older_files_can_follow_each_other_in_a_stream():
    file = io.BytesIO(b"text" + OLDER.read_bytes() * 2)
    file.seek(4)
    assert described(ours.load(file)) == described(ours.load(file)) and not file.read()
    assert "state" in ours.load(types.SimpleNamespace(read=ZIP.read_bytes))
    with pytest.raises(ValueError, match=r"several archives|zip64"):  # as a newer zipfile says
        ours.load(io.BytesIO(ZIP.read_bytes() * 2))
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        ours.load(file)


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def holding(data):
    return rezipped(lambda _: {"data.pkl": data})


def test_only_a_trusted_file_runs_code(tmp_path):
    file = holding(pickle.dumps(Calls(os.mkdir, (str(tmp_path / "made"),)), 2))
    (tmp_path / "a.pt").write_bytes(file.getvalue())
    with pytest.raises(pickle.UnpicklingError, match=r"mkdir.*weights_only=False"):
        ours.load(tmp_path / "a.pt")
    with pytest.raises(ValueError, match="mkdir"):
        ndl.load(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()
    ours.load(file, weights_only=False)
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"ccollections\nCounter\nN}Vchanged\nK\1s\x86b.",  # sets an attribute of the class
        b"ctorch\nTensor\n)\x81}b.",
        b"ccollections\nOrderedDict.fromkeys\n.",
        b"\x82\1.",
        pickle.dumps(np.array([None]), 2),
        pickle.dumps(Calls(np.ndarray, ((1,), "O", bytes(8))), 2),
        pickle.dumps(Calls(bytearray, (2**40,)), 2),
        pickle.dumps(Calls(np.dtype, ("f4", False, False), (3, ">", *[None] * 3, -1, -1, 0)), 2),
        b"\x96" + (2**40).to_bytes(8, "little"),
        b"\x8e" + (2**40).to_bytes(8, "little"),
        b"Nr\xff\xff\xff\x7f",
    ],
)
def test_the_allow_list_cannot_be_misused(data):
    with pytest.raises(ValueError, match="cannot load"):
        ours.load(holding(data))
    assert not hasattr(collections.Counter, "changed") and np.dtype("f4").isnative


def one_tensor(length=12, offset=0, shape=(3, 4), strides=(4, 1), key="0"):
    def encoded(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    storage = b"(Vstorage\nctorch\nFloatStorage\n" + encoded(key, "cpu", length) + b"tQ"
    view = encoded(offset, shape, strides, False, None)
    return holding(b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"tR.")


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"offset": 1}, "does not fit"),
        ({"shape": (4, 4)}, "does not fit"),
        ({"strides": (4, 2**62)}, "does not fit"),
        ({"shape": (2**30, 2**30), "strides": (0, 0)}, "does not fit"),
        ({"offset": -1}, "bad size"),
        ({"offset": 8, "strides": (-4, 1)}, "bad size"),
        ({"length": 2**40}, "too short"),
        ({"length": 13}, "does not have 52 bytes"),
        ({"key": "absent"}, "missing"),
    ],
)
def test_sizes_offsets_and_strides_are_checked(change, words, weights_only):
    assert ours.load(one_tensor())[2, 3] == 11
    with pytest.raises(ValueError, match=words):
        ours.load(one_tensor(**change), weights_only=weights_only)


def test_damage_is_found():
    data, values = ZIP.read_bytes(), np.arange(12, dtype="f4").tobytes()
    with pytest.raises(ValueError, match=r"damaged.*CRC"):
        ours.load(io.BytesIO(data.replace(values, values[::-1])))
    for whole in data, OLDER.read_bytes():
        for size in 40, len(whole) // 2, len(whole) - 1:
            with pytest.raises(ValueError, match="short"):
                ours.load(io.BytesIO(whole[:size]))


def test_compression_is_read_unless_it_is_a_bomb():
    assert "state" in ours.load(rezipped(lambda _: {}, zipfile.ZIP_DEFLATED))
    with pytest.raises(ValueError, match="claim to unpack"):
        ours.load(rezipped(lambda _: {"data.pkl": bytes(10**6)}, zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pickle.dumps([1]), "pickle.load"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (rezipped(lambda _: {"constants.pkl": b""}).read(), "TorchScript"),
    ],
    ids=["pickle", "lfs", "html", "script"],
)
def test_other_files_are_named(data, words):
    with pytest.raises(ValueError, match=words):
        ours.load(io.BytesIO(data))


def test_what_needle_lacks_raises(torch):
    x = torch.eye(2)
    for obj in x.to_sparse(), x * 1j, x.to(torch.float8_e5m2), x.untyped_storage(), x._neg_view():
        with pytest.raises(ValueError, match="needle lacks"):
            ours.load(saved(torch, obj), weights_only=False)


def test_settings_and_arrays_move_both_ways(torch):
    arrays = [np.eye(2, dtype="f4").T, np.array(["ab"]), np.zeros(0, int), np.float32(2)]
    state = {"args": argparse.Namespace(lr=0.1, out=Path("a/b")), "arrays": arrays}
    for loaded in (
        ours.load(saved(ours, state)),
        ours.load(saved(ours, state, pickle_protocol=5)),
        ours.load(saved(torch, state)),
        torch.load(saved(ours, state), weights_only=False),
    ):
        assert described(loaded) == described(state)


class Settings(collections.UserDict):
    pass


Point = collections.namedtuple("Point", "x y")
Level = enum.IntEnum("Level", "LOW")


def test_plain_data_in_other_containers_loads_by_default():
    x = ours.ones(2)
    state = [Settings(x=x), Point(x[1:], Level.LOW), np.arange(2, dtype=">i4")]
    settings, point, array = ours.load(saved(ours, state))
    assert type(settings) is dict and point[1] == 1 and share_memory(settings["x"], point[0])
    assert array.tolist() == [0, 1]
    trusted = ours.load(saved(ours, state), weights_only=False)
    assert list(map(type, trusted)) == list(map(type, state))
    for mapping in types.MappingProxyType({"a": 1}), collections.defaultdict(lambda: 0, a=1):
        assert ours.load(saved(ours, mapping)) == {"a": 1}


def test_a_program_can_allow_its_classes():
    state = [PurePosixPath("a"), Settings(a=1)]
    with ours.serialization.safe_globals([PurePosixPath, Settings]):
        assert type(ours.load(saved(ours, state))[1]) is Settings
    with pytest.raises(pickle.UnpicklingError, match="PurePosixPath"):
        ours.load(saved(ours, state))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(2))
        self.lstm, self.mix = nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 4, 0.0)
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.heads[1].weight, self.activation = self.heads[0].weight, ours.tanh

    def forward(self, x):
        x = self.mix(self.lstm(self.body(x))[0])
        return self.heads[1](self.activation(self.heads[0](x)))


def test_a_whole_model_and_its_optimizer_go_on_training(backend):
    def step(model, optimizer):
        optimizer.zero_grad()
        (loss := model(x).square().sum()).backward()
        optimizer.step()
        return loss.item()

    x, model = ours.randn(2, 1, 3, 3), Net()
    step(*(both := (model, ours.optim.SGD(model.parameters(), 0.1, 0.9))))
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        ours.load(saved(ours, both))
    again = ours.load(saved(ours, both), weights_only=False)
    assert type(again[0]) is Net and again[0].heads[0].weight is again[0].heads[1].weight
    close([step(*again), step(*again)], [step(*both), step(*both)])


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_whole_model_does_not_cross_between_the_libraries(torch, weights_only):
    with pytest.raises(ValueError, match=r"Linear.*state_dict"):
        ours.load(saved(torch, torch.nn.Linear(1, 1)), weights_only=weights_only)
    with pytest.raises((AttributeError, pickle.UnpicklingError), match="only needle can load"):
        torch.load(saved(ours, Net()), weights_only=weights_only)


def test_a_programs_own_model_from_pytorch_is_refused():
    with pytest.raises(ValueError, match=r"Net.*state_dict"):
        ours.load(holding(f"c{__name__}\nNet\n)\x81.".encode("latin1")), weights_only=False)


def test_a_subclass_of_parameter_loads_as_a_parameter():
    class Weight(nn.Parameter):
        pass

    assert type(ours.load(saved(ours, Weight(ours.ones(1))))) is nn.Parameter


def test_training_resumes_in_the_other_library(torch):
    def start(torch):
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def step(torch, model, optimizer, schedule):
        optimizer.zero_grad()
        (loss := model(torch.eye(3, 2)).exp().sum()).backward()
        optimizer.step()
        schedule.step()
        return loss.item()

    for source, target in (ours, torch), (torch, ours):
        first, second = start(source), start(target)
        for _ in range(2):
            step(source, *first)
        states = target.load(saved(source, [part.state_dict() for part in first]))
        for part, state in zip(second, states, strict=True):
            part.load_state_dict(state)
        for _ in range(3):
            close(step(target, *second), step(source, *first), 1e-5)


def test_a_dataset_moves_both_ways(torch):
    for source, target in (ours, torch), (torch, ours):
        data = source.utils.data
        subset = data.Subset(data.TensorDataset(source.arange(4), source.ones(4, 2)), [3, 1])
        loaded = target.load(saved(source, subset), weights_only=False)
        assert next(iter(target.utils.data.DataLoader(loaded, 2)))[0].tolist() == [3, 1]


def test_a_failed_save_leaves_the_old_file(tmp_path):
    ours.save([1], path := tmp_path / "a.pt")
    with pytest.raises(TypeError, match="generator"):
        ours.save([ours.ones(1), (x for x in ())], path)
    assert ours.load(path) == [1] and list(tmp_path.iterdir()) == [path]


def test_saving_and_loading_make_no_second_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(ndl.backend.devices, "_DEFAULT", ndl.cpu_numpy())  # whose memory is traced
    x, size = ours.ones(2000, 2000), 16e6
    tracemalloc.start()
    try:
        ours.save([x, x.t()], tmp_path / "a.pt")
        ours.save(x[:, ::2], tmp_path / "b.pt")
        assert tracemalloc.get_traced_memory()[1] < 0.3 * size
        ours.load(tmp_path / "a.pt")
        assert size < tracemalloc.get_traced_memory()[1] < 1.2 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_loaded_tensors_memory_goes_with_it(weights_only):
    gc.disable()
    try:
        x = ours.load(ZIP, weights_only=weights_only)["state"]["x"]
        saved(ours, x)
        memory = weakref.ref(x.device.owner(x.cached_data))
        del x
        assert memory() is None
    finally:
        gc.enable()


def test_what_training_leaves_on_a_tensor_is_not_saved(native):
    model, x = nn.Linear(2, 2), ours.ones(1, 2, requires_grad=True)
    model.weight.register_hook(lambda grad: grad)
    compiled, optimizer = ours.compile(model), ours.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (y := compiled(x).relu_()).retain_grad()
        y.sum().backward()
        optimizer.step()
    state = [x, y, model.weight, x.grad, ndl.Tensor([1.0]) * 2]
    file = saved(ours, state)
    assert b"_from_type" not in file.getvalue() and b"_with_state" not in file.getvalue()
    assert all(a.grad is None and a.is_leaf for a in ours.load(file))


def test_a_safetensors_file_is_read_in_parts(backend, torch, tmp_path):
    from safetensors.torch import save_file

    x = torch.arange(6.0).reshape(2, 3)
    state = {"b": x.bfloat16(), "h": x.half(), "none": x[:0], "one": x[1, 1].bfloat16()}
    save_file(state, tmp_path / "a")
    with OpenFile(tmp_path / "a") as file:
        for name, values in state.items():
            identical(file.get_tensor(name).mul_(1), values.float())
        identical(file.get_slice("b")[1, 2], x[1, 2])
        identical(file.get_slice("h")[:, 1:], x[:, 1:])


SAFETENSORS = """
import sys
from safetensors import safe_open
from safetensors.torch import load, load_file, load_model, save, save_file, save_model
import torch

def tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model

path, x = sys.argv[1], torch.arange(6.0).reshape(2, 3)
save_file({"x": x, "n": torch.tensor(3)}, path, {"format": "pt"})
print(load(save({"x": x}))["x"].tolist())
print([type(y) is torch.Tensor for y in load_file(path).values()])
with safe_open(path, framework="pt", device="cpu") as file:
    part = file.get_slice("x")
    print(file.keys(), file.metadata(), file.get_tensor("n").item())
    print(part.get_shape(), part.get_dtype(), part[:, 1:].tolist())
print(type(safe_open(path, "np").get_tensor("x")))
print(load_model(tied(), path, strict=False)[0] == {"0.weight", "0.bias", "1.bias"})
save_model(model := tied(), path)
print(safe_open(path, "pt").metadata(), sorted(load_file(path)), load_model(again := tied(), path))
print(torch.equal(again[1].weight, model[0].weight))
"""


@pytest.mark.slow
def test_safetensors_torch_acts_as_it_does_on_pytorch(torch, tmp_path):
    (script := tmp_path / "script.py").write_text(SAFETENSORS)
    mine = python("-m", "needle.torch", script, tmp_path / "mine")
    assert mine.returncode == 0, mine.stderr
    assert mine.stdout == python(script, tmp_path / "theirs").stdout


class Log(list):
    pass


def test_a_containers_attributes_are_not_dropped(tmp_path):
    log, path = Log([1]), tmp_path / ("x" * 250)
    log.best = 2
    ours.save(log, path)
    assert ours.load(path, weights_only=False).best == 2
    with pytest.raises(Exception, match="weights_only=False"):
        ours.load(path)
