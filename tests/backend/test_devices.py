"""Moving between devices, above all those with memory of their own."""

import copy
import pickle

import numpy as np
import pytest

import needle as ndl
from needle import nn
from tests.helpers import close, identical, leaf

pytestmark = pytest.mark.usefixtures("native")
FAR = "sealed"


def test_gradients_cross_between_devices():
    x = leaf([1, 2])
    y = (x.to(FAR, "float64") ** 2).cpu()
    y.backward()
    assert (y.device, y.dtype, x.grad.device) == (ndl.cpu(), ndl.float64, ndl.cpu())
    identical(x.grad, np.float32([2, 4]))
    with pytest.raises(ValueError, match=f"cpu and {FAR}"):
        x + x.to(FAR)


def test_the_host_gets_copies_only():
    array = np.zeros(2)
    x = ndl.from_numpy(array, FAR)
    array[0] = 1
    for wrapped in x, copy.deepcopy(x), pickle.loads(pickle.dumps(x)):
        assert wrapped.device is ndl.device(FAR) and np.asarray(wrapped).tolist() == [0, 0]
    assert f"device={FAR}" in repr(x)
    with pytest.raises(ValueError, match="only get a copy"):
        np.asarray(x, copy=False)


def training_run(wrap=lambda f: f):
    ndl.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    optimizer = ndl.optim.Adam(model.parameters(), 0.01)
    schedule = ndl.optim.StepLR(optimizer, 2, 0.9)

    @wrap
    def step(x, y):
        device = model[0].weight.device
        loss = nn.SoftmaxLoss()(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        return loss

    def train(steps):
        losses = []
        for _ in range(steps):
            losses.append(step(ndl.randn(16, 3), ndl.randint(2, (16,))).item())
            schedule.step()
        return losses

    return model, optimizer, step, train


@pytest.mark.parametrize("wrap", [lambda f: f, ndl.jit], ids=["eager", "jit"])
def test_a_model_can_move_in_the_middle_of_training(wrap):
    expected = training_run()[-1](24)
    model, _, step, train = training_run(wrap)
    losses = train(8)
    model.to(FAR)
    losses += train(8)
    assert {x.device for x in model.state_dict().values()} == {ndl.device(FAR)}
    model.cpu()
    close(losses + train(8), expected, 1e-4)
    assert wrap is not ndl.jit or (step.counts["eager"] == 0 and step.counts["replayed"] >= 12)


def test_a_checkpoint_moves_between_devices(tmp_path):
    model, optimizer, _, train = training_run()
    model.to(FAR)
    train(4)
    state = model.state_dict(), optimizer.state_dict(), ndl.get_rng_state()
    ndl.save(state, tmp_path / "run")
    expected = train(2)
    for loaded_on, trained_on in (None, "cpu"), (FAR, "cpu"), (None, FAR):
        saved = ndl.load(tmp_path / "run", loaded_on)
        assert saved[0]["0.weight"].device is ndl.device(loaded_on)
        model, optimizer, _, train = training_run()
        model.to(trained_on).load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        ndl.set_rng_state(saved[2])
        close(train(2), expected, 1e-5)


def test_a_replay_follows_values_in_the_hosts_memory():
    w, mask = ndl.ones(2, device=FAR), np.ones(2, "f")
    f = ndl.jit(lambda x: x * w * mask)
    for i in range(8):
        mask[0] = i // 4
        result = f(np.float32([2, i]))
        assert result.tolist() == [2 * (i // 4), i] and result.device is w.device
    assert f.counts["replayed"] == 4
    with pytest.raises(RuntimeError, match="had a copy"):
        ndl.jit(lambda x: x.add_(w))(np.ones(2, "f"))


def test_a_download_in_a_jitted_function_is_never_stale():
    w = ndl.zeros(1, device=FAR)
    for f in ndl.jit(lambda x: w.cpu() + x), ndl.jit(lambda x: (w + x.to(FAR)).cpu()):
        with pytest.warns(UserWarning, match="runs eagerly"):
            for i in range(5):
                w.fill_(i)
                assert f(ndl.ones(1)).tolist() == [i + 1]
