import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import needle as ndl
from needle.autograd.tensor import wrap
from needle.backend import host

ROOT = Path(__file__).parents[1]
BACKENDS = ["cpu_numpy", "cpu", "sealed"]  # the reference first
REPLAYING = ["cpu", "sealed"]
if ndl.cpu() is ndl.cpu_numpy():  # scripts/gpu goes on without the extension, which jit needs
    BACKENDS, REPLAYING = ["cpu_numpy", "sealed"], []
host_only = pytest.mark.parametrize("backend", ["cpu_numpy", "cpu"], indirect=True)
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def has_fast_bfloat16():
    """Whether the C++ backend should round under `autocast`, judging by what Linux says."""
    if not (info := Path("/proc/cpuinfo")).exists():
        pytest.skip("the CPU's features are unknown")
    is_fast = {"AuthenticAMD", "avx512_bf16"} <= set(info.read_text().split())
    return is_fast and ndl.backend_cpu.instruction_set == "avx512"


def leaf(values, **options):
    return ndl.tensor(values, **{"dtype": "float32", "requires_grad": True} | options)


def placed(array, device=None):
    """A tensor with the values and the strides of `array`, also where memory cannot be shared."""
    device = ndl.device(device)
    if device.on_host or array.size == 0:
        return ndl.from_numpy(array, device)
    low, high = np.lib.array_utils.byte_bounds(array)
    start = array.ctypes.data - low
    span = host.view(array, ((high - low) // array.itemsize,), (array.itemsize,), -start)
    memory = ndl.tensor(span, device=device).cached_data
    return wrap(device.storage.view(memory, array.shape, array.strides, start), device)


def share_memory(a, b):
    return a.device.storage.may_overlap(a.cached_data, b.cached_data)


def as_numpy(x):
    return np.asarray(x.detach() if hasattr(x, "detach") else x)


def close(actual, expected, tolerance=1e-6, message=""):
    actual, expected = as_numpy(actual), as_numpy(expected)
    assert actual.shape == expected.shape, message
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=message)


def identical(actual, expected):
    np.testing.assert_array_equal(as_numpy(actual), as_numpy(expected), strict=True)


def python(*args, launcher=(), timeout=300, **environment):
    return subprocess.run(
        [*launcher, sys.executable, *map(str, args)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def app(name, *args, **options):
    return python(ROOT / "apps" / f"{name}.py", *args, **options)


def app_without(package, name, *args):
    hide = f"import runpy, sys; sys.modules[{package!r}] = None"
    return python("-c", f"{hide}; runpy.run_module('needle.apps.{name}', None, '__main__')", *args)


def rows_of(table):
    """The numbers in a table that an app printed."""
    lines = [line.strip("| ").split("|") for line in table.splitlines()[1:]]
    return np.array(lines, float).reshape(-1, 5)


def fails_in_one_line(result, *words):
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    for word in words:
        assert word in result.stderr


def idx_bytes(array):
    array = np.asarray(array, np.uint8)
    return np.array([2048 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes()


def write_idx_set(folder, mnist, train=600, test=100):
    X, y, X_test, y_test = mnist
    for part, images, labels in (
        ("train", X[:train], y[:train]),
        ("t10k", X_test[:test], y_test[:test]),
    ):
        pixels = (images * 255).round().reshape(-1, 28, 28)
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(pixels), 1))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return folder


def published(model):
    return np.loadtxt(ROOT / f"tests/fixtures/published_{model}.txt")


def within_mlp_tolerances(rows):
    error = abs(rows - published("mlp"))
    return error[:5].max() <= 0.015 and error[5:].max() <= 0.003
