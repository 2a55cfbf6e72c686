"""The CUDA backend. Every test that takes a backend also runs it, as the device "sealed"."""

import copy
import itertools
import os
import pickle
import sys
from fractions import Fraction

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.backend import devices
from tests.backend.test_devices import training_run
from tests.helpers import (
    app,
    app_without,
    close,
    fails_in_one_line,
    identical,
    published,
    python,
    rows_of,
    within_mlp_tolerances,
    write_idx_set,
)
from tests.sealed import IS_REAL, cupy

pytestmark = pytest.mark.usefixtures("native")
needs_stand_in = pytest.mark.skipif(IS_REAL, reason="it alters the stand-in for CuPy")
WITH_CUPY = {} if IS_REAL else {"PYTHONPATH": os.pathsep.join(sys.path)}
GPUS = [f"cuda:{i}" for i in range(min(2, cupy.cuda.runtime.getDeviceCount()))]


@pytest.fixture
def unopened(monkeypatch):
    monkeypatch.setattr(devices, "DEVICES", {"cpu": ndl.cpu(), "cpu_numpy": ndl.cpu_numpy()})
    monkeypatch.setattr(devices, "_GPUS", {})


def test_a_gpu_has_one_device_under_all_its_names():
    gpu = ndl.cuda()
    assert gpu is ndl.cuda(0) is ndl.device("cuda") is ndl.device("cuda:0") is not ndl.cuda(1)
    assert (str(gpu), gpu.type) == ("cuda:0", "cuda")
    assert ndl.ones(1).cuda().device is nn.Linear(1, 1).cuda().weight.device is gpu
    assert not gpu.enabled() and not ndl.cuda.is_available()
    with pytest.raises(ValueError, match="unknown device 'cuda:x'"):
        ndl.device("cuda:x")


def test_naming_a_gpu_imports_nothing():
    program = "import sys, needle.torch, needle as ndl; ndl.cuda().enabled(); print(*sys.modules)"
    loaded = python("-c", program, **WITH_CUPY).stdout.split()
    assert "needle.torch" in loaded and "cupy" not in loaded


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit], ids=["eager", "jit"])
def test_training_follows_the_cpu(gpu, wrap):
    expected = training_run()[-1](12)
    model, _, _, train = training_run(wrap)
    model.to(gpu)
    close(train(12), expected, 1e-4)


@pytest.mark.parametrize("gpu", GPUS)
def test_copies_stay_on_their_gpu_and_a_checkpoint_goes_anywhere(gpu, tmp_path):
    model = nn.Linear(3, 2).to(gpu)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.weight.device is ndl.device(gpu)
        identical(twin.weight, model.weight)
    ndl.save(model.state_dict(), tmp_path / "model")
    for name in "cpu", *GPUS:
        weight = ndl.load(tmp_path / "model", name)["weight"]
        assert weight.device is ndl.device(name)
        identical(weight, model.weight)


def test_lbfgs_takes_its_history_to_the_gpu():
    w = ndl.tensor([1.0, 2], requires_grad=True)

    def step(w, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := (w**4).sum()).backward()
            return loss

        optimizer.step(closure)

    step(w, optimizer := ndl.optim.LBFGS([w], max_iter=3))
    moved = w.detach().cuda().requires_grad_()
    (resumed := ndl.optim.LBFGS([moved], max_iter=3)).load_state_dict(optimizer.state_dict())
    step(w, optimizer)
    step(moved, resumed)
    close(moved, w, 1e-5)


