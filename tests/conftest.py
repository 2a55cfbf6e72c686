import numpy as np
import pytest

import needle as ndl
import needle.torch
from needle.backend import devices
from tests import sealed
from tests.helpers import BACKENDS, REPLAYING

devices.DEVICES["sealed"] = sealed.DEVICE


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)
    needle.torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs a test with each backend as the default."""
    monkeypatch.setattr(devices, "_DEFAULT", ndl.device(request.param))
    return request.param


@pytest.fixture(params=REPLAYING)
def replaying(request, monkeypatch):
    """Runs a test with each backend that jit replays on as the default."""
    monkeypatch.setattr(devices, "_DEFAULT", ndl.device(request.param))


@pytest.fixture
def native(monkeypatch):
    """Makes the C++ backend the default, whatever NEEDLE_BACKEND says."""
    monkeypatch.setattr(devices, "_DEFAULT", ndl.cpu())


@pytest.fixture
def threads():
    before = ndl.get_num_threads()
    yield ndl.set_num_threads
    ndl.set_num_threads(before)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def mnist():
    return ndl.data.load_mnist()
