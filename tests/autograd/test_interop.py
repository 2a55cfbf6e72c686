"""Tensors among numpy, PyTorch and JAX."""

import copy

import numpy as np
import pytest

import needle as ndl
from tests.helpers import close, host_only, identical, leaf

pytestmark = pytest.mark.usefixtures("backend")


def test_arrays_in_odd_memory_are_read_right():
    a = np.arange(6, dtype="f").reshape(2, 3)
    unaligned = np.frombuffer(b"x" + a.tobytes(), "f", offset=1)
    for source in a.T, a[:, ::-2], a.astype(">f4"), np.broadcast_to(a, a.shape), unaligned:
        before = source.copy()
        for make in ndl.tensor, ndl.Tensor, ndl.from_numpy:
            identical(make(source) + 1, before + 1)
        identical(source, before)


def test_an_impossible_size_is_a_memory_error():
    with pytest.raises(MemoryError, match=r"1000000000000|4,000,000,000,000 bytes"):
        ndl.zeros(10**12)


def test_what_shares_memory_and_what_copies():
    array = np.zeros(2)
    x = ndl.from_numpy(array)
    view, snapshot, twin = np.asarray(x), x.numpy(), copy.deepcopy(x)
    array[0] = 1
    assert (x[0].item(), view[0], snapshot[0], twin[0].item()) == (1, 1, 0, 0)
    assert not view.flags.writeable and np.array(x).flags.writeable
    with pytest.raises(ValueError):
        np.asarray(x, "f", copy=False)


def test_numpy_functions_keep_the_gradient_or_raise():
    x, total = leaf([0, 1]), np.zeros(2)
    np.maximum(np.exp(x), 2).sum().backward()
    close(x.grad, [0, np.e])
    for call in (
        np.spacing,
        np.unwrap,
        np.fft.fft,
        lambda x: np.sum(x, initial=1),
        total.__iadd__,
        lambda x: np.concatenate([x], out=total),
    ):
        with pytest.raises(TypeError, match="would drop this tensor's gradient"):
            call(x)
    close(total, [0, 0])
    assert np.allclose(x, [0, 1]) and np.argmax(x) == 1 and not np.isnan(x).any()
    assert np.sum(x.detach()) == 1


def test_printing():
    assert f"{leaf(1 / 3):.2f} {ndl.tensor([7]):03d}" == "0.33 007"
    assert (
        repr(leaf([1, 2]))
        == f"{leaf([1, 2])}"
        == "Tensor([1., 2.], dtype=float32, requires_grad=True)"
    )


@host_only
@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_dlpack_both_ways(library):
    other = pytest.importorskip(library)
    x = ndl.arange(6.0).reshape(2, 3)
    for ours in x, x.T, x.flip(), x[0].broadcast_to(2, 3):
        identical(other.from_dlpack(ours), ours)
    theirs = other.from_dlpack(x)
    back = ndl.from_dlpack(theirs)
    identical(back * 2, x * 2)
    if library != "jax.numpy":
        theirs[0, 0] = 9
        assert x[0, 0].item() == back[0, 0].item() == 9