@pytest.mark.skipif(len(GPUS) < 2, reason="it needs two GPUs")
def test_two_gpus_share_nothing():
    x = ndl.tensor([1.0, 2], device="cuda:0", requires_grad=True)
    y = x.cuda(1)
    (y * y).sum().backward()
    assert (y.device, x.grad.device, x.grad.tolist()) == (ndl.cuda(1), ndl.cuda(0), [2, 4])
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        x + y


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["remainder", "floor_divide"])
def test_floats_divide_as_in_python(op, dtype):
    values = [0, -0.0, 1, -1, 0.1, -0.3, 7, 1e-40, 1e30, np.inf, -np.inf, np.nan]
    pairs = np.array(list(itertools.product(values, repeat=2)), dtype).T
    ours, expected = (
        device.download(device.apply(op, *(device.upload(a, a.dtype) for a in pairs)))
        for device in (ndl.device("cuda"), ndl.cpu_numpy())
    )
    identical(ours, expected)
    identical(np.signbit(ours[ours == 0]), np.signbit(expected[ours == 0]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("exponent", [-4, 0, 1, 2, 3])
def test_whole_powers_are_exact(exponent, dtype):
    bases = [*range(-99, 0), *range(1, 100)]
    expected = np.array([float(Fraction(base) ** exponent) for base in bases], dtype)
    identical(ndl.tensor(bases, dtype, "cuda") ** exponent, expected)


def test_a_fill_keeps_the_sign_of_zero():
    assert np.signbit(ndl.full((3,), -0.0, device="cuda").numpy()).all()


def test_argmax_takes_the_first_nan():
    x = ndl.tensor([[1, np.nan, np.inf, np.nan], [-np.inf] * 4, [0, 2, 2, 1]], device="cuda")
    assert x.argmax(1).tolist() == [1, 0, 1] and x.argmax().item() == 1


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float32"])
@pytest.mark.parametrize("op", ["copy", "add"])
def test_rows_with_one_target_do_not_race(op, dtype):
    values = np.random.randint(0, 3, (1000, 2)).astype(dtype)
    indices = np.random.randint(-3, 3, (2, 1000))
    results = []
    for device in ndl.device("cuda"), ndl.cpu_numpy():
        out = device.full((4, 4, 2), 0, values.dtype)
        device.scatter(op, out, *(device.upload(a, a.dtype) for a in (values, *indices)))
        results.append(device.download(out))
    identical(*results)


def test_a_scattered_sum_has_the_same_bits_every_time():
    table, rows = ndl.zeros(3, 64, device="cuda"), np.random.randint(3, size=5000)
    weights = ndl.randn(5000, 64, device="cuda")
    gradient = ndl.grad(lambda table: (table[rows] * weights).sum())
    identical(gradient(table), gradient(table))


def test_an_index_does_not_wrap_around():
    x = ndl.zeros(3, device="cuda")
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[[0, 3]]
    with pytest.raises(IndexError, match="index -4 is out of range"):
        x[[-4]] = 1


def test_no_part_of_a_broadcast_can_be_written():
    with pytest.raises(ValueError, match="cannot write to a broadcast"):
        ndl.zeros(3, device="cuda").broadcast_to((2, 3))[0].add_(1)


def test_subnormals_are_kept_even_if_the_program_has_used_cupy():
    program = (
        "import cupy, numpy as np, needle as ndl\n"
        "with cupy.cuda.Device(0):\n"
        "    cupy.empty((4,), 'f') * np.float32(2)\n"
        "print((ndl.full((4,), 2.0**-126, device='cuda') * 0.5)[0].item() == 2.0**-127)"
    )
    result = python("-c", program, **WITH_CUPY)
    assert result.stdout == "True\n", result.stderr


def tf32(a, b):
    return (a.view("u4") >> 13 << 13).view("f") @ b if a.dtype == "f" else a @ b


def broken(*args):
    raise OSError("libcublas.so is missing")


@needs_stand_in
@pytest.mark.parametrize(
    ("function", "fault", "words"),
    [
        (np.tanh, np.arctan, "tanh of float32 gave"),
        (np.maximum, np.fmax, "maximum of float32 gave 0.0 and not nan"),
        (np.fmod, lambda a, b: a - np.trunc(a / b) * b, "remainder of float32"),
        (np.exp, lambda x: np.exp(x.astype("f")).astype(x.dtype), "exp of float64"),
        (np.remainder, np.fmod, "remainder of int64"),
        (np.ldexp, lambda a, b: a * 0 * b, "norm"),
        (np.matmul, tf32, "matmul of float32"),
        (np.matmul, broken, "raised OSError: libcublas.so is missing"),
        (np.right_shift, np.left_shift, "random"),
    ],
)
def test_the_self_check_finds_a_fault(function, fault, words, unopened, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setitem(cupy.UFUNCS, function, fault)
        with pytest.raises(RuntimeError, match=f"cuda:0: it failed its self-check.*{words}"):
            ndl.ones(1, device="cuda")
    for use in ndl.ones(1).cuda, nn.Linear(1, 1).cuda, lambda: ndl.ones(1, device=ndl.cuda()):
        with pytest.raises(RuntimeError, match=words):
            use()


@needs_stand_in
def test_the_self_check_finds_a_race_and_a_flush(unopened, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setitem(
            cupy.FUNCTIONS, np.searchsorted, lambda a, *_: np.arange(len(a), like=a) + 1
        )
        with pytest.raises(RuntimeError, match="scatter"):
            ndl.device("cuda:0")
    monkeypatch.setattr(cupy.ufunc, "flushes", lambda self: True)
    with pytest.raises(RuntimeError, match="subnormal"):
        ndl.device("cuda:1")


def test_a_pickle_opens_its_gpu(request):
    pickled = pickle.dumps(ndl.ones(2, device="cuda"))
    request.getfixturevalue("unopened")
    x = pickle.loads(pickled)
    assert x.device is ndl.cuda() and (x + x).tolist() == [2, 2]


def test_the_self_check_draws_no_random_numbers(unopened):
    expected = np.random.RandomState(0).rand()
    ndl.device("cuda")
    assert np.random.rand() == expected


@needs_stand_in
def test_a_lack_of_memory_can_pass(unopened, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(cupy, "MEMORY", 0)
        with pytest.raises(MemoryError, match="cuda:0 is out of memory; use a smaller batch"):
            ndl.ones(1, device="cuda")
    assert ndl.ones(1, device="cuda").item() == 1


def test_what_is_missing_is_named(unopened, monkeypatch):
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"):
        ndl.zeros(10**13, device="cuda")
    with pytest.raises(RuntimeError, match="cuda:99: there is no such GPU; CuPy finds cuda:0"):
        ndl.ones(1).to("cuda:99")
    monkeypatch.setattr(cupy, "__version__", "13.6.0")
    with pytest.raises(ImportError, match=r"upgrade CuPy from 13\.6\.0"):
        ndl.ones(1).cuda(1)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"extra 'cuda'.*cupy-cuda13x\[ctk\]"):
        ndl.ones(1).cuda(1)


def test_an_app_names_what_is_missing_in_one_line():
    fails_in_one_line(app_without("cupy", "mnist_mlp", "--device", "cuda"), "extra 'cuda'")
    hidden = WITH_CUPY | {"CUDA_VISIBLE_DEVICES": ""}
    fails_in_one_line(app("mnist_mlp", "--device", "cuda", **hidden), "no NVIDIA GPU")
    fails_in_one_line(app("mnist_mlp", NEEDLE_BACKEND="cuda:99", **WITH_CUPY), "no such GPU")


def test_an_app_resumes_on_the_cpu_what_it_began_on_a_gpu(tmp_path, mnist):
    common = "mnist_mlp", "--data", write_idx_set(tmp_path, mnist), "--epochs"
    saved = "--checkpoint", tmp_path / "run"
    begun = app(*common, 1, *saved, "--device", "cuda", **WITH_CUPY)
    assert begun.returncode == 0, begun.stderr
    resumed, expected = (rows_of(app(*common, 2, *flags).stdout) for flags in (saved, ()))
    close(resumed[-1], expected[-1], 1e-4)


@pytest.mark.slow
def test_the_softmax_table():
    rows = rows_of(app("mnist_softmax", "--device", "cuda", **WITH_CUPY).stdout)
    assert (abs(rows - published("softmax")) <= [0, 0.00002, 0.0002, 0.00002, 0.0002]).all()


@pytest.mark.slow
@pytest.mark.skipif(not IS_REAL, reason="over the stand-in, it is the numpy backend's table")
def test_the_mlp_table():
    assert within_mlp_tolerances(rows_of(app("mnist_mlp", "--device", "cuda").stdout))
