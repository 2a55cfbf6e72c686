"""What other libraries, and programs that use them, need of `needle.torch`."""

import struct
from importlib.util import find_spec

import pytest

import needle.torch as torch
from needle.torch import nn
from tests.helpers import ROOT, identical, python


def test_torchscript_changes_nothing():
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    identical(torch.jit.script(model)(x), model(x))
    identical(torch.jit.trace(torch.relu, x)(x), x.relu())
    assert not torch.jit.is_scripting() and not isinstance(model, torch.jit.ScriptModule)


def test_a_submodule_may_keep_state_of_its_own():
    class Counter(nn.Module):
        count = 0

        def state_dict(self, destination=None, prefix="", keep_vars=False):
            state = super().state_dict(destination=destination, prefix=prefix)
            state[prefix + "count"] = self.count
            return state

        def _load_from_state_dict(self, state, prefix, *others):
            self.count = state.pop(prefix + "count")
            super()._load_from_state_dict(state, prefix, *others)

    first, second = (nn.Sequential(Counter(), nn.Linear(1, 1, False)) for _ in range(2))
    first[0].count, first[0].inner, second[0].inner = 7, nn.Linear(1, 1), nn.Linear(1, 1)
    second.load_state_dict(state := first.state_dict())
    assert list(state) == ["0.inner.weight", "0.inner.bias", "0.count", "1.weight"]
    assert second[0].count == 7 and second[0].inner.bias == first[0].inner.bias


def test_a_list_of_modules_is_renumbered_when_it_changes():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    layers = nn.Sequential(a, b).insert(1, c)
    assert layers.pop(0) is a and dict(layers.named_children()) == {"0": c, "1": b}
    del layers[:-1]
    assert list(layers.named_children()) == [("0", b)]


def test_tensorboard_gets_a_graph_of_the_ops(tmp_path):
    event = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU())
    with torch.utils.tensorboard.SummaryWriter(tmp_path) as writer:
        writer.add_graph(model, torch.ones(4, 2))
    data = next(tmp_path.iterdir()).read_bytes()
    data = data[struct.unpack("<Q", data[:8])[0] + 16 :]  # the second record
    graph = pytest.importorskip("tensorboardX.proto.graph_pb2").GraphDef
    *_, before, last = graph.FromString(event.FromString(data[12:-4]).graph_def).node
    assert last.name.startswith("Sequential/1/Relu") and last.input == [before.name]
    assert [axis.size for axis in last.attr["_output_shapes"].list.shape[0].dim] == [4, 3]
    assert model.training and not model._hooks


@pytest.mark.slow
def test_torchmetrics_and_torchinfo_print_what_they_do_on_pytorch():
    if not all(map(find_spec, ["torch", "torchmetrics", "torchinfo"])):
        pytest.skip("needs torchmetrics and torchinfo")
    program = ROOT / "tests/programs/pytorch_libraries.py"
    ours, theirs = python("-m", "needle.torch", program), python(program)
    assert (ours.returncode, theirs.returncode) == (0, 0), ours.stderr
    assert ours.stdout == theirs.stdout
